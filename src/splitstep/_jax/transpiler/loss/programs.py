"""The programs that a trainer runs for one trace of a user's function: its ids, then its values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from splitstep._jax.transpiler.calls import Signature
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, struct_of, take_apart
from splitstep._jax.transpiler.loss.tables import Lookups, trace_lookups
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import name_of
from splitstep._jax.transpiler.tracing import Source
from splitstep._spec.arrays import Array


@dataclass(frozen=True, eq=False)
class TrainerProgram:
    """Its inputs are the carried state's arrays, then the call's."""

    name: str
    lookups: Lookups
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: TreeSpec  # A loss's are (loss, new state, aux).
    differentiated: tuple[int, ...]  # The params whose gradients it returns.

    def run(
        self, params: list[Array | None], positions: list[Array], inputs: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The outputs and the gradients. A table comes, like its gradient, as a buffer of rows."""
        if not self.differentiated:
            return self.lookups.run(params, positions, inputs), []

        def loss(trained: list[Array]) -> tuple[Array, list[Array]]:
            replaced = dict(zip(self.differentiated, trained, strict=True))
            outputs = self.lookups.run([replaced.get(i, p) for i, p in enumerate(params)], positions, inputs)
            return outputs[0], outputs

        gradients, outputs = jax.grad(loss, has_aux=True)([params[i] for i in self.differentiated])
        return outputs, gradients


def trace_apply(
    function: Callable[..., PyTree], model: Model, state: TreeSpec | None, signature: Signature
) -> TrainerProgram:
    return TrainerProgram(name_of(function), *_trace(function, model, state, signature), ())


def trace_loss(
    loss_fn: Callable[..., Any], has_aux: bool, model: Model, state: TreeSpec | None, signature: Signature
) -> TrainerProgram:
    def uniform(*arguments: PyTree) -> tuple[Array, PyTree, PyTree]:
        return _unpack(loss_fn(*arguments), has_aux, state)

    lookups, inputs, outputs = _trace(uniform, model, state, signature, loss_fn)
    tables = {table.leaf for table in lookups.tables}
    for param in () if isinstance(model.lazy, bool) else sorted(model.lazy - tables):
        why = lookups.dense.get(param, f"{model.name} does not use it")
        raise ValueError(f"lazy lists {model.params.leaves[param].path}, which is no table: {why}.")
    used = tuple(param for param in model.trained if param in tables or param in lookups.dense)
    return TrainerProgram(model.name, lookups, inputs, outputs, used)


def _trace(
    function: Callable[..., PyTree],
    model: Model,
    state: TreeSpec | None,
    signature: Signature,
    loss_fn: Callable[..., Any] | None = None,
) -> tuple[Lookups, tuple[jax.ShapeDtypeStruct, ...], TreeSpec]:
    carried = [struct_of(leaf) for leaf in state.leaves] if state else []
    skeletons: list[TreeSpec] = []

    def flat(params: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
        batch, args = signature.fill(list(inputs[len(carried) :]))
        extra = [state.fill(inputs[: len(carried)])] if state else []
        outputs, skeleton = take_apart(function(model.params.fill(params), *extra, batch, *args))
        skeletons.append(skeleton)
        return outputs

    inputs = (*carried, *signature.structs)
    fixed = [param for param, leaf in enumerate(model.params.leaves) if not leaf.inexact]
    trees = {"params": model.params.leaves, "state": state.leaves if state else ()}
    paths = {name: [leaf.path for leaf in leaves] for name, leaves in trees.items()} | signature.paths
    source = Source(function if loss_fn is None else loss_fn, paths)
    lookups = trace_lookups(flat, model.params.leaves, inputs, fixed, source, loss_fn is not None)
    return lookups, inputs, skeletons[-1]


def _unpack(result: Any, has_aux: bool, state: TreeSpec | None) -> tuple[Array, PyTree, PyTree]:
    expected = {
        (False, False): "a scalar (pass has_aux=True to return more)",
        (False, True): "(loss, aux), since has_aux is set",
        (True, False): "(loss, new_state), since there is a state",
        (True, True): "(loss, (new_state, aux)), since there is a state and has_aux is set",
    }[state is not None, has_aux]

    def refuse() -> TypeError:
        found = jax.tree.map(lambda x: jax.typeof(x) if isinstance(x, jax.Array) else x, result)
        return TypeError(f"The loss function must return {expected}, but it returned {found}.")

    def pair(value: Any) -> Any:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise refuse()
        return value

    loss, rest = pair(result) if state or has_aux else (result, None)
    new_state, aux = pair(rest) if state and has_aux else (rest, None) if state else (None, rest)
    if (
        not isinstance(loss, jax.Array | float)
        or jnp.ndim(loss)
        or not jnp.issubdtype(jnp.result_type(loss), jnp.floating)
    ):
        raise refuse()
    return jnp.asarray(loss), _same_structure(new_state, state) if state else None, aux


def _same_structure(new_state: PyTree, state: TreeSpec) -> PyTree:
    new_state = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, int | float) else x, new_state)
    before = {leaf.path: leaf.shape for leaf in state.leaves}
    after = {leaf.path: leaf.shape for leaf in take_apart(new_state)[1].leaves}
    for path in before | after:
        if before.get(path) != after.get(path):
            raise TypeError(
                f"The loss function must return a state like the one it was given, but state{path} had "
                f"shape {before.get(path, 'none')} and now has {after.get(path, 'none')}."
            )
    if list(before) != list(after):
        raise TypeError("The loss function must return the state's leaves in the order it was given them.")
    return new_state
