"""One leaf as a zarr3 array of shape (ceil(rows / stripes), stripes, columns), a chunk at a time.

A chunk lies within one stripe, so writers never share a file. It ends in its CRC-32C. The manifest
repeats that, which ties each chunk to its place. TensorStore writes the chunks. They are read straight
into their arrays, since TensorStore's reads take several times the CPU.
"""

import errno
import io
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import fastcrc
import numpy as np
import tensorstore as ts

from splitstep._checkpoint.manifest import CHECKSUM_BYTES, ZARR_DTYPES, Entry, chunk_counts
from splitstep._cores import own_cores

Array = np.ndarray[Any, Any]
Position = tuple[int, int, int]  # Of a chunk in the grid: down, stripe, across.
T = TypeVar("T")

CHUNK_BYTES = 4 * 2**20
WRITERS = 8  # They mostly wait for the disk.
READERS = min(8, 2 * own_cores())  # More would push each other's pieces out of the cache.
_PIECE_BYTES = 2**19  # Still in the CPU's cache when it is checked.


def choose_chunk(entry: Entry) -> tuple[int, int]:
    """Whole rows, or part of one if it is too long. The parts are even, since zarr pads the last."""
    items = CHUNK_BYTES // entry.dtype.itemsize
    columns = _even_part(entry.columns, items)
    rows = 1 if columns < entry.columns else _even_part(-(-entry.rows // entry.stripes), items // columns)
    return rows, columns


def in_parallel(tasks: Iterable[Callable[[], T]], threads: int) -> list[T]:
    """The tasks' results. Few run at once, and none is still running when this returns or raises."""
    results: list[T] = []
    running: deque[Future[T]] = deque()

    with ThreadPoolExecutor(threads, "splitstep-checkpoint") as pool:
        for task in tasks:
            if len(running) == 2 * threads:
                results.append(running.popleft().result())
            try:
                running.append(pool.submit(task))
            except RuntimeError:  # The interpreter is exiting, which is when a last save may come.
                results += [running.popleft().result() for _ in range(len(running))]
                results.append(task())
    return results + [future.result() for future in running]


@dataclass(frozen=True)
class ZarrArray:
    folder: Path
    entry: Entry
    chunk: tuple[int, int]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """Types that zarr has no settled name for are kept as their bytes."""
        return self.entry.dtype if self.entry.dtype.name in ZARR_DTYPES else np.dtype(np.uint8)

    @property
    def metadata(self) -> dict[str, Any]:
        entry, (rows, columns) = self.entry, self.chunk
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [-(-entry.rows // entry.stripes), entry.stripes, entry.columns],
            "data_type": self.dtype.name,
            "fill_value": {"b": False, "c": [0, 0]}.get(self.dtype.kind, 0),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows, 1, columns]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        }

    def positions(self, stripe: int) -> Iterator[Position]:
        """A stripe's chunks, in the order of their checksums."""
        down, across = chunk_counts(self.entry, self.chunk, stripe)
        return itertools.product(range(down), [stripe], range(across))

    def file(self, position: Position) -> Path:
        return self.folder / "c.{}.{}.{}".format(*position)

    def write(self, position: Position, stripe: Array) -> bytes:
        """Writes one chunk, durably, out of a whole stripe of shape (rows, columns). Returns its checksum."""
        top, left = position[0] * self.chunk[0], position[2] * self.chunk[1]
        piece = stripe[top : top + self.chunk[0], left : left + self.chunk[1]].view(self.dtype)
        region = self._store[top : top + len(piece), position[1], left : left + piece.shape[1]]
        try:
            region.write(piece, can_reference_source_data_indefinitely=True).commit.result()
        except ValueError as error:
            raise OSError(_reason(error)) from error
        with self.file(position).open("rb", buffering=0) as file:
            file.seek(-CHECKSUM_BYTES, os.SEEK_END)
            return file.read()

    def read(self, position: Position, checksums: bytes, index: tuple[slice, slice], out: Array) -> str:
        """Reads `index` of one chunk into `out`. Returns what is wrong with that chunk, or ""."""
        down, stripe, across = position
        start = CHECKSUM_BYTES * (down * chunk_counts(self.entry, self.chunk, stripe)[1] + across)
        expected_size = math.prod(self.chunk) * self.dtype.itemsize + CHECKSUM_BYTES
        in_place = out.shape == self.chunk and out.flags.c_contiguous
        try:
            with self.file(position).open("rb") as file:
                if (size := os.fstat(file.fileno()).st_size) != expected_size:
                    return f"has {size:,} bytes instead of {expected_size:,}"
                values = out if in_place or not out.size else np.empty(self.chunk, out.dtype)
                computed, stored = _read(file, size - CHECKSUM_BYTES, values), file.read()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
                return "is missing"
            if error.errno == errno.EIO:
                return f"cannot be read ({error.strerror})"
            raise
        if stored != checksums[start : start + CHECKSUM_BYTES]:
            return "does not have the checksum that the manifest gives for it"
        if computed != stored:
            return "does not match its checksum"
        if values is not out:
            out[...] = values[index]
        return ""

    @cached_property
    def _store(self) -> ts.TensorStore:
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{self.folder}/"},
            "metadata": self.metadata,
            "store_data_equal_to_fill_value": True,
        }
        return ts.open(spec, open=True, assume_metadata=True, context=_context()).result()


@cache
def _context() -> ts.Context:
    # No file has two writers, and some cluster file systems have no locks.
    return ts.Context({"file_io_locking": {"mode": "none"}, "file_io_concurrency": {"limit": WRITERS}})


def _read(file: io.BufferedReader, nbytes: int, values: Array) -> bytes:
    """Returns the CRC-32C of the next `nbytes`. They go into `values`, unless that is empty."""
    data = values.reshape(-1).view(np.uint8) if values.size else np.empty(_PIECE_BYTES, np.uint8)
    checksum = 0
    for start in range(0, nbytes, _PIECE_BYTES):
        piece = data[start % len(data) :][: min(_PIECE_BYTES, nbytes - start)]
        checksum = fastcrc.crc32.iscsi(piece.data[: file.readinto(piece.data)], checksum)  # Frees the GIL.
    return checksum.to_bytes(CHECKSUM_BYTES, "little")


def _even_part(total: int, most: int) -> int:
    return -(-total // -(-total // most)) if total else 1


def _reason(error: ValueError) -> str:
    """TensorStore's message, without the places in its own source."""
    return str(error).partition(" [source locations=")[0].partition(" [tensorstore_spec=")[0]
