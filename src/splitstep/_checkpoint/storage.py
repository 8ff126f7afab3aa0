"""The one interface to folders and object stores, and its implementation for file systems."""

import errno
import io
import mmap
import os
import posixpath
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, final

import numpy as np

from splitstep._spec.arrays import NDArray

# Elsewhere, as on NFS, a mapped file that another host deletes ends the process with SIGBUS.
_LOCAL_FILE_SYSTEMS = frozenset({"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"})
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)
_WRITE_BACK_BYTES = 16 * 2**20
_READ_BYTES = 2**19  # Larger reads of one file by several threads were slower from disk.


class OutputStream(Protocol):
    """Appends bytes to the files `NAME.0`, `NAME.1` and so on, each of up to `file_bytes`."""

    file_bytes: int

    def write(self, data: NDArray) -> None:
        """Appends a vector of bytes, which may change once this returns."""

    def flush(self) -> None:
        """Ends the stream, and returns when all of it is durable."""

    def close(self) -> None:
        """Frees what the stream holds, flushed or not."""


@dataclass(frozen=True)
class Location(ABC):
    """The absolute path of a file or folder, in a file system or an object store. It travels by pickle.

    Methods raise `OSError`, and `FileNotFoundError` for a file that is absent.
    """

    text: str
    has_folders: ClassVar[bool]  # Whether folders are real, so that they can be empty and can be renamed.

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Self:
        return type(self)(posixpath.join(self.text, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.text)

    @property
    def parent(self) -> Self:
        return type(self)(posixpath.dirname(self.text))

    @abstractmethod
    def names(self) -> list[str]:
        """Lists the files and folders directly in this folder: none if it is not one."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def read(self, most_bytes: int) -> bytes:
        """Reads the whole file. Of a longer one than `most_bytes` it may leave out the rest."""

    @abstractmethod
    def read_into(self, offset: int, out: NDArray) -> int:
        """Reads from `offset` into a vector of bytes. Returns how many it read: fewer if the file ends."""

    def read_ranges(self, offsets: NDArray, out: NDArray) -> bool:
        """Fills each row of a matrix of bytes from its offset. Returns whether the file had them all."""
        return all(self.read_into(at, row) == len(row) for at, row in zip(offsets.tolist(), out, strict=True))

    @abstractmethod
    def touch(self) -> None:
        """Makes an empty file, in a folder that exists."""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Writes a file durably, in a folder that exists."""

    @abstractmethod
    def stream(self) -> OutputStream:
        """Starts new files that are named after this location."""

    @abstractmethod
    def publish(self, data: bytes, target: Self) -> None:
        """Gives `target` the contents `data` at one stroke, and removes this file.

        Removing this file beforehand revokes that: `FileNotFoundError` is raised, and `target` is as it was.
        """

    @abstractmethod
    def remove(self) -> None:
        """Removes a file, or a folder with all that is in it. Absence is no error."""

    # What follows means nothing to an object store.

    def make_folder(self) -> None:  # noqa: B027
        """Makes this folder and those above it, durably."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Removes this folder if nothing is in it."""

    def sync(self) -> None:  # noqa: B027
        """Makes the list of this folder's files durable."""

    def revalidate(self) -> None:  # noqa: B027
        """Drops what this host has cached about whether the file exists."""

    def move(self, target: Self) -> None:
        """Renames this folder. Requires `has_folders`."""
        raise NotImplementedError

    def is_link(self) -> bool:
        return False

    def map(self) -> mmap.mmap | None:
        """Maps the file into memory, if that is safe. The map stays valid when the file is removed."""
        return None


@final
class LocalPath(Location):
    """A path in a file system, which may be one that several hosts mount."""

    has_folders = True

    def __fspath__(self) -> str:
        return self.text

    def names(self) -> list[str]:
        try:
            return os.listdir(self)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def is_file(self) -> bool:
        try:
            os.close(
                os.open(self, os.O_RDONLY | os.O_NONBLOCK)
            )  # Unlike `isfile`, it says if we may not look.
        except (FileNotFoundError, NotADirectoryError):
            return False
        return os.path.isfile(self)

    def read(self, most_bytes: int) -> bytes:
        with _open_to_read(self) as file:
            return file.read(min(most_bytes, os.fstat(file.fileno()).st_size))

    def read_into(self, offset: int, out: NDArray) -> int:
        with _open_to_read(self) as file:
            file.seek(offset)
            starts = range(0, len(out), _READ_BYTES)
            return sum(file.readinto(out[start : start + _READ_BYTES].data) for start in starts)

    def read_ranges(self, offsets: NDArray, out: NDArray) -> bool:
        with open(self, "rb", buffering=0) as file:
            data = b"".join([os.pread(file.fileno(), out.shape[1], offset) for offset in offsets.tolist()])
        if len(data) == out.size:
            out[...] = np.frombuffer(data, np.uint8).reshape(out.shape)
        return len(data) == out.size

    def touch(self) -> None:
        os.close(os.open(self, os.O_WRONLY | os.O_CREAT, 0o666))

    def write(self, data: bytes, mode: str = "wb") -> None:
        with open(self, mode) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def stream(self) -> OutputStream:
        return _FileStream(LocalPath(f"{self}.0"))

    def publish(self, data: bytes, target: Self) -> None:
        self.write(data, mode="r+b")
        self.parent.sync()
        os.replace(self, target)
        target.parent.sync()

    def remove(self) -> None:
        if os.path.isdir(self) and not self.is_link():
            shutil.rmtree(self, ignore_errors=True)
        else:
            with suppress(FileNotFoundError):
                os.unlink(self)

    def make_folder(self) -> None:
        if not os.path.isdir(self):
            self.parent.make_folder()
            os.makedirs(self, exist_ok=True)
            self.parent.sync()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self)

    def sync(self) -> None:
        try:
            descriptor = os.open(self, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:  # CIFS and many FUSE file systems cannot sync a folder.
                raise

    def revalidate(self) -> None:
        if self.parent != self:
            self.parent.revalidate()
            with suppress(OSError):  # Opening a folder makes an NFS client check what it has cached of it.
                os.close(os.open(self.parent, os.O_RDONLY))

    def move(self, target: Self) -> None:
        os.rename(self, target)
        target.parent.sync()
        self.parent.sync()

    def is_link(self) -> bool:
        return os.path.islink(self)

    def map(self) -> mmap.mmap | None:
        if _file_system(self.text) not in _LOCAL_FILE_SYSTEMS or not os.path.getsize(self):
            return None
        with _open_to_read(self) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class _FileStream:
    file_bytes = 2**62

    def __init__(self, path: LocalPath) -> None:
        self._file = open(path, "xb")  # noqa: SIM115
        self._written = self._advised = 0

    def write(self, data: NDArray) -> None:
        self._written += self._file.write(data.data)
        if self._written - self._advised >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on what has been written, and does not wait for it.
            length = self._written - self._advised
            os.posix_fadvise(self._file.fileno(), self._advised, length, os.POSIX_FADV_DONTNEED)
            self._advised = self._written

    def flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # `write` or `flush` has raised it already.
            self._file.close()


def _open_to_read(path: str | LocalPath) -> io.BufferedReader:
    """Opens a file for reading with a 4 KiB buffer, where Python 3.14 would allocate 128 KiB."""
    return io.BufferedReader(io.FileIO(os.fspath(path)), 4096)


def _file_system(path: str) -> str | None:
    """Returns the type of the file system that holds `path`, if the system tells."""
    path, found, longest = os.path.realpath(path), None, 0
    with suppress(OSError), _open_to_read("/proc/self/mounts") as mounts:
        for _, escaped, kind, *_ in map(bytes.split, mounts):
            place = posixpath.join(os.fsdecode(escaped.decode("unicode_escape").encode("latin-1")), "")
            if path.startswith(place) and len(place) >= longest:
                found, longest = kind.decode(), len(place)
    return found
