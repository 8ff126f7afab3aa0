"""A save: one process begins it, any number write their rows, and one commits it.

Until the commit nothing of an older checkpoint at the same path is touched.
"""

import dataclasses
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from splitstep._checkpoint import folders
from splitstep._checkpoint.columns import (
    CHECKSUM_BYTES,
    MOST_CHECKED_ROW_BYTES,
    Column,
    Volume,
    choose_chunk,
    crc32c,
    hash_rows,
    row_salt,
)
from splitstep._checkpoint.contents import IDS_IN_PAGE, Base, Contents, StoredRows, encode
from splitstep._checkpoint.errors import CheckpointError, listed, storage_errors
from splitstep._checkpoint.manifest import Entry, LaggedTable, Manifest
from splitstep._checkpoint.parallel import BACKGROUND_THREADS, THREADS, in_parallel
from splitstep._checkpoint.storage import Location, OutputStream
from splitstep._spec.arrays import NDArray, is_inexact

if TYPE_CHECKING:
    from splitstep._checkpoint.reading import CheckpointReader

SMALLEST_CHECKED_BYTES = 2**14  # A smaller column is as quick to check whole.
_ACTION = "save the checkpoint"


class RowSource(Protocol):
    """Rows that are read a slice at a time, from several threads. An array is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> NDArray: ...


@dataclass(frozen=True)
class RowGroup:
    """The same rows of one or more arrays, such as a table and its optimizer state, to be written.

    Attributes:
        ids: The sorted keys of a keyed table's rows, or the sorted numbers of the rows that changed. None for
            all the numbered rows of the stripe.
        incremental: Whether rows that are absent here are as the checkpoint's base has them.
    """

    stripe: int
    arrays: Mapping[Entry, RowSource]
    ids: NDArray | None = None
    incremental: bool = False


@dataclass(frozen=True)
class PendingCheckpoint:
    """A save in progress, which any process that shares the storage may write to."""

    group: Location

    @property
    def path(self) -> Location:
        return self.group.parent


@dataclass(frozen=True)
class WriteResult:
    """What one writer has made durable."""

    stored: tuple[StoredRows, ...]
    lagged: tuple[LaggedTable, ...]
    nan: bool  # Whether any param has one, or gets one when it is caught up.


def begin(path: folders.AnyPath) -> PendingCheckpoint:
    """Starts a save to a folder that is new, empty or a checkpoint."""
    folder = folders.locate(path)
    with storage_errors(_ACTION, folder):
        return PendingCheckpoint(folders.start_group(folder))


def write(
    pending: PendingCheckpoint,
    groups: Iterable[RowGroup],
    lagged: Sequence[LaggedTable] = (),
    background: bool = False,
) -> WriteResult:
    """Writes one process's rows, which must not change until this returns."""
    in_params = {name for table in lagged for name in (*table.columns, ("history", table.history))}
    with storage_errors(_ACTION, pending.path), ExitStack() as stack:
        folders.require_pending(pending.group)
        writer = _Writer(pending.group, stack, in_params, BACKGROUND_THREADS if background else THREADS)
        try:
            stored = [writer.add(group) for group in groups]
            return WriteResult(writer.finish(stored), tuple(lagged), writer.nan)
        except FileNotFoundError:
            folders.require_pending(pending.group)
            raise


def prepare(
    pending: PendingCheckpoint,
    manifest: Manifest,
    results: Sequence[WriteResult],
    base: "CheckpointReader | None" = None,
) -> Contents:
    """Joins the writers' results into what `commit` takes. Raises unless they make up a whole checkpoint.

    Arrays that only the writers knew of, such as a table's history, are added to the manifest. `base` is the
    checkpoint of the same series that incremental rows build on.
    """
    stored = tuple(rows for result in results for rows in result.stored)
    entries = dict.fromkeys([*manifest.entries, *(entry for rows in stored for entry in rows.columns)])
    lagged = {table.path: table for result in results[::-1] for table in result.lagged}
    manifest = dataclasses.replace(manifest, entries=tuple(entries), lagged=tuple(lagged.values()))
    contents = Contents(manifest, pending.group.name, stored, nan=any(result.nan for result in results))
    gaps = [
        f"the shards differ in the steps that {table.path} has yet to catch up on"
        for result in results
        for table in result.lagged
        if table != lagged[table.path]
    ]
    if base and (changes := [entry for rows in stored if rows.incremental for entry in rows.columns]):
        link, before = Base(base.path.name, base.contents.group), base.contents
        contents = dataclasses.replace(contents, bases=(link, *before.bases), nan=contents.nan or before.nan)
        gaps += [
            f"{link.folder} lacks {entry.name}" for entry in changes if (entry, 0) not in before.by_stripe
        ]
    if gaps := [*gaps, *contents.gaps()]:
        raise CheckpointError(f"Cannot {_ACTION} {pending.path}:{listed(gaps)}")
    return contents


def commit(pending: PendingCheckpoint, contents: Contents) -> None:
    """Makes the save the checkpoint at its path, at one stroke and durably. If that fails, it cleans up."""
    try:
        data = encode(contents)
    except BaseException:
        discard(pending)
        raise
    with storage_errors(_ACTION, pending.path):
        folders.publish_group(pending.group, data)


def discard(pending: PendingCheckpoint) -> None:
    """Removes what a save wrote that will not be committed. Never raises."""
    folders.abandon_group(pending.group)


class _VolumeWriter:
    """Appends to a volume, whose first file is made when there is something to put in it."""

    def __init__(self, location: Location, stack: ExitStack) -> None:
        self.volume = Volume(location.name, 0, 1)
        self._location = location
        self._stack = stack
        self._stream: OutputStream | None = None

    def append(self, data: NDArray) -> None:
        if self._stream is None:
            self._stream = self._stack.enter_context(closing(self._location.stream()))
        self._stream.write(data.reshape(-1))
        self.volume = Volume(self.volume.name, self.volume.nbytes + data.size, self._stream.file_bytes)

    def flush(self) -> None:
        if self._stream is not None:
            self._stream.flush()


@dataclass(frozen=True)
class _Band:
    """Rows that make one chunk, or one row that makes several, ready to be written."""

    data: NDArray
    checksums: bytes
    row_checks: NDArray | None
    nan: bool


class _Writer:
    """Writes columns one after another. Threads fetch and check the chunks ahead of it."""

    def __init__(
        self, group: Location, stack: ExitStack, in_params: set[tuple[str, str]], threads: int
    ) -> None:
        self.nan = False
        self._threads = threads
        self._group = group
        self._in_params = in_params
        name = uuid.uuid4().hex[-16:]
        self._rows = _VolumeWriter(group / f"rows-{name}", stack)
        self._checks = _VolumeWriter(group / f"checks-{name}", stack)

    def add(self, group: RowGroup) -> StoredRows:
        columns, ids = {}, group.ids
        for entry, source in group.arrays.items():
            if isinstance(source, np.ndarray) and not source.ndim:
                source = source[None]
            numbers = entry.stripe(group.stripe, entry.stripes)
            rows = len(numbers if ids is None else ids)
            if len(source) != rows or (ids is None) == (entry.keyed or group.incremental):
                raise ValueError(
                    f"Stripe {group.stripe} of {entry.name} has {len(source)} rows for {rows} ids."
                )
            in_params = entry.part == "params" or (entry.part, entry.path) in self._in_params
            columns[entry] = self._column(entry, source, in_params or entry.part != "opt_state", in_params)
        if ids is None:
            return StoredRows(group.stripe, rows, columns)
        if (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"The ids of {entry.name} must be sorted and distinct.")
        padded = np.append(ids, ids[-1:].repeat(-len(ids) % IDS_IN_PAGE)).astype(np.int64, copy=False)
        pages = padded.reshape(-1, IDS_IN_PAGE)
        index = [
            self._column(Entry("ids", "", a.shape, a.dtype), a, a is pages) for a in (pages, pages[:, 0])
        ]
        return StoredRows(group.stripe, rows, columns, group.incremental, *index)

    def finish(self, stored: Iterable[StoredRows]) -> tuple[StoredRows, ...]:
        """Makes all durable, and returns `stored` with the volumes' final sizes."""
        self._rows.flush()
        self._checks.flush()
        self._group.sync()

        def final(column: Column) -> Column:
            checks = column.row_checks and dataclasses.replace(column.row_checks, volume=self._checks.volume)
            return dataclasses.replace(column, volume=self._rows.volume, row_checks=checks)

        return tuple(
            dataclasses.replace(
                rows,
                columns={entry: final(column) for entry, column in rows.columns.items()},
                ids=rows.ids and final(rows.ids),
                fences=rows.fences and final(rows.fences),
            )
            for rows in stored
        )

    def _column(self, entry: Entry, source: RowSource, looked_up: bool, in_params: bool = False) -> Column:
        rows, size = len(source), entry.row_bytes
        (height, width), start, checks_start = choose_chunk(size), self._rows.volume, self._checks.volume
        checked = looked_up and size <= MOST_CHECKED_ROW_BYTES and rows * size >= SMALLEST_CHECKED_BYTES
        salt = row_salt(start.name, start.nbytes)

        def band(top: int) -> _Band:
            numbers = np.arange(top, min(rows, top + height))
            values = np.ascontiguousarray(source[top : top + len(numbers)])
            entry.require_rows(values, len(numbers))
            data = values.reshape(len(numbers), -1).view(np.uint8)
            return _Band(
                data,
                b"".join(crc32c(data[:, left : left + width]) for left in range(0, size, width)),
                np.ascontiguousarray(hash_rows(data, numbers, salt)).view(np.uint8) if checked else None,
                in_params and has_nan(values),
            )

        tops = range(0, rows if size else 0, height)
        checksums, checks_checksums = [], []
        bands = in_parallel((partial(band, top) for top in tops), min(self._threads, len(tops)))
        with closing(bands):
            for found in bands:
                self._rows.append(found.data)
                checksums.append(found.checksums)
                self.nan |= found.nan
                if found.row_checks is not None:
                    self._checks.append(found.row_checks)
                    checks_checksums.append(crc32c(found.row_checks))
        checks = None
        if checked:
            chunk = height, CHECKSUM_BYTES
            checks = Column(
                checks_start, checks_start.nbytes, rows, CHECKSUM_BYTES, chunk, b"".join(checks_checksums)
            )
        return Column(start, start.nbytes, rows, size, (height, width), b"".join(checksums), checks)


def has_nan(values: NDArray) -> bool:
    if not is_inexact(values.dtype) or not values.size:
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.isnan(values.max() if values.dtype in (np.float32, np.float64) else values).any())
