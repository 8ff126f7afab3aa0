"""A call's arguments as a flat list, and what tells one call's program from another's.

Arrays are traced. Any other leaf is static: it reaches the function as it is, and is part of the
signature. Python numbers can be either; the caller says which.
"""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxlib._jax import ArrayImpl  # type: ignore[import-not-found]

ARRAYS = (jax.Array, np.ndarray, np.generic)
NUMBERS = (int, float, complex)


class StaticLeaf(NamedTuple):
    """A leaf that is not traced. Its type is kept because 1, 1.0 and True are equal."""

    type: type
    value: Any


@dataclasses.dataclass(frozen=True)
class StaticValue:
    """A wrapper that makes one static leaf of any value, even a pytree."""

    value: Any


@dataclasses.dataclass(frozen=True)
class TracedLeaf:
    """An argument's leaf that is traced, without its value."""

    position: int  # Among all the leaves of (args, kwargs).
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    on_host: bool
    axis: int | None


@dataclasses.dataclass(frozen=True)
class Signature:
    """Everything about a call but the values of its traced leaves."""

    tree: Any
    statics: tuple[Any, ...]  # By position; None where the leaf is traced.
    arguments: tuple[TracedLeaf, ...]
    parameters: tuple[str, ...]  # The function's names for its positional arguments.

    def fill(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self.statics)
        for argument, value in zip(self.arguments, values, strict=True):
            leaves[argument.position] = value
        args, kwargs = self.tree.unflatten(leaves)
        return args, kwargs

    def paths(self) -> list[str]:
        """Return, by position, what the user calls each leaf, such as `batch['x']`."""
        paths = []
        for (_, first, *rest), _ in jax.tree.leaves_with_path(self.tree.unflatten(range(len(self.statics)))):
            if isinstance(first, jax.tree_util.DictKey):
                name = str(first.key)
            else:
                name = (
                    self.parameters[first.idx] if first.idx < len(self.parameters) else f"args[{first.idx}]"
                )
            paths.append(name + jax.tree_util.keystr(tuple(rest)))
        return paths

    def mapped_size(self, caller: str) -> tuple[int, TracedLeaf]:
        """Return the one size of the mapped axes, and the first leaf that has it."""
        sizes: dict[int, TracedLeaf] = {}
        for argument in self.arguments:
            if argument.axis is not None:
                sizes.setdefault(argument.shape[argument.axis], argument)
        if not sizes:
            raise ValueError(f"{caller} needs an array with an axis to map over, and in_axes selects none.")
        if len(sizes) > 1:
            paths = self.paths()
            found = " and ".join(f"{paths[leaf.position]} has {size}" for size, leaf in sizes.items())
            raise ValueError(
                f"The mapped axes of {caller} must have one size, but {found}. "
                "An argument that all devices share takes in_axes=None."
            )
        return next(iter(sizes.items()))


def kinds_of(leaves: Sequence[Any], traced_numbers: tuple[type, ...]) -> tuple[Hashable, ...]:
    """Return a key for each leaf's type. With the tree they find a program, so every call runs this."""
    array, ndarray = ArrayImpl, np.ndarray
    return tuple(
        [
            leaf.aval
            if type(leaf) is array
            else (leaf.shape, leaf.dtype)
            if type(leaf) is ndarray
            else _kind(leaf, traced_numbers)
            for leaf in leaves
        ]
    )


def _kind(leaf: Any, traced_numbers: tuple[type, ...]) -> Any:
    if isinstance(leaf, StaticValue):
        return StaticLeaf(type(leaf.value), leaf.value)
    if isinstance(leaf, jax.core.Tracer):
        return jax.core.Tracer, jax.typeof(leaf)
    if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
        return jax.typeof(leaf)
    if isinstance(leaf, ARRAYS) and not isinstance(leaf, str):
        return type(leaf), leaf.shape, leaf.dtype
    return type(leaf) if type(leaf) in traced_numbers else StaticLeaf(type(leaf), leaf)


def signature_of(
    fn: Callable[..., Any], tree: Any, leaves: Sequence[Any], kinds: Sequence[Hashable], in_axes: Any
) -> Signature:
    """Check the leaves of (args, kwargs) and give each its axis. Scalars have none, and are shared."""
    statics = tuple(kind.value if isinstance(kind, StaticLeaf) else None for kind in kinds)
    signature = Signature(tree, statics, (), _parameters(fn))
    args, kwargs = tree.unflatten(range(len(leaves)))
    axes = broadcast_axes("in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, args)
    axes += [0] * len(jax.tree.leaves(kwargs))
    arguments = []
    for position, (leaf, kind, axis) in enumerate(zip(leaves, kinds, axes, strict=True)):
        try:
            if isinstance(kind, StaticLeaf):
                hash(leaf)
                continue
            aval = jax.typeof(leaf)
        except (TypeError, ValueError, OverflowError) as error:
            problem = (
                "is static, so must be hashable" if isinstance(kind, StaticLeaf) else "cannot be a JAX array"
            )
            raise TypeError(f"{signature.paths()[position]} {problem}: {error}") from error
        if axis is not None and aval.ndim and not -aval.ndim <= axis < aval.ndim:
            raise ValueError(f"{signature.paths()[position]} has shape {aval.shape}, and so no axis {axis}.")
        axis = axis % aval.ndim if axis is not None and aval.ndim else None
        on_host = not isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct))
        arguments.append(TracedLeaf(position, aval.shape, aval.dtype, aval.weak_type, on_host, axis))
    return dataclasses.replace(signature, arguments=tuple(arguments))


def _parameters(fn: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:
        return ()
    return tuple(parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL)


def flatten_axes(name: str, axes: Any) -> tuple[Any, tuple[int | None, ...]]:
    """Return a checked, hashable form of in_axes or out_axes."""
    leaves, tree = jax.tree.flatten(axes, is_leaf=lambda axis: axis is None)
    if not all(axis is None or type(axis) is int for axis in leaves):
        raise TypeError(f"{name} must be an int, None, or a pytree of those, but is {axes!r}.")
    return tree, tuple(leaves)


def broadcast_axes(name: str, axes: Any, tree: Any) -> list[int | None]:
    """Return one axis for each leaf of `tree`, of which `axes` is a prefix."""
    prefix, leaves = flatten_axes(name, axes)
    try:
        subtrees = prefix.flatten_up_to(tree)
    except ValueError as error:
        found = str(jax.tree.structure(tree))
        raise ValueError(f"{name} is {axes!r}, which is not a prefix of {found:.500}.") from error
    return [axis for axis, subtree in zip(leaves, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]
