"""Pooled memory for large messages, whose cost is otherwise page faults.

A received block is lent to the arrays that view it, and is reused only after the last of them has gone.
"""

import collections
import contextlib
import ctypes
import functools
import mmap
import os
import threading
import time
import types
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from splitstep.rpc._interrupts import Finalized, WeakList
from splitstep.rpc._threads import ThreadPool, log

Bytes = NDArray[np.uint8]

ALIGNMENT = 64
SLOTS = 16  # Shared segments per direction of a connection.
IDLE_SECONDS = 5.0  # Memory that goes unused for this long returns to the system.
_EVICT_SECONDS = 1.0
_SPLIT_BYTES = 1 << 21

# The first byte of a segment is its state. The sender sets LENT and the receiver ends it, with no message.
# A SPOILED segment is never written again, and the sender replaces it.
_FREE, _LENT, _SPOILED = range(3)

# Linux's values. Python has names for none of them, or only in some builds.
_PROT_NONE, _MFD_CLOEXEC, _MADV_REMOVE, _MREMAP_TO_ADDRESS = 0, 1, 9, 3
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

# The mmap module keeps a descriptor open per mapping, which would limit how many arrays a user can keep.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = _libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _capacity(size: int) -> int:
    """Round a size up, so that similar ones share blocks. Pages never touched cost nothing."""
    return min(1 << (size - 1).bit_length(), size + -size % (1 << 30))


def view_of(address: int, size: int, owner: object = None) -> Bytes:
    """Return an array over existing memory, which keeps `owner` alive."""
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner))


def _anonymous_file() -> int:
    """Return a new file in memory. Builds of Python for old systems, as conda's, lack `os.memfd_create`."""
    if not hasattr(_libc, "memfd_create"):
        raise OSError("This C library has no memfd_create.")
    descriptor: int = _libc.memfd_create(b"splitstep", _MFD_CLOEXEC)
    if descriptor == -1:
        raise OSError(ctypes.get_errno(), "Cannot make shared memory")
    return descriptor


class _Mapping(Finalized):
    """A range of addresses that maps a file, until this object is freed."""

    def __init__(self, descriptor: int, offset: int, size: int, protection: int, flags: int) -> None:
        self.address: int = _libc.mmap(None, size, protection, flags, descriptor, offset)
        if self.address == -1:
            number = ctypes.get_errno()
            raise OSError(number, f"Cannot map {size} bytes of shared memory: {os.strerror(number)}")
        self.finalize = functools.partial(_libc.munmap, self.address, size)


class Segment:
    """A mapping of an anonymous file, which the kernel removes with its last user: a page, then the data."""

    used = 0.0

    def __init__(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        self.capacity = size - mmap.PAGESIZE
        if self.capacity <= 0:
            raise OSError("A shared segment is empty.")
        mapping = _Mapping(descriptor, 0, size, _READ_WRITE, mmap.MAP_SHARED)
        self.state = view_of(mapping.address, 1, mapping).data
        self.address = mapping.address + mmap.PAGESIZE
        self.bytes = view_of(self.address, self.capacity, mapping)

    def write(self, buffers: Sequence[Bytes], total: int, threads: ThreadPool) -> None:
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


class ReceivedSegment(Segment):
    """The receiver's mapping of a segment, which it lends to the arrays of one message at a time.

    Parent and child must not see each other's writes after a fork. So a second, copy-on-write mapping of the
    file is kept in reserve, and is moved over the shared one before a fork. That copies nothing, and loses no
    write of another thread's.
    """

    def __init__(self, descriptor: int) -> None:
        try:
            super().__init__(descriptor)
            self._reserve = [_Mapping(descriptor, mmap.PAGESIZE, self.capacity, _PROT_NONE, mmap.MAP_PRIVATE)]
        except OSError:
            os.pwrite(descriptor, bytes([_SPOILED]), 0)
            raise
        self._view = self.bytes.__array_struct__
        self._state_after_loan = bytearray([_FREE])
        self._end_loan = functools.partial(self.state.__setitem__, slice(None), self._state_after_loan)
        _received.add(self)
        if _forks_under_way:
            self.make_private()

    def lend(self) -> Bytes:
        loan = _Loan()
        loan.__array_struct__, loan.owner, loan.finalize = self._view, self, self._end_loan
        return np.asarray(loan)

    def make_private(self) -> None:
        """Switch to the copy-on-write mapping. The loan under way, or else the next, is the last."""
        self._state_after_loan[0] = _SPOILED
        try:
            reserve = self._reserve.pop()
        except IndexError:
            return
        size = ctypes.c_size_t(self.capacity)
        source, target = ctypes.c_void_p(reserve.address), ctypes.c_void_p(self.address)
        # Once it has moved, its old addresses are free for others and must not be unmapped.
        unmap, reserve.finalize = reserve.finalize, int
        if (
            _libc.mprotect(source, size, _READ_WRITE) == -1
            or _libc.mremap(source, size, size, _MREMAP_TO_ADDRESS, target) == -1
        ):
            reason = os.strerror(ctypes.get_errno())
            log.warning("A forked child will share received arrays with its parent: %s", reason)
            unmap()


class _Loan(Finalized):
    """The base of the arrays that view a block. Its end gives the block back."""

    __array_struct__: object
    owner: object


_received: WeakList[ReceivedSegment] = WeakList()
_forks_under_way: list[None] = []


def _before_fork() -> None:
    _forks_under_way.append(None)
    for segment in _received:
        segment.make_private()


os.register_at_fork(
    before=_before_fork, after_in_parent=_forks_under_way.pop, after_in_child=_forks_under_way.clear
)


class SharedPool:
    """The shared segments that one connection sends in. Only one thread at a time may use it."""

    def __init__(self) -> None:
        self._slots: dict[int, Segment] = {}

    def take(self, size: int) -> tuple[int, Segment, int | None] | None:
        """Return a slot, its segment and, if that is new, a descriptor. Return None to use the socket."""
        now = time.monotonic()
        for slot, segment in self._slots.items():
            if size <= segment.capacity <= 4 * size and segment.state[0] == _FREE:
                segment.state[0], segment.used = _LENT, now
                return slot, segment, None
        spoiled = (slot for slot, segment in self._slots.items() if segment.state[0] == _SPOILED)
        slot = next(spoiled, len(self._slots))
        if slot == SLOTS:
            slot = min(self._slots, key=lambda s: (self._slots[s].state[0] == _LENT, self._slots[s].used))
            if self._slots[slot].state[0] == _LENT and now - self._slots[slot].used < _EVICT_SECONDS:
                return None
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            descriptor = _anonymous_file()
            on_failure.callback(os.close, descriptor)
            os.ftruncate(descriptor, _capacity(size) + mmap.PAGESIZE)
            segment = self._slots[slot] = Segment(descriptor)
            segment.state[0], segment.used = _LENT, now
            on_failure.pop_all()
            return slot, segment, descriptor
        return None

    def trim(self) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        for segment in self._slots.values():
            if 0 < segment.used < stale and segment.state[0] == _FREE:
                _libc.madvise(segment.address, segment.capacity, _MADV_REMOVE)
                segment.used = 0.0


_Spares = collections.deque[tuple[float, Bytes]]  # When it was last taken, and the block.


def _aligned(size: int) -> Bytes:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


class PrivatePool:
    """A pool of blocks to read sockets into. It takes no lock, since finalizers give blocks back."""

    def __init__(self) -> None:
        self._spares: dict[int, _Spares] = {}

    def take(self, size: int) -> Bytes:
        capacity = _capacity(size)
        spares = self._spares.setdefault(capacity, collections.deque(maxlen=SLOTS))
        try:
            _, block = spares.pop()
        except IndexError:
            try:
                block = _aligned(capacity)
            except MemoryError:
                self.trim(0)
                return _aligned(size)
        loan = _Loan()
        loan.__array_struct__ = block.__array_struct__
        loan.finalize = functools.partial(spares.append, (time.monotonic(), block))
        return np.asarray(loan)[:size]

    def trim(self, idle_seconds: float = IDLE_SECONDS) -> None:
        stale = time.monotonic() - idle_seconds
        for spares in list(self._spares.values()):
            with contextlib.suppress(IndexError):
                while spares[0][0] <= stale:
                    spares.popleft()
