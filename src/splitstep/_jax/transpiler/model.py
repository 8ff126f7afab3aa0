"""All that is known of a training job before its first batch: params, state and optimizer.

Arrays are numbered: first the params' leaves, then those of the optimizer's state.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from splitstep._jax.transpiler.keyed.settings import find_copies, require_rows_apart
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, take_apart
from splitstep._jax.transpiler.naming import name_of, named
from splitstep._jax.transpiler.optimizer.lowering import LoweredTable
from splitstep._jax.transpiler.optimizer.split import OptimizerSplit, split_optimizer
from splitstep._jax.transpiler.optimizer.untouched import STATISTIC
from splitstep._spec.arrays import Array, ArraySpec
from splitstep._spec.keyed import Keyed, KeyedOption, choose_keyed
from splitstep._spec.model import ModelSpec
from splitstep._spec.paths import PathIndex
from splitstep._tables.updates import Untouched

Lazy = bool | Sequence[str]
MOST_ROWS = 2**31 - 1  # Start-up programs number rows in 32 bits.
SMALLEST_CAUGHT_UP = 1 << 16  # elements; updating all the rows of a smaller table costs less than a history


@dataclass(frozen=True, eq=False)
class Model:
    """The params and the optimizer of a job, traced."""

    name: str  # The loss function's.
    init: Any
    params: TreeSpec
    optimizer: Any
    split: OptimizerSplit
    lazy: bool | frozenset[int]
    tables: frozenset[int] | None = None  # Those that the user has declared, if any.
    catch_up: bool = True  # Whether untouched rows may put off their steps.
    keyed: Mapping[int, Keyed] = field(default_factory=dict)
    beside_gpu: bool = False  # Whether each trainer holds all the params, and its backend is not the CPU.

    @cached_property
    def leaves(self) -> tuple[ArraySpec, ...]:
        return self.params.leaves + self.split.state.leaves

    @cached_property
    def spec(self) -> ModelSpec:
        """What the engine needs to know of this model."""
        params = self.params.leaves
        divisible = frozenset(filter(self.divisible, range(len(params))))
        copies = find_copies(self.params, self.split) if self.keyed else frozenset()
        state, homes = self.split.state.leaves, self.split.homes
        return ModelSpec(self.name, params, state, homes, divisible, self.keyed, copies)

    @property
    def trained(self) -> list[int]:
        return self.spec.trained

    @cached_property
    def frozen(self) -> frozenset[int]:
        """The params that need no gradient: integer ones, and those that the optimizer never changes."""
        return self.split.frozen | {p for p, leaf in enumerate(self.params.leaves) if not leaf.inexact}

    @property
    def given(self) -> bool:
        """Whether `init` is the params themselves."""
        return not is_function(self.init)

    def start(self, key: jax.Array) -> list[Array]:
        """Every array's start value. Traceable."""
        params = [jnp.asarray(array) for array in take_apart(self.init(key))[0]]
        return [*params, *self.split.init(params)]

    def divisible(self, param: int) -> bool:
        """Whether the optimizer can update a param's rows on different shards."""
        leaf = self.params.leaves[param]
        return bool(leaf.shape and leaf.size) and param not in self.split.whole

    def stays_put(self, param: int) -> bool:
        """Whether an update provably leaves rows without a gradient as they are."""
        return self.divisible(param) and param not in self.split.moves_untouched

    def updated_by_rows(self, param: int) -> bool:
        """Whether a table's rows keep their values and state in a step that does not look them up."""
        return self.stays_put(param) or self.is_lazy(param)

    def is_lazy(self, param: int) -> bool:
        """Whether `lazy` makes this param's update depart from optax's, when the param is a table."""
        asked = self.lazy if isinstance(self.lazy, bool) else param in self.lazy
        return asked and self.divisible(param) and param in self.split.moves_untouched

    def stays_on_gpu(self, table: int) -> bool:
        """Whether a table is small and beside a GPU."""
        return self.beside_gpu and self._is_small(table)

    def lowered(self, param: int) -> LoweredTable | None:
        """The row programs that update a param when it is a table, if it has any."""
        table = self.split.lower(param) if self.leaves[param].inexact else None
        return table if isinstance(table, LoweredTable) else None

    def untouched(self, param: int) -> Untouched:
        """How an exact update deals with the rows of a table that have no gradient."""
        if (table := self.lowered(param)) is None:
            return Untouched.SKIP if self.stays_put(param) else Untouched.SWEEP
        may_wait = self.catch_up and not self._is_small(param)
        return Untouched.SWEEP if table.untouched is Untouched.CATCH_UP and not may_wait else table.untouched

    def swept_tables(self, tables: Iterable[int]) -> list[int]:
        """Those of `tables` of which every step updates all the rows, and which `lazy` would spare that.

        A table that is swept only because it is small is left out.
        """
        return [
            param
            for param in tables
            if param not in self.frozen and self.divisible(param) and not self.is_lazy(param)
            if self.untouched(param) is Untouched.SWEEP and not self._swept_for_its_size(param)
        ]

    def why_swept(self, param: int) -> str:
        """Why an update of this table costs all its rows."""
        moves = self.split.moves_untouched.get(param, "it is empty")
        if param in self.split.whole or moves == STATISTIC or not self.divisible(param):
            return moves
        if self._swept_for_its_size(param):
            return "it is small"
        if isinstance(table := self.split.lower(param), str):
            return f"{moves}, and {table}"
        return table.reason if table.untouched is Untouched.SWEEP else moves

    def _is_small(self, param: int) -> bool:
        return self.leaves[param].size < SMALLEST_CAUGHT_UP and param not in self.keyed

    def _swept_for_its_size(self, param: int) -> bool:
        table, small = self.lowered(param), self._is_small(param)
        return small and table is not None and table.untouched is Untouched.CATCH_UP


def is_function(value: Any) -> bool:
    """Whether `value` is a function. A callable pytree, such as an Equinox module, is not."""
    if isinstance(value, jax.tree_util.Partial):
        return True
    return callable(value) and jax.tree_util.all_leaves([value])


def trace_model(
    loss_fn: Callable[..., Any], optimizer: Any, init: Any, lazy: Lazy, tables: Sequence[str] | None = None
) -> Model:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (params, batch), not {type(loss_fn).__name__}.")
    if hasattr(init, "stateless_call"):
        raise TypeError(
            "init is a Keras model, which keeps its variables inside itself. Pass them as the params, and "
            "use stateless_call in the loss, as docs/keras.md shows."
        )
    skeletons: list[TreeSpec] = []
    floats: list[str] = []

    def note(tree: PyTree) -> None:
        skeletons.append(take_apart(tree)[1])
        floats.extend(_bare_floats(tree))

    if is_function(init):
        jax.eval_shape(lambda: note(init(jax.random.key(0))))
    else:
        note(init)
    if floats:
        warnings.warn(
            f"Python floats are static, so these are not trained: {', '.join(floats)}. "
            "To train one, write jnp.asarray(value).",
            stacklevel=3,
        )
    (params,) = skeletons
    if not any(leaf.inexact for leaf in params.leaves):
        raise ValueError("The params hold no floating-point array, so there is nothing to train.")
    for leaf in params.leaves:
        if leaf.rows > MOST_ROWS:
            raise ValueError(
                f"params{leaf.path} has {leaf.rows:,} rows, and the limit is {MOST_ROWS:,}: "
                "spread its ids over several tables."
            )
    split = split_optimizer(optimizer, params, None)
    declared = (
        None if tables is None else PathIndex(leaf.path for leaf in params.leaves).select(tables, "tables")
    )
    return Model(
        name_of(loss_fn), init, params, optimizer, split, _lazy_params(lazy, params, split), declared
    )


def with_keyed_tables(model: Model, keyed: KeyedOption) -> Model:
    """The model with the tables that a user's `keyed` names. Raises if its optimizer cannot train them."""
    chosen = choose_keyed(keyed, model.params.leaves)
    require_rows_apart(chosen, set(filter(model.is_lazy, chosen)), model.params, model.split)
    return replace(model, keyed=chosen)


def _bare_floats(params: PyTree) -> list[str]:
    """The paths of Python floats in plain containers, which `jax.grad` trains. A module's is a setting."""
    plain = jax.tree_util.DictKey | jax.tree_util.SequenceKey
    return [
        f"params{jax.tree_util.keystr(path)}"
        for path, value in jax.tree_util.tree_leaves_with_path(params)
        if isinstance(value, float) and all(isinstance(key, plain) for key in path)
    ]


def _lazy_params(lazy: Lazy, params: TreeSpec, split: OptimizerSplit) -> bool | frozenset[int]:
    if isinstance(lazy, bool):
        return lazy
    if not isinstance(lazy, list | tuple | set | frozenset):
        raise TypeError(f"lazy must be True, False or a list of tables' paths, not {lazy!r}.")
    numbers = PathIndex(leaf.path for leaf in params.leaves).select(lazy, "lazy")
    for number in sorted(numbers & split.whole.keys()):
        path = params.leaves[number].path
        raise ValueError(f"lazy lists {path}, which must be updated whole: {split.whole[number]}.")
    return numbers


def start_state(state: PyTree, key: jax.Array) -> tuple[list[Array], TreeSpec]:
    """The carried state's first value. Its numbers become arrays, since the loss will replace them."""
    skeletons: list[TreeSpec] = []

    def make(key: jax.Array) -> list[Array]:
        tree = state(key) if is_function(state) else state
        tree = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, int | float | complex) else x, tree)
        arrays, skeleton = take_apart(tree)
        skeletons.append(skeleton)
        return arrays

    arrays = jax.jit(named(make, f"{name_of(state)}_start"))(key)
    return list(jax.device_get(arrays)), skeletons[0]
