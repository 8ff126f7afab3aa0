"""Gives each trainer its own random draws from the streams that a loss advances in its `state`.

The state is the same on every trainer, so its keys are too. The trainer's rank is therefore folded into a
key at the moment of a draw, and never into a key that is split, folded or stored. That leaves the new state
alike everywhere. It is done to a program that has already been differentiated, so that custom derivatives and
rematerialization draw what the forward pass drew.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from splitstep._jax.transpiler.dataflow import is_key
from splitstep._jax.transpiler.jaxprs import evaluate
from splitstep._jax.transpiler.loss.dependencies import MarkFlow, Marks
from splitstep._spec.arrays import Array

T = TypeVar("T")
_DRAWS = {primitives.random_bits_p, primitives.random_gamma_p}  # Each takes its keys first.
_ADVANCED, _GIVEN = 1, 2  # Marks: from a leaf of state that changes, and from a key that was passed in.
_SALT = 0xD2A7_0000  # `fold_in(key, 1)` is `split(key)[1]`, which may be the loss's own next key.


def with_own_draws(
    function: Callable[[list[Array]], T],
    inputs: list[Array],
    states: int,
    changed: Collection[int],
    rank: int,
) -> T:
    """Return `function(inputs)` as trainer `rank` computes it. Trainer 0 draws what the plain loop draws.

    Args:
        function: A traceable function, which is not differentiated afterwards.
        inputs: The arrays of the state, and then those of the call. Unused ones may be `None`.
        states: How many of the inputs are the state's.
        changed: Those of them that the loss advances.
        rank: The trainer's index.
    """
    if not rank or not changed:
        return function(inputs)
    marks = [
        _ADVANCED * (number in changed) if number < states else _GIVEN * _may_be_key(jax.typeof(array))
        for number, array in enumerate(inputs)
        if array is not None
    ]
    program, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
    results = evaluate(_rewritten(program, lambda _: marks, rank), jax.tree.leaves(inputs))
    result: T = jax.tree.unflatten(jax.tree.structure(shapes), results)
    return result


def _may_be_key(aval: Any) -> bool:
    return is_key(aval.dtype) or (aval.dtype == np.uint32 and aval.shape[-1:] in ((2,), (4,)))


def _rewritten(value: Any, marks_of: Callable[[Jaxpr], Sequence[Marks]], rank: int) -> Any:
    """Rewrite the draws in a jaxpr, or in any jaxprs that an equation's parameter holds."""
    if type(value) is tuple:
        return tuple(_rewritten(item, marks_of, rank) for item in value)
    if not isinstance(value, Jaxpr):
        is_closed = isinstance(value, ClosedJaxpr)
        return value.replace(jaxpr=_rewritten(value.jaxpr, marks_of, rank)) if is_closed else value
    flow, equations = MarkFlow(), []
    for eqn, operands in flow.equations(value, marks_of(value)):
        if eqn.primitive in _DRAWS and operands[0] == _ADVANCED:
            equations.append(fold := _fold_in(eqn, rank))
            eqn = eqn.replace(invars=[*fold.outvars, *eqn.invars[1:]])
        elif any(marks & _ADVANCED for marks in operands) and list(jaxprs_in_params(eqn.params)):
            inner = partial(flow.body_inputs, eqn, operands=operands)
            eqn = eqn.replace(params={name: _rewritten(v, inner, rank) for name, v in eqn.params.items()})
        equations.append(eqn)
    return value.replace(eqns=equations)


def _fold_in(draw: JaxprEqn, rank: int) -> JaxprEqn:
    """Return an equation that folds `rank` into the keys of `draw`."""

    def own_keys(keys: Array) -> Array:
        fold = jax.vmap(lambda key: jax.random.fold_in(key, np.uint32(_SALT + rank)))
        return fold(keys.reshape(-1)).reshape(keys.shape)  # type: ignore[no-untyped-call]

    traced: Any = jax.make_jaxpr(jax.jit(own_keys))(draw.invars[0].aval)
    call: JaxprEqn = traced.eqns[0].replace(invars=draw.invars[:1], source_info=draw.source_info)
    return call
