"""What a front end hands a shard to run on its store. Both kinds travel to servers by pickle."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from splitstep._spec.arrays import Gradients, NDArray
from splitstep._tables.store import Store

# Combines one shard's partial results with those of all the others, each by the NumPy ufunc named for it.
# Every shard calls it equally often in an update.
Reduce = Callable[[Sequence[NDArray], Sequence[str]], Sequence[NDArray]]


class UpdateRule(Protocol):
    """One shard's part of an optimizer. All that it must remember between updates is in the store."""

    def apply(self, store: Store, gradients: Gradients, arguments: Any, reduce: Reduce) -> None:
        """Updates `store` with the job's gradient, whose memory may be reused once this returns.

        A keyed table's comes by key: see `admit` and `end_step` in `keyed.access`.
        """


class Initializer(Protocol):
    """Makes the start values of some of a shard's partitions."""

    def fill(self, store: Store) -> None: ...
