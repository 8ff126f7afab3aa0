"""Sees a job through: passes on what it prints, replaces lost processes, and ends or restarts it."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from splitstep._cluster.settings import COORDINATOR, trainer_name
from splitstep._launch.events import Exited, Failed, JobEvent, Output, Spans, WorkerGroup
from splitstep._launch.replacements import Replace, ReplacementTracker, Resumed
from splitstep._launch.root_cause import Diagnosis, RootCause

_POLL_SECONDS = 0.1
# Time to run `finally` blocks and exit handlers; time to save after SIGTERM; time for a kill to act.
_GRACE_SECONDS = 2.0
_SAVE_SECONDS = 1800.0
_KILL_SECONDS = 3.0


@dataclass(frozen=True)
class Tolerance:
    """How much may go wrong before a job fails for good. Replacements count anew after each restart."""

    max_restarts: int
    max_replacements: int
    freeze_timeout: float


class Observer(Protocol):
    """Shows a job to the user. Only `drain` may block."""

    @property
    def reader_gone(self) -> bool:
        """Whether the pipe that the output goes to has been closed."""

    def drain(self, timeout: float) -> bool:
        """Wait for what has been shown to be written, and return whether it is."""

    def show(self, event: JobEvent) -> None: ...

    def say(self, message: str) -> None:
        """Show a message of the launcher's own."""


class _Signals:
    """The signals that ask the launcher to stop."""

    def __init__(self) -> None:
        self.received: list[int] = []

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        before = [signal.signal(number, lambda got, _: self.received.append(got)) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)


def supervise(
    start: Callable[[], AbstractContextManager[WorkerGroup]],
    observer: Observer,
    tolerance: Tolerance,
) -> int:
    """Run the job that ``start`` starts, and return the launcher's exit code."""
    signals = _Signals()
    code = _run_attempts(start, observer, signals, tolerance)
    with signals.caught():  # The last lines wait for their reader, as any program's would.
        while not signals.received and not observer.drain(_POLL_SECONDS):
            pass
    return code


def _run_attempts(
    start: Callable[[], AbstractContextManager[WorkerGroup]],
    observer: Observer,
    signals: _Signals,
    tolerance: Tolerance,
) -> int:
    restarts = 0
    while True:
        with start() as workers, signals.caught():
            failure = _Attempt(workers, observer, signals, tolerance).run()
        if failure is not None and failure.traceback:
            lines = failure.traceback.encode(errors="backslashreplace").splitlines()
            observer.show(Output(failure.witness, lines, is_stderr=True))
        if signals.received:
            reason = f"stopped by {signal.Signals(signals.received[0]).name}"
            if failure is not None or signals.received[0] != signal.SIGPIPE:
                observer.say(reason if failure is None else f"{reason}, and {failure.message}")
            return 128 + signals.received[0] if failure is None else failure.code
        if failure is None:
            return 0
        if restarts == tolerance.max_restarts:
            observer.say(failure.message)
            return failure.code
        restarts += 1
        observer.say(f"{failure.message}; restarting the job ({restarts} of {tolerance.max_restarts})")


class _Attempt:
    """One run of a job's processes, from their start until all have ended."""

    def __init__(
        self, workers: WorkerGroup, observer: Observer, signals: _Signals, tolerance: Tolerance
    ) -> None:
        self._workers = workers
        self._observer = observer
        self._signals = signals
        self._root_cause = RootCause(len(workers.members), tolerance.freeze_timeout)
        self._replacements = ReplacementTracker(workers.members, tolerance.max_replacements)
        self._alive = {member.name for member in workers.members}
        self._trainers = {member.name for member in workers.members if member.role == "trainer"}
        self._decisive = self._trainers or set(self._alive)
        # Rank 0's launcher ends the coordinator as soon as trainer 0 has gone.
        self._leave_on_signal = {COORDINATOR, *map(trainer_name, range(workers.members[0].trainers))}
        self._obeyed: set[str] = set()
        self._succeeded: set[str] = set()
        self._died_of_signal: set[str] = set()

    def run(self) -> Diagnosis | None:
        failure = None
        while failure is None and not self._signals.received and self._working():
            if self._observer.reader_gone:
                self._signals.received.append(signal.SIGPIPE)
            elif self._observer.drain(_POLL_SECONDS):  # A slow reader slows the job, and loses nothing.
                self._pump()
                if self._working():
                    failure = self._verdict(time.monotonic())
        self._replacements.enabled = False
        if failure is None and self._signals.received:
            failure = self._stop(
                signal.SIGINT if self._signals.received[0] == signal.SIGINT else signal.SIGTERM
            )
        elif failure is not None:
            self._let_trainers_leave(failure)
        else:
            self._wait(lambda: bool(self._alive), _GRACE_SECONDS)
        for worker in self._alive:
            self._workers.signal(worker, signal.SIGKILL)
        self._wait(lambda: bool(self._alive), _KILL_SECONDS)
        return failure and self._replacements.explain(failure)

    def _verdict(self, now: float) -> Diagnosis | None:
        for worker in self._replacements.to_kill(self._root_cause.overdue_freezes(now), now):
            self._root_cause.frozen_since.pop(worker, None)
            self._workers.signal(worker, signal.SIGKILL)
        return self._root_cause.verdict(now, final=not self._alive)

    def _let_trainers_leave(self, failure: Diagnosis) -> None:
        """Interrupt the trainers that do not notice the failure. SIGTERM would ask them to save."""
        for worker in self._root_cause.frozen_since:
            self._workers.signal(worker, signal.SIGKILL)
        leaving = self._trainers | {failure.witness}
        self._wait(lambda: bool(self._alive & leaving), _GRACE_SECONDS)
        for trainer in (self._alive & self._trainers) - self._root_cause.failed:
            self._workers.signal(trainer, signal.SIGINT)
        self._wait(lambda: bool(self._alive & leaving), _GRACE_SECONDS)

    def _working(self) -> bool:
        """Return whether some trainer has yet to succeed. What servers then make of it is no failure."""
        return not self._succeeded >= self._decisive

    def _stop(self, number: int) -> Diagnosis | None:
        """Pass a signal on to the trainers. Returns what went wrong as they saved, if anything did."""
        self._root_cause.forgive(128 + number)  # A signal sent to every process may reach a trainer first.
        # A replacement that has yet to catch up would just die of it, and the others could not save.
        spared = self._trainers & self._replacements.lost_at.keys() if number == signal.SIGTERM else set()
        for trainer in self._trainers - spared:
            self._workers.signal(trainer, number)
        deadline = time.monotonic() + (_SAVE_SECONDS if number == signal.SIGTERM else _GRACE_SECONDS)
        while (
            self._alive & self._decisive
            and time.monotonic() < deadline
            and signal.SIGINT not in self._signals.received[1:]
        ):
            self._pump(obeying=number)
            if (failure := self._root_cause.verdict(time.monotonic())) is not None:
                return failure
            if self._workers.members[0].replaceable and self._trainers & self._died_of_signal:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)  # The rest would wait for it.
            for trainer in spared - self._replacements.lost_at.keys():
                spared.remove(trainer)
                self._workers.signal(trainer, number)
        return self._root_cause.verdict(time.monotonic(), final=True)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            self._pump()

    def _pump(self, obeying: int | None = None) -> None:
        for event in self._workers.poll(_POLL_SECONDS):
            if self._signals.received or self._root_cause.failed:
                self._replacements.enabled = False
            match outcome := self._replacements.observe(event, time.monotonic()):
                case JobEvent():
                    self._take(outcome, obeying)
                case Replace(worker, message):
                    self._root_cause.frozen_since.pop(worker, None)
                    self._workers.replace(worker)
                    self._observer.say(message)
                    self._observer.show(Spans(worker, [("lost", "replacing", time.time(), 0.0, 0)]))
                case Resumed(worker, seconds):
                    self._observer.say(f"the job goes on with a new {worker}, {seconds:.1f} s after the loss")
                    span = ("replaced", "replacing", time.time() - seconds, seconds, 1)
                    self._observer.show(Spans(worker, [span]))

    def _take(self, event: JobEvent, obeying: int | None) -> None:
        if isinstance(event, Exited):
            self._alive.discard(event.worker)
            if event.code < 0:
                self._died_of_signal.add(event.worker)
            elif event.code == 0 and event.worker not in self._root_cause.failed:
                self._succeeded.add(event.worker)
        if not (obeying and isinstance(event, Exited | Failed) and self._is_expected(event, obeying)):
            self._root_cause.observe(event, time.monotonic())
            self._observer.show(event)

    def _is_expected(self, event: Exited | Failed, number: int) -> bool:
        """Return whether a process ends because of the signal, or because a trainer that got it has ended."""
        follows = isinstance(event, Failed) and event.secondary and event.culprit in self._leave_on_signal
        if follows or event.code in (-number, 128 + number):
            self._obeyed.add(event.worker)
        return event.worker in self._obeyed
