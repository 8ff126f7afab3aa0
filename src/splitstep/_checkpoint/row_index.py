"""Finds rows by id in the layers of an array: each stripe's whole copy, and the later changes to it.

The ids of the changes are held in one hash table, as far as there is room, so that a long chain costs one
search. Other layers that have ids are searched where they are stored.
"""

from collections.abc import Callable, Sequence
from typing import final

import numpy as np

from splitstep._checkpoint.contents import StoredRows
from splitstep._checkpoint.manifest import Entry
from splitstep._spec.arrays import NDArray
from splitstep._spec.keyed import shard_of
from splitstep._tables import _native

# From a layer's number and some ids, to which of them it has, and at which rows.
Search = Callable[[int, NDArray], tuple[NDArray, NDArray]]


@final
class RowIndex:
    """Tells the newest layer that has each id, and the row there. Threads may share it.

    Attributes:
        held: How many ids it has read into memory, at most `room`.
    """

    def __init__(
        self, entry: Entry, layers: Sequence[StoredRows], ids_of: Callable[[int], NDArray], room: int
    ) -> None:
        """Indexes the layers of each stripe.

        `layers` has each stripe's newest first. `ids_of` reads all the ids of the layer with a number.
        """
        self._entry, self._absent = entry, len(layers)
        changes = [number for number, layer in enumerate(layers) if layer.incremental and layer.rows]
        held = changes[: np.cumsum([layers[number].rows for number in changes]).searchsorted(room, "right")]
        self.held = sum(layers[number].rows for number in held)
        self._searched = {n: layer.stripe for n, layer in enumerate(layers) if layer.ids and n not in held}
        self._whole = np.full(entry.stripes, self._absent, np.min_scalar_type(self._absent))
        for number, layer in enumerate(layers):
            if layer.ids is None:
                self._whole[layer.stripe] = number
        self._slots = _native.KeyMap(1, None, None, self.held, 0) if held else None
        self._numbers, self._rows = np.empty(self.held, self._whole.dtype), np.empty(self.held, np.uint32)
        for number in reversed(held):
            assert self._slots is not None
            ids = ids_of(number)
            slots, admitted = np.zeros((2, len(ids)), np.int32)
            self._slots.touch(ids, np.ones(len(ids), np.uint32), 1, slots, admitted)
            self._numbers[slots], self._rows[slots] = number, np.arange(len(ids))

    def locate(self, ids: NDArray, search: Search) -> tuple[NDArray, NDArray]:
        """Returns each `int64` id's layer and row. A key that no layer has gets the count of layers."""
        count = self._entry.stripes
        rows = ids // count
        stripes = shard_of(ids, count) if self._entry.keyed else ids - rows * count
        numbers, settled = self._whole.take(stripes), np.zeros(len(ids), bool)
        if self._slots is not None:
            slots, missing = np.empty((2, len(ids)), np.int32)
            settled = ~settled
            settled[missing[: self._slots.find(ids, slots, missing)]] = False
            numbers = np.where(settled, self._numbers.take(slots), numbers)
            rows = np.where(settled, self._rows.take(slots), rows)
        for number, stripe in self._searched.items():
            places = np.flatnonzero((stripes == stripe) & ~settled)
            here, found = search(number, ids[places])
            places = places[here]
            numbers[places], rows[places], settled[places] = number, found[here], True
        return numbers, rows
