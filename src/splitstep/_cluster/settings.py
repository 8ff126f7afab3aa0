"""A process's place in a job, as the launcher hands it over through the environment."""

import os
from dataclasses import dataclass, field

COORDINATOR = "coordinator"  # Both the role and the name of that process.


def trainer_name(index: int) -> str:
    return f"trainer-{index}"


def server_name(index: int) -> str:
    return f"server-{index}"


@dataclass(frozen=True)
class Settings:
    """The defaults describe plain `python`: one trainer and no sockets."""

    role: str = "trainer"  # Or "server", or COORDINATOR.
    index: int = 0
    trainers: int = 1
    servers: int = 0
    master: str = ""  # host:port, where trainer 0 listens
    secret: str = field(default="", repr=False)
    verify: int = 0
    trace: bool = False

    @property
    def name(self) -> str:
        if self.role == COORDINATOR:
            return COORDINATOR
        return trainer_name(self.index) if self.role == "trainer" else server_name(self.index)

    @property
    def rank(self) -> int:
        """The place in the RPC group: trainers first, then servers, then the coordinator."""
        first = {"trainer": 0, "server": self.trainers, COORDINATOR: self.trainers + self.servers}
        return first[self.role] + self.index

    @property
    def has_coordinator(self) -> bool:
        """Whether the coordinator is a process of its own. A lone trainer holds it itself."""
        return self.trainers > 1

    @property
    def processes(self) -> int:
        """The size of the job's RPC group."""
        return self.trainers + self.servers + self.has_coordinator

    def to_environ(self) -> dict[str, str]:
        return {
            "SPLITSTEP_ROLE": self.role,
            "SPLITSTEP_INDEX": str(self.index),
            "SPLITSTEP_TRAINERS": str(self.trainers),
            "SPLITSTEP_SERVERS": str(self.servers),
            "SPLITSTEP_MASTER": self.master,
            "SPLITSTEP_SECRET": self.secret,
            "SPLITSTEP_VERIFY": str(self.verify),
            "SPLITSTEP_TRACE": str(int(self.trace)),
        }

    @classmethod
    def from_environ(cls) -> "Settings":
        return cls(
            role=os.environ["SPLITSTEP_ROLE"],
            index=int(os.environ["SPLITSTEP_INDEX"]),
            trainers=int(os.environ["SPLITSTEP_TRAINERS"]),
            servers=int(os.environ["SPLITSTEP_SERVERS"]),
            master=os.environ["SPLITSTEP_MASTER"],
            secret=os.environ["SPLITSTEP_SECRET"],
            verify=int(os.environ["SPLITSTEP_VERIFY"]),
            trace=os.environ["SPLITSTEP_TRACE"] == "1",
        )
