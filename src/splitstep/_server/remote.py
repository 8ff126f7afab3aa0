"""Calling a method of an object on a server."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from splitstep._cluster import JobError, session
from splitstep._cluster.session import Session, rpc_timeout
from splitstep._server.meter import SERVER_METER


@dataclass(frozen=True)
class Remote:
    """An RRef, with the job's deadline and errors. It can be passed to any process of the job."""

    reference: Any
    worker: str
    timeout: float | None

    @classmethod
    def create(cls, worker: str, timeout: float | None, constructor: type, *args: Any) -> "Remote":
        with session().calling(worker, "start-up", timeout):
            return cls(session().agent.remote(worker, constructor, args, timeout=0), worker, timeout)

    def call(self, method: str, *args: Any) -> Any:
        return self.send(method, *args).wait()

    def send(self, method: str, *args: Any) -> "Reply":
        member = session()
        request = (self.reference, jax.enable_x64.value, method, args)
        with member.calling(self.worker, method, self.timeout):
            future = member.agent.rpc_async(self.worker, _invoke, request, timeout=rpc_timeout(self.timeout))
        return Reply(member, self, method, future)


@dataclass
class Reply:
    member: Session
    remote: Remote
    method: str
    future: Any
    seconds: float = 0.0  # Spent on the server, known after `wait`.

    def wait(self) -> Any:
        with self.member.calling(self.remote.worker, self.method, self.remote.timeout):
            result, self.seconds = self.future.wait()
        return result


def wait_all(replies: Mapping[int, Reply]) -> dict[int, Any]:
    """Unless the job has failed, no call is still running when this raises the first error."""
    results, errors = {}, []
    for key, reply in replies.items():
        try:
            results[key] = reply.wait()
        except JobError:
            raise
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results


def _invoke(reference: Any, x64: bool, method: str, args: tuple[Any, ...]) -> Any:
    start = time.perf_counter()
    with jax.enable_x64(x64), SERVER_METER.timing("compute", method):
        result, seconds = getattr(reference.local_value(), method)(*args), time.perf_counter() - start
    return result, seconds
