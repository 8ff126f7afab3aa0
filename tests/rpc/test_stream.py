"""An interrupted write delivers its bytes once and in order, or not at all."""

import contextlib
import itertools
import math
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitstep.rpc._threads import ThreadPool
from splitstep.rpc._transport.stream import Stream
from tests.rpc import work

DATA = random.Random(0).randbytes(24 << 20)


class Interrupt(BaseException):
    pass


@contextlib.contextmanager
def connected(family):
    if family == "unix":
        near, far = socket.socketpair()
    else:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = socket.create_connection(listener.getsockname())
            far = listener.accept()[0]
    far.settimeout(30)
    threads = ThreadPool("test")
    with far, contextlib.closing(Stream(near, threads)) as stream:
        yield stream, far
    threads.close(30)


def delivered(stream, reading):
    """What the other end read, if one more write follows."""
    with stream.lock:
        stream.write_small(b"end")
    stream.flush(time.monotonic() + 30)
    stream.close()
    return reading.result()


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


@pytest.mark.parametrize("family", ["tcp", "unix"])
@pytest.mark.parametrize("seed", range(4))
def test_a_signal_during_a_large_write_loses_and_repeats_nothing(family, seed):
    def interrupt(*_):
        raise Interrupt

    def read_and_signal(sock):
        start, wanted = bytearray(), random.Random(seed).randrange(1, 4 << 20)
        while len(start) < wanted:
            start += sock.recv(wanted - len(start))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return start + read_to_end(sock)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with connected(family) as (stream, far), ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read_and_signal, far)
            with pytest.raises(Interrupt), stream.lock:
                stream.write([DATA[:100], memoryview(DATA)[100:]], math.inf)
            whole = delivered(stream, reading) == DATA + b"end"
            assert whole
    finally:
        signal.signal(signal.SIGUSR1, previous)


WRITES = {
    "small": lambda stream, data: stream.write_small(data),
    "patient": lambda stream, data: stream.write([data[:9], data[9:]], 1e-9),
    "batched": lambda stream, data: stream.write([data], 0.0),
}


@pytest.mark.parametrize("family", ["tcp", "unix"])
@pytest.mark.parametrize("write", WRITES)
def test_an_interrupt_after_any_call_leaves_the_stream_usable(family, write):
    """Python runs signal handlers as a function starts and as a built-in one returns. This tries each."""
    data = DATA[: 5 << 20]
    for moment in itertools.count():
        moments = itertools.count()

        def interrupt(frame, event, _, moment=moment, moments=moments):
            ours = frame.f_globals["__name__"] in (Stream.__module__, ThreadPool.__module__)
            if ours and event in ("call", "c_return") and next(moments) == moment:
                raise Interrupt

        with connected(family) as (stream, far), ThreadPoolExecutor(1) as pool:
            with contextlib.suppress(Interrupt), stream.lock:
                sys.setprofile(interrupt)
                try:
                    WRITES[write](stream, data)
                finally:
                    sys.setprofile(None)
            got = delivered(stream, pool.submit(read_to_end, far))
        intact = got in (b"end", data + b"end")
        assert intact, f"interrupted at moment {moment}"
        if next(moments) <= moment:
            assert len(got) == len(data) + 3
            break


def test_every_write_to_a_closed_peer_fails():
    with connected("unix") as (stream, far):
        far.close()
        for write in [WRITES["small"], *WRITES.values()]:
            with pytest.raises(BrokenPipeError), stream.lock:
                write(stream, b"some bytes")


@pytest.mark.parametrize("broken", ["the send", "the thread"])
def test_a_backlog_that_cannot_be_sent_ends_the_connection(monkeypatch, broken):
    with connected("tcp") as (stream, far):
        if broken == "the send":
            monkeypatch.setattr(stream, "_send", lambda *_: work.throw(AttributeError))
        else:
            monkeypatch.setattr(stream.threads, "run", work.no_thread)
        with contextlib.suppress(RuntimeError), stream.lock:
            stream.write([b"some bytes"], 0.0)
        assert read_to_end(far) == b""


def test_a_large_write_needs_no_limit_on_the_kernels_queue(monkeypatch):
    monkeypatch.setattr("splitstep.rpc._transport.stream._NOTSENT_LOWAT", 9999)
    with connected("tcp") as (stream, far), ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_to_end, far)
        with stream.lock:
            stream.write([DATA[: 5 << 20]], math.inf)
        assert len(delivered(stream, reading)) == (5 << 20) + 3


def test_with_no_memory_for_a_copy_a_write_is_sent_whole_or_not_at_all(monkeypatch):
    def no_copy(part):
        raise MemoryError

    data = DATA[: 5 << 20]
    with connected("unix") as (stream, far), ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_to_end, far)
        with monkeypatch.context() as patch, stream.lock:
            patch.setattr("splitstep.rpc._transport.stream.bytes", no_copy, raising=False)
            with pytest.raises(MemoryError):
                stream.write([b"never begun"], 0.0)
            stream.write([data], 1e-9)
        whole = delivered(stream, reading) == data + b"end"
        assert whole
