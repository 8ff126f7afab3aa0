"""Carries results that hold more than arrays out of `jit`."""

import dataclasses
import gc
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class ResultStructure:
    """A function's result without its arrays."""

    tree: Any
    statics: dict[int, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatResult:
    """A result as `jit` can return it: the arrays as outputs, and the rest beside them."""

    arrays: list[Any]
    template: ResultStructure = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, result: Any, traced: tuple[type, ...]) -> "FlatResult":
        arrays, statics = [], {}
        leaves, tree = jax.tree.flatten_with_path(result)
        for position, (path, leaf) in enumerate(leaves):
            if isinstance(leaf, traced) and _is_numeric(leaf):
                arrays.append(leaf)
            elif _hides_tracer(leaf):
                raise TypeError(
                    f"result{jax.tree_util.keystr(path)} is a {type(leaf).__name__} that holds arrays but is "
                    "no pytree. Register its class, for example with jax.tree_util.register_dataclass."
                )
            else:
                statics[position] = leaf
        return cls(arrays, ResultStructure(tree, statics))

    def whole(self) -> Any:
        leaves, tree, statics = self.arrays, self.template.tree, self.template.statics
        if statics:
            arrays = iter(self.arrays)
            leaves = [statics[i] if i in statics else next(arrays) for i in range(tree.num_leaves)]
        return tree.unflatten(leaves)


def _is_numeric(leaf: Any) -> bool:
    if not isinstance(leaf, (np.ndarray, np.generic)):
        return True
    return bool(leaf.dtype == np.bool_ or jnp.issubdtype(leaf.dtype, jnp.number))


def _hides_tracer(leaf: Any) -> bool:
    """Return whether an object holds a traced array, which would be of no use once the trace has ended."""
    seen, pending = set(), [leaf]
    while pending:
        item = pending.pop()
        if isinstance(item, jax.core.Tracer):
            return True
        if id(item) not in seen and not (inspect.isclass(item) or inspect.ismodule(item)):
            seen.add(id(item))
            if inspect.isfunction(item):  # Its globals would lead to the whole program.
                pending += [item.__closure__, item.__defaults__]
            else:
                pending += gc.get_referents(item)
    return False
