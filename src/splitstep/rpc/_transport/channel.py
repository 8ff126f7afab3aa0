"""Frames on an authenticated stream.

A frame is a header, the sizes of its buffers, `meta` and `body`. The buffers lie in one block, each aligned,
which follows on the socket or is a shared segment. A large body travels as the last buffer.

If the receiver has no memory for the block, it skips it and delivers the frame with the error as its body.
So the one call fails, and the connection goes on.
"""

import collections
import errno
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitstep.rpc._errors import ProtocolError

from .memory import ALIGNMENT, SLOTS, Bytes, PrivatePool, ReceivedSegment, SharedPool
from .stream import Part, Stream, abort

# Kinds of frame. NOTES and CREATE are requests like CALL; ERROR is a reply like RESULT.
CALL, CREATE, NOTES, RESULT, ERROR, GROUP = range(6)

Frame = tuple[int, int, bytes, Any, Sequence[Bytes]]  # Kind, call number, meta, body, buffers.

# Kind, slot + 1 or 0, whether the slot's segment is new, buffers, call number, bytes of meta, bytes of body.
HEADER = struct.Struct("<BB?xIQII")
_HEADER_BYTES = HEADER.size
_INLINE_BYTES = 1 << 16
_SHARED_BYTES = 1 << 16  # A smaller block is cheaper through the socket.
MAX_HEAD_BYTES = 1 << 28  # Sizes and meta: millions of arrays or RRefs in one message.
_PADDING = bytes(ALIGNMENT)


@dataclass
class MessageStats:
    """Running totals of an agent's calls and replies."""

    messages_sent: int = 0
    messages_received: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


class Channel:
    """A connection that carries frames. Any thread may send, and one at a time receives."""

    idle_since = 0.0

    def __init__(self, stream: Stream, pool: PrivatePool, traffic: MessageStats, max_bytes: int) -> None:
        self.stream = stream
        self.traffic = traffic
        self._pool = pool
        self._max_bytes = max_bytes
        self._outgoing = SharedPool() if stream.local else None
        self._incoming: dict[int, ReceivedSegment] = {}
        self._buffer = memoryview(bytearray(2 * _INLINE_BYTES))
        self._start = 0
        self.buffered = 0  # Bytes read from the socket and not yet parsed.
        if stream.local:
            stream.descriptors = collections.deque()

    def send(self, frame: Frame, batch: bool = False, patience: float = 0.1) -> None:
        """Send or copy a frame. With `batch`, a small one may wait to share a system call.

        After a MemoryError, either none of the frame has been sent or the connection has been aborted.
        """
        kind, number, meta, body, buffers = frame
        stream, traffic = self.stream, self.traffic
        traffic.messages_sent += 1
        if not buffers and len(body) < _INLINE_BYTES:
            data = HEADER.pack(kind, 0, False, 0, number, len(meta), len(body)) + meta + body
            traffic.bytes_sent += len(data)
            with stream.lock:
                if batch:
                    stream.write([data], 0.0)
                else:
                    stream.write_small(data)
            return
        if len(body) >= _INLINE_BYTES:
            buffers, body = [*buffers, np.frombuffer(body, np.uint8)], b""
        sizes, total = [], 0
        for buffer in buffers:
            sizes.append(size := len(buffer))
            total += size + -size % ALIGNMENT
        head = struct.pack(f"<{len(sizes)}Q", *sizes) + meta + body
        traffic.bytes_sent += _HEADER_BYTES + len(head) + total
        with stream.lock:
            shared = self._outgoing.take(total) if self._outgoing and total >= _SHARED_BYTES else None
            slot, segment, descriptor = shared or (-1, None, None)
            fresh = descriptor is not None
            header = HEADER.pack(kind, slot + 1, fresh, len(sizes), number, len(meta), len(body))
            if segment is None:
                parts: list[Part] = [header + head]
                for buffer in buffers:
                    parts.append(buffer.data)
                    if padding := -buffer.size % ALIGNMENT:
                        parts.append(_PADDING[:padding])
                # Copying the rest pays only once sending has taken longer than a copy would.
                stream.write(parts, patience + total * 2e-9)
                return
            try:
                segment.write(buffers, total, stream.threads)
            except BaseException:
                if descriptor is not None:
                    os.close(descriptor)  # The segment stays lent, so it is replaced and never named.
                raise
            if descriptor is None:
                stream.write_small(header + head)
            else:
                stream.write([header + head], patience, descriptor)

    def receive(self, deadline: float = math.inf, readable: bool = False) -> Frame:
        """Return the next frame. After any error, also TimeoutError, the channel is of no more use."""
        if not self.buffered:
            self._start = 0
            self.buffered = self.stream.read_some(self._buffer, deadline, 0, readable)
        if self.buffered < _HEADER_BYTES:
            self._fill(_HEADER_BYTES, deadline)
        kind, slot, fresh, count, number, meta_bytes, body_bytes = HEADER.unpack_from(
            self._buffer, self._start
        )
        size = _HEADER_BYTES + 8 * count + meta_bytes + body_bytes
        if kind > GROUP or size > MAX_HEAD_BYTES:
            raise ProtocolError("it sent a malformed frame")
        if size > len(self._buffer):
            view, start = memoryview(bytearray(size)), 0
            self._read_into(view, deadline)
        else:
            if self.buffered < size:
                self._fill(size, deadline)
            view, start = self._buffer, self._start
            self._start += size
            self.buffered -= size
        end = start + size
        body = view[end - body_bytes : end].tobytes()
        meta = view[end - body_bytes - meta_bytes : end - body_bytes].tobytes() if meta_bytes else b""
        self.traffic.messages_received += 1
        self.traffic.bytes_received += size
        if not count:
            return kind, number, meta, body, ()
        sizes = struct.unpack_from(f"<{count}Q", view, start + _HEADER_BYTES)
        buffers = self._receive_buffers(sizes, slot, fresh, deadline)
        if isinstance(buffers, Exception):
            return kind, number, meta, buffers, ()
        return kind, number, meta, body or buffers.pop(), buffers

    def trim(self) -> None:
        """Give idle shared memory back to the system, unless a send is under way."""
        if self._outgoing and self.stream.lock.acquire(blocking=False):
            try:
                self._outgoing.trim()
            finally:
                self.stream.lock.release()

    def abort(self) -> None:
        abort(self.stream.socket)

    def close(self) -> None:
        self.stream.close()
        self._outgoing = None
        self._incoming = {}

    def _receive_buffers(
        self, sizes: Sequence[int], slot: int, fresh: bool, deadline: float
    ) -> list[Bytes] | Exception:
        spans, total = [], 0
        for size in sizes:
            spans.append(slice(total, total + size))
            total += size + -size % ALIGNMENT
        if total > self._max_bytes + ALIGNMENT * len(sizes) or slot > SLOTS:
            raise ProtocolError(f"it sent a frame of {total} bytes, past the limit of {self._max_bytes}")
        self.traffic.bytes_received += total
        if not slot:
            try:
                block = self._pool.take(total)
            except MemoryError:
                self._skip(total, deadline)
                return MemoryError(f"no memory for its {total} bytes")
            self._read_into(block.data, deadline)
        else:
            if fresh and (error := self._map_segment(slot)) is not None:
                return error
            segment = self._incoming.get(slot)
            if segment is None or total > segment.capacity:
                raise ProtocolError("it named shared memory that it has not sent")
            block = segment.lend()
        return [block[span] for span in spans]

    def _map_segment(self, slot: int) -> OSError | None:
        """Put the segment that came with this frame in a slot, or return why that cannot be done."""
        if not self.stream.descriptors:
            raise ProtocolError("its shared memory did not arrive")
        self._incoming.pop(slot, None)
        if (descriptor := self.stream.descriptors.popleft()) is None:
            return OSError(errno.EMFILE, "Too many open files to accept its shared memory")
        try:
            self._incoming[slot] = ReceivedSegment(descriptor)
        except OSError as error:
            return error.with_traceback(None)
        finally:
            os.close(descriptor)
        return None

    def _skip(self, size: int, deadline: float) -> None:
        scrap = memoryview(bytearray(_INLINE_BYTES))
        for start in range(0, size, len(scrap)):
            self._read_into(scrap[: size - start], deadline)

    def _fill(self, size: int, deadline: float) -> None:
        buffer = self._buffer
        buffer[: self.buffered] = buffer[self._start : self._start + self.buffered]
        self._start = 0
        while self.buffered < size:
            self.buffered += self.stream.read_some(buffer[self.buffered :], deadline)

    def _read_into(self, target: memoryview, deadline: float) -> None:
        have = min(self.buffered, len(target))
        target[:have] = self._buffer[self._start : self._start + have]
        self._start += have
        self.buffered -= have
        self.stream.read_all(target[have:], deadline)
