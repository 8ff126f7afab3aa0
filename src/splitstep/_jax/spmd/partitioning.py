"""Prepares a function for XLA's partitioner, which divides its work among devices."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import clamp_p

from splitstep._jax.spmd.precision import IMPLIED_SUMS, widen
from splitstep._jax.spmd.rewriting import beside, conversion, rewrite

T = TypeVar("T")
_INT32 = np.iinfo(np.int32)


def partitionable(fn: Callable[..., T]) -> Callable[..., T]:
    """Return `fn` for use inside `jit` on divided arrays of any size, with the all-reduces in float32."""

    @functools.wraps(fn)
    def prepared(*args: Any) -> T:
        traced, outputs = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
        jaxpr = widen(rewrite(traced.jaxpr, _int32_indices), IMPLIED_SUMS)
        result: T = jax.tree.unflatten(jax.tree.structure(outputs), jax.core.eval_jaxpr(jaxpr, traced.consts))
        return result

    return prepared


def _int32_indices(equation: Any) -> list[core.JaxprEqn] | None:
    """Make a scatter's indices int32. XLA aborts the process on others that do not divide evenly.

    Gathers are included because their derivatives are scatters.
    """
    if not equation.primitive.name.startswith(("gather", "scatter")):
        return None
    operand, indices, *updates = equation.invars
    aval = indices.aval
    if aval.dtype == np.int32 or max(operand.aval.shape, default=0) > _INT32.max:
        return None
    own, scalar = np.iinfo(aval.dtype), jax.core.ShapedArray((), aval.dtype)
    # Clamped first, so that an index that is out of range stays so.
    low, high = (
        core.Literal(aval.dtype.type(bound), scalar)
        for bound in (max(own.min, _INT32.min), min(own.max, _INT32.max))
    )
    clamped, narrowed = core.Var(aval), core.Var(aval.update(dtype=_INT32.dtype))
    return [
        beside(equation, clamp_p, [low, indices, high], clamped),
        conversion(equation, clamped, narrowed),
        equation.replace(invars=[operand, narrowed, *updates]),
    ]
