"""`splitstep.load`, which needs JAX only to build the tree of `like`."""

import os
from typing import Any


def load(path: str | os.PathLike[str], like: Any = None, part: str = "params") -> Any:
    """Reads "params", "state" or "opt_state" from a checkpoint, with no job running.

    Returns a flat dict of NumPy arrays by path, or the tree of `like` with JAX arrays. `like` may hold
    `jax.ShapeDtypeStruct`s, as `jax.eval_shape(init, key)` returns. A keyed table comes as `KeyedRows`.
    """
    from splitstep._checkpoint import open_checkpoint

    saved = open_checkpoint(path)
    if like is None:
        return saved.read(part)
    from splitstep._jax.load import read_like

    return read_like(saved, part, like)
