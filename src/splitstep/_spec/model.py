"""What the engine knows of a model, whichever framework it is written in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from splitstep._spec.arrays import ArraySpec
from splitstep._spec.key_counts import describe_counts
from splitstep._spec.keyed import KEY_BYTES, Keyed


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
    keyed: Mapping[int, Keyed] = field(default_factory=dict, hash=False)  # By param.
    copies: frozenset[int] = frozenset()  # Of keyed tables' state, the arrays that start as their param does.

    @cached_property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return self.params + self.opt_state

    @cached_property
    def trained(self) -> list[int]:
        return [param for param, array in enumerate(self.params) if array.inexact]

    @cached_property
    def keyed_by(self) -> dict[int, int]:
        """The keyed table of each array whose rows have keys: the table itself, and its optimizer state."""
        owners = ((number, self.owner(number)) for number in range(len(self.arrays)))
        return {number: param for number, param in owners if param is not None and param in self.keyed}

    def columns(self, param: int) -> list[int]:
        """The arrays that have a keyed table's keys, beginning with the table."""
        return [number for number, owner in self.keyed_by.items() if owner == param]

    def owner(self, number: int) -> int | None:
        """The param that an array lives beside, or `None` if every shard has a copy of it."""
        return number if number < len(self.params) else self.homes[number - len(self.params)].param

    def part(self, number: int) -> str:
        """The part of a checkpoint that an array belongs to."""
        return "params" if number < len(self.params) else "opt_state"


def describe_keyed(model: ModelSpec, param: int, counts: Mapping[str, Mapping[str, int]]) -> str:
    """A plan's line about a keyed table. `counts` has the figures of a running job, by path."""
    path, settings = model.params[param].path, vars(model.keyed[param])
    given = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
    row_bytes = (
        sum(model.arrays[number].nbytes for number in model.columns(param)) // model.params[param].rows
    )
    line = f"{path} is keyed ({given}), at up to {row_bytes + KEY_BYTES:,} B a row"
    return f"{line}: {describe_counts(counts[path])}" if path in counts else line
