"""What the user asked the launcher for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitstep._cluster.settings import COORDINATOR, Settings


@dataclass(frozen=True)
class Script:
    """What every trainer runs: the file at ``path``, or ``module``, sought first in the folder ``path``."""

    path: str
    args: Sequence[str] = ()
    module: str = ""


@dataclass(frozen=True)
class LaunchOptions:
    """The flags of ``splitstep run`` that shape a job, wherever it runs."""

    script: Script | None = None
    trainers: int = 1
    servers: int = 0
    devices: int | None = None
    verify: int = 0
    trace: bool = False
    replaceable: bool = False
    copies: int = 1

    @property
    def has_coordinator(self) -> bool:
        return Settings(trainers=self.trainers, replaceable=self.replaceable).has_coordinator

    def members(self, master: str, secret: str) -> list[Settings]:
        """Return the settings of every process of the job, in the order of their ranks."""
        job = Settings(
            trainers=self.trainers,
            servers=self.servers,
            master=master,
            secret=secret,
            verify=self.verify,
            trace=self.trace,
            replaceable=self.replaceable,
            copies=self.copies,
        )
        counts = {"trainer": self.trainers, "server": self.servers, COORDINATOR: int(job.has_coordinator)}
        return [replace(job, role=role, index=i) for role, count in counts.items() for i in range(count)]
