"""The PRNG key of a step, which depends only on the seed, the step and the trainer."""

import functools
from typing import Any

import jax
import numpy as np

_STEP_KEYS = 0x5354_4550  # Keeps these keys apart from those that `init` derives from the same seed.
# Not every generator hashes what it folds in: `unsafe_rbg` XORs it, so that trainer 1's key for step 2 would
# be trainer 2's for step 1. Those not known to are seeded with bits from Threefry.
_HASHING = ("threefry2x32", "rbg")


def step_key(generator: Any, seed: int, rank: int, step: int) -> jax.Array:
    """A key of the kind `generator`, as `jax.random.key_impl` gives it."""
    parts = np.array([_STEP_KEYS, rank, *divmod(step, 2**32)], np.uint32)
    key: jax.Array = _derive(
        jax.random.key(seed, impl=generator if generator in _HASHING else _HASHING[0]), parts, generator
    )
    return key


@functools.partial(jax.jit, static_argnums=2)
def _derive(key: jax.Array, parts: jax.Array, generator: Any) -> Any:
    for part in parts:
        key = jax.random.fold_in(key, part)
    if generator in _HASHING:
        return key
    data = jax.random.key_data(jax.random.key(0, impl=generator))
    return jax.random.wrap_key_data(jax.random.bits(key, data.shape, data.dtype), impl=generator)
