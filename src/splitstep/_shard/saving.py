"""A shard's part in a save, a restore or a warm start: tasks that run on its store."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import final

import numpy as np

from splitstep._checkpoint import (
    CheckpointReader,
    Entry,
    LaggedTable,
    Location,
    PendingCheckpoint,
    RowGroup,
    WriteResult,
    visible,
    write,
)
from splitstep._shard import keyed_saving
from splitstep._spec.arrays import NDArray
from splitstep._tables.lag import SavedHistory
from splitstep._tables.snapshots import LAST_STEPS, Snapshot
from splitstep._tables.store import Store

_MOST_CHANGED_SHARE = 0.9  # Of a table's rows. Past it, their ids would cost about what the others do.


@dataclass(frozen=True)
class WriteOrder:
    """Where a shard is to write its snapshot, whether only the rows that changed, and whether steps go on."""

    pending: PendingCheckpoint
    incremental: bool
    background: bool = False


@final
class HeldRows:
    """A shard's rows as they were between two commits. They are written while further commits go on."""

    def __init__(self, store: Store, entries: Mapping[int, Entry], track: bool) -> None:
        """Holds the partitions of these arrays. With `track`, changes count from the last such snapshot."""
        self._entries = entries
        self._partitions = dict(store.partitions)
        self._snapshots = store.snapshot(track=track)
        self._keys = {param: keyed_saving.HeldKeys(store, param, track) for param in store.keyed}

    def __call__(self, order: WriteOrder | None) -> WriteResult | None:
        """Writes the rows, unless the save has been called off, and lets go of them."""
        try:
            return None if order is None else self._write(order)
        finally:
            for snapshot in self._snapshots:
                snapshot.close()
            self._keys.clear()

    def _write(self, order: WriteOrder) -> WriteResult:
        names: dict[int, str] = {}  # By `id` of history.
        lagged: dict[Snapshot, LaggedTable] = {}
        histories: dict[Entry, NDArray] = {}
        for snapshot in self._snapshots:
            if snapshot.lag is not None:
                numbers, history = snapshot.lag
                name = names[id(history)] = names.get(id(history)) or _name_of(history)
                columns = tuple((self._entries[n].part, self._entries[n].path) for n in numbers)
                lagged[snapshot] = LaggedTable(columns, name, history.first, history.quotient)
                keys = self._keys.get(numbers[0])
                if (keys.stripe if keys else self._partitions[numbers[0]].index) == 0:
                    histories[Entry("history", name, history.steps.shape, np.dtype(np.float64))] = (
                        history.steps
                    )

        def groups() -> Iterator[RowGroup]:
            yield from (RowGroup(0, {entry: steps}) for entry, steps in histories.items())
            for snapshot in self._snapshots:
                if entries := {n: self._entries[n] for n in snapshot.numbers if n in self._entries}:
                    yield from self._groups(snapshot, entries, order.incremental)
                snapshot.close()  # Commits need not copy this table's rows any more.

        return write(order.pending, groups(), list(lagged.values()), order.background)

    def _groups(self, snapshot: Snapshot, entries: dict[int, Entry], incremental: bool) -> list[RowGroup]:
        partition = self._partitions[first := next(iter(entries))]
        if snapshot.lag is not None:
            entries[LAST_STEPS] = entries[snapshot.lag.columns[0]].last_steps()
        rows = snapshot.changed() if incremental else None
        if rows is not None and len(rows) > _MOST_CHANGED_SHARE * snapshot.rows:
            rows = None
        if first in self._keys:
            stored, candidates, slots = self._keys.pop(first).groups(entries[first], rows)
            sources = {entry: _SnapshotRows(snapshot, number, slots) for number, entry in entries.items()}
            return [replace(stored, arrays={**sources, **stored.arrays}), candidates]
        sources = {entry: _SnapshotRows(snapshot, number, rows) for number, entry in entries.items()}
        ids = None if rows is None else rows * partition.count + partition.index
        return [RowGroup(partition.index, sources, ids, incremental=ids is not None)]


@dataclass(frozen=True)
class _SnapshotRows:
    """A `RowSource`: the rows of one array of a snapshot that have these ids, or all."""

    snapshot: Snapshot
    number: int
    ids: NDArray | None

    def __len__(self) -> int:
        return self.snapshot.rows if self.ids is None else len(self.ids)

    def __getitem__(self, rows: slice) -> NDArray:
        return self.snapshot.read(self.number, rows if self.ids is None else self.ids[rows])


def _name_of(history: SavedHistory) -> str:
    """Names a history by its contents, so that all the shards and tables that have it agree."""
    digest = hashlib.sha256(f"{history.first} {history.quotient} {history.steps.shape}".encode())
    digest.update(history.steps.tobytes())
    return digest.hexdigest()[:16]


def restore(store: Store, saved: CheckpointReader, names: Mapping[int, tuple[str, str]], lag: bool) -> None:
    """Overwrites the partitions of the arrays that have these parts and paths.

    With `lag`, rows that were saved lagging go on so, which later steps need for an unbroken run's bits.
    Otherwise they are caught up, as they are for a model that has no optimizer.
    """
    keyed_by = store.model.keyed_by
    numbers = {name: number for number, name in names.items() if number not in keyed_by}
    keyed = [param for param in store.model.keyed if param in names]
    lags = [each for param in keyed for each in keyed_saving.restore(store, saved, param)]
    requests = []
    for name, number in numbers.items():
        entry, partition = saved.entry(*name), store.partitions[number]
        requests.append((entry, entry.stripe(partition.index, partition.count), store.writable(number)))
    if not (lag and store.model.opt_state):
        saved.read_into(requests)
        return
    for table in saved.manifest.lagged:
        if table.columns[0] in numbers:
            columns = [numbers[name] for name in table.columns]
            entry, partition = saved.entry("last_step", table.path), store.partitions[columns[0]]
            last_steps = entry.empty(partition.rows)
            requests.append((entry, entry.stripe(partition.index, partition.count), last_steps))
            lags.append((columns, saved.history(table), last_steps))
    saved.chain.read(requests)
    store.restore_lags(lags)


def overlay(store: Store, saved: CheckpointReader, sources: Mapping[int, Entry]) -> None:
    """Overwrites the first rows of some arrays with saved ones, which may be fewer and of another dtype."""
    for param in store.keyed.keys() & sources.keys():
        columns = {number: sources[number] for number in store.keyed[param].columns if number in sources}
        keyed_saving.overlay(store, saved, param, columns)
    requests = []
    for number, entry in sources.items():
        if number in store.model.keyed_by:
            continue
        partition = store.partitions[number]
        rows = entry.stripe(partition.index, partition.count)
        requests.append((entry, rows, np.atleast_1d(store.writable(number))[: len(rows)]))
    saved.read_into(requests)


def verify(_: Store, saved: CheckpointReader, share: int, shares: int) -> None:
    """Checks this shard's share of a checkpoint's bytes."""
    saved.verify(share, shares)


def sees(_: Store, file: Location) -> bool:
    """Whether this shard's host sees a file."""
    return visible(file)
