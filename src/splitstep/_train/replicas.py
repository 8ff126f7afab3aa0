"""Summing the gradients of params that every trainer holds. All end with the same bits."""

from collections.abc import Mapping

import numpy as np

from splitstep._jax.buckets import Demand, capacities
from splitstep._jax.spmd.collectives import all_gather_rows, all_reduce
from splitstep._spec.arrays import Gradient, Gradients, NDArray, Rows, Scratch, aligned_zeros, no_rows
from splitstep._spec.layout import Partition
from splitstep._tables.gradients import weighted_sum, whole
from splitstep._tables.rows import row_numbers
from splitstep._train import direct_sum
from splitstep._train.ballots import Forms, Tally
from splitstep._train.seat import Seat


def forms_of(gradients: Gradients) -> Forms:
    return {p: (len(g.ids), g.bound) if isinstance(g, Rows) else None for p, g in gradients.items()}


def sum_over_trainers(
    seat: Seat, name: str, tally: Tally, own: Gradients, blocks: Mapping[int, Partition], scratch: Scratch
) -> Gradients:
    """A table's gradient travels as rows, unless some trainer has it whole."""
    dense = sorted({param for forms in tally.forms.values() for param, form in forms.items() if form is None})
    summed: dict[int, Gradient] = {}
    scale = tally.scales.get(seat.index, 0.0)
    if direct_sum.suits(seat.trainers, [blocks[p] for p in dense]):
        totals = {p: scratch.rows(p, blocks[p].array, blocks[p].rows).reshape(blocks[p].shape) for p in dense}
        given = {p: np.asarray(whole(own[p], blocks[p])) for p in dense if p in own}
        with seat.meter.timing("transfer", "all-reduce"):
            direct_sum.sum_directly(given, scale, totals, seat.timeout)
        summed.update(totals)
    elif dense:
        arrays = [
            whole(own[p], blocks[p]) if p in own else np.zeros(blocks[p].shape, blocks[p].array.dtype)
            for p in dense
        ]
        with seat.meter.timing("transfer", "all-reduce"):
            sums = all_reduce(name, arrays, seat.timeout, scale=scale)
        summed.update(zip(dense, sums, strict=True))

    demands: dict[int, Demand] = {}
    for forms in tally.forms.values():
        for param, form in forms.items():
            if form is not None and param not in summed:
                count, bound, _ = demands.get(param, (0, 0, 0))
                demands[param] = Demand(max(count, form[0]), max(bound, form[1]), blocks[param].row_size)
    if not demands:
        return summed
    room = dict(sorted(capacities(demands).items()))
    padded = [array for param, rows in room.items() for array in _padded(own.get(param), blocks[param], rows)]
    with seat.meter.timing("transfer", "all-gather"):
        gathered = all_gather_rows(name, padded, seat.timeout)
    terms = []
    for trainer, forms in tally.forms.items():
        theirs = {
            param: Rows(numbers[trainer, : form[0]], values[trainer, : form[0]], form[1])
            for param, numbers, values in zip(room, gathered[::2], gathered[1::2], strict=True)
            if (form := forms.get(param)) is not None
        }
        terms.append((tally.scales[trainer], theirs))
    return summed | dict(weighted_sum(terms, blocks, scratch))


def _padded(gradient: Rows | None, block: Partition, capacity: int) -> tuple[NDArray, NDArray]:
    rows = gradient or no_rows(block.array)
    numbers = row_numbers(np.zeros(capacity, np.int64), block.rows)
    values = aligned_zeros((capacity, *block.shape[1:]), block.array.dtype)
    numbers[: len(rows.ids)], values[: len(rows.ids)] = rows.ids, rows.values
    return numbers, values
