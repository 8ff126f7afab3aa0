"""What a checkpoint holds, in the job's terms: its arrays and the values beside them. No I/O."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from splitstep._spec.arrays import NDArray

PARTS = ("params", "state", "opt_state")  # Those that users read. Others serve catch-up and keyed tables.
DTYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_NARROW_DTYPE = re.compile(r"float[468]_\w+|u?int[124]")

Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One array of a checkpoint, taken as a matrix whose rows are its first axis.

    It has `stripes` independent writers, of which writer j gives rows `j::stripes`. If it is `keyed`, rows
    have 64-bit keys in place of numbers, writer j gives those of shard j, and `shape[0]` is 0.
    """

    part: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stripes: int = 1
    keyed: bool = False

    def __post_init__(self) -> None:
        shape = tuple(map(int, self.shape))
        object.__setattr__(self, "shape", (0, *shape[1:]) if self.keyed else shape)
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        if not isinstance(self.part, str) or not isinstance(self.path, str):
            raise ValueError(f"The part and path of {self.name} must be strings.")
        if not self.dtype.isnative or dtype_named(self.dtype.name) is None:
            raise ValueError(f"{self.name} has dtype {self.dtype}, which a checkpoint cannot hold.")
        if self.stripes < 1 or min(self.shape, default=0) < 0:
            raise ValueError(f"{self.name} cannot have shape {self.shape} and {self.stripes} stripes.")

    @property
    def name(self) -> str:
        return full_name(self.part, self.path)

    @property
    def type(self) -> str:
        return describe(self.named_shape, self.dtype)

    @property
    def named_shape(self) -> tuple[object, ...]:
        """The shape, with "keys" for the rows of a keyed array."""
        return ("keys", *self.shape[1:]) if self.keyed else self.shape

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def stripe(self, index: int, count: int) -> range:
        """Returns the row numbers `index::count`."""
        if not 0 <= index < count:
            raise ValueError(f"{self.name} has no stripe {index} of {count}.")
        return range(index, self.rows, count)

    def last_steps(self) -> "Entry":
        """Returns the array with the step of each row's last update, which a lagging table has."""
        return Entry("last_step", self.path, self.shape[:1], np.dtype(np.uint32), self.stripes, self.keyed)

    def empty(self, rows: int) -> NDArray:
        return np.empty((rows, *self.shape[1:]), self.dtype)

    def require_rows(self, array: NDArray, rows: int) -> None:
        """Raises unless `array` has the shape and dtype of that many rows. A scalar is one row."""
        shape = (rows, *self.shape[1:])
        if array.dtype != self.dtype or (array.shape or (1,)) != shape:
            raise ValueError(
                f"This part of {self.name} is {describe(shape, self.dtype)}, "
                f"not {describe(array.shape, array.dtype)}."
            )


@dataclass(frozen=True)
class LaggedTable:
    """A table whose rows are saved as their last update left them, and are caught up when they are read.

    Attributes:
        columns: The part and path of the table, and of each optimizer array that is caught up with it. The
            array `last_step` of the table's path has each row's last update.
        history: The path of the array, in the part `history`, with a line for each step from `first` on.
        quotient: As in `History`.
    """

    columns: tuple[tuple[str, str], ...]
    history: str
    first: int
    quotient: tuple[int, int] | None

    @property
    def path(self) -> str:
        return self.columns[0][1]


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds, but for the arrays' values.

    Attributes:
        extra, trainer_steps: Each trainer's own dict, and its own count of steps.
        tables: The paths of the params that the job treats as tables, or None if the checkpoint does not say.
        keyed: The settings of each keyed table, by its path.
        aliases: Further names of params, such as those of tied weights, each with the param's path.
        frontend, trainer_data: JSON of the front end's own: for the job, and for each trainer.
    """

    step_count: int
    seed: int
    entries: tuple[Entry, ...]
    extra: tuple[Json, ...] = ()
    trainer_steps: tuple[int, ...] = ()
    tables: tuple[str, ...] | None = None
    lagged: tuple[LaggedTable, ...] = ()
    keyed: Mapping[str, Json] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    frontend: Json = field(default_factory=dict)
    trainer_data: tuple[Json, ...] = ()

    def __post_init__(self) -> None:
        for (part, path), count in Counter((entry.part, entry.path) for entry in self.entries).items():
            if count > 1:
                raise ValueError(
                    f"{count} leaves have the path {full_name(part, path)}, which must name only one."
                )

    @cached_property
    def by_name(self) -> dict[tuple[str, str], Entry]:
        """The entries, by part and path."""
        return {(entry.part, entry.path): entry for entry in self.entries}


def full_name(part: str, path: str) -> str:
    """Joins a part and a path for a message: `params['w']` for JAX, and `params.embed.weight` for PyTorch."""
    return f"{part}{'.' if str(path)[:1].isidentifier() or str(path)[:1].isdigit() else ''}{path}"


def describe(shape: tuple[object, ...], dtype: Any) -> str:
    return f"{np.dtype(dtype)}[{', '.join(map(str, shape))}]"


def dtype_named(name: str) -> np.dtype[Any] | None:
    """Returns the dtype of this name, if a checkpoint can hold it."""
    if name in DTYPES or (_NARROW_DTYPE.fullmatch(name) and hasattr(ml_dtypes, name)):
        return np.dtype(name)
    return None
