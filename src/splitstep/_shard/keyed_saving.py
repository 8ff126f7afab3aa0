"""A shard's part in a save, a restore or a warm start of a keyed table."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from splitstep._checkpoint import CheckpointReader, Entry, RowGroup
from splitstep._checkpoint.keyed import SavedKeyedTable, key_entries
from splitstep._checkpoint.manifest import Json
from splitstep._spec.arrays import NDArray
from splitstep._spec.keyed import shard_of
from splitstep._spec.layout import KeyedPartition
from splitstep._tables.keyed import access
from splitstep._tables.lag import SavedHistory
from splitstep._tables.store import Store

_PIECE_BYTES = 32 * 2**20


def settings(store: Store) -> dict[str, Json]:
    """Returns what a manifest records of each keyed table."""
    return {store.model.params[p].path: dataclasses.asdict(table.spec) for p, table in store.keyed.items()}


class HeldKeys:
    """A table's keys as they were when the store's snapshot was taken."""

    def __init__(self, store: Store, param: int, track: bool) -> None:
        self.stripe, table = _stripe(store, param)[0], store.keyed[param]
        self._rows, self._candidates = table.snapshot(), table.snapshot(candidates=True)
        self._since = table.tracked_at
        if track:
            table.tracked_at = table.step

    def groups(self, table: Entry, changed: NDArray | None) -> tuple[RowGroup, RowGroup, NDArray]:
        """Returns the keys that have a row, the candidates, and the slots of the former.

        With the slots that have `changed`, it leaves out the keys that have not.
        """
        since = None if changed is None else self._since
        rows, waiting = self._rows.read(since, changed), self._candidates.read(since)

        def group(records: NDArray, candidates: bool) -> RowGroup:
            last_seen, counts = key_entries(table, candidates)
            arrays = {last_seen: records["last_seen"], counts: records["count"]}
            return RowGroup(self.stripe, arrays, records["key"], incremental=since is not None)

        return group(rows, False), group(waiting, True), rows["slot"]


def restore(
    store: Store, saved: CheckpointReader, param: int
) -> Iterator[tuple[list[int], SavedHistory, NDArray]]:
    """Replaces a table with the saved one. Yields what `Store.restore_lags` takes, if its rows lag."""
    model, path = store.model, store.model.params[param].path
    source = saved.keyed_table(saved.entry("params", path))
    entries = {n: saved.entry(model.part(n), model.arrays[n].path) for n in model.columns(param)}
    lagged = [table for table in saved.manifest.lagged if table.path == path]
    steps = [saved.entry("last_step", path) for _ in lagged]
    access.clear(store, param, source.spec.with_settings(model.keyed[param]), saved.manifest.step_count)
    loaded = []
    for keys, last_seen, counts, rows in source.scan([*entries.values(), *steps], *_stripe(store, param)):
        slots = access.load(store, param, keys, last_seen, counts, {n: rows[e] for n, e in entries.items()})
        loaded += [(slots[slots >= 0], rows[entry][slots >= 0]) for entry in steps]
    _load_candidates(store, source, param, 0)
    numbers = {(entry.part, entry.path): number for number, entry in entries.items()}
    for table in lagged:
        history = saved.history(table)
        last_steps = np.full(
            store.partitions[param].rows, (history.first + len(history.steps)) % 2**32, np.uint32
        )
        for slots, some in loaded:
            last_steps[slots] = some
        yield [numbers[name] for name in table.columns], history, last_steps


def overlay(store: Store, saved: CheckpointReader, param: int, sources: Mapping[int, Entry]) -> None:
    """Fills an empty table from another model's, which may be numbered. `sources` has at least the param."""
    arrays, first = store.model.arrays, sources[param]
    if first.keyed:
        source, back = saved.keyed_table(first), saved.manifest.step_count
        stored = list(dict.fromkeys(each for entry in sources.values() for each in saved.stored_with(entry)))
        for keys, last_seen, counts, rows in source.scan(stored, *_stripe(store, param)):
            present = {
                n: saved.present(entry, [rows[each] for each in saved.stored_with(entry)]).astype(
                    arrays[n].dtype
                )
                for n, entry in sources.items()
            }
            access.load(store, param, keys, _earlier(last_seen, back), counts, present)
        _load_candidates(store, source, param, back)
        return
    (stripe, stripes), step = _stripe(store, param), max(1, _PIECE_BYTES // first.row_bytes)
    for start in range(0, first.rows, step):
        numbers = range(first.rows)[start : start + step]
        present = {n: np.empty((len(numbers), *arrays[n].shape[1:]), arrays[n].dtype) for n in sources}
        saved.read_into((sources[n], numbers, out) for n, out in present.items())
        mine = np.flatnonzero(shard_of(np.arange(numbers.start, numbers.stop), stripes) == stripe)
        counts = np.full(len(mine), store.keyed[param].spec.admit)
        access.load(
            store, param, start + mine, 0 * counts, counts, {n: rows[mine] for n, rows in present.items()}
        )


def _load_candidates(store: Store, source: SavedKeyedTable, param: int, back: int) -> None:
    for keys, last_seen, counts, _ in source.scan((), *_stripe(store, param), candidates=True):
        access.load_candidates(store, param, keys, _earlier(last_seen, back), counts)


def _earlier(last_seen: NDArray, steps: int) -> NDArray:
    """Returns last steps that keep the keys' ages when the step count goes back. They may be negative."""
    return np.maximum(last_seen.astype(np.int64) - steps, np.iinfo(np.int32).min)


def _stripe(store: Store, param: int) -> tuple[int, int]:
    partition = store.partitions[param]
    assert isinstance(partition, KeyedPartition)
    return partition.stripe, partition.stripes
