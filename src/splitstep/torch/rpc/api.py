"""The names of `torch.distributed.rpc.api`."""

import functools
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from splitstep.rpc import WorkerInfo, get_rpc_timeout, get_worker_info
from splitstep.rpc._options import UNSET_TIMEOUT
from splitstep.rpc._rref import DefaultAgent

from .._backend import shutdown
from .._calls import remote, rpc_async, rpc_sync
from .._gather import all_gather
from .._rref import RRef

__all__ = [
    "PyRRef",
    "RRef",
    "WorkerInfo",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

PyRRef = RRef

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The rest is private in PyTorch, but PyTorch Geometric and other published libraries depend on it.
_get_current_rpc_agent = DefaultAgent.get
_all_gather = all_gather


def _is_current_rpc_agent_set() -> bool:
    return DefaultAgent.agent is not None


def _require_initialized(func: Callable[_P, _T]) -> Callable[_P, _T]:
    @functools.wraps(func)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        DefaultAgent.get()
        return func(*args, **kwargs)

    return checked


def _barrier(worker_names: Iterable[str]) -> None:
    all_gather(None, worker_names)


def _wait_all_workers(timeout: float = UNSET_TIMEOUT) -> None:
    all_gather(None, timeout=timeout)
