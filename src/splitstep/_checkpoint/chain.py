"""Reads rows as they were saved, in any layout, from a checkpoint and those that it builds on.

A stripe of an array is its newest whole copy in the chain, overlaid with the rows that later links changed.
Every read is checked, and raises `DamagedError` naming the array and the file.
"""

import itertools
import math
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from splitstep._checkpoint import folders
from splitstep._checkpoint.columns import BadFileError, ChunkIndex, Column, VolumeFiles, take_mapped
from splitstep._checkpoint.contents import IDS_IN_PAGE, Contents, StoredRows
from splitstep._checkpoint.errors import ReplacedError, damaged, storage_errors
from splitstep._checkpoint.manifest import Entry
from splitstep._checkpoint.parallel import in_runs
from splitstep._checkpoint.row_index import RowIndex
from splitstep._checkpoint.storage import Location
from splitstep._spec.arrays import NDArray
from splitstep._spec.keyed import shard_of

T = TypeVar("T")
_MOST_PINNED_FILES = 256  # Each holds a file descriptor.
_MOST_INDEXED_IDS = 2**22  # Of all the arrays together. Each takes up to about 50 bytes.
_SCAN_BYTES = 32 * 2**20


@dataclass(frozen=True, eq=False)
class Link:
    """One checkpoint of a chain."""

    folder: Location
    contents: Contents
    files: VolumeFiles
    fences: dict[int, NDArray] = field(default_factory=dict)  # Those that have been read, by `id` of column.

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.folder, self.contents, self.files)


Layer = tuple[Link, StoredRows]


@dataclass(frozen=True, slots=True)
class _Task:
    """Something to read, and what to name if it is damaged."""

    link: Link
    entry: Entry | None
    run: Callable[[], object]


class Chain:
    """A checkpoint and its bases, newest first. Threads may share it, and it travels by pickle."""

    def __init__(self, links: Sequence[Link]) -> None:
        self.links = tuple(links)
        self.path = links[0].folder
        self._indexes: dict[Entry, tuple[list[Layer], RowIndex]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Chain"], tuple[Sequence[Link]]]:
        return Chain, (self.links,)

    def pin(self) -> None:
        """Maps the files into memory where that is possible, so that they outlast pruning."""
        volumes = [(link, volume) for link in self.links for volume in link.contents.volumes.values()]
        for link, volume in volumes if len(volumes) <= _MOST_PINNED_FILES else ():
            self._checked(link, None, link.files.pin, volume)

    def read(self, requests: Iterable[tuple[Entry, range, NDArray]]) -> None:
        """For each (entry, row numbers, out), fills `out`. After an error it is partly overwritten."""
        parts, copies = [], []
        for entry, rows, out in requests:
            entry.require_rows(out, len(rows))
            if not out.size:
                continue
            matrix = out.reshape(len(rows), -1)
            if not np.may_share_memory(matrix, out) or (
                matrix.shape[1] > 1 and matrix.strides[1] != out.itemsize
            ):
                copies.append((out, matrix := np.empty(matrix.shape, out.dtype)))
            parts.append((entry, rows, 0, matrix.view(np.uint8)))
        self.read_bytes(parts)
        for out, matrix in copies:
            out[...] = matrix.reshape(out.shape)

    def read_bytes(self, requests: Sequence[tuple[Entry, range, int, NDArray]]) -> None:
        """For each (entry, row numbers, first byte, out), fills a matrix of bytes from a chunk's edge."""
        whole: list[_Task] = []
        changes: dict[Link, list[Iterator[_Task]]] = {link: [] for link in reversed(self.links)}
        for entry, rows, left, out in requests:
            # The wanted rows visit the stored stripes in a cycle, and those in one stripe are evenly spaced.
            cycle = entry.stripes // math.gcd(entry.stripes, rows.step)
            for phase, first in enumerate(rows[:cycle]):
                wanted, target = rows[phase::cycle], out[phase::cycle]
                *later, (link, stored) = self._layers(entry, first % entry.stripes)
                whole += _whole_tasks(link, entry, stored.columns[entry], wanted, left, target)
                for link, stored in later:
                    changes[link].append(self._change_tasks(link, entry, stored, wanted, left, target))
        self._run(whole)
        for tasks in changes.values():
            self._run([task for some in tasks for task in some])

    def take(self, entries: Sequence[Entry], ids: NDArray) -> tuple[NDArray, list[NDArray]]:
        """Returns which `int64` ids have a row, and the rows in `entries`, which were written together.

        Row numbers must be in range. The rows of keys that are not found are undefined.
        """
        first = entries[0]
        if first.stripes == 1 and (layers := self._layers(first, 0))[0][1].ids is None:
            return np.ones(len(ids), bool), [self._gather(*layers[0], entry, ids) for entry in entries]
        layers, index = self._index(first)
        numbers, rows = index.locate(
            ids, lambda number, some: self._checked(layers[number][0], first, _search, *layers[number], some)
        )
        order = np.argsort(numbers, kind="stable")
        edges = numbers[order].searchsorted(np.arange(len(layers) + 1)).tolist()
        spans = zip(layers, itertools.pairwise(edges), strict=True)
        parts = [(*layer, slice(start, stop)) for layer, (start, stop) in spans if start < stop]
        rows, back = rows[order], np.empty_like(order)
        back[order] = np.arange(len(ids))
        found = numbers < len(layers)
        return found, [self._gather_parts(parts, entry, rows).take(back, 0) for entry in entries]

    def scan(
        self, entries: Sequence[Entry], stripe: int, stripes: int
    ) -> Iterator[tuple[NDArray, list[NDArray]]]:
        """Yields batches of keys and rows of a keyed table: those of shard `stripe` of `stripes`.

        `entries` were written together. If a key comes again, its later row replaces the earlier one.
        """
        first = entries[0]
        step = IDS_IN_PAGE * max(1, _SCAN_BYTES // (IDS_IN_PAGE * sum(8 + e.row_bytes for e in entries)))
        for saved_stripe in [stripe] if stripes == first.stripes else range(first.stripes):
            for link, stored in reversed(self._layers(first, saved_stripe)):
                for top in range(0, stored.rows, step):
                    keys = self._checked(link, first, _ids, link, stored, top, top + step)
                    mine = np.flatnonzero(shard_of(keys, stripes) == stripe)
                    if len(mine):
                        yield (
                            keys[mine],
                            [self._gather(link, stored, e, top + mine, bulk=True) for e in entries],
                        )

    def keys(self, entry: Entry) -> NDArray:
        """Returns every key that any link has for a keyed array, sorted."""
        layers = [layer for stripe in range(entry.stripes) for layer in self._layers(entry, stripe)]
        keys = np.concatenate([self._checked(link, entry, _ids, link, s, 0, s.rows) for link, s in layers])
        keys.sort(kind="stable")  # It merges the sorted runs.
        return keys[np.append(True, keys[1:] != keys[:-1])] if len(keys) else keys

    def index_like(self, other: "Chain") -> None:
        """Makes now the indexes that `other` has needed, so that no look-up waits for them."""
        for entry in list(other._indexes):
            if (entry, 0) in self.links[0].contents.by_stripe:
                self._index(entry)

    def check_sizes(self) -> None:
        """Raises if a volume is missing or has the wrong size. It reads a few bytes of each."""
        self._run(self._size_tasks(self.links))

    def verify(self, share: int = 0, shares: int = 1, trusted: Container[str] = ()) -> None:
        """Checks a share of all the bytes that a read could meet, and names all the damage.

        It passes over the links whose groups are `trusted`.
        """
        tasks = self._size_tasks(self.links[:1])
        stripes = self.links[0].contents.by_stripe
        for link, stored in {id(layer[1]): layer for key in stripes for layer in self._layers(*key)}.values():
            if link.contents.group in trusted:
                continue
            for entry, column in stored.all_columns():
                tasks.append(_Task(link, entry, partial(column.check_metadata, link.files)))
                tasks += [
                    _Task(link, entry, partial(column.read_chunk, link.files, i)) for i in column.chunks()
                ]
        self._run(tasks[share::shares])

    def chunk(self, entry: Entry) -> tuple[int, int]:
        """Returns the rows and the bytes across of the chunks in which an array is stored."""
        return self.links[0].contents.by_stripe[entry, 0].columns[entry].chunk

    def _size_tasks(self, links: Iterable[Link]) -> list[_Task]:
        volumes = ((link, volume) for link in links for volume in link.contents.volumes.values())
        return [_Task(link, None, partial(link.files.check_end, volume)) for link, volume in volumes]

    def _layers(self, entry: Entry, stripe: int) -> list[Layer]:
        """Returns the stored rows that make up a stripe, newest first. Only the last are whole."""
        layers = []
        for link in self.links:
            if (stored := link.contents.by_stripe.get((entry, stripe))) is None:
                break
            layers.append((link, stored))
            if not stored.incremental:
                return layers
        raise damaged(self.path, f"no checkpoint that it builds on has all of {entry.name}")

    def _index(self, entry: Entry) -> tuple[list[Layer], RowIndex]:
        """Returns the layers of all an array's stripes, and their index, which the first call makes."""

        def ids_of(number: int) -> NDArray:
            link, stored = layers[number]
            return self._checked(link, entry, _ids, link, stored, 0, stored.rows)

        with self._lock:
            if entry not in self._indexes:
                layers = [layer for stripe in range(entry.stripes) for layer in self._layers(entry, stripe)]
                room = _MOST_INDEXED_IDS - sum(index.held for _, index in self._indexes.values())
                self._indexes[entry] = layers, RowIndex(entry, [s for _, s in layers], ids_of, room)
            return self._indexes[entry]

    def _gather_parts(
        self, parts: Sequence[tuple[Link, StoredRows, slice]], entry: Entry, rows: NDArray
    ) -> NDArray:
        """Reads each span of `rows` from its own layer. Rows beyond the spans are undefined."""
        out = entry.empty(len(rows))
        if out.size:
            columns = [(link.files, stored.columns[entry], span) for link, stored, span in parts]
            read = take_mapped(columns, rows, out.reshape(len(rows), -1).view(np.uint8))
            for link, stored, span in () if read.all() else parts:
                if not read[span].all():
                    out[span] = self._gather(link, stored, entry, rows[span])
        return out

    def _gather(
        self, link: Link, stored: StoredRows, entry: Entry, rows: NDArray, bulk: bool = False
    ) -> NDArray:
        if not len(rows) or not entry.row_bytes:
            return entry.empty(len(rows))
        column = stored.columns[entry]
        data = self._checked(link, entry, column.take_by_chunks if bulk else column.take, link.files, rows)
        return data.view(entry.dtype).reshape(len(rows), *entry.shape[1:])

    def _change_tasks(
        self, link: Link, entry: Entry, stored: StoredRows, rows: range, left: int, out: NDArray
    ) -> Iterator[_Task]:
        """Yields a task for each chunk of changed rows that has some of `rows`."""
        fences, column = self._checked(link, entry, _fences, link, stored), stored.columns[entry]
        after, end = IDS_IN_PAGE * np.searchsorted(fences, [rows[0], rows[-1]], "right")
        start = max(0, int(after) - IDS_IN_PAGE)
        places, rest = np.divmod(
            self._checked(link, entry, _ids, link, stored, start, int(end)) - rows[0], rows.step
        )
        chosen = np.flatnonzero((rest == 0) & (places >= 0) & (places < len(rows)))
        downs, within = np.divmod(start + chosen, column.chunk[0])
        edges = np.flatnonzero(np.diff(downs, prepend=-1, append=-1))
        for some in map(slice, edges[:-1], edges[1:]):
            for index, target in _across(column, int(downs[some.start]), left, out):
                copy = partial(_scatter, link, column, index, within[some], target, places[chosen[some]])
                yield _Task(link, entry, copy)

    def _run(self, tasks: Sequence[_Task]) -> None:
        def attempt(task: _Task) -> str:
            try:
                task.run()
            except BadFileError as error:
                return self._finding(task.link, task.entry, error)
            return ""

        with storage_errors("read the checkpoint", self.path):
            results = in_runs([partial(attempt, task) for task in tasks])
            if findings := list(dict.fromkeys(filter(None, results))):
                raise self._failure(findings)

    def _checked(self, link: Link, entry: Entry | None, read: Callable[..., T], *arguments: Any) -> T:
        try:
            return read(*arguments)
        except BadFileError as error:
            raise self._failure([self._finding(link, entry, error)]) from None
        except OSError:
            with storage_errors("read the checkpoint", self.path):
                raise

    def _finding(self, link: Link, entry: Entry | None, error: BadFileError) -> str:
        folder = "" if link is self.links[0] else f"../{link.folder.name}/"
        return f"{f'in {entry.name}, ' if entry else ''}{folder}{link.contents.group}/{error}"

    def _failure(self, findings: Sequence[str]) -> Exception:
        # This raises if the checkpoint is gone, or was never on this host. Neither is damage.
        if folders.read_contents(self.path).group != self.links[0].contents.group:
            return ReplacedError(f"The checkpoint {self.path} was replaced while it was being read.")
        return damaged(self.path, *findings)


def _whole_tasks(
    link: Link, entry: Entry, column: Column, rows: range, left: int, out: NDArray
) -> Iterator[_Task]:
    """Yields a task for each chunk of a whole stripe that has some of `rows`, which all lie in it."""
    top, spacing, height = rows[0] // entry.stripes, rows.step // entry.stripes, column.chunk[0]
    while len(out):
        down, within = divmod(top, height)
        count = min(len(out), len(range(within, height, spacing)))
        for index, target in _across(column, down, left, out[:count]):
            yield _Task(
                link, entry, partial(_copy, link, column, index, slice(within, None, spacing), target)
            )
        top, out = top + count * spacing, out[count:]


def _across(column: Column, down: int, left: int, out: NDArray) -> Iterator[tuple[ChunkIndex, NDArray]]:
    """Yields the chunks of one band that `out` spans from byte `left` on, each with its part of `out`."""
    width = column.chunk[1]
    for start in range(0, out.shape[1], width):
        yield (down, (left + start) // width), out[:, start : start + width]


def _copy(link: Link, column: Column, index: ChunkIndex, rows: slice, out: NDArray) -> None:
    if (chunk := column.read_chunk(link.files, index, out)) is not out:
        out[...] = chunk[rows][: len(out)]


def _scatter(
    link: Link, column: Column, index: ChunkIndex, rows: NDArray, out: NDArray, places: NDArray
) -> None:
    out[places] = column.read_chunk(link.files, index).take(rows, 0)


def _fences(link: Link, stored: StoredRows) -> NDArray:
    assert stored.fences is not None
    if id(stored.fences) not in link.fences:
        data = stored.fences.take_by_chunks(link.files, np.arange(stored.fences.rows))
        link.fences[id(stored.fences)] = data.view(np.int64).reshape(-1)
    return link.fences[id(stored.fences)]


def _ids(link: Link, stored: StoredRows, start: int, stop: int) -> NDArray:
    """Returns the ids of rows `start:stop`, where `start` begins a page."""
    assert stored.ids is not None
    stop = min(stop, stored.rows)
    pages = stored.ids.take_by_chunks(link.files, np.arange(start // IDS_IN_PAGE, -(-stop // IDS_IN_PAGE)))
    return pages.view(np.int64).reshape(-1)[: stop - start]


def _search(link: Link, stored: StoredRows, ids: NDArray) -> tuple[NDArray, NDArray]:
    """Returns which of `ids` the stored rows have, and for those the row."""
    assert stored.ids is not None
    if not stored.rows or not len(ids):
        return np.zeros(len(ids), bool), np.zeros(len(ids), np.int64)
    numbers = np.unique(np.searchsorted(_fences(link, stored), ids, "right").clip(1) - 1)
    known = stored.ids.take(link.files, numbers).view(np.int64).reshape(-1)
    places = np.searchsorted(known, ids).clip(max=len(known) - 1)
    return known[places] == ids, numbers[places // IDS_IN_PAGE] * IDS_IN_PAGE + places % IDS_IN_PAGE
