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
from splitstep._cluster.errors import JobError, ViewChanged
from splitstep._cluster.journal import FinishedCall, Mark, Note
from splitstep._cluster.stubs import GRACE_SECONDS
from splitstep._spec.messages import CollectiveOp, CollectiveResult, Committed, RuleWanted, StepReport

if TYPE_CHECKING:
    from splitstep._cluster.context import ProcessContext

T = TypeVar("T")
INCARNATION_SHIFT = 44  # A replacement numbers its messages from above all those of its predecessors.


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
        self.step = CollectiveOp("step", model)
        self._address = context.settings.address
        self._sequence = itertools.count(context.settings.incarnation << INCARNATION_SHIFT)

    def report(self, report: StepReport | None, epoch: int, note: Note | None) -> Committed | RuleWanted:
        """Reports a step that was pushed in `epoch`, and waits until this trainer may go on from it."""
        while True:
            answer = self._ask(self.timeout, Coordinator.report, report, note, epoch=epoch)
            if isinstance(answer, RuleWanted):
                return answer
            if answer.op == self.step:
                committed: Committed = answer.value
                return committed
            self.attend(answer)

    def poll(self) -> Committed:
        """Where an asynchronous model stands, once this trainer is within its bound."""
        committed: Committed = self._persist(self.timeout, Coordinator.poll).value
        return committed

    def meet(
        self, op: CollectiveOp, value: Any, timeout: float | None, mark: Callable[[], Mark] | None = None
    ) -> Any:
        """Comes to the barrier with `op` until it is chosen, and returns its result."""
        recovery, note = self.context.recovery, None
        if recovery.enabled and not op.inner:
            site, entry = self._replayed(op)
            if entry is not None:
                return entry.result
            note = recovery.note_call(site, op)._replace(mark=mark and mark())
        return self._meet(op, value, timeout, note)

    def together(
        self, op: CollectiveOp, value: Any, perform: Callable[[Any], object], mark: Callable[[], Mark]
    ) -> bool:
        """Comes to the barrier with an op of several stages, and calls `perform` with its result.

        If a loss breaks that off, it all begins again. `mark` says where the trainer stands afterwards.

        Returns:
            Whether it was performed. A replacement skips what its predecessor has finished.
        """
        site, entry = self._replayed(end := _end_of(op))
        if entry is not None:
            if entry.result is not None:
                raise pickle.loads(entry.result)
            return False
        note = None if site is None else Note(site, ends_with=end)
        while not self.take_part(op, partial(perform, self._meet(op, value, self.timeout, note)), mark, site):
            pass
        return True

    def take_part(
        self,
        op: CollectiveOp,
        perform: Callable[[], object],
        mark: Callable[[], Mark],
        site: int | None = None,
    ) -> bool:
        """Does this trainer's part in an op of several stages. Returns whether no loss broke it off."""
        recovery, failure = self.context.recovery, None
        if not recovery.enabled:
            perform()
            return True
        try:
            with recovery.op():
                try:
                    perform()
                except Exception as error:
                    if isinstance(error, JobError) or self.context.failure is not None:
                        raise
                    failure = error
                note = Note(site, mark())
                self._meet(_end_of(op), failure and pickle.dumps(failure), self._stage_timeout, note)
        except ViewChanged as news:
            recovery.wait_out(news)
            return False
        if failure is not None:
            raise failure
        return True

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
        """A collective within an op that all take part in."""
        op = CollectiveOp(kind, self.model, inner=True, reduce=reduce, root=root)
        return self._meet(op, value, self._stage_timeout, None)

    def each(self, kind: str, work: Callable[[], object]) -> None:
        """Within an op that all take part in: runs `work` everywhere, and raises the first error on all."""
        self._share(kind, work, returns=False)

    def one(self, kind: str, work: Callable[[], T], by: int = 0) -> T:
        """Within an op that all take part in: runs `work` on one trainer, and gives all its outcome."""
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
        if isinstance(error, ViewChanged):
            return
        if not self.context.stopped and (self.trainers > 1 or isinstance(error, JobError)):
            self.context.abandon(error)

    @property
    def _stage_timeout(self) -> float | None:
        """The time that one stage of an op may take.

        A stage's timeout outlasts a call's, so that a late server is named and not its caller.
        """
        return self.timeout and self.timeout + 2 * GRACE_SECONDS

    def _replayed(self, op: CollectiveOp) -> tuple[int | None, FinishedCall | None]:
        """The site of the present call, and its entry if this trainer's predecessor has finished it."""
        if unfinished.step is not None:
            unfinished.step()
        site = self.context.recovery.site()
        return site, self.context.recovery.replayed(site, op)

    def _meet(self, op: CollectiveOp, value: Any, timeout: float | None, note: Note | None) -> Any:
        while (answer := self._persist(timeout, Coordinator.collective, op, value, note)).op != op:
            self.attend(answer)
        return answer.value

    def _persist(
        self, timeout: float | None, method: Callable[..., Future[Answer]], *args: Any
    ) -> CollectiveResult:
        """Makes a request of the coordinator, and makes it again whenever the view changes."""
        while True:
            try:
                answer = self._ask(timeout, method, *args)
            except ViewChanged as news:
                self.context.recovery.wait_out(news)
            else:
                assert isinstance(answer, CollectiveResult)
                return answer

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
        self,
        timeout: float | None,
        method: Callable[..., Future[Answer]],
        *args: Any,
        epoch: int | None = None,
    ) -> CollectiveResult | RuleWanted:
        context = self.context
        if unfinished.step is not None:
            unfinished.step()
        if context.failure is not None or context.stopped or context.ended:
            context.check()
        while context.dropped:
            context.coordinator.call(timeout, Coordinator.release, context.dropped.popleft(), self.rank)
        epoch = context.recovery.view.epoch if epoch is None else epoch
        request = RequestId(self.model, self.rank, next(self._sequence), epoch, self._address)
        overdue = partial(Coordinator.overdue, request=request, timeout=timeout)
        if context.settings.copies > 1:  # Another trainer may be waiting for a server that has frozen.
            timeout = timeout and timeout + 2 * GRACE_SECONDS
        while True:
            try:
                return context.coordinator.ask(timeout, overdue, method, request, *args)
            except BaseException as error:
                if isinstance(error, ViewChanged) and error.epoch < 0:  # A replacement is on its way.
                    continue
                self.give_up(error)  # Our arrival may stand at the barrier, so we cannot come again.
                raise


def _end_of(op: CollectiveOp) -> CollectiveOp:
    """The last stage of an op, whose result is its error. Once that is over, the op will not begin again."""
    return CollectiveOp(
        f"the end of {op.kind}", op.model, inner=True, reduce=first_given, overwrites=op.overwrites
    )


def first_given(values: list[Any]) -> Any:
    """A `reduce` that picks the value of the lowest trainer that gave one."""
    return next((value for value in values if value is not None), None)
