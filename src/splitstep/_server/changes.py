"""The servers' side of Geo: adding trainers' changes, and knowing which rows each trainer lacks."""

import numpy as np

from splitstep._spec.arrays import Gradient, Gradients, NDArray, Rows
from splitstep._tables.rows import put_rows, row_numbers, take_rows
from splitstep._tables.store import Store


class ChangeLog:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._whole_at: dict[int, int] = {}  # The version at which a param last changed whole.
        self._rows_at: dict[int, NDArray] = {}

    def add(self, changes: Gradients, version: int) -> None:
        """Changes may be of a wider dtype than their params."""
        for param, change in changes.items():
            array = self._store.writable(param)
            if isinstance(change, Rows):
                total = take_rows(array, change.ids) + change.values
                put_rows(array, change.ids, total.astype(array.dtype, copy=False))
                if param not in self._rows_at:
                    self._rows_at[param] = np.zeros(len(array), np.int64)
                self._rows_at[param][change.ids] = version
            else:
                array[...] = array + change
                self._whole_at[param] = version

    def since(self, version: int) -> Gradients:
        """The present values of all that changed after `version`."""
        values: dict[int, Gradient] = {
            param: self._store.read(param) for param, at in self._whole_at.items() if at > version
        }
        for param, rows_at in self._rows_at.items():
            if param not in values:
                numbers = row_numbers(np.flatnonzero(rows_at > version), len(rows_at))
                values[param] = Rows(
                    numbers, take_rows(np.asarray(self._store.array(param)), numbers), len(numbers)
                )
        return values
