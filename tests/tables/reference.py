"""NumPy's version of row programs, some rules, and a store to try them on."""

import ml_dtypes
import numpy as np

from splitstep._spec.arrays import ArraySpec, Rows
from splitstep._spec.layout import Partition
from splitstep._spec.model import Home, ModelSpec
from splitstep._spec.programs import GRADIENT, RowProgram, column, scalar, sqrt
from splitstep._tables.store import Store

FLOATS = [np.dtype(dtype) for dtype in (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)]
_OPERATIONS = {
    "neg": np.negative,
    "abs": np.abs,
    "sign": lambda a: np.where(a > 0, 1, np.where(a < 0, -1, a)),
    "sqrt": np.sqrt,
    "to_float16": lambda a: flushed(a.astype(np.float32)).astype(np.float16),
    "to_bfloat16": lambda a: flushed(a.astype(np.float32)).astype(ml_dtypes.bfloat16),
    "to_float32": lambda a: flushed(a.astype(np.float32)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": lambda a, b: np.where((a < b) | (a != a), a, b),
    "max": lambda a, b: np.where((a > b) | (a != a), a, b),
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": lambda a, b, c: np.where(a != 0, b, c),
}


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)


def evaluate(program, columns, scalars, gradient, dtype):
    """The results of a program, computed in `dtype`."""
    values = []
    with np.errstate(all="ignore"):
        for op, operands, value in program.instructions:
            if op in _OPERATIONS:
                result = _OPERATIONS[op](*(values[operand] for operand in operands))
            elif op in ("column", "scalar"):
                result = (columns if op == "column" else scalars)[int(value)]
            else:
                result = gradient if op == "gradient" else value
            values.append(flushed(np.asarray(result).astype(dtype)))
    return [np.broadcast_to(values[result], gradient.shape) for result in program.results]


def narrowed(values, dtype):
    """Rounded as the kernels round: float64 goes to a narrow float by way of float32."""
    with np.errstate(all="ignore"):
        return (values if dtype == np.float64 else flushed(values.astype(np.float32))).astype(dtype)


def dense(gradient, like):
    if gradient is not None and not isinstance(gradient, Rows):
        return gradient
    whole = np.zeros(like.shape, like.dtype if gradient is None else gradient.values.dtype)
    if gradient is not None:
        whole[gradient.ids] = gradient.values
    return whole


def assert_same(actual, expected):
    """Equal values and dtypes, where any NaN equals any other."""
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


def store_of(*tables):
    """A store with these tables, each a list of columns, and the numbers of each table's columns."""
    specs = [
        [ArraySpec(f"{t}.{c}", a.shape, a.dtype) for c, a in enumerate(table)]
        for t, table in enumerate(tables)
    ]
    homes = [Home(param, True) for param, table in enumerate(tables) for _ in table[1:]]
    state = tuple(spec for table in specs for spec in table[1:])
    model = ModelSpec("test", tuple(table[0] for table in specs), state, tuple(homes), frozenset())
    store = Store(model, {number: Partition(array) for number, array in enumerate(model.arrays)})
    numbers = [tuple(map(model.arrays.index, table)) for table in specs]
    for own, table in zip(numbers, tables, strict=True):
        for number, array in zip(own, table, strict=True):
            store.writable(number)[...] = array
    return store, *numbers


def adam(b1=0.9, b2=0.999, eps=1e-8, decay=0.0, nesterov=False):
    """The program, and a function from the number of a step to its scalars."""
    rate, first, second = map(scalar, range(3))
    m = b1 * column(1) + (1 - b1) * GRADIENT
    v = b2 * column(2) + (1 - b2) * GRADIENT * GRADIENT
    change = (b1 * m + (1 - b1) * GRADIENT if nesterov else m) / first / (sqrt(v / second) + eps)
    program = RowProgram.of(column(0) - rate * (change + decay * column(0) if decay else change), m, v)
    return program, lambda step: [schedule(step), 1 - b1 ** (step + 1), 1 - b2 ** (step + 1)]


def momentum(beta=0.9, l2=0.0):
    trace = beta * column(1) + (GRADIENT + l2 * column(0) if l2 else GRADIENT)
    return RowProgram.of(column(0) - scalar(0) * trace, trace), lambda step: [schedule(step)]


def adagrad():
    total = column(1) + GRADIENT * GRADIENT
    program = RowProgram.of(column(0) - scalar(0) * GRADIENT / (sqrt(total) + 1e-7), total)
    return program, lambda step: [schedule(step)]


def schedule(step):
    return 0.01 * min(1, step / 10) * (1.1 + np.cos(step / 70)) / 2
