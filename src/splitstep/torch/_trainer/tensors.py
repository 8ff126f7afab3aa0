"""Moving between tensors and NumPy arrays, and what the tensors that stand in for a table have in common."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar, cast

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from splitstep._spec.arrays import NDArray

Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
F = TypeVar("F", bound=Function)

# Within it, our subclasses act as plain tensors.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

# What a tensor can answer without its values.
METADATA = frozenset(
    """
    __dir__ __hash__ __len__ _backward_hooks _base _has_compatible_shallow_copy_type _is_view _version
    _post_accumulate_grad_hooks dim dtype element_size grad_dtype grad_fn is_complex is_conj is_contiguous
    is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mkldnn is_mps is_neg is_nested
    is_quantized is_sparse is_sparse_csr is_xla is_xpu itemsize layout names nbytes ndim ndimension nelement
    numel output_nr requires_grad requires_grad_ retains_grad shape size storage_offset stride device
    """.split()  # noqa: SIM905
)
CONVERSIONS = frozenset(("to", "type", "cpu", "cuda", "float", "double", "half", "bfloat16", "contiguous"))
_AUGMENTED = frozenset(
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")
)
_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def not_compiled(function: F) -> F:
    """Makes `torch.compile` end its graph at a call of `function`, and run that as it is."""
    return cast(F, torch.compiler.disable(function))


class Hook:
    """A module's hook that does nothing in a copy of the module."""

    def __init__(self, function: Function | None = None) -> None:
        self._function = function

    @not_compiled
    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Hook, ()


def to_numpy(tensor: Tensor) -> NDArray:
    """A tensor's values in host memory, without a copy if they are there already."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if tensor.dtype is torch.bfloat16:
        bits: NDArray = to_numpy(tensor.detach().view(torch.int16)).view(_BFLOAT16)
        return bits
    return tensor.numpy(force=True)


def from_numpy(array: NDArray) -> Tensor:
    """A tensor with an array's memory, or with a copy if that is read-only."""
    if not array.flags.writeable:
        array = array.copy()
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return np.dtype(to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype)


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return from_numpy(np.empty(0, dtype)).dtype


def name_of(func: Function) -> str:
    """The name of an operation that reaches `__torch_function__`. That of a setter ends in `=`."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return func.__self__.__name__ + "=" * (name == "__set__")  # type: ignore[attr-defined,no-any-return]
    return name


def is_metadata(name: str) -> bool:
    return name in METADATA or name == "requires_grad="


def written(name: str, args: Arguments, kwargs: Keywords) -> list[Any]:
    """The arguments that an operation changes in place."""
    in_place = name.endswith(("_", "=")) and not name.endswith("__")
    if in_place or name in _AUGMENTED or name == "__setitem__" or kwargs.get("inplace"):
        return tree_leaves(args[0] if args else kwargs.get("tensor"))  # `nn.init` passes it by name.
    return tree_leaves(kwargs["out"]) if "out" in kwargs else []


def conversion(name: str, args: Arguments, kwargs: Mapping[str, Any]) -> tuple[torch.device, torch.dtype]:
    """The device and dtype that one of `CONVERSIONS` would give its first argument."""
    tensor, *rest = args
    like = [torch.empty(0, dtype=x.dtype, device=x.device) if isinstance(x, Tensor) else x for x in rest]
    result = getattr(torch.empty(0, dtype=tensor.dtype, device=tensor.device), name)(*like, **kwargs)
    return result.device, result.dtype


class Placeholder(Tensor):
    """A tensor with a table's shape and dtype, and no memory."""

    @classmethod
    def shaped(
        cls, shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool = False, device: Any = "cpu"
    ) -> Self:
        made: Self = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=torch.device(device), requires_grad=requires_grad
        )
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(
            f"{func} reached a table from TorchScript or an extension, but its rows are not in this tensor. "
            "Look the rows up in Python, and pass those."
        )


class ReadOnlyCopy(Tensor):
    """Values of a table, or of its gradient, where PyTorch would give a view. A write would be lost."""

    @classmethod
    def of(cls, values: Tensor) -> "ReadOnlyCopy":
        return values.as_subclass(cls)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._plain().clone()

    def _plain(self) -> Tensor:
        with as_plain_tensors():
            return self.detach()

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not is_metadata(name) and any(isinstance(x, cls) for x in written(name, args, kwargs)):
            raise RuntimeError(
                f"{name} would change only a copy of a table's values. A table changes through its "
                "optimizer or load_state_dict, and its .grad by scaling, clamping or zeroing. "
                "To change the copy, clone() it first."
            )
        if any(issubclass(kind, Placeholder) for kind in types):
            return NotImplemented
        with as_plain_tensors():
            result = func(*args, **kwargs)
            if isinstance(result, np.ndarray) and not result.flags.owndata:
                result.flags.writeable = False
            if is_metadata(name) or not args or not isinstance(args[0], cls):
                return result
            return keep_read_only(result, [args[0]])


def keep_read_only(result: Any, copies: list[Tensor]) -> Any:
    """`result`, with its views of `copies` made read-only."""
    memory = {copy.untyped_storage().data_ptr() for copy in copies if copy.numel()}

    def guard(x: Tensor) -> Tensor:
        shares = type(x) is Tensor and x.layout is torch.strided and x.untyped_storage().data_ptr() in memory
        return ReadOnlyCopy.of(x) if shares else x

    return tree_map_only(Tensor, guard, result)
