"""What a key's row starts as. Checkpoints depend on the bits of start values for good."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from splitstep._spec.arrays import ArraySpec, NDArray
from splitstep._spec.keyed import KeyedSpec
from splitstep._tables import _native


def start_values(spec: KeyedSpec, keys: NDArray, row_shape: Sequence[int], dtype: Any) -> NDArray:
    """Returns what `int64` keys with no row read: normal draws, and zeros for the padding."""
    digest = hashlib.blake2b(f"{spec.seed} {spec.path}".encode(), digest_size=8).digest()
    values = np.empty((len(keys), *row_shape), np.float32)
    _native.draw_start_values(int.from_bytes(digest, "little"), spec.mean, spec.std, keys, values)
    if spec.padding is not None:
        values[keys == spec.padding] = 0
    return values.astype(dtype, copy=False)


def start_state(spec: KeyedSpec, array: ArraySpec, values: NDArray) -> NDArray:
    """Returns the first rows of an array of the optimizer's state, for rows that start as `values`."""
    if (fill := spec.opt_state[array.path]) is None:
        return values.astype(array.dtype)
    return np.full((len(values), *array.shape[1:]), fill, array.dtype)


def state_fill(array: ArraySpec, declared: NDArray, table: NDArray, copied: bool) -> float | None:
    """Returns the number that an optimizer's array starts as, or `None` if it is `copied` from its table.

    `declared` and `table` are the first rows of the two, as they were declared.
    """
    if copied and np.array_equal(declared, table.astype(array.dtype)):
        return None
    if not copied and (declared == declared.flat[0]).all():
        return float(declared.flat[0])
    raise ValueError(
        f"The optimizer's state {array.path} starts neither as one number nor as a copy of its table. "
        "The table is keyed, and there is no telling what that state is for a new key."
    )
