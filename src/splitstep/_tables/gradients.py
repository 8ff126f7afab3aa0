"""Summing the trainers' gradients: always in the order given, and in float32 or wider."""

from collections.abc import Mapping, Sequence

import numpy as np

from splitstep._spec.arrays import (
    Array,
    Gradient,
    Gradients,
    NDArray,
    Rows,
    Scratch,
    accumulator,
    aligned_zeros,
    widened,
)
from splitstep._spec.layout import Partition
from splitstep._tables.rows import put_rows, take_rows, unique_inverse

_PIECE_SIZE = 1 << 15  # elements; a product of this size stays in the cache


def weighted_sum(
    terms: Sequence[tuple[float, Gradients]], partitions: Mapping[int, Partition], sums: Scratch
) -> Gradients:
    """The whole sums lie in `sums`."""
    if len(terms) == 1 and terms[0][0] == 1:
        return terms[0][1]
    summed: dict[int, Gradient] = {}
    for param in sorted({param for _, given in terms for param in given}):
        own, partition = (
            [(scale, given[param]) for scale, given in terms if param in given],
            partitions[param],
        )
        if all(isinstance(gradient, Rows) for _, gradient in own):
            summed[param] = _sum_rows(own, partition)
            continue
        summed[param] = total = sums.rows(param, partition.array, partition.rows).reshape(partition.shape)
        add_up(
            [(scale, np.asarray(whole(given, partition)).ravel()) for scale, given in own], total.reshape(-1)
        )
    return summed


def add_up(terms: Sequence[tuple[float, NDArray]], total: NDArray) -> None:
    """Fills `total` with the weighted sum of one or more vectors like it."""
    (first_scale, first), *others = terms
    wide = total.dtype == accumulator(total.dtype)
    for start in range(0, len(total), _PIECE_SIZE):
        piece = slice(start, start + _PIECE_SIZE)
        partial = _scaled(first[piece], first_scale, total[piece] if wide else None)
        for scale, values in others:
            partial += _scaled(values[piece], scale)
        if not wide:
            total[piece] = partial


def whole(gradient: Gradient, partition: Partition) -> Array:
    if not isinstance(gradient, Rows):
        return gradient
    dense = aligned_zeros(partition.shape, partition.array.dtype)
    put_rows(dense, gradient.ids, gradient.values)
    return dense


def _scaled(values: NDArray, scale: float, out: NDArray | None = None) -> NDArray:
    wide = widened(values)
    product: NDArray = np.multiply(wide, wide.dtype.type(scale), out=out)
    return product


def _distinct(numbers: Sequence[NDArray], partition: Partition) -> tuple[NDArray, NDArray]:
    return unique_inverse(np.concatenate(numbers, dtype=np.int64), partition.rows)


def _sum_rows(terms: Sequence[tuple[float, Gradient]], partition: Partition) -> Rows:
    dtype = partition.array.dtype
    wide = accumulator(dtype)
    numbers, positions = _distinct([rows.ids for _, rows in terms], partition)
    total = np.zeros((len(numbers), *partition.shape[1:]), wide)
    start = 0
    for scale, rows in terms:
        here = positions[start : start + len(rows.ids)]
        term = _scaled(rows.values, scale)
        if start:
            term += take_rows(total, here)
        put_rows(total, here, term)
        start += len(here)
    bound = min(partition.rows, sum(rows.bound for _, rows in terms))
    return Rows(numbers, total.astype(dtype, copy=False), bound)
