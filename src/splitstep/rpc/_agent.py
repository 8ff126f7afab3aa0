"""`Agent`, which is one worker of one RPC group. A process may hold several, and they share nothing."""

import dataclasses
import functools
import math
import operator
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._calls.callee import Callee, Deferred, serving
from ._calls.caller import Caller
from ._calls.codec import Codec
from ._calls.ref_counter import Id
from ._calls.references import Fork, OwnedValue, References
from ._errors import WorkerLostError
from ._future import Future
from ._hooks import Hooks
from ._membership.group import Group
from ._membership.joining import RendezvousServer
from ._membership.peer import Peer, PeerInfo, receive_control, send_control
from ._membership.rendezvous import Rendezvous, rendezvous_at
from ._options import UNSET_TIMEOUT, SocketBackendOptions, WorkerInfo, limit_of
from ._rref import RRef, creation_error
from ._serialization.failure import RemoteFailure
from ._threads import ThreadPool
from ._transport.channel import CREATE, Channel, MessageStats
from ._transport.network import Network

__all__ = ["Agent", "Deferred", "Keywords", "current_agent", "start_agent"]

To = str | int | WorkerInfo | Peer
Keywords = Mapping[str, Any] | None

_RANK_BITS = 24
_THREAD_PATIENCE = 0.5


class Agent:
    """A worker's end of an RPC group. Constructing one joins the group; `serve` starts answering calls."""

    service: Any = None  # What this worker offers. The functions that it runs find it by `current_agent()`.

    def __init__(
        self,
        name: str,
        rank: int,
        world_size: int | None,
        options: SocketBackendOptions,
        rendezvous: Rendezvous | None = None,
        hooks: Hooks | None = None,
    ) -> None:
        options.__post_init__()  # Options can be changed after they are made.
        self.info = WorkerInfo(name, operator.index(rank))
        if not 0 <= rank < (1 << _RANK_BITS if world_size is None else world_size):
            raise ValueError(f"rank must be at least 0 and below world_size ({world_size}), but got {rank}.")
        self.options = options
        self.hooks = hooks or Hooks()
        self._default_limit = limit_of(options.rpc_timeout)
        self._rref_type = self.hooks.rref_type or RRef
        self._built, self._serving = threading.Event(), threading.Event()
        self._closing = threading.Lock()
        rendezvous = rendezvous or rendezvous_at(options.init_method)

        self.threads = threads = ThreadPool(f"splitstep-rpc-{name}")
        self._network = network = Network(options, rendezvous.host, threads)
        uid = secrets.randbits(63 - _RANK_BITS) << _RANK_BITS | self.info.id
        member = PeerInfo(self.info, uid, network.open(self._on_connection), options.max_message_bytes)
        self.group = group = Group(member, world_size, options.failure_timeout, threads)
        self.references = References(group, lambda peer, batch: self.caller.post_notes(peer, batch))
        codec = Codec(self.references, self.hooks, options.max_message_bytes, self._rref_of)
        self.caller = Caller(group, network, codec, self.hooks, threads)
        self.callee = Callee(self, name, codec, self.references, self.hooks, threads)
        self._rendezvous_server = RendezvousServer(group, network, rendezvous)
        group.on_gone = self._worker_gone
        group.on_leaving = functools.partial(self.caller.drain, math.inf)
        self._built.set()
        try:
            for loop in (self.caller.keep_time, self.callee.watch, self.references.deliver):
                threads.run(loop)
            self._rendezvous_server.join(limit_of(options.join_timeout))
        except BaseException:
            self._close(graceful=False)
            raise

    def serve(self) -> None:
        """Start answering calls. Those that came earlier have waited."""
        self._serving.set()

    def limit(self, timeout: float | None) -> float:
        """Return a call's time limit in seconds: its `timeout`, the default, or infinity."""
        return self._default_limit if timeout is None or timeout == UNSET_TIMEOUT else limit_of(timeout)

    def rpc_sync(
        self,
        to: To,
        func: Callable[..., Any],
        args: Sequence[Any] | None = (),
        kwargs: Keywords = None,
        timeout: float | None = UNSET_TIMEOUT,
    ) -> Any:
        """Run a function on a worker, and return its result."""
        return self.caller.call(self._find(to), _request(func, args, kwargs), self.limit(timeout))

    def rpc_async(
        self,
        to: To,
        func: Callable[..., Any],
        args: Sequence[Any] | None = (),
        kwargs: Keywords = None,
        timeout: float | None = UNSET_TIMEOUT,
    ) -> Future[Any]:
        """Start a function on a worker, and return a future of its result."""
        return self.caller.start(self._find(to), _request(func, args, kwargs), self.limit(timeout))

    def remote(
        self,
        to: To,
        func: Callable[..., Any],
        args: Sequence[Any] | None = (),
        kwargs: Keywords = None,
        timeout: float | None = UNSET_TIMEOUT,
    ) -> RRef[Any]:
        """Start a function on a worker, and return a reference to its result, which stays there."""
        peer, request, limit = self._find(to), _request(func, args, kwargs), self.limit(timeout)
        claim = self.references.new_owned() if peer is self.group.me else self.references.new_fork(peer)
        creates = claim.id, claim.fork_id if isinstance(claim, Fork) else None
        rref = self._rref_of(claim, peer.info)
        rref._creation = creation = self.caller.start(peer, request, limit, CREATE, creates, claim)
        creation._when_done(functools.partial(self._created, creation, claim))
        return rref

    def get_worker_info(self, name: To | None = None) -> WorkerInfo:
        """Return the name and rank of a worker, by default this one."""
        return self.info if name is None else self._find(name).info

    def get_worker_infos(self) -> list[WorkerInfo]:
        """Return the group's live workers in order of rank."""
        with self.group.changed:
            return sorted((peer.info for peer in self.group.members.values()), key=lambda info: info.id)

    def on_worker_lost(self, callback: Callable[[WorkerLostError], object]) -> None:
        """Call back, on a thread of its own, for each worker that is or has been lost."""
        self.group.watch(callback)

    def traffic(self) -> MessageStats:
        """Return how many messages and bytes calls have moved, those in shared memory too."""
        return dataclasses.replace(self._network.traffic)

    def shutdown(self, graceful: bool = True, timeout: float = 0) -> list[WorkerLostError]:
        """Leave the group, and return the workers that were lost before that."""
        deadline = time.monotonic() + limit_of(timeout)
        drained = False
        try:
            if graceful and not self.group.closed:
                if self.group.world_size is None:
                    self.caller.drain(deadline)
                    self.group.withdraw(deadline)
                    self.caller.drain(deadline)
                else:
                    self._rendezvous_server.close()
                    self.group.wait_for_quiet(self.caller.drain, deadline)
                drained = True
        finally:
            self._close(drained)
        return list(self.group.lost)

    @staticmethod
    def id_text(identifier: Id) -> str:
        """Format the id of a value or fork as PyTorch does."""
        return f"GloballyUniqueId(created_on={identifier[0] % (1 << _RANK_BITS)}, local_id={identifier[1]})"

    def _find(self, to: To) -> Peer:
        if type(to) is str and (peer := self.group.directory.get(to)) is not None and not peer.gone:
            return peer
        return to if isinstance(to, Peer) else self.group.find(to)

    def _rref_of(self, claim: OwnedValue | Fork, owner: WorkerInfo) -> RRef[Any]:
        rref: RRef[Any] = object.__new__(self._rref_type)
        rref._agent, rref._claim, rref._owner = self, claim, owner
        return rref

    def _created(self, creation: Future[Any], claim: OwnedValue | Fork) -> None:
        """Tell the owner, and so every user of the value, if a `remote` call has failed."""
        if creation._error is not None:
            failure = RemoteFailure.of(creation_error(creation._error), self.info.name)
            if isinstance(claim, OwnedValue):
                claim.fail(failure)
            else:
                self.references.report_failed(claim, failure)

    def _on_connection(self, channel: Channel) -> None:
        self._built.wait()
        traffic, channel.traffic = channel.traffic, MessageStats()
        purpose, *details = receive_control(channel, math.inf)
        if purpose == "join":
            self._rendezvous_server.answer(channel, *details)
        elif details[0] != self.group.me.uid:  # It means a worker that had this address before.
            send_control(channel, "unknown")
            channel.close()
        elif purpose == "link":
            with self.group.changed:
                send_control(channel, "linked")
                self.group.add(details[1], channel)
        else:
            self._serving.wait()
            with self.group.changed:
                peer = self.group.members.get(details[1])
            if peer is None:
                raise ConnectionResetError("it is no longer a member")
            channel.traffic = traffic
            self.callee.serve(peer, channel, details[2])

    def _worker_gone(self, peer: Peer) -> None:
        self.caller.worker_gone(peer)
        self.references.worker_gone(peer)
        if self.group.world_size is None and not self.group.closed:
            self._rendezvous_server.succeed()

    def _close(self, graceful: bool) -> None:
        with self._closing:
            if self.group.closed:
                return
            self._rendezvous_server.close()
            self.group.close(graceful)
            self._network.close()
            self.references.close()
            self.callee.close()
            self._serving.set()
        self.threads.close(_THREAD_PATIENCE)


def _request(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    if not callable(func):
        raise TypeError(f"func must be callable, but got {func!r}.")
    if type(args) is not tuple:
        if args is not None and not isinstance(args, tuple | list):
            raise TypeError(
                f"args must be a tuple or a list, but got {type(args).__name__}. Write args=(x,)."
            )
        args = tuple(args or ())
    if kwargs is not None and type(kwargs) is not dict:
        if not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, but got {type(kwargs).__name__}.")
        kwargs = dict(kwargs)
    return func, args, kwargs


def current_agent() -> Agent:
    """Return the agent whose request this thread is running."""
    agent: Agent | None = serving.agent
    if agent is None:
        raise RuntimeError(
            "current_agent() is for functions that are called by RPC, and this thread runs none."
        )
    return agent


def start_agent(
    name: str,
    rank: int,
    world_size: int | None,
    *,
    service: Any = None,
    may_host: bool = True,
    **options: Any,
) -> Agent:
    """Join a group with an agent that `init_rpc` knows nothing of.

    `service` is in place before the first call is served. Unless `may_host`, the agent neither founds a
    dynamic group nor takes over its rendezvous. Other keywords are `SocketBackendOptions`.
    """
    settings = SocketBackendOptions(**options)
    rendezvous = rendezvous_at(settings.init_method)
    rendezvous.may_host = may_host
    agent = Agent(name, rank, world_size, settings, rendezvous)
    agent.service = service
    agent.serve()
    return agent
