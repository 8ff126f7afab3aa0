"""From a batch's ids to the distinct rows that each shard must give, for all the tables at once.

Each id becomes a key that orders it by table, then partition, then row. So a table's distinct rows lie in
its buffer partition by partition, and what goes to or comes from one shard is a slice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout, Partition
from splitstep._tables.rows import row_numbers, unique_inverse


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
        self._params = [param for param, _ in tables]
        self._counts = np.array([count for _, count in tables], np.intp)
        self._capacities = {param: min(count, layout.model.params[param].rows) for param, count in tables}
        self._partitions: list[tuple[int, int, Partition, int]] = []
        edges, firsts, heights = [0], [], []
        for param, count in tables:
            firsts.append(len(self._partitions))
            shards = layout.places[param]
            heights.append(layout.partitions[shards[0]][param].rows)
            for shard in shards:
                partition = layout.partitions[shard][param]
                bound = min(partition.rows, -(-count // len(shards)))
                self._partitions.append((param, shard, partition, bound))
                edges.append(edges[-1] + heights[-1])
        self._edges, self._firsts = np.array(edges, np.int64), np.array(firsts, np.intp)
        self._rows = self._per_id([layout.model.params[param].rows for param in self._params])
        self._stripes = self._per_id([len(layout.places[param]) for param in self._params])
        self._heights, self._offsets = self._per_id(heights), self._per_id(self._edges[self._firsts].tolist())

    def partition(self, ids: NDArray) -> UniqueIds:
        """`ids` are all the tables', in order, with -1 where no row is read. Others raise `IndexError`."""
        keys = ids.astype(np.int64)
        if (outside := (keys >= self._rows) | (keys < -1)).any():
            raise self._out_of_range(int(outside.argmax()), ids)
        if len(self._partitions) > len(self._params):
            rows = keys // self._stripes
            keys -= rows * self._stripes
            keys *= self._heights
            keys += rows
        keys += self._offsets
        limit, unread = int(self._edges[-1]), np.flatnonzero(ids < 0)
        keys[unread] = limit
        distinct, positions = unique_inverse(keys, limit + 1)
        cuts = distinct.searchsorted(self._edges)
        if len(self._params) > 1:
            positions -= np.repeat(cuts[self._firsts].astype(positions.dtype), self._counts)
        positions[unread] = 0
        own = row_numbers(distinct[: cuts[-1]] - np.repeat(self._edges[:-1], np.diff(cuts)), limit)
        parts, first, ends = [], 0, cuts.tolist()
        for (param, shard, partition, bound), start, stop in zip(
            self._partitions, ends, ends[1:], strict=False
        ):
            first = first if partition.index else start
            parts.append(Part(param, shard, own[start:stop], slice(start - first, stop - first), bound))
        return UniqueIds(positions.astype(np.int32, copy=False), parts, self._capacities)

    def _out_of_range(self, position: int, ids: NDArray) -> IndexError:
        table = self.layout.model.params[self._params[self._counts.cumsum().searchsorted(position, "right")]]
        where = "before the start" if ids[position] < 0 else "past the end"
        return IndexError(
            f"The id {ids[position]} is {where} of params{table.path}, which has {table.rows} rows."
        )

    def _per_id(self, values: Sequence[int]) -> Any:
        """A scalar where all tables agree, with which NumPy divides several times as fast."""
        if len(set(values)) == 1:
            return np.int64(values[0])
        return np.repeat(np.array(values, np.int64), self._counts)
