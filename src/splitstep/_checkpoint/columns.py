"""Rows as bytes in storage, and the checked ways to read them.

A volume is the stream of bytes that one writer made. A column is a matrix of bytes in a volume, row after
row. Reads of many rows go by chunks, each with a CRC-32C in the manifest. Reads of single rows use the row
checks, a second column of 4 bytes a row.
"""

import errno
import functools
import hashlib
import itertools
import mmap
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import fastcrc
import numpy as np

from splitstep._checkpoint.storage import Location
from splitstep._spec.arrays import NDArray
from splitstep._tables import _native

CHUNK_BYTES = 4 * 2**20
CHECKSUM_BYTES = 4
MOST_CHECKED_ROW_BYTES = 2**16
_LEAST_UNMAPPED_BYTES = 2**16

ChunkIndex = tuple[int, int]  # Down and across.


class BadFileError(Exception):
    """A file of a checkpoint is not what was written. The message is the file's name and what is wrong."""


@dataclass(frozen=True)
class Volume:
    """A stream of `nbytes`, cut into the files `NAME.0`, `NAME.1` and so on every `file_bytes`."""

    name: str
    nbytes: int
    file_bytes: int

    def file(self, number: int) -> str:
        return f"{self.name}.{number}"


class VolumeFiles:
    """Reads the volumes in one folder. Threads may share it."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._maps: dict[str, tuple[mmap.mmap, NDArray]] = {}

    def __reduce__(self) -> tuple[type["VolumeFiles"], tuple[Location]]:
        return VolumeFiles, (self.folder,)

    def pin(self, volume: Volume) -> None:
        """Maps a volume into memory if possible, which makes it quick to read and safe from pruning."""
        if 0 < volume.nbytes <= volume.file_bytes and volume.name not in self._maps:
            with self.reading(volume.file(0)) as file:
                if (mapped := file.map()) is not None:
                    self._maps[volume.name] = mapped, np.frombuffer(mapped, np.uint8)

    def read(self, volume: Volume, offset: int, out: NDArray) -> None:
        """Fills a vector of bytes from `offset` in a volume."""
        if (mapped := self._mapped(volume)) is not None:
            out[...] = mapped[offset : offset + len(out)]
            if len(out) >= _LEAST_UNMAPPED_BYTES:  # Or a pass over the volume would leave it all resident.
                start = offset - offset % mmap.PAGESIZE
                self._maps[volume.name][0].madvise(mmap.MADV_DONTNEED, start, offset + len(out) - start)
            return
        while len(out):
            number, start = divmod(offset, volume.file_bytes)
            count = min(len(out), volume.file_bytes - start)
            with self.reading(volume.file(number)) as file:
                if file.read_into(start, out[:count]) < count:
                    raise BadFileError(f"{file.name} is cut short")
            offset, out = offset + count, out[count:]

    def matrix(self, column: "Column") -> NDArray | None:
        """Returns a column's bytes in place and unchecked, if its volume is mapped."""
        if (mapped := self._mapped(column.volume)) is None:
            return None
        return np.ndarray((column.rows, column.row_bytes), np.uint8, mapped, column.offset)

    def gather(self, column: "Column", rows: NDArray) -> NDArray:
        """Returns the rows of a column that have these numbers, unchecked."""
        volume, size = column.volume, column.row_bytes
        out = np.empty((len(rows), size), np.uint8)
        if (matrix := self.matrix(column)) is not None:
            _native.gather(((matrix, rows, out),))
            return out
        offsets = column.offset + rows * size
        numbers, starts = np.divmod(offsets, volume.file_bytes)
        in_two_files = starts + size > volume.file_bytes
        for index in np.flatnonzero(in_two_files):
            self.read(volume, int(offsets[index]), out[index])
        for number in np.unique(numbers[~in_two_files]).tolist():
            chosen = np.flatnonzero((numbers == number) & ~in_two_files)
            found = np.empty((len(chosen), size), np.uint8)
            with self.reading(volume.file(number)) as file:
                if not file.read_ranges(starts[chosen], found):
                    raise BadFileError(f"{file.name} is cut short")
            out[chosen] = found
        return out

    def check_end(self, volume: Volume) -> None:
        """Raises unless a volume ends where it should. No checksum would show one that goes on."""
        if (mapped := self._mapped(volume)) is not None:
            if len(mapped) > volume.nbytes:
                raise BadFileError(f"{volume.file(0)} is longer than it was written")
        elif volume.nbytes:
            number, last = divmod(volume.nbytes - 1, volume.file_bytes)
            with self.reading(volume.file(number)) as file:
                if file.read_into(last, np.empty(1, np.uint8)) == 0:
                    raise BadFileError(f"{file.name} is cut short")
                if file.read_into(last, np.empty(2, np.uint8)) == 2:
                    raise BadFileError(f"{file.name} is longer than it was written")

    @contextmanager
    def reading(self, name: str) -> Iterator[Location]:
        """Gives a file to read, and tells damage to it from a refusal of the storage."""
        try:
            yield self.folder / name
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ESTALE):
                raise BadFileError(f"{name} is missing") from error
            if error.errno == errno.EIO:
                raise BadFileError(f"{name} cannot be read ({error.strerror})") from error
            raise

    def _mapped(self, volume: Volume) -> NDArray | None:
        if volume.name not in self._maps:
            return None
        mapped, data = self._maps[volume.name]
        if min(mapped.size(), len(data)) < volume.nbytes:  # To read there would end the process.
            raise BadFileError(f"{volume.file(0)} is cut short")
        return data


@dataclass(frozen=True)
class Column:
    """A matrix of bytes at `offset` in a volume.

    Attributes:
        chunk: The height and width of a chunk: whole rows, or a part of one row if that is too long.
        checksums: The CRC-32C of each chunk, in order.
    """

    volume: Volume
    offset: int
    rows: int
    row_bytes: int
    chunk: tuple[int, int]
    checksums: bytes
    row_checks: "Column | None" = None

    def __post_init__(self) -> None:
        height, width = self.chunk
        if min(height, width) < 1 or (height > 1 and width < self.row_bytes):
            raise ValueError(f"{self.chunk} is no shape for a chunk")
        if len(self.checksums) != CHECKSUM_BYTES * -(-self.rows // height) * -(-self.row_bytes // width):
            raise ValueError(f"the chunks of {self.volume.name} do not fit the array's shape")

    def chunks(self) -> Iterator[ChunkIndex]:
        return itertools.product(
            range(-(-self.rows // self.chunk[0])), range(-(-self.row_bytes // self.chunk[1]))
        )

    def chunk_shape(self, index: ChunkIndex) -> tuple[int, int]:
        """Returns the height and width of a chunk, which are less at the edges."""
        height, width = self.chunk
        return min(height, self.rows - index[0] * height), min(width, self.row_bytes - index[1] * width)

    def checksum(self, index: ChunkIndex) -> bytes:
        start = CHECKSUM_BYTES * (index[0] * -(-self.row_bytes // self.chunk[1]) + index[1])
        return self.checksums[start : start + CHECKSUM_BYTES]

    def read_chunk(self, files: VolumeFiles, index: ChunkIndex, out: NDArray | None = None) -> NDArray:
        """Reads and checks a chunk, straight into `out` if that is a contiguous matrix of its shape."""
        if out is None or out.shape != self.chunk_shape(index) or not out.flags.c_contiguous:
            out = np.empty(self.chunk_shape(index), np.uint8)
        offset = self.offset + index[0] * self.chunk[0] * self.row_bytes + index[1] * self.chunk[1]
        files.read(self.volume, offset, out.reshape(-1))
        if crc32c(out) != self.checksum(index):
            raise BadFileError(f"{self._place(offset, out.size)} does not match its checksum")
        return out

    def take(self, files: VolumeFiles, rows: NDArray) -> NDArray:
        """Returns the rows with these numbers, checked."""
        if self.row_checks is None:
            return self.take_by_chunks(files, rows)
        found = files.gather(self, rows)
        wrong = hash_rows(found, rows, self.salt) != files.gather(self.row_checks, rows).view(np.uint32)[:, 0]
        if wrong.any():
            offset = self.offset + int(rows[wrong.argmax()]) * self.row_bytes
            raise BadFileError(f"{self._place(offset, self.row_bytes)} does not match its checksum")
        return found

    def take_by_chunks(self, files: VolumeFiles, rows: NDArray) -> NDArray:
        """Returns the rows with these numbers, having read and checked each chunk that has one of them."""
        out = np.empty((len(rows), self.row_bytes), np.uint8)
        (height, width), downs = self.chunk, rows // self.chunk[0]
        for down in np.unique(downs).tolist():
            chosen = np.flatnonzero(downs == down)
            for left in range(0, self.row_bytes, width):
                chunk = self.read_chunk(files, (down, left // width))
                out[chosen, left : left + width] = chunk.take(rows[chosen] - down * height, 0)
        return out

    def check_metadata(self, files: VolumeFiles) -> None:
        """Checks the files that go with the column and are no chunks of it. Format 2 has none."""

    @cached_property
    def salt(self) -> int:
        return row_salt(self.volume.name, self.offset)

    def _place(self, offset: int, nbytes: int) -> str:
        first, last = (self.volume.file(at // self.volume.file_bytes) for at in (offset, offset + nbytes - 1))
        names = first if first == last else f"{first} or {last}"
        return f"{names} from byte {offset % self.volume.file_bytes:,}"


def take_mapped(parts: Sequence[tuple[VolumeFiles, Column, slice]], rows: NDArray, out: NDArray) -> NDArray:
    """Copies each span of `rows` from its own column to `out`, in one pass. Returns which rows are sound.

    The others are not mapped, have no checks of their own or are damaged, which `Column.take` tells apart.
    """
    checks, salts = np.empty((len(rows), CHECKSUM_BYTES), np.uint8), np.zeros(len(rows), np.int64)
    moves = []
    for files, column, span in parts:
        with suppress(BadFileError):
            matrix = files.matrix(column)
            stored = files.matrix(column.row_checks) if column.row_checks else None
            if matrix is not None and stored is not None:
                moves += [(matrix, some := rows[span], out[span]), (stored, some, checks[span])]
                salts[span] = column.salt
    if not moves:
        return np.zeros(len(rows), bool)
    _native.gather(tuple(moves))
    sound: NDArray = (hash_rows(out, rows, salts) == checks.view(np.uint32)[:, 0]) & (salts != 0)
    return sound


def choose_chunk(row_bytes: int) -> tuple[int, int]:
    return (
        (CHUNK_BYTES // max(1, row_bytes), max(1, row_bytes))
        if row_bytes <= CHUNK_BYTES
        else (1, CHUNK_BYTES)
    )


def crc32c(data: NDArray) -> bytes:
    """Returns the CRC-32C of contiguous bytes. Other threads run meanwhile."""
    return fastcrc.crc32.iscsi(data.reshape(-1).data).to_bytes(CHECKSUM_BYTES, "little")


def row_salt(volume: str, offset: int) -> int:
    """Returns the number that ties row checks to their column."""
    return zlib.crc32(f"{volume}@{offset}".encode()) + 1


def hash_rows(matrix: NDArray, numbers: NDArray, salt: int | NDArray) -> NDArray:
    """Returns 32 bits for each row of contiguous bytes, which depend on its bytes and its number.

    It is multiply-shift hashing, which NumPy does for all rows in one call, as it cannot do a CRC.
    """
    size = matrix.shape[1]
    words = matrix.view(f"u{min(8, size & -size)}")
    multipliers = _multipliers()
    sums = np.einsum("ij,j->i", words, multipliers[1 : 1 + words.shape[1]])
    sums += (numbers + salt).view(np.uint64) * multipliers[0]
    high: NDArray = sums.view(np.uint32)[1::2]
    return high


@functools.cache
def _multipliers() -> NDArray:
    stream = hashlib.shake_128(b"splitstep row checks").digest(8 * (1 + MOST_CHECKED_ROW_BYTES))
    return np.frombuffer(stream, np.uint64) | np.uint64(1)
