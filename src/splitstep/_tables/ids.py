"""From a batch's ids to the distinct rows that each shard must give, for all the tables at once.

A table's distinct rows lie in its buffer by partition and then by row, so what goes to or comes from one
shard is a slice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout
from splitstep._tables import _native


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

    @property
    def counts(self) -> dict[int, int]:
        """How many distinct rows each table has."""
        return {part.param: part.span.stop for part in self.parts}


NO_IDS = UniqueIds(np.empty(0, np.int32), (), {})


class IdPartitioner:
    """Finds the distinct ids of some tables under one layout. `tables` are (param, count of ids)."""

    def __init__(self, layout: Layout, tables: Sequence[tuple[int, int]]) -> None:
        self.layout = layout
        specs = layout.model.params
        self._params = [param for param, _ in tables]
        self._capacities = {param: min(count, specs[param].rows) for param, count in tables}
        groups = [(count, specs[param].rows, len(layout.places[param])) for param, count in tables]
        self._groups = np.array(groups, np.int64).reshape(-1, 3)
        self._dtype = np.int32 if all(rows < 2**31 for _, rows, _ in groups) else np.int64
        self._partitions: list[tuple[int, int, int, bool, int]] = []
        first = 0
        for param, count in tables:
            shards = layout.places[param]
            for shard in shards:
                partition = layout.partitions[shard][param]
                bound = min(partition.rows, -(-count // len(shards)))
                self._partitions.append((param, shard, first, partition.index > 0, bound))
            first += count

    def partition(self, ids: NDArray) -> UniqueIds:
        """`ids` are all the tables', in order, with -1 where no row is read. Others raise `IndexError`."""
        if ids.dtype != np.int32:
            ids = ids.astype(np.int64, copy=False)
        distinct, positions = np.empty(len(ids), self._dtype), np.empty(len(ids), np.int32)
        outside, ends = _native.partition_ids(ids, self._groups, distinct, positions)
        if outside >= 0:
            raise self._out_of_range(outside, ids)
        parts, previous = [], 0
        for (param, shard, first, follows, bound), stop in zip(self._partitions, ends, strict=True):
            start, previous = previous if follows else 0, stop
            parts.append(
                Part(param, shard, distinct[first + start : first + stop], slice(start, stop), bound)
            )
        return UniqueIds(positions, parts, self._capacities)

    def _out_of_range(self, position: int, ids: NDArray) -> IndexError:
        param = self._params[self._groups[:, 0].cumsum().searchsorted(position, "right")]
        table = self.layout.model.params[param]
        where = "before the start" if ids[position] < 0 else "past the end"
        return IndexError(
            f"The id {ids[position]} is {where} of params{table.path}, which has {table.rows} rows."
        )
