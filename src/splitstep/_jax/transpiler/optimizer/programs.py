"""The update that a shard is handed: XLA programs, and row programs. Arrays are numbered as in `Model`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from splitstep._jax.transpiler.exported import export_program
from splitstep._jax.transpiler.leaves import struct_of
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.optimizer.lowering import BoundProgram, LoweredTable
from splitstep._jax.transpiler.optimizer.split import split_optimizer
from splitstep._spec.arrays import Array
from splitstep._spec.layout import Layout, Partition
from splitstep._spec.programs import RowProgram
from splitstep._tables.updates import Untouched


class MaskedGradient(NamedTuple):
    """The gradient of a lazy table that stays on a GPU."""

    values: Array  # Of all its rows.
    touched: Array  # An `int32` for each row: 0 unless it was looked up.


class TableReduction(NamedTuple):
    """A reduction that the store computes. `scalars` are positions in the last stage's vector of them."""

    program: RowProgram
    columns: tuple[int, ...]  # The param comes first.
    scalars: tuple[int, ...]
    op: Literal["sum", "max"]
    all_rows: bool
    lazy: bool


class TableUpdate(NamedTuple):
    """An update that the store makes. `scalars` are as in `TableReduction`."""

    program: RowProgram
    columns: tuple[int, ...]
    scalars: tuple[int, ...]
    untouched: Untouched
    lazy: bool


@dataclass(frozen=True, eq=False)
class ShardStage:
    """A `Stage`, as a shard runs it. It has no `function` if that would return nothing."""

    reductions: tuple[TableReduction, ...]
    function: Callable[..., Any] | None
    combine: tuple[str, ...]
    totals: tuple[jax.ShapeDtypeStruct, ...]


@dataclass(frozen=True, eq=False)
class ShardUpdate:
    """One shard's part of an optimizer's step: the `stages`, and then the updates of the lowered `tables`."""

    name: str
    held: tuple[int, ...]  # All the shard's trained params.
    params: tuple[int, ...]  # Those that XLA updates,
    state: tuple[int, ...]  # and their state, with that which belongs to no param.
    rows_of: Mapping[int, int]  # For each of those arrays that may come with any count of rows, its param.
    by_rows: frozenset[int]  # Those of `params` of which a gradient of some rows updates only those.
    stays_put: frozenset[int]  # Those of `params` that need no update when they have no gradient.
    lazy: frozenset[int]  # Those of `held` whose statistics cover only the rows that have a gradient.
    stages: tuple[ShardStage, ...]
    tables: tuple[TableUpdate, ...]
    assumed_zero: tuple[int, ...]  # Unless the scalars at these positions are all zero,
    general_tables: tuple[TableUpdate, ...]  # these take the place of `tables`.
    on_host: bool = False  # Whether XLA runs it on the CPU, though there is a GPU.
    masked: frozenset[int] = frozenset()  # Those of `by_rows` that come whole, with a `MaskedGradient`.


def with_optimizer_args(model: Model, optimizer_args: Mapping[str, Any]) -> Model:
    """The model with its optimizer traced for these keywords, which must allow the same layout."""
    if not optimizer_args and not model.split.guessed_args:
        return model
    old, new = model.split, split_optimizer(model.optimizer, model.params, optimizer_args)
    if thawed := old.frozen - new.frozen:
        raise ValueError(
            f"With these optimizer_args the optimizer trains params{model.leaves[min(thawed)].path}, which "
            "without them it leaves frozen, so that it has no gradient. Make the keyword a required one."
        )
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


def emit_update(
    model: Model, layout: Layout, shard: int, dense: Collection[int] = (), in_xla: Collection[int] = ()
) -> ShardUpdate:
    """A shard's update. XLA takes the `dense` params whole, and the tables `in_xla` or not lowered."""
    held, first_state = layout.held[shard], len(model.params.leaves)
    lowered = {
        param: table
        for param in held
        if (param not in dense or param in model.frozen)
        and param not in in_xla
        and (table := model.lowered(param))
    }
    # A keyed table grows, so XLA takes it by rows even if it must take them all.
    by_rows = frozenset(
        p
        for p in held
        if p not in lowered and p not in dense and (model.updated_by_rows(p) or p in model.keyed)
    )
    found = model.split.schedule(layout.held).stages(shard, set(held) - by_rows, lowered)
    rows_of = {param: param for param in found.params if model.divisible(param)}
    for index in found.state:
        home = model.split.homes[index]
        if home.by_rows and home.param in rows_of:
            rows_of[first_state + index] = home.param
    lazy = frozenset(param for param in held if param not in dense and model.is_lazy(param))
    owners = {value: param for param, table in lowered.items() for value in table.reductions}
    positions: dict[int, int] = {}  # Of the scalars that the stage before has given.

    def call(param: int, bound: BoundProgram) -> tuple[RowProgram, tuple[int, ...], tuple[int, ...]]:
        columns = (param, *(first_state + index for index in lowered[param].state))
        return bound.program, columns, tuple(positions[value] for value in bound.scalars)

    def reduction(value: int) -> TableReduction:
        param = owners[value]
        one = lowered[param].reductions[value]
        return TableReduction(*call(param, one.bound), one.op, one.all_rows, param in lazy)

    def update(param: int, table: LoweredTable, general: bool) -> TableUpdate:
        assert table.update is not None
        if general and table.general:
            return TableUpdate(*call(param, table.general), Untouched.SWEEP, param in lazy)
        return TableUpdate(*call(param, table.update), model.untouched(param), param in lazy)

    stages = []
    for stage in found.stages:
        returns = stage.scalars or stage.combine or found.params or found.state
        function = stage.function if returns else None
        stages.append(
            ShardStage(tuple(map(reduction, stage.reductions)), function, stage.combine, stage.totals)
        )
        positions = {value: position for position, value in enumerate(stage.scalars)}
    changing = {param: table for param, table in lowered.items() if table.update}
    zeros = tuple({positions[value] for table in changing.values() for value in table.assumed_zero})
    return ShardUpdate(
        f"{model.name}_update",
        found.held,
        found.params,
        tuple(first_state + index for index in found.state),
        rows_of,
        by_rows,
        frozenset(filter(model.stays_put, found.params)),
        lazy,
        tuple(stages),
        tuple(update(param, table, general=False) for param, table in changing.items()),
        zeros,
        tuple(update(param, table, general=True) for param, table in changing.items()) if zeros else (),
    )


def stage_arguments(
    update: ShardUpdate, model: Model, rows: Mapping[int, Any], args: Sequence[Any]
) -> list[tuple[Any, ...]]:
    """The types that each stage's function takes, when each divisible param comes with `rows[param]` rows."""
    leaves = model.leaves

    def struct(number: int) -> jax.ShapeDtypeStruct:
        leaf = leaves[number]
        if number not in update.rows_of:
            return struct_of(leaf)
        return jax.ShapeDtypeStruct((rows[update.rows_of[number]], *leaf.shape[1:]), leaf.dtype)

    params, state = list(map(struct, update.params)), list(map(struct, update.state))
    grads = [
        MaskedGradient(array, jax.ShapeDtypeStruct(array.shape[:1], np.int32))
        if p in update.masked
        else array
        for p, array in zip(update.params, params, strict=True)
    ]
    counts = jax.ShapeDtypeStruct((len(update.held),), np.int32)
    given = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    reduced: list[jax.ShapeDtypeStruct] = []
    totals: list[jax.ShapeDtypeStruct] = []
    arguments = []
    for stage in update.stages:
        if stage.reductions:
            reduced.append(
                jax.ShapeDtypeStruct((len(stage.reductions),), jax.dtypes.canonicalize_dtype(float))
            )
        arguments.append((grads, params, state, counts, given, list(reduced), list(totals)))
        totals += stage.totals
    return arguments


def export_update(
    update: ShardUpdate, model: Model, partitions: Mapping[int, Partition], args: Sequence[Any]
) -> ShardUpdate:
    """The update as it travels to a server, which compiles it for any count of a table's rows.

    Only the tables that XLA updates by rows have symbols for that, since an export takes time in the square
    of the number of symbols.
    """
    scope = jax.export.SymbolicScope()
    rows: dict[int, Any] = {param: partitions[param].rows for param in update.params}
    rows.update({p: jax.export.symbolic_shape(f"rows{p}", scope=scope)[0] for p in sorted(update.by_rows)})
    stages = tuple(
        replace(stage, function=stage.function and export_program(stage.function, update.name, *structs))
        for stage, structs in zip(update.stages, stage_arguments(update, model, rows, args), strict=True)
    )
    return replace(update, stages=stages)
