"""A condition variable whose waits all end when the job fails."""

import threading
from collections.abc import Callable


class Monitor(threading.Condition):
    """Guards one state machine. The first failure sticks, and every later wait raises it.

    The lock of an `outer` one may be held during a wait on another, so it must be failed after the others.
    """

    def __init__(self, outer: bool = False) -> None:
        super().__init__()
        self.outer = outer
        self.failure: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        with self:
            self.failure = self.failure or error
            self.notify_all()

    def until(
        self, done: Callable[[], object], timeout: float | None, overdue: Callable[[], BaseException]
    ) -> None:
        """With the lock held, waits for `done`. Running out of time is a failure for all who wait."""
        if not self.wait_for(lambda: done() or self.failure, timeout):
            self.fail(overdue())
        if self.failure is not None and not done():
            raise self.failure
