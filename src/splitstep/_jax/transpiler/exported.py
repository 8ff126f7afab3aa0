"""Exports programs for a server, which has none of the user's modules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from splitstep._jax.transpiler.naming import named


@dataclass(frozen=True)
class ExportedProgram:
    """A traceable function, as the bytes of `jax.export`."""

    serialized: bytes

    def __call__(self, *args: Any) -> Any:
        return self._exported.call(*args)

    @cached_property
    def _exported(self) -> jax.export.Exported:
        return jax.export.deserialize(bytearray(self.serialized))


def export_program(function: Callable[..., Any], name: str, *structs: Any) -> ExportedProgram:
    try:
        exported = jax.export.export(jax.jit(named(function, name)), platforms=["cpu"])(*structs)
    except NotImplementedError as error:
        raise ValueError(
            f"The program {name} cannot be sent to a server, which runs none of your Python: {error}. "
            "Keep callbacks and prints out of init and the optimizer, or train with AllReduce()."
        ) from error
    return ExportedProgram(bytes(exported.serialize()))
