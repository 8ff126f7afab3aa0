"""A module that lives on another worker."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.futures import Future
from torch.utils._pytree import tree_map_only

from splitstep.rpc._rref import DefaultAgent

from ._calls import remote, rpc_async, rpc_sync
from ._rref import RRef
from ._unsupported import no_torchscript

__all__ = ["RemoteModule"]

# These would act on the empty stand-in and not on the module, so they raise.
_REFUSED = """
    add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu load_state_dict
    modules named_buffers named_children named_modules named_parameters parameters register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_parameter requires_grad_
    share_memory state_dict to type xpu zero_grad
"""


class RemoteModule(nn.Module):
    """Makes `module_cls(*args, **kwargs)` on a worker, and runs its forward pass there.

    `remote_device` is "worker", "worker/device" or "rank:1/device". It can be passed in calls.
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., nn.Module],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.on, self.device = _parse(remote_device)
        self.module_rref: RRef[nn.Module] = remote(
            self.on, _create, (module_cls, args or (), kwargs or {}, self.device)
        )

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: RRef[nn.Module], _module_interface_cls: Any = None
    ) -> "RemoteModule":
        """Return a `RemoteModule` for a module that exists already."""
        if _module_interface_cls is not None:
            raise no_torchscript()
        return _stand_in(*_parse(remote_device), module_rref)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module. Tensors are moved to its device, and with no device map back to the host."""
        return rpc_sync(self.module_rref.owner(), _forward, self._request(args, kwargs))

    def forward_async(self, *args: Any, **kwargs: Any) -> Future[Any]:
        """Start a call of the module, and return a future of its output."""
        return rpc_async(self.module_rref.owner(), _forward, self._request(args, kwargs))

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """Return references to the module's parameters, for a `DistributedOptimizer`."""
        parameters: list[RRef[nn.Parameter]] = rpc_sync(
            self.module_rref.owner(), _parameters, (self.module_rref, recurse)
        )
        return parameters

    def get_module_rref(self) -> RRef[nn.Module]:
        """Return a reference to the module itself."""
        return self.module_rref

    def train(self, mode: bool = True) -> Self:
        """Set the module's mode."""
        rpc_sync(self.module_rref.owner(), _train, (self.module_rref, mode))
        self.training = mode
        return self

    @property
    def is_device_map_set(self) -> bool:
        """Whether this worker has a device map for the module's."""
        return bool(getattr(DefaultAgent.get().hooks, "device_maps", {}).get(self.module_rref.owner_name()))

    def __repr__(self) -> str:
        return f"RemoteModule({self.module_rref.owner_name()}/{self.device})"

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "Cannot pickle RemoteModule in python pickler: it can only travel in a call or a result."
        )

    def __prepare_scriptable__(self) -> NoReturn:
        raise no_torchscript()

    def _reduce_for_rpc(self) -> tuple[Any, ...]:
        return _stand_in, (self.on, self.device, self.module_rref, type(self)), self.__dict__

    def _request(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return self.module_rref, self.device, self.is_device_map_set, args, kwargs


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        instead = "remote_parameters" if name == "parameters" else "get_module_rref"
        raise ValueError(
            f"Method ``{name}`` not supported for RemoteModule. Please use ``{instead}`` instead."
        )

    return refuse


for _name in _REFUSED.split():
    setattr(RemoteModule, _name, _refusal(_name))


def _parse(remote_device: str) -> tuple[str | int, str]:
    if DefaultAgent.agent is None:
        raise RuntimeError("RemoteModule only works in RPC. Call init_rpc() first.")
    worker, slash, device = remote_device.partition("/")
    if not worker or "/" in device:
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is '<workername>/<device>', "
            "'rank:<rank>/<device>' or '<workername>'."
        )
    rank = worker.removeprefix("rank:")
    on = int(rank) if rank != worker and rank.isdecimal() else worker
    return on, str(torch.device(device if slash else "cpu"))


def _stand_in(
    on: str | int, device: str, module_rref: RRef[nn.Module], kind: type[RemoteModule] = RemoteModule
) -> RemoteModule:
    module = object.__new__(kind)
    nn.Module.__init__(module)
    module.on, module.device, module.module_rref = on, device, module_rref
    return module


def _create(module_cls: Callable[..., Any], args: Any, kwargs: Any, device: str) -> nn.Module:
    module = module_cls(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but got a {type(module).__name__}."
        )
    return module.to(device)


def _forward(module_rref: RRef[nn.Module], device: str, mapped: bool, args: Any, kwargs: Any) -> Any:
    module = module_rref.local_value()
    if device == "cpu":
        return module(*args, **kwargs)
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    output = module(*args, **kwargs)
    return output if mapped else tree_map_only(Tensor, Tensor.cpu, output)


def _parameters(module_rref: RRef[nn.Module], recurse: bool) -> list[RRef[nn.Parameter]]:
    return [RRef(parameter) for parameter in module_rref.local_value().parameters(recurse)]


def _train(module_rref: RRef[nn.Module], mode: bool) -> None:
    module_rref.local_value().train(mode)
