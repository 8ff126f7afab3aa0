"""Decides which process failed first. A state machine with no I/O and no clock of its own.

When one process fails the others follow, and news of them may arrive first. So evidence is ranked:
a process killed from outside, then one with an error of its own, then one that is frozen, and last
the word of a survivor. Time only breaks ties.
"""

import signal
from dataclasses import dataclass
from enum import IntEnum

from splitstep._cluster.settings import COORDINATOR
from splitstep._launch.events import Exited, Failed, Frozen, JobEvent

# How long better evidence is awaited after a process's own error, and after a survivor's.
_SETTLE_SECONDS = 0.3
_HEARSAY_SECONDS = 3.0


@dataclass(frozen=True)
class Diagnosis:
    """Why a job failed. ``worker`` is at fault, and ``traceback`` comes from ``witness``."""

    worker: str
    code: int
    message: str
    traceback: str = ""
    witness: str = ""


class _Evidence(IntEnum):
    """The kinds of evidence that a process is at fault, strongest first."""

    KILLED = 0
    OWN_ERROR = 1
    ABORTED = 2
    HEARSAY = 3


class RootCause:
    """Gathers the evidence of one attempt's failure, and names its cause."""

    def __init__(self, workers: int, freeze_timeout: float) -> None:
        self._workers = workers
        self._freeze_timeout = freeze_timeout
        self._failures: dict[str, tuple[_Evidence, Diagnosis]] = {}
        self._first_failure = 0.0
        self.frozen_since: dict[str, float] = {}

    @property
    def failed(self) -> frozenset[str]:
        return frozenset(self._failures)

    def observe(self, event: JobEvent, now: float) -> None:
        worker = event.worker
        if not self._failures:
            self._first_failure = now
        match event:
            case Frozen(is_frozen=True):
                self.frozen_since.setdefault(worker, now)
            case Frozen():
                self.frozen_since.pop(worker, None)
            case Failed():
                self._failures.setdefault(worker, _of_exception(event))
            case Exited():
                self.frozen_since.pop(worker, None)
                if event.code:
                    self._failures.setdefault(worker, _of_exit(event))

    def forgive(self, code: int) -> None:
        """Drop the failures with this exit code, which turns out to have been asked for."""
        self._failures = {worker: entry for worker, entry in self._failures.items() if entry[1].code != code}

    def overdue_freezes(self, now: float) -> dict[str, float]:
        """Return the processes that have been frozen for too long, with the seconds."""
        seconds = {worker: now - since for worker, since in self.frozen_since.items()}
        return {worker: span for worker, span in seconds.items() if span >= self._freeze_timeout}

    def verdict(self, now: float, *, final: bool = False) -> Diagnosis | None:
        """Return the cause of the job's failure, once it is clear. ``final``: no more news will come."""
        frozen = next(iter(self.frozen_since), None)
        if not self._failures:
            if frozen in self.overdue_freezes(now):
                return self._of_freeze(frozen, now)
            return None
        evidence, failure = self._failures[min(self._failures, key=self._rank)]
        if evidence >= _Evidence.ABORTED and frozen is not None:
            return self._of_freeze(frozen, now)
        patience = {_Evidence.KILLED: 0.0, _Evidence.HEARSAY: _HEARSAY_SECONDS}.get(evidence, _SETTLE_SECONDS)
        if final or len(self._failures) == self._workers or now - self._first_failure >= patience:
            return failure
        return None

    def _rank(self, reporter: str) -> tuple[_Evidence, bool, bool]:
        """Order the reports: a process's own before those of its witnesses, and the coordinator's last."""
        evidence, failure = self._failures[reporter]
        second_hand = failure.worker != reporter and failure.worker in self._failures
        return evidence, second_hand, reporter == COORDINATOR

    def _of_freeze(self, worker: str, now: float) -> Diagnosis:
        seconds = now - self.frozen_since[worker]
        return Diagnosis(worker, 1, f"{worker} was frozen: a signal stopped it {seconds:.0f} s ago")


def _of_exception(event: Failed) -> tuple[_Evidence, Diagnosis]:
    if not event.secondary:
        message = f"{event.worker} {event.summary}"
        return _Evidence.OWN_ERROR, Diagnosis(
            event.worker, event.code, message, event.traceback, event.worker
        )
    message = f"{event.worker} gave up: {event.summary}"
    if event.culprit is None:
        # No one else is to blame, so it matters where the script was.
        return _Evidence.HEARSAY, Diagnosis(event.worker, event.code, message, event.traceback, event.worker)
    if event.culprit not in event.summary:
        message = f"{event.worker} gave up on {event.culprit}: {event.summary}"
    return _Evidence.HEARSAY, Diagnosis(event.culprit, event.code, message)


def describe_death(event: Exited) -> Diagnosis:
    """Return what to say of a process that has ended without reporting a failure."""
    return _of_exit(event)[1]


def _of_exit(event: Exited) -> tuple[_Evidence, Diagnosis]:
    worker, code = event.worker, event.code
    if event.lost is not None:
        return _Evidence.KILLED, Diagnosis(worker, code, f"{worker} was lost: {event.lost}")
    if code > 0:
        return _Evidence.OWN_ERROR, Diagnosis(worker, code, f"{worker} exited with code {code}")
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " (if no one killed it, the host ran out of memory)" if -code == signal.SIGKILL else ""
    # Collective libraries abort the survivors of a dead peer.
    evidence = _Evidence.ABORTED if -code == signal.SIGABRT else _Evidence.KILLED
    return evidence, Diagnosis(worker, 128 - code, f"{worker} was killed by {name}{hint}")
