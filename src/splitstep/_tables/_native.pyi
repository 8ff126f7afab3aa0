"""The row store's kernels, built from `native/`.

An array is taken as a matrix whose rows are its first axis. Every shape, dtype and id is checked before
anything is written: a wrong one raises `TypeError`, `ValueError` or `IndexError`. Arrays that are written
must be contiguous. Most functions take a tuple of jobs, so that many small tables cost one call. They
release the GIL, and give the same bits with any count of threads and any instruction set.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias, final

from splitstep._spec.arrays import Array, NDArray

@final
class Program:
    """A `RowProgram`, compiled for the interpreter."""

    def __init__(
        self, instructions: Sequence[tuple[str, Sequence[int], float]], results: Sequence[int], /
    ) -> None: ...
    def evaluate(self, scalars: Sequence[float], /) -> list[float]:
        """The results, in float64, of a program that uses only scalars and constants."""

@final
class History:
    """The steps that untouched rows have yet to make. `native/history.h` has the method.

    A step is the `coefficients` of `untouched.py`: `A` by rows, `w` and `e`. Threads may share a history
    while none appends to it.
    """

    def __init__(
        self, columns: int, quotient: tuple[int, int] | None, period: int, first: int, /
    ) -> None: ...
    @property
    def first(self) -> int: ...
    @property
    def now(self) -> int: ...
    def copy(self) -> History: ...
    def steps(self) -> bytes:
        """The steps from `first` to `now`, as float64."""

    def admits(self, step: Sequence[float], /) -> bool:
        """Whether rows can make up for this step later, within float32's precision."""

    def append(self, step: Sequence[float], /) -> None: ...
    def replay(self, steps: NDArray, /) -> None:
        """Appends each row of a matrix."""

# The columns, and if their rows lag, the history and each row's last step as uint32.
Table: TypeAlias = tuple[Sequence[Array], History | None, NDArray | None]
_Kind: TypeAlias = Literal["update", "sum", "max"]

def run_programs(
    jobs: tuple[tuple[_Kind, Table, Program, Sequence[float], NDArray | None, Array, bool], ...], /
) -> list[float]:
    """Runs each (kind, table, program, scalars, ids, gradient, all_rows), and returns the reductions.

    Without ids the gradient is whole. With `all_rows`, the other rows take part with a zero gradient. An
    update leaves its rows one step past the history, so that step must be appended next.
    """

def read_caught_up(jobs: tuple[tuple[Table, int, NDArray | None, NDArray], ...], /) -> None:
    """For each (table, column, ids or None for all, out), copies the rows as they would be now."""

def catch_up(table: Table, ids: NDArray | None, until: int, /) -> None:
    """Brings rows to the step `until`, in place. That is now, or the boundary of them all."""

def gather(jobs: tuple[tuple[NDArray, NDArray, NDArray], ...], /) -> None:
    """For each (array, ids, rows), sets `rows[...] = array[ids]`."""

def scatter(jobs: tuple[tuple[NDArray, NDArray, NDArray], ...], /) -> None:
    """For each (array, distinct ids, rows), sets `array[ids] = rows`."""

def sum_segments(jobs: tuple[tuple[Array, NDArray, NDArray], ...], /) -> None:
    """For each (values, segments, out), sets row r of `out` to the sum of `values[segments == r]`.

    If `values` has more axes than `out`, its leading ones are taken as one.
    """

def sum_wholes(jobs: tuple[tuple[Sequence[tuple[float, Array]], NDArray], ...], /) -> None:
    """For each (terms, out), sets `out` to the sum of each term's scale times its values."""

def merge_rows(
    jobs: tuple[tuple[Sequence[tuple[float, NDArray, Array]], int, NDArray, NDArray], ...], /
) -> list[int]:
    """For each (terms, rows, ids, out), sums the terms' (scale, ids, values) by id.

    The distinct ids, all below `rows`, go to the int64 `ids` in ascending order. Returns their counts.
    """

def partition_ids(
    ids: NDArray,
    tables: NDArray,
    distinct: NDArray,
    positions: NDArray,
    /,
    counts: NDArray | None = None,
    unread: NDArray | None = None,
) -> tuple[int, list[int]]:
    """Finds the distinct ids of tables, each an int64 (count of ids, rows, partitions). See `native/ids.h`.

    Returns the position of the first id out of range or -1, and where each partition's ids end.
    """

@final
class Reservation:
    """Addresses for up to `limit` bytes, which take memory only as they are written."""

    def __init__(self, limit: int, /) -> None: ...
    def grow(self, nbytes: int, /) -> NDArray:
        """The first bytes, which never move. Raises `MemoryError` if they cannot be had."""

@final
class KeySnapshot: ...

@final
class KeyMap:
    """The slots, counts and ages of a keyed table's keys. `native/key_map.h` describes the methods."""

    def __init__(
        self, admit: int, expire: int | None, padding: int | None, most_keys: int, step: int, /
    ) -> None: ...
    def find(self, keys: NDArray, slots: NDArray, missing: NDArray, /) -> int: ...
    def touch(
        self, keys: NDArray, counts: NDArray, step: int, slots: NDArray, admitted: NDArray, /
    ) -> int: ...
    def advance(self, step: int, /) -> None: ...
    def load(self, entries: NDArray, candidates: bool, slots: NDArray, /) -> None: ...
    def snapshot(self, candidates: bool, /) -> KeySnapshot: ...
    def read(self, candidates: bool, snapshot: KeySnapshot, since: int, changed: NDArray, /) -> NDArray: ...
    def stats(self) -> tuple[int, int, int, int, int, int]: ...

def draw_start_values(seed: int, mean: float, std: float, keys: NDArray, out: NDArray, /) -> None:
    """Fills the float32 `out` with a row of normal draws for each key."""

def threads() -> int: ...
def set_threads(threads: int, /) -> None: ...
def use_openmp(use: bool, /) -> bool:
    """Has this thread's calls run on its OpenMP team, if a runtime is loaded. Returns whether they will."""

def instruction_sets() -> int:
    """How many instruction sets this processor can run the kernels with. The last is the default."""

def set_instruction_set(level: int, /) -> None: ...
