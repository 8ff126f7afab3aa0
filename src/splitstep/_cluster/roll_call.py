"""How trainers agree on what the job does next: a state machine with no I/O.

Every collective act starts with a roll call, which closes once every trainer has answered. A trainer
with nothing to do answers with an idle act, learns what the others do, and answers again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from splitstep._cluster.errors import JobError
from splitstep._cluster.settings import trainer_name

# When all are idle, the first of these that someone waits in returns. The others go on waiting.
IDLE_KINDS = ("join", "close", "exit")


@dataclass(frozen=True)
class Act:
    """Something that trainers do together."""

    kind: str
    owner: int | None = None  # Which Trainer of the script, by order of construction.
    urgent: bool = False  # It goes before whatever the others came for.
    tally: Callable[[list[Any]], Any] = list  # What the coordinator makes of the values.
    inner: bool = False  # It is part of another act, which all attend.

    @property
    def idle(self) -> bool:
        return self.kind in IDLE_KINDS

    def __str__(self) -> str:
        return self.kind if self.owner is None else f"{self.kind} (Trainer {self.owner})"


@dataclass(frozen=True)
class Outcome:
    """The act that was chosen, and the tally of the values. One who came for another act gave `None`."""

    act: Act
    tally: Any


class RollCall:
    """The answers so far, and how many asynchronous steps each trainer has made."""

    def __init__(self, trainers: int) -> None:
        self._trainers = trainers
        self._answers: dict[int, tuple[Act, Any]] = {}
        self._steps: Counter[tuple[int, int]] = Counter()

    def answer(self, trainer: int, act: Act, value: Any) -> Outcome | None:
        """Returns the outcome once this was the last answer, and starts the next roll call."""
        if trainer in self._answers:
            raise JobError(
                f"{trainer_name(trainer)} is in {self._answers[trainer][0]} and in {act} at once. Make the "
                "calls that wait for other trainers on one thread; fit() draws its batches on another.",
                trainer_name(trainer),
            )
        self._answers[trainer] = (act, value)
        if len(self._answers) < self._trainers:
            return None
        answers = [self._answers.pop(index) for index in range(self._trainers)]
        chosen = _choose([act for act, _ in answers])
        if not (chosen.urgent or chosen.inner):
            self._steps.clear()  # All stand at the same place in the script, so none is ahead.
        return Outcome(chosen, chosen.tally([value if act == chosen else None for act, value in answers]))

    def absent(self) -> list[int]:
        return [index for index in range(self._trainers) if index not in self._answers]

    def urgent(self) -> Act | None:
        return next((act for act, _ in self._answers.values() if act.urgent), None)

    def count_step(self, trainer: int, owner: int) -> None:
        self._steps[owner, trainer] += 1

    def too_far_behind(self, trainer: int, owner: int, bound: int) -> list[int]:
        """Those more than `bound` steps behind `trainer`. One that has answered is not stepping."""
        least = self._steps[owner, trainer] - bound
        return [index for index in self.absent() if self._steps[owner, index] < least]


def _choose(acts: list[Act]) -> Act:
    if urgent := [act for act in acts if act.urgent]:
        return urgent[0]
    contenders = [index for index, act in enumerate(acts) if not act.idle]
    if not contenders:
        kind = min((act.kind for act in acts), key=IDLE_KINDS.index)
        contenders = [index for index, act in enumerate(acts) if act.kind == kind]
    first = contenders[0]
    for other in contenders:
        if acts[other] != acts[first]:
            raise JobError(
                f"The trainers are out of step: {trainer_name(first)} is in {acts[first]} and "
                f"{trainer_name(other)} in {acts[other]}. All must make the same calls in the same order; "
                "one that runs out of batches calls join() first."
            )
    return acts[first]
