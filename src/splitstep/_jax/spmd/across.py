"""Runs a mapped program whose replicas lie on several trainers.

Gloo and NCCL check nothing: different shapes hang and different dtypes give garbage. So every call
starts with a barrier, at which the trainers compare digests of their programs.
"""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import NamedSharding

from splitstep._cluster.context import current_context
from splitstep._cluster.deadline import within
from splitstep._cluster.job import GATHER_SECONDS
from splitstep._cluster.settings import trainer_name
from splitstep._jax.spmd.devices import along
from splitstep._jax.spmd.packing import replica_shape
from splitstep._jax.spmd.program import ReplicatedProgram, resized
from splitstep._jax.spmd.results import FlatResult

_TIMEOUT_VARIABLE = "SPLITSTEP_PMAP_TIMEOUT"


class CrossTrainerProgram:
    """A `pmap` program on several trainers, which takes and returns this trainer's part of each array."""

    def __init__(self, program: ReplicatedProgram) -> None:
        mesh = program.mesh
        self._context = current_context()
        if len({device.process_index for device in mesh.devices.flat}) != self._context.settings.trainers:
            raise ValueError(
                f"The devices of pmap({program.name}) must be this trainer's alone, or include some of "
                "every trainer that `splitstep run` started."
            )
        self._program = program
        self._local_mesh = mesh.local_mesh
        self._local_shardings = [NamedSharding(mesh.local_mesh, each.spec) for each in program.shardings]
        self._compiled: Any = None
        self._facts: list[str] = []
        self._digest = b""

    def lower(self) -> jax.stages.Lowered:
        return self._program.lower()

    def run(self, leaves: Sequence[Any]) -> Any:
        program, timeout = self._program, _timeout()
        parts = jax.device_put(program.inputs(leaves), self._local_shardings)
        if any(isinstance(part, jax.core.Tracer) for part in parts):
            raise NotImplementedError(
                f"pmap({program.name}) spans several trainers, so it cannot be used inside jit, grad or "
                "vmap. Apply them inside the mapped function."
            )
        inputs = [
            _reframed(part, to.shape, to.sharding) for part, to in zip(parts, program.types, strict=True)
        ]
        if self._compiled is None:  # Before the barrier, so that nobody waits inside a collective for it.
            traced = program.jitted.trace(*inputs)
            self._facts = list(self._describe(traced.jaxpr))
            self._digest = hashlib.sha256("\n".join(self._facts).encode()).digest()
            self._compiled = traced.lower().compile()
        self._agree(timeout)
        x64 = jax.enable_x64.value

        def work() -> Any:
            with jax.enable_x64(x64):
                result = jax.block_until_ready(self._compiled(*inputs))
            jax.effects_barrier()  # It knows only the programs of the thread that calls it.
            return result

        result = within(self._context, timeout, f"pmap({program.name})", work)
        return FlatResult([self._own_part(array) for array in result.arrays], result.template).whole()

    def _own_part(self, array: jax.Array) -> jax.Array:
        block = array.sharding.shard_shape(array.shape)
        axis = next((i for i, size in enumerate(block) if size != array.shape[i]), None)
        shape = resized(array.shape, axis, self._program.local_replicas)
        return _reframed(array, shape, NamedSharding(self._local_mesh, along(axis, self._local_mesh)))

    def _describe(self, traced: core.ClosedJaxpr) -> Iterator[str]:
        """Yield what must be the same on every trainer, as phrases for an error."""
        program = self._program
        yield f"runs pmap({program.name})"
        yield f"uses devices {[device.id for device in program.mesh.devices.flat]}"
        paths = program.signature.paths()
        for argument in program.signature.arguments:
            own = "" if argument.axis is None else " for each replica"
            kind = _type(argument.dtype, replica_shape(argument))
            yield f"passes {paths[argument.position]} as {kind}{own}"
        yield from _collectives(traced.jaxpr)

    def _agree(self, timeout: float) -> None:
        digests = self._context.gather("pmap", self._digest, timeout)
        if None in digests:
            raise RuntimeError(
                f"pmap({self._program.name}) needs every trainer, but {trainer_name(digests.index(None))} "
                "is in join() or has finished."
            )
        if len(set(digests)) == 1:
            return
        other = next(index for index, digest in enumerate(digests) if digest != digests[0])
        facts = self._context.gather("pmap", self._facts, timeout)
        pairs = itertools.zip_longest(facts[0], facts[other], fillvalue="does nothing more")
        first, second = next(pair for pair in pairs if pair[0] != pair[1])
        raise ValueError(
            f"All trainers must run the same program, but {trainer_name(0)} {first} where "
            f"{trainer_name(other)} {second}. Nothing was run."
        )


def _reframed(array: jax.Array, shape: Sequence[int], sharding: Any) -> jax.Array:
    """Return the same buffers on this trainer's devices, as parts of another array."""
    buffers = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(tuple(shape), sharding, buffers)


def _type(dtype: Any, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def _collectives(jaxpr: core.Jaxpr) -> Iterator[str]:
    """Describe a jaxpr's collectives, which static values and closures can make differ between trainers."""
    for equation in jaxpr.eqns:
        inner = [fact for body in core.jaxprs_in_params(equation.params) for fact in _collectives(body)]
        if inner and equation.primitive.name == "scan":
            yield f"loops {equation.params['length']} times"
        yield from inner
        if "axis_index_groups" in equation.params or "perm" in equation.params:
            avals: list[Any] = [atom.aval for atom in equation.invars]
            operands = ", ".join(_type(aval.dtype, aval.shape) for aval in avals)
            partners = equation.params.get("perm") or equation.params.get("axis_index_groups")
            yield f"calls {equation.primitive.name} on {operands}" + (
                f" among {partners}" if partners else ""
            )


def _timeout() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE, str(GATHER_SECONDS))
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{_TIMEOUT_VARIABLE} must be a positive number of seconds, but is {text!r}.")
