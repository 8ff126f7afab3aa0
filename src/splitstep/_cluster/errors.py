"""The errors with which the rest of a job ends when one of its processes fails it."""

from collections.abc import Sequence


class JobError(RuntimeError):
    """The job cannot go on. `culprit` names the process at fault, where there is one."""

    def __init__(self, message: str, culprit: str | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


class JobTimeoutError(JobError, TimeoutError):
    """A live process did not do its part in time."""


class ViewChanged(JobError):
    """A process that can be replaced was lost, or has been replaced. What this broke off is to be done again.

    Attributes:
        epoch: The epoch that is out of date, if known.
        lost: The address of a process that the caller has found to be lost.
    """

    def __init__(self, epoch: int = -1, lost: str | None = None) -> None:
        RuntimeError.__init__(self, epoch, lost)
        self.epoch, self.lost, self.culprit = epoch, lost, None

    def __str__(self) -> str:
        return f"{self.lost or 'A process'} was lost or replaced meanwhile."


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


def orphaned(shard: int) -> JobError:
    return JobError(f"Every copy of server-{shard}'s part of the model is lost, so the job needs a restart.")


def out_of_step(worker: str, why: str) -> JobError:
    return JobError(
        f"The replacement of {worker} cannot get in step with the others: {why} A replacement runs the "
        "script from the top, so its loop must begin at `step_count` or `extra`, and it skips calls that "
        "follow its last step in the loop's body. fit's callback is not skipped.",
        worker,
    )
