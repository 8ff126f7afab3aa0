"""A shard's partitions in memory.

A partition that is changed by rows is a NumPy array, written in place. One that is updated whole may be a
framework's own array, which each update is given to reuse. A partition changes sides when its use does.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from splitstep._spec.arrays import Array, NDArray, aligned_zeros
from splitstep._spec.layout import Partition
from splitstep._spec.model import ModelSpec
from splitstep._tables.rows import put_rows, take_rows
from splitstep._tables.updates import RowReduction, RowUpdate


class Store:
    """The arrays of one shard, by number. The shard's lock guards it."""

    def __init__(self, model: ModelSpec, partitions: Mapping[int, Partition]) -> None:
        self.model = model
        self.partitions = dict(partitions)
        self._arrays: dict[int, Array] = {
            number: aligned_zeros(partition.shape, partition.array.dtype)
            for number, partition in partitions.items()
        }

    def gather(self, wanted: Mapping[int, tuple[NDArray, NDArray]]) -> None:
        """For each array, copies the rows with these ids into the buffer that comes with them."""
        for number, (ids, out) in wanted.items():
            take_rows(np.asarray(self._arrays[number]), ids, out)

    def read(self, number: int, rows: slice | None = None) -> NDArray:
        """A partition, or a range of its rows, as values that no update will change."""
        array = self._arrays[number]
        values = np.asarray(array) if rows is None else np.asarray(array)[rows]
        # JAX does not reuse a buffer while NumPy has a view of it.
        return values.copy() if isinstance(array, np.ndarray) else values

    def update(self, updates: Sequence[RowUpdate]) -> None:
        """Makes one step of each of these params, in place. If one is not valid, none is made."""
        raise NotImplementedError

    def reduce(self, reductions: Sequence[RowReduction]) -> list[float]:
        """The value of each reduction, in float64. That of no rows is 0 for a sum and -inf for a maximum."""
        raise NotImplementedError

    def scatter(self, given: Mapping[int, tuple[NDArray, NDArray]]) -> None:
        """For each array, sets the rows with these distinct ids to the values that come with them."""
        for number, (ids, values) in given.items():
            put_rows(self.writable(number), ids, values)

    def array(self, number: int) -> Array:
        """A whole partition, on whichever side it is, to be read until the next update."""
        return self._arrays[number]

    def writable(self, number: int) -> NDArray:
        """A whole partition in host memory, to be changed in place."""
        array = self._arrays[number]
        if not isinstance(array, np.ndarray):
            host = self._arrays[number] = aligned_zeros(array.shape, array.dtype)
            host[...] = np.asarray(array)
            return host
        return array

    def replace(self, number: int, array: Array) -> None:
        """Sets a partition to what a program made of `self.array(number)`."""
        self._arrays[number] = array

    def keep(self, numbers: Collection[int]) -> None:
        """Drops every other partition."""
        self._arrays = {number: self._arrays[number] for number in numbers}
        self.partitions = {number: self.partitions[number] for number in numbers}
