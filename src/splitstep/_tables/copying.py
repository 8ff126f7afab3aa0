"""Copies a store piece by piece, while commits go on, to another that then gives the same bits.

Lagging rows travel as they are stored, with their last steps and histories. Keys may get other slots, as
they do in a restore. The copy does not know which rows have changed, so its next save has all of them.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from splitstep._spec.arrays import Gradient, NDArray
from splitstep._spec.keyed import KeyedSpec
from splitstep._tables.keyed import access
from splitstep._tables.keyed.table import KeyCounts, KeySnapshot
from splitstep._tables.snapshots import LAST_STEPS, SavedLag, Snapshot
from splitstep._tables.store import Store

PIECE_BYTES = 32 * 2**20

Piece = Callable[[Store], None]  # It pickles, and writes its contents to a store.


def pieces(store: Store) -> Iterator[Piece]:
    """Everything in a store as it is now, in pieces of about `PIECE_BYTES` at most.

    Call it between two commits. It takes a snapshot, so any thread may iterate later, without the shard's
    lock. The store's own incremental saves are not disturbed.
    """
    keys = {param: (t.snapshot(), t.snapshot(candidates=True)) for param, t in store.keyed.items()}
    keyed = {param: (t.spec, t.step, t.counts) for param, t in store.keyed.items()}
    kept = [partial(_keep_gradient, param, gradient) for param, gradient in store.gradients.items()]
    for version, values in store.overwritten.items():
        kept += [partial(_keep_overwritten, version, param, old) for param, old in values.items()]
    return itertools.chain(_pieces(store.snapshot(), keys, keyed), kept)


def absorb(store: Store, pieces: Iterable[Piece]) -> None:
    """Writes pieces, in their order and in one call or several, to a new store with the same partitions."""
    for piece in pieces:
        piece(store)


def _pieces(
    snapshots: Sequence[Snapshot],
    keys: Mapping[int, tuple[KeySnapshot, KeySnapshot]],
    keyed: Mapping[int, tuple[KeyedSpec, int, KeyCounts]],
) -> Iterator[Piece]:
    numbered = [snapshot for snapshot in snapshots if snapshot.numbers[0] not in keys]
    # Values come before lags, because a table catches up when it is written whole.
    for snapshot in numbered:
        for number in snapshot.numbers:
            yield from (partial(_write, number, *part) for part in _flat_parts(snapshot, number))
        if not snapshot.lag:
            snapshot.close()
    yield partial(_begin, keyed, [snapshot.lag for snapshot in snapshots if snapshot.lag])
    for snapshot in snapshots:
        if (first := snapshot.numbers[0]) in keys:
            yield from _keyed_pieces(snapshot, *keys[first])
        elif snapshot.lag:
            yield from (
                partial(_write_last_steps, first, *part) for part in _flat_parts(snapshot, LAST_STEPS)
            )
        snapshot.close()


def _flat_parts(snapshot: Snapshot, number: int) -> Iterator[tuple[int, NDArray]]:
    """Yields runs of an array's elements, each with its offset. One row may be longer than a piece."""
    offset = 0
    for rows in _slices(snapshot.rows, snapshot.read(number, slice(1)).nbytes):
        values = snapshot.read(number, rows).reshape(-1)
        for elements in _slices(len(values), values.itemsize):
            yield offset + elements.start, values[elements]
        offset += len(values)


def _keyed_pieces(snapshot: Snapshot, stored: KeySnapshot, candidates: KeySnapshot) -> Iterator[Piece]:
    param, numbers = snapshot.numbers[0], (*snapshot.numbers, *[LAST_STEPS] * bool(snapshot.lag))
    records = stored.read()
    row_bytes = records.itemsize + sum(snapshot.read(number, slice(1)).nbytes for number in numbers)
    for some in _slices(len(records), row_bytes):
        rows = {number: snapshot.read(number, records["slot"][some]) for number in numbers}
        yield partial(_load_rows, param, records[some], rows)
    records = candidates.read()
    for some in _slices(len(records), records.itemsize):
        yield partial(_load_candidates, param, records[some])


def _slices(count: int, bytes_each: int) -> Iterator[slice]:
    step = max(1, PIECE_BYTES // max(1, bytes_each))
    return (slice(start, start + step) for start in range(0, count, step))


def _write(number: int, offset: int, values: NDArray, store: Store) -> None:
    store.writable(number).reshape(-1)[offset : offset + len(values)] = values


def _begin(keyed: Mapping[int, tuple[KeyedSpec, int, KeyCounts]], lags: list[SavedLag], store: Store) -> None:
    """Makes the keyed tables, empty, and gives the tables that lag their histories."""
    for param, (spec, step, counts) in keyed.items():
        access.clear(store, param, spec, step)
        store.keyed[param].earlier = counts
    store.restore_lags(
        (columns, history, np.full(store.partitions[columns[0]].rows, history.now % 2**32, np.uint32))
        for columns, history in lags
    )


def _keep_gradient(param: int, gradient: Gradient, store: Store) -> None:
    store.gradients = {**store.gradients, param: gradient}


def _keep_overwritten(version: int, param: int, values: Gradient, store: Store) -> None:
    store.overwritten[version] = {**store.overwritten.get(version, {}), param: values}


def _write_last_steps(number: int, offset: int, last_steps: NDArray, store: Store) -> None:
    store.set_last_steps(number, slice(offset, offset + len(last_steps)), last_steps)


def _load_rows(param: int, records: NDArray, rows: Mapping[int, NDArray], store: Store) -> None:
    columns = {number: values for number, values in rows.items() if number != LAST_STEPS}
    slots = access.load(store, param, records["key"], records["last_seen"], records["count"], columns)
    if LAST_STEPS in rows:
        store.set_last_steps(param, slots, rows[LAST_STEPS])


def _load_candidates(param: int, records: NDArray, store: Store) -> None:
    access.load_candidates(store, param, records["key"], records["last_seen"], records["count"])
