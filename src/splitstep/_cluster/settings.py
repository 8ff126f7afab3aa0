"""A process's place in a job, as the launcher hands it over through the environment."""

import os
from dataclasses import dataclass, field

COORDINATOR = "coordinator"  # Both the role and the name of that process.


def trainer_name(index: int) -> str:
    return f"trainer-{index}"


def server_name(index: int) -> str:
    return f"server-{index}"


def name_at(address: str) -> str:
    """The name of the process that has this address."""
    return address.partition(":")[0]


@dataclass(frozen=True)
class Settings:
    """A process's place in its job. The defaults describe plain `python`: one trainer and no sockets."""

    role: str = "trainer"  # Or "server", or COORDINATOR.
    index: int = 0
    trainers: int = 1
    servers: int = 0
    master: str = ""  # host:port, where trainer 0 listens, or if `replaceable` the coordinator
    secret: str = field(default="", repr=False)
    verify: int = 0
    trace: bool = False
    replaceable: bool = False  # Whether the launcher starts a new process in place of a lost one.
    copies: int = 1  # How many servers hold each shard.
    incarnation: int = 0  # How many processes have had this one's name before it.

    @property
    def name(self) -> str:
        if self.role == COORDINATOR:
            return COORDINATOR
        return trainer_name(self.index) if self.role == "trainer" else server_name(self.index)

    @property
    def address(self) -> str:
        """What others call this process by. No replacement has the address of a process before it."""
        return f"{self.name}:{self.incarnation}" if self.incarnation else self.name

    @property
    def rank(self) -> int:
        """The place in the RPC group: trainers first, then servers, then the coordinator."""
        first = {"trainer": 0, "server": self.trainers, COORDINATOR: self.trainers + self.servers}
        return first[self.role] + self.index

    @property
    def has_coordinator(self) -> bool:
        """Whether the coordinator is a process of its own. A lone trainer that must last holds it itself."""
        return self.trainers > 1 or self.replaceable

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
            "SPLITSTEP_REPLACEABLE": str(int(self.replaceable)),
            "SPLITSTEP_COPIES": str(self.copies),
            "SPLITSTEP_INCARNATION": str(self.incarnation),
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
            replaceable=os.environ["SPLITSTEP_REPLACEABLE"] == "1",
            copies=int(os.environ["SPLITSTEP_COPIES"]),
            incarnation=int(os.environ["SPLITSTEP_INCARNATION"]),
        )
