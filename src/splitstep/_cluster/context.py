"""One process's membership of a job: its services, its way to the other processes, and the job's failure.

Everything below the public entry points is handed its context, so several jobs can live in one process.
The first failure sticks. After it every collective op raises it, so nothing is saved or waited for.
"""

import atexit
import contextlib
import itertools
import os
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

from splitstep._cluster import report
from splitstep._cluster.client import CoordinatorClient
from splitstep._cluster.coordinator import Coordinator
from splitstep._cluster.errors import JobError, ViewChanged, failed, lost
from splitstep._cluster.mailbox import Mailbox
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.recovery import Recovery
from splitstep._cluster.settings import COORDINATOR, Settings, name_at, trainer_name
from splitstep._cluster.stubs import GRACE_SECONDS, Stub
from splitstep._cluster.transport import Request, RpcTransport, Transport
from splitstep._spec.messages import CollectiveOp, CollectiveResult, Commit

STOPPED_CODE = 128 + signal.SIGTERM


class Participant(Protocol):
    """A model that is being trained, as its process sees it."""

    def attend(self, result: CollectiveResult) -> None:
        """Takes part in an op of this model that other trainers asked for."""

    def flush(self) -> None:
        """Hands over what only this trainer has, before it waits for the others."""

    def rejoin(self) -> None:
        """Makes up for what this trainer has missed while it waited for the others."""

    def finish(self) -> None:
        """Does what is left once every trainer's script has ended."""


class ProcessContext:
    """This process's place in one job.

    Attributes:
        services: What other processes may call here. A server's shards are under (model, shard).
        participants: By model number, the Trainers that are open.
        pinned: Those of them that other trainers may need, even if this script lets go of them.
        handlers: What this trainer does when another asks for an urgent op that belongs to no model.
        dropped: The numbers of models whose Trainer is gone, until the coordinator has been told.
        stopped: Whether all the trainers have agreed to leave, after a signal.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.failure: BaseException | None = None
        self.ended = self.stopped = False
        self.services: dict[Hashable, Any] = {ProcessContext: self}
        self.participants: weakref.WeakValueDictionary[int, Participant] = weakref.WeakValueDictionary()
        self.pinned: set[Participant] = set()
        self.handlers: dict[CollectiveOp, Callable[[], None]] = {}
        self.model_numbers = itertools.count()
        self.dropped: deque[int] = deque()
        self.epoch = 0  # The latest that a trainer has called this process under.
        self._transport: Transport | None = None
        self._fencing = threading.Lock()
        self._monitors: list[weakref.ref[Monitor]] = []
        home = COORDINATOR if settings.has_coordinator else trainer_name(0)
        if settings.name == home:
            self.services[Coordinator] = Coordinator(settings, _Outbox(self))
        self.coordinator: Stub[Coordinator] = Stub(self, home, Coordinator)
        self.recovery = Recovery(self)
        self.client = CoordinatorClient(self, None, None)
        self.mailbox = self.services[Mailbox] = Mailbox(self)

    @property
    def transport(self) -> Transport:
        if self._transport is None:
            raise RuntimeError("This job has one process, and so no RPC.")
        return self._transport

    def serve(self, request: Request) -> Any:
        """Runs another process's call, unless that is lost or has made it under an outdated view."""
        if request.sender:
            if (coordinator := self.services.get(Coordinator)) is not None:
                if request.sender in coordinator.members.lost:
                    raise JobError(
                        f"The job has given up on {name_at(request.sender)}.", name_at(request.sender)
                    )
            elif request.epoch is not None:
                if request.epoch < self.epoch:
                    raise ViewChanged(request.epoch)
                self.fence(request.epoch)
        return request.method(self.services[request.key], *request.args)

    def fence(self, epoch: int) -> None:
        """Refuses from now on the calls that trainers have made before this epoch."""
        with self._fencing:
            self.epoch = max(self.epoch, epoch)

    def drop(self, model: int) -> None:
        for shard in range(self.settings.servers):
            self.services.pop((model, shard), None)

    def gather(self, label: str, value: Any, timeout: float | None) -> list[Any]:
        """Every trainer's value, in order; `None` for one that is idle."""
        if self.settings.trainers == 1:
            return [value]
        return list(self.client.meet(CollectiveOp(label), value, timeout))

    def check(self) -> None:
        """Raises if the job has failed or ended."""
        if isinstance(self.failure, JobError):
            raise self.failure
        if self.failure is not None:
            raise JobError(f"The job failed earlier, with {self.failure!r}.") from self.failure
        if self.stopped:
            raise SystemExit(STOPPED_CODE)
        if self.ended:
            raise RuntimeError("The job has ended: use a Trainer inside the `local()` block that made it.")

    def watch(self, monitor: Monitor) -> None:
        """Ends the waits on `monitor` when the job fails."""
        self._monitors.append(weakref.ref(monitor, self._monitors.remove))
        if self.failure is not None:
            monitor.fail(self.failure)

    def fail(self, error: BaseException) -> None:
        """Fails the job in this process."""
        self.failure = self.failure or error
        if (coordinator := self.services.get(Coordinator)) is not None:
            coordinator.fail(self._as_job_error(self.failure))
        for reference in self._monitors.copy():
            if (monitor := reference()) is not None:
                monitor.fail(self.failure)

    def abandon(self, error: BaseException) -> None:
        """Fails the job for every process, even if this one's script catches `error` and lives on."""
        first = self.failure is None
        self.fail(error)
        if first:
            with contextlib.suppress(RuntimeError):  # If it is out of reach, the others find that out too.
                self.coordinator.call(GRACE_SECONDS, Coordinator.fail, self._as_job_error(error))

    def on_lost(self, address: str) -> JobError:
        if self.settings.replaceable and address != COORDINATOR:
            if (coordinator := self.services.get(Coordinator)) is not None:
                coordinator.lose(address)
            return ViewChanged(lost=address)
        self.fail(error := lost(address))
        return self.failure if isinstance(self.failure, JobError) else error

    @contextlib.contextmanager
    def joined(
        self, connect: Callable[[Settings, "ProcessContext"], Transport] = RpcTransport
    ) -> Iterator[None]:
        """Makes this process a member of its job for the length of a block.

        A normal exit waits for the other trainers and takes part in their ops. An exception leaves at once.
        """
        try:
            if self.settings.processes > 1:
                self._transport = connect(self.settings, self)
            if self.settings.replaceable and self.settings.role == "trainer":
                self.recovery.enter()
            yield
            if self.settings.role == "trainer":
                self.finish()
        except BaseException as error:
            if self.settings.replaceable and self._transport is not None and not self.stopped:
                self.abandon(error)  # Or the others would take it for a loss, and wait for a replacement.
            self._leave(graceful=self.stopped and self.failure is None)
            raise
        # The others wait here for the trainers. A trainer whose job has failed must not wait for anyone.
        self._leave(graceful=self.settings.role != "trainer" or self.failure is None)

    def finish(self) -> None:
        """Closes the Trainers that the script has left open."""
        for participant in list(self.participants.values()):
            participant.flush()
        if self.settings.trainers > 1:
            self.client.meet(CollectiveOp("exit", reduce=any), None, None)
        for participant in list(self.participants.values()):
            participant.finish()

    def _leave(self, graceful: bool) -> None:
        if not graceful:
            self.fail(JobError(f"{self.settings.name} failed, and the job with it.", self.settings.name))
        try:
            if graceful and self.settings.replaceable:
                try:
                    self.recovery.leave()
                except JobError as error:
                    self.fail(error)
            if self._transport is not None:
                self._transport.close(graceful)
        finally:
            self.ended = True
            self.pinned.clear()

    def _as_job_error(self, error: BaseException) -> JobError:
        return error if isinstance(error, JobError) else failed(self.settings.name, error)


class _Outbox:
    """Sends the coordinator's messages. Loss is noticed by the transport, so no answer is waited for."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context

    def commit(self, address: str, model: int, shard: int, commit: Commit) -> None:
        with contextlib.suppress(ViewChanged):
            self._context.transport.send(address, Request((model, shard), _commit, (commit,)), None)

    def drop(self, address: str, model: int) -> None:
        self._tell(address, ProcessContext.drop, model)

    def fail(self, address: str, error: JobError) -> None:
        if self._context.settings.has_coordinator:
            self._tell(address, ProcessContext.fail, error)

    def announce(self, news: str, address: str) -> None:
        name, _, incarnation = address.partition(":")
        report.send(news, {"process": name, "incarnation": int(incarnation or 0)})

    def _tell(self, address: str, method: Callable[..., None], argument: Any) -> None:
        with contextlib.suppress(RuntimeError):  # It may have left, or never have joined.
            self._context.transport.send(address, Request(ProcessContext, method, (argument,)), GRACE_SECONDS)


def _commit(shard: Any, commit: Commit) -> None:
    shard.commit(commit)


# The contexts that the public entry points find: this thread's own if it has one, else the innermost.
thread_context: ContextVar[ProcessContext | None] = ContextVar("thread_context", default=None)
_contexts = [ProcessContext(Settings())]


def current_context() -> ProcessContext:
    """The context for a new Trainer or `splitstep.job()`. Nothing that is handed one may ask again."""
    return thread_context.get() or _contexts[-1]


@contextlib.contextmanager
def running(
    settings: Settings, services: Mapping[Hashable, Callable[[ProcessContext], Any]] = {}
) -> Iterator[ProcessContext]:
    """Joins the job that `settings` describes, and makes it the current one. `services` are made first."""
    context = ProcessContext(settings)
    context.services |= {key: make(context) for key, make in services.items()}
    _contexts.append(context)
    try:
        with context.joined():
            yield context
    finally:
        _contexts.remove(context)


def finish_at_exit() -> None:
    """Has open Trainers closed at exit, before the libraries that are loaded by now shut themselves down."""
    atexit.unregister(_finish_plain_script)
    atexit.register(_finish_plain_script)


def _finish_plain_script() -> None:
    """Under plain `python`, the end of a script closes its Trainers too, unless an exception ended it."""
    if not hasattr(sys, "last_value"):
        _contexts[0].finish()


os.register_at_fork(after_in_child=_contexts[0].participants.clear)  # They are the parent's to close.
