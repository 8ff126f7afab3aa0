"""Decides which lost processes are replaced. A state machine with no I/O and no clock of its own.

A loss is a death from outside: by a signal, with a node, or at our hands after a freeze. A process that
raises or exits by itself has a bug, which a new one would have too, so that fails the job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from splitstep._cluster.settings import COORDINATOR, Settings
from splitstep._launch.events import Exited, Failed, Finished, JobEvent, Recovered, Unreachable
from splitstep._launch.root_cause import Diagnosis, describe_death

# The coordinator may notice a death before we do, and the exit says more about its cause.
_EXIT_SECONDS = 1.0


@dataclass(frozen=True)
class Replace:
    """An instruction to start a process in place of one that has ended."""

    worker: str
    message: str


@dataclass(frozen=True)
class Resumed:
    """News that the job has gone on with a replacement, this long after the loss."""

    worker: str
    seconds: float


class ReplacementTracker:
    """Stands between one attempt's events and the search for its failure, and takes the losses out."""

    def __init__(self, members: Sequence[Settings], limit: int) -> None:
        self._members = {member.name: member for member in members}
        self._trainers = {member.name for member in members if member.role == "trainer"}
        self._limit = limit
        self._incarnations = dict.fromkeys(self._members, 0)
        self._unreachable_since: dict[str, float] = {}
        self._killed_for: dict[str, str] = {}
        self._ended: set[str] = set()  # They have reported a failure, or exited for good.
        self._finished: set[str] = set()
        self._refusals: dict[str, str] = {}
        self.enabled = limit > 0  # Until the job fails or is told to stop.
        self.lost_at: dict[str, float] = {}  # Of the processes whose replacements have yet to catch up.

    def observe(self, event: JobEvent, now: float) -> JobEvent | Replace | Resumed | None:
        """Return what to do about an event: an instruction, or the event as the job should take it."""
        worker = event.worker
        match event:
            case Finished():
                self._finished.add(worker)
            case Recovered() if event.incarnation == self._incarnations[worker] and worker in self.lost_at:
                return Resumed(worker, now - self.lost_at.pop(worker))
            case Unreachable() if event.incarnation == self._incarnations[worker]:
                self._unreachable_since.setdefault(worker, now)
            case Failed() if self._is_needless(worker):
                return None
            case Failed():
                self._ended.add(worker)
            case Exited():
                return self._of_exit(event, now)
        return event

    def to_kill(self, frozen_seconds: Mapping[str, float], now: float) -> list[str]:
        """Return the processes to end, given those frozen past the deadline. Any left out fail the job."""
        reasons = {
            worker: "the coordinator lost touch with it"
            for worker, since in self._unreachable_since.items()
            if now - since >= _EXIT_SECONDS and not self._is_done(worker)
        } | {
            worker: f"a signal stopped it {seconds:.0f} s ago"
            for worker, seconds in frozen_seconds.items()
            if self._is_done(worker) or self._may_replace(worker)
        }
        doomed = sorted(reasons.keys() - self._ended - self._killed_for.keys()) if self.enabled else []
        self._killed_for |= {worker: reasons[worker] for worker in doomed}
        return doomed

    def explain(self, failure: Diagnosis) -> Diagnosis:
        """Return a job's failure, with the reason why no replacement has mended it."""
        refusal = self._refusals.get(failure.worker)
        return failure if refusal is None else replace(failure, message=f"{failure.message}; {refusal}")

    def _of_exit(self, event: Exited, now: float) -> JobEvent | Replace:
        worker = event.worker
        reason = self._killed_for.pop(worker, None)
        self._unreachable_since.pop(worker, None)
        is_loss = worker not in self._ended and (event.code < 0 or event.lost is not None)
        if is_loss and event.lost is None and reason is not None:
            event = Exited(worker, 1, lost=reason)
        if (is_loss and worker in self._finished) or self._is_needless(worker):
            event = Exited(worker, 0)
        elif is_loss and self._may_replace(worker):
            self._incarnations[worker] += 1
            self.lost_at.setdefault(worker, now)
            count = f"{sum(self._incarnations.values())} of {self._limit}"
            return Replace(worker, f"{describe_death(event).message}; replacing it ({count})")
        elif self.enabled and event.code == 0 and {worker} < self._trainers and worker not in self._finished:
            # The other trainers would wait for its replacement for ever.
            event = Exited(worker, 1, lost="it exited before the job's end, as by os._exit(0)")
        self._ended.add(worker)
        return event

    def _is_done(self, worker: str) -> bool:
        return worker in self._finished or self._is_needless(worker)

    def _is_needless(self, worker: str) -> bool:
        """Return whether this is a server or coordinator whose trainers have all finished."""
        return self._limit > 0 and worker not in self._trainers and self._finished >= self._trainers

    def _may_replace(self, worker: str) -> bool:
        if not self.enabled:
            return False
        if worker == COORDINATOR:
            self._refusals[worker] = "the coordinator cannot be replaced"
        elif worker not in self._trainers and self._members[worker].copies == 1:
            self._refusals[worker] = "a server can be replaced only with --server-copies 2"
        elif sum(self._incarnations.values()) == self._limit:
            self._refusals[worker] = f"--max-replacements {self._limit} is used up"
        else:
            return True
        self.enabled = False
        return False
