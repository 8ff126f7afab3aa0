"""Schedules of faults for the in-memory cluster."""

from collections import deque
from dataclasses import dataclass

from splitstep._cluster.settings import name_at
from tests.cluster.memory import Network


@dataclass(frozen=True)
class After:
    """The moment of the `count`th message that matches, counted from the fault before."""

    moment: str | None = None
    method: str | None = None
    op: str | None = None
    sender: str | None = None
    receiver: str | None = None
    count: int = 1

    def matches(self, message):
        message = message._replace(sender=name_at(message.sender), receiver=name_at(message.receiver))
        return all(getattr(self, field) in (None, value) for field, value in message._asdict().items())


def strike(network, *faults, how=Network.lose):
    """Returns `network`, which for each (`After`, names) in turn will lose those processes."""
    faults, seen = deque(faults), 0

    def watch(message):
        nonlocal seen
        if faults and faults[0][0].matches(message) and (seen := seen + 1) == faults[0][0].count:
            seen = 0
            for name in faults.popleft()[1]:
                how(network, f"{name}:{n}" if (n := [*map(name_at, network.lost)].count(name)) else name)

    network.watch = watch
    return network
