"""When a shard's round closes, and when a stage's partials are all in: state machines with no I/O."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from splitstep._spec.arrays import NDArray

T = TypeVar("T")


class Round(Generic[T]):
    """Collects one push from each member."""

    def __init__(self) -> None:
        self._pushes: dict[int, T] = {}
        self._members: Sequence[int] = ()

    def add(self, trainer: int, members: Sequence[int], push: T) -> list[T] | None:
        """Returns the pushes in trainer order once this was the last, and starts the next round."""
        self._members = members
        self._pushes[trainer] = push
        if self.absent():
            return None
        self._members = ()
        return [self._pushes.pop(member) for member in sorted(members)]

    def absent(self) -> list[int]:
        return [member for member in self._members if member not in self._pushes]


@dataclass(frozen=True)
class Partials:
    """One shard's part of the reductions of one stage of one round."""

    version: int
    stage: int
    shard: int
    shards: int
    values: list[NDArray]
    combine: tuple[str, ...]


class Reductions:
    """Combines partials in shard order. Every trainer may post for the shard that they all have."""

    def __init__(self) -> None:
        self._posted: dict[tuple[int, int], dict[int, list[NDArray]]] = {}

    def post(self, partials: Partials) -> None:
        # A roll call lies between rounds, so no trainer is more than one behind.
        self._posted = {key: posted for key, posted in self._posted.items() if key[0] >= partials.version - 1}
        posted = self._posted.setdefault((partials.version, partials.stage), {})
        posted.setdefault(partials.shard, partials.values)

    def absent(self, partials: Partials) -> list[int]:
        posted = self._posted[partials.version, partials.stage]
        return [shard for shard in range(partials.shards) if shard not in posted]

    def totals(self, partials: Partials) -> list[NDArray]:
        posted = self._posted[partials.version, partials.stage]
        return [
            np.asarray(functools.reduce(getattr(np, name), [posted[s][i] for s in range(partials.shards)]))
            for i, name in enumerate(partials.combine)
        ]
