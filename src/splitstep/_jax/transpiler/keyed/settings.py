"""Checks that a model can have keyed tables, whose count of rows is never known."""

from collections.abc import Collection

import jax
import numpy as np

from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, struct_of
from splitstep._jax.transpiler.loss.dependencies import inputs_needed
from splitstep._jax.transpiler.optimizer.split import OptimizerSplit


def require_rows_apart(
    keyed: Collection[int], lazy: Collection[int], params: TreeSpec, split: OptimizerSplit
) -> None:
    """Raise unless each keyed table's rows can be updated without knowing of the keys that have none."""
    for param in keyed:
        path = params.leaves[param].path
        if params.leaves[param].rows == 1:  # JAX and Flax would trace a broadcast, and no look-up.
            raise ValueError(f"keyed lists {path}, which has one row. Declare more: their count is no limit.")
        if param in split.whole:
            raise ValueError(f"keyed lists {path}, which must be updated whole: {split.whole[param]}.")
        if param in split.counts_untouched and param not in lazy:
            raise ValueError(
                f"keyed lists {path}, but the optimizer takes a norm, a mean or another statistic of it that "
                "rows with no gradient count in, and a keyed table has no fixed set of those. With lazy=True "
                "such statistics cover the rows that were looked up."
            )


def require_no_wide_keys(name: str, tree: PyTree) -> None:
    """Raise if start values hold an integer that JAX would truncate, and that might be looked up."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
            array = np.asarray(leaf)
            if (lost := array[array != array.astype(jax.dtypes.canonicalize_dtype(array.dtype))]).size:
                raise OverflowError(
                    f"{name}{jax.tree_util.keystr(path)} holds {lost[0]}, which JAX would truncate to 32 "
                    "bits. Pass keys in the batch or as a further argument, or set jax_enable_x64."
                )


def find_copies(params: TreeSpec, split: OptimizerSplit) -> frozenset[int]:
    """Return the arrays of the optimizer's state whose start values depend on the params' values."""
    jaxpr = jax.make_jaxpr(split.init)(list(map(struct_of, params.leaves))).jaxpr
    return frozenset(n for n, needed in enumerate(inputs_needed(jaxpr), len(params.leaves)) if needed)
