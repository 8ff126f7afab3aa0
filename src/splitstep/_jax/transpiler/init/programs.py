"""The start-up programs that a shard is handed: each makes some of its partitions' first values."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from splitstep._jax.transpiler.init.split import Startup, split_startup
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import name_of
from splitstep._jax.transpiler.portable import make_portable
from splitstep._spec.layout import Partition

PIECE_SIZE = 1 << 21  # elements; a leaf of at most this many is made whole


@dataclass(frozen=True)
class Start:
    """`function` takes a key's data, then `piece_rows` row numbers unless that is `None`."""

    name: str
    outputs: tuple[int, ...]
    piece_rows: int | None
    function: Callable[..., Any]

    @property
    def structs(self) -> list[jax.ShapeDtypeStruct]:
        key_data = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
        rows = [] if self.piece_rows is None else [jax.ShapeDtypeStruct((self.piece_rows,), np.int32)]
        return [key_data, *rows]

    def portable(self) -> "Start":
        return replace(self, function=make_portable(self.function, self.name, *self.structs))


def trace_startup(model: Model) -> Startup:
    return split_startup(model.start, [n for n, leaf in enumerate(model.leaves) if leaf.size > PIECE_SIZE])


def emit_startup(model: Model, startup: Startup, partitions: Mapping[int, Partition]) -> list[Start]:
    name = f"{name_of(model.init)}_start"
    small = tuple(number for number, partition in partitions.items() if partition.array.size <= PIECE_SIZE)
    # One at a time, so that a shard needs room for only one whole leaf.
    wholes = [(number,) for number in partitions if number in startup.costly] + [small] * bool(small)
    programs = [Start(name, outputs, None, startup.whole(outputs)) for outputs in wholes]
    alike = defaultdict(list)
    for number, partition in partitions.items():
        if number not in small and number not in startup.costly:
            alike[partition.array.rows, partition.index, partition.count].append(number)
    for outputs in alike.values():
        row_size = sum(partitions[number].row_size for number in outputs)
        piece_rows = min(max(1, PIECE_SIZE // row_size), partitions[outputs[0]].rows)
        programs.append(Start(name, tuple(outputs), piece_rows, startup.rows(outputs)))
    return programs
