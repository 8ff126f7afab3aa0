"""How an axis of rows goes through a primitive, and how to run the primitive on only some rows.

An axis *carries* `rows` rows if its size is a multiple of that and each row is one contiguous run
along it, as after a `ravel`. A primitive with no rule here needs its operands whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from splitstep._jax.transpiler.dataflow import Node
from splitstep._spec.arrays import Array

Shape = tuple[int, ...]
Axes = tuple[int | None, ...]

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi digamma div eq erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite le
    lgamma log log1p log2 log2p1 logistic lt max min mul mulhi ne neg nextafter not one_minus_square or
    polygamma polynomial population_count pow random_fold_in random_seed real reduce_precision rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub
    tan tanh tanpi xor zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())

# Reduction -> the NumPy ufunc that joins its results over parts of an axis.
COMBINERS = {
    "reduce_sum": "add",
    "reduce_prod": "multiply",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
    "reduce_and": "bitwise_and",
    "reduce_or": "bitwise_or",
    "reduce_xor": "bitwise_xor",
    "dot_general": "add",
}


def operand_axes(node: Node, shapes: Sequence[Shape], axis: int) -> Axes | None:
    """Per operand, the axis whose rows make the rows along `axis` of the result, one for one.

    An operand that is the same for every row has `None`. If rows mix, there is no tuple.
    """
    if not node.params.get("threefry", True):
        return None  # Given an array of keys, other generators draw for all of them from the first.
    rule = _elementwise if node.name in ELEMENTWISE else _RULES.get(node.name)
    return None if rule is None else rule(node, shapes, axis)


def reduced_axes(node: Node) -> list[tuple[int, ...]]:
    """For each axis that `node` reduces away by one of `COMBINERS`, where its operands have it."""
    if node.name == "dot_general":
        return list(zip(*node.params["dimension_numbers"][0], strict=True))
    return [(axis,) for axis in node.params["axes"]] if node.name in COMBINERS else []


def on_rows(node: Node, operands: Sequence[Array], axis: int, size: Any) -> Array:
    """`node` on operands cut along `operand_axes`, for a result with `size` along `axis`."""
    shape = resized(node.shape, axis, size)
    match node.name:
        case "broadcast_in_dim":
            return lax.broadcast_in_dim(operands[0], shape, node.params["broadcast_dimensions"])
        case "reshape":
            return lax.reshape(operands[0], shape)
        case "slice":
            limits = resized(node.params["limit_indices"], axis, size)
            return lax.slice(operands[0], node.params["start_indices"], limits, node.params["strides"])
    return node.compute(*operands)


def resized(shape: Sequence[int], axis: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _elementwise(node: Node, shapes: Sequence[Shape], axis: int) -> Axes:
    return tuple(axis if shape and shape[axis] == node.shape[axis] else None for shape in shapes)


def _last_axis_changes(node: Node, shapes: Sequence[Shape], axis: int) -> Axes | None:
    return (axis,) if axis < len(shapes[0]) else None


def _broadcast(node: Node, shapes: Sequence[Shape], axis: int) -> Axes:
    kept = list(node.params["broadcast_dimensions"])
    if axis in kept and shapes[0][kept.index(axis)] == node.shape[axis]:
        return (kept.index(axis),)
    return (None,)


def _reshape(node: Node, shapes: Sequence[Shape], axis: int) -> Axes | None:
    if node.params["dimensions"] is None:
        before = math.prod(node.shape[:axis])
        for source, size in enumerate(shapes[0]):
            if size > 1 and math.prod(shapes[0][:source]) == before:
                return (source,)
    return None


def _without(parameter: str) -> Callable[[Node, Sequence[Shape], int], Axes]:
    def rule(node: Node, shapes: Sequence[Shape], axis: int) -> Axes:
        return ([kept for kept in range(len(shapes[0])) if kept not in node.params[parameter]][axis],)

    return rule


def _along_other(parameter: str) -> Callable[[Node, Sequence[Shape], int], Axes | None]:
    def rule(node: Node, shapes: Sequence[Shape], axis: int) -> Axes | None:
        return None if axis in np.atleast_1d(node.params[parameter]) else (axis,) * len(shapes)

    return rule


def _stack(node: Node, shapes: Sequence[Shape], axis: int) -> Axes | None:
    new = node.params["axis"]
    return None if axis == new else (axis - (axis > new),) * len(shapes)


def _dot(node: Node, shapes: Sequence[Shape], axis: int) -> Axes:
    (left_summed, right_summed), (left_batch, right_batch) = node.params["dimension_numbers"]
    sources: list[Axes] = list(zip(left_batch, right_batch, strict=True))
    sources += [(a, None) for a in range(len(shapes[0])) if a not in (*left_summed, *left_batch)]
    sources += [(None, a) for a in range(len(shapes[1])) if a not in (*right_summed, *right_batch)]
    return sources[axis]


_RULES: dict[str, Callable[[Node, Sequence[Shape], int], Axes | None]] = {
    **dict.fromkeys([*COMBINERS, "argmax", "argmin"], _without("axes")),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _along_other("axis")),
    **dict.fromkeys(
        ["bitcast_convert_type", "random_wrap", "random_unwrap", "random_bits", "random_split"],
        _last_axis_changes,
    ),
    "broadcast_in_dim": _broadcast,
    "concatenate": _along_other("dimension"),
    "dot_general": _dot,
    "pad": lambda node, _, axis: None if any(node.params["padding_config"][axis]) else (axis, None),
    "reshape": _reshape,
    "rev": _along_other("dimensions"),
    "slice": lambda node, shapes, axis: (axis,) if shapes[0][axis] == node.shape[axis] else None,
    "squeeze": _without("dimensions"),
    "stack": _stack,
    "transpose": lambda node, _, axis: (node.params["permutation"][axis],),
}
