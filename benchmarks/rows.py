"""The row store alone, on ctr's ids: each kernel beside NumPy, and exact Adam beside other ways."""

import itertools
from collections.abc import Callable

import numpy as np

from benchmarks.ctr import workload
from benchmarks.harness import Row, interleave, seconds_per_call
from splitstep._spec.arrays import ArraySpec, Rows
from splitstep._spec.layout import lay_out
from splitstep._spec.model import Home, ModelSpec
from splitstep._spec.programs import GRADIENT, RowProgram, column, scalar, sqrt
from splitstep._tables import _native
from splitstep._tables.ids import IdPartitioner
from splitstep._tables.store import Store
from splitstep._tables.updates import RowUpdate, Untouched

WARM_STEPS = 400  # By then rows lag by all distances, and the history does its full work.

_TOTAL = column(1) + GRADIENT * GRADIENT
ADAGRAD = RowProgram.of(column(0) - 0.05 * GRADIENT / sqrt(_TOTAL + 1e-7), _TOTAL)
_M, _V = 0.9 * column(1) + 0.1 * GRADIENT, 0.999 * column(2) + 0.001 * GRADIENT * GRADIENT
ADAM = RowProgram.of(column(0) - 1e-3 * (_M / scalar(0)) / (sqrt(_V / scalar(1)) + 1e-8), _M, _V)


class Table:
    """A table with its optimizer's state, and endless batches for it."""

    def __init__(self, program: RowProgram, rows: int = workload.ROWS) -> None:
        self.program, self.columns = program, tuple(range(len(program.results)))
        specs = [ArraySpec(str(n), (rows, workload.WIDTH), np.dtype(np.float32)) for n in self.columns]
        homes = (Home(0, True),) * len(specs[1:])
        layout = lay_out(ModelSpec("rows", (specs[0],), tuple(specs[1:]), homes, frozenset({0})), 0)
        self.store = Store(layout.model, layout.partitions[0])
        self.arrays = [self.store.writable(number) for number in self.columns]
        for array in self.arrays:
            array.fill(0.1)
        count = workload.EXAMPLES * workload.IDS
        self.partitioner = IdPartitioner(layout, [(0, count)])
        ids = [
            batch["ids"].ravel() for batch in itertools.islice(workload.batches(0, rows), workload.BATCHES)
        ]
        self.ids, self.unique = (
            itertools.cycle(ids),
            itertools.cycle(list(map(self.partitioner.partition, ids))),
        )
        self.gradient = np.random.default_rng(0).standard_normal((count, workload.WIDTH), np.float32)
        self.buffer = np.empty_like(self.gradient)
        self.steps = 0

    def rows(self) -> np.ndarray:
        return next(self.unique).parts[0].ids

    def gather(self) -> np.ndarray:
        ids = self.rows()
        self.store.gather({0: (ids, self.buffer[: len(ids)])})
        return ids

    def step(self, untouched: Untouched = Untouched.CATCH_UP) -> None:
        ids, self.steps = self.gather(), self.steps + 1
        scalars, gradient = (1 - 0.9**self.steps, 1 - 0.999**self.steps), Rows(ids, self.gradient[: len(ids)])
        self.store.update([RowUpdate(self.program, self.columns, scalars, gradient, untouched)])

    def sum_segments(self) -> None:
        unique = next(self.unique)
        _native.sum_segments(((self.gradient, unique.positions, self.buffer[: unique.counts[0]]),))

    def numpy_gather(self) -> None:
        ids = self.rows()
        self.arrays[0].take(ids, 0, self.buffer[: len(ids)], "clip")

    def numpy_sum_segments(self) -> None:
        unique = next(self.unique)
        total = self.buffer[: unique.counts[0]]
        total.fill(0)
        np.add.at(total, unique.positions, self.gradient)

    def numpy_adagrad(self) -> None:
        ids, (param, state) = self.rows(), self.arrays
        values, gradient = param.take(ids, 0), self.gradient[: len(ids)]
        state[ids] = total = state.take(ids, 0) + gradient * gradient
        param[ids] = values - 0.05 * gradient / np.sqrt(total + 1e-7)


def run() -> list[Row]:
    table = Table(ADAGRAD)
    rows = [
        _compare(
            "Distinct ids",
            lambda: table.partitioner.partition(next(table.ids)),
            "NumPy",
            lambda: np.unique(next(table.ids), return_inverse=True),
        ),
        _compare("Gather", table.gather, "NumPy", table.numpy_gather),
        _compare("Segment sum", table.sum_segments, "NumPy", table.numpy_sum_segments),
        _compare("Gather and update: Adagrad", table.step, "NumPy", table.numpy_adagrad),
    ]
    exact, other, small = Table(ADAM), Table(ADAM), Table(ADAM, workload.ROWS // 10)
    for _ in range(WARM_STEPS):
        exact.step()
        other.step(Untouched.SKIP)
        small.step()
    case = "Gather and update: exact Adam"
    return [
        *rows,
        _compare(case, exact.step, "lazy Adam", lambda: other.step(Untouched.SKIP)),
        _compare(case, exact.step, "a native sweep", lambda: other.step(Untouched.SWEEP)),
        _compare(case, exact.step, "a tenth of the rows", small.step),
    ]


def _compare(case: str, ours: Callable[[], object], peer: str, theirs: Callable[[], object]) -> Row:
    ms = interleave(
        {"": lambda: 1e3 * seconds_per_call(ours, 0.2), peer: lambda: 1e3 * seconds_per_call(theirs, 0.2)}
    )
    return Row(case, ms[""], "ms", peer, ms[peer], True)
