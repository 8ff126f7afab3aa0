"""A condition variable whose waits all end when the job fails."""

import threading
from collections.abc import Callable


class Monitor(threading.Condition):
    """Guards one state machine. The first failure sticks, and every later wait raises it."""

    def __init__(self) -> None:
        super().__init__()
        self.failure: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        """Ends every wait, present or future, with `error`.

        Never waits for the lock, whose holder may be waiting for the very process that has failed.
        """
        self.failure = self.failure or error
        if self.acquire(blocking=False):
            self.notify_all()
            self.release()
        else:
            threading.Thread(target=self._wake, name="splitstep-wake", daemon=True).start()

    def until(
        self, done: Callable[[], object], timeout: float | None, overdue: Callable[[], BaseException]
    ) -> None:
        """With the lock held, waits for `done`. Running out of time is a failure for all who wait."""
        if not self.wait_for(lambda: done() or self.failure, timeout):
            self.fail(overdue())
        if self.failure is not None and not done():
            raise self.failure

    def _wake(self) -> None:
        with self:
            self.notify_all()
