"""The update of the shard inside a trainer.

Beside a GPU it has two parts. Dense params and small tables are updated on the GPU. Other tables stay in host
memory, so any that need XLA get an update of their own on the CPU, as if they were on a server.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.optimizer.programs import ShardUpdate, emit_update
from splitstep._spec.arrays import Array
from splitstep._spec.layout import Layout


class GradientKinds(NamedTuple):
    """The params of one step whose gradients are not `Rows`. Only a GPU has the last two kinds."""

    whole: frozenset[int]
    masked: frozenset[int] = frozenset()  # Each has a `MaskedGradient`.
    zero: frozenset[int] = frozenset()  # The loss uses them, but no gradient reaches them.


def emit_local_updates(
    model: Model, layout: Layout, kinds: GradientKinds, dense: frozenset[int]
) -> list[ShardUpdate]:
    """Return the update for each device. `dense` are the params that the loss uses whole."""
    whole = kinds.whole | kinds.zero
    if not model.beside_gpu:
        return [_keeping_untouched_rows(emit_update(model, layout, layout.local, whole), kinds.zero)]
    others = set(model.trained) - whole - kinds.masked - (dense - model.frozen)
    on_host = {param for param in others if not model.lowered(param)}
    on_gpu, updates = set(model.trained) - on_host, []
    if on_host:
        layout = Layout(layout.model, 1, ((0,),) * len(layout.places)).with_local(on_gpu)
    if on_gpu:
        update = _on_touched_rows(emit_update(model, layout, layout.local, whole, kinds.masked), kinds.masked)
        updates.append(_keeping_untouched_rows(update, kinds.whole - dense | kinds.zero))
    if on_host:
        updates.append(replace(emit_update(model, layout, 0), on_host=True))
    return updates


def _keeping_untouched_rows(update: ShardUpdate, tables: frozenset[int]) -> ShardUpdate:
    """Leaves alone the rows of `tables` that an update by rows would skip, where optax may make 0 / 0."""
    tables &= update.stays_put
    *first, last = update.stages
    if not tables or (function := last.function) is None:
        return update

    def update_stage(grads: list[Array], params: list[Array], state: list[Array], *others: Any) -> Any:
        scalars, results = function(grads, params, state, *others)
        by_param, kept = dict(zip(update.params, grads, strict=True)), []
        for number, old, new in zip(update.params + update.state, [*params, *state], results, strict=True):
            if (table := update.rows_of.get(number)) in tables:
                new = _select_rows((by_param[table] != 0).reshape(len(new), -1).any(axis=1), new, old)
            kept.append(new)
        return scalars, kept

    return replace(update, stages=(*first, replace(last, function=update_stage)))


def _on_touched_rows(update: ShardUpdate, tables: frozenset[int]) -> ShardUpdate:
    """Makes an update by rows take `tables` whole: their touched rows go first, and the rest are padding."""
    if not tables:
        return update
    owners = [update.rows_of.get(number) for number in update.params + update.state]
    count = len(update.params)

    def wrapped(function: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
        def update_stage(
            grads: list[Array], params: list[Array], state: list[Array], counts: Array, *others: Any
        ) -> Any:
            grads, arrays, touched, orders = list(grads), [*params, *state], {}, {}
            for table in sorted(tables):
                values, mask = grads[place := update.params.index(table)]
                touched[table], orders[table] = mask != 0, jnp.argsort(mask == 0, stable=True)
                grads[place] = values[orders[table]]
                counts = jnp.asarray(counts).at[update.held.index(table)].set(touched[table].sum(dtype="i4"))
            given = [a[orders[t]] if t in orders else a for t, a in zip(owners, arrays, strict=True)]
            scalars, results = function(grads, given[:count], given[count:], counts, *others)
            if is_last:
                results = [
                    _select_rows(touched[t], new[jnp.argsort(orders[t])], old) if t in orders else new
                    for t, old, new in zip(owners, arrays, results, strict=True)
                ]
            return scalars, results

        return update_stage

    stages = tuple(
        replace(stage, function=stage.function and wrapped(stage.function, stage is update.stages[-1]))
        for stage in update.stages
    )
    return replace(update, stages=stages, masked=tables)


def _select_rows(mask: Array, chosen: Array, others: Array) -> Array:
    return jnp.where(jnp.expand_dims(mask, range(1, chosen.ndim)), chosen, others)
