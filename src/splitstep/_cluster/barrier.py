"""How trainers agree on what the job does next: a state machine with no I/O.

Every collective op begins with a barrier, which opens once every trainer has arrived. A trainer with nothing
to do arrives with an idle op, learns what the others do, takes part, and arrives again.
"""

from collections import Counter
from collections.abc import Container
from typing import Any

from splitstep._cluster.errors import JobError
from splitstep._cluster.settings import trainer_name
from splitstep._spec.messages import CollectiveOp

# When all are idle, the first of these that someone waits in returns. The others go on waiting.
IDLE_KINDS = ("join", "close", "exit")


class Barrier:
    """The trainers that have arrived, and how many asynchronous steps each has made."""

    def __init__(self, trainers: int) -> None:
        self._trainers = trainers
        self._arrivals: dict[int, tuple[CollectiveOp, Any]] = {}
        self._steps: Counter[tuple[int, int]] = Counter()

    def arrive(self, rank: int, op: CollectiveOp, value: Any) -> tuple[CollectiveOp, list[Any]] | None:
        """Once all have arrived, returns the chosen op and each trainer's value for it."""
        if rank in self._arrivals:
            raise JobError(
                f"{trainer_name(rank)} is in {self._arrivals[rank][0]} and in {op} at once. Make the calls "
                "that wait for other trainers on one thread.",
                trainer_name(rank),
            )
        self._arrivals[rank] = (op, value)
        if len(self._arrivals) < self._trainers:
            return None
        arrivals = [self._arrivals[rank] for rank in range(self._trainers)]
        chosen = _choose([op for op, _ in arrivals])
        return chosen, [value if op == chosen else None for op, value in arrivals]

    def open(self, chosen: CollectiveOp) -> None:
        """Releases all the trainers from the barrier, once the chosen op has been carried out."""
        self._arrivals.clear()
        if not (chosen.urgent or chosen.inner):
            self._steps.clear()  # All stand at the same place in the script, so none is ahead.

    def withdraw(self, rank: int) -> None:
        """Takes back one trainer's arrival."""
        self._arrivals.pop(rank, None)

    def level(self, rank: int, away: Container[int]) -> None:
        """Forgives a trainer the steps that the others have made in its absence."""
        idle = {rank, *(other for other, (op, _) in self._arrivals.items() if op.kind in IDLE_KINDS)}
        others = [other for other in range(self._trainers) if other not in idle and other not in away]
        for model in {model for model, _ in self._steps}:
            slowest = min((self._steps[model, other] for other in others), default=0)
            self._steps[model, rank] = max(self._steps[model, rank], slowest)

    def absent(self) -> list[int]:
        return [rank for rank in range(self._trainers) if rank not in self._arrivals]

    def joined(self) -> set[int]:
        return {rank for rank, (op, _) in self._arrivals.items() if op.kind == "join"}

    def op_of(self, rank: int) -> CollectiveOp:
        return self._arrivals[rank][0]

    def urgent(self) -> CollectiveOp | None:
        return next((op for op, _ in self._arrivals.values() if op.urgent), None)

    def count_step(self, model: int, rank: int) -> None:
        self._steps[model, rank] += 1

    def stepping(self, model: int, away: Container[int] = ()) -> dict[int, int]:
        """The steps of each trainer that may hold others back. One that has arrived is not stepping."""
        return {rank: self._steps[model, rank] for rank in self.absent() if rank not in away}


def _choose(ops: list[CollectiveOp]) -> CollectiveOp:
    if urgent := [op for op in ops if op.urgent]:
        return urgent[0]
    contenders = [rank for rank, op in enumerate(ops) if op.kind not in IDLE_KINDS]
    if not contenders:
        kind = min((op.kind for op in ops), key=IDLE_KINDS.index)
        contenders = [rank for rank, op in enumerate(ops) if op.kind == kind]
    first = contenders[0]
    for other in contenders[1:]:
        if ops[other] != ops[first]:
            raise JobError(
                f"The trainers are out of step: {trainer_name(first)} is in {ops[first]} and "
                f"{trainer_name(other)} in {ops[other]}. All must make the same calls in the same order; "
                "one that runs out of batches calls join() first."
            )
    return ops[first]
