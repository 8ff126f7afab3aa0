"""Pickles tensors of every layout for RPC. Their elements travel as NumPy arrays, which are copied once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from splitstep.rpc._serialization import tensors

from ._backward import add_recv_node
from ._contexts import Origin, contexts

Reduced = tuple[Callable[..., Tensor], tuple[Any, ...]]

_SMALL_BYTES = 1 << 14
_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)
_LAYOUTS = {str(layout): layout for layout in (*_ROW_MAJOR, torch.sparse_csc, torch.sparse_bsc)}


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor is no more than its elements and attributes. Other tensors pickle themselves."""
    kind = type(tensor)
    if kind is not Tensor and kind is not Parameter:
        plain = kind.__reduce_ex__ in (Tensor.__reduce_ex__, Parameter.__reduce_ex__)
        if not plain or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_mkldnn)


def reduce_tensor(tensor: Tensor, device: str | None, origin: Origin | None) -> tuple[Any, ...]:
    """Return how to pickle a tensor that is to arrive on `device` (None for the host)."""
    kind, requires_grad = type(tensor), tensor.requires_grad
    if kind is Tensor and not requires_grad and device is None and tensor.is_cpu and not tensor.__dict__:
        return _take_apart(tensor)
    parts = _take_apart(
        tensor.detach().as_subclass(Tensor).cpu() if kind is not Tensor else tensor.detach().cpu()
    )
    reduced = _arrive, (*parts, kind, requires_grad, device, origin and tuple(origin))
    return (*reduced, tensor.__dict__, None, None, _set_attributes) if tensor.__dict__ else reduced


def _take_apart(tensor: Tensor) -> Reduced:
    layout = tensor.layout
    if layout is torch.sparse_coo:
        return _coordinates, (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
    if layout is not torch.strided:
        by_rows = layout in _ROW_MAJOR
        compressed = tensor.crow_indices() if by_rows else tensor.ccol_indices()
        plain = tensor.col_indices() if by_rows else tensor.row_indices()
        return _compressed, (compressed, plain, tensor.values(), tuple(tensor.shape), str(layout))
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        # It keeps its strides, unless that would mean sending much of what lies between its elements.
        shape, strides = tuple(tensor.shape), tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if span * tensor.itemsize <= max(tensor.nbytes, _SMALL_BYTES):
            return _strided, (tensors.to_bytes(tensor.as_strided((span,), (1,))), shape, strides)
        tensor = tensor.contiguous()
    return tensors.from_bytes, tensors.to_bytes(tensor)


def _strided(elements: tuple[Any, ...], shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    # `.data` is no view in autograd's eyes, which would restrict changes in place.
    tensor: Tensor = tensors.from_bytes(*elements).as_strided(shape, strides).data
    return tensor


def _coordinates(indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", is_coalesced=coalesced, check_invariants=False
    )


def _compressed(
    compressed: Tensor, plain: Tensor, values: Tensor, shape: tuple[int, ...], layout: str
) -> Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=_LAYOUTS[layout], device="cpu", check_invariants=False
    )


def _arrive(
    build: Callable[..., Tensor],
    parts: tuple[Any, ...],
    kind: type[Tensor],
    requires_grad: bool,
    device: str | None,
    origin: tuple[str, int, int] | None,
) -> Tensor:
    tensor = build(*parts)
    if device is not None:
        tensor = tensor.to(device)
    if issubclass(kind, Parameter):
        # It stays a leaf, so that it can outlive the context, join a module and be optimized here.
        parameter = Parameter(tensor, requires_grad)
        parameter.__class__ = kind
        if origin is not None and (context := contexts().live.get(origin[1])) is not None:
            context.copies[parameter] = Origin(*origin)
        return parameter
    if origin is not None:
        tensor = add_recv_node(tensor, Origin(*origin))
    if kind is not Tensor:
        with torch.enable_grad():
            tensor = tensor.as_subclass(kind)
    return tensor.requires_grad_() if requires_grad and origin is None else tensor


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)
