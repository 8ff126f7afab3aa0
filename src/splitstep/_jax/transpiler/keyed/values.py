"""`Keys`: a traced integer array with the 64-bit keys that it stands for, and the operations on it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from splitstep._jax.transpiler.jaxprs import bind
from splitstep._spec.arrays import Array

# The bits of `Keys.flags`.
PADDING = 1  # It pads a `Ragged`, and is no key.
ROUNDED = 2  # It was a float too large for every integer near it to be one.
CAPTURED = 4  # It is from a constant of the function, which JAX may have narrowed or wrapped unseen.
WIDE = 8  # It is computed from a 64-bit input, in 32 bits.
OUTGROWN = 16  # And a result on the way to it did not fit in those.

_SMALL = 2**16  # What JAX leaves of a hash is almost never as near to 0, nor as far as the ends of int32.

_FIRST, _ALL = slice(1), slice(None)
# The primitives that only move elements, and which of their operands they move.
MOVES: Mapping[str, slice] = {
    "broadcast_in_dim": _FIRST,
    "concatenate": _ALL,
    "copy": _FIRST,
    "device_put": _ALL,
    "dynamic_slice": _FIRST,
    "dynamic_update_slice": slice(2),
    "gather": _FIRST,
    "name": _FIRST,
    "pad": _ALL,
    "reshape": _FIRST,
    "reshard": _FIRST,
    "rev": _FIRST,
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
    "sharding_constraint": _FIRST,
    "slice": _FIRST,
    "split": _FIRST,
    "squeeze": _FIRST,
    "stack": _ALL,
    "stop_gradient": _FIRST,
    "tile": _FIRST,
    "transpose": _FIRST,
    "unstack": _FIRST,
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "min", "max")
# The primitives whose result may outgrow their operands, each as a function of floats.
_GROWING: Mapping[str, Callable[[Array, Array], Array]] = {
    "add": operator.add,
    "mul": operator.mul,
    "shift_left": lambda value, bits: value * jnp.exp2(bits),
    "sub": operator.sub,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Keys:
    """An integer array as JAX computes it, and the int32 halves of the keys that a look-up takes it for."""

    array: Array
    low: Array
    high: Array
    flags: Array | None = None
    # It comes from a 64-bit input that JAX has narrowed, so `array` is wrong wherever the key does not fit.
    narrowed: bool = field(default=False, metadata={"static": True})
    # Indexing has cast or wrapped it, so that only a look-up may take `array` for these keys.
    index: bool = field(default=False, metadata={"static": True})

    @property
    def overflows(self) -> Array:
        """Where the key does not fit in 32 bits."""
        return self.high != _extension(self.low, self.array.dtype)

    @property
    def kind(self) -> tuple[bool, bool, bool]:
        return self.narrowed, self.index, self.flags is not None

    def flags_or_zeros(self) -> Array:
        return jnp.zeros_like(self.low) if self.flags is None else self.flags


def as_keys(value: Keys | Array) -> Keys:
    """Return an integer array as the keys that it spells."""
    if isinstance(value, Keys):
        return value
    array = jnp.asarray(value)
    low = lax.convert_element_type(array, np.int32)
    if array.dtype.itemsize == 8:
        return Keys(array, low, lax.convert_element_type(array >> 32, np.int32))
    return Keys(array, low, _extension(low, array.dtype))


def of_kinds(value: Keys | Array, others: Sequence[Keys | Array]) -> Keys | Array:
    """Return `value` in a form that `others` fit too, as branches and a loop's turns require."""
    kinds = [each.kind for each in (value, *others) if isinstance(each, Keys)]
    if not kinds:
        return value
    narrowed, index, flagged = map(any, zip(*kinds, strict=True))
    keys = as_keys(value)
    return replace(keys, flags=keys.flags_or_zeros() if flagged else None, narrowed=narrowed, index=index)


def move(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Keys]:
    """Run one of the `MOVES` on every part of its operands. Those that it does not move are plain arrays."""
    moved = MOVES[eqn.primitive.name]
    sources = [as_keys(operand) for operand in operands[moved]]
    narrowed, index, flagged = map(any, zip(*(source.kind for source in sources), strict=True))

    def run(parts: list[Array], **changed: Any) -> list[Array]:
        args = list(operands)
        args[moved] = parts
        return bind(eqn, args, **changed)

    fills: list[dict[str, int]] = [{}] * 3
    if (fill := eqn.params.get("fill_value")) is not None:
        low, high = np.array([int(fill) % 2**64], "<u8").view("<i4").tolist()
        fills = [{"fill_value": half} for half in (low, high, 0)]
    arrays = run([source.array for source in sources])
    lows = run([source.low for source in sources], **fills[0])
    highs = run([source.high for source in sources], **fills[1])
    flags = (
        run([source.flags_or_zeros() for source in sources], **fills[2]) if flagged else [None] * len(lows)
    )
    return [Keys(*parts, narrowed, index) for parts in zip(arrays, lows, highs, flags, strict=True)]


def compare(name: str, first: Keys, second: Keys) -> Keys | Array:
    """Run one of the `COMPARISONS` on all 64 bits."""
    same_high = first.high == second.high
    equal = same_high & (first.low == second.low)
    # Only the high half has a sign.
    high_less = first.high.astype(first.array.dtype) < second.high.astype(first.array.dtype)
    less = high_less | (same_high & (first.low.astype(np.uint32) < second.low.astype(np.uint32)))
    if name in ("min", "max"):
        take_first = less if name == "min" else ~less
        pair = of_kinds(first, [second]), of_kinds(second, [first])
        return jax.tree.map(functools.partial(jnp.where, take_first), *pair)
    results = {"eq": equal, "lt": less, "le": less | equal}
    return results[name] if name in results else ~results[{"ne": "eq", "ge": "lt", "gt": "le"}[name]]


def from_float(result: Array, floats: Array) -> Keys:
    """Return the result of casting `floats` to integers, flagged where a key may have been rounded."""
    limits = jnp.finfo(floats.dtype)  # type: ignore[no-untyped-call]
    exact_below = floats.dtype.type(2 ** (limits.nmant + 1))
    return replace(as_keys(result), flags=(jnp.abs(floats) >= exact_below).astype(np.int32) * ROUNDED)


def captured(constant: Any) -> Any:
    """Return a constant of a jaxpr, flagged if it is an array of integers."""
    if not (getattr(constant, "shape", ()) and jnp.issubdtype(constant.dtype, jnp.integer)):
        return constant
    return replace(as_keys(constant), flags=jnp.full(constant.shape, CAPTURED, np.int32))


def literal(atom: Literal) -> Any:
    """Return a scalar of a jaxpr, flagged if it may be the low half of a key. Python's integers never are."""
    aval: Any = atom.aval
    if not jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype.itemsize != 4 or aval.weak_type:
        return atom.val
    if abs(value := int(atom.val)) < _SMALL or value in (-(2**31), 2**31 - 1):
        return atom.val
    return replace(as_keys(atom.val), flags=jnp.asarray(CAPTURED, np.int32))


def looks_truncated(keys: Keys) -> Array:
    """Return where keys are constants, and too large to be taken for what the user wrote."""
    large = (keys.array >= _SMALL) | (keys.low <= -_SMALL)
    return large & (keys.flags_or_zeros() & CAPTURED != 0)


def with_flags_of(name: str, result: Array, operands: Sequence[Any]) -> Keys | Array:
    """Return the result of the element-wise primitive `name`, with the flags of its operands."""
    flags = [each.flags for each in operands if isinstance(each, Keys) and each.flags is not None]
    flags += [np.int32(WIDE) for each in operands if isinstance(each, Keys) and each.narrowed]
    if not flags:
        return result
    joined = functools.reduce(operator.or_, flags)
    if name in _GROWING and result.dtype.itemsize == 4:
        floats = [jnp.asarray(x.array if isinstance(x, Keys) else x).astype(np.float32) for x in operands]
        # Wrapping moves a result by 2**32 or more, which no rounding does to one that fits.
        wrapped = jnp.abs(_GROWING[name](*floats) - result.astype(np.float32)) > 2.0**31
        joined = joined | (wrapped & (joined & WIDE != 0)).astype(np.int32) * OUTGROWN
    if sum(isinstance(each, Keys) or np.ndim(each) > 0 for each in operands) > 1:
        joined &= ~CAPTURED  # Constants such as offsets are no keys.
    return replace(as_keys(result), flags=jnp.broadcast_to(joined, result.shape))


def padded(values: Keys | Array, lengths: Array) -> Keys:
    """Return the values of a `Ragged`, flagged where they are its padding."""
    keys = as_keys(values)
    is_padding = lax.broadcasted_iota(np.int32, keys.low.shape, 0) >= lengths.astype(np.int32).sum(
        dtype=np.int32
    )
    return replace(keys, flags=is_padding.astype(np.int32) * PADDING)


def without_padding(eqn: JaxprEqn, result: Keys | Array, indices: Sequence[Any]) -> Keys | Array:
    """Return what a `gather` or a `dynamic_slice` read, with zeros where an index is padding.

    Integers may be the ids of another look-up, so they keep their values and become padding themselves.
    """
    flags = [each.flags & PADDING for each in indices if isinstance(each, Keys) and each.flags is not None]
    if not flags:
        return result
    array, found = result.array if isinstance(result, Keys) else result, functools.reduce(operator.or_, flags)
    axes: list[int] = []
    if eqn.primitive.name == "gather":
        axes = [axis for axis in range(array.ndim) if axis not in eqn.params["dimension_numbers"].offset_dims]
        found = found.max(axis=-1)
    found = lax.broadcast_in_dim(found, array.shape, axes)
    if jnp.issubdtype(array.dtype, jnp.integer):
        keys = as_keys(result)
        return replace(keys, flags=keys.flags_or_zeros() | found)
    return lax.select(found != 0, jnp.zeros_like(array), array)


def _extension(low: Array, dtype: Any) -> Array:
    """Return the high half of a key that fits in 32 bits."""
    return low >> 31 if jnp.issubdtype(dtype, jnp.signedinteger) else jnp.zeros_like(low)
