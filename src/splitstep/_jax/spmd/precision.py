"""Makes sums over devices accumulate in float32, where XLA would add in the values' own dtype."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.extend import core

from splitstep._jax.spmd.rewriting import conversion, rewrite
from splitstep._spec.arrays import accumulator

COLLECTIVE_SUMS = frozenset({"psum", "reduce_scatter"})
_BROADCASTS = frozenset({"broadcast_in_dim", "add", "sub", "mul", "div", "max", "min"})
# What sums over a divided axis, itself or in its derivative: a broadcast's transpose is a sum.
IMPLIED_SUMS = _BROADCASTS | {"dot_general", "conv_general_dilated", "reduce_sum", "scatter-add", "gather"}


def widen(jaxpr: core.Jaxpr, primitives: Collection[str]) -> core.Jaxpr:
    """Run the named primitives in float32, at any depth, and round their results back."""

    def rule(equation: Any) -> list[core.JaxprEqn] | None:
        named = equation.primitive.name in primitives
        return _in_float32(equation) if named and _sums_narrow_floats(equation) else None

    return rewrite(jaxpr, rule)


def _is_narrow(atom: Any) -> bool:
    return bool(accumulator(atom.aval.dtype) != atom.aval.dtype)


def _sums_narrow_floats(equation: Any) -> bool:
    if not any(map(_is_narrow, equation.outvars)):
        return False
    shapes = {atom.aval.shape for atom in equation.invars if not isinstance(atom, core.Literal)}
    return equation.primitive.name not in _BROADCASTS or bool(shapes - {equation.outvars[0].aval.shape})


def _in_float32(equation: Any) -> list[core.JaxprEqn]:
    def wide(atom: Any) -> Any:
        return core.Var(atom.aval.update(dtype=np.dtype(np.float32))) if _is_narrow(atom) else atom

    def conversions(sources: list[Any], targets: list[Any]) -> list[core.JaxprEqn]:
        pairs = zip(sources, targets, strict=True)
        return [conversion(equation, source, target) for source, target in pairs if source is not target]

    params = dict(equation.params)
    for name in ("preferred_element_type", "out_dtype"):
        if params.get(name) is not None:
            params[name] = np.dtype(np.float32)
    if params.get("update_jaxpr") is not None:
        scalar = jax.ShapeDtypeStruct((), np.float32)
        params["update_jaxpr"] = jax.make_jaxpr(jax.lax.add)(scalar, scalar).jaxpr
    # A matrix product can accumulate in float32 from narrow operands, which accelerators do faster.
    inputs = equation.invars if equation.primitive.name == "dot_general" else list(map(wide, equation.invars))
    outputs = list(map(wide, equation.outvars))
    return [
        *conversions(equation.invars, inputs),
        equation.replace(invars=inputs, outvars=outputs, params=params),
        *conversions(outputs, equation.outvars),
    ]
