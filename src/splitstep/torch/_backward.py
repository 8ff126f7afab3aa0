"""A backward pass over several workers.

As in PyTorch, a tensor that is sent leaves a *send* node in the sender's graph, and has a *recv* node as its
history on the receiver. A pass has two phases:

1. Marking. The starter follows recv nodes to their send nodes, worker by worker, until it has found all that
   its roots depend on. No other send node is waited for, so an unused result holds nothing up.
2. Running. Each worker runs PyTorch's engine once, from its marked send nodes. A recv node passes its
   gradient to its send node, which waits for it. So each node and hook runs once, on its whole gradient.

Send nodes run only when nothing else is ready, and the newest first. The gradient of one depends only on what
was sent after it, so these waits form no cycle.

The first gradient to reach a worker starts its engine, and that call returns when the engine and the calls it
made have ended. The starter thus learns of the end of all, and of any error.
"""

import collections
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from splitstep.rpc import Future, RpcTimeoutError
from splitstep.rpc._interrupts import Condition
from splitstep.rpc._rref import DefaultAgent

from . import _gradients
from ._calls import call_all
from ._contexts import Context, Origin, contexts, inside

_ABOVE_SENDS = 1 << 56  # The engine runs the ready node with the highest sequence number.
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)  # It makes a recv node differentiable.
_send_numbers = itertools.count()


class _Running(threading.local):
    backward_pass: "BackwardPass | None" = None


_running = _Running()


class _Send(torch.autograd.Function):
    """A root of the sender's graph, whose gradient comes from the worker that received the tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, number: int) -> Tensor:
        ctx.number, ctx.device = number, tensor.device
        return _ANCHOR.new_empty(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, None]:
        assert _running.backward_pass is not None  # Only a pass has send nodes among its roots.
        gradient = _running.backward_pass.await_gradient(ctx.number)
        return None if gradient is None else gradient.to(ctx.device), None


class _Recv(torch.autograd.Function):
    """The history of a received tensor, which passes its gradient back to the sender."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], origin: Origin) -> Tensor:
        ctx.splitstep_origin = origin
        ctx.set_materialize_grads(False)
        return boxed.pop()  # An input would be returned as a view, which cannot be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        if _running.backward_pass is None:
            raise RuntimeError(
                f"This graph continues on {ctx.splitstep_origin.worker!r}, where Tensor.backward() cannot "
                "follow. Call autograd.backward(context_id, roots), or detach() the received tensor."
            )
        _running.backward_pass.send_back(ctx.splitstep_origin, gradients[0])
        return None, None, None


def add_send_node(context: Context, tensor: Tensor) -> int | None:
    """Record that `tensor` is being sent. Return its send node's number, or None in inference mode."""
    number = next(_send_numbers)
    with torch.enable_grad():
        send = _Send.apply(tensor, number)  # type: ignore[no-untyped-call]
    if send.grad_fn is None:
        return None
    send.grad_fn._set_sequence_nr(number)
    context.sends[number] = send
    return number


def add_recv_node(tensor: Tensor, origin: Origin) -> Tensor:
    """Return a received tensor with a history that leads to its origin."""
    with torch.enable_grad():
        arrived: Tensor = _Recv.apply(_ANCHOR, [tensor], origin)  # type: ignore[no-untyped-call]
    return arrived


class BackwardPass:
    """One worker's part of one backward pass."""

    def __init__(self, context: Context, pass_id: int, starter: str, retain_graph: bool) -> None:
        self.starter = starter
        self._context = context
        self._id = pass_id
        self._retain_graph = retain_graph
        self._agent = DefaultAgent.get()
        self._roots: list[Tensor] = []
        self._nodes: set[Any] = set()
        self._leaves: dict[Tensor, Any] = {}  # Each with the node that accumulates its gradient.
        self._owed: collections.Counter[str] = collections.Counter()  # Gradients yet to come for each worker.
        self._outbox: dict[str, dict[int, Tensor | None]] = {}
        self._taken: dict[Tensor, Tensor] = {}
        self._changed = Condition()
        self._inbox: dict[int, Tensor | None] = {}
        self._started = False
        self._unanswered = 0
        self._error: BaseException | None = None

    def mark(self, roots: Sequence[Tensor]) -> list[Origin]:
        """Add roots, and return the origins that they are the first to depend on."""
        self._roots += roots
        origins, nodes = [], self._nodes
        stack: list[Any] = [root.grad_fn for root in roots]
        while stack:
            node = stack.pop()
            if node is None or node in nodes:
                continue
            nodes.add(node)
            if edges := node.next_functions:
                stack += [edge[0] for edge in edges]
                origin = getattr(node, "splitstep_origin", None)
            elif (leaf := getattr(node, "variable", None)) is not None:
                self._leaves[leaf] = node
                origin = self._context.copies.get(leaf)
            else:
                continue
            if origin is not None:
                origins.append(origin)
                self._owed[origin.worker] += 1
        return origins

    def receive(self, gradients: dict[int, Tensor | None]) -> None:
        """Take gradients for send nodes. The first call runs the pass."""
        with self._changed:
            self._inbox.update(gradients)
            gradients.clear()  # The caller's frame would keep them for as long as the pass runs.
            first, self._started = not self._started, True
            self._changed.notify_all()
        if first:
            try:
                self._run()
            except RuntimeError:
                raise
            except Exception as error:  # PyTorch reports any failure of a pass as a RuntimeError.
                raise RuntimeError(f"Error on Node {self._agent.info.id}: {error}") from error
            finally:
                self._context.passes.pop(self._id, None)
                self._error = None  # Its traceback refers to this pass, and so to the whole graph.

    def fail(self, error: BaseException) -> None:
        """End the pass's waits with an error."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def await_gradient(self, number: int) -> Tensor | None:
        """Post the gradients that are ready, then wait for that of a send node and return it."""
        for worker in list(self._outbox):
            self._post(worker)
        self._wait_for(lambda: number in self._inbox)
        return self._inbox.pop(number)

    def send_back(self, origin: Origin, gradient: Tensor | None) -> None:
        """Queue a gradient for its origin. Those for one worker leave together, or before a wait."""
        self._outbox.setdefault(origin.worker, {})[origin.number] = (
            None if gradient is None else gradient.cpu()
        )
        self._owed[origin.worker] -= 1
        if not self._owed[origin.worker]:
            self._post(origin.worker)

    def _run(self) -> None:
        for node in self._nodes:
            if (number := node._sequence_nr()) < _ABOVE_SENDS and not isinstance(node, _Send._backward_cls):
                node._set_sequence_nr(number + _ABOVE_SENDS)
        with contextlib.ExitStack() as stack:
            reduced = stack.enter_context(_gradients.lent_to_ddp(self._context, self._leaves))
            for leaf, node in self._leaves.items():
                hook = functools.partial(self._take, leaf, leaf in reduced)
                stack.callback(node.register_prehook(hook).remove)
            # With a thread for each device, a send node could wait while other work is still to come.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.callback(setattr, _running, "backward_pass", _running.backward_pass)
            _running.backward_pass = self
            # Naming the leaves makes reentrant checkpoints raise, rather than write to `.grad` unseen.
            leaves = [GradientEdge(node, 0) for node in self._leaves.values()]
            torch.autograd.backward(self._roots, retain_graph=self._retain_graph, inputs=leaves or None)
        _gradients.accumulate(self._context, self._taken)
        self._wait_for(lambda: not self._unanswered)

    def _take(self, leaf: Tensor, reduced: bool, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        """Keep a leaf's gradient for the context, and from `.grad`."""
        if _running.backward_pass is not self:  # Another thread's pass shares this leaf.
            return None
        if (origin := self._context.copies.get(leaf)) is not None:
            self.send_back(origin, gradients[0])
        if reduced:
            return None
        if gradients[0] is not None:
            self._taken[leaf] = gradients[0].data
        return (None,)

    def _post(self, worker: str) -> None:
        arguments = self._context.id, self._id, self._outbox.pop(worker)
        with inside(None):
            call = self._agent.rpc_async(worker, _deliver_gradients, arguments)
        with self._changed:
            self._unanswered += 1
        call._when_done(functools.partial(self._answered, call))

    def _answered(self, call: Future[None]) -> None:
        with self._changed:
            self._unanswered -= 1
            self._error = self._error or call._error
            self._changed.notify_all()

    def _wait_for(self, condition: Any) -> None:
        # A call that is under way has its own limit, and its error names the worker that is late.
        limit = self._agent.limit(None) + 1
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._error or condition(), None if limit == math.inf else limit
            ):
                raise RpcTimeoutError(
                    f"The backward pass that {self.starter!r} started timed out: "
                    f"{self._agent.info.name!r} got no gradient for {limit:g} s (rpc_timeout)."
                )
            if self._error is not None:
                raise self._error


def run_backward(context: Context, roots: Sequence[Tensor], retain_graph: bool) -> None:
    """Run a backward pass from `roots` on every worker that they depend on, and wait for its end."""
    agent, here = DefaultAgent.get(), contexts()
    pass_id = here.new_id()
    mine = context.passes[pass_id] = BackwardPass(context, pass_id, here.name, retain_graph)
    others: set[str] = set()
    try:
        origins = mine.mark(roots)
        while origins:
            sends = collections.defaultdict(list)
            for origin in origins:
                sends[origin.worker].append((origin.context_id, origin.number))
            origins = mine.mark(_find_sends(sends.pop(here.name, ())))
            others.update(sends)
            setting = context.id, pass_id, here.name, retain_graph
            with inside(context):
                for found in call_all([(worker, _mark, (*setting, sends[worker])) for worker in sends]):
                    origins += found
        mine.receive({})
    except BaseException:
        context.passes.pop(pass_id, None)
        with inside(None):
            for worker in others:
                agent.rpc_async(worker, _abandon, (context.id, pass_id))
        raise


def _find_sends(keys: Iterable[tuple[int, int]]) -> list[Tensor]:
    here = contexts()
    try:
        return [here.live[context_id].sends[number] for context_id, number in keys]
    except KeyError:
        raise RuntimeError(
            f"The roots depend on a tensor that {here.name!r} sent in an autograd context which has ended. "
            "Call detach() on tensors that are kept from one context to the next."
        ) from None


def _mark(
    context_id: int, pass_id: int, starter: str, retain_graph: bool, keys: list[tuple[int, int]]
) -> list[Origin]:
    context = contexts().find(context_id)
    if pass_id not in context.passes:
        context.passes[pass_id] = BackwardPass(context, pass_id, starter, retain_graph)
    return context.passes[pass_id].mark(_find_sends(keys))


def _deliver_gradients(context_id: int, pass_id: int, gradients: dict[int, Tensor | None]) -> None:
    # A pass that is gone has failed, and the call that started it here carries the reason.
    if (backward_pass := contexts().find(context_id).passes.get(pass_id)) is not None:
        backward_pass.receive(gradients)


def _abandon(context_id: int, pass_id: int) -> None:
    context = contexts().live.get(context_id)
    if context is not None and (backward_pass := context.passes.pop(pass_id, None)) is not None:
        backward_pass.fail(RuntimeError("The backward pass failed on another worker."))
