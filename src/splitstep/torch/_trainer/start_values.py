"""Expressions for a table's start values, which are computed a piece at a time with PyTorch's own bits.

An expression never changes, and holds no array of the table's size unless it was given one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from splitstep.torch._trainer.tensors import Arguments, Function, Keywords

PIECE_SIZE = 1 << 22  # elements
# `normal_` transforms its draws in blocks of this many, and redraws the last block if that is short.
_BLOCK = 16

# Gives the rows from a start to a stop. Calls ask for ascending ranges, and must not write to the result.
RowSource = Callable[[int, int], Tensor]


@dataclass(frozen=True, eq=False)
class StartValues:
    """The values of a tensor of this shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Consecutive ranges of rows, each with the number of its first row."""
        rows, step = self.shape[0], max(1, PIECE_SIZE // max(1, math.prod(self.shape[1:])))
        source = _open(self, {})
        for start in range(0, rows, step):
            yield start, source(start, min(rows, start + step))

    def whole(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for start, piece in self.pieces():
            values[start : start + len(piece)] = piece
        return values

    def source(self, open_operand: "Callable[[StartValues], RowSource]") -> RowSource:
        """Begins a pass. `open_operand` begins one over an operand, which is asked for the same ranges."""
        raise NotImplementedError


def _open(values: StartValues, opened: dict[StartValues, RowSource]) -> RowSource:
    """Begins a pass over an expression. One that several others use is computed once for each piece."""
    if values not in opened:
        source = values.source(lambda operand: _open(operand, opened))
        latest: dict[tuple[int, int], Tensor] = {}

        def cached(start: int, stop: int) -> Tensor:
            if (start, stop) not in latest:
                latest.clear()
                latest[start, stop] = source(start, stop)
            return latest[start, stop]

        opened[values] = cached
    return opened[values]


@dataclass(frozen=True, eq=False)
class Given(StartValues):
    """A tensor, such as pretrained rows in a mapped file, broadcast to the shape."""

    tensor: Tensor
    version: int

    @classmethod
    def of(cls, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> "Given":
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=dtype, device="cpu")
        elif value.numel() <= PIECE_SIZE:
            value = value.detach().clone()
        return cls(shape, dtype, value.detach().expand(shape), value._version)

    def source(self, open_operand: Any) -> RowSource:
        if self.tensor._version != self.version:
            raise RuntimeError(
                "A tensor that was copied into a deferred table has changed since. "
                "Leave it as it is until ss.torch.Trainer has been constructed."
            )
        return lambda start, stop: self.tensor[start:stop].to("cpu", self.dtype)


@dataclass(frozen=True, eq=False)
class Drawn(StartValues):
    """What an in-place sampler such as `normal_` draws from a generator in this state."""

    sampler: Callable[[Tensor, torch.Generator], Any]
    state: Tensor

    @classmethod
    def of(
        cls, like: StartValues, sampler: Callable[[Tensor, torch.Generator], Any], generator: torch.Generator
    ) -> "Drawn":
        """Records a sampler's draw, and advances `generator` as drawing the whole tensor would."""
        drawn = cls(like.shape, like.dtype, sampler, generator.get_state())
        for _ in drawn._draws(generator):
            pass
        return drawn

    def _draws(self, generator: torch.Generator) -> Iterator[Tensor]:
        left, size = math.prod(self.shape), -(-PIECE_SIZE // _BLOCK) * _BLOCK
        while left:
            draw = torch.empty(size if left >= size + _BLOCK else left, dtype=self.dtype, device="cpu")
            self.sampler(draw, generator)
            left -= len(draw)
            yield draw

    def source(self, open_operand: Any) -> RowSource:
        draws, width = self._draws(torch.Generator().set_state(self.state)), math.prod(self.shape[1:])
        held, first = torch.empty(0, dtype=self.dtype, device="cpu"), 0  # `first` is the place of `held[0]`.

        def rows(start: int, stop: int) -> Tensor:
            nonlocal held, first
            while True:
                skipped = min(len(held), start * width - first)
                held, first = held[skipped:], first + skipped
                if first + len(held) >= stop * width:
                    return held[: (stop - start) * width].view(stop - start, *self.shape[1:])
                held = torch.cat([held, next(draws)]) if len(held) else next(draws)

        return rows


@dataclass(frozen=True, eq=False)
class Mapped(StartValues):
    """The result of a function that treats each row alone. Some of its arguments are `StartValues`."""

    func: Function
    args: Arguments
    kwargs: Keywords

    def source(self, open_operand: Callable[[StartValues], RowSource]) -> RowSource:
        call = (self.args, self.kwargs)
        sources = {x: open_operand(x) for x in tree_leaves(call) if isinstance(x, StartValues)}

        def rows(start: int, stop: int) -> Tensor:
            args, kwargs = tree_map_only(StartValues, lambda x: sources[x](start, stop), call)
            result: Tensor = self.func(*args, **kwargs)
            return result

        return rows


@dataclass(frozen=True, eq=False)
class Sliced(StartValues):
    """The rows of `base` from `first` on."""

    base: StartValues
    first: int

    def source(self, open_operand: Callable[[StartValues], RowSource]) -> RowSource:
        base = _open(self.base, {})  # Its own pass: other users of `base` ask for other ranges.
        return lambda start, stop: base(self.first + start, self.first + stop)


@dataclass(frozen=True, eq=False)
class Patched(StartValues):
    """`base`, with the rows from `first` on replaced by those of `patch`."""

    base: StartValues
    first: int
    patch: StartValues

    def source(self, open_operand: Callable[[StartValues], RowSource]) -> RowSource:
        layers = [self]  # A loop over a vocabulary makes one for each row: too many to recurse through.
        while isinstance(layers[-1].base, Patched):
            layers.append(layers[-1].base)
        base, opened = open_operand(layers[-1].base), dict[Patched, RowSource]()

        def rows(start: int, stop: int) -> Tensor:
            values = base(start, stop).clone()
            for layer in reversed(layers):
                first, end = layer.first, layer.first + layer.patch.shape[0]
                if (low := max(start, first)) < (high := min(stop, end)):
                    patch = opened.pop(layer, None) or _open(layer.patch, {})
                    values[low - start : high - start] = patch(low - first, high - first)
                    if high < end:
                        opened[layer] = patch
            return values

        return rows
