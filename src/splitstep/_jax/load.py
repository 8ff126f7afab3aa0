"""Reads a part of a checkpoint into a pytree."""

import jax

from splitstep._checkpoint import Saved
from splitstep._jax.transpiler.leaves import PyTree, take_apart


def read_like(saved: Saved, part: str, like: PyTree) -> PyTree:
    """The tree of `like`, which may hold `jax.ShapeDtypeStruct`s, with the checkpoint's arrays in it."""
    values, treedef = jax.tree.flatten(like)
    abstract = {i: value for i, value in enumerate(values) if isinstance(value, jax.ShapeDtypeStruct)}
    trees = []

    def find(tracers: dict[int, jax.Array]) -> None:
        trees.append(
            take_apart(jax.tree.unflatten(treedef, [tracers.get(i, v) for i, v in enumerate(values)]))[1]
        )

    jax.eval_shape(find, abstract)
    (tree,) = trees
    saved.require(part, [(leaf.path, leaf.shape, leaf.dtype) for leaf in tree.leaves])
    arrays = saved.read(part)
    return tree.on_host([arrays[leaf.path] for leaf in tree.leaves])
