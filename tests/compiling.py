"""Keeps a run that others are compared with, bit for bit, out of JAX's compilation cache."""

import contextlib

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache


@contextlib.contextmanager
def own_compiling():
    """No thread reads or writes the cache in this block. `OWN_COMPILING` does that for a process."""
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()  # JAX looks at the setting only once.
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        reset_cache()
