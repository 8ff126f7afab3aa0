"""The names of `torch.distributed.rpc`, served by `splitstep.rpc`.

`api`, `backend_registry`, `constants`, `functions`, `internal` and `options` each have the names of
PyTorch's module of that name.
"""

from splitstep.rpc import BackendType, RpcBackendOptions, RpcTimeoutError, WorkerLostError
from splitstep.rpc._agent import Agent as RpcAgent
from splitstep.rpc.backend_registry import (
    BackendValue,
    backend_registered,
    construct_rpc_backend_options,
    init_backend,
    register_backend,
)

from .._backend import init_rpc
from .._unsupported import no_profiler
from . import api, backend_registry, constants, functions, internal, options
from .api import (
    PyRRef,
    RRef,
    WorkerInfo,
    get_rpc_timeout,
    get_worker_info,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from .api import _barrier as _barrier
from .api import _get_current_rpc_agent as _get_current_rpc_agent
from .api import _is_current_rpc_agent_set as _is_current_rpc_agent_set
from .options import TensorPipeRpcBackendOptions

__all__ = [
    "BackendType",
    "BackendValue",
    "PyRRef",
    "RRef",
    "RemoteProfilerManager",
    "RpcAgent",
    "RpcBackendOptions",
    "RpcTimeoutError",
    "TensorPipeAgent",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLostError",
    "api",
    "backend_registered",
    "backend_registry",
    "constants",
    "construct_rpc_backend_options",
    "enable_gil_profiling",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_backend",
    "init_rpc",
    "internal",
    "is_available",
    "options",
    "register_backend",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

TensorPipeAgent = RpcAgent
enable_gil_profiling = _server_process_global_profile = no_profiler


class RemoteProfilerManager:
    """Part of the legacy profiler, which is not supported."""

    set_current_profiling_key = staticmethod(no_profiler)


def is_available() -> bool:
    """Return True, also on a build of PyTorch that has no RPC."""
    return True
