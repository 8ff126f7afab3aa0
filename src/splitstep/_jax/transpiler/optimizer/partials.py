"""A shard's part of a reduction over rows, and the vectors in which such parts travel.

A part never sees padding, and a half-precision part is float32 until all parts are combined.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splitstep._jax.transpiler.dataflow import Node
from splitstep._jax.transpiler.row_axes import COMBINERS
from splitstep._spec.arrays import Array

_ON_BOOLS = {
    "add": "logical_or",
    "maximum": "logical_or",
    "bitwise_or": "logical_or",
    "multiply": "logical_and",
    "minimum": "logical_and",
    "bitwise_and": "logical_and",
    "bitwise_xor": "logical_xor",
}


def wide(dtype: Any) -> np.dtype[Any]:
    """The dtype in which values of `dtype` are accumulated."""
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype)


def identity(combine: str, dtype: Any) -> Any:
    """What changes nothing when combined by the ufunc of this name."""
    if combine in ("maximum", "minimum") and dtype != np.bool_:
        if jnp.issubdtype(dtype, jnp.integer):
            return dtype.type(np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max)
        return dtype.type(-np.inf if combine == "maximum" else np.inf)
    if combine == "bitwise_and":
        return ~dtype.type(0)
    # Adding +0.0 would turn a -0.0 that one shard sends to the others into +0.0.
    return dtype.type(1 if combine in ("multiply", "minimum", "logical_and") else -0.0)


def padding(nodes: Sequence[Node], reduction: int) -> Any:
    """What a row that is left out stands for in the operand of a reduction."""
    node = nodes[reduction]
    operand = nodes[node.operands[0]]
    if node.name == "reduce_max" and operand.name == "abs" and jnp.issubdtype(operand.dtype, jnp.floating):
        return operand.dtype.type(0)
    return identity(COMBINERS[node.name], operand.dtype)


def reduce_rows(
    nodes: Sequence[Node], reduction: int, operands: Sequence[Array], axes: Sequence[int], real: Array | None
) -> Array:
    """The reduction over the `real` entries (`None`: all) along each operand's axis, in the `wide` dtype."""
    node = nodes[reduction]
    masked = []
    for operand, axis in zip(operands, axes, strict=True):
        if real is not None:
            filler = jnp.full(operand.shape, padding(nodes, reduction)).astype(operand.dtype)
            operand = lax.select(lax.broadcast_in_dim(real, operand.shape, (axis,)), operand, filler)
        masked.append(lax.convert_element_type(operand, wide(operand.dtype)))
    if node.name == "dot_general":
        numbers, precision = node.params["dimension_numbers"], node.params["precision"]
        return lax.dot_general(masked[0], masked[1], numbers, precision, wide(node.dtype))
    return node.compute(*masked)


@dataclass(frozen=True)
class FusionBuffer:
    """The values of one stage that share a dtype and a way to be combined, as one vector."""

    combine: str
    struct: jax.ShapeDtypeStruct
    values: tuple[int, ...]

    def pack(self, nodes: Sequence[Node], parts: Mapping[int, Array]) -> Array:
        """The vector of `parts`, with the identity for a value that has none."""
        dtype = self.struct.dtype
        return jnp.concatenate(
            [
                jnp.ravel(parts[value]).astype(dtype)
                if value in parts
                else np.full(nodes[value].size, identity(self.combine, dtype))
                for value in self.values
            ]
        )

    def unpack(self, nodes: Sequence[Node], total: Array) -> dict[int, Array]:
        pieces = lax.split(jnp.asarray(total), [nodes[value].size for value in self.values])
        return {
            value: piece.reshape(nodes[value].shape).astype(nodes[value].dtype)
            for value, piece in zip(self.values, pieces, strict=True)
        }


def fusion_buffers(nodes: Sequence[Node], combiners: Mapping[int, str]) -> tuple[FusionBuffer, ...]:
    """Groups values, each with its ufunc's name, so that a norm over 500 params is one array to send."""
    groups: dict[tuple[str, np.dtype[Any]], list[int]] = defaultdict(list)
    for value, combine in sorted(combiners.items()):
        dtype = wide(nodes[value].dtype)
        groups[_ON_BOOLS[combine] if dtype == np.bool_ else combine, dtype].append(value)
    return tuple(
        FusionBuffer(
            combine, jax.ShapeDtypeStruct((sum(nodes[v].size for v in values),), dtype), tuple(values)
        )
        for (combine, dtype), values in groups.items()
    )
