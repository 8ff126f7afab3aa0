"""The programs that a trainer runs for one trace of a user's function: its ids, then its values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax

from splitstep._jax.transpiler.calls import CallSignature
from splitstep._jax.transpiler.keyed.calls import KeyedFunction, KeyOutputs
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, struct_of, take_apart
from splitstep._jax.transpiler.loss.draws import with_own_draws
from splitstep._jax.transpiler.loss.results import unpack_result
from splitstep._jax.transpiler.loss.tables import Lookups, trace_lookups
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import name_of
from splitstep._jax.transpiler.tracing import DebugInfo
from splitstep._spec.arrays import Array

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class TrainerProgram:
    """One trace of a loss, or of a function given to `apply`. Its inputs are the state, then the call."""

    name: str
    lookups: Lookups
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: TreeSpec  # A loss's are (loss, new state, aux).
    states: int  # How many of the inputs are the state's.
    keys: KeyOutputs | None = None  # In a model with keyed tables.
    differentiated: tuple[int, ...] = ()  # The params whose gradients it returns.
    changed_state: tuple[int, ...] = ()  # The arrays of the state that a loss does not return as they were.
    rank: int = 0  # Whose random draws it makes.
    resident: frozenset[int] = frozenset()  # Tables that stay on the GPU: each is its own buffer of rows.
    lazy: frozenset[int] = frozenset()  # Those of them of which only the rows looked up are updated.

    @property
    def has_empty_input(self) -> bool:
        """Whether params may seem unused only because JAX leaves out look-ups of no ids."""
        return not all(struct.size for struct in self.inputs)

    def ids(self, inputs: list[Array | None], fixed: Mapping[int, Array]) -> list[Array]:
        """Return each table's ids, as `Lookups.ids` does."""
        return self.with_own_draws(lambda inputs: self.lookups.ids(inputs, fixed), inputs)

    def run(
        self, params: list[Array | None], positions: list[Array | None], inputs: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Return the outputs and the gradients. A table comes, like its gradient, as a buffer of rows.

        Among the outputs, state that the loss never changes is `None`.
        """

        def loss(trained: list[Array], inputs: list[Array]) -> tuple[Array, list[Array]]:
            replaced = dict(zip(self.differentiated, trained, strict=True))
            outputs = self.lookups.run([replaced.get(i, p) for i, p in enumerate(params)], positions, inputs)
            return outputs[0], outputs

        def run(inputs: list[Array]) -> tuple[list[Array], list[Array]]:
            if not self.differentiated:
                return self.lookups.run(params, positions, inputs), []
            gradients, outputs = jax.grad(loss, has_aux=True)(
                [params[i] for i in self.differentiated], inputs
            )
            return outputs, gradients

        return self.with_own_draws(run, inputs)

    def checked(self, outputs: list[Array]) -> list[Array]:
        """Return the function's own outputs from those of `run`. Raises if a key has lost bits in it."""
        return self.keys.finish(outputs) if self.keys else outputs

    def with_own_draws(self, function: Callable[[list[Array]], T], inputs: list[Array]) -> T:
        """Return `function(inputs)`, with this trainer's own draws from the random streams in the state."""
        return with_own_draws(function, inputs, self.states, set(self.changed_state), self.rank)


def trace_apply(
    function: Callable[..., PyTree], model: Model, state: TreeSpec | None, signature: CallSignature
) -> TrainerProgram:
    """Trace a function that is run and not differentiated."""
    return _trace(function, model, state, signature)


def trace_loss(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    model: Model,
    state: TreeSpec | None,
    signature: CallSignature,
    rank: int = 0,
) -> TrainerProgram:
    """Trace the loss for trainer `rank`, and check that the params declared to be tables are."""

    def uniform(*arguments: PyTree) -> tuple[Array, PyTree, PyTree]:
        return unpack_result(loss_fn(*arguments), has_aux, state)

    program = _trace(uniform, model, state, signature, loss_fn)
    lookups = program.lookups
    _require_tables("lazy", () if isinstance(model.lazy, bool) else model.lazy, model, program)
    _require_tables("tables", model.tables or (), model, program)
    keyed = {table.leaf for table in lookups.tables if table.leaf in model.keyed}
    # The gradient of a keyed table, even a frozen one, tells the shards which keys have occurred.
    differentiated = lookups.differentiable - model.frozen | keyed
    return replace(
        program,
        name=model.name,
        differentiated=tuple(sorted(differentiated)),
        lazy=frozenset(filter(model.is_lazy, program.resident & differentiated)),
        changed_state=tuple(n for n in range(program.states) if n + 1 not in lookups.unchanged),
        rank=rank,
    )


def _require_tables(option: str, params: Iterable[int], model: Model, program: TrainerProgram) -> None:
    lookups = program.lookups
    for param in sorted({*params} - {table.leaf for table in lookups.tables}):
        if program.has_empty_input and param not in lookups.dense:
            continue
        why = lookups.explain(param) if param in lookups.dense else f"{model.name} does not use it"
        raise ValueError(f"{option} lists {model.params.leaves[param].path}, which is no table: {why}.")


def _trace(
    function: Callable[..., PyTree],
    model: Model,
    state: TreeSpec | None,
    signature: CallSignature,
    loss_fn: Callable[..., Any] | None = None,
) -> TrainerProgram:
    carried = [struct_of(leaf) for leaf in state.leaves] if state else []
    skeletons: list[TreeSpec] = []

    def flat(params: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        batch, args = signature.fill(list(inputs[len(carried) :]))
        extra = [state.fill(inputs[: len(carried)])] if state else []
        outputs, skeleton = take_apart(function(model.params.fill(params), *extra, batch, *args))
        skeletons.append(skeleton)
        return outputs

    inputs = (*carried, *signature.structs)
    fixed = {param for param, leaf in enumerate(model.params.leaves) if not leaf.inexact}
    trees = {"params": model.params.leaves, "state": state.leaves if state else ()}
    paths = {name: [leaf.path for leaf in leaves] for name, leaves in trees.items()} | signature.paths
    debug_info = DebugInfo(function if loss_fn is None else loss_fn, paths)
    is_loss = loss_fn is not None
    leaves, states = model.params.leaves, len(carried) * is_loss
    keyed = None
    bags = {
        len(carried) + values: len(carried) + lengths
        for values, lengths in signature.bags.items()
        if inputs[len(carried) + values].dtype.kind in "iu"
    }
    if model.keyed or bags:
        wide = [len(carried) + number for number in signature.wide]
        keyed = KeyedFunction(flat, leaves, model.keyed, inputs, wide, bags, debug_info, is_loss + states)
    info, marked = None if keyed else debug_info, jax.default_backend() != "cpu"
    lookups = trace_lookups(keyed or flat, leaves, inputs, fixed, info, is_loss, states, model.keyed, marked)
    resident = frozenset(table.leaf for table in lookups.tables if model.stays_on_gpu(table.leaf))
    keys = keyed.outputs if keyed else None
    name = name_of(debug_info.function)
    program = TrainerProgram(name, lookups, inputs, skeletons[-1], len(carried), keys, resident=resident)
    _require_tables("keyed", lookups.dense.keys() & model.keyed.keys(), model, program)
    return program
