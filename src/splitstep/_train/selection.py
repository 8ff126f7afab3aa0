"""From a call's ids to the distinct rows that each shard must give, with one sort for all the tables.

Each id becomes a key that orders it by table, then block, then row. So a table's distinct rows lie in
its buffer block by block, and what goes to or comes from one shard is a slice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from splitstep._jax.transpiler.calls import Call
from splitstep._jax.transpiler.loss.tables import Table
from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout, Partition
from splitstep._tables.rows import row_numbers, unique_inverse


class Part(NamedTuple):
    """The rows of one block."""

    param: int
    shard: int
    numbers: NDArray  # Within the block.
    span: slice  # Within the table's buffer.
    bound: int  # See `Rows`.


@dataclass(frozen=True)
class Selection:
    selector: "Selector"
    positions: NDArray  # Of every id, table after table, within its table's buffer.
    parts: Sequence[Part]

    @property
    def counts(self) -> dict[int, int]:
        """How many distinct rows each table has."""
        return {part.param: part.span.stop for part in self.parts}


class Selector:
    """For one trace's tables under one layout."""

    def __init__(self, tables: Sequence[Table], layout: Layout) -> None:
        self.layout = layout
        self._tables = tables
        self._counts = np.array([table.count for table in tables], np.intp)
        self._blocks: list[tuple[int, int, Partition, int]] = []
        edges, firsts, heights = [0], [], []
        for table in tables:
            firsts.append(len(self._blocks))
            shards = layout.places[table.leaf]
            heights.append(layout.partitions[shards[0]][table.leaf].rows)
            for shard in shards:
                block = layout.partitions[shard][table.leaf]
                self._blocks.append(
                    (table.leaf, shard, block, min(block.rows, -(-table.count // len(shards))))
                )
                edges.append(edges[-1] + heights[-1])
        self._edges, self._firsts = np.array(edges, np.int64), np.array(firsts, np.intp)
        self._rows = self._per_id([layout.model.arrays[table.leaf].rows for table in tables])
        self._stripes = self._per_id([len(layout.places[table.leaf]) for table in tables])
        self._heights, self._offsets = self._per_id(heights), self._per_id(self._edges[self._firsts].tolist())

    def select(self, ids: NDArray) -> Selection:
        """`ids` are all the tables', in order, with -1 where no row is read."""
        keys = ids.astype(np.int64)
        if (past := keys >= self._rows).any():
            raise self._past_the_end(int(past.argmax()), ids)
        if len(self._blocks) > len(self._tables):
            rows = keys // self._stripes
            keys -= rows * self._stripes
            keys *= self._heights
            keys += rows
        keys += self._offsets
        limit, unread = int(self._edges[-1]), np.flatnonzero(ids < 0)
        if (truncated := unread[ids[unread] < -1]).size:
            raise IndexError(
                f"An id of about {ids[truncated[0]]:.3g} for {self._name(self._table_at(truncated[0]))} "
                "does not fit in 32 bits, and JAX would truncate it."
            )
        keys[unread] = limit
        distinct, positions = unique_inverse(keys, limit + 1)
        cuts = distinct.searchsorted(self._edges)
        if len(self._tables) > 1:
            positions -= np.repeat(cuts[self._firsts].astype(positions.dtype), self._counts)
        positions[unread] = 0
        numbers = row_numbers(distinct[: cuts[-1]] - np.repeat(self._edges[:-1], np.diff(cuts)), limit)
        parts, first, bounds = [], 0, cuts.tolist()
        for (param, shard, block, bound), start, stop in zip(self._blocks, bounds, bounds[1:], strict=False):
            first = first if block.index else start
            parts.append(Part(param, shard, numbers[start:stop], slice(start - first, stop - first), bound))
        return Selection(self, positions.astype(np.int32, copy=False), parts)

    def require_whole_ids(self, call: Call, first_input: int) -> None:
        """JAX drops the top bits of a 64-bit id in silence, and would read another row."""
        for position, original in call.narrowed.items():
            readers = [table for table in self._tables if first_input + position in table.sources]
            if readers and (lost := original[original != call.arrays[position]]).size:
                raise IndexError(
                    f"The id {lost[0]} for {self._name(readers[0])} does not fit in 32 bits, and JAX would "
                    "truncate it. Reduce ids modulo the table's rows first, or set jax_enable_x64."
                )

    def _table_at(self, position: int) -> Table:
        return self._tables[int(self._counts.cumsum().searchsorted(position, "right"))]

    def _past_the_end(self, position: int, ids: NDArray) -> IndexError:
        table = self._table_at(position)
        return IndexError(
            f"The id {ids[position]} is past the end of {self._name(table)}, which has "
            f"{self.layout.model.arrays[table.leaf].rows} rows."
        )

    def _name(self, table: Table) -> str:
        return f"params{self.layout.model.arrays[table.leaf].path}"

    def _per_id(self, values: Sequence[int]) -> Any:
        """A scalar where all tables agree, with which NumPy divides several times as fast."""
        return (
            np.int64(values[0])
            if len(set(values)) == 1
            else np.repeat(np.array(values, np.int64), self._counts)
        )
