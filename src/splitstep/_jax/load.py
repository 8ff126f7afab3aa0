"""Reads a part of a checkpoint into a pytree."""

from collections.abc import Iterable

import jax

from splitstep._checkpoint import CheckpointReader
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, take_apart
from splitstep._spec.arrays import ArraySpec
from splitstep._spec.keyed import SAMPLED_ROWS, KeyedRows


def read_like(saved: CheckpointReader, part: str, like: PyTree) -> PyTree:
    """Returns the tree of `like` with the checkpoint's arrays in it."""
    tree = tree_of(like)
    require_leaves(saved, part, tree.leaves)
    arrays = saved.read(part)
    return tree.on_host([arrays[leaf.path] for leaf in tree.leaves])


def require_leaves(saved: CheckpointReader, part: str, leaves: Iterable[ArraySpec]) -> None:
    """Raises unless a part holds just these leaves. One that was keyed may declare any count of rows."""
    keyed = {entry.path for entry in saved.entries(part) if entry.keyed}
    shapes = ((a, ("keys", *a.shape[1:]) if a.path in keyed and a.shape else a.shape) for a in leaves)
    saved.require(part, [(leaf.path, shape, leaf.dtype) for leaf, shape in shapes])


def tree_of(like: PyTree) -> TreeSpec:
    """Takes apart a tree that may hold `jax.ShapeDtypeStruct`s, and `KeyedRows` for keyed tables."""
    values, treedef = jax.tree.flatten(like, is_leaf=lambda node: isinstance(node, KeyedRows))
    values = [_declared(value) if isinstance(value, KeyedRows) else value for value in values]
    abstract = {i: value for i, value in enumerate(values) if isinstance(value, jax.ShapeDtypeStruct)}
    trees = []

    def find(tracers: dict[int, jax.Array]) -> None:
        trees.append(
            take_apart(jax.tree.unflatten(treedef, [tracers.get(i, v) for i, v in enumerate(values)]))[1]
        )

    jax.eval_shape(find, abstract)
    return trees[0]


def _declared(rows: KeyedRows) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((SAMPLED_ROWS, *rows.values.shape[1:]), rows.values.dtype)
