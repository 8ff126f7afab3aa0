"""Pooled memory for large messages, whose cost is otherwise page faults.

A received block is lent to the arrays that view it, and is reused only after the last of them has gone.
"""

import collections
import contextlib
import ctypes
import mmap
import os
import threading
import time
import types
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splitstep.rpc._threads import Threads

Bytes = NDArray[np.uint8]

ALIGNMENT = 64
SLOTS = 16  # Shared segments per direction of a connection.
IDLE_SECONDS = 5.0  # Memory that goes unused for this long returns to the system.
_EVICT_SECONDS = 1.0
_SPLIT_BYTES = 1 << 21

# The first byte of a segment is its state. The sender sets LENT and the receiver ends it, with no message.
_FREE, _LENT, _SPOILED = range(3)

# The mmap module keeps a descriptor open per mapping, which would limit how many arrays a user can keep.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _capacity(size: int) -> int:
    """Sizes are rounded up so that similar ones share blocks. Pages never touched cost nothing."""
    return min(1 << (size - 1).bit_length(), size + -size % (1 << 30))


def _array_at(address: int, size: int) -> Bytes:
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


class Segment:
    """A mapping of an anonymous file, which the kernel removes with its last user."""

    address = 0
    used = 0.0

    def __init__(self, descriptor: int) -> None:
        self.capacity = os.fstat(descriptor).st_size - mmap.PAGESIZE
        if self.capacity <= 0:
            raise OSError("A shared segment is empty.")
        self._length = self.capacity + mmap.PAGESIZE
        start = _libc.mmap(
            None, self._length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0
        )
        if start == -1:
            raise OSError(ctypes.get_errno(), "Cannot map shared memory")
        self._start, self._unmap = start, _libc.munmap
        self.state = ctypes.c_uint8.from_address(start)
        self.address = start + mmap.PAGESIZE
        self.bytes = _array_at(self.address, self.capacity)
        self.view = self.bytes.__array_struct__

    def write(self, buffers: Sequence[Bytes], total: int, threads: Threads) -> None:
        """Copy the buffers in. One core cannot keep memory busy, so another gets half of a large block."""
        offset = 0
        if total < _SPLIT_BYTES:
            for buffer in buffers:
                end = offset + len(buffer)
                self.bytes[offset:end] = buffer
                offset = end + -end % ALIGNMENT
            return
        first, second = [], []
        for buffer in buffers:
            cut = max(total // 2 - offset, 0)
            if cut:
                first.append((offset, buffer[:cut]))
            if cut < len(buffer):
                second.append((offset + cut, buffer[cut:]))
            offset += len(buffer) + -len(buffer) % ALIGNMENT
        turn = threading.Lock()
        with contextlib.suppress(RuntimeError):  # The system has no thread to spare.
            threads.run(self._copy, second, turn)
        self._copy(first, threading.Lock())
        self._copy(second, turn)

    def _copy(self, pieces: list[tuple[int, Bytes]], turn: threading.Lock) -> None:
        with turn:
            while pieces:
                offset, piece = pieces.pop()
                self.bytes[offset : offset + len(piece)] = piece

    def lend(self) -> Bytes:
        return np.asarray(_SharedLoan(self))

    def __del__(self) -> None:
        if self.address:
            self._unmap(self._start, self._length)


class _SharedLoan:
    forks = 0

    def __init__(self, segment: Segment) -> None:
        self.__array_struct__ = segment.view
        self._segment = segment
        self._forks_before = self.forks

    def __del__(self) -> None:
        # After a fork another process may still view the block, so it must never be written again.
        self._segment.state.value = _FREE if self._forks_before == self.forks else _SPOILED


def _count_fork() -> None:
    _SharedLoan.forks += 1


os.register_at_fork(before=_count_fork)


class SharedPool:
    """The sender's side of a connection's segments. The caller serialises its use."""

    def __init__(self) -> None:
        self._slots: dict[int, Segment] = {}

    def take(self, size: int) -> tuple[int, Segment, int | None] | None:
        """A slot, its segment and, if that is new, a descriptor to send. None if the socket must do."""
        now = time.monotonic()
        for slot, segment in self._slots.items():
            if size <= segment.capacity <= 4 * size and segment.state.value == _FREE:
                segment.state.value, segment.used = _LENT, now
                return slot, segment, None
        spoiled = (slot for slot, segment in self._slots.items() if segment.state.value == _SPOILED)
        slot = next(spoiled, len(self._slots))
        if slot == SLOTS:
            slot = min(self._slots, key=lambda s: (self._slots[s].state.value == _LENT, self._slots[s].used))
            if self._slots[slot].state.value == _LENT and now - self._slots[slot].used < _EVICT_SECONDS:
                return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            descriptor = os.memfd_create("splitstep")
            on_failure.callback(os.close, descriptor)
            os.ftruncate(descriptor, _capacity(size) + mmap.PAGESIZE)
            segment = self._slots[slot] = Segment(descriptor)
            segment.state.value, segment.used = _LENT, now
            on_failure.pop_all()
            return slot, segment, descriptor
        return None

    def trim(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        for segment in self._slots.values():
            if 0 < segment.used < stale and segment.state.value == _FREE:
                _libc.madvise(segment.address, segment.capacity, mmap.MADV_REMOVE)
                segment.used = 0.0


_Spares = collections.deque[tuple[float, Bytes]]  # When it was last taken, and the block.


class _PrivateLoan:
    def __init__(self, block: Bytes, spares: _Spares) -> None:
        self.__array_struct__ = block.__array_struct__
        self._spare = (time.monotonic(), block)
        self._spares = spares

    def __del__(self) -> None:
        self._spares.append(self._spare)


class PrivatePool:
    """Blocks to read sockets into. It takes no lock, since blocks come back from finalizers."""

    def __init__(self) -> None:
        self._spares: dict[int, _Spares] = {}

    def take(self, size: int) -> Bytes:
        capacity = _capacity(size)
        spares = self._spares.setdefault(capacity, collections.deque(maxlen=SLOTS))
        try:
            _, block = spares.pop()
        except IndexError:
            block = np.empty(capacity + ALIGNMENT, np.uint8)
            block = block[-block.ctypes.data % ALIGNMENT :]
        return np.asarray(_PrivateLoan(block, spares))[:size]

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        stale = time.monotonic() - idle_seconds
        for spares in list(self._spares.values()):
            with contextlib.suppress(IndexError):
                while spares[0][0] <= stale:
                    spares.popleft()
