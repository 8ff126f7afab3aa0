"""Moving rows in host memory, by the NumPy calls that measured fastest."""

import numpy as np

from splitstep._spec.arrays import NDArray


def take_rows(array: NDArray, numbers: NDArray, out: NDArray | None = None) -> NDArray:
    return array.take(numbers, 0, out, "clip")  # The default mode would go through a second buffer.


def put_rows(array: NDArray, numbers: NDArray, values: NDArray) -> None:
    if values.size:
        as_items(array).put(numbers, as_items(np.ascontiguousarray(values)), "clip")


def as_items(array: NDArray) -> NDArray:
    """A contiguous array as a vector of opaque rows, which NumPy moves with one memcpy each."""
    return np.ndarray(len(array), f"V{array.nbytes // len(array)}", array.view(np.uint8))


def unique_inverse(keys: NDArray, limit: int) -> tuple[NDArray, NDArray]:
    """`np.unique(keys, return_inverse=True)` for int64 keys in `range(limit)`.

    Each key is sorted with its position in its low bits: a plain sort is several times as fast as argsort.
    """
    bits = len(keys).bit_length()
    if not len(keys) or limit.bit_length() + bits > 63:
        return np.unique(keys, return_inverse=True)
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    ordered = packed >> bits
    fresh = np.empty(len(keys), bool)
    fresh[0] = False
    np.not_equal(ordered[1:], ordered[:-1], out=fresh[1:])
    inverse = np.empty(len(keys), np.int32)
    packed &= (1 << bits) - 1
    inverse.put(packed, fresh.cumsum(dtype=np.int32), "clip")
    fresh[0] = True
    return ordered.compress(fresh), inverse


def row_numbers(numbers: NDArray, rows: int) -> NDArray:
    """Row numbers in the narrowest dtype that an array of `rows` rows allows."""
    return numbers.astype(np.int32 if rows < 2**31 else np.int64, copy=False)
