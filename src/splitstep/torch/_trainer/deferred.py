"""`deferred()`: constructing a model whose embeddings note their initializers instead of holding values."""

import contextlib
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_map_only

from splitstep.torch._trainer.start_values import Drawn, Given, Mapped, Patched, Sliced, StartValues
from splitstep.torch._trainer.tensors import (
    CONVERSIONS,
    Arguments,
    Function,
    Keywords,
    Placeholder,
    as_plain_tensors,
    conversion,
    is_metadata,
    name_of,
    written,
)

SMALLEST_DEFERRED = 1 << 20  # bytes; a smaller table is made as usual, so that any initializer works on it

_CONSTRUCTORS = (nn.Embedding.__init__.__code__, nn.EmbeddingBag.__init__.__code__)
_SAMPLERS = frozenset(("normal_", "uniform_"))
_FILLS = {"empty_like": 0, "zeros_like": 0, "ones_like": 1, "full_like": None}
_ELEMENTWISE = frozenset(
    """
    abs add and clamp clamp_max clamp_min clip clone cos div erfinv exp fmod ge gt invert le log lt
    masked_fill mul neg or pow remainder round rsub sign sin sqrt square sub tanh truediv where
    """.split()  # noqa: SIM905
)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Constructs `nn.Embedding` and `nn.EmbeddingBag` with no memory, for tables too large for a process.

    Their initializers are noted, and `Trainer` runs them a piece at a time. The start values, and the
    state of PyTorch's generator, are those that the same code gives without `deferred`.

    Example:
        >>> with splitstep.torch.deferred():
        ...     model = nn.Sequential(nn.EmbeddingBag(1_000_000_000, 32), nn.Linear(32, 1))
    """
    with _DeferringMode():
        yield


class _DeferringMode(TorchFunctionMode):
    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and sys._getframe(1).f_code in _CONSTRUCTORS:
            like, shape = torch.empty(0, **kwargs), tuple(map(int, args[0]))
            if math.prod(shape) * like.itemsize >= SMALLEST_DEFERRED and not like.is_meta:
                return DeferredTensor.of(Given.of(0, shape, like.dtype), like.device)
        return func(*args, **kwargs)


@dataclass
class _Storage:
    """What a deferred tensor and its views share."""

    values: StartValues
    device: torch.device  # Where PyTorch would have it.


class DeferredTensor(Placeholder):
    """A table before the Trainer exists, or a range of its rows. Operations on it build `StartValues`."""

    _storage: _Storage
    _rows: range

    @classmethod
    def of(cls, values: StartValues, device: torch.device) -> "DeferredTensor":
        return cls._viewing(_Storage(values, device), range(values.shape[0]))

    @classmethod
    def _viewing(cls, storage: _Storage, rows: range, *, one_row: bool = False) -> "DeferredTensor":
        tail = storage.values.shape[1:]
        tensor = cls.shaped(tail if one_row else (len(rows), *tail), storage.values.dtype)
        tensor._storage, tensor._rows = storage, rows
        return tensor

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._storage.device

    @property
    def start_values(self) -> StartValues:
        values = self._storage.values
        if len(self._rows) == values.shape[0]:
            return values
        return Sliced((len(self._rows), *values.shape[1:]), values.dtype, values, self._rows.start)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<deferred table of {self.dtype}{list(self.shape)}>"

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = DeferredTensor.of(self.start_values, self.device)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse("Pickling")

    def _assign(self, values: StartValues) -> None:
        old = self._storage.values
        if values.shape != old.shape:
            values = Patched(old.shape, old.dtype, old, self._rows.start, values)
        self._storage.values = values

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if is_metadata(name) or name in ("grad", "grad="):
            with as_plain_tensors():
                return func(*args, **kwargs)
        if getattr(func, "__module__", None) == nn.init.__name__:
            return redispatch_function(func, types, args, kwargs)
        if args and isinstance(args[0], cls):
            result = args[0]._method(func, name, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        if _treats_rows_alone(name, args, kwargs):
            return _map(func, name, args, kwargs)
        _refuse(name)

    def _method(self, func: Function, name: str, args: Arguments, kwargs: Keywords) -> Any:
        values, whole = self.start_values, self.shape == self.start_values.shape
        match name:
            case "detach" | "data":
                return self._viewing(self._storage, self._rows, one_row=not whole)
            case "__getitem__":
                return self._select(*args)
            case "__setitem__":
                self._select(args[0]).copy_(args[1])
                return None
            case "copy_" | "fill_" | "zero_":
                source = args[0] if args else kwargs.get("value", kwargs.get("other", kwargs.get("src", 0)))
                self._assign(_as_values(source, values))
                return self
            case "data=":
                return self._replace(*args)
            case "new_tensor":
                return func(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
            case "any" | "all" if not args and not kwargs:
                return func(torch.stack([func(piece) for _, piece in values.pieces()]))
            case _ if name in _SAMPLERS:
                self._draw(func, args, kwargs)
                return self
            case _ if name in _FILLS and whole:
                fill = args[0] if args else kwargs.get("fill_value", _FILLS[name])
                return self.of(Given.of(fill, values.shape, kwargs.get("dtype") or self.dtype), self.device)
            case _ if name in CONVERSIONS and whole:
                device, dtype = conversion(name, (self, *args), kwargs)
                if (device, dtype) == (self.device, self.dtype):
                    return self
                return self.of(_converted(values, dtype), device)
        return NotImplemented

    def _select(self, index: Any) -> "DeferredTensor":
        if isinstance(index, tuple) and index and all(x is ... or x == slice(None) for x in index[1:]):
            index = index[0]
        if self.shape == self.start_values.shape and isinstance(index, int | slice):
            rows = self._rows[index]
            if isinstance(rows, int):
                return self._viewing(self._storage, range(rows, rows + 1), one_row=True)
            if rows.step == 1:
                return self._viewing(self._storage, rows)
        _refuse("Indexing by anything but one row or a range of rows")

    def _draw(self, sampler: Function, args: Arguments, kwargs: Keywords) -> None:
        if self.device.type != "cpu":
            raise RuntimeError(
                f"A deferred table cannot repeat the random numbers of {self.device}. "
                "Construct and initialize the model on the CPU, and move it afterwards."
            )
        options = dict(kwargs)
        generator = options.pop("generator", None) or torch.default_generator
        self._assign(
            Drawn.of(self.start_values, lambda x, g: sampler(x, *args, **options, generator=g), generator)
        )

    def _replace(self, new: Tensor) -> None:
        """`self.data = new`, as in `Module.to`."""
        if not isinstance(new, DeferredTensor):
            new = self.of(Given.of(new, tuple(new.shape), new.dtype), new.device)
        with as_plain_tensors():
            self.data = new
        self._storage, self._rows = new._storage, new._rows


def _as_values(source: Any, like: StartValues) -> StartValues:
    if not isinstance(source, DeferredTensor):
        return Given.of(source, like.shape, like.dtype)
    if source.start_values.shape != like.shape:
        _refuse("Broadcasting")
    return _converted(source.start_values, like.dtype)


def _converted(values: StartValues, dtype: torch.dtype) -> StartValues:
    return values if values.dtype == dtype else Mapped(values.shape, dtype, Tensor.to, (values, dtype), {})


def _treats_rows_alone(name: str, args: Arguments, kwargs: Keywords) -> bool:
    if kwargs.get("out") is not None:
        return False
    if name == "normalize":
        return kwargs.get("dim") in (1, -1) and args[0].dim() == 2
    bare = name.strip("_")
    return bare in _ELEMENTWISE or (name.startswith(("__i", "__r")) and bare[1:] in _ELEMENTWISE)


def _map(func: Function, name: str, args: Arguments, kwargs: Keywords) -> DeferredTensor:
    first = next(x for x in (*args, *kwargs.values()) if isinstance(x, DeferredTensor))
    shape, targets = first.start_values.shape, written(name, args, kwargs)
    in_place = any(target is not None for target in targets)
    if (in_place and targets[0] is not first) or (not in_place and first.shape != shape):
        _refuse(name)

    def operand(x: Tensor) -> Any:
        return _as_values(x, StartValues(shape, x.dtype)) if x.dim() else x.detach().clone()

    def on_a_copy(target: Tensor, *rest: Any, **options: Any) -> Any:
        return func(target.clone(), *rest, **options)

    run = on_a_copy if in_place else func
    args, kwargs = tree_map_only(Tensor, operand, (args, kwargs))
    empty_args, empty_kwargs = tree_map_only(
        StartValues, lambda x: torch.empty(0, *shape[1:], dtype=x.dtype, device="cpu"), (args, kwargs)
    )
    values = Mapped(shape, run(*empty_args, **empty_kwargs).dtype, run, args, kwargs)
    if not in_place:
        return DeferredTensor.of(values, first.device)
    first._assign(values)
    return first


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} is not possible on a table that was made under deferred(), which has no values yet. "
        "Until ss.torch.Trainer is constructed it takes normal and uniform draws, fills, copies and "
        "element-wise arithmetic, whole or by ranges of rows. Construct the Trainer first, or make this "
        "table outside deferred()."
    )
