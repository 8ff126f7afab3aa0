"""Values that trainers send straight to each other, such as parts of their gradients."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from splitstep._cluster.errors import late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.settings import trainer_name
from splitstep._cluster.stubs import Stub

if TYPE_CHECKING:
    from splitstep._cluster.context import ProcessContext

T = TypeVar("T")


class Mailbox:
    """A trainer's end of all-to-all exchanges. All trainers make the same exchanges in the same order."""

    def __init__(self, context: "ProcessContext") -> None:
        self._context = context
        self._numbers = itertools.count()
        self._received: dict[int, dict[int, Any]] = {}  # By exchange and sender.
        self._monitor = Monitor()
        context.watch(self._monitor)

    def exchange(self, values: Sequence[T], what: str, timeout: float | None) -> list[T]:
        """Sends `values[rank]` to each trainer, and returns what each has sent here, in trainer order."""
        number, me, trainers = next(self._numbers), self._context.settings.index, len(values)
        receipts = [
            Stub[Mailbox](self._context, trainer_name(rank), Mailbox).send(
                timeout, Mailbox.put, number, me, values[rank]
            )
            for rank in (*range(me + 1, trainers), *range(me))
        ]
        self.put(number, me, values[me])
        with self._monitor:
            received = self._received[number]
            self._monitor.until(
                lambda: len(received) == trainers,
                timeout,
                lambda: late([trainer_name(r) for r in range(trainers) if r not in received], what, timeout),
            )
            del self._received[number]
        for wait in receipts:
            wait()
        return [received[rank] for rank in range(trainers)]

    def put(self, number: int, sender: int, value: Any) -> None:
        with self._monitor:
            self._received.setdefault(number, {})[sender] = value
            self._monitor.notify_all()
