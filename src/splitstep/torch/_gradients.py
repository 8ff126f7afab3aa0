"""Keeps gradients in an autograd context, as `.grad` keeps them in one process."""

import collections
import contextlib
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from splitstep.rpc._interrupts import WeakList

from ._contexts import Context

_storage_users = getattr(torch._C, "_storage_Use_Count", None)  # Older CPU builds lack it.
_data_parallel: WeakList[DistributedDataParallel] = WeakList()


def _note_data_parallel(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and parent not in _data_parallel:
        _data_parallel.add(parent)


# Nothing leads from a parameter to the DDP that reduces its gradient, so each is noted as it is made.
nn.modules.module.register_module_module_registration_hook(_note_data_parallel)


@contextlib.contextmanager
def lent_to_ddp(context: Context, leaves: Container[Tensor]) -> Iterator[Container[Tensor]]:
    """Yield the parameters of the DDP modules among `leaves`, whose gradients are in `.grad` meanwhile.

    That is where DDP reads and averages them, also for parameters that only other ranks used.
    """
    own: dict[Tensor, Tensor | None] = {}
    for module in _data_parallel:
        parameters = list(module.parameters())
        if any(parameter in leaves for parameter in parameters):
            own |= {parameter: parameter.grad for parameter in parameters}
    for parameter in own:
        earlier = context.gradients.get(parameter)
        parameter.grad = None if earlier is None else earlier.clone()
    try:
        yield own
        # A copy, since it may be a view of DDP's bucket.
        averaged = {parameter: parameter.grad.clone() for parameter in own if parameter.grad is not None}
        with context.lock:
            context.gradients.update(averaged)
    finally:
        for parameter, gradient in own.items():
            parameter.grad = gradient


def accumulate(context: Context, gradients: Mapping[Tensor, Tensor]) -> None:
    """Add a pass's gradients. Each gets memory of its own, since users and optimizers write to them."""
    sharers = collections.Counter(map(_address, gradients.values()))
    with context.lock:
        for leaf, gradient in gradients.items():
            if (earlier := context.gradients.get(leaf)) is not None:
                gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
            elif sharers[_address(gradient)] > 1 or not _can_be_kept(gradient, leaf):
                dense = gradient.layout is leaf.layout is torch.strided
                gradient = (
                    torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)
                    if dense
                    else gradient.clone()
                )
            context.gradients[leaf] = gradient


def _address(gradient: Tensor) -> int:
    if gradient.layout is not torch.strided:
        gradient = gradient._values() if gradient.is_sparse else gradient.values()
    return gradient.untyped_storage().data_ptr()


def _can_be_kept(gradient: Tensor, leaf: Tensor) -> bool:
    if gradient.is_sparse:
        return gradient._values().is_contiguous()
    if gradient.layout is not torch.strided or leaf.layout is not torch.strided or _storage_users is None:
        return False
    storage = gradient.untyped_storage()
    # The two users are `gradient` and `storage`. A third is a tensor that a hook or a Function has kept.
    return gradient.stride() == leaf.stride() and _storage_users(storage._cdata) == 2
