"""The state that a model carries from step to step but does not train, on the host."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler.leaves import PyTree, TreeSpec
from splitstep._jax.transpiler.model import start_state
from splitstep._spec.arrays import NDArray, widened


class Carried:
    def __init__(self, state: PyTree, seed: int) -> None:
        self.arrays: list[NDArray] = []
        self.skeleton: TreeSpec | None = None
        if state is not None:
            self.arrays, self.skeleton = start_state(state, jax.random.key(seed))

    def set(self, arrays: Sequence[NDArray]) -> None:
        """As in a plain loop, a step may change a leaf's dtype."""
        self.arrays = list(arrays)
        if self.skeleton is not None:
            pairs = list(zip(self.skeleton.leaves, arrays, strict=True))
            if any(leaf.dtype != array.dtype for leaf, array in pairs):
                leaves = tuple(dataclasses.replace(leaf, dtype=array.dtype) for leaf, array in pairs)
                self.skeleton = dataclasses.replace(self.skeleton, leaves=leaves)


def is_averaged(array: NDArray) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def averaged(states: Sequence[Sequence[NDArray]], shares: Sequence[float]) -> list[NDArray]:
    """Float leaves are averaged, and the others are the first's. Values that all agree on keep their bits."""

    def mean(arrays: Sequence[NDArray]) -> NDArray:
        total = sum(widened(array) * share for array, share in zip(arrays, shares, strict=True))
        agreed = np.logical_and.reduce([array == arrays[0] for array in arrays])
        return np.where(agreed, arrays[0], np.asarray(total, arrays[0].dtype))

    return [
        mean(arrays) if len(arrays) > 1 and is_averaged(arrays[0]) else arrays[0]
        for arrays in zip(*states, strict=True)
    ]
