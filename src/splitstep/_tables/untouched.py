"""What a row program does to a row whose gradient is zero, found from the program alone.

Such a step can be put off, and made up later with many others, if it has this form in the row's columns `x`:

    x' = A x,  and then  x'[0] += w * x[m] / (sqrt(x[v]) + e)

where the matrix `A` and the numbers `w` and `e` depend only on the step's scalars. The quotient is Adam's.
With it, columns `m` and `v` must each only decay, and no other column may depend on column 0.

The program is evaluated on symbols. Zero times or over a row's value counts as zero. What must hold of the
scalars, such as that a clipping factor is finite, is checked at each step.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from splitstep._spec.programs import Expr, RowProgram, apply, constant, round_to, sqrt, where
from splitstep._tables.updates import Untouched

_ZERO, _ONE = constant(0), constant(1)


@dataclass(frozen=True)
class ZeroGradientStep:
    """What a step does to untouched rows, and the cheapest exact way to deal with them."""

    untouched: Untouched
    reason: str  # A clause for the plan.
    # For `CATCH_UP`: from the scalars, in float64, `A` by rows, `w`, `e`, and then values that must be zero.
    coefficients: RowProgram | None = None
    quotient: tuple[int, int] | None = None  # The columns `m` and `v`.


def zero_gradient_step(program: RowProgram, dtypes: Sequence[Any]) -> ZeroGradientStep:
    """Says whether untouched rows stay put (`SKIP`), can be caught up or must be swept, and why.

    `dtypes` are those of the columns.
    """
    return _analyze(program, tuple(np.dtype(dtype).name for dtype in dtypes))


@dataclass(frozen=True)
class _Uniform:
    """The same for all elements."""

    expr: Expr
    zero: bool = False  # Zero for any reasonable scalars.


@dataclass(frozen=True)
class _Root:
    """`scale * sqrt(x[column]) + offset`."""

    column: int
    scale: Expr
    offset: Expr = _ZERO


@dataclass(frozen=True)
class _Inverse:
    """`scale / root`."""

    scale: Expr
    root: _Root


@dataclass(frozen=True)
class _Sum:
    """Multiples of terms, each `x[column]` or `x[column] / root`, plus an offset."""

    terms: dict[tuple[int, _Root | None], Expr] = field(default_factory=dict)
    offset: Expr = _ZERO


@dataclass(frozen=True)
class _Other:
    """Of no form that can be caught up."""

    op: str


_Value = _Uniform | _Root | _Inverse | _Sum | _Other


@functools.lru_cache(maxsize=1024)
def _analyze(program: RowProgram, dtypes: tuple[str, ...]) -> ZeroGradientStep:
    if len(program.results) != len(dtypes):
        raise ValueError(f"An update of {len(dtypes)} columns has {len(program.results)} results.")
    evaluator = _Evaluator(dtypes)
    values: list[_Value] = []
    for op, operands, value in program.instructions:
        values.append(evaluator.evaluate(op, [values[operand] for operand in operands], value))
    rows = []
    for result in program.results:
        row = _as_sum(evaluator.plain(values[result]))
        if not isinstance(row, _Sum):
            cause = f"`{row.op}` of" if isinstance(row, _Other) else "a square root of"
            return _sweep(f"a zero gradient changes a row by {cause} its values")
        if row.offset is not _ZERO:
            return _sweep("a zero gradient adds a constant to every row")
        rows.append(row.terms)

    if all(terms == {(column, None): _ONE} for column, terms in enumerate(rows)):
        return ZeroGradientStep(Untouched.SKIP, "a zero gradient changes nothing")
    if set(dtypes) not in ({"float32"}, {"float64"}):
        return _sweep(f"each step rounds to {min(dtypes)}")
    matrix = [terms.get((column, None), _ZERO) for terms in rows for column in range(len(rows))]
    quotients = [(row, m, root) for row, terms in enumerate(rows) for m, root in terms if root]
    if not quotients:
        coefficients = RowProgram.of(*matrix, 0, 1, *evaluator.must_be_zero)
        return ZeroGradientStep(Untouched.CATCH_UP, "a zero gradient changes a row linearly", coefficients)

    (moved, m, root), *others = quotients
    v = root.column
    decays = all(set(rows[column]) <= {(column, None)} for column in (m, v))
    if others or moved or len({0, m, v}) < 3 or not decays or any((0, None) in terms for terms in rows[1:]):
        return _sweep("the moments of an untouched row do more than decay")
    if root.offset is _ZERO:
        return _sweep("nothing is added to the square root in the denominator")
    if dtypes[0] == "float64":
        return _sweep("the series for missed steps has only float32's precision")
    w, e = rows[0][m, root] / root.scale, root.offset / root.scale
    coefficients = RowProgram.of(*matrix, w, e, *evaluator.must_be_zero)
    reason = "a zero gradient only decays the moments, and moves a row by their quotient"
    return ZeroGradientStep(Untouched.CATCH_UP, reason, coefficients, (m, v))


def _sweep(reason: str) -> ZeroGradientStep:
    return ZeroGradientStep(Untouched.SWEEP, reason)


class _Evaluator:
    """Evaluates instructions on symbols, and collects what that assumes of the scalars."""

    def __init__(self, dtypes: tuple[str, ...]) -> None:
        self._dtypes = dtypes
        self._computed_in = "float64" if "float64" in dtypes else "float32"
        self.must_be_zero: list[Expr] = []

    def plain(self, x: _Value) -> _Value:
        """`x`, or exactly zero if it is zero for any reasonable scalars."""
        if not isinstance(x, _Uniform) or not x.zero:
            return x
        self.must_be_zero.append(x.expr)
        return _Uniform(_ZERO, zero=True)

    def evaluate(self, op: str, operands: list[_Value], value: float) -> _Value:
        if op == "column":
            return _Sum({(int(value), None): _ONE})
        if op == "gradient" or (op == "constant" and value == 0):
            return _Uniform(_ZERO, zero=True)
        if op == "constant" and value == 1:
            return _Uniform(_ONE)
        if op in ("scalar", "constant"):
            return _Uniform(round_to(Expr(op, value=value), self._computed_in))
        uniform = [x for x in operands if isinstance(x, _Uniform)]
        if len(uniform) == len(operands):
            expr = round_to(apply(op, *(x.expr for x in uniform)), self._computed_in)
            return _Uniform(expr, _stays_zero(op, uniform))
        operands = [self.plain(x) for x in operands]
        if (result := self._with_zero(op, operands)) is not None:
            return result
        if op.startswith("to_") and self._is_exact(operands[0], op.removeprefix("to_")):
            return operands[0]
        return _combine(op, operands) or next((x for x in operands if isinstance(x, _Other)), _Other(op))

    def _with_zero(self, op: str, operands: list[_Value]) -> _Value | None:
        """The result of an operation on a row's values that a zero among its operands decides."""
        match op, [isinstance(x, _Uniform) and x.zero for x in operands]:
            case ("add" | "sub", [False, True]) | ("mul" | "div", [True, False]):
                return operands[0]
            case ("add", [True, False]) | ("mul", [False, True]) | ("where", [False, True, True]):
                return operands[1]
            case "sub", [True, False]:
                return _scaled(operands[1], "mul", constant(-1))
            case "where", _ if operands[1] is operands[2]:
                return operands[1]
        return None

    def _is_exact(self, x: _Value, dtype: str) -> bool:
        """Whether rounding to `dtype` changes nothing."""
        own = [{(column, None): _ONE} for column, other in enumerate(self._dtypes) if other == dtype]
        return dtype == self._computed_in or (isinstance(x, _Sum) and x.offset is _ZERO and x.terms in own)


def _stays_zero(op: str, operands: list[_Uniform]) -> bool:
    zeros = [x.zero for x in operands]
    match op:
        case "mul":
            return any(zeros)
        case "div":
            return zeros[0]
        case "where":
            return all(zeros[1:])
        case "min" | "max":  # Clipping, unless the bound is a constant on the wrong side of zero.
            bounds = [_constant_value(x.expr) for x in operands]
            return any(zeros) and all(bound >= 0 if op == "min" else bound <= 0 for bound in bounds)
        case "less" | "less_equal" | "equal":
            return False
    return all(zeros)


def _constant_value(expr: Expr) -> float:
    """The value of a constant, rounded or not, and 0 for anything else."""
    if expr.op.startswith("to_"):
        return _constant_value(expr.operands[0])
    return expr.value if expr.op == "constant" else 0


def _combine(op: str, operands: list[_Value]) -> _Value | None:
    """The form of an operation's result, if it has one."""
    match op, operands:
        case "neg", [x]:
            return _scaled(x, "mul", constant(-1))
        case ("mul" | "div", [x, _Uniform(factor)]) | ("mul", [_Uniform(factor), x]):
            return _scaled(x, op, factor)
        case "sqrt", [_Sum(terms, offset)] if offset is _ZERO and len(terms) == 1:
            (((column, root), scale),) = terms.items()
            return None if root else _Root(column, sqrt(scale))
        case ("add", [_Root() as root, _Uniform(more)]) | ("add", [_Uniform(more), _Root() as root]):
            return _Root(root.column, root.scale, root.offset + more)
        case "div", [_Uniform(scale), _Root() as root]:
            return _Inverse(scale, root)
        case "div", [_Sum() as x, _Root() as root]:
            return _over(x, root)
        case ("mul", [_Sum() as x, _Inverse(scale, root)]) | ("mul", [_Inverse(scale, root), _Sum() as x]):
            return _over(_scaled(x, "mul", scale), root)
        case "add" | "sub", [x, y]:
            return _termwise(x, y, lambda a, b: a if b is _ZERO else apply(op, a, b))
        case "where", [_Uniform(condition), x, y]:
            return _termwise(x, y, lambda a, b: a if a is b else where(condition, a, b))
    return None


def _as_sum(x: _Value) -> _Value:
    return _Sum(offset=x.expr) if isinstance(x, _Uniform) else x


def _scaled(x: _Value, op: str, factor: Expr) -> _Value:
    def scale(a: Expr) -> Expr:
        return a if a is _ZERO or factor is _ONE else apply(op, a, factor)

    match x:
        case _Sum(terms, offset):
            return _Sum({term: scale(a) for term, a in terms.items()}, scale(offset))
        case _Root(column, a, offset):
            return _Root(column, scale(a), scale(offset))
        case _Inverse(a, root):
            return _Inverse(scale(a), root)
    return x


def _over(x: _Value, root: _Root) -> _Sum | None:
    if not isinstance(x, _Sum) or x.offset is not _ZERO or any(other for _, other in x.terms):
        return None
    return _Sum({(column, root): a for (column, _), a in x.terms.items()})


def _termwise(x: _Value, y: _Value, combine: Callable[[Expr, Expr], Expr]) -> _Sum | None:
    x, y = _as_sum(x), _as_sum(y)
    if not isinstance(x, _Sum) or not isinstance(y, _Sum):
        return None
    terms = {term: combine(x.terms.get(term, _ZERO), y.terms.get(term, _ZERO)) for term in x.terms | y.terms}
    return _Sum(terms, combine(x.offset, y.offset))
