"""Pytrees as flat lists of plain arrays, which is all that the passes and the shards ever see.

Leaves that are not arrays are static and stay behind in the `TreeSpec`. A typed PRNG key is held as
its uint32 data, so every array here can be a NumPy array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._spec.arrays import Array, ArraySpec
from splitstep._spec.keyed import KeyedRows

PyTree = Any


def struct_of(array: ArraySpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


@dataclass(frozen=True)
class _StaticLeaf:
    path: str
    value: Any


@dataclass(frozen=True)
class _ArrayLeaf:
    key_impl: Any = None


@dataclass(frozen=True)
class TreeSpec:
    """A pytree with its arrays taken out."""

    treedef: Any
    slots: tuple[_StaticLeaf | _ArrayLeaf, ...]
    leaves: tuple[ArraySpec, ...]

    @property
    def statics(self) -> dict[str, Any]:
        """The leaves that are not arrays, by path."""
        return {slot.path: slot.value for slot in self.slots if isinstance(slot, _StaticLeaf)}

    def fill(self, arrays: Sequence[Array]) -> PyTree:
        """Return the tree with `arrays` in place of `leaves`."""
        return self._build(arrays, keep_static=True)

    def on_host(self, arrays: Sequence[Array]) -> PyTree:
        """Return the tree with `arrays` in it as JAX's arrays, which stay in host memory until used.

        `KeyedRows` stay NumPy's, since JAX would truncate their keys.
        """
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            placed = iter(jax.device_put([array for array in arrays if not isinstance(array, KeyedRows)]))
            return self.fill([array if isinstance(array, KeyedRows) else next(placed) for array in arrays])

    def fill_arrays_only(self, arrays: Sequence[Array | None]) -> PyTree:
        """Return the tree that an optimizer is given: with `arrays` in it, and `None` for static leaves."""
        return self._build(arrays, keep_static=False)

    def _build(self, arrays: Sequence[Array | None], keep_static: bool) -> PyTree:
        remaining = iter(arrays)
        values = []
        for slot in self.slots:
            if isinstance(slot, _StaticLeaf):
                values.append(slot.value if keep_static else None)
            elif (array := next(remaining)) is None or slot.key_impl is None:
                values.append(array)
            else:
                values.append(jax.random.wrap_key_data(array, impl=slot.key_impl))
        return self.treedef.unflatten(values)


def take_apart(tree: PyTree) -> tuple[list[Array], TreeSpec]:
    """Return the arrays of `tree` in order, and what puts them back. Works on tracers."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(tree)
    arrays, leaves = [], []
    slots: list[_StaticLeaf | _ArrayLeaf] = []
    for path, value in pairs:
        if not isinstance(value, jax.Array | np.ndarray | np.generic):
            slots.append(_StaticLeaf(jax.tree_util.keystr(path), value))
            continue
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            slots.append(_ArrayLeaf(jax.random.key_impl(value)))
            value = jax.random.key_data(value)
        else:
            slots.append(_ArrayLeaf())
        arrays.append(value)
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(value.dtype))
        leaves.append(ArraySpec(jax.tree_util.keystr(path), tuple(value.shape), dtype))
    return arrays, TreeSpec(treedef, tuple(slots), tuple(leaves))
