"""The launcher's standard streams, written by a thread so that no reader and no disk can hold it up.

A write neither blocks nor raises. The launcher asks `drain` whether to take more from its processes, and
so stays free to act on a signal while nobody reads.
"""

import io
import os
import select
import sys
import threading
from collections import deque
from typing import Any, TextIO

# Only a job that is being stopped gets this far ahead of its reader. It is never made to wait.
_MOST_QUEUED_BYTES = 64 << 20


class QueuedStream(io.RawIOBase):
    """A binary stream whose bytes a `_OutputThread` passes on to a file descriptor."""

    def __init__(self, descriptor: int, writer: "_OutputThread") -> None:
        self.name = self._descriptor = descriptor
        self._writer = writer

    def write(self, data: Any) -> int:
        self._writer.put(self._descriptor, bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


class Streams:
    """Standard output and error. If they are one file they keep their order, and if not, their own pace."""

    def __init__(self) -> None:
        out, err = _descriptor_of(sys.stdout), _descriptor_of(sys.stderr)
        self._writers = [_OutputThread() for _ in range(1 if os.path.sameopenfile(out, err) else 2)]
        self.stdout = QueuedStream(out, self._writers[0])
        self.stderr = QueuedStream(err, self._writers[-1])

    @property
    def reader_gone(self) -> bool:
        """Whether a pipe's reader has closed it, as `head` does."""
        return any(writer.reader_gone for writer in self._writers)

    @property
    def problem(self) -> str | None:
        """Why output was first dropped, if any was."""
        return next((writer.problem for writer in self._writers if writer.problem), None)

    def drain(self, timeout: float) -> bool:
        """Wait up to `timeout` for each stream, and return whether everything is written."""
        drained = [writer.drain(timeout) for writer in self._writers]
        return all(drained)


class _OutputThread:
    """A queue and the thread that writes it out. The thread is a daemon, since a write may never return."""

    def __init__(self) -> None:
        self.reader_gone = False
        self.problem: str | None = None
        self._queue: deque[tuple[int, bytes]] = deque()
        self._queued_bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="splitstep-output", daemon=True).start()

    def put(self, descriptor: int, data: bytes) -> None:
        with self._changed:
            if self._queued_bytes > _MOST_QUEUED_BYTES:
                self.problem = self.problem or "nobody reads it"
                return
            self._queue.append((descriptor, data))
            self._queued_bytes += len(data)
            self._changed.notify_all()

    def drain(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._queue, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                descriptor, data = self._queue[0]
            try:
                _write_all(descriptor, data)
            except BrokenPipeError:
                self.reader_gone = True
            except OSError as error:  # Later writes are still tried: a full disk may get room again.
                self.problem = self.problem or error.strerror
            with self._changed:
                self._queue.popleft()
                self._queued_bytes -= len(data)
                self._changed.notify_all()


def _write_all(descriptor: int, data: bytes) -> None:
    left = memoryview(data)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:  # Another program that shares the file has made it non-blocking.
            select.select([], [descriptor], [])


def _descriptor_of(stream: TextIO | None) -> int:
    """Return a stream's descriptor. Python has `None` for one that was closed before it started."""
    return os.open(os.devnull, os.O_WRONLY) if stream is None else stream.fileno()
