"""Traces one optimizer step, `update` then `apply_updates`, on the whole tree with its real shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from splitstep._jax.transpiler import jaxprs
from splitstep._jax.transpiler.dataflow import Graph, flatten
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, struct_of, take_apart
from splitstep._spec.arrays import Array, ArraySpec

_TRACED = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | int | float | complex
# A dtype can spread through one state leaf a step, so settling may take a few.
_MOST_TRACES = 8
_MOST_KEYWORDS = 8


@dataclass(frozen=True)
class UpdateGraph:
    """The graph of one step, and which of its values are what. Mappings are by param number."""

    graph: Graph
    leaves: tuple[ArraySpec, ...]
    state_skeleton: TreeSpec
    grads: Mapping[int, int]
    params: Mapping[int, int]
    state: tuple[int, ...]
    args: tuple[int, ...]
    new_params: Mapping[int, int]
    new_state: tuple[int, ...]
    first_state: Graph  # From the params to the state's first values, unless the first update adds to it.


def initial_state(optimizer: Any, skeleton: TreeSpec, params: Sequence[Array]) -> PyTree:
    """`optimizer.init` as under `jit`, where Python numbers become arrays."""
    trained = [array if leaf.inexact else None for array, leaf in zip(params, skeleton.leaves, strict=True)]
    return _numbers_as_arrays(optimizer.init(skeleton.fill_arrays_only(trained)))


def _numbers_as_arrays(state: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, _TRACED) else x, state)


def trace_update(optimizer: Any, skeleton: TreeSpec, args: Mapping[str, PyTree] | None) -> UpdateGraph:
    """Traces with `args`, or if they are `None` with a float for each keyword that `update` requires."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"optimizer must have init and update, as optax.adam(1e-3) does, but it is {optimizer!r}."
        )
    keywords = dict(args or {})
    for path, value in jax.tree_util.tree_leaves_with_path(keywords):
        if callable(value):
            raise _needs_a_function(jax.tree_util.keystr(path))
    for _ in range(_MOST_KEYWORDS):
        try:
            return _trace(optimizer, skeleton, keywords)
        except TypeError as error:
            found = re.search(
                r"missing \d+ required (?:keyword-only|positional) arguments?: (.*)", str(error)
            )
            missing = re.findall(r"'(\w+)'", found[1] if found else "")
            if functions := [name for name in missing if name.endswith("_fn")]:
                raise _needs_a_function(functions[0]) from error
            if not set(missing) - set(keywords):
                raise ValueError(f"The optimizer cannot be traced on these params: {error}") from error
            if args is not None:
                raise ValueError(
                    f"The optimizer's update needs {', '.join(missing)}: "
                    f"pass step(batch, optimizer_args={{{missing[0]!r}: ...}})."
                ) from error
            keywords.update(dict.fromkeys(missing, 1.0))
        except ValueError as error:
            if found := re.match(r"(\w+_fn) must be provided", str(error)):
                raise _needs_a_function(found[1]) from error
            raise
    raise ValueError(f"The optimizer's update keeps asking for more keywords, after {', '.join(keywords)}.")


def _needs_a_function(name: str) -> ValueError:
    return ValueError(
        f"The optimizer's update takes a function ({name}) to evaluate the loss again within a step, as "
        "L-BFGS and line searches do. An update runs where the params are, without the model or the "
        "batch: use an optimizer that needs only gradients, state, params and arrays."
    )


def _trace(optimizer: Any, skeleton: TreeSpec, keywords: Mapping[str, PyTree]) -> UpdateGraph:
    import optax  # Servers import this package, and never trace an optimizer.

    trained = [number for number, leaf in enumerate(skeleton.leaves) if leaf.inexact]
    structs = [struct_of(skeleton.leaves[number]) for number in trained]
    given, keywords_tree = jax.tree.flatten(keywords)
    traced = [value for value in given if isinstance(value, _TRACED)]
    skeletons: list[TreeSpec] = []

    def arrays_of(state: PyTree) -> list[Array]:
        arrays, found = take_apart(_numbers_as_arrays(state))
        skeletons.append(found)
        return arrays

    def tree(arrays: Sequence[Array]) -> PyTree:
        by_number = dict(zip(trained, arrays, strict=True))
        return skeleton.fill_arrays_only([by_number.get(n) for n in range(len(skeleton.leaves))])

    def trace_step(before: TreeSpec, types: Sequence[Any]) -> ClosedJaxpr:
        def step(grads: list[Array], params: list[Array], state: list[Array], args: list[Array]) -> Any:
            remaining = iter(args)
            extra = jax.tree.unflatten(
                keywords_tree, [next(remaining) if isinstance(v, _TRACED) else v for v in given]
            )
            updates, after = optimizer.update(tree(grads), before.fill(state), tree(params), **extra)
            _require_whole_gradients(structs, jax.tree.leaves(updates))
            return jax.tree.leaves(optax.apply_updates(tree(params), updates)), arrays_of(after)

        closed: ClosedJaxpr = jax.make_jaxpr(step)(structs, structs, list(map(_type, types)), traced)
        return closed

    start = jax.make_jaxpr(lambda params: arrays_of(initial_state(optimizer, skeleton, params)))(
        [struct_of(leaf) for leaf in skeleton.leaves]
    )
    count, first, state = len(trained), skeletons[0], start.out_avals
    for _ in range(_MOST_TRACES):
        before = skeletons[-1]
        closed = trace_step(before, state)
        _require_same_shapes("opt_state", before.leaves, skeletons[-1].leaves)
        previous, state = state, closed.out_avals[count:]
        if before.treedef == skeletons[-1].treedef and list(map(_type, previous)) == list(map(_type, state)):
            break
    else:
        raise ValueError(
            "The structure or the dtypes of the optimizer's state keep changing from one step to the next."
        )
    if first.treedef != before.treedef:
        # What the first update adds, as `optax.monitor` does, can be there from the start if it is not read.
        settled = dict(zip((leaf.path for leaf in before.leaves), state, strict=True))
        opening = trace_step(first, [settled.get(leaf.path, struct_of(leaf)) for leaf in first.leaves])
        if _meaning(opening, first, 2 * count) != _meaning(closed, before, 2 * count):
            raise ValueError(
                "The optimizer's first update changes the structure of its state, and later updates differ "
                "from it. Give the state its final structure in init."
            )
    params = [skeleton.leaves[number] for number in trained]
    stepped = [replace(leaf, shape=a.shape) for leaf, a in zip(params, closed.out_avals[:count], strict=True)]
    _require_same_shapes("params", params, stepped)
    graph = flatten(closed)
    if graph.effects:
        raise ValueError(
            f"The optimizer's update has a side effect ({graph.effects[0]}), which every server would repeat."
        )
    first_arg = 2 * count + len(state)
    return UpdateGraph(
        graph,
        skeleton.leaves,
        before,
        grads=dict(zip(trained, range(count), strict=True)),
        params=dict(zip(trained, range(count, 2 * count), strict=True)),
        state=tuple(range(2 * count, first_arg)),
        args=tuple(range(first_arg, first_arg + len(traced))),
        new_params=dict(zip(trained, graph.outputs[:count], strict=True)),
        new_state=graph.outputs[count:],
        first_state=flatten(start) if first.treedef == before.treedef else Graph((), (), ()),
    )


def _type(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype, weak_type=value.weak_type)


def _meaning(step: ClosedJaxpr, state: TreeSpec, first_state: int) -> tuple[Any, ...]:
    """Returns a key for what a step computes.

    Equal for two steps that compute the same from the same leaves, whatever else they are given.
    """
    pruned, read = jaxprs.prune(step)
    inputs: list[int | str] = list(range(len(step.in_avals) - len(state.leaves)))
    inputs[first_state:first_state] = [leaf.path for leaf in state.leaves]
    constants = [np.asarray(array).tobytes() for array in take_apart(pruned.consts)[0]]
    return str(pruned.jaxpr), constants, [inputs[number] for number in read]


def _require_whole_gradients(grads: Sequence[jax.ShapeDtypeStruct], updates: Sequence[Array]) -> None:
    """Raises if an update lacks its gradient's first axis.

    Updates that lack their gradients' first axis would be broadcast over it without complaint.
    """
    shapes = [grad.shape for grad in grads]
    if all(shapes) and [shape[1:] for shape in shapes] == list(map(np.shape, updates)):
        raise ValueError(
            "The optimizer takes the first axis of each gradient to run over examples, as dpsgd does. It is "
            "given only the gradient of the whole batch."
        )


def _require_same_shapes(part: str, before: Sequence[ArraySpec], after: Sequence[ArraySpec]) -> None:
    shapes = {leaf.path: leaf.shape for leaf in after}
    for leaf in before:
        if (shape := shapes.get(leaf.path, leaf.shape)) != leaf.shape:
            raise ValueError(
                f"The optimizer's update changes the shape of {part}{leaf.path} from {leaf.shape} to {shape}."
            )
