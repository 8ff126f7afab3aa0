"""Checkpoints as users name them."""

import os
from dataclasses import KW_ONLY, dataclass
from typing import final

import jax

from splitstep._jax.transpiler.leaves import PyTree, take_apart
from splitstep._spec.strategies import require_count


@final
@dataclass(frozen=True)
class Checkpoint:
    """Makes a `Trainer` save as it goes, resume from the newest save, and save before it obeys SIGTERM.

    Args:
        path: The folder for the series of saves. Every host must see it.
        every: How many updates lie between saves.
        keep: How many saves to keep, or `None` for all.
    """

    path: str | os.PathLike[str]
    every: int
    _: KW_ONLY
    keep: int | None = 3

    def __post_init__(self) -> None:
        os.fspath(self.path)
        require_count("every", self.every, 1)
        if self.keep is not None:
            require_count("keep", self.keep, 1)


def load(path: str | os.PathLike[str], like: PyTree = None, part: str = "params") -> PyTree:
    """Reads "params", "state" or "opt_state" from a checkpoint, with no job running.

    Returns a flat dict of NumPy arrays by path, or the tree of `like` with JAX arrays. `like` may hold
    `jax.ShapeDtypeStruct`s, as `jax.eval_shape(init, key)` returns.
    """
    from splitstep._checkpoint import open_checkpoint

    saved = open_checkpoint(path)
    if like is None:
        return saved.read(part)
    values, treedef = jax.tree.flatten(like)
    abstract = {i: value for i, value in enumerate(values) if isinstance(value, jax.ShapeDtypeStruct)}
    skeletons = []

    def find(tracers: dict[int, jax.Array]) -> None:
        skeletons.append(
            take_apart(jax.tree.unflatten(treedef, [tracers.get(i, v) for i, v in enumerate(values)]))[1]
        )

    jax.eval_shape(find, abstract)
    (skeleton,) = skeletons
    saved.require(part, [(leaf.path, leaf.shape, leaf.dtype) for leaf in skeleton.leaves])
    arrays = saved.read(part)
    return skeleton.on_host([arrays[leaf.path] for leaf in skeleton.leaves])
