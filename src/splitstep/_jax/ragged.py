"""`Ragged`: bags of different lengths as one leaf of a batch, and how they are padded to a few shapes.

The padding depends on the batch alone, so that a job that resumes rounds as one that never stopped. It
repeats a real value, so that it fetches no further row, whatever the loss does to the ids. The replay in
`transpiler/keyed` then makes look-ups read zeros for it.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Self, final

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._spec.arrays import Array, BatchLeaf, NDArray

_FIELDS = ("values", "lengths", "weights")
_SMALLEST_CAPACITY = 256
_CAPACITY_RATIO = 8  # Between the sizes in one batch. With finer steps, its features' shapes would multiply.


@final
class Ragged(BatchLeaf):
    """A bag of values for each example, such as a multi-hot feature. Its leading size is the count of bags.

    In a loss, `values` and `weights` are padded to a few sizes. Look-ups and `pool` ignore the padding.

    Args:
        values: The values of all the bags, one bag after another.
        lengths: How many values each bag has. Zero is allowed.
        weights: A factor for each value, by which `pool` multiplies its row.

    Example:
        >>> tags = splitstep.Ragged.from_lists([[0, 2], [], [1]])
        >>> tags.pool(np.array([1.0, 2.0, 4.0])[tags.values], "sum").tolist()
        [5.0, 0.0, 2.0]
    """

    def __init__(self, values: Array, lengths: Array, weights: Array | None = None) -> None:
        self.values, self.lengths, self.weights = values, lengths, weights
        if not any(
            isinstance(part, jax.core.Tracer | jax.ShapeDtypeStruct) for part in (values, lengths, weights)
        ):
            self.values, self.lengths = _as_array(values), _as_array(lengths)
            self.weights = None if weights is None else np.asarray(weights)
            self._check()

    @classmethod
    def from_lists(
        cls, bags: Iterable[Sequence[Any] | None], weights: Iterable[Sequence[float] | None] | None = None
    ) -> Self:
        """Return the bags in a list of lists. `None` is an empty bag, and `weights` are nested alike."""
        return cls._from_flat(_flatten_lists(bags), None if weights is None else _flatten_lists(weights))

    @classmethod
    def from_arrow(cls, bags: Any, weights: Any = None) -> Self:
        """Return the bags in an Arrow list array or column. A null list is an empty bag."""
        return cls._from_flat(_flatten_arrow(bags), None if weights is None else _flatten_arrow(weights))

    def pool(self, rows: Array, mode: Literal["sum", "mean", "max"] = "sum") -> jax.Array:
        """Return one row for each bag, as `torch.nn.EmbeddingBag` does. An empty bag gives zeros.

        Args:
            rows: One row for each of `values`, such as `table[bag.values]`.
            mode: How a bag's rows are combined. Weights need "sum".
        """
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f'pool takes the mode "sum", "mean" or "max", not {mode!r}.')
        if self.weights is not None and mode != "sum":
            raise ValueError(f'Bags with weights are pooled by "sum", not by {mode!r}.')
        rows, count = jnp.asarray(rows), len(self.values)
        if rows.shape[:1] != (count,):
            raise ValueError(
                f"pool takes a row for each of the {count} values, such as table[bag.values], "
                f"but got the shape {rows.shape}."
            )
        dtype = jnp.result_type(rows, float) if mode == "mean" or self.weights is not None else rows.dtype
        if not count:
            return jnp.zeros((len(self), *rows.shape[1:]), dtype)
        # The bag of each value. That of the padding is past the last, where segment operations drop it.
        bags = jnp.zeros(count, np.int32).at[jnp.cumsum(self.lengths)].add(1, mode="drop").cumsum()
        if mode == "max":
            return _first_largest(rows, bags, len(self))
        rows = rows.astype(
            np.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
        )
        if self.weights is not None:
            rows *= _along_rows(self.weights, rows)
        sums = jax.ops.segment_sum(rows, bags, len(self), indices_are_sorted=True)
        return (sums / _along_rows(jnp.maximum(self.lengths, 1), sums) if mode == "mean" else sums).astype(
            dtype
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, examples: slice | Array) -> "Ragged":
        """Return some of the bags, chosen by a slice, a vector of positions or a mask."""
        lengths = self.lengths[examples]
        if np.ndim(lengths) != 1:
            raise TypeError(f"A Ragged takes a slice, a vector of positions or a mask, not {examples!r}.")
        places = np.repeat(self._ends[examples] - lengths.cumsum(dtype=np.int64), lengths.astype(np.int64))
        places += np.arange(len(places))
        return Ragged(self.values[places], lengths, None if self.weights is None else self.weights[places])

    def __repr__(self) -> str:
        return f"Ragged({', '.join(f'{name}={getattr(self, name)!r}' for name in _FIELDS)})"

    @cached_property
    def _ends(self) -> NDArray:
        return np.cumsum(self.lengths, dtype=np.int64)

    @classmethod
    def _from_flat(cls, bags: tuple[NDArray, NDArray], weights: tuple[NDArray, NDArray] | None) -> Self:
        if weights is not None and not np.array_equal(weights[1], bags[1]):
            raise ValueError("weights must have one list for each bag, and each as long as its bag.")
        return cls(*bags, None if weights is None else weights[0].astype(np.float64))

    def _check(self) -> None:
        values, lengths, weights = self.values, self.lengths, self.weights
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min(initial=0) < 0:
            raise ValueError(f"lengths must be a vector of integers of at least 0, not {lengths!r}.")
        if values.shape[:1] != (lengths.sum(),):
            raise ValueError(
                f"The lengths add up to {lengths.sum()}, but values has the shape {values.shape}. "
                "If they are offsets, pass np.diff(offsets)."
            )
        if weights is not None and weights.shape != values.shape[:1]:
            raise ValueError(f"weights must have the shape {values.shape[:1]}, not {weights.shape}.")


def _flatten(bags: Ragged) -> tuple[list[tuple[Any, Array]], None]:
    return [(jax.tree_util.GetAttrKey(name), getattr(bags, name)) for name in _FIELDS], None


def _unflatten(_: None, parts: Iterable[Array]) -> Ragged:
    bags = object.__new__(Ragged)  # Unchecked: the parts may be padded, or not be arrays at all.
    bags.values, bags.lengths, bags.weights = parts
    return bags


jax.tree_util.register_pytree_with_keys(Ragged, _flatten, _unflatten)


def pad_together(features: Sequence[Ragged]) -> list[Ragged]:
    """Return the bags of one call, padded to sizes that depend mostly on the largest of them."""
    counts = [
        0 if isinstance(bags.lengths, jax.ShapeDtypeStruct) else int(bags.lengths.sum()) for bags in features
    ]
    largest = max(_SMALLEST_CAPACITY, 1 << (max(counts, default=0) - 1).bit_length())
    padded = []
    for bags, count in zip(features, counts, strict=True):
        capacity = largest
        while capacity // _CAPACITY_RATIO >= count > 0:
            capacity //= _CAPACITY_RATIO
        padded.append(_padded(bags, count, max(capacity, _SMALLEST_CAPACITY)) if count else bags)
    return padded


def without_padding(tree: Any) -> Any:
    """Return a function's results with the bags in them as they were given."""
    return jax.tree.map(
        lambda leaf: jax.tree.map(np.asarray, leaf)[:] if isinstance(leaf, Ragged) else leaf,
        tree,
        is_leaf=lambda node: isinstance(node, Ragged),
    )


def _padded(bags: Ragged, count: int, capacity: int) -> Ragged:
    def extended(part: Array, filler: Array) -> NDArray:
        result = np.empty((capacity, *part.shape[1:]), part.dtype)
        result[:count], result[count:] = part[:count], filler
        return result

    weights = None if bags.weights is None else extended(bags.weights, 0)
    return _unflatten(None, (extended(bags.values, bags.values[0]), bags.lengths, weights))


def _first_largest(rows: jax.Array, bags: jax.Array, count: int) -> jax.Array:
    """Return each bag's largest elements. Of equal ones the first gets the gradient, as in PyTorch."""
    seen = jax.lax.stop_gradient(rows)
    largest = jax.ops.segment_max(seen, bags, count, indices_are_sorted=True)
    wins = (seen == jnp.take(largest, bags, axis=0, mode="clip")) | jnp.isnan(seen)
    places = jnp.where(wins, jax.lax.broadcasted_iota(np.int32, rows.shape, 0), len(rows))
    first = jax.ops.segment_min(places, bags, count, indices_are_sorted=True)
    return jnp.take_along_axis(rows, first, axis=0, mode="fill", fill_value=0)


def _along_rows(vector: Array, rows: jax.Array) -> jax.Array:
    return jnp.asarray(vector, rows.dtype).reshape(-1, *[1] * (rows.ndim - 1))


def _as_array(values: Any) -> NDArray:
    """Return values as an array in which Python's integers stay integers, also if there are none."""
    array = np.asarray(values)
    if hasattr(values, "dtype") or array.dtype.kind != "f":
        return array
    if not array.size:
        return array.astype(np.int64)
    if all(isinstance(value, int | np.integer) for value in values):  # Some fit only int64, some only uint64.
        return np.array([int(value) % 2**64 for value in values], np.uint64)
    return array


def _flatten_lists(bags: Iterable[Sequence[Any] | None]) -> tuple[NDArray, NDArray]:
    lists = [() if bag is None else bag for bag in bags]
    for number, bag in enumerate(lists):
        if isinstance(bag, str | bytes) or not hasattr(bag, "__len__"):
            raise TypeError(f"from_lists takes a list for each bag, but bag {number} is {bag!r}.")
    return _as_array(list(itertools.chain.from_iterable(lists))), np.fromiter(map(len, lists), np.int32)


def _flatten_arrow(bags: Any) -> tuple[NDArray, NDArray]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not isinstance(bags, pa.Array | pa.ChunkedArray) or not hasattr(bags.type, "value_field"):
        found = bags.type if isinstance(bags, pa.Array | pa.ChunkedArray) else type(bags).__name__
        raise TypeError(f"from_arrow takes an Arrow array of lists, not {found}.")
    values = pc.list_flatten(bags)
    if values.null_count:
        raise ValueError(
            f"{values.null_count} of the values in the lists are null. Drop them, or fill them in."
        )
    if pa.types.is_null(values.type):  # Arrow's type for lists that are all empty.
        values = values.cast(pa.int64())
    return np.asarray(values), np.asarray(pc.list_value_length(bags).fill_null(0), np.int32)
