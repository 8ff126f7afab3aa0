"""Learning how a forward pass computes its ids from its inputs, so that later ones can pull all rows at once.

What a program gives is only a guess, which each look-up checks. So a wrong or failed replay costs time, and
never changes a result. Only operations with no side effect and no randomness are recorded.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from splitstep.torch._trainer.tensors import Function, name_of

_PURE = frozenset(
    """
    T abs add and bitwise_and bitwise_or bitwise_xor bucketize cat chunk clamp clamp_max clamp_min clip clone
    concat contiguous cpu cuda cumsum data detach div eq expand expand_as flatten flip floor floor_divide
    floordiv fmod gather ge getitem gt index_select int invert le long lshift lt masked_fill masked_select
    maximum minimum mod mul narrow ne neg or permute radd remainder repeat repeat_interleave reshape roll
    round rmul rshift rsub searchsorted select split squeeze stack sub t tensor_split to transpose truediv
    type type_as unbind unsqueeze view view_as where xor
    """.split()  # noqa: SIM905
)
_MOVES = frozenset(("cpu", "cuda"))
_CASTS = frozenset(("int", "long", "to", "type", "type_as"))
_MAX_DEPTH = 8  # Of containers around an input.
_HOST = torch.device("cpu")


def tensors_in(value: Any, found: list[Tensor] | None = None, depth: int = 0) -> list[Tensor]:
    """The tensors in nested sequences, mappings and dataclasses, in order."""
    found = [] if found is None else found
    if isinstance(value, list | tuple):
        items = value
    elif isinstance(value, Mapping):
        items = list(value.values())
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        return found
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif depth < _MAX_DEPTH and not isinstance(item, int | float | str):
            tensors_in(item, found, depth + 1)
    return found


@dataclass(frozen=True)
class _Slot:
    """Stands for an input, or for the result of an earlier operation."""

    number: int


@dataclass(frozen=True)
class _Operation:
    func: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[int, ...]
    results: range
    nested: bool  # Whether a slot lies anywhere but directly among `args`.

    def run(self, values: dict[int, Tensor]) -> None:
        if self.nested:
            args, kwargs = tree_map_only(_Slot, lambda x: values[x.number], (self.args, self.kwargs))
        else:
            args, kwargs = [values[x.number] if type(x) is _Slot else x for x in self.args], self.kwargs
        result = self.func(*args, **kwargs)
        if isinstance(result, Tensor):
            values[self.results.start] = result
        else:
            values.update(zip(self.results, result, strict=False))


@dataclass(frozen=True)
class _Cast:
    """A conversion to integers, on the way to a keyed table, that is exact only for small values."""

    slot: int
    limit: float
    path: str

    def check(self, values: Tensor) -> None:
        if values.numel() and (largest := values.double().abs().max().item()) >= self.limit:
            raise OverflowError(
                f"A key for {self.path} was cast from a {values.dtype} of size {largest:.0f}, so it may have "
                "lost bits. Keep keys in int64 tensors, from the file to the look-up."
            )


@dataclass(frozen=True)
class IdProgram:
    """The operations from a forward pass's inputs to the ids of its look-ups. It runs on the host."""

    inputs: tuple[int, ...]
    operations: tuple[_Operation, ...]
    lookups: tuple[tuple[int, int], ...]  # The table's param, and the slot of its ids.
    casts: tuple[_Cast, ...]

    def run(self, inputs: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        """Each look-up's param and ids. Those that these inputs do not allow are left out."""
        values = {number: inputs[number].cpu() for number in self.inputs}
        for operation in self.operations:
            try:  # noqa: SIM105
                operation.run(values)
            except (LookupError, RuntimeError, TypeError, ValueError):
                pass
        for cast in self.casts:
            if cast.slot in values:
                cast.check(values[cast.slot])
        return [(param, values[slot]) for param, slot in self.lookups if slot in values]


class IdRecorder(TorchFunctionMode):
    """Watches one forward pass, from `start` to `finish`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = list(inputs)  # By slot. Held, so that no `id` is used again.
        self._inputs = len(inputs)
        self._slots = {id(x): slot for slot, x in enumerate(inputs) if _is_data(x)}
        self._operations: list[_Operation] = []
        self._lookups: list[tuple[int, int]] = []
        self._casts: set[_Cast] = set()
        self._entered = contextlib.ExitStack()

    def start(self) -> None:
        self._entered.enter_context(torch.compiler.set_stance("force_eager"))  # Or we would be compiled.
        self._entered.enter_context(self)

    def note_lookup(self, param: int, ids: Tensor, keyed_path: str | None) -> None:
        if (slot := self._slots.get(id(ids))) is None:
            return
        self._lookups.append((param, slot))
        for operation in self._leading_to({slot}) if keyed_path else ():
            source, result = self._tensors[operation.reads[0]], self._tensors[operation.results.start]
            if name_of(operation.func) in _CASTS and (limit := _exact_below(source.dtype, result.dtype)):
                self._casts.add(cast := _Cast(operation.reads[0], limit, str(keyed_path)))
                cast.check(source)

    def finish(self) -> IdProgram:
        self._entered.close()
        needed, kept = {slot for _, slot in self._lookups}, []
        for operation in self._leading_to(needed):
            args, kwargs = tree_map(_on_host, (operation.args, operation.kwargs))
            kept.append(dataclasses.replace(operation, args=args, kwargs=kwargs))
        inputs = tuple(slot for slot in sorted(needed) if slot < self._inputs)
        return IdProgram(inputs, tuple(reversed(kept)), tuple(self._lookups), tuple(self._casts))

    def _leading_to(self, needed: set[int]) -> list[_Operation]:
        """The operations that some slots depend on, last first. What they read is added to `needed`."""
        found = []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(operation.results):
                needed.update(operation.reads)
                found.append(operation)
        return found

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = name_of(func)
        if (name.strip("_") if name.startswith("__") else name) in _PURE and "out" not in kwargs:
            self._record(
                Tensor.cpu if name in _MOVES else func, args[:1] if name in _MOVES else args, kwargs, result
            )
        return result

    def _record(self, func: Function, args: Any, kwargs: Any, result: Any) -> None:
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        results = list(result) if isinstance(result, tuple | list) else [result]
        reads = tuple(self._slots[id(x)] for x in operands if id(x) in self._slots)
        if not reads or not all(map(_is_data, operands + results)):
            return
        args, kwargs = tree_map_only(
            Tensor, lambda x: _Slot(self._slots[id(x)]) if id(x) in self._slots else x, (args, kwargs)
        )
        slots = range(len(self._tensors), len(self._tensors) + len(results))
        nested = sum(type(x) is _Slot for x in args) < len(reads)
        self._operations.append(_Operation(func, args, kwargs, reads, slots, nested))
        self._tensors += results
        self._slots.update(zip(map(id, results), slots, strict=True))


def _exact_below(source: torch.dtype, result: torch.dtype) -> float | None:
    """The size from which an integer that was cast from `source` may not be the one that was meant."""
    if result.is_floating_point:
        return None
    if source.is_floating_point:
        return 2 / torch.finfo(source).eps
    return 2.0 ** (8 * result.itemsize - 1) if result.itemsize < source.itemsize else None


def _is_data(x: Any) -> bool:
    return type(x) is Tensor and not x.requires_grad and not x.is_nested and not x.is_sparse


def _on_host(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.cpu()
    return _HOST if isinstance(x, torch.device) or (isinstance(x, str) and x.startswith("cuda")) else x
