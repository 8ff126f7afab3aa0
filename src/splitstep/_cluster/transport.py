"""Carries calls between the processes of a job.

A process offers *services*: objects, each under a key. A `Request` names a key and one of that object's
methods. A method that returns a `concurrent.futures.Future` is answered when the future is done.
"""

import contextlib
import os
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from splitstep._cluster.errors import JobError
from splitstep._cluster.settings import COORDINATOR, Settings

if TYPE_CHECKING:  # A job of one process loads no RPC.
    from splitstep.rpc._agent import Agent

T = TypeVar("T")
JOIN_SECONDS = 600.0
_LEAVE_SECONDS = 5.0


class NoAnswerError(Exception):
    """A call was not answered by its deadline."""


class Request(NamedTuple):
    """A call of `method` on the service that has this key in the process that is called."""

    key: Hashable
    method: Callable[..., Any]
    args: tuple[Any, ...]
    sender: str = ""  # Its address, where processes can be replaced.
    epoch: int | None = None  # Of the view that a trainer has made it under.


class Endpoint(Protocol):
    """The process that a transport works for."""

    def serve(self, request: Request) -> Any: ...

    def on_lost(self, address: str) -> JobError:
        """Hears that another process is lost. Returns the error for the calls that needed it."""


class Transport(Protocol):
    """Calls other processes. A lost one is a `JobError` that names it, and a late one a `NoAnswerError`."""

    def call(self, process: str, request: Request, timeout: float | None) -> Any:
        """Has another process serve `request`, and waits for the result."""

    def send(self, process: str, request: Request, timeout: float | None) -> Callable[[], Any]:
        """Starts a call, and returns what waits for it. The arguments' memory may be reused at once."""

    def close(self, graceful: bool) -> None:
        """Leaves the job. A graceful leave goes on serving until all the others leave too."""


def own_host(settings: Settings) -> str:
    """The address that this process's RPC listens on, and so the only one for a framework's collectives."""
    from splitstep.rpc._transport.network import listening_host

    master = settings.master.rpartition(":")[0].strip("[]")
    return listening_host(master, os.environ.get("SPLITSTEP_INTERFACE") or None)


class RpcTransport:
    """A `Transport` over `splitstep.rpc`. Constructing it joins the job's RPC group."""

    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        from splitstep.rpc._agent import start_agent

        self._endpoint = endpoint
        self._open = settings.replaceable  # Whether the group admits newcomers.
        self.agent: Agent = start_agent(
            settings.address,
            settings.rank + settings.incarnation * settings.processes,
            None if self._open else settings.processes,
            service=endpoint,
            may_host=not self._open or settings.role == COORDINATOR,
            init_method=f"tcp://{settings.master}",
            secret=settings.secret,
            join_timeout=JOIN_SECONDS,
        )
        self.agent.on_worker_lost(lambda error: endpoint.on_lost(error.worker))

    def call(self, process: str, request: Request, timeout: float | None) -> Any:
        call = partial(self.agent.rpc_sync, process, _serve, request, timeout=timeout or 0)
        return self._translated(process, call)

    def send(self, process: str, request: Request, timeout: float | None) -> Callable[[], Any]:
        start = partial(self.agent.rpc_async, process, _serve, request, timeout=timeout or 0)
        return partial(self._translated, process, self._translated(process, start).wait)

    def close(self, graceful: bool) -> None:
        if not self._open:
            self.agent.shutdown(graceful=graceful)
            return
        with contextlib.suppress(TimeoutError):  # The job is over, so a frozen process holds nobody up.
            self.agent.shutdown(graceful=graceful, timeout=_LEAVE_SECONDS)

    def _translated(self, process: str, work: Callable[[], T]) -> T:
        """Returns `work()`, and turns RPC's errors about `process` into the job's."""
        try:
            return work()
        except (RuntimeError, TimeoutError) as error:
            from splitstep.rpc import RpcTimeoutError, WorkerLostError

            if isinstance(error, WorkerLostError) or process not in self.agent.group.directory:
                raise self._endpoint.on_lost(process) from error
            if isinstance(error, RpcTimeoutError):
                raise NoAnswerError from error
            raise


def _serve(*request: Any) -> Any:
    from splitstep.rpc._agent import Deferred, current_agent

    result = current_agent().service.serve(Request(*request))
    return Deferred(result) if isinstance(result, Future) else result
