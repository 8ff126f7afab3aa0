"""Hands XLA the tables that do not lower to row programs: their touched rows, padded, or all their rows.

Padding repeats the last row, so it makes no NaN of its own for `jax_debug_nans` to find. How far it goes
depends on this step alone: it can change how a sum is rounded, and a job that resumes from a checkpoint must
end with the same bits as one that never stopped.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from splitstep._jax.transpiler.optimizer.programs import ShardUpdate
from splitstep._spec.arrays import Array, Gradients, NDArray, Rows, Scratch, aligned_zeros, no_rows
from splitstep._tables.gradients import whole
from splitstep._tables.store import Store

_SMALL_SIZE = 1 << 14  # elements; padding this far costs less than telling sizes apart
_LEVELS = (0.125, 0.25, 0.5, 0.75, 1.0, 1.5)


class PaddedRows:
    """Makes the operands of one shard's XLA programs from gradients of some rows, and stores the results."""

    def __init__(self, update: ShardUpdate) -> None:
        self._update = update
        self._numbers = update.params + update.state
        self._scratch = Scratch()
        self._zeros: dict[int, NDArray] = {}
        self._ids: dict[int, NDArray] = {}  # Of the rows last fetched, by array.
        self._swept: dict[int, NDArray] = {}  # The ids that `_zeros` is not zero at.

    def with_swept_rows(self, store: Store, gradients: Gradients) -> Gradients:
        """`gradients` with every slot of the keyed tables whose untouched rows move."""
        swept = {}
        for param in self._update.by_rows - self._update.stays_put - self._update.lazy:
            partition = store.partitions[param]
            values = whole(gradients.get(param) or no_rows(partition.array), partition)
            swept[param] = Rows(np.arange(len(values)), values, 1 << len(values).bit_length())
        return {**gradients, **swept} if swept else gradients

    def fetch(self, store: Store, gradients: Gradients) -> tuple[list[Array], list[NDArray | None]]:
        """Each param's gradient, and each array's touched rows, or `None` if the array is updated whole."""
        update, partitions = self._update, store.partitions
        touched = {}
        for param in update.by_rows:
            gradient = gradients.get(param)
            if isinstance(gradient, Rows):
                touched[param] = gradient
            elif gradient is None and (param in update.stays_put or param in store.keyed):
                touched[param] = no_rows(partitions[param].array)
        room = capacities(
            {p: Demand(len(rows.ids), rows.bound, partitions[p].row_size) for p, rows in touched.items()}
        )
        grads = []
        for param in update.params:
            if param in touched:
                grads.append(self._scratch.rows(~param, partitions[param].array, room[param]))
                values = touched[param].values
                grads[-1][: len(values)] = values
                grads[-1][len(values) :] = values[-1] if len(values) else 0
            else:
                grads.append(self._whole(store, param, gradients.get(param)))
        ids = self._ids = {n: touched[param].ids for n, param in update.rows_of.items() if param in touched}
        buffers = {n: self._scratch.rows(n, partitions[n].array, room[update.rows_of[n]]) for n in ids}
        store.gather({n: (_padded(ids[n], len(buffer)), buffer) for n, buffer in buffers.items()})
        return grads, [buffers.get(number) for number in self._numbers]

    def write_back(self, store: Store, results: Sequence[Array]) -> None:
        """Stores the new values of the rows last fetched. XLA must have finished."""
        store.scatter(
            {
                number: (ids, np.asarray(result)[: len(ids)])
                for number, result in zip(self._numbers, results, strict=True)
                if (ids := self._ids.get(number)) is not None
            }
        )
        while self._swept:
            param, ids = self._swept.popitem()
            self._zeros[param][ids] = 0
        self._ids = {}

    def _whole(self, store: Store, param: int, gradient: Rows | Array | None) -> Array:
        if gradient is not None and not isinstance(gradient, Rows):
            return gradient
        partition = store.partitions[param]
        if param not in self._zeros:
            self._zeros[param] = aligned_zeros(partition.shape, partition.array.dtype)
        if gradient is not None:
            self._zeros[param][gradient.ids] = gradient.values
            self._swept[param] = gradient.ids
        return self._zeros[param]


def _padded(ids: NDArray, count: int) -> NDArray:
    return np.pad(ids, (0, count - len(ids)), constant_values=ids[-1] if len(ids) else 0)


class Demand(NamedTuple):
    """How many rows of a table a step touches."""

    rows: int
    bound: int  # `rows` stays about or below this while batches keep their shape.
    row_size: int


def capacities(demands: Mapping[int, Demand]) -> dict[int, int]:
    """How many rows to pad each table to, so that few shapes are ever compiled.

    All small tables are padded to one share of their bounds and all large ones to another. If each had its
    own, the count of shapes would multiply with every table.
    """
    bounds = {table: _round_up(demand.bound) for table, demand in demands.items()}
    small = {table for table, demand in demands.items() if demand.bound * demand.row_size <= _SMALL_SIZE}

    def pad(tables: Collection[int], levels: Sequence[float]) -> dict[int, int]:
        share = max((demands[table].rows / bounds[table] for table in tables), default=0)
        level = next((level for level in levels if level >= share), None) or 2 ** math.ceil(math.log2(share))
        return {table: math.ceil(level * bounds[table]) for table in tables}

    return pad(small, (1.0,)) | pad(demands.keys() - small, _LEVELS)


def _round_up(count: int) -> int:
    """Rounds a count up to three significant bits."""
    step = 1 << max(0, count.bit_length() - 3)
    return max(1, -(-count // step) * step)
