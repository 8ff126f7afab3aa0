"""Exact catch-up: a table's untouched rows lag behind, and make up their missed steps when next used.

A row is stored as its last update left it. Reads catch up a copy, because writing it back would round, and
so change the bits of later steps. A table's history depends on its updates alone, not on its partitions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splitstep._spec.arrays import NDArray
from splitstep._tables import _native

# A history holds at most three periods of steps. The bits of caught-up rows depend on it, so checkpoints do.
PERIOD = 1 << 14

Quotient = tuple[int, int] | None


class SavedHistory(NamedTuple):
    """A `History` as plain data: a row of `steps` for each step from `first` on."""

    quotient: Quotient
    first: int
    steps: NDArray

    @property
    def now(self) -> int:
        return self.first + len(self.steps)

    def replay(self) -> _native.History:
        """Rebuilds the `History`. Raises `ValueError` if no store could have saved it."""
        history = _native.History(math.isqrt(self.steps.shape[1] - 2), self.quotient, PERIOD, self.first)
        history.replay(self.steps)
        return history


def caught_up(
    history: _native.History, columns: Sequence[NDArray], last_steps: NDArray, column: int = 0
) -> NDArray:
    """Returns the present values of one column of some rows, from all their columns as they were stored."""
    out = np.empty(columns[column].shape, columns[column].dtype)
    _native.read_caught_up((((columns, history, last_steps), column, None, out),))
    return out


@dataclass(slots=True)
class Lag:
    """How far the rows of one table's columns are behind. Tables that make the same steps share a history."""

    columns: tuple[int, ...]
    quotient: Quotient
    history: _native.History
    last_steps: NDArray  # The low 32 bits of each row's step. There may be more than there are rows.
    _hand: int = 0  # The rows before it no longer need the history's oldest period.

    def saved_history(self) -> SavedHistory:
        steps = np.frombuffer(self.history.steps()).reshape(-1, len(self.columns) ** 2 + 2)
        return SavedHistory(self.quotient, self.history.first, steps)

    def overdue(self, rows: int) -> tuple[NDArray, int] | None:
        """Returns the rows to write back before the next step, if any, and the step to bring them to.

        A hand passes over all `rows` during the last period in which the history has their steps.
        """
        first, now = self.history.first, self.history.now
        if (elapsed := now - first - 2 * PERIOD + 1) <= 0:
            return None
        start, stop = self._hand, -(-rows * elapsed // PERIOD)
        self._hand = stop if elapsed < PERIOD else 0
        ids = np.flatnonzero(self.last_steps[start:stop] - np.uint32(first % 2**32) < PERIOD)
        return (ids + start, first + 2 * PERIOD) if len(ids) else None
