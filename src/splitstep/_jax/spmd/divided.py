"""`data_parallel`: the function is traced for the whole batch, and the compiler divides it."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from splitstep._jax.spmd.arguments import NUMBERS, Signature, TracedLeaf, flatten_axes, kinds_of, signature_of
from splitstep._jax.spmd.cache import ProgramCache
from splitstep._jax.spmd.devices import Device, along, checked_devices, divide, local_mesh
from splitstep._jax.spmd.partitioning import partitionable
from splitstep._jax.spmd.results import FlatResult
from splitstep._jax.transpiler.naming import name_of, named

_FLOATS = NUMBERS[1:]
_NEEDS_VALUE = (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError)


def data_parallel(
    fn: Callable[..., Any], *, in_axes: Any = 0, devices: Sequence[Device] | None = None
) -> "DataParallel":
    """Divides the work of `fn` among this trainer's devices, and returns what one device would.

    The batch may have any size, and `fn` may mix its examples. The result can be differentiated.

    Args:
        fn: Any function that JAX can trace.
        in_axes: For each positional argument, its batch axis, or `None` if it is shared; as in `jax.vmap`.
        devices: The local devices to use; by default all.

    >>> import jax.numpy as jnp
    >>> data_parallel(jnp.matmul, in_axes=(0, None))(jnp.ones((9, 4)), jnp.ones((4, 2))).shape
    (9, 2)
    """
    return DataParallel(fn, in_axes, devices)


class DataParallel:
    """A function whose work is divided among local devices, as `data_parallel` returns it."""

    def __init__(self, fn: Callable[..., Any], in_axes: Any, devices: Sequence[Device] | None) -> None:
        self._programs: ProgramCache[_DividedProgram | None] = ProgramCache.of(fn)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._in_axes = fn, in_axes
        self._devices = None if devices is None else checked_devices(devices)
        if foreign := [d for d in self._devices or () if d.process_index != jax.process_index()]:
            raise ValueError(f"data_parallel uses local devices, but {foreign[0]!r} is another trainer's.")
        self._options = (DataParallel, flatten_axes("in_axes", in_axes), self._devices)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.sharding.get_abstract_mesh().manual_axes:  # A replica of a pmap has only one device.
            return self._fn(*args, **kwargs)
        leaves, tree = jax.tree.flatten((args, kwargs))
        program = self._program(tree, leaves)
        return program.jitted(*program.inputs(leaves)).whole()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Return the program for these arguments, to read."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        program = self._program(tree, leaves)
        return program.jitted.lower(*program.inputs(leaves))

    def _program(
        self, tree: Any, leaves: list[Any], numbers: tuple[type, ...] = _FLOATS
    ) -> "_DividedProgram":
        kinds = kinds_of(leaves, numbers)

        def build() -> _DividedProgram | None:
            signature = signature_of(self._fn, tree, leaves, kinds, self._in_axes)
            signature.mapped_size(f"data_parallel({name_of(self._fn)})")
            program = _DividedProgram(self._programs.function, signature, local_mesh(self._devices))
            if any(type(leaf) in numbers for leaf in leaves):
                try:
                    program.jitted.trace(*program.inputs(leaves))
                except _NEEDS_VALUE:
                    return None
            return program

        # Floats are traced, so that a new value compiles nothing, unless the function branches on one.
        program = self._programs.get((self._options, tree, kinds), build)
        return program or self._program(tree, leaves, ())


class _DividedProgram:
    """A `data_parallel` function, compiled for one signature."""

    def __init__(self, function: Callable[[], Any], signature: Signature, mesh: Mesh) -> None:
        def run(*values: jax.Array) -> FlatResult:
            args, kwargs = signature.fill(
                [
                    value if argument.axis is None else divide(value, mesh, argument.axis)
                    for argument, value in zip(signature.arguments, values, strict=True)
                ]
            )
            return FlatResult.of(function()(*args, **kwargs), traced=(jax.Array,))

        self.jitted = jax.jit(named(partitionable(run) if mesh.size > 1 else run, name_of(function())))
        self._arguments = signature.arguments
        self._shardings = [_placement(argument, mesh) for argument in signature.arguments]

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        placed: list[Any] = jax.device_put(
            [leaves[each.position] for each in self._arguments], self._shardings
        )
        return placed


def _placement(argument: TracedLeaf, mesh: Mesh) -> NamedSharding:
    """Return an input's layout. Outside a program, JAX spreads only an axis that divides evenly."""
    even = argument.axis is not None and argument.shape[argument.axis] % mesh.size == 0
    return NamedSharding(mesh, along(argument.axis if even else None, mesh))
