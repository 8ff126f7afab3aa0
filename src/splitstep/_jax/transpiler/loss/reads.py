"""One operation on a table: whether it reads rows, which rows, and how to run it on fetched rows.

`gather`, `dynamic_slice` and `slice` are all put in the form of a gather. It is then run as the user
wrote it, with positions in the buffer in place of row numbers, so columns behave as they do in JAX.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives

from splitstep._jax.transpiler.jaxprs import bind
from splitstep._spec.arrays import Array

NO_ROW = -1
BEFORE_FIRST_ROW = -2  # As a marked id: it reads row 0, and gives it no gradient.

# Returns its first operand, the indices of a gather in a keyed table. The second has a row for each of them:
# the halves of its key, and 0 or `NO_ROW`. Only replays give it a meaning, so it is never compiled.
keyed_indices_p = Primitive("keyed_indices")
keyed_indices_p.def_abstract_eval(lambda indices, keys: indices)

_Mode = lax.GatherScatterMode
_ELEMENTWISE = {
    primitives.convert_element_type_p,
    primitives.copy_p,
    primitives.name_p,
    primitives.reduce_precision_p,
    primitives.stop_gradient_p,
}
# These place the whole table, which no longer exists.
_PLACEMENTS = {primitives.device_put_p, primitives.sharding_constraint_p}


def _aval(atom: Any) -> Any:
    return atom.aval


def keeps_rows(eqn: JaxprEqn) -> bool:
    """Return whether row i of the result is a cast or a rearrangement of row i of the only operand."""
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1:
        return False
    if eqn.primitive in _ELEMENTWISE or eqn.primitive in _PLACEMENTS:
        return True
    match eqn.primitive:
        case primitives.squeeze_p:
            in_order = 0 not in eqn.params["dimensions"]
        case primitives.reshape_p:
            in_order = eqn.params["dimensions"] is None
        case primitives.broadcast_in_dim_p:
            in_order = eqn.params["broadcast_dimensions"][0] == 0
        case primitives.slice_p:
            in_order = True
        case _:
            return False
    return bool(in_order and _aval(eqn.invars[0]).shape[:1] == _aval(eqn.outvars[0]).shape[:1])


def rows_read(eqn: JaxprEqn) -> int | None:
    """Return how many single rows `eqn` reads from its first operand, or `None` if it does otherwise."""
    match eqn.primitive:
        case primitives.gather_p if (
            0 in eqn.params["dimension_numbers"].start_index_map and eqn.params["slice_sizes"][0] == 1
        ):
            return math.prod(_aval(eqn.invars[1]).shape[:-1])
        case primitives.dynamic_slice_p if eqn.params["slice_sizes"][0] == 1:
            return 1
        case primitives.slice_p if set(eqn.params["strides"] or ()) <= {1}:
            return int(_aval(eqn.outvars[0]).shape[0])
    return None


def gathers_whole_rows(eqn: JaxprEqn) -> bool:
    """Return whether a look-up is a gather whose result is its rows, whole, one after another."""
    if eqn.primitive is not primitives.gather_p:
        return False
    dimensions, id_axes = eqn.params["dimension_numbers"], _aval(eqn.invars[1]).ndim - 1
    return bool(
        dimensions.start_index_map == (0,)
        and eqn.params["slice_sizes"][1:] == _aval(eqn.invars[0]).shape[1:]
        and not dimensions.operand_batching_dims
        and min(dimensions.offset_dims, default=id_axes) >= id_axes
    )


def widen(rows: Array) -> Array:
    """Return rows in at least float32, so that the gradients of repeated ids add up in it."""
    narrow = jnp.issubdtype(rows.dtype, jnp.floating) and rows.dtype.itemsize < 4
    return rows.astype(jnp.float32) if narrow else rows


def apply_to_rows(eqn: JaxprEqn, buffer: Array) -> Array:
    """Run an operation that `keeps_rows` on a buffer instead of the table."""
    if eqn.primitive in _PLACEMENTS:
        return buffer
    changed = {
        name: (len(buffer), *eqn.params[name][1:])
        for name in ("new_sizes", "shape", "limit_indices")
        if name in eqn.params
    }
    return widen(bind(eqn, [buffer.astype(_aval(eqn.invars[0]).dtype)], **changed)[0])


@dataclass(frozen=True)
class _Gather:
    """The parameters of a `lax.gather`."""

    dimensions: lax.GatherDimensionNumbers
    slice_sizes: tuple[int, ...]
    mode: _Mode
    fill_value: Any = None

    @property
    def row_component(self) -> int:
        return self.dimensions.start_index_map.index(0)

    def __call__(self, operand: Array, indices: Array) -> Array:
        # Promises of sorted or unique indices were about row numbers, and are not passed on.
        return lax.gather(
            operand, indices, self.dimensions, self.slice_sizes, mode=self.mode, fill_value=self.fill_value
        )


def signed(indices: Array) -> Array:
    """Return indices of any integer type in JAX's default one. Those too large for it stay too large."""
    indices, dtype = jnp.asarray(indices), jax.dtypes.canonicalize_dtype(np.int64)
    if np.iinfo(indices.dtype).max > np.iinfo(dtype).max:
        indices = jnp.minimum(indices, indices.dtype.type(np.iinfo(dtype).max))
    return indices.astype(dtype)


def as_gather(eqn: JaxprEqn, operands: Sequence[Array]) -> tuple[_Gather, Array]:
    """Return the gather that `eqn` amounts to, and its indices. `operands` are those after the table."""
    params = eqn.params
    if eqn.primitive is primitives.gather_p:
        gather = _Gather(
            params["dimension_numbers"], params["slice_sizes"], params["mode"], params["fill_value"]
        )
        return gather, signed(operands[0])
    shape = _aval(eqn.outvars[0]).shape
    axes = tuple(range(len(shape)))
    if eqn.primitive is primitives.dynamic_slice_p:
        gather = _Gather(lax.GatherDimensionNumbers(axes, (), axes), shape, _Mode.CLIP)
        return gather, jnp.stack([signed(start) for start in operands])
    gather = _Gather(lax.GatherDimensionNumbers(axes[1:], (0,), axes), (1, *shape[1:]), _Mode.CLIP)
    starts = np.tile(params["start_indices"], (shape[0], 1))
    starts[:, 0] += np.arange(shape[0])
    return gather, signed(starts)


def _allows_any_id(gather: _Gather, table: Any) -> bool:
    """Return whether the user said what an id past the end means."""
    if gather.mode is _Mode.CLIP:
        # `table[i]` with a scalar is a dynamic slice, which clips unasked. Under vmap it keeps this form.
        every_axis = gather.dimensions.start_index_map == tuple(range(table.ndim))
        return bool(gather.dimensions.collapsed_slice_dims) or not every_axis
    if gather.mode is not _Mode.FILL_OR_DROP:
        return False
    if jnp.issubdtype(table.dtype, jnp.integer):
        limits = jnp.iinfo(table.dtype)  # type: ignore[no-untyped-call]
        return bool(gather.fill_value != (limits.min or limits.max))  # JAX's stand-in for NaN.
    return not np.isnan(gather.fill_value)


def written_ids(eqn: JaxprEqn, operands: Sequence[Array]) -> Array:
    """Return the row numbers that `eqn` is given, as a vector, whether in range or not."""
    gather, indices = as_gather(eqn, operands)
    return indices[..., gather.row_component].ravel()


def row_ids(eqn: JaxprEqn, operands: Sequence[Array], marked: bool) -> Array:
    """Return the rows that `eqn` reads, as a vector. An id that is an error stays past the end."""
    gather, _ = as_gather(eqn, operands)
    table = _aval(eqn.invars[0])
    ids = written_ids(eqn, operands)
    fills = gather.mode is _Mode.FILL_OR_DROP
    if _allows_any_id(gather, table):
        ids = jnp.where(ids < table.shape[0], ids, NO_ROW if fills else table.shape[0] - 1)
    if marked and not fills and gather.mode is not _Mode.CLIP:
        return jnp.where(ids < 0, BEFORE_FIRST_ROW, ids)
    return jnp.maximum(ids, NO_ROW if fills else 0)


@dataclass(frozen=True)
class InOrder:
    """The positions of a look-up whose rows lie in the buffer from `start` on, one for each id."""

    start: int
    shape: tuple[int, ...]

    def array(self) -> Array:
        return jnp.arange(self.start, self.start + math.prod(self.shape), dtype=np.int32).reshape(self.shape)


def read_rows(
    eqn: JaxprEqn, buffer: Array, operands: Sequence[Array], positions: Array | InOrder, marked: bool
) -> Array:
    """Return the result of `eqn`, given where each of its `row_ids` lies in `buffer`.

    If positions are `marked`, that of a negative id is inverted, and a read of whole rows needs no ids.
    """
    gather, indices = as_gather(eqn, operands)
    table = _aval(eqn.invars[0])
    if isinstance(positions, InOrder):
        if gathers_whole_rows(eqn):
            rows = lax.slice_in_dim(buffer, positions.start, positions.start + math.prod(positions.shape))
            shape = _aval(eqn.outvars[0]).shape
            return _as_gathered(gather, table, rows.reshape(shape), indices[..., 0]).astype(table.dtype)
        positions = positions.array()
    ids = indices[..., gather.row_component, None]
    positions, outside = positions.reshape(ids.shape), (ids < 0) | (ids >= table.shape[0])
    if marked:
        outside = positions < 0
        positions = jnp.where(outside, ~positions, positions)
        clips_to_zero = gather.mode is _Mode.CLIP and gather.slice_sizes[1:] == table.shape[1:]
        if indices.shape[-1] == 1 or clips_to_zero:
            indices = jnp.zeros(indices.shape, indices.dtype)
    # Ranks and dtypes agree throughout, since the user may have forbidden implicit promotion.
    is_row = np.arange(indices.shape[-1]) == gather.row_component
    is_row = is_row.reshape(*[1] * (indices.ndim - 1), -1)
    found = jnp.where(is_row, positions.astype(indices.dtype), indices)
    dropped = jnp.where(is_row & outside, NO_ROW, found)
    if gather.mode is _Mode.FILL_OR_DROP:
        rows = gather(buffer, dropped)
    elif gather.mode is _Mode.CLIP or not jnp.issubdtype(buffer.dtype, jnp.inexact):
        rows = gather(buffer, found)
    else:
        rows = _gather_unchecked(gather, buffer, found, dropped)
    return rows.astype(table.dtype)


def _as_gathered(gather: _Gather, table: Any, rows: Array, ids: Array) -> Array:
    """Give rows that were fetched for `ids` the value and the gradient that `gather` has out of range."""
    if gather.mode is _Mode.CLIP:
        return rows
    inside = lax.broadcast_in_dim((ids >= 0) & (ids < table.shape[0]), rows.shape, range(ids.ndim))
    fills = gather.mode is _Mode.FILL_OR_DROP
    return lax.select(
        inside, rows, jnp.full_like(rows, gather.fill_value) if fills else lax.stop_gradient(rows)
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gather_unchecked(gather: _Gather, buffer: Array, found: Array, dropped: Array) -> Array:
    """Gather as plain indexing does: out of range, it reads the nearest row and drops the gradient.

    Dropping it by index, rather than with a mask, costs no pass over the gradient.
    """
    return gather(buffer, found)


@_gather_unchecked.defjvp
def _gather_unchecked_jvp(gather: _Gather, primals: Any, tangents: Any) -> tuple[Array, Array]:
    dropping = _Gather(gather.dimensions, gather.slice_sizes, _Mode.FILL_OR_DROP, 0)
    return _gather_unchecked(gather, *primals), dropping(tangents[0], primals[2])
