"""`rpc_sync`, `rpc_async` and `remote`, with PyTorch's futures."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.autograd import _profiler_enabled  # type: ignore[attr-defined]
from torch.futures import Future

from splitstep.rpc import WorkerInfo
from splitstep.rpc._agent import Keywords
from splitstep.rpc._options import UNSET_TIMEOUT
from splitstep.rpc._rref import DefaultAgent

from ._futures import future_of
from ._unsupported import refuse_legacy_profiler

To = str | int | WorkerInfo
Arguments = Sequence[Any] | None


def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Arguments = None,
    kwargs: Keywords = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker, and return its result. `timeout` is in seconds, 0 for none."""
    if _profiler_enabled():
        refuse_legacy_profiler()
    return (DefaultAgent.agent or DefaultAgent.get()).rpc_sync(
        to, func, () if args is None else args, kwargs, timeout
    )


def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Arguments = None,
    kwargs: Keywords = None,
    timeout: float = UNSET_TIMEOUT,
) -> Future[Any]:
    """Start `func(*args, **kwargs)` on a worker, and return a future. The arguments are copied first."""
    if _profiler_enabled():
        refuse_legacy_profiler()
    return future_of(DefaultAgent.get().rpc_async(to, func, args, kwargs, timeout))


def remote(
    to: To,
    func: Callable[..., Any],
    args: Arguments = None,
    kwargs: Keywords = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Start `func(*args, **kwargs)` on a worker, and return an `RRef` to the result, which stays there."""
    if _profiler_enabled():
        refuse_legacy_profiler()
    return DefaultAgent.get().remote(to, func, args, kwargs, timeout)


def call_all(calls: Sequence[tuple[To, Callable[..., Any], Arguments]]) -> list[Any]:
    """Make calls at the same time, and return their results or raise once all have ended."""
    if not calls:
        return []
    agent = DefaultAgent.get()
    started = [agent.rpc_async(*call) for call in calls[:-1]]
    try:
        last = agent.rpc_sync(*calls[-1])  # The cheaper kind, and often the only call.
    finally:
        for call in started:
            call._wait(float("inf"))  # Each has its own time limit.
    return [*(call.value() for call in started), last]
