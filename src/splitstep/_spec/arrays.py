"""Arrays without their values, rows of an array, and buffers in host memory."""

import abc
import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

NDArray = np.ndarray[Any, Any]
Array = Any  # A NumPy array, or a framework's own. `np.asarray` brings one to the host.
_ALIGNMENT = 64  # JAX takes arrays aligned like this without a copy.


class BatchLeaf(abc.ABC):
    """A leaf of a batch that is made of several arrays, and is measured and sliced as one."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, examples: slice) -> "BatchLeaf": ...


@dataclass(frozen=True)
class ArraySpec:
    """The path, shape and dtype of one of a model's arrays."""

    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def inexact(self) -> bool:
        return is_inexact(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Rows:
    """Some distinct rows of a partition: their ids within it, and one value for each."""

    ids: NDArray
    values: NDArray
    bound: int = 0  # How many rows batches of this shape could touch. Unlike the count, it is steady.
    counts: NDArray | None = None  # If the ids are keys: how often each has occurred, as uint32.


Gradient = Rows | Array  # Some rows of a partition, or all of it.
Gradients = Mapping[int, Gradient]  # By param. One that the loss does not use is absent.


def no_rows(array: ArraySpec) -> Rows:
    return Rows(np.empty(0, np.int32), np.empty((0, *array.shape[1:]), array.dtype))


@functools.cache
def is_inexact(dtype: np.dtype[Any]) -> bool:
    """Whether a dtype is a float or complex. The name tells, also for those that `ml_dtypes` adds."""
    return dtype.name.startswith(("float", "bfloat", "complex"))


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which values of `dtype` are summed: float32 for narrower floats."""
    return np.dtype(np.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def widened(array: NDArray) -> NDArray:
    return array.astype(accumulator(array.dtype), copy=False)


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> NDArray:
    """An array of zeros that frameworks can use without a copy. It takes no memory until it is written."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % _ALIGNMENT)


class Scratch:
    """Buffers that are reused from step to step, because fresh memory costs page faults."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, NDArray] = {}

    def rows(self, key: Hashable, array: ArraySpec, count: int) -> NDArray:
        """Room for `count` rows of `array`, until the next call with this `key`."""
        buffer = self._buffers.get(key)
        if buffer is None or len(buffer) < count:
            buffer = self._buffers[key] = aligned_zeros((count, *array.shape[1:]), array.dtype)
        return buffer[:count]
