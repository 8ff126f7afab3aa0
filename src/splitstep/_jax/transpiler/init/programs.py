"""The start-up programs that a shard is handed: each makes some of its partitions' first values."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from splitstep._jax.transpiler.exported import export_program
from splitstep._jax.transpiler.init.split import Startup, split_startup
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import name_of
from splitstep._spec.layout import Partition

PIECE_SIZE = 1 << 21  # elements; a leaf of at most this many is made whole
_ALIKE = 0.8  # Partitions with at least this share of the rows of the longest are made in its program.


@dataclass(frozen=True)
class StartProgram:
    """Makes start values from a key's data and, unless `piece_rows` is `None`, that many row numbers."""

    name: str
    outputs: tuple[int, ...]
    piece_rows: int | None
    function: Callable[..., Any]

    @property
    def structs(self) -> list[jax.ShapeDtypeStruct]:
        key_data = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
        rows = [] if self.piece_rows is None else [jax.ShapeDtypeStruct((self.piece_rows,), np.int32)]
        return [key_data, *rows]

    def exported(self) -> "StartProgram":
        return replace(self, function=export_program(self.function, self.name, *self.structs))


def trace_startup(model: Model) -> Startup:
    """Traces init and the optimizer's, and finds which large arrays can be made by rows."""
    return split_startup(model.start, [n for n, leaf in enumerate(model.leaves) if leaf.size > PIECE_SIZE])


def emit_startup(model: Model, startup: Startup, partitions: Mapping[int, Partition]) -> list[StartProgram]:
    """The programs for one shard's partitions. Their count does not grow with the count of tables."""
    name = f"{name_of(model.init)}_start"
    small = tuple(number for number, partition in partitions.items() if partition.array.size <= PIECE_SIZE)
    # One at a time, so that a shard needs room for only one whole leaf.
    wholes = [(number,) for number in partitions if number in startup.costly] + [small] * bool(small)
    programs = [StartProgram(name, outputs, None, startup.whole(outputs)) for outputs in wholes]
    alike: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
    for number in sorted(
        partitions.keys() - {*small, *startup.costly}, key=lambda n: (-partitions[n].rows, n)
    ):
        partition = partitions[number]
        groups = alike[partition.index, partition.count]
        if not groups or partition.rows < _ALIKE * partitions[groups[-1][0]].rows:
            groups.append([])
        groups[-1].append(number)
    for outputs in itertools.chain.from_iterable(alike.values()):
        row_size = sum(partitions[number].row_size for number in outputs)
        piece_rows = min(max(1, PIECE_SIZE // row_size), partitions[outputs[0]].rows)
        programs.append(StartProgram(name, tuple(outputs), piece_rows, startup.rows(outputs)))
    return programs
