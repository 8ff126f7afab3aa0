"""From a loss, an optimizer and a batch to a `Plan`. `transpile` and `Trainer` go through the same steps."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from splitstep._jax.transpiler.calls import (
    CallSignature,
    FlatCall,
    OptimizerArgs,
    flatten_call,
    flatten_optimizer_args,
)
from splitstep._jax.transpiler.keyed.calls import with_high_halves
from splitstep._jax.transpiler.keyed.settings import require_no_wide_keys
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec
from splitstep._jax.transpiler.loss.advice import advice
from splitstep._jax.transpiler.loss.programs import TrainerProgram, trace_apply, trace_loss
from splitstep._jax.transpiler.loss.reads import NO_ROW
from splitstep._jax.transpiler.model import Lazy, Model, start_state, trace_model, with_keyed_tables
from splitstep._jax.transpiler.optimizer.programs import with_optimizer_args
from splitstep._jax.transpiler.plan import Plan
from splitstep._spec.arrays import Array, NDArray
from splitstep._spec.keyed import KeyedOption
from splitstep._spec.layout import Layout, place
from splitstep._spec.strategies import AllReduce, Geo, Strategy, check_combine, choose_strategy, require_count
from splitstep._spec.warning import warn


class Transpiler:
    """Traces one job's functions, each when its types are first known.

    1. At construction, init and the optimizer: which of its operations go row by row.
    2. For each kind of `optimizer_args`, the optimizer again.
    3. For each shape of batch, the loss: its tables, its id program and its gradient program.
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        init: Any,
        lazy: Lazy,
        has_aux: bool,
        trainers: int,
        strategy: Strategy,
        tables: Sequence[str] | None = None,
        keyed: KeyedOption = None,
    ) -> None:
        self.loss_fn, self.has_aux, self.trainers, self.strategy = loss_fn, has_aux, trainers, strategy
        self.model = with_keyed_tables(trace_model(loss_fn, optimizer, init, lazy, tables), keyed)
        if self.model.keyed:
            require_no_wide_keys("params", init)
        if isinstance(strategy, Geo):  # It reads every row that has changed, at each synchronization.
            self.model = dataclasses.replace(self.model, catch_up=False)
        if isinstance(strategy, AllReduce | Geo) and jax.default_backend() != "cpu":
            self.model = dataclasses.replace(self.model, beside_gpu=True)
        self._warned_of: set[str] = set()
        self._state: TreeSpec | None = None
        self._models: dict[CallSignature, Model] = {}
        self._latest: tuple[Model, Sequence[NDArray]] | None = None  # With its arguments, for the plan.

    def start_state(self, state: PyTree, seed: int) -> dict[str, NDArray]:
        """The first value of the state that the loss carries, by path."""
        if state is None:
            return {}
        if self.model.keyed:
            require_no_wide_keys("state", state)
        arrays, self._state = start_state(state, jax.random.key(seed))
        return {leaf.path: array for leaf, array in zip(self._state.leaves, arrays, strict=True)}

    def forget_given_params(self) -> None:
        """Lets go of params that were given as `init`, once the shards have them."""
        if self.model.given:
            self.model = dataclasses.replace(self.model, init=None)

    def state_tree(self, arrays: Sequence[Array]) -> TreeSpec | None:
        """The state's tree with the dtypes of `arrays`, since a step may change them, as in a plain loop."""
        if self._state is None:
            return None
        pairs = zip(self._state.leaves, arrays, strict=True)
        leaves = tuple(dataclasses.replace(leaf, dtype=array.dtype) for leaf, array in pairs)
        return dataclasses.replace(self._state, leaves=leaves)

    def trace_optimizer(self, keywords: OptimizerArgs) -> Model:
        """The model with its optimizer traced for `keywords`. Raises if the optimizer refuses them."""
        if (model := self._models.get(keywords.signature)) is None:
            model = self._models[keywords.signature] = with_optimizer_args(self.model, keywords.tree)
            self._latest = model, keywords.arrays
        return model

    def trace_loss(self, state: Sequence[Array], signature: CallSignature, rank: int = 0) -> TrainerProgram:
        """The loss as trainer `rank` computes it. Trainer 0's trace also warns of what may be a mistake."""
        tree = self.state_tree(state)
        program = trace_loss(self.loss_fn, self.has_aux, self.model, tree, signature, rank)
        for subject, warning in advice(program, self.model, tree):
            if not rank and subject not in self._warned_of:
                self._warned_of.add(subject)
                warn(warning)
        return program

    def trace_apply(
        self, function: Callable[..., PyTree], state: Sequence[Array], signature: CallSignature
    ) -> TrainerProgram:
        return trace_apply(function, self.model, self.state_tree(state), signature)

    def plan(
        self,
        layout: Layout,
        program: TrainerProgram | None,
        touched: Mapping[int, int],
        key_counts: Mapping[str, Mapping[str, int]],
    ) -> Plan:
        """The plan under `layout`. `touched` has the distinct rows of each table, where they are known."""
        model, arguments = self._latest or (self.model, ())
        return Plan(model, layout, self.strategy, self.trainers, program, touched, arguments, key_counts)


def transpile(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    init: Any,
    batch: PyTree,
    *args: PyTree,
    trainers: int = 1,
    servers: int = 0,
    strategy: Strategy | None = None,
    seed: int = 0,
    tables: Sequence[str] | None = None,
    keyed: KeyedOption = None,
    lazy: Lazy = False,
    combine: str = "mean",
    weight: Callable[[PyTree], Any] | None = None,
    has_aux: bool = False,
    state: PyTree = None,
    optimizer_args: Mapping[str, PyTree] | None = None,
) -> Plan:
    """The plan that a `Trainer` with these arguments would follow on such a job. It starts nothing.

    `batch` is one trainer's. It may hold `jax.ShapeDtypeStruct`s; traffic is then an upper bound.

    Example:
        >>> print(splitstep.transpile(loss_fn, optax.adagrad(0.05), init, batch, trainers=8, servers=4))
    """
    require_count("trainers", trainers, 1)
    require_count("servers", servers, 0)
    check_combine(combine, weight)
    strategy = choose_strategy(strategy, trainers, servers)
    transpiler = Transpiler(loss_fn, optimizer, init, lazy, has_aux, trainers, strategy, tables, keyed)
    if optimizer_args:
        transpiler.trace_optimizer(flatten_optimizer_args(optimizer_args))
    carried, call = list(transpiler.start_state(state, seed).values()), flatten_call(batch, args)
    call = with_high_halves(call) if transpiler.model.keyed else call
    with call.explaining_frames():
        program = transpiler.trace_loss(carried, call.signature)
    layout = place(transpiler.model.spec, strategy, servers, program.lookups.dense)
    return transpiler.plan(layout, program, _touched(program, carried, call), {})


def _touched(program: TrainerProgram, carried: list[Array], call: FlatCall) -> dict[int, int]:
    """How many distinct rows of each table the batch reads, if its values tell."""
    lookups = program.lookups
    if lookups.id_leaves or any(isinstance(array, jax.ShapeDtypeStruct) for array in call.arrays):
        return {}
    ids = jax.device_get(jax.jit(lookups.ids)([*carried, *call.arrays]))
    read = [rows[rows != NO_ROW].clip(0) if rows.ndim == 1 else rows[rows[:, 2] == 0] for rows in ids]
    return {
        table.leaf: len(np.unique(rows, axis=0)) for table, rows in zip(lookups.tables, read, strict=True)
    }
