"""Runs the programs that make a shard's start values."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from splitstep._jax.spmd.devices import host_device
from splitstep._jax.transpiler.init.programs import StartProgram
from splitstep._jax.transpiler.naming import named
from splitstep._spec.arrays import Array, NDArray
from splitstep._tables.store import Store


@dataclass(frozen=True)
class JaxInitializer:
    """An `Initializer` that runs parts of the user's init function."""

    programs: Sequence[StartProgram]
    key_data: NDArray
    x64: bool

    def fill(self, store: Store) -> None:
        with jax.enable_x64(self.x64), jax.default_device(host_device()):  # Tables stay in host memory.
            for program in self.programs:
                self._run(program, store)

    def _run(self, program: StartProgram, store: Store) -> None:
        run = jax.jit(named(program.function, program.name))
        if program.piece_rows is None:
            arrays = list(run(self.key_data))
            for number in reversed(program.outputs):  # Each is freed once it is copied.
                store.writable(number)[...] = np.asarray(arrays.pop())[store.partitions[number].selector]
            return
        partition, piece = store.partitions[program.outputs[0]], np.arange(program.piece_rows)  # The longest.

        def make(start: int) -> list[Array]:
            rows = np.minimum(start + piece, partition.rows - 1) * partition.count + partition.index
            made: list[Array] = run(self.key_data, rows.astype(np.int32))
            return made

        upcoming = make(0)
        for start in range(0, partition.rows, len(piece)):
            made, stop = upcoming, min(start + len(piece), partition.rows)
            if stop < partition.rows:
                upcoming = make(stop)  # JAX computes it while this piece is copied.
            for number, values in zip(program.outputs, made, strict=True):
                target = store.writable(number)[start:stop]
                target[...] = np.asarray(values)[: len(target)]
