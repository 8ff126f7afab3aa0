"""Sends many small host arrays to the devices as a few large ones.

A transfer costs microseconds for each array and device, whatever its size. Arrays that already lie
on devices cost nothing to pass, and are never packed.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from splitstep._jax.spmd.arguments import TracedLeaf

_SMALL_BYTES = 1 << 16
_FEWEST = 8  # Fewer are quicker sent one by one.


@dataclasses.dataclass(frozen=True)
class Pack:
    """Arguments of one dtype, all mapped or all shared, that travel as the columns of one matrix."""

    members: tuple[TracedLeaf, ...]

    @property
    def axis(self) -> int | None:
        return None if self.members[0].axis is None else 0

    def shape(self, local_replicas: int) -> tuple[int, int]:
        columns = sum(math.prod(replica_shape(member)) for member in self.members)
        return 1 if self.axis is None else local_replicas, columns

    def join(self, leaves: Sequence[Any], local_replicas: int) -> Any:
        """Join the members on the host, as a matrix with a row for each replica, or one row for all."""
        rows = 1 if self.axis is None else local_replicas
        columns = [
            (np.moveaxis(leaves[m.position], m.axis, 0) if m.axis else leaves[m.position]).reshape(rows, -1)
            for m in self.members
        ]
        return np.concatenate(columns, axis=1, dtype=self.members[0].dtype)

    def split(self, row: jax.Array) -> list[jax.Array]:
        """Split a replica's row into its part of each member."""
        shapes = [replica_shape(member) for member in self.members]
        pieces = jax.lax.split(row.ravel(), [math.prod(shape) for shape in shapes])
        return [jax.lax.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def replica_shape(argument: TracedLeaf) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(argument.shape) if axis != argument.axis)


def pack(arguments: Sequence[TracedLeaf]) -> tuple[list[Pack], list[TracedLeaf]]:
    """Group small host arrays into packs. Returns those, and the arguments that travel alone."""
    groups = defaultdict(list)
    for argument in arguments:
        small = 0 < math.prod(argument.shape) * argument.dtype.itemsize <= _SMALL_BYTES
        if argument.on_host and small and not argument.weak_type:
            groups[argument.dtype, argument.axis is None].append(argument)
    packs = [Pack(tuple(group)) for group in groups.values() if len(group) >= _FEWEST]
    packed = {member.position for group in packs for member in group.members}
    return packs, [argument for argument in arguments if argument.position not in packed]
