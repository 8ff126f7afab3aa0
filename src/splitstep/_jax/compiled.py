"""One trace of a user's function, compiled for this trainer's devices."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import Mesh, NamedSharding

from splitstep._jax.host_lookups import HostLookups
from splitstep._jax.spmd.devices import along, divide, host_device, local_mesh
from splitstep._jax.spmd.ordering import ordered
from splitstep._jax.spmd.partitioning import partitionable
from splitstep._jax.transpiler.calls import FlatCall
from splitstep._jax.transpiler.jaxprs import evaluate, prune
from splitstep._jax.transpiler.keyed.calls import pack_ids, unpack_ids
from splitstep._jax.transpiler.loss.programs import TrainerProgram
from splitstep._jax.transpiler.loss.reads import BEFORE_FIRST_ROW
from splitstep._jax.transpiler.naming import named
from splitstep._jax.transpiler.optimizer.programs import MaskedGradient
from splitstep._spec.arrays import Array, NDArray, Scratch
from splitstep._spec.layout import Layout
from splitstep._spec.model import ModelSpec
from splitstep._tables.ids import NO_IDS, IdPartitioner, UniqueIds

# From the params, the ids' positions and the inputs, to the outputs and the gradients.
Run = Callable[[list[Array], Array, list[Array]], tuple[list[Array], list[Array]]]


class Compiled:
    """The id program and the value program of one trace.

    Attributes:
        dense: The params that the function uses whole.
        integers: Those of them that are not trained.
        trained_tables: The tables whose gradients it returns.
        whole: The params that it is handed whole: the dense ones, and the tables that stay on a GPU.
    """

    def __init__(self, program: TrainerProgram, suffix: str, call: FlatCall, model: ModelSpec) -> None:
        tables = program.lookups.tables
        self.program = program
        self.name = f"{program.name}{suffix}"
        self.dense = frozenset(program.lookups.dense)
        self.integers = frozenset(param for param in self.dense if not model.params[param].inexact)
        self.trained_tables = frozenset(table.leaf for table in tables).intersection(program.differentiated)
        self.whole = self.dense | program.resident
        self._model = model
        self._first_input = len(program.inputs) - len(call.arrays)  # Before it lies the model's state.
        self._batch = range(self._first_input, self._first_input + call.batch_arrays)
        self._sources = sorted({source for table in tables for source in table.sources})
        self._partitioner: IdPartitioner | None = None
        self._ids = jax.jit(named(_id_program(program, self._sources), f"{program.name}_ids"))
        self._ids_on_host: bool | None = None if jax.default_backend() != "cpu" else False
        self._run: Run | None = None
        self._on_one_cpu = jax.local_device_count() == 1 and jax.default_backend() == "cpu"
        self._on_host = HostLookups(program.lookups, model, enabled=self._on_one_cpu)

    def unique_ids(
        self, layout: Layout, call: FlatCall, state: Sequence[Array], fixed: Mapping[int, NDArray]
    ) -> UniqueIds:
        """The rows that a call must fetch. `fixed` has the integer params."""
        lookups, resident = self.program.lookups, self.program.resident
        if not (tables := lookups.tables):
            return NO_IDS
        if self._partitioner is None or self._partitioner.layout is not layout:
            self._partitioner = IdPartitioner(layout, [(table.leaf, table.count) for table in tables])
        self._require_whole_ids(call)
        inputs = [*state, *call.arrays]
        found = self._find_ids([inputs[s] for s in self._sources], {p: fixed[p] for p in lookups.id_leaves})
        ids, unread = unpack_ids(found) if self.program.keys else (np.asarray(found), None)
        if not lookups.marked:
            return self._distinct(self._partitioner, ids, unread)
        outside = ids < 0
        if self.program.keys:  # A negative key is one like any other.
            outside &= np.repeat([t.leaf not in self._model.keyed for t in tables], [t.count for t in tables])
        ids = np.where(outside & (ids == BEFORE_FIRST_ROW), 0, ids)
        unique = self._distinct(self._partitioner, ids, unread)
        unique = self._partitioner.without(resident, unique) if resident else unique
        return replace(unique, positions=np.where(outside, ~unique.positions, unique.positions))

    def _distinct(self, partitioner: IdPartitioner, ids: NDArray, unread: NDArray | None) -> UniqueIds:
        """The distinct rows of all the tables. Raises if an id is out of range."""
        if unread is not None:
            return partitioner.partition(ids, unread)
        lookups = self.program.lookups
        try:
            return partitioner.partition(ids)
        except IndexError:
            if ids.min() >= -1:
                raise
        # The id program marks so an id that lost its top bits within the function.
        ends = np.cumsum([table.count for table in lookups.tables])
        table = self._model.params[lookups.tables[ends.searchsorted(ids.argmin(), "right")].leaf]
        raise IndexError(
            f"An id of about {ids.min():.3g} for params{table.path} does not fit in 32 bits, "
            "and JAX would truncate it."
        )

    def run(
        self, params: Mapping[int, Array], ids: UniqueIds, inputs: list[Array], scratch: Scratch
    ) -> tuple[list[Array], list[Array]]:
        """Starts the function. Its outputs and gradients, on the first device, may still be on their way."""
        if self._on_host.tables:
            params = {**params, **self._on_host.gather(params, ids, scratch)}
        arrays = list(map(params.get, range(len(self._model.params))))
        if self._run is None:
            self._run = self._compile(arrays, ids.positions, inputs)
        return self._run(arrays, ids.positions, inputs)

    def by_param(self, gradients: Sequence[Array], ids: UniqueIds, scratch: Scratch) -> dict[int, Array]:
        """The gradients from `run`, with each table's as a buffer that begins with its distinct rows."""
        found = dict(zip(self.program.differentiated, gradients, strict=True))
        for table in self.program.lazy:
            touched = np.zeros(self._model.params[table].rows, np.int32)
            touched[ids.unfetched[table]] = 1
            found[table] = MaskedGradient(found[table], touched)
        return found | self._on_host.sum(found, ids, scratch) if self._on_host.tables else found

    def _find_ids(self, given: list[Array], fixed: Mapping[int, NDArray]) -> Any:
        """Runs the id program.

        Beside a GPU, ids are found on the CPU if it must find the same, which spares them a round trip.
        """
        if self._ids_on_host is None:
            self._ids_on_host = _only_integers(self._ids.trace(given, fixed).jaxpr.jaxpr)
        if self._ids_on_host and all(isinstance(array, np.ndarray) for array in given):
            with jax.default_device(host_device()):
                return self._ids(given, fixed)
        return self._ids(given, fixed)

    def _require_whole_ids(self, call: FlatCall) -> None:
        """Raises if an id does not fit in 32 bits, since JAX would silently read another row."""
        for position, original in call.narrowed.items():
            source = self._first_input + position
            if source in self._sources and (lost := original[original != call.arrays[position]]).size:
                table = next(table for table in self.program.lookups.tables if source in table.sources)
                path = self._model.params[table.leaf].path
                raise IndexError(
                    f"The id {lost[0]} for params{path} does not fit in 32 bits, and JAX would truncate it. "
                    "Reduce ids modulo the table's rows first, or set jax_enable_x64."
                )

    def _compile(self, *arguments: Any) -> Run:
        mesh = local_mesh(jax.local_devices()[:1])
        alone = named(_value_program(self.program, self._batch, mesh, self._on_host.tables), self.name)
        # Elsewhere jit would run where its arguments lie: on the CPU, after an update that swept a table.
        if self._on_one_cpu:
            return jax.jit(alone)
        if jax.local_device_count() == 1 or (
            self.program.lookups.has_effects and ordered(jax.make_jaxpr(alone)(*arguments).effects)
        ):
            return _placed(alone, arguments, self._batch, mesh)
        mesh = local_mesh()
        divided = partitionable(_value_program(self.program, self._batch, mesh))
        return _placed(named(divided, self.name), arguments, self._batch, mesh)


def resident(array: NDArray) -> Array:
    """Return an array on all of this trainer's devices, where programs take it without a copy."""
    mesh = local_mesh()
    return jax.device_put(array, NamedSharding(mesh, along(None, mesh)) if mesh.size > 1 else None)


def _placed(program: Run, example: tuple[Any, ...], batch: range, mesh: Mesh) -> Run:
    """Takes only the arguments that it needs, from anywhere, and leaves its results on the first device."""
    whole, divided = (NamedSharding(mesh, along(axis, mesh)) for axis in (None, 0))
    # Outside a program, JAX spreads only an axis that divides evenly.
    every_place = [whole] * len(jax.tree.leaves(example[:2])) + [
        divided if number in batch and len(array) % mesh.size == 0 else whole
        for number, array in enumerate(example[2])
    ]
    types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=place, weak_type=aval.weak_type)
        for aval, place in zip(map(jax.typeof, jax.tree.leaves(example)), every_place, strict=True)
    ]
    abstract = jax.tree.unflatten(jax.tree.structure(example), types)
    traced, shapes = jax.make_jaxpr(program, return_shape=True)(*abstract)
    (pruned, needed), tree = prune(traced), jax.tree.structure(shapes)
    places = [every_place[number] for number in needed]
    jitted = jax.jit(named(lambda arrays: evaluate(pruned, arrays), program.__name__), out_shardings=whole)

    def run(params: list[Array], positions: Array, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
        arrays = [*(param for param in params if param is not None), positions, *inputs]
        results = jitted(jax.device_put([arrays[number] for number in needed], places))
        outputs, gradients = jax.tree.unflatten(tree, [array.addressable_data(0) for array in results])
        return outputs, gradients

    return run


def _only_integers(jaxpr: Jaxpr) -> bool:
    """Whether a program has no floats or random keys, whose results can differ between kinds of device."""
    dtypes = (getattr(atom.aval, "dtype", None) for eqn in jaxpr.eqns for atom in (*eqn.invars, *eqn.outvars))
    own = all(isinstance(dtype, np.dtype) and dtype.kind in "biu" for dtype in dtypes)
    return own and all(map(_only_integers, subjaxprs(jaxpr)))


def _id_program(program: TrainerProgram, sources: Sequence[int]) -> Callable[..., Array]:
    def ids(given: list[Array], fixed: Mapping[int, Array]) -> Array:
        inputs = dict(zip(sources, given, strict=True))
        tables = program.ids([inputs.get(i) for i in range(len(program.inputs))], fixed)
        return pack_ids(tables) if program.keys else jnp.concatenate(tables)

    return ids


def _value_program(program: TrainerProgram, batch: range, mesh: Mesh, in_order: Collection[int] = ()) -> Run:
    tables = program.lookups.tables

    def run(params: list[Array], positions: Array, inputs: list[Array]) -> tuple[list[Array], list[Array]]:
        inputs = [divide(array, mesh) if number in batch else array for number, array in enumerate(inputs)]
        with jax.named_scope(program.name):
            pieces = jax.lax.split(positions, [table.count for table in tables]) if tables else ()
            places = [None if t.leaf in in_order else piece for t, piece in zip(tables, pieces, strict=True)]
            return program.run(params, places, inputs)

    return run
