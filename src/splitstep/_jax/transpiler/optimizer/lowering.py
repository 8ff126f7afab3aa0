"""Lowers one table's part of an update to row programs, which the store runs without XLA.

A table lowers if all that is computed from its rows is element-wise, or is reduced to a single number. Any
single number that such a computation reads is a *scalar*, which XLA computes for each step.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler.dataflow import Node, in_order
from splitstep._jax.transpiler.optimizer import partials
from splitstep._jax.transpiler.optimizer.evaluation import UpdateEvaluator
from splitstep._jax.transpiler.optimizer.untouched import STATISTIC, UntouchedRows, find_constants
from splitstep._spec import programs
from splitstep._spec.arrays import Array
from splitstep._spec.programs import Expr, RowProgram
from splitstep._tables.untouched import zero_gradient_step
from splitstep._tables.updates import Untouched

_LARGEST_POWER = 8
_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    **{op: functools.partial(programs.apply, op) for op in ("neg", "abs", "sign", "sqrt", "sub", "div")},
    **{op: functools.partial(programs.apply, op) for op in ("add", "mul", "min", "max")},
    "add_any": lambda x, y: x + y,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / programs.sqrt(x),
    "clamp": lambda low, x, high: programs.minimum(programs.maximum(x, low), high),
}
_TO_BOOLS: dict[str, Callable[..., Expr]] = {
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": programs.equal,
    "ne": lambda x, y: 1 - programs.equal(x, y),
    "is_finite": lambda x: abs(x) < np.inf,
    "not": lambda x: 1 - x,
    "and": programs.minimum,
    "or": programs.maximum,
}
# Reduction -> the store's reduction, and what it is taken of. `reduction_value` undoes the negations.
_REDUCTIONS: dict[str, tuple[Literal["sum", "max"], Callable[..., Expr]]] = {
    "reduce_sum": ("sum", lambda x: x),
    "dot_general": ("sum", lambda x, y: x * y),
    "reduce_max": ("max", lambda x: x),
    "reduce_min": ("max", lambda x: -x),
    "reduce_or": ("max", lambda x: x),
    "reduce_and": ("max", lambda x: 1 - x),
}


@dataclass(frozen=True)
class BoundProgram:
    """A row program, and the values that are its scalars."""

    program: RowProgram
    scalars: tuple[int, ...]


@dataclass(frozen=True)
class LoweredReduction:
    """A reduction of a table's elements to one number."""

    bound: BoundProgram
    op: Literal["sum", "max"]
    all_rows: bool  # Whether rows with no gradient count in it.


@dataclass(frozen=True)
class LoweredTable:
    """One table's update as row programs. Their columns are the param, then these leaves of the state."""

    state: tuple[int, ...]
    update: BoundProgram | None  # A frozen table has none.
    untouched: Untouched  # The cheapest exact way to deal with rows that have no gradient.
    reason: str
    reductions: Mapping[int, LoweredReduction] = field(default_factory=dict)  # By value.
    # `update` may take hyperparameters that the state holds to be zero, as they are at the start. Should a
    # checkpoint bring others, the `general` program takes its place.
    assumed_zero: tuple[int, ...] = ()
    general: BoundProgram | None = None


class _NotElementwiseError(Exception):
    """Says why a table cannot be lowered."""


class Lowering:
    """Lowers the tables of one update, each when it is first asked for."""

    def __init__(self, evaluator: UpdateEvaluator, untouched: UntouchedRows) -> None:
        self._evaluator = evaluator
        self._untouched = untouched
        self._tables: dict[int, LoweredTable | str] = {}
        self._programs: dict[RowProgram, RowProgram] = {}  # So that like tables share one object.
        self._state: dict[int | None, list[int]] = defaultdict(list)
        self._reductions: dict[int, list[int]] = defaultdict(list)
        for index, home in enumerate(evaluator.rows.homes):
            self._state[home.param].append(index)
        for value, cuts in evaluator.rows.reductions.items():
            self._reductions[cuts[0].param].append(value)

    def table(self, param: int) -> LoweredTable | str:
        """A trained param's row programs, or the reason why it has none."""
        if param not in self._tables:
            try:
                self._tables[param] = self._evaluator.rows.whole.get(param) or self._lower(param)
            except _NotElementwiseError as error:
                self._tables[param] = str(error)
        return self._tables[param]

    @functools.cached_property
    def _constants(self) -> Mapping[int, Any]:
        return find_constants(self._evaluator.update.graph, {})

    @functools.cached_property
    def _constants_at_start(self) -> Mapping[int, Any]:
        graph, zeros = self._evaluator.update.graph, self._untouched.stay_zero
        return find_constants(graph, {value: graph.nodes[value].dtype.type(0) for value in zeros})

    def _lower(self, param: int) -> LoweredTable:
        update, nodes, state = self._evaluator.update, self._evaluator.nodes, tuple(self._state[param])
        if param in self._untouched.frozen and not self._reductions[param]:
            return LoweredTable(state, None, Untouched.SKIP, "the optimizer never changes it")
        columns = [update.params[param], *(update.state[index] for index in state)]
        dtypes = [nodes[column].dtype for column in columns]
        if len(columns) > programs.MAX_COLUMNS:
            raise _NotElementwiseError(f"the optimizer keeps {len(state)} arrays for it")
        if any(nodes[column].shape != nodes[columns[0]].shape for column in columns):
            raise _NotElementwiseError("the optimizer keeps state of another shape for it")
        if others := [dtype for dtype in dtypes if str(dtype) not in programs.DTYPES]:
            raise _NotElementwiseError(f"it or its state is {others[0]}")

        def writer(constants: Mapping[int, Any] = self._constants) -> _ProgramBuilder:
            return _ProgramBuilder(nodes, update.grads[param], columns, constants, self._programs)

        reductions = {
            value: LoweredReduction(*writer().reduction(value), value in self._untouched.counted_in)
            for value in self._reductions[param]
        }
        results = [update.new_params[param], *(update.new_state[index] for index in state)]
        general = writer().update(results)
        if param not in self._untouched.moving:
            return LoweredTable(state, general, Untouched.SKIP, "a zero gradient changes nothing", reductions)
        if any(reduction.all_rows for reduction in reductions.values()):
            return LoweredTable(state, general, Untouched.SWEEP, STATISTIC, reductions)
        step = zero_gradient_step(general.program, dtypes)
        if step.untouched is Untouched.SWEEP and (zeros := self._untouched.stay_zero):
            special = writer(self._constants_at_start).update(results)
            if (fit := zero_gradient_step(special.program, dtypes)).untouched is not Untouched.SWEEP:
                return LoweredTable(state, special, fit.untouched, fit.reason, reductions, zeros, general)
        return LoweredTable(state, general, step.untouched, step.reason, reductions)


def reduction_value(nodes: Sequence[Node], reduction: int, result: Array) -> Array:
    """A shard's part of a reduction, in the `wide` dtype, from what the store gave for its lowered form."""
    node = nodes[reduction]
    match node.name:
        case "reduce_max":
            result = jnp.maximum(result, float(partials.padding(nodes, reduction)))
        case "reduce_min":
            result = -result
        case "reduce_or":
            result = result > 0
        case "reduce_and":
            result = result <= 0
    return result.astype(partials.wide(node.dtype)).reshape(node.shape)


class _ProgramBuilder:
    """Writes one row program. Each value in it is a single number, or has the table's elements in order."""

    def __init__(
        self,
        nodes: Sequence[Node],
        gradient: int,
        columns: Sequence[int],
        constants: Mapping[int, Any],
        shared: dict[RowProgram, RowProgram],
    ) -> None:
        self._nodes = nodes
        self._constants = constants
        self._shared = shared
        self._size = nodes[gradient].size
        self._dtype = "float64" if any(nodes[column].dtype == np.float64 for column in columns) else "float32"
        self._scalars: list[int] = []
        self._exprs = {gradient: programs.GRADIENT} | {v: programs.column(i) for i, v in enumerate(columns)}

    def update(self, results: Sequence[int]) -> BoundProgram:
        return self._finish(self._write(results))

    def reduction(self, value: int) -> tuple[BoundProgram, Literal["sum", "max"]]:
        node = self._nodes[value]
        operands = [self._nodes[operand] for operand in node.operands]
        if node.size != 1:
            raise _NotElementwiseError("the optimizer takes a statistic of each column")
        on_bools = node.name in ("reduce_and", "reduce_or")
        if node.name not in _REDUCTIONS or (node.dtype != np.bool_ if on_bools else not _is_float(node)):
            raise _NotElementwiseError(f"the optimizer takes `{node.name}` of it in {node.dtype}")
        if node.name == "dot_general":
            left, right = node.params["dimension_numbers"][0]
            if tuple(left) != tuple(right) or operands[0].shape != operands[1].shape:
                raise _NotElementwiseError("the optimizer applies `dot_general` to its rows")
        op, term = _REDUCTIONS[node.name]
        return self._finish([term(*self._write(node.operands))]), op

    def _finish(self, results: Sequence[Expr]) -> BoundProgram:
        try:
            program = RowProgram.of(*results)
        except ValueError as error:
            raise _NotElementwiseError("its update has too many operations") from error
        return BoundProgram(self._shared.setdefault(program, program), tuple(self._scalars))

    def _write(self, values: Sequence[int]) -> list[Expr]:
        def needs(value: int) -> Sequence[int]:
            is_leaf = value in self._exprs or value in self._constants or self._nodes[value].size == 1
            return () if is_leaf else self._nodes[value].operands

        for value in in_order(values, needs):
            if value in self._exprs:
                continue
            if value in self._constants and self._nodes[value].dtype.kind != "c":
                self._exprs[value] = programs.constant(float(self._constants[value]))
            elif self._nodes[value].size == 1:
                self._exprs[value] = self._scalar(value)
            else:
                self._exprs[value] = self._operation(self._nodes[value])
        return [self._exprs[value] for value in values]

    def _scalar(self, value: int) -> Expr:
        dtype = self._nodes[value].dtype
        if not isinstance(dtype, np.dtype) or dtype.kind == "c":
            raise _NotElementwiseError("the optimizer applies complex or random numbers to its rows")
        self._scalars.append(value)
        return programs.scalar(len(self._scalars) - 1)

    def _operation(self, node: Node) -> Expr:
        if node.size != self._size:
            raise _NotElementwiseError("the optimizer computes a value for each of its rows or columns")
        sources = [self._nodes[operand] for operand in node.operands]
        xs = [self._exprs.get(operand) for operand in node.operands]
        operands = [x for x in xs if x is not None]
        result = _elementwise(node, sources, operands) if len(operands) == len(xs) else None
        if result is None:
            raise _NotElementwiseError(f"the optimizer applies `{node.name}` to its rows")
        if node.dtype == np.bool_ or str(node.dtype) == self._dtype:
            return result
        if not _is_float(node) or node.dtype == np.float64:
            raise _NotElementwiseError(f"the optimizer computes on its rows in {node.dtype}")
        exact = node.name in _MOVES or node.name in ("select_n", "neg", "abs", "sign", "min", "max")
        return result if exact else programs.round_to(result, str(node.dtype))


_MOVES = ("broadcast_in_dim", "reshape", "squeeze")


def _is_float(node: Node) -> bool:
    return str(node.dtype) in programs.DTYPES


def _elementwise(node: Node, sources: Sequence[Node], xs: Sequence[Expr]) -> Expr | None:
    """`node` before rounding, if row programs can compute it."""
    name = node.name
    if name in _MOVES:
        kept = list(node.params.get("broadcast_dimensions", ()))
        return (
            xs[0] if kept == sorted(kept) and (name != "reshape" or not node.params["dimensions"]) else None
        )
    if name == "convert_element_type":
        return 1 - programs.equal(xs[0], 0) if node.dtype == np.bool_ else xs[0]
    if name == "select_n":
        result = xs[1]
        for case, x in enumerate(xs[2:], 1):
            result = programs.where(xs[0] if len(xs) == 3 else programs.equal(xs[0], case), x, result)
        return result
    if node.dtype == np.bool_:
        exact = all(source.dtype == np.bool_ or _is_float(source) for source in sources)
        return _TO_BOOLS[name](*xs) if name in _TO_BOOLS and exact else None
    if name == "integer_pow":
        return _power(xs[0], node.params["y"])
    if name == "pow":
        return _power(xs[0], xs[1].value) if xs[1].op == "constant" else None
    if name == "add" and xs[1].op == "constant" and not xs[1].value:  # Such as Adam's `eps_root`.
        return xs[0]
    return _ON_FLOATS[name](*xs) if name in _ON_FLOATS else None


def _power(x: Expr, exponent: float) -> Expr | None:
    if abs(exponent) == 0.5:
        result = programs.sqrt(x)
    elif 1 <= abs(exponent) <= _LARGEST_POWER and exponent == int(exponent):
        result = functools.reduce(lambda product, _: product * x, range(1, int(abs(exponent))), x)
    else:
        return None
    return result if exponent > 0 else 1 / result
