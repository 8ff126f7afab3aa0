"""splitstep for PyTorch: `Trainer` for unchanged models, and PyTorch's RPC family on `splitstep.rpc`.

Import RPC, distributed autograd, `DistributedOptimizer` and `RemoteModule` from here, or call `install()` to
put them in place of PyTorch's. docs/pytorch.md is their manual.

| Module | Its job |
|---|---|
| `_trainer` | `Trainer`. The rest of this package does not use it |
| `rpc`, `autograd` | The names of `torch.distributed.rpc` and `torch.distributed.autograd` |
| `_install`, `__main__`, `_site` | Put this package in the place of PyTorch's |
| `_backend`, `_options`, `_rendezvous` | Start and stop the agent that stands in for TensorPipe's |
| `_calls`, `_futures`, `_rref`, `_gather` | Calls, with PyTorch's futures and RRefs, and an all-gather |
| `_hooks`, `_tensors`, `_modes` | What a call carries: tensors, an autograd context and modes |
| `_contexts`, `_backward`, `_gradients` | Distributed autograd: contexts, backward passes, gradients |
| `_optimizer`, `_sparse_adagrad` | `DistributedOptimizer`, and its faster Adagrad for sparse gradients |
| `_remote_module` | `RemoteModule` |
| `_unsupported` | The errors for TorchScript and the legacy profiler |
"""

import importlib
from typing import TYPE_CHECKING, Any

# First: under `python -m splitstep.torch` this import runs `install`, which must find no module half loaded.
import torch as _torch  # noqa: F401

from . import autograd, rpc
from ._install import install
from ._optimizer import DistributedOptimizer
from ._remote_module import RemoteModule

if TYPE_CHECKING:
    from ._trainer.deferred import deferred
    from ._trainer.trainer import Trainer

__all__ = ["DistributedOptimizer", "RemoteModule", "Trainer", "autograd", "deferred", "install", "rpc"]

if not TYPE_CHECKING:  # Loaded on first use: they need the engine and Dynamo, which RPC does without.

    def __getattr__(name: str) -> Any:
        if name not in ("Trainer", "deferred"):
            raise AttributeError(f"module 'splitstep.torch' has no attribute {name!r}")
        return getattr(importlib.import_module(f"splitstep.torch._trainer.{name.lower()}"), name)
