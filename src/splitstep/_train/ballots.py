"""What each trainer says before a synchronous round, and what that adds up to. No I/O."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitstep._spec.arrays import NDArray
from splitstep._train.carried import averaged

# For each param held in the trainers that has a gradient: its rows' count and bound, or None if whole.
Forms = Mapping[int, tuple[int, int] | None]


@dataclass(frozen=True)
class Ballot:
    """A trainer with no weight casts none."""

    weight: float
    sums: bool
    loss: NDArray
    state: Sequence[NDArray]
    optimizer_args: Mapping[str, Any]
    forms: Forms
    witness: Any = None  # The batch and the arguments, for `--verify`.


@dataclass(frozen=True)
class Tally:
    scales: Mapping[int, float]  # Of each member's gradient, in trainer order.
    loss: NDArray
    state: Sequence[NDArray]
    optimizer_args: Mapping[str, Any]
    forms: Mapping[int, Forms]
    witnesses: Sequence[tuple[float, Any]]  # With their weights.


def count_ballots(cast: list[Ballot | None]) -> Tally | None:
    ballots = {trainer: ballot for trainer, ballot in enumerate(cast) if ballot is not None}
    if not ballots:
        return None
    first = ballots[min(ballots)]
    total = math.fsum(ballot.weight for ballot in ballots.values())
    shares = {trainer: ballot.weight / total for trainer, ballot in ballots.items()}
    scales = dict.fromkeys(ballots, 1.0) if first.sums else shares
    loss = sum(scales[trainer] * float(ballot.loss) for trainer, ballot in ballots.items())
    return Tally(
        scales,
        np.array(loss, first.loss.dtype),
        averaged([ballot.state for ballot in ballots.values()], list(shares.values())),
        first.optimizer_args,
        {trainer: ballot.forms for trainer, ballot in ballots.items() if ballot.forms},
        [(ballot.weight, ballot.witness) for ballot in ballots.values() if ballot.witness is not None],
    )
