"""Replaces equations of a jaxpr, at any depth. What no rule changes keeps its identity."""

from collections.abc import Callable
from typing import Any

from jax.extend import core
from jax.extend.core.primitives import convert_element_type_p

# The equations to put in place of one, or None to keep it.
Rule = Callable[[Any], list[core.JaxprEqn] | None]


def rewrite(jaxpr: core.Jaxpr, rule: Rule) -> core.Jaxpr:
    equations, changed = [], False
    for equation in jaxpr.eqns:
        if (replacement := rule(equation)) is not None:
            equations += replacement
            changed = True
            continue
        params = {name: _rewrite_param(value, rule) for name, value in equation.params.items()}
        if any(params[name] is not value for name, value in equation.params.items()):
            equation, changed = equation.replace(params=params), True
        equations.append(equation)
    return jaxpr.replace(eqns=equations) if changed else jaxpr


def _rewrite_param(value: Any, rule: Rule) -> Any:
    if isinstance(value, core.ClosedJaxpr):
        jaxpr = rewrite(value.jaxpr, rule)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, core.Jaxpr):
        return rewrite(value, rule)
    if type(value) is tuple:
        items = tuple(_rewrite_param(item, rule) for item in value)
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    return value


def beside(equation: Any, primitive: core.Primitive, inputs: list[Any], output: Any, **params: Any) -> Any:
    """Return a new equation, with the source line and the name stack of `equation`."""
    return equation.replace(
        primitive=primitive, invars=inputs, outvars=[output], params=params, effects=core.no_effects
    )


def conversion(equation: Any, source: Any, target: Any) -> Any:
    params = {"new_dtype": target.aval.dtype, "weak_type": target.aval.weak_type, "sharding": None}
    return beside(equation, convert_element_type_p, [source], target, **params)
