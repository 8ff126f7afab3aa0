"""What a rule asks of `Store.update` and `Store.reduce`, for one table."""

from collections.abc import Sequence
from enum import Enum
from typing import Literal, NamedTuple

from splitstep._spec.arrays import Gradient
from splitstep._spec.programs import RowProgram


class Untouched(Enum):
    """What an update does about the rows that its gradient does not name."""

    SKIP = "skip"  # Nothing. That is exact if a zero gradient is a no-op, and otherwise it is `lazy`.
    CATCH_UP = "catch up"  # They get a zero gradient when next used. A step that cannot wait is swept.
    SWEEP = "sweep"  # They get a zero gradient now.


class RowUpdate(NamedTuple):
    """One step of one param, which may be a table or dense."""

    program: RowProgram  # With a result for each column.
    columns: tuple[int, ...]  # Numbers of arrays of one shape: the param, then optimizer state.
    scalars: Sequence[float]
    gradient: Gradient | None  # `Rows`, or a whole array, or `None` for a step that touches no row.
    untouched: Untouched = Untouched.CATCH_UP


class RowReduction(NamedTuple):
    """The sum or maximum of a program's one result over the elements of a gradient's rows."""

    program: RowProgram
    columns: tuple[int, ...]  # As in `RowUpdate`. Those that the program does not use are not read.
    scalars: Sequence[float]
    gradient: Gradient | None
    op: Literal["sum", "max"] = "sum"
    all_rows: bool = False  # Whether the other rows count too, with a zero gradient.
