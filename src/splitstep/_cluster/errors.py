"""The errors with which the rest of a job ends when one of its processes fails it."""

from collections.abc import Sequence


class JobError(RuntimeError):
    """The job cannot go on. `culprit` names the process at fault, where there is one."""

    def __init__(self, message: str, culprit: str | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


class JobTimeoutError(JobError, TimeoutError):
    """A live process did not do its part in time."""


def failed(worker: str, error: BaseException) -> JobError:
    return JobError(f"{worker} failed with {error!r}, and the job with it.", worker)


def lost(worker: str) -> JobError:
    return JobError(
        f"{worker} was lost: it crashed, was killed or cannot be reached. Look at its output; "
        "with a Checkpoint, `splitstep run --max-restarts N` resumes such a job.",
        worker,
    )


def late(workers: Sequence[str], what: str, timeout: float | None) -> JobTimeoutError:
    return JobTimeoutError(
        f"Timed out after {timeout:g} s waiting for {', '.join(workers)} in {what}. It is frozen or slow, "
        "or a trainer ran out of batches and did not call join(). If it is only slow, raise `timeout`.",
        workers[0],
    )
