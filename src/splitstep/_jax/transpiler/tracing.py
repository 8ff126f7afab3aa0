"""Tracing a user's function on flat arrays, and whether the trace can stand in for the function."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from splitstep._jax.transpiler.jaxprs import bind
from splitstep._spec.arrays import Array


@dataclass(frozen=True)
class DebugInfo:
    """The user's function and its arguments' names, for JAX's errors to use in place of our flat lists."""

    function: Callable[..., Any]
    paths: Mapping[str, Sequence[str]]  # For each argument in order, its arrays' paths.


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class _NamedArrays:
    """The arrays of one of the user's arguments, as a pytree whose keys are their paths."""

    paths: tuple[str, ...]
    arrays: Sequence[Array]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[str, Array]], tuple[str, ...]]:
        return list(zip(self.paths, self.arrays, strict=True)), self.paths

    @classmethod
    def tree_unflatten(cls, paths: tuple[str, ...], arrays: Sequence[Array]) -> Self:
        return cls(paths, arrays)


def trace(
    flat: Callable[[list[Array]], Sequence[Array]],
    structs: Sequence[jax.ShapeDtypeStruct],
    debug_info: DebugInfo | None,
) -> ClosedJaxpr:
    """Trace a function of a list of arrays."""
    if debug_info is None:
        return jax.make_jaxpr(flat)(list(structs))

    def traced(*arguments: _NamedArrays) -> Sequence[Array]:
        return flat([array for argument in arguments for array in argument.arrays])

    function = debug_info.function
    while isinstance(function, functools.partial):
        function = function.func
    names = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in debug_info.paths]
    vars(traced).update(__wrapped__=function, __signature__=inspect.Signature(names))
    remaining = iter(structs)
    arguments = [
        _NamedArrays(tuple(paths), [*islice(remaining, len(paths))]) for paths in debug_info.paths.values()
    ]
    return jax.make_jaxpr(traced)(*arguments)


def has_closing_rule(jaxpr: Jaxpr) -> bool:
    """Return whether a custom derivative closes over a value of the trace.

    JAX runs such a rule only when it differentiates, and by then the trace and its values are gone.
    """
    for eqn in jaxpr.eqns:
        if eqn.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
            if _closes_over_a_value(eqn):
                return True
        elif any(map(has_closing_rule, jaxprs_in_params(eqn.params))):
            return True
    return False


def _closes_over_a_value(eqn: JaxprEqn) -> bool:
    def derivative(*operands: Array) -> Any:
        def call(varied: dict[int, Array]) -> list[Array]:
            results = bind(eqn, [varied.get(number, operand) for number, operand in enumerate(operands)])
            return list(filter(_is_inexact, results))

        explicit = list(enumerate(operands))[eqn.params["num_consts"] :]
        results, pull_back = jax.vjp(call, {number: x for number, x in explicit if _is_inexact(x)})
        return pull_back(results)

    try:
        consts = jax.make_jaxpr(derivative)(*[atom.aval for atom in eqn.invars]).consts
    except jax.errors.UnexpectedTracerError:
        return True
    except Exception:  # A rule may refuse derivatives that the loss will never ask of it.
        return False
    return any(isinstance(const, jax.core.Tracer) for const in consts)


def _is_inexact(value: Array) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))
