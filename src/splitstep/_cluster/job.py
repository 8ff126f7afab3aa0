"""The job as users see it."""

import pickle
from typing import TypeVar, final

from splitstep._cluster.batches import split_batch
from splitstep._cluster.context import ProcessContext, current_context

T = TypeVar("T")
GATHER_SECONDS = 1800.0


@final
class Job:
    """The processes that train together. `splitstep.job()` returns the current one."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context

    @property
    def index(self) -> int:
        """This trainer's number, from 0."""
        return self._context.settings.index

    @property
    def trainers(self) -> int:
        return self._context.settings.trainers

    @property
    def servers(self) -> int:
        return self._context.settings.servers

    def shard(self, batch: T) -> T:
        """This trainer's contiguous part of a global batch. The parts' sizes differ by at most one."""
        return split_batch(batch, self.index, self.trainers)

    def all_gather(self, value: T) -> list[T | None]:
        """Every trainer's `value`, in order; `None` for one that is in `join` or has left."""
        if self.trainers == 1:
            return [value]
        # Pickled here, so that a value which cannot travel fails on its own trainer alone.
        values = self._context.gather("all_gather", pickle.dumps(value), GATHER_SECONDS)
        return [None if data is None else pickle.loads(data) for data in values]

    def __repr__(self) -> str:
        return f"Job(index={self.index}, trainers={self.trainers}, servers={self.servers})"


def job() -> Job:
    """The current job. Under plain `python` it has one trainer and no servers."""
    return Job(current_context())
