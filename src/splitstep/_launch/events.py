"""What the processes of a job are seen to do, and the interface to whatever runs them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from splitstep._cluster.settings import Settings

TraceSpan = tuple[str, str, float, float, int]  # Name, category, start, seconds and thread.


class LaunchError(RuntimeError):
    """The job cannot start as asked. The message is one line."""


@dataclass(frozen=True)
class JobEvent:
    """Something that the process named ``worker`` did."""

    worker: str


@dataclass(frozen=True)
class Output(JobEvent):
    """The process printed these whole lines, given without their ends."""

    lines: Sequence[bytes]
    is_stderr: bool


@dataclass(frozen=True)
class ProgressReport(JobEvent):
    """The process reported its current figures, for the views."""

    stats: Mapping[str, Any]


@dataclass(frozen=True)
class Spans(JobEvent):
    """The process reported timed work, for the trace."""

    spans: Sequence[TraceSpan]


@dataclass(frozen=True)
class Ready(JobEvent):
    """A server has loaded its libraries and is about to join."""


@dataclass(frozen=True)
class Finished(JobEvent):
    """A trainer that could be replaced has done its part, so the job no longer needs it."""


@dataclass(frozen=True)
class Unreachable(JobEvent):
    """The coordinator has given up on this incarnation of the process, which may still be running."""

    incarnation: int


@dataclass(frozen=True)
class Recovered(JobEvent):
    """The coordinator says that the job has gone on with this incarnation of the process."""

    incarnation: int


@dataclass(frozen=True)
class Frozen(JobEvent):
    """The process was stopped by a signal, or goes on again."""

    is_frozen: bool


@dataclass(frozen=True)
class Failed(JobEvent):
    """The process is ending by an exception. It is secondary if a lost or late peer caused it."""

    code: int
    summary: str
    traceback: str = ""
    secondary: bool = False
    culprit: str | None = None


@dataclass(frozen=True)
class Exited(JobEvent):
    """The process has ended, with a negative code for a signal. ``lost`` says why, if no exit was seen."""

    code: int
    lost: str | None = None


class WorkerGroup(Protocol):
    """The processes of one attempt at a job."""

    @property
    def members(self) -> Sequence[Settings]: ...

    def poll(self, timeout: float) -> list[JobEvent]:
        """Return what has happened, in order for each process. Waits up to ``timeout`` for something."""

    def signal(self, worker: str, number: int) -> None:
        """Signal a process, if it still runs."""

    def replace(self, worker: str) -> None:
        """Start the next incarnation of a process whose exit has been seen."""

    def close(self) -> None:
        """End every process and all its descendants."""
