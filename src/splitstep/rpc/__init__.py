"""Remote calls and remote references, with the names and meanings of `torch.distributed.rpc`.

Importing this loads neither JAX nor PyTorch. docs/rpc.md is the manual.

| Module | Its job |
|---|---|
| `_api` | `init_rpc`, `rpc_sync` and the other functions, which act on the default agent |
| `_agent` | One worker of one group. It assembles the four packages below |
| `_calls` | Requests, replies and reference counting |
| `_membership` | Joining, losing workers and leaving |
| `_serialization` | Values and exceptions as bytes |
| `_transport` | Frames on sockets and in shared memory |
| `_rref`, `_future`, `functions` | `RRef`, `Future` and `async_execution` |
| `_options`, `_errors`, `backend_registry` | Options, errors and backends |
| `_hooks` | Where the PyTorch layer changes an agent's behaviour |
| `_threads`, `_interrupts` | An agent's thread pool; finalizers and locks that are safe under Ctrl-C |
"""

from . import backend_registry, functions
from ._api import get_rpc_timeout, get_worker_info, init_rpc, remote, rpc_async, rpc_sync, shutdown
from ._errors import RpcTimeoutError, WorkerLostError
from ._future import Future
from ._options import FaultyBackendOptions, RpcBackendOptions, SocketBackendOptions, WorkerInfo
from ._rref import RRef
from .backend_registry import BackendType

__all__ = [
    "BackendType",
    "FaultyBackendOptions",
    "Future",
    "RRef",
    "RpcBackendOptions",
    "RpcTimeoutError",
    "SocketBackendOptions",
    "WorkerInfo",
    "WorkerLostError",
    "backend_registry",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_rpc",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]
