"""Copy-on-write snapshots, which let a save go on while training does."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from splitstep._spec.arrays import NDArray
from splitstep._tables import _native
from splitstep._tables.lag import SavedHistory

LAST_STEPS = -1  # In place of an array's number: each row's last step, if the rows lag.


class SavedLag(NamedTuple):
    """The arrays of a snapshot whose rows lag, with the param first, and the steps that they have missed."""

    columns: tuple[int, ...]
    history: SavedHistory


class Snapshot:
    """Arrays that have the same rows, such as a table and its optimizer state, as they were stored.

    It copies a row just before the store changes it. Any thread may read it, without the shard's lock. An
    array with no axes reads as one row.
    """

    def __init__(self, arrays: Mapping[int, NDArray], lag: SavedLag | None, changed: NDArray | None) -> None:
        self._arrays = {number: np.atleast_1d(array) for number, array in arrays.items()}
        self.numbers = tuple(number for number in arrays if number != LAST_STEPS)
        self.rows = len(self._arrays[self.numbers[0]])
        self.lag = lag
        self._changed = changed
        self._lock = threading.Lock()
        self._shared = True  # Whether the store may still write to `_arrays`.
        self._copies: dict[int, NDArray] = {}
        self._places = np.empty(0, np.uint32)  # Of each row among the copies, from 1. Others have 0.
        self._copied = 0

    def changed(self) -> NDArray | None:
        """The ids of the rows written since the last tracked snapshot, ascending, or `None` for all."""
        return None if self._changed is None else np.flatnonzero(self._changed[: self.rows])

    def read(self, number: int, rows: slice | NDArray = slice(None)) -> NDArray:
        """A copy of a range of an array's rows, or of the rows with these ids."""
        while True:
            arrays = self._arrays
            values = arrays[number][rows].copy() if isinstance(rows, slice) else arrays[number].take(rows, 0)
            # Whatever the store wrote during that copy, it had preserved before.
            with self._lock:
                if arrays is not self._arrays:
                    continue
                if self._copied:
                    self._undo(number, rows, values)
                return values

    def close(self) -> None:
        """Frees the copies, and spares the store further ones. Dropping the snapshot does that too."""
        with self._lock:
            self._arrays, self._copies, self._copied, self._shared = {}, {}, 0, False

    def preserve(self, ids: NDArray | None) -> bool:
        """Copies the rows that the store is about to write, or all. Returns whether it must go on asking."""
        with self._lock:
            if self._shared and ids is None:
                self._detach()
            elif self._shared and ids is not None:
                self._copy(ids[(ids >= 0) & (ids < self.rows)])
            return self._shared

    def _copy(self, ids: NDArray) -> None:
        if not self._copies:  # These take memory only as they are written.
            self._places = np.zeros(self.rows, np.min_scalar_type(self.rows))
            self._copies = {number: np.empty(a.shape, a.dtype) for number, a in self._arrays.items()}
        ids = ids[self._places[ids] == 0]
        start, stop = self._copied, self._copied + len(ids)
        _native.gather(tuple((a, ids, self._copies[n][start:stop]) for n, a in self._arrays.items()))
        self._places[ids] = np.arange(start + 1, stop + 1)
        self._copied = stop

    def _detach(self) -> None:
        arrays = {number: array.copy() for number, array in self._arrays.items()}
        for number, values in arrays.items() if self._copied else ():
            self._undo(number, slice(None), values)
        self._arrays, self._copies, self._copied, self._shared = arrays, {}, 0, False

    def _undo(self, number: int, rows: slice | NDArray, values: NDArray) -> None:
        places = self._places[rows]
        copied = np.flatnonzero(places)
        values[copied] = self._copies[number].take(places[copied] - 1, 0)
