"""From a batch's ids to the distinct rows that each shard must give, for all the tables at once.

A table's distinct rows lie in its buffer by partition and then by row, so what goes to or comes from one
shard is a slice. A keyed table has keys for ids, which within a partition keep the order of the batch.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout
from splitstep._tables import _native

_KEYED = -1  # In place of a table's count of rows.


class Part(NamedTuple):
    """The distinct rows that a batch reads from one partition."""

    param: int
    shard: int
    ids: NDArray  # Within the partition.
    span: slice  # Within the table's buffer.
    bound: int  # See `Rows`.


@dataclass(frozen=True)
class UniqueIds:
    """A batch's distinct rows, and where each of its ids finds its row in a buffer of them."""

    positions: NDArray  # Of every id, table after table, within its table's buffer.
    parts: Sequence[Part]
    capacities: Mapping[int, int]  # By table: the most distinct rows that this many ids can have.
    occurrences: Mapping[int, NDArray] = field(
        default_factory=dict
    )  # By keyed table, of each key in its buffer.
    unfetched: Mapping[int, NDArray] = field(
        default_factory=dict
    )  # See `without`: each table's distinct rows.

    @property
    def counts(self) -> dict[int, int]:
        """How many distinct rows each table has."""
        return {part.param: part.span.stop for part in self.parts}


NO_IDS = UniqueIds(np.empty(0, np.int32), (), {})


class IdPartitioner:
    """Finds the distinct ids of some tables under one layout. `tables` are (param, count of ids)."""

    def __init__(self, layout: Layout, tables: Sequence[tuple[int, int]]) -> None:
        self.layout = layout
        specs, keyed = layout.model.params, layout.model.keyed
        self._params = [param for param, _ in tables]
        self._capacities = {p: count if p in keyed else min(count, specs[p].rows) for p, count in tables}
        groups = [
            (count, _KEYED if p in keyed else specs[p].rows, len(layout.places[p])) for p, count in tables
        ]
        self._groups = np.array(groups, np.int64).reshape(-1, 3)
        self._dtype = np.int32 if all(0 <= rows < 2**31 for _, rows, _ in groups) else np.int64
        self._partitions: list[tuple[int, int, int, bool, int]] = []
        self._keyed: dict[int, slice] = {}  # Where each keyed table's ids are.
        first = 0
        for param, count in tables:
            shards = layout.places[param]
            for shard in shards:
                bound = -(-count // len(shards))
                if param not in keyed:
                    bound = min(bound, layout.partitions[shard][param].rows)
                self._partitions.append((param, shard, first, shard != shards[0], bound))
            if param in keyed:
                self._keyed[param] = slice(first, first + count)
            first += count

    def partition(self, ids: NDArray, unread: NDArray | None = None) -> UniqueIds:
        """`ids` are all the tables', in order, with -1 where no row is read. Others raise `IndexError`.

        In a keyed table every `int64` is a key, so the mask `unread` says where there is none.
        """
        counts = np.empty(len(ids) if self._keyed else 0, np.uint32)
        if self._keyed or ids.dtype != np.int32:
            ids = ids.astype(np.int64, copy=False)
        distinct, positions = np.empty(len(ids), self._dtype), np.empty(len(ids), np.int32)
        outside, ends = _native.partition_ids(ids, self._groups, distinct, positions, counts, unread)
        if outside >= 0:
            raise self._out_of_range(outside, ids)
        parts, previous = [], 0
        for (param, shard, first, follows, bound), stop in zip(self._partitions, ends, strict=True):
            start, previous = previous if follows else 0, stop
            parts.append(
                Part(param, shard, distinct[first + start : first + stop], slice(start, stop), bound)
            )
        return UniqueIds(
            positions, parts, self._capacities, {param: counts[span] for param, span in self._keyed.items()}
        )

    def without(self, tables: Collection[int], ids: UniqueIds) -> UniqueIds:
        """`ids`, less these uncut tables. Each is its own buffer, so its positions become row numbers."""
        positions, counts = ids.positions.copy(), self._groups[:, 0]
        own = dict(zip(self._params, np.split(positions, counts.cumsum()[:-1]), strict=True))
        for part in ids.parts:
            if part.param in tables and len(part.ids):
                own[part.param][:] = part.ids[own[part.param]]
        parts = [part for part in ids.parts if part.param not in tables]
        capacities = {param: rows for param, rows in ids.capacities.items() if param not in tables}
        unfetched = {part.param: part.ids for part in ids.parts if part.param in tables}
        return UniqueIds(positions, parts, capacities, ids.occurrences, unfetched)

    def _out_of_range(self, position: int, ids: NDArray) -> IndexError:
        param = self._params[self._groups[:, 0].cumsum().searchsorted(position, "right")]
        table = self.layout.model.params[param]
        where = "before the start" if ids[position] < 0 else "past the end"
        return IndexError(
            f"The id {ids[position]} is {where} of params{table.path}, which has {table.rows} rows."
        )


def distinct_keys(keys: NDArray) -> tuple[NDArray, NDArray]:
    """The distinct `int64` keys in the order in which they occur, and the position of each key among them."""
    distinct, positions, counts = (np.empty(len(keys), dtype) for dtype in (np.int64, np.int32, np.uint32))
    _, (found,) = _native.partition_ids(keys, np.array([[len(keys), _KEYED, 1]]), distinct, positions, counts)
    return distinct[:found], positions
