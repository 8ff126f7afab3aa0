"""Summing the trainers' gradients: always in the order given, and in float32 or wider."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from splitstep._spec.arrays import Array, Gradient, Gradients, NDArray, Rows, Scratch, aligned_zeros
from splitstep._spec.layout import KeyedPartition, Partition
from splitstep._tables import _native
from splitstep._tables.ids import distinct_keys

_SUMMED = frozenset(map(np.dtype, (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)))


def weighted_sum(
    terms: Sequence[tuple[float, Gradients]], partitions: Mapping[int, Partition], sums: Scratch
) -> Gradients:
    """The sum of each scale times its gradients. The values lie in `sums`."""
    if len(terms) == 1 and terms[0][0] == 1:
        return terms[0][1]
    summed: dict[int, Gradient] = {}
    merges, merged = [], []
    for param in sorted({param for _, given in terms for param in given}):
        own = [(scale, given[param]) for scale, given in terms if param in given]
        partition = partitions[param]
        if isinstance(partition, KeyedPartition):
            summed[param] = _sum_by_key(own, param, partition, sums)
            continue
        if not all(isinstance(gradient, Rows) for _, gradient in own):
            summed[param] = dense = sums.rows(param, partition.array, partition.rows).reshape(partition.shape)
            add_up([(scale, np.asarray(whole(given, partition))) for scale, given in own], dense)
            continue
        room = sum([len(rows.ids) for _, rows in own])
        ids, total = np.empty(room, np.int64), sums.rows(param, partition.array, room)
        values, out = _as_floats([rows.values for _, rows in own], total)
        parts = [(scale, rows.ids, floats) for (scale, rows), floats in zip(own, values, strict=True)]
        merges.append((parts, partition.rows, ids, out))
        merged.append((param, ids, total, out, min(partition.rows, sum([rows.bound for _, rows in own]))))
    for count, (param, ids, total, out, bound) in zip(_native.merge_rows(tuple(merges)), merged, strict=True):
        _narrow(out[:count], total[:count])
        summed[param] = Rows(ids[:count], total[:count], bound)
    return summed


def _sum_by_key(terms: Sequence[tuple[float, Rows]], param: int, partition: Partition, sums: Scratch) -> Rows:
    """Sums a keyed table's rows as those of a numbered table that has only their keys."""
    keys, positions = distinct_keys(np.concatenate([rows.ids for _, rows in terms]))
    pieces = np.split(positions, np.cumsum([len(rows.ids) for _, rows in terms])[:-1])
    counts = np.zeros(len(keys), np.uint32)
    numbered = []
    for (scale, rows), piece in zip(terms, pieces, strict=True):
        counts[piece] += rows.counts
        numbered.append((scale, {param: Rows(piece, rows.values)}))
    array = replace(partition.array, shape=(len(keys), *partition.shape[1:]))
    values = weighted_sum(numbered, {param: Partition(array)}, sums)[param].values
    return Rows(keys, values, sum(rows.bound for _, rows in terms), counts)


def add_up(terms: Sequence[tuple[float, NDArray]], total: NDArray) -> None:
    """Fills `total` with the weighted sum of one or more arrays like it."""
    values, out = _as_floats([array for _, array in terms], total)
    _native.sum_wholes((([(scale, floats) for (scale, _), floats in zip(terms, values, strict=True)], out),))
    _narrow(out, total)


def whole(gradient: Gradient, partition: Partition) -> Array:
    """A gradient with zeros in the rows that it lacks."""
    if not isinstance(gradient, Rows):
        return gradient
    dense = aligned_zeros(partition.shape, partition.array.dtype)
    dense[gradient.ids] = gradient.values
    return dense


def _as_floats(terms: list[NDArray], total: NDArray) -> tuple[list[NDArray], NDArray]:
    """Terms of one dtype that the kernels sum, and the place for their sum: `total`, unless it has none."""
    if total.dtype.kind == "c":
        real = total.real.dtype
        return [np.ascontiguousarray(a, total.dtype)[..., None].view(real) for a in terms], total[
            ..., None
        ].view(real)
    if len(dtypes := {array.dtype for array in terms}) > 1 or not dtypes <= _SUMMED:
        wide = np.float64 if any(dtype.itemsize > 4 for dtype in dtypes) else np.float32
        terms = [array.astype(wide) for array in terms]
    return terms, total if total.dtype in _SUMMED else np.empty(total.shape, np.float32)


def _narrow(out: NDArray, total: NDArray) -> None:
    if out.dtype != total.dtype and total.dtype.kind != "c":
        total[...] = out
