"""The names that `torch.distributed.rpc.internal` exports. Calls do not pass through them."""

import enum
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

__all__ = ["PythonUDF", "RPCExecMode", "RemoteException", "deserialize", "serialize"]


class RPCExecMode(enum.Enum):
    """The ways to make a call."""

    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


class PythonUDF(NamedTuple):
    """A function with its arguments."""

    func: Callable[..., Any]
    args: Any
    kwargs: Any


class RemoteException(NamedTuple):
    """The text and the type of an error."""

    msg: str
    exception_type: type[BaseException]


def serialize(obj: Any) -> tuple[bytes, list[Tensor]]:
    """Return a pickle of `obj` without its tensors, and those tensors. RRefs are refused."""
    file, tensors = io.BytesIO(), []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value)
            return len(tensors) - 1

    Pickler(file).dump(obj)
    return file.getvalue(), tensors


def deserialize(binary_data: bytes, tensor_table: Sequence[Tensor]) -> Any:
    """Return the object that a pickle and its tensors were made from."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Tensor:
            return tensor_table[index]

    return Unpickler(io.BytesIO(binary_data)).load()
