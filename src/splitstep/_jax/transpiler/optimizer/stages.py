"""Cuts an update into stages for one layout. Between stages, shards combine what they share.

A shard computes all that its own results need. It stops at a value that another shard must make, in
whole or in part: that value becomes a *total*, which every shard is given from the next stage on.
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
from splitstep._jax.transpiler.optimizer.evaluation import Steps
from splitstep._jax.transpiler.row_axes import COMBINERS
from splitstep._spec.arrays import Array

_MIXED = -1


@dataclass(frozen=True)
class UpdateProgram:
    """What one shard runs for one update.

    Each stage takes `(grads, params, state, counts, args, totals)`. A param that is cut comes, like its
    gradient and its state, with any number of rows, of which the first `counts[i]` are real. The last
    stage returns `(params, state)`. Every other returns partials, of the types in `totals`, which the
    caller combines over all shards by the NumPy ufuncs named in `combine`, and appends to `totals`.
    """

    params: tuple[int, ...]
    state: tuple[int, ...]
    stages: tuple[Callable[..., Any], ...]
    combine: tuple[tuple[str, ...], ...]
    totals: tuple[tuple[jax.ShapeDtypeStruct, ...], ...]


class Schedule:
    """Which values cross shards, and after which stage. `held[s]` are the params with rows on shard s."""

    def __init__(self, steps: Steps, held: Sequence[Collection[int]]) -> None:
        self._steps = steps
        self._held = [tuple(sorted(p for p in params if p in steps.update.params)) for params in held]
        holders = {
            param: frozenset(shard for shard, params in enumerate(held) if param in params)
            for param in steps.update.params
        }
        for param, shards in holders.items():
            if not shards or (len(shards) > 1 and param in steps.rows.whole):
                raise ValueError(f"{steps.update.leaves[param].path} cannot be held by {len(shards)} shards.")
        results = [*steps.update.new_params.values(), *steps.update.new_state]
        self._order = in_order(results, lambda value: steps.nodes[value].operands)
        self._makers = {value: holders[param] for value, param in _makers(steps, self._order).items()}
        self._parcels = self._stage(self._totals())

    def program(self, shard: int, unpadded: Collection[int]) -> UpdateProgram:
        return UpdateProgram(
            self._held[shard],
            self._state(shard),
            tuple(self._stage_function(shard, stage, unpadded) for stage in range(len(self._parcels) + 1)),
            tuple(tuple(parcel.combine for parcel in stage) for stage in self._parcels),
            tuple(tuple(parcel.struct for parcel in stage) for stage in self._parcels),
        )

    def out_of_step(self) -> str | None:
        """Why gradients and arguments alone do not give the totals, if they do not."""
        update, read = self._steps.update, self._behind_totals()
        names = [f"params{update.leaves[p].path}" for p, value in update.params.items() if value in read]
        names += [
            f"opt_state{leaf.path}"
            for leaf, value in zip(update.state_skeleton.leaves, update.state, strict=True)
            if value in read
        ]
        return (
            f"the optimizer combines values from several servers that depend on {names[0]}" if names else None
        )

    def push_totals(
        self,
        lazy: Collection[int],
        zeros_count_in: frozenset[int],
        grads: Sequence[Array],
        counts: Array,
        args: Sequence[Array],
    ) -> list[Array]:
        """Every total, from the gradients of all the trained params."""
        steps, update = self._steps, self._steps.update
        real = {param: jnp.asarray(counts)[i] for i, param in enumerate(update.grads)}
        present = {p: real[p] if p in lazy else jnp.int32(update.leaves[p].rows) for p in real}
        given = self._inputs([*update.grads.values(), *update.args], [*grads, *args], present)
        needing_zeros = {steps.rows.reductions[v][0].param for v in zeros_count_in & self._behind_totals()}
        for param in needing_zeros.difference(lazy):
            # No reduction depends on the order of the rows, so the zeros may all come last.
            grad, numbers = given[update.grads[param]], jnp.arange(update.leaves[param].rows)
            numbers = jnp.where(numbers < real[param], numbers, len(grad))
            given[update.grads[param]] = jnp.take(grad, numbers, axis=0, mode="fill", fill_value=0)
            del real[param]
        totals = []
        for stage in self._parcels:
            for parcel in stage:
                parts = steps.run([(value, None) for value in parcel.values], given, real)
                totals.append(parcel.pack(steps.nodes, dict(zip(parcel.values, parts, strict=True))))
                given.update(parcel.unpack(steps.nodes, totals[-1]))
        return totals

    def _behind_totals(self) -> set[int]:
        totals = [value for stage in self._parcels for parcel in stage for value in parcel.values]
        return set(in_order(totals, lambda value: self._steps.nodes[value].operands))

    def _state(self, shard: int) -> tuple[int, ...]:
        here = {None, *self._held[shard]}
        return tuple(index for index, home in enumerate(self._steps.rows.homes) if home.param in here)

    def _totals(self) -> set[int]:
        """The values that some shard needs and cannot make alone."""
        steps = self._steps
        needed_by: dict[int, set[int]] = defaultdict(set)
        for shard, params in enumerate(self._held):
            for value, _ in steps.results(params, self._state(shard)):
                needed_by[value].add(shard)
        totals = set()
        for value in reversed(self._order):
            makers = self._makers.get(value)
            if makers and (len(makers) > 1 or needed_by[value] - makers):
                totals.add(value)
            for operand in steps.nodes[value].operands:
                needed_by[operand].update(makers or needed_by[value])
        return totals

    def _stage(self, totals: Collection[int]) -> list[tuple[partials.Parcel, ...]]:
        """Sends each total after the first stage that can make it."""
        nodes = self._steps.nodes
        ready: dict[int, int] = {}
        sent: dict[int, dict[int, str]] = defaultdict(dict)
        for value in self._order:
            ready[value] = max((ready[operand] for operand in nodes[value].operands), default=0)
            if value in totals:
                reduces = value in self._steps.rows.reductions
                sent[ready[value]][value] = COMBINERS[nodes[value].name] if reduces else "add"
                ready[value] += 1
        return [partials.parcels(nodes, sent[stage]) for stage in range(len(sent))]

    def _inputs(
        self, values: Sequence[int], arrays: Sequence[Array], counts: Mapping[int, Array]
    ) -> dict[int, Array]:
        steps = self._steps
        given = {value: counts[param] for param, value in steps.counts.items() if param in counts}
        for value, array in zip(values, arrays, strict=True):
            dtype = steps.nodes[value].dtype
            given[value] = array if is_key(dtype) else jnp.asarray(array, dtype)
        return given

    def _stage_function(self, shard: int, stage: int, unpadded: Collection[int]) -> Callable[..., Any]:
        steps, update = self._steps, self._steps.update
        held, kept = self._held[shard], self._state(shard)
        inputs = [update.grads[p] for p in held] + [update.params[p] for p in held]
        inputs += [*(update.state[index] for index in kept), *update.args]
        counted = {cuts[0].param for cuts in steps.rows.reductions.values()}
        earlier = [parcel for parcels in self._parcels[:stage] for parcel in parcels]

        def update_stage(
            grads: Sequence[Array],
            params: Sequence[Array],
            state: Sequence[Array],
            counts: Array,
            args: Sequence[Array],
            totals: Sequence[Array],
        ) -> Any:
            present = {p: jnp.asarray(counts)[i] for i, p in enumerate(held) if p in counted}
            real = {param: count for param, count in present.items() if param not in unpadded}
            given = self._inputs(inputs, [*grads, *params, *state, *args], present)
            for parcel, total in zip(earlier, totals, strict=True):
                given.update(parcel.unpack(steps.nodes, total))
            if stage < len(self._parcels):
                mine = [
                    v for parcel in self._parcels[stage] for v in parcel.values if shard in self._makers[v]
                ]
                parts = dict(zip(mine, steps.run([(v, None) for v in mine], given, real), strict=True))
                return [parcel.pack(steps.nodes, parts) for parcel in self._parcels[stage]]
            wants = steps.results(held, kept)
            results = [
                lax.convert_element_type(array, steps.nodes[value].dtype)
                for (value, _), array in zip(wants, steps.run(wants, given, real), strict=True)
            ]
            return results[: len(held)], results[len(held) :]

        return update_stage


def _makers(steps: Steps, order: Sequence[int]) -> dict[int, int]:
    """The values, rows aside, that only the holders of some param can make, with that param.

    An array made from one whole param belongs to it, so a shard that needs its norm is sent the norm and
    not the array. Scalars belong to none, and mixtures stay mixed, so that a sum over many params is
    computed by each shard that needs it and is not passed from one to the next, a stage at a time.
    """
    update, rows = steps.update, steps.rows
    makers = {value: param for param, value in steps.counts.items()}
    makers.update({value: cuts[0].param for value, cuts in rows.reductions.items()})
    inputs = {value: param for param in rows.whole for value in (update.grads[param], update.params[param])}
    for value, home in zip(update.state, rows.homes, strict=True):
        if home.param is not None and not home.by_rows:
            inputs[value] = home.param
    owners: dict[int, int] = {}
    for value in order:
        node = steps.nodes[value]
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
