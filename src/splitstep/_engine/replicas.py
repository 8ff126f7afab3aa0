"""Sums the gradients of params that every trainer holds. All end with the same bits.

A table's gradient travels as rows, to every trainer. Whole gradients are summed by the framework's
collectives, or here by RPC: each trainer sums one share of their elements, and sends the others the result.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from splitstep._spec.arrays import Gradient, Gradients, NDArray, Scratch
from splitstep._tables.gradients import add_up, weighted_sum, whole

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine


class ReplicaSum:
    """Sums over the trainers, in their order, into buffers that the next sum reuses."""

    def __init__(self) -> None:
        self._scratch = Scratch()

    def sum(
        self, engine: "Engine", own: Gradients, replicated: Mapping[int, bool], scale: float
    ) -> Gradients:
        """The sums of `scale * own`. `replicated` has the params, and whether any trainer has one whole."""
        partitions = engine.layout.partitions[engine.layout.local]
        dense = sorted(param for param, is_whole in replicated.items() if is_whole)
        summed: dict[int, Gradient] = {}
        if dense:
            arrays = [whole(own[param], partitions[param]) if param in own else None for param in dense]
            with engine.tracer.span("transfer", "all-reduce"):
                if (sums := engine.frontend.all_reduce(engine, arrays, dense, scale)) is None:
                    specs = [partitions[param].array for param in dense]
                    sums = [
                        self._scratch.rows(p, s, s.rows).reshape(s.shape)
                        for p, s in zip(dense, specs, strict=True)
                    ]
                    given = {i: np.asarray(array) for i, array in enumerate(arrays) if array is not None}
                    all_reduce(engine, given, scale, dict(enumerate(sums)))
            summed.update(zip(dense, sums, strict=True))
        if len(dense) < len(replicated):
            rows = {param: gradient for param, gradient in own.items() if param not in summed}
            with engine.tracer.span("transfer", "all-gather"):
                everyone = [(scale, rows)] * engine.client.trainers
                terms = engine.context.mailbox.exchange(everyone, "an all-gather", engine.client.timeout)
            summed.update(weighted_sum([term for term in terms if term[1]], partitions, self._scratch))
        return summed


def all_reduce(
    engine: "Engine", own: Mapping[int, NDArray], scale: float, sums: Mapping[int, NDArray]
) -> None:
    """Fills the contiguous `sums` with the scaled arrays of all the trainers. `own` may leave out zeros."""
    exchange, client = engine.context.mailbox.exchange, engine.client
    shares = _shares(sums, client.trainers)
    flat = {key: array.reshape(-1) for key, array in own.items()}
    places = [{key: sums[key].reshape(-1)[span] for key, span in share.items()} for share in shares]
    parts = [
        (scale, {key: flat[key][span] for key, span in share.items() if key in flat}) for share in shares
    ]
    terms = exchange(parts, "an all-reduce", client.timeout)
    for key, total in places[client.rank].items():
        add_up([(scale, given[key]) for scale, given in terms if key in given], total)
    totals = exchange([places[client.rank]] * client.trainers, "an all-reduce", client.timeout)
    for rank, share in enumerate(totals):
        for key, values in share.items() if rank != client.rank else ():
            places[rank][key][...] = values


def _shares(arrays: Mapping[int, NDArray], count: int) -> list[dict[int, slice]]:
    """Cuts the arrays' elements, end to end, into `count` even shares."""
    shares: list[dict[int, slice]] = [{} for _ in range(count)]
    each, start = max(1, -(-sum(array.size for array in arrays.values()) // count)), 0
    for key, array in arrays.items():
        for owner in range(start // each, -(-(start + array.size) // each)):
            shares[owner][key] = slice(max(0, owner * each - start), (owner + 1) * each - start)
        start += array.size
    return shares
