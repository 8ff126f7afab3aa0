"""Reads a part of a checkpoint into a pytree."""

import jax

from splitstep._checkpoint import CheckpointReader
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, take_apart


def read_like(saved: CheckpointReader, part: str, like: PyTree) -> PyTree:
    """Returns the tree of `like` with the checkpoint's arrays in it."""
    tree = tree_of(like)
    saved.require(part, [(leaf.path, leaf.shape, leaf.dtype) for leaf in tree.leaves])
    arrays = saved.read(part)
    return tree.on_host([arrays[leaf.path] for leaf in tree.leaves])


def tree_of(like: PyTree) -> TreeSpec:
    """Takes apart a tree that may hold `jax.ShapeDtypeStruct`s."""
    values, treedef = jax.tree.flatten(like)
    abstract = {i: value for i, value in enumerate(values) if isinstance(value, jax.ShapeDtypeStruct)}
    trees = []

    def find(tracers: dict[int, jax.Array]) -> None:
        trees.append(
            take_apart(jax.tree.unflatten(treedef, [tracers.get(i, v) for i, v in enumerate(values)]))[1]
        )

    jax.eval_shape(find, abstract)
    return trees[0]
