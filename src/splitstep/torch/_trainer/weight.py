"""The tensors that take the place of a table and of its `.grad`, and turn PyTorch's calls into the job's.

An operation on them is exact or it raises: a look-up fetches its rows, any other read fetches all of them,
and a write is refused.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from splitstep._spec.arrays import ArraySpec
from splitstep._tables.accumulation import CLEAR, Clamp, Scale
from splitstep.torch._trainer.tensors import (
    CONVERSIONS,
    Arguments,
    Function,
    Keywords,
    Placeholder,
    ReadOnlyCopy,
    as_plain_tensors,
    conversion,
    is_metadata,
    keep_read_only,
    name_of,
    not_compiled,
    written,
)

if TYPE_CHECKING:
    from splitstep.torch._trainer.gradients import TableGradients
    from splitstep.torch._trainer.lookups import RowFetcher

ID_DTYPES = (torch.int32, torch.int64, torch.uint64)
_SCALINGS = {"mul_": 1, "__imul__": 1, "multiply_": 1, "div_": -1, "__idiv__": -1, "__itruediv__": -1}


@dataclass(eq=False)
class TableHandle:
    """What a table's weight, its aliases and its gradient share.

    A dense param has one too if the shards keep its gradient.
    """

    param: int
    array: ArraySpec
    dtype: torch.dtype
    device: torch.device  # Where looked-up rows are put. The table itself is in host memory.
    lookups: "RowFetcher"
    gradients: "TableGradients"
    keyed: bool
    dense: Tensor | None = None  # The param, if it is no table.
    grad: "TableGradient | None" = None

    def require_numbered(self, what: str) -> None:
        if self.keyed:
            raise RuntimeError(
                f"{what} needs a table of numbered rows, and {self.array.path} is keyed. Look up keys in it, "
                "or take its keys and values from state_dict()."
            )


class _TableTensor(Placeholder):
    table: TableHandle

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.table.device

    def whole(self, why: str) -> Tensor:
        raise NotImplementedError

    def _convert(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """`to` and its like. Only `Module.to` moves a table's look-ups, by assigning the result to `data`."""
        device, dtype = conversion(name, args, kwargs)
        if dtype != self.dtype or kwargs.get("copy"):
            return NotImplemented
        return self if device == self.device else self._moved(device)

    def _moved(self, device: torch.device) -> Any:
        return NotImplemented

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__(None).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        with torch.no_grad():
            values = self.whole("a copy")
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


class TableWeight(_TableTensor):
    """A table's param, or an alias of it such as `weight.data`."""

    _destination: torch.device | None = None  # Of the result of `to`.

    @classmethod
    def of(cls, table: TableHandle, requires_grad: bool = False) -> "TableWeight":
        weight = cls.shaped(table.array.shape, table.dtype, requires_grad)
        weight.table = table
        return weight

    @property
    def grad(self) -> Tensor | None:
        table = self.table
        return None if table.gradients.hidden or "_is_param" not in self.__dict__ else table.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        table = self.table
        if value is None:
            table.gradients.drop(table)
        elif not isinstance(value, TableGradient) or value.table is not table or value.dropped:
            refuse_edit("Assigning to it", table)

    def whole(self, why: str) -> Tensor:
        return self.table.lookups.whole(self, why).to(self._destination or self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<table {self.table.array.path} of {self.table.array}>"

    def _moved(self, device: torch.device) -> Any:
        if "_is_param" not in self.__dict__ or torch.is_grad_enabled():
            return NotImplemented
        alias = self.of(self.table)
        alias._destination = device
        return alias

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func is functional.embedding or func is functional.embedding_bag) and type(args[1]) is cls:
            return args[1].table.lookups.embed(func, args[1], args[0], kwargs)
        name = name_of(func)
        if is_metadata(name) or name in ("backward", "share_memory_"):
            with as_plain_tensors():
                return args[0] if name == "share_memory_" else func(*args, **kwargs)
        if func is torch.autograd.grad:
            raise RuntimeError(
                "autograd.grad cannot return a table's gradient, which is as large as the table. "
                "Take it with respect to the rows that were looked up."
            )
        if args and type(args[0]) is cls:
            result = args[0]._method(name, args, kwargs)
            if result is not NotImplemented:
                return result
        return _on_whole_copies(func, name, args, kwargs)

    def _method(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        table = self.table
        match name, args[1:]:
            case "detach" | "data", ():
                return self.of(table)
            case "data=", (TableWeight() as alias,) if alias.table is table:
                table.device = alias._destination or table.device
                return None
            case "data=", (Tensor() as values,) if values.dtype != table.dtype:
                raise RuntimeError(
                    f"The table {table.array.path} cannot change its dtype. Convert the model before "
                    "constructing ss.torch.Trainer."
                )
            case "copy_", (values, *_) if not (self.requires_grad and torch.is_grad_enabled()):
                if not isinstance(values, TableWeight) or values.table is not table:
                    table.lookups.overwrite(table, values)
                return self
            case "__getitem__", (index,):
                return self._index(index)
            case "index_select", (dim, Tensor() as ids) if dim in (0, -self.dim()) and ids.dim() == 1:
                return table.lookups.select(self, ids)
            case "register_hook" | "register_post_accumulate_grad_hook", _:
                refuse_edit("A hook", table)
            case _ if name in CONVERSIONS:
                return self._convert(name, args, kwargs)
        return NotImplemented

    def _index(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if not all(x is ... or type(x) in (slice, int) for x in rest):
            return NotImplemented
        rows, gives_view = self.table.array.rows, isinstance(first, int | np.integer | slice)
        if isinstance(first, slice):
            self.table.require_numbered("A slice")
            picked = range(rows)[first]
            if len(picked) == rows or picked.step < 0:
                return NotImplemented
            first = np.arange(picked.start, picked.stop, picked.step)
        ids = torch.as_tensor(first) if isinstance(first, int | np.integer | list | np.ndarray) else first
        if not isinstance(ids, Tensor) or ids.dtype not in ID_DTYPES:
            return NotImplemented
        found = self.table.lookups.select(self, ids, wrap=True)
        if rest:
            found = found[(*[slice(None)] * ids.dim(), *rest)]
        return ReadOnlyCopy.of(found) if gives_view or not ids.dim() else found


class TableGradient(_TableTensor):
    """A table's `.grad`: the job's gradient, which may be on the shards."""

    dropped = False  # Whether `.grad` has since been set to `None`, which frees the values.

    @classmethod
    def of(cls, table: TableHandle) -> "TableGradient":
        gradient = cls.shaped(
            table.array.shape, table.dtype, device="cpu" if table.dense is None else table.device
        )
        gradient.table = table
        return gradient

    def whole(self, why: str) -> Tensor:
        self._require_values()
        self.table.require_numbered(f"{why} of a gradient")
        return self.table.gradients.whole(self.table).to(self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of {self.table.array.path}, on the shards>"

    def _moved(self, device: torch.device) -> Any:
        return self  # `Module.to` moves gradients too.

    def _require_values(self) -> None:
        if self.dropped:
            raise RuntimeError(
                f"This gradient of {self.table.array.path} is from before zero_grad(), which has freed it. "
                "To keep a gradient, clone() it."
            )

    @classmethod
    @not_compiled
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if is_metadata(name):
            with as_plain_tensors():
                return func(*args, **kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, *args)
        if name.startswith("_foreach_"):
            return _one_by_one(func, args, kwargs)
        if args and type(args[0]) is cls:
            result = args[0]._method(name, args, kwargs)
            if result is not NotImplemented:
                return result
        return _on_whole_copies(func, name, args, kwargs)

    def _method(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        self._require_values()
        table, operands = self.table, args[1:]
        match name:
            case "data" | "detach" | "coalesce":
                return self
            case "data=" if operands[0] is self:
                return None
            case "norm" | "linalg_vector_norm" | "linalg_norm":
                return self._norm(name, operands, kwargs)
            case "zero_":
                table.gradients.edit(table, CLEAR)
            case _ if name in _SCALINGS and len(operands) == 1 and _is_number(operands[0]) and not kwargs:
                with np.errstate(divide="ignore"):
                    table.gradients.edit(table, Scale(float(np.float64(operands[0]) ** _SCALINGS[name])))
            case "clamp_" | "clip_" | "clamp_min_" | "clamp_max_":
                names = ("max",) if name == "clamp_max_" else ("min", "max")
                bounds = dict(zip(names, operands, strict=False)) | kwargs
                self._clamp(bounds.get("min"), bounds.get("max"))
            case _:
                return self._convert(name, args, kwargs) if name in CONVERSIONS else NotImplemented
        return self

    def _norm(self, name: str, operands: Arguments, kwargs: Keywords) -> Any:
        order = operands[0] if operands else kwargs.get("ord", kwargs.get("p"))
        of_a_matrix = order == "nuc" or (name == "linalg_norm" and order is not None)
        if of_a_matrix or len(operands) > 1 or kwargs.get("dim") is not None or kwargs.get("keepdim"):
            return NotImplemented
        order = 2.0 if order in (None, "fro") else float(order)
        if order <= 0:
            return NotImplemented
        norm = self.table.gradients.norm(self.table, order)
        return torch.tensor(norm, dtype=kwargs.get("dtype") or self.dtype, device=self.device)

    def _clamp(self, low: Any, high: Any) -> None:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if not (_is_number(low) and _is_number(high) and low <= 0 <= high):
            refuse_edit("Clamping to a range without 0", self.table)
        self.table.gradients.edit(self.table, Clamp(float(low), float(high)))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (type(value) is Tensor and value.numel() == 1)


def _one_by_one(func: Function, args: Arguments, kwargs: Keywords) -> list[Any]:
    """A `_foreach_` function of a list that holds a table's gradient."""
    name, results = func.__name__.removeprefix("_foreach_"), []
    for index, tensor in enumerate(args[0]):
        rest = [x[index] if isinstance(x, list | tuple) else x for x in args[1:]]
        method = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
        results.append(method(tensor, *rest, **kwargs))
    return results


def _unscale(func: Function, gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler.unscale_`. All norms are taken before any edit, so that one query serves them."""
    ours = [x for x in gradients if isinstance(x, TableGradient)]
    if not all(math.isfinite(x.table.gradients.norm(x.table, math.inf)) for x in ours):
        found_inf.fill_(1)
    for gradient in ours:
        gradient.mul_(inverse_scale)
    if others := [x for x in gradients if not isinstance(x, TableGradient)]:
        func(others, found_inf, inverse_scale)


def _on_whole_copies(func: Function, name: str, args: Arguments, kwargs: Keywords) -> Any:
    for target in written(name, args, kwargs):
        if isinstance(target, TableGradient):
            refuse_edit(name, target.table)
        if isinstance(target, TableWeight):
            raise RuntimeError(
                f"{name} would write to the table {target.table.array.path} in place. A table changes only "
                "through load_state_dict, and through the optimizers that ss.torch.Trainer was given."
            )
    copies: list[Tensor] = []

    def fetch(tensor: _TableTensor) -> Tensor:
        copies.append(tensor.whole(name))
        return copies[-1]

    args, kwargs = tree_map_only(_TableTensor, fetch, (args, kwargs))
    if not copies:
        raise RuntimeError(f"{name} was given a table in a container that splitstep cannot look into.")
    result = func(*args, **kwargs)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False
    return result if name in CONVERSIONS else keep_read_only(result, copies)


def refuse_edit(what: str, table: TableHandle) -> NoReturn:
    whose = (
        f"the table {table.array.path}, which holds only the rows that were looked up"
        if table.dense is None
        else f"{table.array.path}, which the servers keep under the Servers strategy"
    )
    raise RuntimeError(
        f"{what} cannot be applied to the gradient of {whose}. That gradient allows norms, scaling by a "
        "number, clamping and zeroing."
    )
