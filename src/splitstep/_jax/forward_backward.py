"""Runs a user's function on the shards' params: find the ids, pull their rows, compute."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from splitstep._engine.engine import Engine
from splitstep._engine.frontend import StepResult
from splitstep._jax.compiled import Compiled, resident
from splitstep._jax.frontend import JaxFrontend
from splitstep._jax.inputs import StepInput
from splitstep._jax.transpiler.calls import FlatCall
from splitstep._jax.transpiler.keyed.calls import with_high_halves
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.plan import Plan
from splitstep._jax.transpiler.transpile import Transpiler
from splitstep._spec.arrays import Array, NDArray, Scratch
from splitstep._spec.messages import Update
from splitstep._spec.strategies import Geo
from splitstep._spec.warning import warn
from splitstep._tables.ids import UniqueIds

_MOST_TRACES = 256
_RESIDENT_BYTES = 1 << 16  # A smaller array of state is cheaper to pass as it is.


@dataclass(frozen=True, slots=True)
class RunningStep:
    """A loss and its gradient, which JAX may still be computing."""

    compiled: Compiled
    update: Update | None  # `None` for a batch of no weight, which is run only for its aux.
    ids: UniqueIds
    params: dict[int, Array]
    outputs: list[Array]
    gradients: list[Array]


class ForwardBackward:
    """Computes one Trainer's losses and gradients, and the results of `apply`."""

    def __init__(self, transpiler: Transpiler, frontend: JaxFrontend, engine: Engine) -> None:
        self._transpiler = transpiler
        self._frontend = frontend
        self._engine = engine
        self._scratch = Scratch()
        self._resident: dict[int, tuple[NDArray, Array]] = {}  # Large arrays of state, and their copies.
        self._traces: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._latest: tuple[Compiled, UniqueIds] | None = None  # Of the loss, for the plan.
        self._warned_of_keys = False
        self._has_gpus = jax.default_backend() != "cpu"
        model, geo = transpiler.model, isinstance(transpiler.strategy, Geo)
        self._update_by_rows = frozenset(filter(model.updated_by_rows, model.trained) if geo else ())

    def start(self, step: StepInput) -> RunningStep | None:
        """Pulls what a step needs, and sets JAX to work on it. Raises what is wrong with its input."""
        engine = self._engine
        if not (step.weight or self._transpiler.has_aux):
            return None
        engine.refresh()  # Before the trace, since another trainer may have changed the state's dtypes.
        call = with_high_halves(step.call) if engine.model.keyed else step.call
        compiled = self._trace(call, None)
        whole = compiled.whole - compiled.trained_tables if compiled.program.resident else compiled.dense
        update = self._frontend.update(step.keywords, whole) if step.weight else None
        if self._latest is None:
            engine.note_batch(step.call.arrays[: step.call.batch_arrays])
            engine.replica.place(compiled.dense)
        with engine.tracer.span("compute", compiled.name):
            state = self._state()
            ids, params = self._pull(compiled, call, state, self._scratch)
            if self._has_gpus:
                self._keep_on_gpus(compiled, params)
            outputs, gradients = compiled.run(params, ids, state + call.arrays, self._scratch)
        if self._latest is None and engine.client.rank == 0:
            self._advise(compiled)
        self._latest = compiled, ids
        return RunningStep(compiled, update, ids, params, outputs, gradients)

    def finish(self, step: StepInput, running: RunningStep) -> tuple[StepResult | None, NDArray, PyTree]:
        """Waits for JAX. Returns what the engine is to commit, this trainer's own loss, and the aux."""
        compiled, outputs = running.compiled, running.outputs
        with self._engine.tracer.span("compute", compiled.name):
            outputs = compiled.program.checked(outputs)
            loss = np.array(outputs[0])
            state = {number: np.asarray(outputs[1 + number]) for number in compiled.program.changed_state}
            gradients = compiled.by_param(running.gradients, running.ids, self._scratch)
        aux = None
        if (
            self._transpiler.has_aux
        ):  # A user's pytree class may accept only arrays, so the state is put back.
            state_arrays = [state.get(number, array) for number, array in enumerate(self._engine.state)]
            aux = compiled.program.outputs.fill([loss, *state_arrays, *outputs[1 + len(state_arrays) :]])[2]
        if running.update is None:
            return None, loss, aux
        result = StepResult(
            step.weight,
            loss,
            running.update,
            running.ids,
            gradients,
            running.params,
            state,
            compiled.trained_tables,
            self._update_by_rows,
        )
        return result, loss, aux

    def apply(self, function: Callable[..., PyTree], call: FlatCall) -> PyTree:
        engine = self._engine
        engine.refresh()
        call = with_high_halves(call) if engine.model.keyed else call
        compiled = self._trace(call, function)
        with engine.tracer.span("compute", compiled.name):
            state, scratch = self._state(), Scratch()
            ids, params = self._pull(compiled, call, state, scratch)
            outputs, _ = compiled.run(params, ids, state + call.arrays, scratch)
            # The next update writes to the very memory that this reads.
            return compiled.program.outputs.fill(compiled.program.checked(jax.block_until_ready(outputs)))

    def plan(self) -> Plan:
        engine = self._engine
        program, touched = (self._latest[0].program, self._latest[1].counts) if self._latest else (None, {})
        with engine.lock:
            keys = engine.shards.key_counts() if engine.model.keyed and engine.usable else {}
        return self._transpiler.plan(engine.layout, program, touched, keys)

    def _trace(self, call: FlatCall, function: Callable[..., Any] | None) -> Compiled:
        """The programs of `function`, or else of the loss, for the types of this call."""
        state = self._engine.state
        key = function, call.signature, *[array.dtype for array in state]
        if (compiled := self._traces.get(key)) is not None:
            self._traces.move_to_end(key)
            return compiled
        with self._engine.tracer.span("compiling", "trace"), call.explaining_frames():
            if function is None:
                program = self._transpiler.trace_loss(state, call.signature, self._engine.client.rank)
            else:
                program = self._transpiler.trace_apply(function, state, call.signature)
            compiled = self._traces[key] = Compiled(
                program, "" if function else "_gradient", call, self._engine.model
            )
        if self._engine.model.keyed and not (self._frontend.x64 or self._warned_of_keys):
            self._warn_of_narrowed_keys(compiled, call)
        if len(self._traces) > _MOST_TRACES:
            self._traces.popitem(last=False)
        return compiled

    def _warn_of_narrowed_keys(self, compiled: Compiled, call: FlatCall) -> None:
        """Warns of keys in JAX arrays of 32 bits, which may have lost their top bits unnoticed."""
        model, first = self._engine.model, len(self._engine.state)
        for table in (table for table in compiled.program.lookups.tables if table.leaf in model.keyed):
            sources = [call.arrays[n - first] for n in table.sources if 0 <= n - first < call.batch_arrays]
            if any(isinstance(array, jax.Array) and array.dtype.name.endswith("int32") for array in sources):
                self._warned_of_keys = True
                return warn(
                    f"The keys for params{model.params[table.leaf].path} are in a JAX array of 32 bits. If "
                    "they had 64, jnp.asarray or jax.device_put has dropped the rest. Keep them in NumPy."
                )

    def _state(self) -> list[Array]:
        """The model's state. A large array goes to the devices once for each value that it takes."""
        state: list[Array] = list(self._engine.state)
        for number, array in enumerate(state):
            if array.nbytes >= _RESIDENT_BYTES:
                if number not in self._resident or self._resident[number][0] is not array:
                    self._resident[number] = array, resident(array)
                state[number] = self._resident[number][1]
        return state

    def _pull(
        self, compiled: Compiled, call: FlatCall, state: list[Array], scratch: Scratch
    ) -> tuple[UniqueIds, dict[int, Array]]:
        """Fetches each dense param and resident table whole, and of other tables the rows looked up."""
        engine, fixed = self._engine, self._frontend.fixed
        if missing := compiled.integers.difference(fixed):
            fixed.update(zip(missing, engine.shards.read(missing), strict=True))
        ids = compiled.unique_ids(engine.shards.layout, call, state, fixed)
        copies = {param: fixed[param] for param in compiled.integers}
        if on_gpus := self._frontend.on_gpus:
            copies |= {param: on_gpus[param] for param in compiled.whole.intersection(on_gpus)}
        return ids, engine.shards.pull(ids, compiled.whole.difference(copies), scratch) | copies

    def _keep_on_gpus(self, compiled: Compiled, params: dict[int, Array]) -> None:
        """Sends the GPUs, once, the frozen params that this trainer holds: no update takes them there."""
        kept, held = self._frontend.on_gpus, compiled.integers | self._engine.shards.layout.local_params
        for param in (compiled.whole & self._transpiler.model.frozen & held).difference(kept):
            params[param] = kept[param] = resident(params[param])

    def _advise(self, compiled: Compiled) -> None:
        model = self._transpiler.model
        if model.lazy is False and (swept := model.swept_tables(sorted(compiled.trained_tables))):
            names = ", ".join(f"params{model.leaves[param].path}" for param in swept)
            warn(
                f"Every step updates all the rows of {names}, since {model.why_swept(swept[0])}. That is "
                "exactly optax. With lazy=True a step costs only the rows looked up, and the other rows keep "
                "their values and optimizer state."
            )
