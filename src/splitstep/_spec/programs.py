"""`RowProgram`: an update rule as element-wise operations, which any front end can write and a store runs.

A table's *columns* are its param (column 0) and the optimizer's arrays of the same shape. A program gives
each element's results from that element of the columns and the gradient, from constants, and from *scalars*,
which the front end computes anew for each step. Adagrad:

    >>> param, total, rate = column(0), column(1), scalar(0)
    >>> total = total + GRADIENT * GRADIENT
    >>> print(RowProgram.of(param - rate * GRADIENT / (sqrt(total) + 1e-10), total))
    t0 = mul s0 g
    t1 = mul g g
    t2 = add c1 t1
    t3 = sqrt t2
    t4 = add t3 1e-10
    t5 = div t0 t4
    t6 = sub c0 t5
    return t6, t2

Programs compute in float64 if a column or the gradient is float64, and otherwise in float32. Each operation
rounds once, as IEEE 754 says, except that subnormal numbers count as zero. So the bits are the same on every
processor, which is why there is no `exp`, `log` or `pow`. Results are rounded to their column's dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

LEAVES = ("gradient", "column", "scalar", "constant")
# Each operation, with its count of operands. Comparisons give 1 or 0.
OPERATIONS = {
    **dict.fromkeys(("neg", "abs", "sign", "sqrt", "to_float16", "to_bfloat16", "to_float32"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "less", "less_equal", "equal"), 2),
    "where": 3,
}
DTYPES = ("bfloat16", "float16", "float32", "float64")  # Of the columns and gradients that programs can use.
MAX_COLUMNS = 16
MAX_INSTRUCTIONS = 4096


def _operator(op: str, *, swap: bool = False) -> Callable[["Expr", "Expr | float"], "Expr"]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """A value in a program that is being written. It has `+ - * /`, `abs`, `<`, `<=`, `>` and `>=`."""

    op: str
    operands: tuple["Expr", ...] = ()
    value: float = 0  # A constant's value, or a column's or scalar's number.

    __array_ufunc__ = None  # A NumPy scalar on the left defers to us.
    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("An Expr has no truth value until its program runs. Use where().")


Operand = Expr | float
GRADIENT = Expr("gradient")


def column(number: int) -> Expr:
    """The value of a column before the step."""
    return Expr("column", value=number)


def scalar(number: int) -> Expr:
    """A number that is given with each step, and is the same for all elements."""
    return Expr("scalar", value=number)


def constant(value: Operand) -> Expr:
    """A fixed number. Python's numbers become constants wherever they meet an `Expr`."""
    return value if isinstance(value, Expr) else Expr("constant", value=float(value))


def apply(op: str, *operands: Operand) -> Expr:
    """One of `OPERATIONS`, by name."""
    if OPERATIONS.get(op) != len(operands):
        raise ValueError(f"Row programs have no operation {op!r} of {len(operands)} operand(s).")
    return Expr(op, tuple(map(constant, operands)))


def sqrt(x: Operand) -> Expr:
    return apply("sqrt", x)


def sign(x: Operand) -> Expr:
    """-1 or 1; zeros and NaN stay as they are."""
    return apply("sign", x)


def minimum(x: Operand, y: Operand) -> Expr:
    """The smaller value, or NaN if either is."""
    return apply("min", x, y)


def maximum(x: Operand, y: Operand) -> Expr:
    """The larger value, or NaN if either is."""
    return apply("max", x, y)


def equal(x: Operand, y: Operand) -> Expr:
    return apply("equal", x, y)


def where(condition: Operand, x: Operand, y: Operand) -> Expr:
    """`x` where `condition` is not zero, and `y` elsewhere."""
    return apply("where", condition, x, y)


def round_to(x: Operand, dtype: str) -> Expr:
    """The nearest value that one of `DTYPES` can hold."""
    return constant(x) if dtype == "float64" else apply(f"to_{dtype}", x)


class Instruction(NamedTuple):
    """One of `LEAVES` or `OPERATIONS`. Its operands are the positions of earlier instructions."""

    op: str
    operands: tuple[int, ...]
    value: float


@dataclass(frozen=True)
class RowProgram:
    """Instructions, and the positions of those that are its results. Equal rules give equal programs."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, *results: Operand) -> "RowProgram":
        """The program with these results: each column's new value for an update, one for a reduction."""
        roots = [constant(result) for result in results]
        positions: dict[Expr, int] = {}
        distinct: dict[Instruction, int] = {}
        pending = roots[::-1]
        while pending:
            expr = pending[-1]
            if missing := [operand for operand in expr.operands if operand not in positions]:
                pending += reversed(missing)
                continue
            instruction = Instruction(expr.op, tuple(positions[x] for x in expr.operands), expr.value)
            positions[pending.pop()] = distinct.setdefault(instruction, len(distinct))
        if len(distinct) > MAX_INSTRUCTIONS:
            raise ValueError(f"A row program has at most {MAX_INSTRUCTIONS} steps, not {len(distinct)}.")
        return cls(tuple(distinct), tuple(positions[root] for root in roots))

    @cached_property
    def scalars(self) -> int:
        """How many scalars a step must give."""
        return 1 + max((int(value) for op, _, value in self.instructions if op == "scalar"), default=-1)

    @cached_property
    def columns(self) -> int:
        """How many columns it needs."""
        return 1 + max((int(value) for op, _, value in self.instructions if op == "column"), default=-1)

    @cached_property
    def _hash(self) -> int:
        # Of numbers alone, since it is pickled and strings hash differently in each process.
        return hash((tuple(operands for _, operands, _ in self.instructions), self.results))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        names: list[str] = []
        lines: list[str] = []
        for op, operands, value in self.instructions:
            if op in LEAVES:
                names.append("g" if op == "gradient" else f"{'' if op == 'constant' else op[0]}{value}")
            else:
                names.append(f"t{len(lines)}")
                lines.append(f"{names[-1]} = {op} {' '.join(names[operand] for operand in operands)}")
        return "\n".join([*lines, f"return {', '.join(names[result] for result in self.results)}"])
