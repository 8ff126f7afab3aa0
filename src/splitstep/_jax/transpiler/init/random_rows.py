"""Some rows of a random array, with the bits that they have in the whole.

JAX's default generator makes each element by hashing the key with the element's position in the
flattened array. The position has 64 bits, held here as two uint32 halves so that x64 may be off.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splitstep._jax.transpiler.dataflow import Node
from splitstep._jax.transpiler.row_axes import resized
from splitstep._spec.arrays import Array

# Of Threefry-2x32-20, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)

_Wide = tuple[Array, Array]  # High and low halves.


def is_counter_based(node: Node, key: Node) -> bool:
    """Whether `node`, a `random_bits` or a `random_split`, hashes positions with the one key `key`."""
    return bool(node.params["threefry"] and node.params["partitionable"] and not key.shape)


def draw_rows(node: Node, key: Array, axis: int, rows: int, numbers: Array) -> Array:
    """The rows `numbers` of `node`, whose `axis` carries `rows` rows."""
    before = math.prod(node.shape[:axis])
    width = node.size // (before * rows)
    shape = (before, numbers.shape[0], width)
    position = _times(numbers.astype(np.uint32)[None, :, None], width)
    position = _plus(position, (np.uint32(0), lax.broadcasted_iota(np.uint32, (1, 1, width), 2)))
    if before > 1:
        position = _plus(position, _times(lax.broadcasted_iota(np.uint32, (before, 1, 1), 0), rows * width))
    hashed = _threefry(jax.random.key_data(key), *(jnp.broadcast_to(half, shape) for half in position))
    result_shape = resized(node.shape, axis, numbers.shape[0] * (node.shape[axis] // rows))
    first, second = (half.reshape(result_shape) for half in hashed)
    if node.name == "random_split":
        return jax.random.wrap_key_data(jnp.stack([first, second], axis=-1), impl="threefry2x32")
    if node.params["bit_width"] == 64:
        return (first.astype(np.uint64) << np.uint64(32)) | second.astype(np.uint64)
    return (first ^ second).astype(node.dtype)


def _threefry(key: Array, first: Array, second: Array) -> _Wide:
    """JAX's `threefry2x32_p`, which on a CPU is a loop over whole arrays. XLA fuses this into one pass."""
    words = key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY
    first, second = first + words[0], second + words[1]
    for done in range(1, 21):
        bits = _ROTATIONS[(done - 1) % 8]
        first = first + second
        second = ((second << np.uint32(bits)) | (second >> np.uint32(32 - bits))) ^ first
        if done % 4 == 0:
            turn = done // 4
            first, second = first + words[turn % 3], second + (words[(turn + 1) % 3] + np.uint32(turn))
    return first, second


def _times(x: Array, factor: int) -> _Wide:
    high, low = (np.uint32(half) for half in divmod(factor, 2**32))
    return lax.mulhi(x, jnp.full_like(x, low)) + x * high, x * low


def _plus(x: _Wide, y: _Wide) -> _Wide:
    low = x[1] + y[1]
    return x[0] + y[0] + (low < x[1]).astype(np.uint32), low
