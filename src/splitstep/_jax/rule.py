"""Runs an optax update on a store: on the touched rows where it allows that, else on whole partitions."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from splitstep._jax.buckets import Demand, capacities
from splitstep._jax.spmd.devices import host_device
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import named
from splitstep._jax.transpiler.optimizer.programs import Update, emit_update, portable_update
from splitstep._spec.arrays import Array, Gradients, NDArray, Rows, Scratch, aligned_zeros, no_rows
from splitstep._spec.layout import Layout
from splitstep._tables.rule import Reduce
from splitstep._tables.store import Store


def make_rule(
    model: Model,
    layout: Layout,
    shard: int,
    dense: frozenset[int],
    arguments: Sequence[NDArray],
    catch_up: bool = True,
) -> "OptaxRule":
    """The rule for one shard. `dense` are the params that the loss uses whole.

    Without `catch_up`, a table whose untouched rows move has all its rows updated at every step.
    """
    # Replicas must all run the same program, also one that has never traced the loss.
    update = emit_update(model, layout, shard, () if shard == layout.local else dense)
    if shard != layout.local:
        update = portable_update(update, model, layout.partitions[shard], arguments)
    return OptaxRule(update, jax.enable_x64.value)


class OptaxRule:
    """An `UpdateRule` that runs one shard's programs, compiling them where they run."""

    def __init__(self, update: Update, x64: bool) -> None:
        self._update = update
        self._x64 = x64
        self._numbers = update.params + update.state
        self._padded = Scratch()
        self._zeros: dict[int, NDArray] = {}
        self._on_host = False  # Once a table has been updated whole, since it stays in host memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return OptaxRule, (self._update, self._x64)

    def apply(self, store: Store, gradients: Gradients, arguments: Sequence[NDArray], reduce: Reduce) -> None:
        with jax.enable_x64(self._x64):
            self._apply(store, gradients, arguments, reduce)

    def _apply(self, store: Store, gradients: Gradients, args: Sequence[NDArray], reduce: Reduce) -> None:
        update, partitions = self._update, store.partitions
        touched = self._touched(store, gradients)
        swept = {p: g for p, g in gradients.items() if isinstance(g, Rows) and p not in touched}
        room = capacities(
            {p: Demand(len(rows.ids), rows.bound, partitions[p].row_size) for p, rows in touched.items()}
        )
        grads = [self._gradient(store, param, gradients, touched, room) for param in update.params]
        ids = {number: touched[param].ids for number, param in update.rows_of.items() if param in touched}
        buffers = {n: self._padded.rows(n, partitions[n].array, room[update.rows_of[n]]) for n in ids}
        store.gather({number: (ids[number], buffers[number][: len(ids[number])]) for number in ids})
        fetched = [buffers.get(number) for number in self._numbers]
        wholes = [None if number in buffers else store.array(number) for number in self._numbers]
        counts = [len(touched[p].ids) if p in touched else partitions[p].rows for p in update.params]
        operands = (grads, fetched, wholes, np.array(counts, np.int32), list(args))
        if jax.default_backend() != "cpu":
            self._on_host |= bool(swept)
            operands = jax.device_put(operands, host_device() if self._on_host else jax.local_devices()[0])

        totals: list[NDArray] = []
        for run, combine in zip(self._stages[:-1], update.combine, strict=True):
            totals += reduce(jax.device_get(run(*operands, totals)), combine)
        results = self._stages[-1](*operands, totals)
        # It may run on while the next step is made ready, unless it reads memory that will be reused.
        if any(isinstance(operand, np.ndarray) for operand in (*grads, *wholes, *args)) or buffers:
            jax.block_until_ready(results)

        for number, result in zip(self._numbers, results, strict=True):
            if number in buffers:
                store.scatter({number: (ids[number], np.asarray(result)[: len(ids[number])])})
            else:
                store.replace(number, result)
        for param, rows in swept.items():
            self._zeros[param][rows.ids] = 0

    def _touched(self, store: Store, gradients: Gradients) -> dict[int, Rows]:
        """The gradients of the params that are updated by rows."""
        touched = {}
        for param in self._update.by_rows:
            gradient = gradients.get(param)
            if isinstance(gradient, Rows):
                touched[param] = gradient
            elif gradient is None and param in self._update.stays_put:
                touched[param] = no_rows(store.partitions[param].array)
        return touched

    def _gradient(
        self,
        store: Store,
        param: int,
        gradients: Gradients,
        touched: Mapping[int, Rows],
        room: Mapping[int, int],
    ) -> Array:
        partition = store.partitions[param]
        if param in touched:
            padded = self._padded.rows(~param, partition.array, room[param])
            padded[: len(touched[param].ids)] = touched[param].values
            return padded
        gradient = gradients.get(param)
        if gradient is not None and not isinstance(gradient, Rows):
            return gradient
        if param not in self._zeros:
            self._zeros[param] = aligned_zeros(partition.shape, partition.array.dtype)
        if gradient is not None:
            self._zeros[param][gradient.ids] = gradient.values
        return self._zeros[param]

    @cached_property
    def _stages(self) -> list[Callable[..., Any]]:
        return [_compile(self._update, stage) for stage in self._update.stages]


def _compile(update: Update, stage: Callable[..., Any]) -> Callable[..., Any]:
    params, last = len(update.params), stage is update.stages[-1]

    def run(grads: Any, fetched: Any, wholes: Any, counts: Any, args: Any, totals: Any) -> Any:
        arrays = [whole if rows is None else rows for rows, whole in zip(fetched, wholes, strict=True)]
        results = stage(grads, arrays[:params], arrays[params:], counts, args, totals)
        return [*results[0], *results[1]] if last else results

    return jax.jit(named(run, update.name), donate_argnums=2 if last else ())
