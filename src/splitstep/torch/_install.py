"""Puts this package in the place of PyTorch's RPC family."""

import importlib
import sys
from types import ModuleType

import torch

from . import _futures, _optimizer, _remote_module, autograd, rpc
from ._unsupported import refuse_scripted_rpc

_RPC = "torch.distributed.rpc"
_EXTENSION = "torch._C._distributed_rpc"
_MODULES: dict[str, ModuleType] = {
    _RPC: rpc,
    f"{_RPC}.api": rpc.api,
    f"{_RPC}.backend_registry": rpc.backend_registry,
    f"{_RPC}.constants": rpc.constants,
    f"{_RPC}.functions": rpc.functions,
    f"{_RPC}.internal": rpc.internal,
    f"{_RPC}.options": rpc.options,
    "torch.distributed.autograd": autograd,
    "torch.distributed.optim.optimizer": _optimizer,
    "torch.distributed.nn.api.remote_module": _remote_module,
}
# Names that PyTorch's modules bind as they are imported, or leave out in a build without RPC.
# The first is needed to import the second.
_NAMES: dict[str, dict[str, object]] = {
    "torch.jit.annotations": {
        "RRef": rpc.RRef,
        "is_rref": lambda hint: getattr(hint, "__origin__", None) is rpc.RRef,
    },
    # Libraries go to the C++ module for these.
    _EXTENSION: {
        "PyRRef": rpc.RRef,
        "_get_current_rpc_agent": rpc._get_current_rpc_agent,
        "_is_current_rpc_agent_set": rpc._is_current_rpc_agent_set,
    },
    "torch.distributed.optim": {"DistributedOptimizer": _optimizer.DistributedOptimizer},
    "torch.distributed.nn": {"RemoteModule": _remote_module.RemoteModule},
    "torch.futures": {"collect_all": _futures.collect_all, "wait_all": _futures.wait_all},
    "torch.nn.parallel.distributed": {"RRef": rpc.RRef, "RPC_AVAILABLE": True},
}


def install() -> None:
    """Make later imports of PyTorch's RPC, distributed autograd, optimizer and `RemoteModule` give ours.

    Call it before the program's own imports. Calling it again does nothing.
    """
    theirs = sys.modules.get(_RPC)
    if theirs is rpc:
        return
    if getattr(theirs, "_is_current_rpc_agent_set", bool)():
        raise RuntimeError("PyTorch's own RPC is running. Call install() before init_rpc().")
    for name in [name for name in sys.modules if name.startswith(f"{_RPC}.")]:
        del sys.modules[name]
    sys.modules.update(_MODULES)
    vars(torch.distributed).update(rpc=rpc, autograd=autograd)  # Importing the packages below reads these.
    vars(torch._C)["_distributed_rpc"] = sys.modules.setdefault(_EXTENSION, ModuleType(_EXTENSION))
    for name, members in _NAMES.items():
        vars(importlib.import_module(name)).update(members)
    for name, module in _MODULES.items():
        package, _, member = name.rpartition(".")
        setattr(importlib.import_module(package), member, module)
    refuse_scripted_rpc()
