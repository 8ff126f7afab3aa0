"""The names of `torch.distributed.rpc.api`."""

from splitstep.rpc import WorkerInfo, get_rpc_timeout, get_worker_info
from splitstep.rpc._rref import DefaultAgent

from .._backend import shutdown
from .._calls import remote, rpc_async, rpc_sync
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

# These two are private in PyTorch, but they are its only way to ask whether RPC runs and who takes part.
_get_current_rpc_agent = DefaultAgent.get


def _is_current_rpc_agent_set() -> bool:
    return DefaultAgent.agent is not None
