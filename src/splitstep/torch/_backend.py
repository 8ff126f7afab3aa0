"""Starts and stops the backend that goes by the name of TensorPipe."""

from typing import Any

import torch

from splitstep import rpc
from splitstep.rpc._agent import Agent
from splitstep.rpc._rref import DefaultAgent

from ._hooks import TorchHooks
from ._options import TensorPipeRpcBackendOptions
from ._rendezvous import shared_rendezvous


def _start(store: Any, name: str, rank: int, world_size: int | None, rpc_backend_options: Any) -> Agent:
    options = rpc_backend_options
    if not isinstance(options, TensorPipeRpcBackendOptions):
        raise TypeError(
            "`rpc_backend_options` must be a `TensorPipeRpcBackendOptions`, "
            f"but got a `{type(options).__name__}`."
        )
    options.__post_init__()  # The maps may have been assigned since.
    for to, device_map in options.device_maps.items():
        for device in device_map:
            if device.type == "cuda" and device.index >= torch.cuda.device_count():
                raise ValueError(
                    f"Node {name} has source devices with invalid indices in its device map for {to}: "
                    f"it names {device}, and there are {torch.cuda.device_count()} CUDA devices."
                )
    maps = {
        to: {str(here): str(there) for here, there in device_map.items()}
        for to, device_map in options.device_maps.items()
    }
    hooks = TorchHooks(name, rank, maps)
    rendezvous = shared_rendezvous(options.init_method, rank, world_size)
    agent = Agent(name, rank, world_size, options, rendezvous, hooks)
    if world_size is not None and (unknown := maps.keys() - agent.group.directory.keys()):
        agent.shutdown(graceful=False)
        raise ValueError(f"Node {name} has invalid target node names in its device maps: {sorted(unknown)}.")
    agent.on_worker_lost(hooks.contexts.worker_lost)
    return agent


TENSORPIPE = rpc.backend_registry.register_backend("TENSORPIPE", TensorPipeRpcBackendOptions, _start)


def init_rpc(
    name: str,
    backend: rpc.BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: rpc.RpcBackendOptions | None = None,
) -> None:
    """Join a group of workers. With `world_size` it waits for all; without, they come and go at will."""
    if backend is None and rpc_backend_options is None:
        backend = TENSORPIPE
    rpc.init_rpc(name, backend, rank, world_size, rpc_backend_options)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group: if `graceful`, once every live worker has called this and all calls have ended.

    Raises `WorkerLostError` afterwards if a worker was lost. RPC is shut down either way.
    """
    hooks = DefaultAgent.get().hooks
    try:
        rpc.shutdown(graceful, timeout)
    finally:
        if isinstance(hooks, TorchHooks):
            for context_id in list(hooks.contexts.live):
                hooks.contexts.release(context_id)
