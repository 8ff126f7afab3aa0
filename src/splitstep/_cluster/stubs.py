"""Typed calls to a service, whether it is in this process or another."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

from splitstep._cluster.errors import JobError, ViewChanged, late
from splitstep._cluster.settings import COORDINATOR, name_at
from splitstep._cluster.transport import NoAnswerError, Request

if TYPE_CHECKING:
    from splitstep._cluster.context import ProcessContext

S = TypeVar("S")
R = TypeVar("R")
P = ParamSpec("P")

# A service that waits for a third process names it at the deadline; this lets that answer arrive.
GRACE_SECONDS = 2.0


class Stub(Generic[S]):
    """The way to one service. `stub.call(timeout, Shard.pull, request)` is `shard.pull(request)`."""

    def __init__(self, context: "ProcessContext", process: str, key: Hashable) -> None:
        self.process = process
        self._context = context
        self._key = key
        self._local = context.services.get(key) if process == context.settings.address else None

    def call(
        self, timeout: float | None, method: Callable[Concatenate[S, P], R], /, *args: P.args, **_: P.kwargs
    ) -> R:
        """Calls a method of the service, and waits for its result."""
        if self._local is not None:
            return method(self._local, *args, **_)
        try:
            result: R = self._remote(method, args, timeout and timeout + GRACE_SECONDS)
        except NoAnswerError as error:
            raise self._late(method, timeout) from error
        return result

    def send(
        self, timeout: float | None, method: Callable[Concatenate[S, P], R], /, *args: P.args, **_: P.kwargs
    ) -> Callable[[], R]:
        """Starts a call to another process, and returns what waits for it."""
        request = self._request(method, args)
        answer = self._context.transport.send(self.process, request, timeout and timeout + GRACE_SECONDS)

        def wait() -> R:
            try:
                result: R = answer()
            except NoAnswerError as error:
                raise self._late(method, timeout) from error
            return result

        return wait

    def ask(
        self,
        timeout: float | None,
        overdue: Callable[[S], Future[R | JobError]] | None,
        method: Callable[Concatenate[S, P], Future[R | JobError]],
        /,
        *args: P.args,
        **_: P.kwargs,
    ) -> R:
        """Waits for a future that the service settles once other processes have done their part.

        At the deadline it calls `overdue`, if given, with which the service names those that are late.
        """
        try:
            result: R | JobError = self._settled(method, args, timeout)
        except (NoAnswerError, TimeoutError) as error:
            if overdue is None:
                raise self._late(method, timeout) from error
            try:
                result = self._settled(overdue, (), GRACE_SECONDS)
            except NoAnswerError as error:
                raise self._late(method, timeout) from error
        if isinstance(result, JobError):
            raise result
        return result

    def _settled(
        self, method: Callable[..., Future[Any]], args: tuple[Any, ...], timeout: float | None
    ) -> Any:
        if self._local is None:
            return self._remote(method, args, timeout)
        return method(self._local, *args).result(timeout)

    def _remote(self, method: Callable[..., Any], args: tuple[Any, ...], timeout: float | None) -> Any:
        return self._context.transport.call(self.process, self._request(method, args), timeout)

    def _request(self, method: Callable[..., Any], args: tuple[Any, ...]) -> Request:
        context = self._context
        if not context.settings.replaceable:
            return Request(self._key, method, args)
        epoch = context.recovery.view.epoch if context.settings.role == "trainer" else None
        return Request(self._key, method, args, context.settings.address, epoch)

    def _late(self, method: Callable[..., Any], timeout: float | None) -> JobError:
        """Returns the error for an overdue call. A late server counts as lost, if its shards have copies."""
        if self._context.settings.copies > 1 and self.process != COORDINATOR:
            return ViewChanged(lost=self.process)
        return late([name_at(self.process)], method.__name__, timeout)
