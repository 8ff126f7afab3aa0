"""Trainer 0's side of the roll call: each method runs on its caller's thread and blocks it."""

from typing import Any

from splitstep._cluster.errors import JobError, late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.roll_call import Act, Outcome, RollCall
from splitstep._cluster.settings import trainer_name


class Coordinator:
    def __init__(self, trainers: int) -> None:
        self.monitor = Monitor()
        self._roll_call = RollCall(trainers)
        self._result: list[Outcome] = []  # Filled when the open roll call closes.

    def answer(self, trainer: int, act: Act, value: Any, timeout: float | None) -> Outcome:
        with self.monitor:
            result = self._result
            try:
                if not self.monitor.failure and (outcome := self._roll_call.answer(trainer, act, value)):
                    result.append(outcome)
                    self._result = []
            except JobError as error:
                self.monitor.fail(error)
            self.monitor.notify_all()
            self.monitor.until(
                lambda: result,
                timeout,
                lambda: late([trainer_name(i) for i in self._roll_call.absent()], str(act), timeout),
            )
            return result[0]

    def advance(
        self, trainer: int, owner: int, bound: int | None, stepped: bool, timeout: float | None
    ) -> Act | None:
        """Counts an asynchronous step, if any, and waits for the slowest. Returns an urgent act to attend."""

        def behind() -> list[int]:
            return [] if bound is None else self._roll_call.too_far_behind(trainer, owner, bound)

        with self.monitor:
            if stepped:
                self._roll_call.count_step(trainer, owner)
            self.monitor.notify_all()
            self.monitor.until(
                lambda: not behind(),
                timeout,
                lambda: late([trainer_name(i) for i in behind()], str(Act("step", owner)), timeout),
            )
            return self._roll_call.urgent()
