"""Runs an optax update on a store: tables by row programs, and dense params and scalars by XLA."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.padded_rows import PaddedRows
from splitstep._jax.spmd.devices import host_device
from splitstep._jax.transpiler.exported import ExportedProgram
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import named
from splitstep._jax.transpiler.optimizer.local import GradientKinds, emit_local_updates
from splitstep._jax.transpiler.optimizer.programs import (
    MaskedGradient,
    ShardStage,
    ShardUpdate,
    emit_update,
    export_update,
)
from splitstep._spec.arrays import Array, Gradients, NDArray, Rows
from splitstep._spec.layout import Layout
from splitstep._tables.keyed import access
from splitstep._tables.rule import Reduce, UpdateRule
from splitstep._tables.store import Store
from splitstep._tables.updates import RowReduction, RowUpdate, Untouched


def make_rule(
    model: Model, layout: Layout, shard: int, dense: frozenset[int], arguments: Sequence[NDArray]
) -> UpdateRule:
    """The rule for one shard. `dense` are the params that the loss is handed whole, less trained tables."""
    if shard == layout.local:
        return ReplicaRule(model, layout, dense)
    update = emit_update(model, layout, shard, dense)
    return OptaxRule(
        [export_update(update, model, layout.partitions[shard], arguments)], jax.enable_x64.value
    )


class ReplicaRule:
    """The `UpdateRule` of the shard inside a trainer, for which a param is dense if its gradient is whole.

    So all replicas run the same programs, also one whose trainer has never traced the loss.
    """

    def __init__(self, model: Model, layout: Layout, dense: frozenset[int]) -> None:
        self._emit = functools.partial(emit_local_updates, model, layout, dense=dense)
        self._x64 = jax.enable_x64.value
        self._rules: dict[GradientKinds, OptaxRule] = {}
        self._on_gpu = jax.default_backend() != "cpu"
        # Without a gradient the store would update these, and so take them off the GPU at every step.
        self._need_gradient = dense.intersection(layout.held[layout.local]) - model.frozen
        self._zeros: dict[int, Array] = {}

    def apply(self, store: Store, gradients: Gradients, arguments: Sequence[NDArray], reduce: Reduce) -> None:
        whole = frozenset([param for param, gradient in gradients.items() if not isinstance(gradient, Rows)])
        kinds = GradientKinds(whole)
        if self._on_gpu:
            masked = frozenset([param for param in whole if isinstance(gradients[param], MaskedGradient)])
            kinds = GradientKinds(whole - masked, masked, self._need_gradient.difference(gradients))
            for param in kinds.zero.difference(self._zeros):
                spec = store.partitions[param].array
                with jax.enable_x64(self._x64):
                    self._zeros[param] = jnp.zeros(spec.shape, spec.dtype, device=jax.local_devices()[0])
            gradients = {**gradients, **{param: self._zeros[param] for param in kinds.zero}}
        if kinds not in self._rules:
            self._rules[kinds] = OptaxRule(self._emit(kinds), self._x64)
        self._rules[kinds].apply(store, gradients, arguments, reduce)


class OptaxRule:
    """An `UpdateRule` that runs one shard's programs, compiling those of XLA where they run.

    A shard has one update, or beside a GPU one for each device. Those exchange totals as shards do.
    """

    def __init__(self, updates: Sequence[ShardUpdate], x64: bool) -> None:
        self._updates = updates
        self._x64 = x64
        self._runners = [_UpdateRunner(update, x64) for update in updates]

    def __reduce__(self) -> tuple[Any, ...]:
        return OptaxRule, (self._updates, self._x64)

    def apply(self, store: Store, gradients: Gradients, arguments: Sequence[NDArray], reduce: Reduce) -> None:
        if store.keyed:
            gradients = access.admit(store, gradients)
        totals: list[NDArray] = []
        with jax.enable_x64(self._x64):
            runs = [runner.run(store, gradients, arguments, totals) for runner in self._runners]
            for exchange in zip(*runs, strict=True):
                if combine := exchange[0][0]:
                    columns = zip(combine, *jax.device_get([parts for _, parts in exchange]), strict=True)
                    own = [np.asarray(functools.reduce(getattr(np, name), parts)) for name, *parts in columns]
                    totals += reduce(own, combine)
        access.end_step(store)


class _UpdateRunner:
    """Runs one `ShardUpdate` on its device."""

    def __init__(self, update: ShardUpdate, x64: bool) -> None:
        self._update = update
        self._x64 = x64
        self._numbers = update.params + update.state
        self._padded = PaddedRows(update)

    def run(
        self, store: Store, gradients: Gradients, arguments: Sequence[NDArray], totals: list[NDArray]
    ) -> Iterator[tuple[Sequence[str], list[Any]]]:
        """Makes a step. It yields each exchange's ufuncs and parts, and then reads on in `totals`."""
        update = self._update
        if store.keyed:
            gradients = self._padded.with_swept_rows(store, gradients)
        # 1. XLA's operands: whole arrays, and in rare cases the rows of tables that did not lower.
        grads = [gradients.get(param) for param in update.params]
        fetched: list[NDArray | None] = [None] * len(self._numbers)
        if padding := any(gradient is None or isinstance(gradient, Rows) for gradient in grads):
            grads, fetched = self._padded.fetch(store, gradients)
        wholes = [
            store.array(n) if rows is None else None for n, rows in zip(self._numbers, fetched, strict=True)
        ]
        reused = any(isinstance(operand, np.ndarray) for operand in (*grads, *wholes, *arguments))
        operands = grads, fetched, wholes, self._counts(store, gradients), list(arguments)
        if jax.default_backend() != "cpu":
            operands = jax.device_put(operands, host_device() if update.on_host else jax.local_devices()[0])
        yield (), []  # All runners read the state that belongs to no param, before any replaces it.

        # 2. The stages, between which the store and the other shards give their parts of any norms.
        reduced: list[NDArray] = []
        scalars: list[float] = []
        results: list[Any] = []
        for stage, run in zip(update.stages, self._compiled, strict=True):
            if stage.reductions:
                reduced.append(self._reduce(store, gradients, stage, scalars))
            if run is not None:
                vector, results = run(*operands, reduced, totals)
                scalars = [] if vector is None else np.asarray(vector).tolist()
            if stage.combine:
                yield stage.combine, results
                results = []

        # 3. The tables, while XLA may still be at work on the dense params.
        tables = update.general_tables if any(scalars[i] for i in update.assumed_zero) else update.tables
        steps = []
        for program, columns, positions, untouched, lazy in tables:
            gradient = gradients.get(columns[0])
            if lazy and isinstance(gradient, Rows):
                untouched = Untouched.SKIP
            steps.append(RowUpdate(program, columns, [scalars[i] for i in positions], gradient, untouched))
        if steps:
            store.update(steps)

        # 4. XLA may run on into the next step, unless it reads memory that will be reused.
        if reused:
            jax.block_until_ready(results)
        for number, rows, result in zip(self._numbers, fetched, results, strict=True):
            if rows is None:
                store.replace(number, result)
        if padding:
            self._padded.write_back(store, results)

    def _counts(self, store: Store, gradients: Gradients) -> NDArray:
        """How many rows of each param its statistics cover."""
        update, counts = self._update, []
        for param in update.held:
            gradient = gradients.get(param)
            if isinstance(gradient, Rows) and (param in update.lazy or param in update.by_rows):
                counts.append(len(gradient.ids))
            elif gradient is None and param in update.by_rows and param in update.stays_put:
                counts.append(0)
            else:
                counts.append(store.partitions[param].rows)
        return np.array(counts, np.int32)

    def _reduce(self, store: Store, gradients: Gradients, stage: ShardStage, scalars: list[float]) -> NDArray:
        reductions = []
        for program, columns, positions, op, all_rows, lazy in stage.reductions:
            gradient, own = gradients.get(columns[0]), [scalars[i] for i in positions]
            all_rows = all_rows and not (lazy and isinstance(gradient, Rows))
            reductions.append(RowReduction(program, columns, own, gradient, op, all_rows))
        with np.errstate(over="ignore"):
            return np.array(store.reduce(reductions), np.float64 if self._x64 else np.float32)

    @functools.cached_property
    def _compiled(self) -> list[Callable[..., Any] | None]:
        return [stage.function and _compile(self._update, stage) for stage in self._update.stages]


def _compile(update: ShardUpdate, stage: ShardStage) -> Callable[..., Any]:
    params, function = len(update.params), stage.function
    assert function is not None

    def run(grads: Any, fetched: Any, wholes: Any, *others: Any) -> Any:
        arrays = [whole if rows is None else rows for rows, whole in zip(fetched, wholes, strict=True)]
        return function(grads, arrays[:params], arrays[params:], *others)

    options: dict[str, Any] = {"donate_argnums": 2} if stage is update.stages[-1] else {}
    if isinstance(function, ExportedProgram):  # Else it compiles for start values, and again for its results.
        options["in_shardings"] = jax.sharding.SingleDeviceSharding(host_device())
    return jax.jit(named(run, update.name), **options)
