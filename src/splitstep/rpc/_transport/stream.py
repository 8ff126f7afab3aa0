"""Bytes on a socket: reads with a deadline, writes that never wait long, and optional TLS."""

import array
import collections
import contextlib
import math
import os
import select
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from splitstep.rpc._interrupts import Lock, WeakList
from splitstep.rpc._threads import ThreadPool, log

Part = bytes | memoryview

_PARTS_PER_SEND = 512  # Below IOV_MAX.
_TLS_CHUNK = 1 << 18
_BULK_BYTES = 1 << 22
_GULP_BYTES = 1 << 19
_QUEUED_BYTES = 1 << 17  # Unsent bytes of a bulk write in the kernel. A short queue measures faster.
_BULK_WAIT = struct.pack("ll", 0, 20_000)  # A timeval: how long one blocking send may wait for room.
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)  # Linux's value, which conda's Python lacks.
_UNCOPIED_SECONDS = 60.0  # How long a write may go on when there is no memory to copy its rest.
_LONGEST_POLL = 86400.0
_DONT_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_WAIT = int(socket.MSG_NOSIGNAL)
_WAIT_ALL = int(socket.MSG_WAITALL)
_DESCRIPTOR_DROPPED = int(socket.MSG_CTRUNC)
_CLOSE_ON_EXEC = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_ANCILLARY_BYTES = socket.CMSG_SPACE(4)

# A forked child that kept these open would hide its parent's death from the peers.
closed_on_fork: WeakList[Any] = WeakList()


def _close_inherited() -> None:
    for resource in closed_on_fork:
        resource.close()


os.register_at_fork(after_in_child=_close_inherited)


def abort(sock: socket.socket) -> None:
    """Wake whoever waits on a socket. Closing it is left to its owner."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _skip(parts: list[Part], count: int) -> list[Part]:
    """Return what follows the first `count` bytes."""
    for index, part in enumerate(parts):
        if count < len(part):
            return [memoryview(part)[count:] if count else part, *parts[index + 1 :]]
        count -= len(part)
    return []


class Stream:
    """A connected socket, which one thread reads. Writers hold `lock`.

    A signal handler can raise, as for Ctrl-C, between a send and the assignment of its result. So each count
    of bytes sent goes into a list by `extend(map(...))`, which runs no Python code in between.
    """

    def __init__(self, sock: socket.socket, threads: ThreadPool) -> None:
        sock.setblocking(True)
        closed_on_fork.add(sock)
        self.socket = sock
        self.lock = Lock()
        self.local = sock.family == socket.AF_UNIX
        # Received descriptors, once they are welcome. None stands for one that the kernel could not open.
        self.descriptors: collections.deque[int | None] | None = None
        self.backlog_bytes = 0
        self._backlog: list[tuple[list[Part], int | None]] = []
        self._flushing = False
        self._flusher = threading.Lock()  # After an interrupt, `_flush` may be started twice.
        self._torn = False  # A write began, and its rest has been neither sent nor left in the backlog.
        self.threads = threads
        self._readable = select.poll()
        self._readable.register(sock, select.POLLIN)
        self._writable = select.poll()
        self._writable.register(sock, select.POLLOUT)
        self._tls: ssl.SSLObject | None = None

    def start_tls(self, context: ssl.SSLContext, server_side: bool, deadline: float, budget: int) -> None:
        """Shake hands, reading at most about `budget` bytes."""
        self._tls_lock = Lock()
        self._sealed_in, self._sealed_out = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls = context.wrap_bio(self._sealed_in, self._sealed_out, server_side)
        while budget > 0:
            try:
                tls.do_handshake()
                self._tls = tls
                return
            except ssl.SSLWantReadError:
                pass
            finally:
                self.socket.sendall(self._sealed_out.read())
            budget -= self._feed_tls(deadline, 4096)
        raise ConnectionError("The TLS handshake is too long.")

    def wait(self, deadline: float) -> bool:
        """Whether the socket has something to read by the deadline."""
        while not self._readable.poll(min(max(deadline - time.monotonic(), 0), _LONGEST_POLL) * 1000):
            if time.monotonic() >= deadline:
                return False
        return True

    def read_some(self, into: memoryview, deadline: float, flags: int = 0, readable: bool = False) -> int:
        """Read at least a byte. `readable` says that `wait` has just returned True."""
        if self._tls is not None:
            return self._read_tls(self._tls, into, deadline)
        if not readable and deadline != math.inf and not self.wait(deadline):
            raise TimeoutError("timed out")
        if self.descriptors is None:
            count = self.socket.recv_into(into, 0, flags)
        else:
            count, ancillary, status, _ = self.socket.recvmsg_into((into,), _ANCILLARY_BYTES, _CLOSE_ON_EXEC)
            for _, _, data in ancillary:
                self.descriptors.extend(array.array("i", data))
            if status & _DESCRIPTOR_DROPPED:
                self.descriptors.append(None)
        if not count:
            raise ConnectionResetError("its connection closed")
        return count

    def read_all(self, into: memoryview, deadline: float) -> None:
        if len(into) > _BULK_BYTES and not self.local and self._tls is None:
            into = self._read_bulk(into, deadline)
        flags = _WAIT_ALL if deadline == math.inf else 0
        while into:
            into = into[self.read_some(into, deadline, flags) :]
            if into and time.monotonic() > deadline:
                raise TimeoutError("timed out")

    def read(self, size: int, deadline: float) -> bytes:
        data = bytearray(size)
        self.read_all(memoryview(data), deadline)
        return bytes(data)

    def write_small(self, data: bytes) -> None:
        """Write a few bytes without waiting, usually in one system call."""
        if self._flushing or self._torn or self._tls is not None:
            self.write([data], 0.0)
            return
        counts: list[int] = []
        self._torn = True
        try:
            try:  # noqa: SIM105 (`suppress` is slower)
                counts.extend(map(self.socket.send, (data,), (_DONT_WAIT,)))
            except BlockingIOError:
                pass
            if counts and counts[0] == len(data):
                self._torn = False
            else:
                self._defer([data], counts, None)
        except BaseException as error:
            self._recover(error, [data], counts, None)
            raise

    def write(self, parts: list[Part], patience: float, descriptor: int | None = None) -> None:
        """Send for up to `patience` seconds, and leave a copy of the rest to another thread.

        With no patience it is all left, so that many small writes share a system call.
        The descriptor goes with the first byte, and is closed here.
        """
        counts: list[int] = []
        ready: list[Part] | None = None
        try:
            if self._torn:
                raise BrokenPipeError("an earlier message was cut short")
            if self._tls is not None and (size := sum(map(len, parts))) > _TLS_CHUNK:
                bytes(size)  # Sealing cannot be undone, so find out first whether there is memory for it.
            self._torn = True
            ready = parts if self._tls is None else self._seal(self._tls, parts)
            if patience and not self._flushing:
                self._send(ready, descriptor, counts, time.monotonic() + patience)
            self._defer(ready, counts, descriptor)
        except BaseException as error:
            self._recover(error, ready, counts, descriptor)
            raise
        finally:
            if descriptor is not None and (counts or self._torn):
                os.close(descriptor)

    def flush(self, deadline: float) -> None:
        """Give the backlog until the deadline to leave, before closing."""
        while self._flushing and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        abort(self.socket)
        with self.lock:
            self.socket.close()
        while self.descriptors:
            if (descriptor := self.descriptors.pop()) is not None:
                os.close(descriptor)

    def _read_bulk(self, into: memoryview, deadline: float) -> memoryview:
        """Read all but the end, which is returned. Waking for each packet would slow the sender too."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GULP_BYTES)
        while len(into) > _GULP_BYTES:
            if not self.wait(deadline) or time.monotonic() > deadline:
                raise TimeoutError("timed out")
            into = into[self.read_some(into, deadline, int(socket.MSG_DONTWAIT), True) :]
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        return into

    def _send(self, parts: list[Part], descriptor: int | None, counts: list[int], deadline: float) -> None:
        """Send until the deadline, and add the size of each piece that leaves to `counts`."""
        if self.local or sum(map(len, parts)) <= _BULK_BYTES:
            self._send_pieces(parts, descriptor, counts, deadline, _DONT_WAIT)
            return
        # The queue is short, so the kernel refills it in a blocking send, which does not wait for the GIL.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _BULK_WAIT)
        try:
            self._limit_queue(_QUEUED_BYTES)
            self._send_pieces(parts, descriptor, counts, deadline, _WAIT)
        finally:
            self._limit_queue(0)  # The system's default.

    def _limit_queue(self, size: int) -> None:
        with contextlib.suppress(OSError):  # It only adds speed, and not every kernel has it.
            self.socket.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, size)

    def _send_pieces(
        self, parts: list[Part], descriptor: int | None, counts: list[int], deadline: float, flags: int
    ) -> None:
        rights = []
        if descriptor is not None:
            rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", (descriptor,))))
        for start in range(0, len(parts), _PARTS_PER_SEND):
            piece = parts[start : start + _PARTS_PER_SEND]
            while piece:
                try:
                    counts.extend(map(self.socket.sendmsg, (piece,), (rights,), (flags,)))
                except BlockingIOError:
                    self._writable.poll(min(max(deadline - time.monotonic(), 0), 1.0) * 1000)
                else:
                    piece, rights = _skip(piece, counts[-1]), []
                if time.monotonic() >= deadline:
                    return

    def _defer(self, parts: list[Part], counts: list[int], descriptor: int | None) -> None:
        """End a write: put a copy of what was not sent in the backlog."""
        unsent = _skip(parts, sum(counts)) if counts else parts
        try:
            rest: list[Part] = [bytes(part) for part in unsent]
        except MemoryError:
            if not counts:
                self._torn = False
                raise
            # The start has left, so the backlog is empty and the rest must follow, from where it is.
            self._send(unsent, None, counts, time.monotonic() + _UNCOPIED_SECONDS)
            if rest := _skip(parts, sum(counts)):
                raise TimeoutError("it is not reading, and there is no memory to queue the message") from None
        if not rest:
            self._torn = False
            return
        self.backlog_bytes += sum(map(len, rest))
        # Handlers run only at calls and loops, so none comes between here and the backlog's change.
        started, self._flushing, self._torn = self._flushing, True, False
        if self._backlog and descriptor is None:
            self._backlog[-1][0].extend(rest)
        else:
            self._backlog.append((rest, None if counts else descriptor))
        if not started:
            self.threads.run(self._flush)

    def _recover(
        self, error: BaseException, parts: list[Part] | None, counts: list[int], descriptor: int | None
    ) -> None:
        """Finish an interrupted write. Failing that, hang up, or the next would be read as its rest."""
        try:
            if not self._torn:
                if self._flushing:
                    self.threads.run(self._flush)
            elif parts is not None and not isinstance(error, OSError):
                self._defer(parts, counts, descriptor)
        except (RuntimeError, MemoryError):  # No thread will send the backlog.
            self._torn = True
        finally:
            if self._torn:
                abort(self.socket)

    def _flush(self) -> None:
        """Send the backlog. Any failure hangs up, so that the readers at both ends report it."""
        with self._flusher:
            while True:
                with self.lock:
                    if not self._backlog:
                        self._flushing = False
                        return
                    parts, descriptor = self._backlog.pop(0)
                size = sum(map(len, parts))
                try:
                    self._send([b"".join(parts)] if size < 1 << 20 else parts, descriptor, [], math.inf)
                except Exception as error:
                    abort(self.socket)
                    if not isinstance(error, OSError):
                        log.exception("Closed a connection, because sending on it failed.")
                if descriptor is not None:
                    os.close(descriptor)
                with self.lock:
                    self.backlog_bytes -= size

    # TLS runs on memory buffers, since an SSLSocket cannot be read by one thread while another writes.

    def _seal(self, tls: ssl.SSLObject, parts: list[Part]) -> list[Part]:
        sealed: list[Part] = []
        for part in parts:
            view = memoryview(part)
            for start in range(0, len(view), _TLS_CHUNK):
                with self._tls_lock:
                    tls.write(view[start : start + _TLS_CHUNK])
                    sealed.append(self._sealed_out.read())
        return sealed

    def _read_tls(self, tls: ssl.SSLObject, into: memoryview, deadline: float) -> int:
        read: Callable[..., Any] = tls.read
        while True:
            with self._tls_lock, contextlib.suppress(ssl.SSLWantReadError):
                count: int = read(min(len(into), _TLS_CHUNK), into)
                if not count:
                    raise ConnectionResetError("its connection closed")
                return count
            self._feed_tls(deadline, _TLS_CHUNK)

    def _feed_tls(self, deadline: float, size: int) -> int:
        if not self.wait(deadline):
            raise TimeoutError("timed out")
        data = self.socket.recv(size)
        if not data:
            raise ConnectionResetError("its connection closed")
        with self._tls_lock:
            return self._sealed_in.write(data)
