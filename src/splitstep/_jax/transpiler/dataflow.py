"""A jaxpr as a flat list of nodes with one value each, which can be evaluated piecemeal.

Calls are inlined, and a `cond` becomes both of its sides and a select wherever that is safe, so that
a pass sees every operation. A value is named by its node's position, and follows its operands.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from splitstep._jax.transpiler import jaxprs
from splitstep._spec.arrays import Array

_Key = TypeVar("_Key", bound=Hashable)

# Primitive -> the parameter that holds its body. Nothing here is differentiated.
_CALLS = {
    "jit": "jaxpr",
    core.primitives.closed_call_p.name: "call_jaxpr",  # Its name depends on JAX's version.
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
}
_IDENTITIES = {"copy", "stop_gradient", "name", "sharding_constraint", "device_put", "reshard"}
_PRINTS = {"debug_callback", "debug_print"}
# A branch with one of these runs only when taken: it may never end, or is skipped to save time.
_NOT_SPECULATED = {"while", "pure_callback", "svd", "eig", "eigh", "qr", "geqrf", "lu", "cholesky"}


@dataclasses.dataclass(frozen=True)
class Node:
    """One operation and its value. `dtype` is `None` for a tuple, which "pick" nodes take apart."""

    name: str  # A primitive's, or "input", "constant" or "pick".
    shape: tuple[int, ...]
    dtype: Any
    operands: tuple[int, ...] = ()
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compute: Callable[..., Array] = lambda: None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Graph:
    """The first nodes are the inputs. `effects` names the primitives left out, prints aside, that act."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    effects: tuple[str, ...]

    def reaching(self, values: Iterable[int]) -> list[int]:
        """`values` and all that they are computed from, operands first."""
        return sorted(in_order(values, lambda value: self.nodes[value].operands))


def flatten(closed: core.ClosedJaxpr) -> Graph:
    builder = _Builder()
    inputs = [builder.add(Node("input", aval.shape, aval.dtype)) for aval in closed.in_avals]
    outputs = builder.inline(closed, inputs)
    return Graph(tuple(builder.nodes), tuple(outputs), tuple(builder.effects))


def in_order(goals: Iterable[_Key], needs: Callable[[_Key], Iterable[_Key]]) -> list[_Key]:
    """`goals` and all that they need, each once and after its needs. Depth costs no recursion."""
    done: dict[_Key, None] = {}
    stack = [(goal, False) for goal in goals][::-1]
    while stack:
        key, expanded = stack.pop()
        if expanded:
            done[key] = None
        elif key not in done:
            stack.append((key, True))
            stack.extend((need, False) for need in needs(key))
    return list(done)


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.effects: list[str] = []

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def constant(self, value: Array, aval: Any) -> int:
        return self.add(Node("constant", aval.shape, aval.dtype, compute=lambda: value))

    def inline(self, body: core.ClosedJaxpr | core.Jaxpr, operands: Sequence[int]) -> list[int]:
        jaxpr, consts = jaxprs.closed(body).jaxpr, jaxprs.closed(body).consts
        values = dict(zip(jaxpr.invars, operands, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            values[var] = self.constant(const, var.aval)

        def read(atom: Any) -> int:
            return self.constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self.equation(equation, tuple(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def equation(self, equation: core.JaxprEqn, operands: tuple[int, ...]) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return operands
        if name in _CALLS:
            return self.inline(params[_CALLS[name]], operands)
        if name == "cond" and all(_can_speculate(branch.jaxpr) for branch in params["branches"]):
            sides = [self.inline(branch, operands[1:]) for branch in params["branches"]]
            return [self.select(operands[0], cases) for cases in zip(*sides, strict=True)]
        if name in _SPELLED_OUT:
            spelled_out = jax.make_jaxpr(functools.partial(_SPELLED_OUT[name], **params))
            return self.inline(spelled_out(equation.invars[0].aval), operands)
        if equation.effects:
            self.effects.extend(_acting(equation))

        def compute(*arrays: Array) -> Array:
            with jaxprs.in_place_of(equation):
                results = jaxprs.bind(equation, arrays)
            return results[0] if len(results) == 1 else results

        if name.startswith("random_"):
            dtypes = [getattr(atom.aval, "dtype", None) for atom in (*equation.invars, *equation.outvars)]
            threefry = all(dtype == _threefry_key() for dtype in dtypes if is_key(dtype))
            with equation.ctx.manager:
                partitionable = jax.threefry_partitionable.value
            params = {**params, "threefry": threefry, "partitionable": partitionable}
        types = [(getattr(v.aval, "shape", ()), getattr(v.aval, "dtype", None)) for v in equation.outvars]
        if len(types) == 1:
            return [self.add(Node(name, *types[0], operands, params, compute))]
        results = self.add(Node(name, (), None, operands, params, compute))
        return [
            self.add(Node("pick", shape, dtype, (results,), {"of": name}, operator.itemgetter(position)))
            for position, (shape, dtype) in enumerate(types)
        ]

    def select(self, index: int, cases: tuple[int, ...]) -> int:
        if len(set(cases)) == 1:
            return cases[0]
        like = self.nodes[cases[0]]
        return self.add(Node("select_n", like.shape, like.dtype, (index, *cases), compute=lax.select_n))


def _split(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = itertools.accumulate(map(int, sizes))
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, ends, strict=True)]


def _unstack(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(x: Array, reps: Sequence[int]) -> Array:
    pairs = list(zip(reps, x.shape, strict=True))
    copies = lax.broadcast_in_dim(x, sum(pairs, ()), range(1, 2 * x.ndim, 2))
    return copies.reshape([count * size for count, size in pairs])


# Primitives written in terms of others, so that passes need no rules for them.
_SPELLED_OUT: dict[str, Callable[..., Any]] = {"split": _split, "tile": _tile, "unstack": _unstack}


def _acting(equation: core.JaxprEqn) -> Iterator[str]:
    """The innermost primitives under `equation` that have an effect other than printing."""
    inner = [e for jaxpr in core.jaxprs_in_params(equation.params) for e in jaxpr.eqns if e.effects]
    if not inner and equation.primitive.name not in _PRINTS:
        yield equation.primitive.name
    for each in inner:
        yield from _acting(each)


def _can_speculate(jaxpr: core.Jaxpr) -> bool:
    """Whether running `jaxpr` for nothing is harmless. An inner `cond` decides for itself."""
    return not any(
        equation.primitive.name in _NOT_SPECULATED
        or (
            equation.primitive.name != "cond"
            and not all(map(_can_speculate, core.jaxprs_in_params(equation.params)))
        )
        for equation in jaxpr.eqns
    )


@functools.cache
def _threefry_key() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


@functools.cache
def is_key(dtype: Any) -> bool:
    return dtype is not None and bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))
