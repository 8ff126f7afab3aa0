"""A trainer's side of the coordinator: reporting steps, and doing things together with the other trainers."""

import contextlib
import itertools
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from splitstep._cluster.barrier import IDLE_KINDS
from splitstep._cluster.coordinator import Answer, Coordinator, RequestId
from splitstep._cluster.errors import JobError
from splitstep._cluster.stubs import GRACE_SECONDS
from splitstep._spec.messages import CollectiveOp, CollectiveResult, Committed, RuleWanted, StepReport

if TYPE_CHECKING:
    from splitstep._cluster.context import ProcessContext

T = TypeVar("T")


class _Unfinished(threading.local):
    step: Callable[[], None] | None = None


# What finishes a step that `fit` has begun on this thread. It must come before anything else done together.
unfinished = _Unfinished()


class CoordinatorClient:
    """Talks to the coordinator for one model, or with `model=None` for the job as a whole.

    While it waits, it takes part in whatever other op the barrier chooses.
    """

    def __init__(self, context: "ProcessContext", model: int | None, timeout: float | None) -> None:
        self.context = context
        self.model = model
        self.rank = context.settings.index
        self.trainers = context.settings.trainers
        self.timeout = timeout
        self._step = CollectiveOp("step", model)
        self._sequence = itertools.count()

    def report(self, report: StepReport | None) -> Committed | RuleWanted:
        """Reports a step, and waits until it is committed and this trainer may go on."""
        while True:
            answer = self._ask(self.timeout, Coordinator.report, report)
            if isinstance(answer, RuleWanted):
                return answer
            if answer.op == self._step:
                committed: Committed = answer.value
                return committed
            self.attend(answer)

    def poll(self) -> Committed:
        """Where an asynchronous model stands, once this trainer is within its bound."""
        answer = self._ask(self.timeout, Coordinator.poll)
        assert isinstance(answer, CollectiveResult)
        committed: Committed = answer.value
        return committed

    def meet(self, op: CollectiveOp, value: Any, timeout: float | None) -> Any:
        """Comes to the barrier with `op` until it is chosen, and returns its result."""
        while True:
            answer = self._ask(timeout, Coordinator.collective, op, value)
            assert isinstance(answer, CollectiveResult)
            if answer.op == op:
                return answer.value
            self.attend(answer)

    def attend(self, result: CollectiveResult) -> None:
        """Has the model that an op belongs to take part in it."""
        op = result.op
        participant = None if op.model is None else self.context.participants.get(op.model)
        if op in self.context.handlers:
            self.context.handlers[op]()
        elif participant is not None and op.kind not in IDLE_KINDS:
            participant.attend(result)

    def stage(
        self, kind: str, value: Any = None, reduce: Callable[[list[Any]], Any] = any, root: int | None = None
    ) -> Any:
        """A collective within an op that all take part in.

        It outlasts a call to a server, so that a late server is named and not the trainer that waits for it.
        """
        op = CollectiveOp(kind, self.model, inner=True, reduce=reduce, root=root)
        return self.meet(op, value, self.timeout and self.timeout + 2 * GRACE_SECONDS)

    def each(self, kind: str, work: Callable[[], object]) -> None:
        """Within an op that all take part in: runs `work` everywhere, and raises the first error on all."""
        self._share(kind, work, returns=False)

    def one(self, kind: str, work: Callable[[], T], by: int = 0) -> T:
        """Like `each`, where one trainer works and all get its result."""
        result: T = self._share(kind, work if self.rank == by else lambda: None, returns=self.rank == by)
        return result

    @contextlib.contextmanager
    def fatal(self) -> Iterator[None]:
        """Fails the job if its block raises, since the other trainers count on that work."""
        try:
            yield
        except BaseException as error:
            self.give_up(error)
            raise

    def give_up(self, error: BaseException) -> None:
        """Fails the job, unless this trainer is alone and no process is at fault."""
        if not self.context.stopped and (self.trainers > 1 or isinstance(error, JobError)):
            self.context.abandon(error)

    def _share(self, kind: str, work: Callable[[], Any], returns: bool) -> Any:
        result: Any
        with self.fatal():
            try:
                result = work()
            except JobError:
                raise
            except Exception as error:
                result = error
            shared = returns or isinstance(result, Exception)
            if self.trainers > 1:  # As bytes, so that the coordinator needs none of the classes.
                first = self.stage(kind, pickle.dumps(result) if shared else None, first_given)
                result = result if shared else first and pickle.loads(first)
        if isinstance(result, Exception):
            raise result
        return result

    def _ask(
        self, timeout: float | None, method: Callable[..., Future[Answer]], *args: Any
    ) -> CollectiveResult | RuleWanted:
        context = self.context
        if unfinished.step is not None:
            unfinished.step()
        if context.failure is not None or context.stopped or context.ended:
            context.check()
        while context.dropped:
            context.coordinator.call(timeout, Coordinator.release, context.dropped.popleft(), self.rank)
        request = RequestId(self.model, self.rank, next(self._sequence))
        overdue = partial(Coordinator.overdue, request=request, timeout=timeout)
        try:
            return context.coordinator.ask(timeout, overdue, method, request, *args)
        except BaseException as error:
            self.give_up(error)  # Our arrival may stand at the barrier, so we cannot come again.
            raise


def first_given(values: list[Any]) -> Any:
    """A `reduce` that picks the value of the lowest trainer that gave one."""
    return next((value for value in values if value is not None), None)
