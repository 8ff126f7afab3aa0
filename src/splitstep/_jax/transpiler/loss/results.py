"""Checks what a loss function returns, and puts it in one form: the loss, the new state and `aux`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, take_apart
from splitstep._spec.arrays import Array


def unpack_result(result: Any, has_aux: bool, state: TreeSpec | None) -> tuple[Array, PyTree, PyTree]:
    """Return the loss, the new state and `aux`, with `None` for what is not expected."""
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
    returned = take_apart(new_state)[1]
    after = {leaf.path: leaf.shape for leaf in returned.leaves}
    for path in before | after:
        if before.get(path) != after.get(path):
            raise TypeError(
                f"The loss function must return a state like the one it was given, but state{path} had "
                f"shape {before.get(path, 'none')} and now has {after.get(path, 'none')}."
            )
    if list(before) != list(after):
        raise TypeError("The loss function must return the state's leaves in the order it was given them.")
    for where, old, new in _static_changes(state, returned):
        raise TypeError(
            f"The loss function changed {where} from {old!r} to {new!r}. Only arrays and numbers are carried "
            "from step to step: keep it as a number, or pass it to step() as a further argument."
        )
    return new_state


def _static_changes(before: TreeSpec, after: TreeSpec) -> Iterator[tuple[str, Any, Any]]:
    """Yield the place, the old value and the new one of each difference that is in no array."""
    old, new = before.statics, after.statics
    for path in old | new:
        if _differ(old.get(path), new.get(path)):
            yield f"state{path}", old.get(path), new.get(path)
    nodes = [(before.treedef, after.treedef)]
    while nodes:
        first, second = nodes.pop()
        (kind, fields), (new_kind, new_fields) = (
            node.node_data() or (None, None) for node in (first, second)
        )
        if kind and kind is new_kind and kind is not dict and _differ(fields, new_fields):
            yield f"the static fields of a {kind.__name__} in the state", fields, new_fields  # type: ignore[union-attr]
        if len(first.children()) == len(second.children()):
            nodes += zip(first.children(), second.children(), strict=True)


def _differ(old: Any, new: Any) -> bool:
    return old is not new and bool(old != new)
