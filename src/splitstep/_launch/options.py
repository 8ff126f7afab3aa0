"""What the user asked the launcher for."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitstep._cluster.settings import Settings


@dataclass(frozen=True)
class Options:
    argv: Sequence[str] = ()
    trainers: int = 1
    servers: int = 0
    devices: int | None = None
    verify: int = 0
    trace: bool = False

    def settings(self, rank: int, master: str, secret: str) -> Settings:
        """Trainers have the first ranks, and servers the last."""
        trains = rank < self.trainers
        return Settings(
            role="trainer" if trains else "server",
            index=rank if trains else rank - self.trainers,
            trainers=self.trainers,
            servers=self.servers,
            master=master,
            secret=secret,
            verify=self.verify,
            trace=self.trace,
        )
