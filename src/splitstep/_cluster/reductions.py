"""The all-reduce among a model's shards in the middle of a commit: a state machine with no I/O."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from splitstep._cluster.errors import JobError
from splitstep._spec.arrays import NDArray
from splitstep._spec.messages import Partials

Totals = list[NDArray] | JobError


@dataclass
class _Stage:
    posted: dict[int, Sequence[NDArray]] = field(default_factory=dict)
    totals: Future[Totals] = field(default_factory=Future)


class Reductions:
    """Combines partials in shard order. A repeat is answered as the first was.

    Repeats are common: every trainer posts for the shard of which they all have a replica.
    """

    def __init__(self, kept_versions: int) -> None:
        self._kept_versions = kept_versions
        self._stages: dict[tuple[int, int], _Stage] = {}

    def post(self, partials: Partials) -> tuple[Future[Totals], list[NDArray] | None]:
        """Returns the future of the totals and, if these partials were the last, the value to give it."""
        if (stage := self._stages.get((partials.version, partials.stage))) is None:
            oldest = partials.version - self._kept_versions
            while self._stages and (first := next(iter(self._stages)))[0] < oldest:
                del self._stages[first]
            stage = self._stages[partials.version, partials.stage] = _Stage()
        if partials.shard in stage.posted:
            return stage.totals, None
        stage.posted[partials.shard] = partials.values
        if len(stage.posted) < partials.shards:
            return stage.totals, None
        columns = zip(*(stage.posted[shard] for shard in range(partials.shards)), strict=True)
        pairs = zip(partials.combine, columns, strict=True)
        return stage.totals, [np.asarray(functools.reduce(getattr(np, name), parts)) for name, parts in pairs]

    def absent(self, partials: Partials) -> list[int]:
        """Returns the shards that have yet to post their part of the reduction that `partials` belong to."""
        posted = self._stages.get((partials.version, partials.stage), _Stage()).posted
        return [shard for shard in range(partials.shards) if shard not in posted]

    def unanswered(self) -> list[Future[Totals]]:
        return [stage.totals for stage in self._stages.values() if not stage.totals.done()]
