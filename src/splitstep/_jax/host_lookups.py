"""Does a CPU trainer's plain look-ups outside XLA, whose gather and scatter take several times as long.

The function is handed a row for each id, in order, and its gradient comes back in that form.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from splitstep._jax.transpiler.loss.tables import Lookups
from splitstep._spec.arrays import Array, ArraySpec, Scratch
from splitstep._spec.model import ModelSpec
from splitstep._tables import _native
from splitstep._tables.ids import UniqueIds

_LARGEST = 64 << 20  # bytes; XLA may pool a table's rows as it reads them, and so never hold them all


class HostLookups:
    """The look-ups of one trace that the row store's kernels do. With `enabled` false there are none.

    Attributes:
        tables: By param, where its ids lie among those of all the tables.
    """

    def __init__(self, lookups: Lookups, model: ModelSpec, enabled: bool) -> None:
        self._specs = model.params
        starts = itertools.accumulate((table.count for table in lookups.tables), initial=0)
        self.tables = {
            table.leaf: slice(start, start + table.count)
            for table, start in zip(lookups.tables, starts, strict=False)
            if enabled and table.plain and _suits(model.params[table.leaf], table.count)
        }

    def gather(self, params: Mapping[int, Array], ids: UniqueIds, scratch: Scratch) -> dict[int, Array]:
        """Return a row for each id of each table, from its buffer of distinct rows in `params`."""
        rows = {
            param: scratch.rows(("by id", param), self._specs[param], span.stop - span.start)
            for param, span in self.tables.items()
        }
        _native.gather(tuple([(params[p], ids.positions[self.tables[p]], out) for p, out in rows.items()]))
        return rows

    def sum(self, gradients: Mapping[int, Array], ids: UniqueIds, scratch: Scratch) -> dict[int, Array]:
        """Return each table's gradient by distinct row, from that by id. It waits for JAX."""
        counts = ids.counts
        sums = {
            param: scratch.rows(("sum", param), self._specs[param], ids.capacities[param])
            for param in self.tables.keys() & gradients.keys()
        }
        # An id that reads no row has a zero gradient and the position 0, even if no id reads any.
        jobs = [
            (np.asarray(gradients[param]), ids.positions[self.tables[param]], out[: counts[param] or 1])
            for param, out in sums.items()
        ]
        _native.sum_segments(tuple(jobs))
        return sums


def _suits(table: ArraySpec, count: int) -> bool:
    """Whether the row store's kernels should do a table's look-ups.

    Not those of a half-precision table, whose gradient would be rounded for each id, not once.
    """
    return (
        table.dtype in (np.float32, np.float64)
        and 0 < count * table.row_size * table.dtype.itemsize <= _LARGEST
    )
