"""Other libraries that some tests need, and that do not import on every JAX."""

from importlib.metadata import version

import pytest


def import_nnx():
    """Flax's NNX, or a skip. It imports private names of JAX, which a newer JAX may have dropped."""
    try:
        from flax import nnx
    except ImportError as error:
        pytest.skip(f"Flax {version('flax')} cannot import NNX on JAX {version('jax')}: {error}")
    return nnx
