"""References to values on other workers."""

import copy
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from ._calls.callee import ASYNC_MARK, Deferred, serving
from ._calls.ref_counter import Id
from ._calls.references import Fork, OwnedValue, References
from ._errors import RpcTimeoutError, WorkerLostError
from ._future import Future
from ._membership.peer import Peer
from ._options import UNSET_TIMEOUT, WorkerInfo
from ._serialization.failure import Relayed, RemoteFailure
from ._serialization.pickling import Reference

if TYPE_CHECKING:
    from ._agent import Agent

T = TypeVar("T")

_CONFIRM_SECONDS = 1.0


class DefaultAgent:
    """Holds the agent that `init_rpc` started, if any."""

    agent: "Agent | None" = None

    @classmethod
    def get(cls) -> "Agent":
        if cls.agent is None:
            raise RuntimeError("RPC has not been initialized. Call init_rpc() first.")
        return cls.agent


class RRef(Reference, Generic[T]):
    """A reference to a value that stays on its owner, and is freed when the last reference to it goes.

    `RRef(value)` makes one that this worker owns, and `remote` one that another does.
    """

    _agent: "Agent"
    _claim: OwnedValue | Fork
    _owner: WorkerInfo
    _creation: Future[Any] | None = None  # On the worker that called `remote`.

    def __init__(self, value: T, type_hint: Any = None) -> None:
        self._agent = serving.agent or DefaultAgent.get()
        self._owner = self._agent.info
        self._claim = self._agent.references.new_owned()
        self._claim._settle(value, None)

    def owner(self) -> WorkerInfo:
        """Return the worker that has the value."""
        return self._owner

    def owner_name(self) -> str:
        """Return the name of the worker that has the value."""
        return self._owner.name

    def is_owner(self) -> bool:
        """Whether this worker has the value."""
        return type(self._claim) is OwnedValue

    def confirmed_by_owner(self) -> bool:
        """Whether the owner knows of this reference. It waits up to a second for one that was passed here."""
        if isinstance(self._claim, OwnedValue):
            return True
        if self._creation is not None:
            return self._creation.done() and self._creation._error is None
        return self._agent.references.is_confirmed(self._claim, _CONFIRM_SECONDS)

    def local_value(self) -> T:
        """Return the value itself, on its owner. It waits while the value is being made."""
        if not isinstance(self._claim, OwnedValue):
            raise RuntimeError(
                f"For {self}, can't call localValue() on user {self._agent.info}. "
                f"Call it on owner {self._owner}, or call to_here() for a copy."
            )
        return self._own_value(self._claim, math.inf)

    def to_here(self, timeout: float = UNSET_TIMEOUT) -> T:
        """Return a copy of the value, or on its owner the value itself. A timeout leaves the RRef usable."""
        agent, creation = self._agent, self._creation
        limit = agent.limit(timeout)
        if isinstance(self._claim, OwnedValue):
            return self._own_value(self._claim, limit)
        owner = self._find_owner("call to_here() on it")
        request = to_here, (self._claim.id,), None
        value: T
        if creation is None or creation._done:
            value = agent.caller.call(owner, request, limit, self._claim)
            return value
        # Asking now saves a round trip, but the wait must also end if the creation fails.
        fetch = agent.caller.start(owner, request, limit, claim=self._claim)
        creation._when_done(functools.partial(agent.caller.end_with, creation, fetch))
        fetch._wait(math.inf)
        self._check_creation()
        value = fetch.value()
        return value

    def rpc_sync(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Return a proxy whose methods run the value's on the owner: `rref.rpc_sync().method(*args)`."""
        return _Proxy(self, self._agent.rpc_sync, timeout)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Return a proxy whose methods start the value's on the owner, and return futures."""
        return _Proxy(self, self._agent.rpc_async, timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Return a proxy whose methods start the value's on the owner, and return RRefs."""
        return _Proxy(self, self._agent.remote, timeout)

    def __repr__(self) -> str:
        claim, name = self._claim, self._agent.id_text
        if isinstance(claim, OwnedValue):
            return f"OwnerRRef({name(claim.id)})"
        return f"UserRRef(rref_id={name(claim.id)}, fork_id={name(claim.fork_id)})"

    def __reduce__(self) -> NoReturn:
        self._check_open("call fork an UserRRef")
        raise RuntimeError(
            "Can not pickle rref in python pickler: an RRef can only travel in a call or a result."
        )

    def _own_value(self, owned: OwnedValue, limit: float) -> T:
        if not owned._done and not owned._wait(limit):
            raise RpcTimeoutError(
                f"to_here() timed out after {limit:g} s: {self._owner.name!r} is still making the value."
            )
        if type(owned._value) is RemoteFailure:
            raise self._agent.hooks.error(owned._value)
        value: T = owned._value
        return value

    def _find_owner(self, action: str) -> Peer:
        self._check_open(action)
        self._check_creation()
        claim, group = self._claim, self._agent.group
        if isinstance(claim, OwnedValue):
            return group.me
        if (peer := group.members.get(claim.owner)) is None:
            last = group.directory.get(self._owner.name)
            if last is not None and last.uid == claim.owner:
                raise last.lost()
            raise WorkerLostError(self._owner.name, "it has gone, and the value of this RRef with it")
        return peer

    def _check_open(self, action: str) -> None:
        if self._agent.references.closed:
            raise RuntimeError(f"This RRef was deleted when RPC shut down. Cannot {action} after deletion.")

    def _check_creation(self) -> None:
        if self._creation is not None and self._creation._error is not None:
            raise creation_error(self._creation._error)

    def _check_sendable(self, references: References) -> None:
        self._check_open("call fork an UserRRef")
        if references is not self._agent.references:
            raise RuntimeError("This RRef belongs to another RPC group.")


def creation_error(error: BaseException) -> BaseException:
    """Return what users of an RRef see when the `remote` call that made it ended with `error`."""
    if isinstance(error, RpcTimeoutError):
        return RpcTimeoutError(f"RRef creation via remote() timed out. {error}")
    return copy.copy(error)


def to_here(target: "RRef[Any] | Id") -> Any:
    """Return an RRef's value, on its owner. A caller that keeps its fork meanwhile may send just the id."""
    owned = target._claim if isinstance(target, RRef) else serving.agent.references.find_owned(target)
    assert isinstance(owned, OwnedValue)
    if not owned._done:
        owned._wait(math.inf)
    if type(owned._value) is RemoteFailure:
        raise Relayed(owned._value)
    return owned._value


class _Method:
    """A method of an RRef's value, as a function that errors can name."""

    def __init__(self, name: str) -> None:
        self.__qualname__ = name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self.__qualname__,)

    def __call__(self, rref: RRef[Any], /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(to_here(rref), self.__qualname__)
        result = method(*args, **kwargs)
        return Deferred(result) if hasattr(method, ASYNC_MARK) else result


class _Proxy:
    """Turns a method call on itself into a remote call of that method of an RRef's value."""

    def __init__(self, rref: RRef[Any], call: Callable[..., Any], timeout: float) -> None:
        self.__target = rref, call, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        rref, call, timeout = self.__target

        def method(*args: Any, **kwargs: Any) -> Any:
            return call(rref._find_owner("call its methods"), _Method(name), (rref, *args), kwargs, timeout)

        return method
