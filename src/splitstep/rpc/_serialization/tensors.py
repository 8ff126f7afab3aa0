"""PyTorch's dense CPU tensors as bytes and back. PyTorch is imported only when a tensor arrives."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from splitstep.rpc._transport.memory import Bytes, view_of

RESIZABLE_BYTES = 1 << 14  # A smaller tensor arrives in memory that PyTorch allocated.


def is_dense(obj: Any) -> bool:
    """Whether `obj` is a CPU tensor of no subclass, with no more to it than a strided array."""
    torch: Any = sys.modules.get("torch")
    if type(obj) is not getattr(torch, "Tensor", None):
        return False
    return (
        obj.is_cpu and obj.layout is torch.strided and not (obj.is_quantized or obj.is_nested or obj.__dict__)
    )


def is_packed(tensor: Any) -> bool:
    """Whether a dense tensor's memory holds its values as they are, in row-major order."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def is_flat(obj: Any) -> bool:
    """Whether `obj` is a tensor that its shape, dtype and bytes describe in full."""
    return is_dense(obj) and not obj.requires_grad and is_packed(obj)


def to_bytes(tensor: Any) -> tuple[tuple[int, ...], str, Bytes]:
    """Return a packed tensor's shape, the name of its dtype, and a view of its memory.

    `Tensor.numpy` lacks some dtypes, and would forbid the sender ever to resize the tensor.
    """
    address, size = tensor.data_ptr(), tensor.nbytes
    if size and not address:
        raise RuntimeError(f"a tensor of shape {list(tensor.shape)} has no memory")
    data = view_of(address, size, tensor) if size else np.empty(0, np.uint8)
    return tuple(tensor.shape), str(tensor.dtype), data


def from_bytes(shape: tuple[int, ...], dtype: str, data: Any, requires_grad: bool = False) -> Any:
    """Return the tensor that `to_bytes` took apart. A large one uses `data` as its memory."""
    torch, carrier, foreign_dtype = _carrier_of(dtype)
    tensor = torch.from_numpy(np.ndarray(shape, carrier, data))
    if len(data) < RESIZABLE_BYTES:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if foreign_dtype is not None:
        # `.data` is no view in autograd's eyes, which would restrict changes in place.
        tensor = tensor.view(foreign_dtype).data
    return tensor.requires_grad_() if requires_grad else tensor


@functools.cache
def _carrier_of(name: str) -> tuple[Any, np.dtype[Any], Any]:
    """Return PyTorch, the NumPy dtype that carries a tensor's elements, and its own dtype if that differs."""
    torch = importlib.import_module("torch")
    name = name.removeprefix("torch.")
    if hasattr(np, name):
        return torch, np.dtype(name), None
    dtype = getattr(torch, name)
    return torch, np.dtype(f"i{dtype.itemsize}"), dtype
