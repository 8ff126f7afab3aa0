"""One shard's keys of a keyed table: each one's slot, count and age, and the memory for their rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splitstep._spec.arrays import ArraySpec, NDArray
from splitstep._spec.keyed import KEY_BYTES, MOST_COUNTED, KeyedSpec
from splitstep._tables import _native
from splitstep._tables.keyed.memory import GrowthBudget

# As in native/key_index.h and native/aging_keys.h.
_ENTRY = np.dtype([("key", np.int64), ("last_seen", np.int32), ("count", np.uint32)])
_RECORD = np.dtype([*_ENTRY.descr, ("slot", np.int64)])


class KeyCounts(NamedTuple):
    """How many keys have a row or wait for one, and how many rows have been admitted and have expired."""

    rows: int
    candidates: int
    admissions: int
    expiries: int


@dataclass(frozen=True)
class KeySnapshot:
    """Some keys as they were at one step. Commits may go on while it is read."""

    _map: _native.KeyMap
    _candidates: bool
    _snapshot: _native.KeySnapshot

    def read(self, since: int | None = None, changed: NDArray | None = None) -> NDArray:
        """Returns records of `key`, `last_seen`, `count` and `slot`, sorted by key. Call it only once.

        With `since`, it has only the keys looked up in that step or later, and those in the slots `changed`.
        """
        slots = np.empty(0, np.int32) if changed is None else changed
        earliest = -(2**63) if since is None else since
        return self._map.read(self._candidates, self._snapshot, earliest, slots).view(_RECORD)


class KeyedTable:
    """Admits and expires keys, by step. A key that has occurred too seldom to have a row is a *candidate*.

    Attributes:
        columns: By number, the arrays with a row for each slot: the param, and then optimizer state.
        step: The step count that the table has reached.
        tracked_at: Its step at the last snapshot that changes count from.
        earlier: The counts of the table that it is a copy of, whose admissions and expiries it adds to.
        slots: Every slot that was ever used is below this.
        most_slots: How many the table can ever have.
        last_drawn: The keys with no row that were last read, and their start values.
        nbytes: The memory that its keys, rows and optimizer state take.
    """

    def __init__(
        self, spec: KeyedSpec, columns: Mapping[int, ArraySpec], step: int, budget: GrowthBudget
    ) -> None:
        self.spec = spec
        self.columns = columns
        self.step = step
        self.tracked_at: int | None = None
        self.earlier = KeyCounts(0, 0, 0, 0)
        self.slots = 0
        self._row_bytes = sum(map(_row_bytes, columns.values()))
        self.budget = budget
        self.most_slots = budget.most_keys(self._row_bytes)
        self._map = _native.KeyMap(spec.admit, spec.expire, spec.padding, self.most_slots, step)
        self._memory = {n: _native.Reservation(self.most_slots * _row_bytes(a)) for n, a in columns.items()}
        self._last_found: NDArray = np.empty(0, np.int32)
        self.last_drawn: tuple[NDArray, NDArray] | None = None
        self.nbytes = 0

    @property
    def counts(self) -> KeyCounts:
        rows, candidates, admissions, expiries = self._map.stats()[:4]
        return KeyCounts(
            rows, candidates, self.earlier.admissions + admissions, self.earlier.expiries + expiries
        )

    def arrays(self, slots: int) -> dict[int, NDArray]:
        """Returns the first rows of each column's memory, which grows in place."""
        return {
            number: self._memory[number]
            .grow(slots * _row_bytes(array))
            .view(array.dtype)
            .reshape(slots, *array.shape[1:])
            for number, array in self.columns.items()
        }

    def find(self, keys: NDArray) -> tuple[NDArray, NDArray]:
        """Returns each key's slot, and the positions of those that have none. Their slot is given as 0."""
        slots, missing = np.empty((2, len(keys)), np.int32)
        self._last_found = slots
        return slots, missing[: self._map.find(keys, slots, missing)]

    def touch(self, keys: NDArray, counts: NDArray) -> tuple[NDArray, NDArray]:
        """Counts distinct keys in the next step. Returns their slots or -1, and where the admitted are."""
        if self.step >= MOST_COUNTED:
            raise OverflowError(f"The keyed table {self.spec.path} counts at most {MOST_COUNTED:,} steps.")
        slots, admitted = np.empty((2, len(keys)), np.int32)
        slots[:] = self._last_found if len(self._last_found) == len(keys) else -1  # Often of the same keys.
        self._require_room(len(keys))
        admissions = self._map.touch(keys, counts, self.step + 1, slots, admitted)
        self._measure()
        return slots, admitted[:admissions]

    def advance(self, step: int) -> None:
        """Moves on to `step`, at which keys may expire."""
        self._map.advance(step)
        self.step = step

    def load(self, keys: NDArray, last_seen: NDArray, counts: NDArray, candidates: bool = False) -> NDArray:
        """Sets distinct keys' ages and counts. Load all the rows before any candidates.

        Returns:
            The keys' slots, with -1 for the padding, for expired keys, and for candidates that have a row.
        """
        entries, slots = np.empty(len(keys), _ENTRY), np.empty(len(keys), np.int32)
        entries["key"], entries["last_seen"], entries["count"] = keys, last_seen, counts
        self._require_room(len(keys))
        self._map.load(entries, candidates, slots)
        self._measure()
        return slots

    def snapshot(self, candidates: bool = False) -> KeySnapshot:
        """The keys with a row, or the candidates, as they are now."""
        return KeySnapshot(self._map, candidates, self._map.snapshot(candidates))

    def _require_room(self, keys: int) -> None:
        self.budget.require(keys * (self._row_bytes + KEY_BYTES))

    def _measure(self) -> None:
        self.slots, index_bytes = self._map.stats()[4:]
        before, self.nbytes = self.nbytes, self.slots * self._row_bytes + index_bytes
        self.budget.spend(self.nbytes - before)


def _row_bytes(array: ArraySpec) -> int:
    return array.row_size * array.dtype.itemsize
