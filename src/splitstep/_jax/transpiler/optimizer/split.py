"""Splits an optax optimizer over shards, by analysing the jaxpr of one step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, take_apart
from splitstep._jax.transpiler.optimizer.evaluation import UpdateEvaluator
from splitstep._jax.transpiler.optimizer.lazy_rows import averaged, over_rows_present
from splitstep._jax.transpiler.optimizer.lowering import LoweredTable, Lowering
from splitstep._jax.transpiler.optimizer.rows import find_rows
from splitstep._jax.transpiler.optimizer.stages import Schedule
from splitstep._jax.transpiler.optimizer.trace import initial_state, trace_update
from splitstep._jax.transpiler.optimizer.untouched import UntouchedRows, follow_untouched
from splitstep._spec.arrays import Array
from splitstep._spec.model import Home

Held = Sequence[Collection[int]]  # Per shard, the trained params of which it has rows.


class OptimizerSplit:
    """How an optimizer can be split, and its programs for any layout. Params are numbered as in the skeleton.

    Attributes:
        state: The optimizer's state, with the dtypes that it has once updates have run.
        homes: Where each leaf of `state` lives.
        whole: The params that cannot be cut by rows, and why.
        moves_untouched: The params, whole ones too, that need all their rows for an exact update, and why.
        counts_untouched: The params of which it takes a statistic that rows with no gradient count in.
        frozen: The params that never change, and whose gradient nothing reads.
        guessed_args: Whether `update` requires keywords of which no example was given.
    """

    def __init__(
        self,
        optimizer: Any,
        skeleton: TreeSpec,
        evaluator: UpdateEvaluator,
        untouched: UntouchedRows,
        guessed_args: bool,
    ) -> None:
        self.state: TreeSpec = evaluator.update.state_skeleton
        self.homes: tuple[Home, ...] = evaluator.rows.homes
        self.whole: Mapping[int, str] = evaluator.rows.whole
        self.moves_untouched: Mapping[int, str] = untouched.moving
        self.counts_untouched: frozenset[int] = averaged(evaluator) | {
            evaluator.rows.reductions[value][0].param for value in untouched.counted_in
        }
        self.frozen: frozenset[int] = untouched.frozen
        self.guessed_args = guessed_args
        self._optimizer = optimizer
        self._skeleton = skeleton
        self._evaluator = evaluator
        self._lowering = Lowering(evaluator, untouched)
        self._schedules: dict[tuple[frozenset[int], ...], Schedule] = {}

    def init(self, params: Sequence[Array]) -> list[Array]:
        """The leaves of the first state, from all the leaves of the params. Traceable."""
        arrays, first = take_apart(initial_state(self._optimizer, self._skeleton, params))
        if first.treedef != self.state.treedef:  # What the first update adds starts as zeros.
            found = {leaf.path: array for leaf, array in zip(first.leaves, arrays, strict=True)}
            arrays = [found.get(leaf.path, jnp.zeros(leaf.shape, leaf.dtype)) for leaf in self.state.leaves]
        return [
            lax.convert_element_type(array, leaf.dtype)
            for array, leaf in zip(arrays, self.state.leaves, strict=True)
        ]

    def lower(self, param: int) -> LoweredTable | str:
        """A trained param's update as row programs, or the reason why only XLA can run it."""
        return self._lowering.table(param)

    def schedule(self, held: Held) -> Schedule:
        """The update's stages when the shards hold these params."""
        layout = tuple(map(frozenset, held))
        if layout not in self._schedules:
            self._schedules[layout] = Schedule(self._evaluator, layout)
        return self._schedules[layout]


def split_optimizer(optimizer: Any, skeleton: TreeSpec, args: Mapping[str, PyTree] | None) -> OptimizerSplit:
    """Analyses `optimizer` on the inexact leaves of `skeleton`.

    `args` is an example of the keywords for `update`. Programs take its arrays and numbers, in the order
    of `jax.tree.leaves`. With `None`, each keyword that `update` requires is taken to be a float.

    Raises:
        ValueError: The optimizer cannot be run, with the reason.
    """
    update = trace_update(optimizer, skeleton, args)
    rows = find_rows(update)
    untouched = follow_untouched(update, rows)
    evaluator = over_rows_present(update, rows, untouched.moving)
    return OptimizerSplit(optimizer, skeleton, evaluator, untouched, args is None and bool(update.args))
