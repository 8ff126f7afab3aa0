"""Reads, commits and loads by key, on a store. Below this module a keyed table has only slots.

A keyed partition is first started like any other, with the first rows of the table as it was declared.
`begin` learns from those what new rows start as, and then empties the table.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from splitstep._spec.arrays import Gradients, NDArray, Rows, aligned_zeros
from splitstep._spec.keyed import SAMPLED_ROWS, KeyedSpec
from splitstep._tables.keyed.memory import GrowthBudget
from splitstep._tables.keyed.start import start_state, start_values, state_fill
from splitstep._tables.keyed.table import KeyedTable
from splitstep._tables.store import Store

_MOST_SPARE_SLOTS = 1 << 16


class TableFullError(MemoryError):
    """A keyed table has taken the memory that there is."""


def reset(store: Store) -> None:
    """Makes a store's keyed tables ready to be given start values again."""
    for param in list(store.keyed):
        columns = store.keyed.pop(param).columns
        rows = min(columns[param].rows, SAMPLED_ROWS)
        store.renew({n: aligned_zeros((rows, *a.shape[1:]), a.dtype) for n, a in columns.items()}, rows)


def begin(store: Store, seed: int) -> None:
    """Empties the keyed tables of a store that has just been given start values."""
    model = store.model
    for param in sorted(model.keyed.keys() & store.partitions.keys()):
        declared = store.read(param)
        fills = {
            model.arrays[n].path: state_fill(model.arrays[n], store.read(n), declared, n in model.copies)
            for n in model.columns(param)[1:]
        }
        spec = KeyedSpec.of(model.keyed[param], model.params[param].path, seed, declared)
        clear(store, param, dataclasses.replace(spec, opt_state=fills), 0)


def clear(store: Store, param: int, spec: KeyedSpec, step: int) -> None:
    """Makes a keyed table anew, with no keys, at the step count `step`."""
    model = store.model
    columns = {number: model.arrays[number] for number in model.columns(param)}
    budget = next((table.budget for table in store.keyed.values()), GrowthBudget(len(model.keyed)))
    store.keyed[param] = table = KeyedTable(spec, columns, step, budget)
    store.renew(table.arrays(1), table.most_slots)  # Keys with no row read slot 0, before their start values.


def gather(store: Store, wanted: Mapping[int, tuple[NDArray, NDArray]]) -> None:
    """As `Store.gather`, but a keyed table and its optimizer state are read by key. It changes nothing."""
    if not store.keyed:
        return store.gather(wanted)
    by_slot, unstored = dict(wanted), []
    for number, (keys, out) in wanted.items():
        if (table := store.keyed.get(store.model.keyed_by.get(number, -1))) is not None:
            slots, missing = table.find(keys)
            by_slot[number] = slots, out
            if len(missing):
                unstored.append((table, number, keys[missing], out, missing))
    store.gather(by_slot)
    for table, number, keys, out, missing in unstored:
        out[missing] = _new_rows(table, keys, [number])[number]


def admit(store: Store, gradients: Gradients) -> Gradients:
    """Counts the keys of the step under way, and gives some a row. An update rule calls it first.

    Returns the gradients with slots in place of keys, less the rows of keys that have none.
    """
    by_slot = {}
    for param in store.keyed.keys() & gradients.keys():
        if not len((rows := gradients[param]).ids):
            continue
        assert rows.counts is not None
        with explaining_lack_of_memory([table := store.keyed[param]]):
            assert rows.counts is not None
            slots, admitted = table.touch(rows.ids, rows.counts)
            if len(admitted):
                _store_rows(store, table, slots[admitted], _new_rows(table, rows.ids[admitted]))
        kept = slice(None) if slots.min() >= 0 else slots >= 0
        by_slot[param] = Rows(slots[kept], rows.values[kept], rows.bound)
    return {**gradients, **by_slot} if by_slot else gradients


def end_step(store: Store) -> None:
    """Adds one to the tables' step count, at which keys may expire. An update rule calls it last."""
    for table in store.keyed.values():
        table.advance(table.step + 1)


def load(
    store: Store,
    param: int,
    keys: NDArray,
    last_seen: NDArray,
    counts: NDArray,
    rows: Mapping[int, NDArray],
) -> NDArray:
    """Sets the rows of distinct keys, which may have some already. Returns their slots.

    `rows` are by array. Optimizer state that is absent from them starts anew. The padding and expired keys
    are left out, and their slot is -1.
    """
    table = store.keyed[param]
    with explaining_lack_of_memory([table]):
        slots = table.load(keys, last_seen, counts)
        kept = slice(None) if (slots >= 0).all() else slots >= 0
        given = {number: values[kept] for number, values in rows.items()}
        for number in table.columns.keys() - rows.keys():
            given[number] = start_state(table.spec, table.columns[number], given[param])
        _store_rows(store, table, slots[kept], given)
    return slots


def load_candidates(store: Store, param: int, keys: NDArray, last_seen: NDArray, counts: NDArray) -> None:
    """Sets the counts and ages of distinct keys that have no row. It follows the `load` of all that have."""
    with explaining_lack_of_memory([table := store.keyed[param]]):
        table.load(keys, last_seen, counts, candidates=True)


def stored_keys(store: Store, param: int) -> NDArray:
    """Returns the keys that have a row, sorted."""
    return np.ascontiguousarray(store.keyed[param].snapshot().read()["key"])


def key_counts(store: Store) -> dict[str, dict[str, int]]:
    """Returns each keyed table's counts, by path. Any thread may call it, without the shard's lock."""
    return {
        store.model.params[param].path: table.counts._asdict() for param, table in list(store.keyed.items())
    }


def _new_rows(table: KeyedTable, keys: NDArray, numbers: list[int] | None = None) -> dict[int, NDArray]:
    param, array = next(iter(table.columns.items()))
    drawn = table.last_drawn  # A step mostly admits the very keys that it has just read.
    if drawn is None or not np.array_equal(drawn[0], keys):
        drawn = table.last_drawn = keys, start_values(table.spec, keys, array.shape[1:], array.dtype)
    values = drawn[1]
    return {
        number: values if number == param else start_state(table.spec, table.columns[number], values)
        for number in numbers or table.columns
    }


def _store_rows(store: Store, table: KeyedTable, slots: NDArray, rows: Mapping[int, NDArray]) -> None:
    if table.slots > store.partitions[next(iter(rows))].rows:
        spare = min(table.slots // 8, _MOST_SPARE_SLOTS)
        store.extend(table.arrays(min(table.slots + spare, table.most_slots)))
    store.scatter({number: (slots, values) for number, values in rows.items()})


@contextlib.contextmanager
def explaining_lack_of_memory(tables: Collection[KeyedTable]) -> Iterator[None]:
    """Blames a `MemoryError` on the largest of some tables, whose growth has left no room for the rest."""
    try:
        yield
    except MemoryError as error:
        if not tables or isinstance(error, TableFullError):
            raise
        table = max(tables, key=lambda table: table.nbytes)
        raise TableFullError(
            f"The keyed table {table.spec.path} cannot grow: this process has no memory for more than its "
            f"{table.counts.rows:,} rows and {table.counts.candidates:,} candidates. Store fewer with "
            "splitstep.Keyed(admit=...) or Keyed(expire=...), or add servers, and resume from the last "
            "checkpoint."
        ) from error
