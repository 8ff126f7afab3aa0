"""Autograd contexts: which exist on this worker, which one a thread is in, and their release.

A context spreads with the calls made in it, and its release follows the same paths.
"""

import collections
import contextlib
import itertools
import secrets
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from splitstep.rpc import WorkerLostError
from splitstep.rpc._interrupts import Lock
from splitstep.rpc._rref import DefaultAgent

if TYPE_CHECKING:
    from ._backward import BackwardPass

_SERIAL_BITS = 48  # The creator's rank is above them.
_REMEMBERED = 1 << 14  # Released ids, so that a call which its release overtook does not revive a context.


class Origin(NamedTuple):
    """Where a tensor was sent from, and so where its gradient goes."""

    worker: str
    context_id: int
    number: int


class Context:
    """This worker's part of one distributed autograd context."""

    def __init__(self, context_id: int, creator: str) -> None:
        self.id = context_id
        self.creator = creator
        self.released = False
        self.callers: set[str] = set()
        self.callees: set[str] = set()
        self.sends: dict[int, Tensor] = {}
        self.copies: dict[Tensor, Origin] = {}  # Parameters that arrived. They stay leaves.
        self.passes: dict[int, BackwardPass] = {}
        self.gradients: dict[Tensor, Tensor] = {}
        self.lock = Lock()  # Of the gradients.


class _CurrentContext(threading.local):
    """The autograd context that a thread's calls belong to."""

    context: Context | None = None
    borrowed = False  # A future's callback continues its call's context, but may open another.


this_thread = _CurrentContext()


@contextlib.contextmanager
def inside(context: Context | None, borrowed: bool = False) -> Iterator[None]:
    """Make this thread's calls belong to `context` for the length of a block."""
    outer = this_thread.context, this_thread.borrowed
    this_thread.context, this_thread.borrowed = context, borrowed
    try:
        yield
    finally:
        this_thread.context, this_thread.borrowed = outer


class Contexts:
    """The autograd contexts on one worker, from `init_rpc` to `shutdown`."""

    def __init__(self, name: str, rank: int) -> None:
        self.name = name
        self.live: dict[int, Context] = {}
        self._released: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._lock = Lock()
        # A random start keeps ids apart from those of an earlier worker with this rank.
        self._ids = itertools.count(rank << _SERIAL_BITS | secrets.randbits(_SERIAL_BITS - 1))

    def new_id(self) -> int:
        return next(self._ids)

    def create(self) -> Context:
        context = Context(self.new_id(), self.name)
        self.live[context.id] = context
        return context

    def join(self, context_id: int, creator: str, caller: str) -> Context | None:
        """Return the context of a call that has arrived, or None if it is over."""
        with self._lock:
            if context_id in self._released:
                return None
            if (context := self.live.get(context_id)) is None:
                context = self.live[context_id] = Context(context_id, creator)
            context.callers.add(caller)
        return context

    def find(self, context_id: int) -> Context:
        if (context := self.live.get(context_id)) is None:
            raise RuntimeError(
                f"Could not find autograd context with id: {context_id}. "
                f"It has ended, or no call in it has reached {self.name!r}."
            )
        return context

    def release(self, context_id: int) -> None:
        """Free a context here, and on the workers that this one called in it."""
        with self._lock:
            self._released[context_id] = None
            if len(self._released) > _REMEMBERED:
                self._released.popitem(last=False)
            context = self.live.pop(context_id, None)
        if context is None:
            return
        context.released = True  # Before reading the callees: a call adds to them first, then checks this.
        for backward_pass in list(context.passes.values()):
            backward_pass.fail(RuntimeError("The autograd context ended during a backward pass."))
        for table in (context.sends, context.copies, context.passes, context.gradients):
            table.clear()
        if (agent := DefaultAgent.agent) is not None:
            with inside(None):
                for callee in context.callees - {self.name, context.creator}:
                    agent.rpc_async(callee, _release, (context_id,), None, 0)

    def worker_lost(self, error: WorkerLostError) -> None:
        """Release what only the lost worker could have released, and end the passes that need it."""
        for context in list(self.live.values()):
            for backward_pass in list(context.passes.values()):
                if error.worker == backward_pass.starter:
                    backward_pass.fail(WorkerLostError(error.worker, error.reason))
            orphaned = context.callers == {error.worker} and context.creator != self.name
            context.callers.discard(error.worker)
            if orphaned or context.creator == error.worker:
                self.release(context.id)


def contexts() -> Contexts:
    """Return this worker's autograd contexts."""
    found: Contexts | None = getattr(DefaultAgent.get().hooks, "contexts", None)
    if found is None:
        raise RuntimeError("Distributed autograd needs RPC to be initialized with BackendType.TENSORPIPE.")
    return found


def _release(context_id: int) -> None:
    contexts().release(context_id)
