"""What this layer adds to an agent: tensors, device maps, autograd contexts and thread-local modes."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from splitstep.rpc import WorkerInfo
from splitstep.rpc._hooks import Hooks
from splitstep.rpc._serialization.failure import RemoteFailure
from splitstep.rpc._serialization.pickling import Reducer

from . import _modes
from ._backward import add_send_node
from ._contexts import Context, Contexts, Origin, inside, this_thread
from ._remote_module import RemoteModule
from ._rref import RRef
from ._tensors import is_ordinary, reduce_tensor
from ._unsupported import TORCHSCRIPT, no_torchscript

DeviceMap = dict[str, str]
# What a request carries and its reply repeats: the context's id and creator, and the caller's device map and
# modes.
Envelope = tuple[int | None, str, DeviceMap | None, _modes.Modes]


def _in_dual_level() -> bool:
    return forward_ad._current_level >= 0


class _TensorReducer:
    """Pickles the tensors of one message."""

    def __init__(self, sender: str, context: Context | None, devices: DeviceMap | None) -> None:
        self._sender = sender
        self._context = context
        self._devices = devices or {}

    def reduce(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor) or not is_ordinary(obj):
            return NotImplemented
        if _in_dual_level() and forward_ad.unpack_dual(obj).tangent is not None:
            raise RuntimeError(
                "Forward-mode AD does not follow calls. Send the parts of unpack_dual(tensor)."
            )
        device = self._devices.get(str(obj.device)) if self._devices else None
        if device is None and not obj.is_cpu:
            raise RuntimeError(
                "TensorPipe RPC backend only supports CPU tensors by default, "
                f"and there is no device mapping for {obj.device}. "
                "Move the tensor to the CPU, or call set_device_map on the caller's options."
            )
        origin, context = None, self._context
        if context is not None and obj.requires_grad and (number := add_send_node(context, obj)) is not None:
            origin = Origin(self._sender, context.id, number)
        return reduce_tensor(obj, device, origin)


class TorchHooks(Hooks):
    """The hooks of an agent that stands in for PyTorch's, and the autograd contexts on its worker."""

    rref_type = RRef

    def __init__(self, name: str, rank: int, device_maps: dict[str, DeviceMap]) -> None:
        self.contexts = Contexts(name, rank)
        self.device_maps = device_maps
        self._info = WorkerInfo(name, rank)
        self._plain = _TensorReducer(name, None, None)
        self.reducers = (self._reduce,)

    def _reduce(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._plain.reduce(obj)
        if isinstance(obj, RemoteModule):
            return obj._reduce_for_rpc()
        if isinstance(obj, TORCHSCRIPT):
            raise no_torchscript()
        if isinstance(obj, torch.Future):
            raise RuntimeError(
                "Can not pickle torch.futures.Future. "
                "To return one, decorate the function with async_execution."
            )
        return NotImplemented

    def context(self, to: WorkerInfo) -> Envelope | None:
        context, devices = this_thread.context, self.device_maps.get(to.name)
        modes = _modes.current()
        if modes != _modes.DEFAULT:
            modes = _modes.for_callee(modes, devices)
        if context is not None:
            context.callees.add(to.name)
            if not context.released:
                return context.id, context.creator, devices, modes
        return (None, "", devices, modes) if devices or modes != _modes.DEFAULT or _in_dual_level() else None

    def sending(self, to: WorkerInfo, context: Envelope, reply: bool) -> Reducer | None:
        context_id, _, devices, _ = context
        if reply and devices:
            devices = {there: here for here, there in devices.items()}
        live = None if context_id is None else self.contexts.live.get(context_id)
        return (
            _TensorReducer(self._info.name, live, devices).reduce
            if live or devices or _in_dual_level()
            else None
        )

    def serving(self, caller: WorkerInfo, context: Envelope) -> AbstractContextManager[Any]:
        context_id, creator, _, _ = context
        if context_id is None:
            return contextlib.nullcontext()
        return inside(self.contexts.join(context_id, creator, caller.name))

    def run(
        self, context: Envelope | None, function: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        return _modes.call_in(_modes.DEFAULT if context is None else context[3], function, args, kwargs)

    def raised(self, failure: RemoteFailure) -> None:
        """Print the error, as PyTorch does. That of a call which nobody waits for would go unseen."""
        print(f"On {self._info}:\n{failure.trace}", file=sys.stderr)
