"""A shard's partitions in memory.

A partition that is changed by rows is a NumPy array, written in place. One that is updated whole may be a
framework's own array, which each update is given to reuse. A partition changes sides when its use does.

The rows of a table may lag (see `lag`). Only snapshots show that: all else gives their present values.
"""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from splitstep._spec.arrays import Array, Gradient, Gradients, NDArray, Rows, aligned_zeros
from splitstep._spec.layout import KeyedPartition, Partition
from splitstep._spec.model import ModelSpec
from splitstep._spec.programs import RowProgram
from splitstep._tables import _native, lag
from splitstep._tables.keyed.table import KeyedTable
from splitstep._tables.lag import Lag, Quotient, SavedHistory
from splitstep._tables.snapshots import LAST_STEPS, SavedLag, Snapshot
from splitstep._tables.untouched import zero_gradient_step
from splitstep._tables.updates import RowReduction, RowUpdate, Untouched

_NO_IDS = np.empty(0, np.int32)


@dataclass(slots=True, eq=False)
class _Table:
    """The arrays that have one param's rows. Any other array is a table by itself."""

    numbers: list[int] = field(default_factory=list)
    most_rows: int = (
        0  # If it can grow. Its last steps and changes have room for these, so that none is copied.
    )
    lag: Lag | None = None
    changed: NDArray | None = None  # By row, since the last tracked snapshot. `None` stands for all.
    snapshots: list[weakref.ref[Snapshot]] = field(default_factory=list)

    def before_write(self, ids: NDArray | None) -> None:
        if self.snapshots:
            self.snapshots = [ref for ref in self.snapshots if (kept := ref()) and kept.preserve(ids)]
        if ids is None:
            self.changed = None
        elif self.changed is not None and len(ids):
            self.changed[ids] = True


@dataclass(slots=True)
class _Cohort:
    """Tables that put off one step, and whose histories are the same so far."""

    history: _native.History
    step: list[float]
    lags: list[Lag] = field(default_factory=list)


class Store:
    """The arrays of one shard, by number. The shard's lock guards it."""

    def __init__(self, model: ModelSpec, partitions: Mapping[int, Partition]) -> None:
        self.model = model
        self.partitions = dict(partitions)
        self.keyed: dict[int, KeyedTable] = {}  # By param. Only the package `keyed` uses them.
        # What PyTorch's rule keeps between commits. No snapshot has it.
        self.gradients: Gradients = {}
        self.overwritten: dict[int, Gradients] = {}  # By version: params, or rows, from before that commit.
        self._arrays: dict[int, Array] = {}
        self._tables: dict[int, _Table] = {}
        by_param: dict[int, _Table] = defaultdict(_Table)
        for number, partition in sorted(partitions.items()):
            self._arrays[number] = aligned_zeros(partition.shape, partition.array.dtype)
            param = model.owner(number)
            if param is None or partition.array.shape[:1] != model.params[param].shape[:1]:
                param = number
            self._tables[number] = by_param[param]
            by_param[param].numbers.append(number)

    def gather(self, wanted: Mapping[int, tuple[NDArray, NDArray]]) -> None:
        """For each array, copies the rows with these ids into the buffer that comes with them."""
        current, lagging = [], []
        for number, (ids, out) in wanted.items():
            if behind := self._lag_of(number):
                lagging.append((self._lagging(behind), behind.columns.index(number), ids, out))
            else:
                current.append((np.asarray(self._arrays[number]), ids, out))
        if current:
            _native.gather(tuple(current))
        if lagging:
            _native.read_caught_up(tuple(lagging))

    def read(self, number: int, rows: slice | None = None) -> NDArray:
        """A partition, or a range of its rows, as values that no update will change."""
        array = self._arrays[number]
        if behind := self._lag_of(number):
            chosen = slice(None) if rows is None else rows
            columns = [self._arrays[column][chosen] for column in behind.columns]
            last_steps = behind.last_steps[: len(array)][chosen]
            return lag.caught_up(behind.history, columns, last_steps, behind.columns.index(number))
        values = np.asarray(array) if rows is None else np.asarray(array)[rows]
        # JAX does not reuse a buffer while NumPy has a view of it.
        return values.copy() if isinstance(array, np.ndarray) else values

    def array(self, number: int) -> Array:
        """A whole partition, on whichever side it is, to be read until the next update."""
        return self.read(number) if self._lag_of(number) else self._arrays[number]

    def reduce(self, reductions: Sequence[RowReduction]) -> list[float]:
        """The value of each reduction, in float64. That of no rows is 0 for a sum and -inf for a maximum."""
        jobs = []
        for program, columns, scalars, gradient, op, all_rows in reductions:
            used, behind = columns[: program.columns], self._lag_of(columns[0])
            table: _native.Table
            if behind and behind.columns[: len(used)] == used:
                table = self._lagging(behind)
            else:
                arrays = [self.array(n) if n in used else self._arrays[n] for n in columns]
                table = list(map(np.asarray, arrays)), None, None  # Some may have been on a GPU so far.
            ids, values = _ids_and_values(gradient, table[0][0])
            jobs.append((op, table, _compile(program), scalars, ids, values, all_rows))
        return _native.run_programs(tuple(jobs))

    def update(self, updates: Sequence[RowUpdate]) -> None:
        """Makes one step of each of these params, in place. If one is not valid, none is made."""
        jobs: list[Any] = []
        cohorts: dict[Any, _Cohort | None] = {}
        for update in updates:
            program, columns, scalars, gradient, untouched = update
            arrays = [self._on_host(number) for number in columns]
            ids, values = _ids_and_values(gradient, arrays[0])
            tables = {self._tables[number] for number in columns}
            behind = None
            if untouched is Untouched.CATCH_UP and ids is not None:
                untouched = _untouched(program, tuple([array.dtype for array in arrays]))[0]
                if untouched is Untouched.CATCH_UP and len(tables) == 1:
                    behind = self._put_off(update, cohorts)
            sweeps = ids is None or (behind is None and untouched is not Untouched.SKIP)
            for table in tables:
                if behind is None and table.lag:
                    self._catch_up_all(table)
                table.before_write(None if sweeps else ids)
            operand = self._lagging(behind) if behind else (arrays, None, None)
            jobs.append(("update", operand, _compile(program), scalars, ids, values, sweeps))
        _native.run_programs(tuple(jobs))
        if cohorts:
            self._advance([cohort for cohort in cohorts.values() if cohort])

    def scatter(self, given: Mapping[int, tuple[NDArray, NDArray]]) -> None:
        """For each array, sets the rows with these distinct ids to the values that come with them."""
        moves = []
        for number, (ids, values) in given.items():
            moves.append((self._on_host(number), ids, values))
            self._tables[number].before_write(ids)
            if behind := self._lag_of(number):
                _native.catch_up(self._lagging(behind), ids, behind.history.now)
        _native.scatter(tuple(moves))

    def writable(self, number: int) -> NDArray:
        """A whole partition in host memory, to be changed in place before the store is next used."""
        self._catch_up_all(self._tables[number])
        self._tables[number].before_write(None)
        return self._on_host(number)

    def replace(self, number: int, array: Array) -> None:
        """Sets a partition to what a program made of `self.array(number)`."""
        table = self._tables[number]
        if table.lag:
            self._catch_up_all(table)
        table.changed = None
        self._arrays[number] = array

    def renew(self, arrays: Mapping[int, NDArray], most_rows: int) -> None:
        """Replaces all the arrays of a table with others, which `extend` may take up to `most_rows`."""
        self._tables.update(dict.fromkeys(arrays, _Table(list(arrays), most_rows)))
        self.extend(arrays)

    def extend(self, longer: Mapping[int, NDArray]) -> None:
        """Gives all the arrays of a renewed table more rows. Each of `longer` begins with its old ones."""
        number, array = next(iter(longer.items()))
        if behind := self._tables[number].lag:
            behind.last_steps[len(self._arrays[number]) : len(array)] = behind.history.now % 2**32
        self._arrays.update(longer)
        for number in longer:
            if isinstance(partition := self.partitions[number], KeyedPartition):
                self.partitions[number] = replace(partition, slots=len(array))

    def keep(self, numbers: Collection[int]) -> None:
        """Drops every other partition."""
        kept = set(numbers)
        for table in {self._tables[number] for number in kept}:
            if not kept.issuperset(table.numbers):
                self._catch_up_all(table)
                table.numbers = [number for number in table.numbers if number in kept]
        self._arrays = {number: self._arrays[number] for number in numbers}
        self._tables = {number: self._tables[number] for number in sorted(numbers)}
        self.partitions = {number: self.partitions[number] for number in numbers}

    def snapshot(self, *, track: bool = False) -> list[Snapshot]:
        """All the arrays as they are now, in a time that does not depend on the tables' sizes.

        With `track`, each snapshot knows the rows that changed since the last call with `track`.
        """
        snapshots = []
        histories: dict[_native.History, SavedHistory] = {}
        for table in dict.fromkeys(self._tables.values()):
            arrays = {number: np.asarray(self._arrays[number]) for number in table.numbers}
            saved = None
            if behind := table.lag:
                if behind.history not in histories:
                    histories[behind.history] = behind.saved_history()
                saved = SavedLag(behind.columns, histories[behind.history])
                arrays[LAST_STEPS] = behind.last_steps[: len(arrays[table.numbers[0]])]
            snapshots.append(Snapshot(arrays, saved, table.changed if track else None))
            table.snapshots = [*(ref for ref in table.snapshots if ref()), weakref.ref(snapshots[-1])]
            if track:
                table.changed = np.zeros(max(snapshots[-1].rows, table.most_rows), bool)
        return snapshots

    def restore_lags(self, lags: Iterable[tuple[Sequence[int], SavedHistory, NDArray]]) -> None:
        """Takes the rows just written as lagging, for each (columns, history, last step of each row)."""
        histories: dict[int, tuple[SavedHistory, _native.History]] = {}
        for columns, saved, last_steps in lags:
            if id(saved) not in histories:
                histories[id(saved)] = saved, saved.replay()
            table = self._tables[columns[0]]
            table.before_write(None)
            if table.most_rows:
                given, last_steps = last_steps, np.zeros(table.most_rows, np.uint32)
                last_steps[: len(given)] = given
            last_steps = np.require(last_steps, np.uint32, ["C", "A", "W"])
            table.lag = Lag(tuple(columns), saved.quotient, histories[id(saved)][1], last_steps)

    def set_last_steps(self, number: int, rows: slice | NDArray, last_steps: NDArray) -> None:
        """Takes the rows just written, of a table that lags and has no snapshot, as being at these steps."""
        behind = self._tables[number].lag
        assert behind is not None
        behind.last_steps[rows] = last_steps

    def _on_host(self, number: int) -> NDArray:
        array = self._arrays[number]
        if not (isinstance(array, np.ndarray) and array.flags.carray):
            host = self._arrays[number] = aligned_zeros(array.shape, array.dtype)
            host[...] = np.asarray(array)
            return host
        return array

    def _lag_of(self, number: int) -> Lag | None:
        behind = self._tables[number].lag
        return behind if behind and number in behind.columns else None

    def _lagging(self, behind: Lag) -> "_native.Table":
        columns = [self._arrays[number] for number in behind.columns]
        return columns, behind.history, behind.last_steps[: len(columns[0])]

    def _catch_up_all(self, table: _Table) -> None:
        if behind := table.lag:
            table.before_write(None)
            _native.catch_up(self._lagging(behind), None, behind.history.now)
            table.lag = None

    def _put_off(self, update: RowUpdate, cohorts: dict[Any, _Cohort | None]) -> Lag | None:
        """Readies a table to lag by one more step, in one of `cohorts`. Returns `None` if it cannot."""
        program, columns, scalars, *_ = update
        table, first = self._tables[columns[0]], self._arrays[columns[0]]
        _, coefficients, quotient = _untouched(program, (first.dtype,) * len(columns))
        if table.lag and (table.lag.columns != columns or table.lag.quotient != quotient):
            self._catch_up_all(table)
        while True:
            behind = table.lag
            key = behind and behind.history, coefficients, quotient, *scalars
            if key not in cohorts:
                history = behind.history if behind else _native.History(len(columns), quotient, lag.PERIOD, 0)
                values, size = coefficients.evaluate(scalars), len(columns) ** 2 + 2
                fits = not any(values[size:]) and history.admits(values[:size])
                cohorts[key] = _Cohort(history, values[:size]) if fits else None
            if (cohort := cohorts[key]) or not behind:
                break
            self._catch_up_all(table)  # The step may fit a history that begins with it.
        if cohort is None:
            return None
        if behind is None:
            last_steps = np.zeros(max(len(first), table.most_rows), np.uint32)
            behind = table.lag = Lag(columns, quotient, cohort.history, last_steps)
            table.changed = None
        elif overdue := behind.overdue(len(first)):
            table.before_write(overdue[0])
            _native.catch_up(self._lagging(behind), *overdue)
        cohort.lags.append(behind)
        return behind

    def _advance(self, cohorts: Sequence[_Cohort]) -> None:
        """Appends each cohort's step to its history, or to a copy if other tables share that."""
        sharing = Counter(table.lag.history for table in set(self._tables.values()) if table.lag)
        for cohort in cohorts:
            history = cohort.history
            if sharing[history] > len(cohort.lags):
                sharing[history] -= len(cohort.lags)
                history = history.copy()
                for behind in cohort.lags:
                    behind.history = history
            history.append(cohort.step)


def _ids_and_values(gradient: Gradient | None, param: Array) -> tuple[NDArray | None, Array]:
    if isinstance(gradient, Rows):
        return gradient.ids, gradient.values
    if gradient is not None:
        return None, gradient
    return _NO_IDS, np.empty((0, *param.shape[1:]), param.dtype)


@functools.lru_cache(maxsize=4096)
def _compile(program: RowProgram) -> _native.Program:
    return _native.Program(program.instructions, program.results)


@functools.lru_cache(maxsize=4096)
def _untouched(program: RowProgram, dtypes: tuple[Any, ...]) -> tuple[Untouched, _native.Program, Quotient]:
    step = zero_gradient_step(program, dtypes)
    return step.untouched, _compile(step.coefficients or RowProgram.of()), step.quotient
