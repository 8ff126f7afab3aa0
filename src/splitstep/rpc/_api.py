"""The public functions, which act on the agent that `init_rpc` started."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from . import backend_registry
from ._agent import Keywords
from ._errors import WorkerLostError
from ._future import Future
from ._membership.rendezvous import place_in_group
from ._options import UNSET_TIMEOUT, RpcBackendOptions, WorkerInfo
from ._rref import DefaultAgent, RRef
from ._threads import log
from .backend_registry import BackendType

_starting = threading.Lock()


def _forget_parents_agent() -> None:
    DefaultAgent.agent = None


os.register_at_fork(after_in_child=_forget_parents_agent)


def init_rpc(
    name: str,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Join a group of workers. With `world_size` it waits for all; without, they come and go at will."""
    if backend is not None and not isinstance(backend, BackendType):
        raise TypeError(f"Argument backend must be a member of BackendType, but got {backend!r}.")
    if rpc_backend_options is None:
        backend = backend or BackendType.SOCKET
        rpc_backend_options = backend_registry.construct_rpc_backend_options(backend)
    elif not isinstance(rpc_backend_options, RpcBackendOptions):
        raise TypeError("Argument rpc_backend_options must be an instance of RpcBackendOptions.")
    backend = backend or _infer_backend(rpc_backend_options)
    with _starting:
        if DefaultAgent.agent is not None:
            raise RuntimeError("RPC is already initialized. Call shutdown() before init_rpc().")
        rank, world_size = place_in_group(rpc_backend_options.init_method, rank, world_size)
        agent = backend_registry.init_backend(
            backend,
            store=None,
            name=name,
            rank=rank,
            world_size=world_size,
            rpc_backend_options=rpc_backend_options,
        )
        DefaultAgent.agent = agent
        agent.serve()  # Only now, since the first call to arrive may itself use RPC.


def _infer_backend(options: RpcBackendOptions) -> BackendType:
    kinds = [
        (type(backend_registry.construct_rpc_backend_options(backend)), backend) for backend in BackendType
    ]
    for base in type(options).__mro__:
        for kind, backend in kinds:
            if kind is base:
                return backend  # type: ignore[no-any-return]
    raise TypeError(f"Could not infer backend for options of type {type(options).__name__}. Pass backend=.")


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group.

    If `graceful`, first wait until every live worker has called `shutdown` and all calls have ended, and
    afterwards raise `WorkerLostError` if any worker was lost. In a dynamic group, wait only for the calls
    from and to this worker. RPC is shut down when this returns or raises.
    """
    agent = DefaultAgent.get()
    try:
        lost = agent.shutdown(graceful, timeout)
    finally:
        DefaultAgent.agent = None
    if lost and graceful:
        others = "".join(f"; so was {error.worker!r}" for error in lost[1:])
        report = WorkerLostError(lost[0].worker, lost[0].reason + others)
        if agent.group.world_size is not None:
            raise report
        log.warning("%s", report)


def rpc_sync(
    to: str | int | WorkerInfo,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Keywords = None,
    timeout: float = UNSET_TIMEOUT,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker, and return its result. `timeout` is in seconds, 0 for none."""
    return (DefaultAgent.agent or DefaultAgent.get()).rpc_sync(
        to, func, () if args is None else args, kwargs, timeout
    )


def rpc_async(
    to: str | int | WorkerInfo,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Keywords = None,
    timeout: float = UNSET_TIMEOUT,
) -> Future[Any]:
    """Start `func(*args, **kwargs)` on a worker, and return a future. The arguments are copied first."""
    return (DefaultAgent.agent or DefaultAgent.get()).rpc_async(
        to, func, () if args is None else args, kwargs, timeout
    )


def remote(
    to: str | int | WorkerInfo,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Keywords = None,
    timeout: float = UNSET_TIMEOUT,
) -> RRef[Any]:
    """Start `func(*args, **kwargs)` on a worker, and return an `RRef` to the result, which stays there."""
    return (DefaultAgent.agent or DefaultAgent.get()).remote(
        to, func, () if args is None else args, kwargs, timeout
    )


def get_worker_info(worker_name: str | None = None) -> WorkerInfo:
    """Return the name and rank of a worker, by default this one."""
    return DefaultAgent.get().get_worker_info(worker_name)


def get_rpc_timeout() -> float:
    """Return the default timeout of calls, in seconds."""
    return DefaultAgent.get().options.rpc_timeout
