"""Keeps ordered effects in order within each replica.

JAX threads one token through a program's ordered effects, and so refuses them on several devices.
Here each replica makes a token of its own. JAX threads it through the body as usual, loops and
branches included, and the program around the body sees only an unordered effect.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental
from jax.extend import core
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

_in_order_p = core.Primitive("in_replica_order")
_in_order_p.multiple_results = True


def run_in_order(jaxpr: core.Jaxpr, consts: Sequence[Any]) -> list[Any]:
    """Evaluate, inside `shard_map`, a jaxpr with no arguments, and keep its ordered effects in order."""
    if not ordered(jaxpr.effects):
        return jax.core.eval_jaxpr(jaxpr, consts)
    body = jax.make_jaxpr(lambda *values: jax.core.eval_jaxpr(jaxpr, values))(*consts)
    return list(_in_order_p.bind(*consts, body=body))


def ordered(effects: core.Effects) -> set[core.Effect]:
    """Return those of `effects` that JAX refuses on several devices."""
    if not effects:
        return set()
    debug = jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))()
    io = jax.make_jaxpr(lambda: jax.experimental.io_callback(print, None, ordered=True))()
    return set(effects) & {*debug.effects, *io.effects}


def _abstract_eval(*_: Any, body: core.ClosedJaxpr) -> tuple[list[Any], set[core.Effect]]:
    unordered = jax.make_jaxpr(lambda: jax.debug.callback(print))().effects
    return body.out_avals, {*body.effects, *unordered} - ordered(body.effects)


def _lower(context: Any, *operands: Any, body: core.ClosedJaxpr) -> Any:
    tokens = mlir.TokenSet({effect: stablehlo.create_token() for effect in ordered(body.effects)})
    inner = context.replace(tokens_in=tokens, tokens_out=None)
    return mlir.lower_fun(core.jaxpr_as_fun(body), multiple_results=True)(inner, *operands)


def _refuse_transformation(*_: Any, **__: Any) -> Any:
    raise NotImplementedError(
        "A pmap with ordered effects cannot be differentiated or vmapped from outside. "
        "Apply grad or vmap inside the mapped function, or drop ordered=True."
    )


_in_order_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_in_order_p, _lower, cacheable=False)
ad.primitive_jvps[_in_order_p] = batching.primitive_batchers[_in_order_p] = _refuse_transformation
