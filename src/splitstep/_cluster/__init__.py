"""Who this process is in the job, and who else is here. Loads no JAX."""

from splitstep._cluster.errors import JobError
from splitstep._cluster.job import Job, job
from splitstep._cluster.session import Session, running, session

__all__ = ["Job", "JobError", "Session", "job", "running", "session"]
