"""How to make some rows of one value of a start-up program from some rows of its operands.

Unlike an update, a start-up program knows its rows' numbers. So beyond `row_axes` it can follow
whatever depends on a row's position: random draws, ranges, slices, concatenations and assignments.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splitstep._jax.transpiler import row_axes
from splitstep._jax.transpiler.dataflow import Node
from splitstep._jax.transpiler.init import random_rows
from splitstep._spec.arrays import Array

# How these round depends on the order of their terms, which XLA picks by shape.
ORDER_MATTERS = {"dot_general", "reduce_sum", "reduce_prod", "cumsum", "cumprod", "cumlogsumexp"}
_SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
# Each row that is made looks at every assignment.
_MOST_ASSIGNED_ROWS = 64


class RowSpan(NamedTuple):
    """Some rows of a value: along `axis`, which carries `rows` rows, the requested numbers plus `offset`.

    A number that falls outside gives some row, which whoever added the offset then discards.
    """

    axis: int
    rows: int
    offset: int = 0


class RowRecipe(NamedTuple):
    """How to make rows: what of each operand (`None`: all), and a function of (row numbers, *operands)."""

    spans: Sequence[RowSpan | None]
    make: Callable[..., Array]


def recipe(node: Node, operands: Sequence[Node], span: RowSpan) -> RowRecipe | None:
    """How to make `span` of `node`, if there is a way that keeps its bits."""
    axis, rows, _ = span
    run = node.shape[axis] // rows
    if node.shape[axis] == 1:
        return RowRecipe([None] * len(operands), lambda numbers, *xs: _take(node.compute(*xs), numbers, axis))
    if node.name in ORDER_MATTERS and jnp.issubdtype(node.dtype, jnp.inexact):
        return None
    axes = row_axes.operand_axes(node, [operand.shape for operand in operands], axis)
    if axes is not None:
        if any(a is not None and operand.shape[a] % rows for operand, a in zip(operands, axes, strict=True)):
            return None
        return RowRecipe(
            [None if a is None else span._replace(axis=a) for a in axes],
            lambda numbers, *xs: row_axes.on_rows(node, xs, axis, numbers.shape[0] * run),
        )
    if node.name in ("random_bits", "random_split"):
        if not random_rows.is_counter_based(node, operands[0]) or node.size // rows >= 2**32:
            return None
        return RowRecipe([None], lambda numbers, key: random_rows.draw_rows(node, key, axis, rows, numbers))
    if node.name == "iota" and node.shape[axis] < 2**31:
        return RowRecipe([], lambda numbers: _iota(node, axis, run, numbers))
    rule = _scatter if node.name in _SCATTERS else _BY_POSITION.get(node.name)
    return rule(node, operands, span) if rule and run == 1 else None


def _take(array: Array, numbers: Array, axis: int) -> Array:
    return jnp.take(array, numbers, axis=axis, mode="clip")


def _where(rows: Array, axis: int, chosen: Array, other: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(rows, chosen.shape, (axis,)), chosen, other)


def _iota(node: Node, axis: int, run: int, numbers: Array) -> Array:
    shape = row_axes.resized(node.shape, axis, numbers.shape[0] * run)
    if node.params["dimension"] != axis:
        return lax.broadcasted_iota(node.dtype, shape, node.params["dimension"])
    positions = (numbers[:, None] * run + lax.iota(numbers.dtype, run)[None, :]).ravel()
    return lax.broadcast_in_dim(positions.astype(node.dtype), shape, (axis,))


def _concatenate(node: Node, operands: Sequence[Node], span: RowSpan) -> RowRecipe | None:
    axis = span.axis
    sizes = [operand.shape[axis] for operand in operands]
    starts = np.cumsum([0, *sizes[:-1]]).tolist()

    def make(numbers: Array, result: Array, *others: Array) -> Array:
        for start, other in zip(starts[1:], others, strict=True):
            result = _where(numbers >= start, axis, other, result)
        return result

    spans = [RowSpan(axis, size, span.offset - start) for size, start in zip(sizes, starts, strict=True)]
    return RowRecipe(spans, make) if all(sizes) else None


def _slice(node: Node, operands: Sequence[Node], span: RowSpan) -> RowRecipe | None:
    axis, starts, strides = span.axis, node.params["start_indices"], node.params["strides"]
    if strides is not None and strides[axis] != 1:
        return None

    def make(numbers: Array, operand: Array) -> Array:
        limits = row_axes.resized(node.params["limit_indices"], axis, numbers.shape[0])
        return lax.slice(operand, row_axes.resized(starts, axis, 0), limits, strides)

    return RowRecipe([RowSpan(axis, operands[0].shape[axis], span.offset + starts[axis])], make)


def _pad(node: Node, operands: Sequence[Node], span: RowSpan) -> RowRecipe | None:
    axis, config = span.axis, node.params["padding_config"]
    (low, _, interior), size = config[axis], operands[0].shape[axis]

    def make(numbers: Array, operand: Array, filler: Array) -> Array:
        padded = lax.pad(operand, filler, row_axes.resized(config, axis, (0, 0, 0)))
        return _where((numbers >= low) & (numbers < low + size), axis, padded, jnp.full_like(padded, filler))

    return RowRecipe([RowSpan(axis, size, span.offset - low), None], make) if size and not interior else None


def _scatter(node: Node, operands: Sequence[Node], span: RowSpan) -> RowRecipe | None:
    """The recipe for `x.at[...].set(...)` and its kin."""
    axis, layout = span.axis, node.params["dimension_numbers"]
    _, indices, updates = operands
    if layout.operand_batching_dims:
        return None
    windowed = [a for a in range(len(node.shape)) if a not in layout.inserted_window_dims]
    update_axis = layout.update_window_dims[windowed.index(axis)] if axis in windowed else None
    window = 1 if update_axis is None else updates.shape[update_axis]
    if axis not in layout.scatter_dims_to_operand_dims:
        if update_axis is None or window != span.rows:
            return None
        return RowRecipe([span, None, span._replace(axis=update_axis)], lambda _, *xs: node.compute(*xs))
    assignments = indices.size // indices.shape[-1]
    if not window or assignments > (1 if window > 1 else _MOST_ASSIGNED_ROWS):
        return None
    component = layout.scatter_dims_to_operand_dims.index(axis)
    clips = node.params["mode"] == lax.GatherScatterMode.CLIP
    if clips and (window > 1 or assignments > 1):
        return None

    def one_row(number: Array, row: Array, places: Array, values: Array) -> Array:
        # The row is an operand of its own. What misses it is sent out of bounds, and so dropped.
        last = span.rows - window
        start = jnp.clip(places[..., component], 0, last) if clips else places[..., component]
        hits = (start >= 0) & (start <= last) & (start <= number) & (number < start + window)
        if update_axis is not None and window > 1:
            values = lax.dynamic_slice_in_dim(values, number - start.reshape(()), 1, update_axis)
        places = places.at[..., component].set(jnp.where(hits, 0, 1).astype(places.dtype))
        result = jnp.squeeze(_dropping(node, jnp.expand_dims(row, axis), places, values), axis)
        return jnp.where(hits.any(), result, row)

    return RowRecipe([span, None, None], jax.vmap(one_row, (0, axis, None, None), axis))


def _dropping(node: Node, operand: Array, places: Array, values: Array) -> Array:
    scatter = getattr(lax, node.name.replace("-", "_"))
    mode = node.params["mode"] if node.params["mode"] == lax.GatherScatterMode.CLIP else "drop"
    return scatter(operand, places, values, node.params["dimension_numbers"], mode=mode)


_BY_POSITION = {"concatenate": _concatenate, "pad": _pad, "slice": _slice}
