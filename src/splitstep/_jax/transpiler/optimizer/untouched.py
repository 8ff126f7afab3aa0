"""Proves, where it is so, that a row with a zero gradient can be left out of an update.

That takes three things: the row keeps its value, it keeps its state, and it gives the identity to
every reduction over rows. The proof carries a zero gradient through constants and identities.

It takes `0 * x` and `0 / x` to be 0 when `x` is not known. That fails only where plain optax computes
NaN in a row that no example touched; such a row keeps its values instead.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler import row_axes
from splitstep._jax.transpiler.dataflow import Graph, Node, is_key
from splitstep._jax.transpiler.optimizer import partials
from splitstep._jax.transpiler.optimizer.rows import RowFlow
from splitstep._jax.transpiler.optimizer.trace import UpdateGraph


@dataclass(frozen=True)
class _Same:
    """The fact that something equals this value, of which nothing more is known."""

    value: int


_Fact = Any  # A `_Same`, or the NumPy scalar that every element equals.

STATISTIC = "the optimizer takes a norm or another statistic that rows with no gradient count in"

_FOLDS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "cbrt": np.cbrt,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "complex": lambda real, imaginary: real + 1j * imaginary,
    "conj": np.conj,
    "convert_element_type": lambda x: x,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "real": np.real,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
}
_KEEP_ZERO = {"tanh", "sin", "atan", "asinh", "erf", "expm1", "log1p", "round", "floor", "ceil"}
_KEEP_ZERO |= {"reduce_sum", "cumsum", "reduce_precision"}
_KEEP_CONSTANTS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}
_KEEP_CONSTANTS |= {"reduce_max", "reduce_min", "reduce_and", "reduce_or"}


class UntouchedRows(NamedTuple):
    """What an update does to the rows that have no gradient."""

    moving: Mapping[int, str]  # The params whose untouched rows cannot safely be left out, and why.
    frozen: frozenset[int]  # The params that never change, and whose gradient nothing reads.
    counted_in: frozenset[int]  # The reductions to which such rows may give something.
    stay_zero: tuple[int, ...]  # The state's single floats that start at zero, and that no update changes.


def follow_untouched(update: UpdateGraph, rows: RowFlow) -> UntouchedRows:
    nodes = update.graph.nodes
    zero = {value for param, value in update.grads.items() if param not in rows.whole}
    facts: dict[int, _Fact] = {}
    counted_in: set[int] = set()
    for value in rows.live:
        node = nodes[value]
        known = [facts[operand] for operand in node.operands]
        fact = None
        if value in zero:
            fact = node.dtype.type(0)
        elif value in rows.reductions:
            if not any(_equals(each, partials.padding(nodes, value)) for each in known):
                counted_in.add(value)
        elif node.dtype is not None and not is_key(node.dtype) and node.size:
            with np.errstate(all="ignore"):
                fact = _infer(nodes, node, known)
        facts[value] = _Same(value) if fact is None else fact

    reasons = dict(rows.whole)
    for index, (old, home) in enumerate(zip(update.state, rows.homes, strict=True)):
        if home.by_rows and home.param is not None and not _is(facts[update.new_state[index]], old):
            path = update.state_skeleton.leaves[index].path
            reasons.setdefault(home.param, f"opt_state{path} changes in rows that have no gradient")
    for param, old in update.params.items():
        if not _is(facts[update.new_params[param]], old):
            reasons.setdefault(param, "the optimizer changes rows that have no gradient")
    for value in counted_in:
        reasons.setdefault(rows.reductions[value][0].param, STATISTIC)
    read = set(update.graph.reaching(update.graph.outputs))
    frozen = frozenset(p for p, grad in update.grads.items() if p not in reasons and grad not in read)
    return UntouchedRows(
        dict(sorted(reasons.items())), frozen, frozenset(counted_in), _stay_zero(update, rows, facts)
    )


def _stay_zero(update: UpdateGraph, rows: RowFlow, facts: Mapping[int, _Fact]) -> tuple[int, ...]:
    nodes, first = update.graph.nodes, find_constants(update.first_state, {})
    leaves = zip(rows.homes, update.state, update.new_state, update.first_state.outputs, strict=False)
    return tuple(
        old
        for home, old, new, start in leaves
        if home.param is None and nodes[old].size == 1 and jnp.issubdtype(nodes[old].dtype, jnp.floating)
        if first.get(start) == 0 and _is(facts[new], old)
    )


def find_constants(graph: Graph, given: Mapping[int, Any]) -> dict[int, Any]:
    """The values whose elements all equal one known NumPy scalar, if the `given` ones do."""
    constants = dict(given)
    with np.errstate(all="ignore"):
        for value, node in enumerate(graph.nodes):
            if node.name == "input" or not all(operand in constants for operand in node.operands):
                continue
            known = [constants[operand] for operand in node.operands]
            is_number = node.dtype is not None and not is_key(node.dtype) and node.size
            if is_number and (fact := _infer(graph.nodes, node, known)) is not None:
                constants[value] = fact
    return constants


def _is(fact: _Fact, value: int) -> bool:
    return isinstance(fact, _Same) and fact.value == value


def _equals(fact: _Fact, number: Any) -> bool:
    return not isinstance(fact, _Same) and bool(fact == number)


def _infer(nodes: Sequence[Node], node: Node, known: Sequence[_Fact]) -> _Fact | None:
    name = node.name
    if name == "constant":
        return np.asarray(node.compute(), node.dtype).flat[0] if node.size == 1 else None
    if known and not any(isinstance(fact, _Same) for fact in known):
        if name in _FOLDS:
            return np.asarray(_FOLDS[name](*known)).astype(node.dtype)[()]
        if name in _KEEP_CONSTANTS and nodes[node.operands[0]].size:
            return known[0]
        if name == "div" and known[1] == 0:
            return None
    zeros = [_equals(fact, 0) for fact in known]
    if name in ("mul", "dot_general", "and") and any(zeros):
        return node.dtype.type(0)
    if (name == "div" or name in _KEEP_ZERO) and zeros[0]:
        return node.dtype.type(0)
    if name in ("pow", "integer_pow") and zeros[0]:
        power = known[1] if name == "pow" else node.params["y"]
        return node.dtype.type(0) if not isinstance(power, _Same) and np.real(power) > 0 else None
    same = _passed_on(name, known, zeros) if name in row_axes.ELEMENTWISE else None
    if isinstance(same, _Same):
        # It stays the same value if it is not broadcast, and each dtype on the way can hold it.
        source = nodes[same.value]
        if source.shape != node.shape or not _holds(node.dtype, source.dtype):
            return None
    return same


def _passed_on(name: str, known: Sequence[_Fact], zeros: Sequence[bool]) -> _Fact | None:
    """The operand that an elementwise operation hands on unchanged."""
    if name == "convert_element_type":
        return known[0]
    if name in ("add", "add_any", "sub") and zeros[1]:
        return known[0]
    if name in ("add", "add_any") and zeros[0]:
        return known[1]
    if name in ("mul", "div") and _equals(known[1], 1):
        return known[0]
    if name == "mul" and _equals(known[0], 1):
        return known[1]
    if name == "select_n" and not isinstance(known[0], _Same):
        return known[1 + min(max(int(known[0]), 0), len(known) - 2)]
    if name in ("select_n", "max", "min"):
        first, *others = known[1:] if name == "select_n" else known
        if all(_is(f, first.value) if isinstance(first, _Same) else _equals(f, first) for f in others):
            return first
    return None


def _holds(wide: Any, narrow: Any) -> bool:
    return bool(
        wide == narrow
        or (
            jnp.issubdtype(wide, jnp.floating)
            and jnp.issubdtype(narrow, jnp.floating)
            and wide.itemsize > narrow.itemsize
        )
    )
