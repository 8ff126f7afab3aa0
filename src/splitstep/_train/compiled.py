"""One trace of a user's function, compiled for this trainer's devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from splitstep._jax.spmd.devices import along, divide, local_mesh
from splitstep._jax.spmd.ordering import ordered
from splitstep._jax.spmd.partitioning import partitionable
from splitstep._jax.transpiler.calls import Call
from splitstep._jax.transpiler.loss.programs import TrainerProgram
from splitstep._jax.transpiler.naming import named
from splitstep._spec.arrays import Array, NDArray
from splitstep._spec.layout import Layout
from splitstep._train.selection import Selection, Selector

_NO_IDS = np.empty(0, np.int32)
# From the params, the ids' positions and the inputs, to the outputs and the gradients.
Run = Callable[[list[Array], Array, list[Array]], tuple[list[Array], list[Array]]]


class Compiled:
    def __init__(self, program: TrainerProgram, suffix: str, call: Call) -> None:
        self.program = program
        self.name = f"{program.name}{suffix}"
        self._first_input = len(program.inputs) - len(call.arrays)  # Before it lies the carried state.
        self._batch = range(self._first_input, self._first_input + call.batch_arrays)
        tables = program.lookups.tables
        self._sources = sorted({source for table in tables for source in table.sources})
        self._selector: Selector | None = None
        self._ids = jax.jit(named(_id_program(program, self._sources), f"{program.name}_ids"))
        self._run: Run | None = None

    @property
    def ids_known_ahead(self) -> bool:
        """Whether the ids depend on the call alone."""
        return not self.program.lookups.id_leaves and min(self._sources, default=0) >= self._first_input

    def selector(self, layout: Layout) -> Selector:
        if self._selector is None or self._selector.layout is not layout:
            self._selector = Selector(self.program.lookups.tables, layout)
        return self._selector

    def select(
        self, layout: Layout, call: Call, state: Sequence[NDArray], fixed: Mapping[int, NDArray]
    ) -> Selection:
        selector = self.selector(layout)
        if not self.program.lookups.tables:
            return Selection(selector, _NO_IDS, ())
        selector.require_whole_ids(call, self._first_input)
        inputs = [*state, *call.arrays]
        return selector.select(np.asarray(self._ids([inputs[source] for source in self._sources], fixed)))

    def run(
        self, params: list[Array], positions: NDArray, inputs: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The outputs and the gradients, on the first device. They may still be on their way."""
        if self._run is None:
            self._run = self._compile(params, positions, inputs)
        return self._run(params, positions, inputs)

    def _compile(self, *arguments: Any) -> Run:
        mesh = local_mesh(jax.local_devices()[:1])
        alone = named(_value_program(self.program, self._batch, mesh), self.name)
        # Elsewhere jit would run where its arguments lie: on the CPU, after an update that swept a table.
        if jax.local_device_count() == 1 and jax.default_backend() == "cpu":
            return jax.jit(alone)
        if jax.local_device_count() == 1 or (
            self.program.lookups.has_effects and ordered(jax.make_jaxpr(alone)(*arguments).effects)
        ):
            return _placed(alone, self._batch, mesh)
        mesh = local_mesh()
        divided = partitionable(_value_program(self.program, self._batch, mesh))
        return _placed(named(divided, self.name), self._batch, mesh)


def _placed(program: Run, batch: range, mesh: Mesh) -> Run:
    """Takes its arguments from wherever they lie, and leaves its results on the mesh's first device."""
    whole, divided = (NamedSharding(mesh, along(axis, mesh)) for axis in (None, 0))
    jitted = jax.jit(program, out_shardings=whole)

    def run(params: list[Array], positions: Array, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
        # Outside a program, JAX spreads only an axis that divides evenly.
        places = [
            divided if number in batch and len(array) % mesh.size == 0 else whole
            for number, array in enumerate(inputs)
        ]
        results = jitted(*jax.device_put((params, positions), whole), jax.device_put(inputs, places))
        outputs, gradients = ([array.addressable_data(0) for array in arrays] for arrays in results)
        return outputs, gradients

    return run


def _id_program(program: TrainerProgram, sources: Sequence[int]) -> Callable[..., Array]:
    def ids(given: list[Array], fixed: Mapping[int, Array]) -> Array:
        inputs = dict(zip(sources, given, strict=True))
        return jnp.concatenate(
            program.lookups.ids([inputs.get(i) for i in range(len(program.inputs))], fixed)
        )

    return ids


def _value_program(program: TrainerProgram, batch: range, mesh: Mesh) -> Run:
    counts = [table.count for table in program.lookups.tables]

    def run(params: list[Array], positions: Array, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
        inputs = [divide(array, mesh) if number in batch else array for number, array in enumerate(inputs)]
        with jax.named_scope(program.name):
            return program.run(params, list(jax.lax.split(positions, counts)) if counts else [], inputs)

    return run
