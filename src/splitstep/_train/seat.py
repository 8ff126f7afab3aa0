"""One Trainer's place among the job's trainers: how it meets them, and what its failure means."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from splitstep._cluster import JobError, Session
from splitstep._cluster.roll_call import Act
from splitstep._cluster.session import GRACE_SECONDS
from splitstep._server.interrupts import interrupt_put_off
from splitstep._server.meter import Meter

T = TypeVar("T")


class Seat:
    def __init__(self, member: Session, timeout: float | None) -> None:
        self.session = member
        self.index = member.settings.index
        self.trainers = member.settings.trainers
        self.owner = next(member.owners)
        self.timeout = timeout
        self.meter = Meter()
        self._failure: BaseException | None = None

    def act(self, kind: str, urgent: bool = False, tally: Callable[[list[Any]], Any] = list) -> Act:
        return Act(kind, self.owner, urgent, tally)

    def meet(self, act: Act, value: Any = None) -> Any:
        """The tally of `act`, once every trainer has answered. Idle acts wait without limit."""
        return self._meet(act, value, None if act.idle else self.timeout)

    def follow_up(self, kind: str, value: Any = None) -> list[Any]:
        """Every trainer's value, within an act that all attend.

        It outlasts a call to a server, so that a late server is named and not the trainer that waits for it.
        """
        timeout = None if self.timeout is None else self.timeout + 2 * GRACE_SECONDS
        values: list[Any] = self._meet(Act(kind, self.owner, inner=True), value, timeout)
        return values

    def each(self, kind: str, work: Callable[[], T]) -> list[T]:
        """Within an act that all attend: every trainer's `work()`, or on all of them the first error."""
        result: T | Exception
        with self.fatal():
            try:
                result = work()
            except JobError:
                raise
            except Exception as error:
                result = error
            results = self.follow_up(kind, result)
        for found in [result, *results]:
            if isinstance(found, Exception):
                raise found
        return results

    def one(self, kind: str, work: Callable[[], T], by: int = 0) -> T:
        """Like `each`, where only one trainer works."""
        result: Any = self.each(kind, work if self.index == by else lambda: None)[by]
        return result  # type: ignore[no-any-return]

    def advance(self, bound: int | None, stepped: bool = True) -> Act | None:
        """Counts an asynchronous step, and waits for the slowest. Returns an urgent act to come to."""
        if self.trainers == 1:
            return None
        with self.meter.timing("waiting", "other trainers"):
            return self.session.advance(self.owner, bound, stepped, self.timeout)

    @property
    def usable(self) -> bool:
        member = self.session
        return not (self._failure or member.failure or member.stopped or member.ended)

    def check(self) -> None:
        self.session.check()
        if self._failure is not None:
            raise RuntimeError(
                f"This Trainer failed in the middle of an update, with {self._failure!r}. "
                "Make a new one, and restore a checkpoint."
            ) from self._failure

    @contextlib.contextmanager
    def fatal(self) -> Iterator[None]:
        """Around work that the other trainers count on."""
        try:
            yield
        except BaseException as error:
            if not self.session.stopped and (self.trainers > 1 or isinstance(error, JobError)):
                self.session.abandon(error)
            raise

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Around work that leaves the model torn if it breaks off."""
        with interrupt_put_off(), self.fatal():
            try:
                yield
            except BaseException as error:
                self._failure = error
                raise

    def _meet(self, act: Act, value: Any, timeout: float | None) -> Any:
        if self.trainers == 1:
            return act.tally([value])
        with self.meter.timing("waiting", act.kind):
            return self.session.meet(act, value, timeout)
