"""`pmap`: from a call to the program for its signature."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from splitstep._cluster.context import current_context
from splitstep._jax.spmd.across import CrossTrainerProgram
from splitstep._jax.spmd.arguments import NUMBERS, StaticValue, flatten_axes, kinds_of, signature_of
from splitstep._jax.spmd.cache import ProgramCache
from splitstep._jax.spmd.devices import Device, checked_devices, mesh_of
from splitstep._jax.spmd.program import ReplicatedProgram
from splitstep._jax.transpiler.naming import name_of


def pmap(
    fn: Callable[..., Any],
    axis_name: Any = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    donate_argnums: int | Iterable[int] = (),
    devices: Sequence[Device] | None = None,
) -> "PmapFunction":
    """Runs one copy of `fn` on each device of every trainer.

    Inputs and outputs have one entry for each local replica. Collectives see all the job's replicas.

    Args:
        fn: The function of one replica.
        axis_name: What `jax.lax.psum` and the other collectives call the replicas' axis.
        in_axes: For each positional argument, the axis to map over, or `None` if it is shared.
        out_axes: For each result, where the replicas' axis goes, or `None` if all have the same value.
        static_broadcasted_argnums: Positional arguments that are hashable constants of the program.
        donate_argnums: Positional arguments whose device memory the results may reuse.
        devices: The devices to use, either this trainer's alone or some of every trainer's; by default all.

    >>> import numpy as np, splitstep as ss
    >>> counts = pmap(lambda x: jax.lax.psum(x, "i"), "i")(np.ones(ss.replicas().local))
    >>> int(counts[0]) == ss.replicas().total
    True
    """
    return PmapFunction(fn, axis_name, in_axes, out_axes, static_broadcasted_argnums, donate_argnums, devices)


class PmapFunction:
    """A function that runs once on each device, as `pmap` returns it."""

    def __init__(
        self,
        fn: Callable[..., Any],
        axis_name: Any,
        in_axes: Any,
        out_axes: Any,
        static: int | Iterable[int],
        donated: int | Iterable[int],
        devices: Sequence[Device] | None,
    ) -> None:
        self._programs: ProgramCache[ReplicatedProgram | CrossTrainerProgram] = ProgramCache.of(fn)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_axes, self._out_axes = fn, in_axes, out_axes
        self._axis_name = "splitstep_replicas" if axis_name is None else axis_name
        self._static = _argnums("static_broadcasted_argnums", static)
        self._donated = _argnums("donate_argnums", donated)
        if both := self._static & self._donated:
            raise ValueError(f"Argument {min(both)} cannot be both static and donated.")
        self._devices = None if devices is None else checked_devices(devices)
        axes = flatten_axes("in_axes", in_axes), flatten_axes("out_axes", out_axes)
        self._options = (PmapFunction, self._axis_name, axes, self._static, self._donated, self._devices)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, leaves = self._find(args, kwargs)
        return program.run(leaves)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Return the program for these arguments, to read. Arrays may be `jax.ShapeDtypeStruct`s."""
        program, _ = self._find(args, kwargs)
        return program.lower()

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[ReplicatedProgram | CrossTrainerProgram, list[Any]]:
        if outer := jax.sharding.get_abstract_mesh().manual_axes:
            raise NotImplementedError(
                f"Nested pmap is not supported: pmap({name_of(self._fn)}) was called inside a map over "
                f"{outer[0]!r}. Use jax.vmap for the inner map; it takes an axis_name for collectives too."
            )
        if (last := max(self._static | self._donated, default=-1)) >= len(args):
            raise ValueError(
                f"Argument {last} of pmap({name_of(self._fn)}) is static or donated, so it must be passed "
                f"by position, but the call has {len(args)} positional arguments."
            )
        if self._static:
            args = tuple(StaticValue(arg) if index in self._static else arg for index, arg in enumerate(args))
        tree: Any
        leaves, tree = jax.tree.flatten((args, kwargs))
        kinds = kinds_of(leaves, NUMBERS)
        if kwargs:  # A keyword cannot be listed as static, so integers among them are.
            first = tree.children()[0].num_leaves
            kinds = kinds[:first] + kinds_of(leaves[first:], NUMBERS[1:])

        def build() -> ReplicatedProgram | CrossTrainerProgram:
            if self._devices is None and current_context().settings.trainers > jax.process_count():
                raise RuntimeError(
                    f"pmap({name_of(self._fn)}) cannot span the trainers, since under --max-replacements or "
                    "beside a PyTorch Trainer their JAX runtimes are not connected. To map over this "
                    "trainer's own devices, pass devices=jax.local_devices()."
                )
            signature = signature_of(self._fn, tree, leaves, kinds, self._in_axes)
            numbers = tree.unflatten(range(len(leaves)))[0]
            donated = {position for index in self._donated for position in jax.tree.leaves(numbers[index])}
            mesh = mesh_of(self._devices or jax.devices(), self._axis_name)
            program = ReplicatedProgram(self._programs.function, signature, mesh, self._out_axes, donated)
            return CrossTrainerProgram(program) if mesh.is_multi_process else program

        settings = jax.enable_x64.value, jax.default_matmul_precision.value
        return self._programs.get((self._options, settings, tree, kinds), build), leaves


def _argnums(name: str, argnums: int | Iterable[int]) -> frozenset[int]:
    numbers = frozenset([argnums] if isinstance(argnums, int) else argnums)
    if not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(f"{name} must be positions of arguments, counted from 0, but is {argnums!r}.")
    return numbers
