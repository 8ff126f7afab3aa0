"""Runs a user's function on the shards' params: select the rows, pull them, compute."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from splitstep._jax.transpiler.calls import Call
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.loss.programs import trace_apply, trace_loss
from splitstep._jax.transpiler.model import Model
from splitstep._server.meter import Meter
from splitstep._spec.arrays import Array, Gradient, NDArray, Rows, Scratch, no_rows
from splitstep._train.carried import Carried
from splitstep._train.compiled import Compiled
from splitstep._train.selection import Selection
from splitstep._train.shards import Shards

_MOST_TRACES = 256
Pulled = dict[int, dict[int, NDArray]]  # By server and param.


@dataclass(frozen=True)
class Result:
    """Of one batch. `buffers` and `gradients` are the same values, by param and by shard."""

    loss: NDArray
    state: list[NDArray]
    aux: PyTree
    buffers: Mapping[int, Array]
    gradients: Mapping[int, dict[int, Gradient]]
    selection: Selection
    pulled: Pulled


class Evaluator:
    def __init__(
        self,
        model: Model,
        loss_fn: Callable[..., Any],
        has_aux: bool,
        shards: Shards,
        carried: Carried,
        meter: Meter,
    ) -> None:
        self.has_aux = has_aux
        self.latest: tuple[Compiled, Selection] | None = None  # Of the loss, for the plan.
        self._loss_fn = loss_fn
        self._shards = shards
        self._model = model
        self._carried = carried
        self._meter = meter
        self._scratch = Scratch()
        self._traces: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._fixed: dict[int, NDArray] = {}
        self._tables: set[int] = set()  # Of any trace of the loss so far.

    def forget_values(self) -> None:
        """After a restore: integer params are kept here, since no update changes them."""
        self._fixed.clear()

    def trace(self, call: Call, function: Callable[..., Any] | None = None) -> Compiled:
        """Of `function`, or else of the loss."""
        key, state = self._key(call, function), self._carried.skeleton
        if (compiled := self._traces.get(key)) is not None:
            self._traces.move_to_end(key)
            return compiled
        with self._meter.timing("compiling", "trace"):
            if function is None:
                program = trace_loss(self._loss_fn, self.has_aux, self._model, state, call.signature)
            else:
                program = trace_apply(function, self._model, state, call.signature)
            compiled = self._traces[key] = Compiled(program, "" if function else "_gradient", call)
        if len(self._traces) > _MOST_TRACES:
            self._traces.popitem(last=False)
        return compiled

    def select_ahead(self, call: Call) -> Selection | None:
        """The rows of a later step, if they can be known yet. It may run on another thread."""
        compiled = self._traces.get(self._key(call, None))
        if compiled is None or not compiled.ids_known_ahead:
            return None
        return compiled.select(self._shards.layout, call, self._carried.arrays, {})

    def gradient(self, compiled: Compiled, call: Call, selection: Selection | None) -> Result:
        if selection is None or selection.selector is not compiled.selector(self._shards.layout):
            selection = self._select(compiled, call)
        self.latest = compiled, selection
        params, pulled = self._fetch(compiled, selection, training=True)
        with self._meter.timing("compute", compiled.name):
            outputs, gradients = compiled.run(params, selection.positions, self._carried.arrays + call.arrays)
            loss = np.array(outputs[0])
            state = [np.asarray(array) for array in outputs[1 : 1 + len(self._carried.arrays)]]
            aux = compiled.program.outputs.fill(outputs)[2] if self.has_aux else None
            buffers = dict(zip(compiled.program.differentiated, gradients, strict=True))
            by_shard = self._by_shard(buffers, params, selection)
            return Result(loss, state, aux, buffers, by_shard, selection, pulled)

    def apply(self, function: Callable[..., PyTree], call: Call) -> PyTree:
        compiled = self.trace(call, function)
        selection = self._select(compiled, call)
        params, _ = self._fetch(compiled, selection, training=False)
        with self._meter.timing("compute", compiled.name):
            outputs, _ = compiled.run(params, selection.positions, self._carried.arrays + call.arrays)
            # The next update writes to the very memory that this reads.
            return compiled.program.outputs.fill(jax.block_until_ready(outputs))

    def _key(self, call: Call, function: Callable[..., Any] | None) -> Hashable:
        return function, call.signature, *[array.dtype for array in self._carried.arrays]

    def _select(self, compiled: Compiled, call: Call) -> Selection:
        lookups, leaves = compiled.program.lookups, self._model.leaves
        if missing := [p for p in lookups.dense if p not in self._fixed and not leaves[p].inexact]:
            self._fixed.update(zip(missing, self._shards.read(missing), strict=True))
        with self._meter.timing("compute", f"{compiled.program.name}_ids"):
            fixed = {param: self._fixed[param] for param in lookups.id_leaves}
            return compiled.select(self._shards.layout, call, self._carried.arrays, fixed)

    def _fetch(self, compiled: Compiled, selection: Selection, training: bool) -> tuple[list[Array], Pulled]:
        """Each dense param whole, and each table as a buffer of the selected rows."""
        shards, leaves, lookups = self._shards, self._model.leaves, compiled.program.lookups
        layout, store = shards.layout, shards.local and shards.local.store
        scratch = self._scratch if training else Scratch()
        params: list[Array] = [None] * len(layout.places)
        wanted: dict[int, dict[int, NDArray | None]] = defaultdict(dict)
        targets: dict[tuple[int, int], NDArray] = {}
        with self._meter.timing("compute", "rows"):
            for table in lookups.tables:
                leaf = leaves[table.leaf]
                params[table.leaf] = scratch.rows(table.leaf, leaf, min(table.count, leaf.rows))
            own = {}
            for param, shard, numbers, span, _ in selection.parts:
                if store and shard == layout.local:
                    own[param] = numbers, params[param][span]
                elif len(numbers):
                    wanted[shard][param], targets[shard, param] = numbers, params[param][span]
            if store:
                store.gather(own)
            for param in lookups.dense:
                if param in self._fixed:
                    params[param] = self._fixed[param]
                elif store and param in layout.local_params:
                    params[param] = store.array(param)
                elif len(holders := layout.places[param]) == 1:
                    wanted[holders[0]][param] = None
                else:
                    params[param] = scratch.rows(param, leaves[param], leaves[param].rows)
                    for stripe, shard in enumerate(holders):
                        wanted[shard][param], targets[shard, param] = (
                            None,
                            params[param][stripe :: len(holders)],
                        )
        if not wanted:
            return params, {}
        with self._meter.timing("transfer", "rows"):
            pulled = shards.ask("pull", {shard: (shards.version, rows) for shard, rows in wanted.items()})
            for shard, arrays in pulled.items():
                for param, values in arrays.items():
                    if (shard, param) in targets:
                        targets[shard, param][...] = values
                    else:
                        params[param] = values
        return params, pulled

    def _by_shard(
        self, buffers: Mapping[int, Array], params: list[Array], selection: Selection
    ) -> dict[int, dict[int, Gradient]]:
        layout = self._shards.layout
        gradients: dict[int, dict[int, Gradient]] = {shard: {} for shard in layout.shards}
        tables = {
            part.param: np.asarray(buffers[part.param]) for part in selection.parts if part.param in buffers
        }
        for param, shard, numbers, span, bound in selection.parts:
            if param in tables:
                gradients[shard][param] = Rows(numbers, tables[param][span], bound)
        # To a lazy optimizer, a table that this trace leaves out has no rows, where a dense param has zeros.
        self._tables |= tables.keys()
        for param in self._tables - buffers.keys():
            for shard in layout.places[param]:
                gradients[shard][param] = no_rows(self._model.leaves[param])
        for param in buffers.keys() - tables.keys():
            if param in layout.local_params:
                gradients[layout.local][param] = buffers[param]
                continue
            for shard in layout.places[param]:
                gradients[shard][param] = np.asarray(buffers[param])[layout.partitions[shard][param].selector]
        return gradients
