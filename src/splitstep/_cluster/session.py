"""This process's membership of a job: its RPC agent, its part in roll calls, and the job's failure.

The first failure sticks. After it every collective act raises it, so nothing is saved or waited for.
"""

import itertools
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from splitstep._cluster.coordinator import Coordinator
from splitstep._cluster.errors import JobError, failed, late, lost
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.roll_call import Act, Outcome
from splitstep._cluster.settings import Settings, trainer_name

if TYPE_CHECKING:
    from splitstep.rpc._agent import Agent

JOIN_SECONDS = 600.0
# A callee that waits for a third process names it at the deadline; this lets that answer arrive.
GRACE_SECONDS = 2.0
STOPPED_CODE = 128 + signal.SIGTERM


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.failure: BaseException | None = None
        self.ended = False
        self.stopped = False  # All the trainers have agreed to leave, after a signal.
        self.owners = itertools.count()
        # By owner: what takes part, for a Trainer, in an act that this trainer did not ask for.
        self.attendants: dict[int, Callable[[Outcome], None]] = {}
        # What the Trainers that were not closed must still do when the script ends.
        self.farewells: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._monitors: weakref.WeakSet[Monitor] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._agent: Agent | None = None
        self._connected = threading.Event()
        self._coordinator = Coordinator(settings.trainers)
        self.watch(self._coordinator.monitor)

    @property
    def agent(self) -> "Agent":
        # A peer's first call can arrive just before our own start_agent returns.
        self._connected.wait(JOIN_SECONDS if self.settings.master else 0)
        if self._agent is None:
            raise RuntimeError("This job has one process, and so no RPC.")
        return self._agent

    def watch(self, monitor: Monitor) -> None:
        """Ends the waits on `monitor` when the job fails."""
        with self._lock:
            self._monitors.add(monitor)
        if self.failure:
            monitor.fail(self.failure)

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error
            monitors = sorted(self._monitors, key=lambda monitor: monitor.outer)
        for monitor in monitors:
            monitor.fail(self.failure)

    def abandon(self, error: BaseException) -> None:
        """Fails the job for every trainer, even if this one's script catches `error` and lives on."""
        name, first = self.settings.name, self.failure is None
        self.fail(error)
        if first and self.settings.index:
            news = error if isinstance(error, JobError) else failed(name, error)
            with suppress(RuntimeError):  # If trainer 0 is out of reach, the others find that out too.
                self.agent.rpc_sync(trainer_name(0), _fail, (news,), timeout=GRACE_SECONDS)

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

    @contextmanager
    def calling(self, worker: str, what: str, timeout: float | None) -> Iterator[None]:
        """Turns RPC's errors in a call to `worker` into the job's."""
        from splitstep.rpc import RpcTimeoutError, WorkerLostError

        try:
            yield
        except WorkerLostError as error:
            self.fail(lost(worker))
            first = self.failure if isinstance(self.failure, JobError) else lost(worker)
            raise first from error
        except RpcTimeoutError as error:
            raise late([worker], what, timeout) from error

    def meet(self, act: Act, value: Any, timeout: float | None) -> Any:
        """Answers roll calls with `act` until it is chosen, and returns its tally."""
        while True:
            self.check()
            outcome = self._coordinate(Coordinator.answer, str(act), timeout, act, value)
            if outcome.act == act:
                return outcome.tally
            if not outcome.act.idle and outcome.act.owner in self.attendants:
                self.attendants[outcome.act.owner](outcome)

    def gather(self, label: str, value: Any, timeout: float | None) -> list[Any]:
        """Every trainer's value, in order; `None` for one that is idle."""
        return list(self.meet(Act(label), value, timeout))

    def advance(self, owner: int, bound: int | None, stepped: bool, timeout: float | None) -> Act | None:
        """See `Coordinator.advance`."""
        urgent: Act | None = self._coordinate(Coordinator.advance, "step", timeout, owner, bound, stepped)
        return urgent

    def _coordinate(self, method: Callable[..., Any], what: str, timeout: float | None, *args: Any) -> Any:
        arguments = (self.settings.index, *args, timeout)
        try:
            if self.settings.index == 0:
                return method(self._coordinator, *arguments)
            with self.calling(trainer_name(0), what, timeout):
                result = self.agent.rpc_sync(
                    trainer_name(0), _on_coordinator, (method, *arguments), timeout=rpc_timeout(timeout)
                )
            if isinstance(result, JobError):
                raise result
            return result
        except BaseException as error:
            self.fail(error)  # Our answer may stand in the roll call, so we cannot give another.
            raise

    def connect(self) -> None:
        from splitstep.rpc._agent import start_agent

        settings = self.settings
        try:
            self._agent = start_agent(
                settings.name,
                settings.rank,
                settings.processes,
                init_method=f"tcp://{settings.master}",
                secret=settings.secret,
                join_timeout=JOIN_SECONDS,
            )
        finally:
            self._connected.set()
        self._agent.on_worker_lost(lambda error: self.fail(lost(error.worker)))

    def end(self, graceful: bool) -> None:
        if not graceful:
            self.fail(JobError(f"{self.settings.name} failed, and the job with it.", self.settings.name))
        try:
            if self._agent is not None:
                self._agent.shutdown(graceful=graceful)
        finally:
            self.ended = True
            self.attendants.clear()


def rpc_timeout(timeout: float | None) -> float:
    """The limit for a call whose callee itself waits for at most `timeout`."""
    return 0 if timeout is None else timeout + GRACE_SECONDS


def _on_coordinator(method: Callable[..., Any], *args: Any) -> Any:
    try:
        return method(session()._coordinator, *args)
    except JobError as error:
        return error  # As a value, so that its message reaches the user without our traceback.
    except BaseException as error:
        return failed(trainer_name(0), error)


def _fail(error: JobError) -> None:
    session().fail(error)


_current = Session(Settings())


def session() -> Session:
    return _current


@contextmanager
def running(settings: Settings) -> Iterator[None]:
    """Makes this process a member of the job that `settings` describes.

    A normal exit waits for the other trainers and serves their rounds. An exception drops out at once.
    """
    global _current
    previous, current = _current, Session(settings)
    _current = current
    try:
        try:
            if settings.processes > 1:
                current.connect()
            yield
            for reference in current.farewells:
                if current.failure is None and (farewell := reference()):
                    farewell()
            if settings.role == "trainer" and settings.trainers > 1:
                current.meet(Act("exit"), None, None)
        except BaseException:
            current.end(graceful=current.stopped and current.failure is None)
            raise
        # Servers wait here for the trainers. A trainer whose job failed must not wait for anyone.
        current.end(graceful=settings.role != "trainer" or current.failure is None)
    finally:
        _current = previous
