"""Cuts an update into the stages that each shard runs, for one layout.

A shard computes all that its own results need. It stops at a value that another shard must make, in whole or
in part: that value becomes a *total*, which the shards combine in an *exchange*. It also stops at a reduction
over a lowered table, which its store computes. The exchanges are the same whichever tables are lowered.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from splitstep._jax.transpiler.dataflow import in_order, is_key
from splitstep._jax.transpiler.optimizer import partials
from splitstep._jax.transpiler.optimizer.evaluation import UpdateEvaluator
from splitstep._jax.transpiler.optimizer.lowering import LoweredTable, reduction_value
from splitstep._jax.transpiler.optimizer.partials import FusionBuffer
from splitstep._jax.transpiler.row_axes import COMBINERS
from splitstep._spec.arrays import Array

_MIXED = -1


@dataclass(frozen=True)
class Stage:
    """Some reductions in the store, and then one XLA program.

    `function` takes `(grads, params, state, counts, args, reduced, totals)`. A param that is cut comes, like
    its gradient and its state, with any number of rows. `counts` says how many are real, for every param
    that the shard holds. `reduced` has a vector of the store's results for each stage so far that has any.

    It returns a vector of the `scalars`, which the next row programs need, and a list. In the last stage
    that is the new params and state. In any other it is this shard's parts of the `totals`, which the caller
    combines over all shards by the NumPy ufuncs named in `combine`, and appends to the earlier ones.
    """

    reductions: tuple[int, ...]
    function: Callable[..., Any]
    scalars: tuple[int, ...]
    combine: tuple[str, ...] = ()
    totals: tuple[jax.ShapeDtypeStruct, ...] = ()


@dataclass(frozen=True)
class ShardStages:
    """One shard's stages, and the params and leaves of the state that their XLA programs update."""

    held: tuple[int, ...]  # All its trained params, lowered or not.
    params: tuple[int, ...]
    state: tuple[int, ...]
    stages: tuple[Stage, ...]


class Schedule:
    """Which values cross shards, and in which exchange. `held[s]` are the params with rows on shard s."""

    def __init__(self, evaluator: UpdateEvaluator, held: Sequence[Collection[int]]) -> None:
        update = evaluator.update
        self._evaluator = evaluator
        self._held = [tuple(sorted(p for p in params if p in update.params)) for params in held]
        holders = {
            param: frozenset(shard for shard, params in enumerate(held) if param in params)
            for param in update.params
        }
        for param, shards in holders.items():
            if not shards or (len(shards) > 1 and param in evaluator.rows.whole):
                raise ValueError(f"{update.leaves[param].path} cannot be held by {len(shards)} shards.")
        results = [*update.new_params.values(), *update.new_state]
        self._order = in_order(results, lambda value: evaluator.nodes[value].operands)
        self._makers = {value: holders[param] for value, param in _makers(evaluator, self._order).items()}
        self._exchanges = self._find_exchanges(self._totals())

    def stages(
        self, shard: int, unpadded: Collection[int], lowered: Mapping[int, LoweredTable]
    ) -> ShardStages:
        """Returns one shard's stages.

        The `lowered` tables stay out of XLA. Every row that the `unpadded` params come with is real.
        """
        held, homes = self._held[shard], self._evaluator.rows.homes
        params = tuple(param for param in held if param not in lowered)
        state = tuple(index for index in self._state(shard) if homes[index].param not in lowered)
        builder = _StageBuilder(self._evaluator, held, params, state, unpadded, lowered)
        for buffers in self._exchanges:
            builder.add_exchange(buffers, [v for b in buffers for v in b.values if shard in self._makers[v]])
        builder.add_last()
        return ShardStages(held, params, state, tuple(builder.stages))

    def _state(self, shard: int) -> tuple[int, ...]:
        here = {None, *self._held[shard]}
        return tuple(index for index, home in enumerate(self._evaluator.rows.homes) if home.param in here)

    def _totals(self) -> set[int]:
        """The values that some shard needs and cannot make alone."""
        evaluator = self._evaluator
        needed_by: dict[int, set[int]] = defaultdict(set)
        for shard, params in enumerate(self._held):
            for value, _ in evaluator.results(params, self._state(shard)):
                needed_by[value].add(shard)
        totals = set()
        for value in reversed(self._order):
            makers = self._makers.get(value)
            if makers and (len(makers) > 1 or needed_by[value] - makers):
                totals.add(value)
            for operand in evaluator.nodes[value].operands:
                needed_by[operand].update(makers or needed_by[value])
        return totals

    def _find_exchanges(self, totals: Collection[int]) -> list[tuple[FusionBuffer, ...]]:
        """Sends each total in the first exchange before which it can be made."""
        nodes = self._evaluator.nodes
        ready: dict[int, int] = {}
        sent: dict[int, dict[int, str]] = defaultdict(dict)
        for value in self._order:
            ready[value] = max((ready[operand] for operand in nodes[value].operands), default=0)
            if value in totals:
                reduces = value in self._evaluator.rows.reductions
                sent[ready[value]][value] = COMBINERS[nodes[value].name] if reduces else "add"
                ready[value] += 1
        return [partials.fusion_buffers(nodes, sent[exchange]) for exchange in range(len(sent))]


class _StageBuilder:
    """Makes one shard's stages, in order."""

    def __init__(
        self,
        evaluator: UpdateEvaluator,
        held: Sequence[int],
        params: Sequence[int],
        state: Sequence[int],
        unpadded: Collection[int],
        lowered: Mapping[int, LoweredTable],
    ) -> None:
        update = evaluator.update
        self.stages: list[Stage] = []
        self._evaluator = evaluator
        self._results = evaluator.results(params, state)
        self._inputs = [update.grads[p] for p in params] + [update.params[p] for p in params]
        self._inputs += [*(update.state[index] for index in state), *update.args]
        self._lowered = lowered
        self._in_store = {v: r for table in lowered.values() for v, r in table.reductions.items()}
        reduced = {cuts[0].param for cuts in evaluator.rows.reductions.values()}
        self._padded = {param for param in params if param in reduced and param not in unpadded}
        self._counted = {p: i for i, p in enumerate(held) if p in self._padded or p in evaluator.counts}
        self._reduced: list[tuple[int, ...]] = []
        self._exchanged: list[FusionBuffer] = []

    def add_exchange(self, buffers: Sequence[FusionBuffer], mine: Sequence[int]) -> None:
        """Adds the stages that end in this shard's parts of `buffers`, of whose values it makes `mine`."""
        nodes = self._evaluator.nodes

        def pack(arrays: Sequence[Array]) -> list[Array]:
            parts = dict(zip(mine, arrays, strict=True))
            return [buffer.pack(nodes, parts) for buffer in buffers]

        reductions = self._add_reductions_behind(mine)
        function = self._function((), [(value, None) for value in mine], pack)
        combine, totals = tuple(b.combine for b in buffers), tuple(b.struct for b in buffers)
        self.stages.append(Stage(reductions, function, (), combine, totals))
        self._exchanged += buffers

    def add_last(self) -> None:
        """Adds the stages that end in the new params and state, and the scalars of the tables' updates."""
        dtypes = [self._evaluator.nodes[value].dtype for value, _ in self._results]
        wanted: dict[int, None] = {}
        for table in self._lowered.values():
            for bound in filter(None, (table.update, table.general)):
                wanted |= dict.fromkeys((*bound.scalars, *table.assumed_zero))
        reductions = self._add_reductions_behind([*wanted, *(value for value, _ in self._results)])
        function = self._function(
            tuple(wanted), self._results, lambda arrays: list(map(lax.convert_element_type, arrays, dtypes))
        )
        self.stages.append(Stage(reductions, function, tuple(wanted)))

    def _add_reductions_behind(self, goals: Sequence[int]) -> tuple[int, ...]:
        """Adds stages for the store's reductions that `goals` need, and returns those for the next stage."""
        nodes, in_store = self._evaluator.nodes, self._in_store
        known = {v for values in self._reduced for v in values} | {
            v for b in self._exchanged for v in b.values
        }

        def needs(value: int) -> Sequence[int]:
            if value in known:
                return ()
            return in_store[value].bound.scalars if value in in_store else nodes[value].operands

        # A reduction that takes scalars comes a stage after those that they are computed from.
        depth: dict[int, int] = {}
        rounds: dict[int, list[int]] = defaultdict(list)
        for value in in_order(goals, needs) if in_store else ():
            depth[value] = max((depth[need] for need in needs(value)), default=0)
            if value in in_store and value not in known:
                depth[value] += bool(needs(value))
                rounds[depth[value]].append(value)
        for number in range(max(rounds, default=0) + 1):
            reductions = tuple(rounds[number])
            if reductions:
                self._reduced.append(reductions)
            if scalars := tuple(dict.fromkeys(s for value in rounds[number + 1] for s in needs(value))):
                self.stages.append(Stage(reductions, self._function(scalars, [], list), scalars))
        return reductions

    def _function(
        self, scalars: Sequence[int], wants: Sequence[Any], finish: Callable[[list[Array]], list[Array]]
    ) -> Callable[..., Any]:
        evaluator, nodes = self._evaluator, self._evaluator.nodes
        reduced_values, exchanged = list(self._reduced), list(self._exchanged)
        wants = [*((value, None) for value in scalars), *wants]

        def update_stage(
            grads: Sequence[Array],
            params: Sequence[Array],
            state: Sequence[Array],
            counts: Array,
            args: Sequence[Array],
            reduced: Sequence[Array],
            totals: Sequence[Array],
        ) -> tuple[Array | None, list[Array]]:
            present = {param: jnp.asarray(counts)[position] for param, position in self._counted.items()}
            given = {evaluator.counts[p]: count for p, count in present.items() if p in evaluator.counts}
            for value, array in zip(self._inputs, [*grads, *params, *state, *args], strict=True):
                given[value] = array if is_key(nodes[value].dtype) else jnp.asarray(array, nodes[value].dtype)
            parts = {
                value: reduction_value(nodes, value, result)
                for values, vector in zip(reduced_values, reduced, strict=True)
                for value, result in zip(values, jnp.unstack(jnp.asarray(vector)), strict=True)
            }
            for buffer, total in zip(exchanged, totals, strict=True):
                given.update(buffer.unpack(nodes, total))
            arrays = evaluator.run(wants, given, {param: present[param] for param in self._padded}, parts)
            numbers = [
                jnp.asarray(array, nodes[value].dtype).astype(float).reshape(())
                for value, array in zip(scalars, arrays, strict=False)
            ]
            return jnp.stack(numbers) if scalars else None, finish(arrays[len(scalars) :])

        return update_stage


def _makers(evaluator: UpdateEvaluator, order: Sequence[int]) -> dict[int, int]:
    """The values, rows aside, that only the holders of some param can make, with that param.

    An array made from one whole param belongs to it, so a shard that needs its norm is sent the norm and
    not the array. Scalars belong to none, and mixtures stay mixed, so that a sum over many params is
    computed by each shard that needs it and is not passed from one to the next, a stage at a time.
    """
    update, rows = evaluator.update, evaluator.rows
    makers = {value: param for param, value in evaluator.counts.items()}
    makers.update({value: cuts[0].param for value, cuts in rows.reductions.items()})
    inputs = {value: param for param in rows.whole for value in (update.grads[param], update.params[param])}
    for value, home in zip(update.state, rows.homes, strict=True):
        if home.param is not None and not home.by_rows:
            inputs[value] = home.param
    owners: dict[int, int] = {}
    for value in order:
        node = evaluator.nodes[value]
        found = {inputs[value]} if value in inputs else {owners[o] for o in node.operands if o in owners}
        if not found or value in rows.cuts or value in rows.reductions:
            continue
        owner = found.pop() if len(found) == 1 else _MIXED
        if node.size > 1 or node.dtype is None:
            owners[value] = owner
        if (
            owner != _MIXED
            and node.dtype is not None
            and not is_key(node.dtype)
            and value not in rows.uniform
        ):
            makers[value] = owner
    return makers
