"""The params that every trainer holds: placing them, summing their gradients, and updating them alike.

A table's gradient travels as rows, to every trainer. Whole gradients are summed by the framework's
collectives, or here by RPC: each trainer sums one share of their elements, and sends the others the result.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from splitstep._cluster.client import first_given
from splitstep._shard.shard import Shard
from splitstep._spec.arrays import Gradient, Gradients, NDArray, Scratch
from splitstep._spec.layout import place
from splitstep._spec.messages import CollectiveOp, Commit, Push, Update
from splitstep._spec.strategies import Hybrid
from splitstep._tables.gradients import add_up, weighted_sum, whole

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine

# Up to this many trainers on CPUs sum faster by RPC than by Gloo. The calls grow with the square of their
# number. It must not depend on hosts, since a job that restarts on others has to add in the same order.
MOST_TRAINERS_BY_RPC = 8


class Replica:
    """One trainer's copy of the replicated params, which lives in its local shard."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._placed = not isinstance(engine.options.strategy, Hybrid)
        self._rules: set[str] = set()
        self._scratch = Scratch()

    def place(self, dense: Collection[int]) -> None:
        """Under `Hybrid`, moves into the trainers the params that the loss turns out to use whole."""
        if not self._placed:
            client = self._engine.client
            op = CollectiveOp("placement", client.model, urgent=True, reduce=first_given)
            self.move(client.meet(op, list(dense), client.timeout))

    def move(self, dense: Collection[int]) -> None:
        """Brings these params from the servers into the trainers. All trainers call it together."""
        engine = self._engine
        with engine.changing():
            engine.layout = place(engine.model, Hybrid(), engine.context.settings.servers, dense)
            engine.shards.move(engine.layout)
            self._placed = True

    def update(self, shard: Shard, gradients: Gradients, update: Update, tables: frozenset[int]) -> None:
        """Applies a gradient to the shard inside this trainer."""
        engine = self._engine
        if update.key not in self._rules:
            layout = engine.shards.layout
            with engine.tracer.span("compiling", "make the rule"):
                rule = engine.frontend.make_rule(update, layout, layout.local)
                shard.install(update.key, rule, len(layout.shards))
            self._rules.add(update.key)
        push = Push(engine.new_push_id(), gradients)
        shard.push(push)
        shard.commit(Commit(shard.version + 1, [(push.id, 1.0)], update, tables))

    def sum(self, own: Gradients, replicated: Mapping[int, bool], scale: float) -> Gradients:
        """The sums of `scale * own` over the trainers, in their order, in buffers that the next sum reuses.

        `replicated` has the params, and whether any trainer has a whole gradient for one.
        """
        engine = self._engine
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
