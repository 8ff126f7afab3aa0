"""What the engine knows of a model, whichever framework it is written in."""

from dataclasses import dataclass
from functools import cached_property

from splitstep._spec.arrays import ArraySpec


@dataclass(frozen=True)
class Home:
    """Where an array of the optimizer's state lives.

    With `by_rows`, its axis 0 follows that param's rows. Otherwise it is whole, beside that whole
    param, or if `param` is `None` the same on every shard.
    """

    param: int | None
    by_rows: bool


@dataclass(frozen=True)
class ModelSpec:
    """The arrays that shards hold. They are numbered: first the params, then the optimizer's state."""

    name: str
    params: tuple[ArraySpec, ...]
    opt_state: tuple[ArraySpec, ...]
    homes: tuple[Home, ...]  # Of each array of `opt_state`.
    divisible: frozenset[int]  # The params whose rows the optimizer can update on different shards.

    @cached_property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return self.params + self.opt_state

    @cached_property
    def trained(self) -> list[int]:
        return [param for param, array in enumerate(self.params) if array.inexact]

    def owner(self, number: int) -> int | None:
        """The param that an array lives beside, or `None` if every shard has a copy of it."""
        return number if number < len(self.params) else self.homes[number - len(self.params)].param

    def part(self, number: int) -> str:
        """The part of a checkpoint that an array belongs to."""
        return "params" if number < len(self.params) else "opt_state"
