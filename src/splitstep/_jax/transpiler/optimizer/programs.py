"""The update program that a shard is handed. Arrays are numbered as in `Model`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from splitstep._jax.transpiler.leaves import struct_of
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.optimizer.split import split_optimizer
from splitstep._jax.transpiler.portable import make_portable
from splitstep._spec.layout import Layout, Partition


@dataclass(frozen=True, eq=False)
class Update:
    """See `UpdateProgram` for what the stages take and return."""

    name: str
    params: tuple[int, ...]
    state: tuple[int, ...]
    rows_of: Mapping[int, int]  # For each array that may come with any count of rows, its param.
    by_rows: frozenset[int]  # Params of which a gradient of some rows updates only those.
    stays_put: frozenset[int]  # Params that need no update when they have no gradient.
    stages: tuple[Callable[..., Any], ...]
    combine: tuple[tuple[str, ...], ...]
    totals: tuple[tuple[jax.ShapeDtypeStruct, ...], ...]


def with_optimizer_args(model: Model, optimizer_args: Mapping[str, Any]) -> Model:
    """The model with its optimizer traced for these keywords, which must allow the same layout."""
    if not optimizer_args and not model.split.guessed_args:
        return model
    old, new = model.split, split_optimizer(model.optimizer, model.params, optimizer_args)
    changed = [f"params{model.leaves[param].path}" for param in set(new.whole) ^ set(old.whole)]
    for before, after, home, new_home in zip(
        old.state.leaves, new.state.leaves, old.homes, new.homes, strict=True
    ):
        if (before, home) != (after, new_home):
            changed.append(f"the optimizer's state{before.path}")
    if changed:
        raise ValueError(
            f"With these optimizer_args, {changed[0]} needs another dtype or place than it was given at the "
            "start, when each required keyword was taken to be a float."
        )
    return replace(model, split=new)


def emit_update(model: Model, layout: Layout, shard: int, dense: Collection[int] = ()) -> Update:
    """The `dense` params, like those that cannot be updated by rows, always come with all their rows."""
    by_rows = frozenset(p for p in model.trained if model.updated_by_rows(p) and p not in dense)
    program = model.split.program(layout.held, shard, unpadded=set(model.trained) - by_rows)
    first_state = len(model.params.leaves)
    rows_of = {param: param for param in program.params if model.divisible(param)}
    for index in program.state:
        home = model.split.homes[index]
        if home.by_rows and home.param in rows_of:
            rows_of[first_state + index] = home.param
    return Update(
        f"{model.name}_update",
        program.params,
        tuple(first_state + index for index in program.state),
        rows_of,
        by_rows.intersection(program.params),
        frozenset(filter(model.stays_put, program.params)),
        program.stages,
        program.combine,
        program.totals,
    )


def stage_arguments(
    update: Update, model: Model, rows: Mapping[int, Any], args: Sequence[Any]
) -> list[tuple[Any, ...]]:
    """The types that each stage takes, when each divisible param comes with `rows[param]` rows."""
    leaves = model.leaves

    def struct(number: int) -> jax.ShapeDtypeStruct:
        leaf = leaves[number]
        if number not in update.rows_of:
            return struct_of(leaf)
        return jax.ShapeDtypeStruct((rows[update.rows_of[number]], *leaf.shape[1:]), leaf.dtype)

    params, state = list(map(struct, update.params)), list(map(struct, update.state))
    counts = jax.ShapeDtypeStruct((len(params),), np.int32)
    given = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    return [
        (
            params,
            params,
            state,
            counts,
            given,
            [total for totals in update.totals[:stage] for total in totals],
        )
        for stage in range(len(update.stages))
    ]


def portable_update(
    update: Update, model: Model, partitions: Mapping[int, Partition], args: Sequence[Any]
) -> Update:
    """Tables' row counts are symbols, so the server compiles for each bucket without asking for more.

    The others are fixed, because an export takes time in the square of the number of symbols.
    """
    scope = jax.export.SymbolicScope()
    rows: dict[int, Any] = {param: partitions[param].rows for param in update.params}
    rows.update({p: jax.export.symbolic_shape(f"rows{p}", scope=scope)[0] for p in sorted(update.by_rows)})
    stages = tuple(
        make_portable(stage, update.name, *structs)
        for stage, structs in zip(update.stages, stage_arguments(update, model, rows, args), strict=True)
    )
    return replace(update, stages=stages)
