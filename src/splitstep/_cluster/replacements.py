"""The coordinator's rules for replacements: whom to wait for, and whether one is in step. It has no I/O."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal

from splitstep._cluster.barrier import Barrier
from splitstep._cluster.errors import JobError, out_of_step
from splitstep._cluster.journal import Journal, Note
from splitstep._cluster.membership import Membership
from splitstep._cluster.settings import trainer_name
from splitstep._cluster.transport import JOIN_SECONDS
from splitstep._spec.messages import CollectiveOp


class Replacements:
    """Keeps the trainers' journals, and refuses the ops by which a replacement would change the numbers.

    Attributes:
        excused: The ranks whose present wait has spanned a loss or a return, and so is to begin anew.
    """

    def __init__(self, trainers: int, members: Membership, barrier: Barrier) -> None:
        self.journals = [Journal() for _ in range(trainers)]
        self.excused: set[int] = set()
        self._members = members
        self._barrier = barrier
        self._torn: set[int | None] = set()  # The models whose values an op has begun to overwrite.
        self._all_stepped: set[int | None] = set()  # Those in whose last step no trainer was in `join`.
        self._waited: dict[int, float] = {}  # By rank: the seconds for which it has waited for a start.

    def restart_waits(self) -> None:
        """Takes note of a loss or a return, which may have held up any trainer."""
        self._waited.clear()
        self.excused = set(range(len(self.journals)))

    def judge(
        self, rank: int, late: Collection[int], timeout: float | None
    ) -> Literal["wait", "replace", "fail"]:
        """What to do about the late trainers, now that this one's wait for them has run out."""
        members = self._members
        if not members.settled or rank in self.excused:
            self.excused.discard(rank)
            return "wait"
        if any(other in members.returning or trainer_name(other) not in members.addresses for other in late):
            # Starting takes longer than a step.
            self._waited[rank] = self._waited.get(rank, 0) + (timeout or math.inf)
            return "wait" if self._waited[rank] < JOIN_SECONDS else "fail"
        return "replace"

    def arrived(self, rank: int, op: CollectiveOp, note: Note) -> None:
        """Takes note of what a trainer has come to the barrier for."""
        if op.kind == "join":
            self.journals[rank].upcoming = "join"
        if note.site is not None:
            call = note.site, note.ends_with or op
            if self.journals[rank].forget(*call):
                for journal in self.journals:  # The call is in a loop, so its first result is out of date.
                    journal.forget(*call)

    def objection(self, op: CollectiveOp, notes: Mapping[int, Note | None]) -> JobError | None:
        """The error for an op that must not be carried out. `notes` are those of all who are there."""
        if op.inner:
            return None
        returning = self._members.returning
        if op.model in self._torn and not op.overwrites:
            return out_of_step(trainer_name(min(returning or notes)), "it skips a restore that broke off.")
        if op.overwrites and op.model not in self._torn:
            askers = {rank for rank in notes if self._barrier.op_of(rank) == op}
            if askers <= returning and len(askers) < len(notes):
                why = "it alone calls restore, which would undo the others' steps."
                return out_of_step(trainer_name(min(askers)), why)
        doubtful = {rank for rank, note in notes.items() if note is not None and note.doubtful}
        return self._doubt_of_join(op, doubtful) if doubtful and op.kind == "step" else None

    def chosen(self, op: CollectiveOp) -> None:
        """Takes note of the op for which the barrier opens."""
        if op.overwrites:
            (self._torn.discard if op.inner else self._torn.add)(op.model)
        elif op.kind == "step":
            (self._all_stepped.discard if self._barrier.joined() else self._all_stepped.add)(op.model)

    def record(self, rank: int, note: Note | None, op: CollectiveOp, result: Any) -> None:
        """Journals a trainer's part in an op."""
        if note is not None:
            self.journals[rank].write(note, op, result)

    def _doubt_of_join(self, step: CollectiveOp, doubtful: set[int]) -> JobError | None:
        """Refuses a step that a replacement may be making when the lost trainer would not, or leaving out."""
        joined = self._barrier.joined()
        others_have_joined = joined and len(joined | doubtful) == len(self.journals)
        if ranks := doubtful if others_have_joined and step.model in self._all_stepped else doubtful & joined:
            return out_of_step(trainer_name(min(ranks)), "it may have skipped a join, or repeated one.")
        return None
