"""Runs a user's function on a checkpoint's params, through the programs that `Trainer.apply` uses."""

import ast
import dataclasses
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, final

import jax
import numpy as np
import optax

from splitstep._checkpoint import CheckpointReader, Entry, MismatchError
from splitstep._jax.compiled import Compiled
from splitstep._jax.load import require_leaves, tree_of
from splitstep._jax.transpiler.calls import FlatCall, flatten_call
from splitstep._jax.transpiler.keyed.calls import with_high_halves
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, struct_of
from splitstep._jax.transpiler.loss.advice import LARGE_BYTES
from splitstep._jax.transpiler.loss.programs import trace_apply
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.optimizer.split import split_optimizer
from splitstep._spec.arrays import Array, ArraySpec, NDArray, Scratch, aligned_zeros
from splitstep._spec.keyed import Keyed
from splitstep._spec.layout import Layout, lay_out
from splitstep._spec.warning import warn

_MOST_TRACES = 256
_DICT_KEY = re.compile(r"""\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]""")
_ASK_FOR_STATE = "Give the Reader both trees: like=(params, state)."


@dataclass(frozen=True, eq=False)
class _Types:
    """A model's trees, and the functions that have been traced for them. Later steps mostly have the same."""

    model: Model
    state: TreeSpec | None
    layout: Layout
    traces: OrderedDict[Hashable, Compiled] = field(default_factory=OrderedDict)


@dataclass(frozen=True, eq=False)
class _Step:
    """What has been read of one checkpoint: its state, and the params that functions have used whole."""

    types: _Types
    entries: list[Entry]
    state: list[NDArray]
    whole: dict[int, NDArray] = field(default_factory=dict)


@final
class SavedModel:
    """A JAX model whose values are in checkpoints. Threads may share it."""

    def __init__(self, like: PyTree) -> None:
        if like is None:
            raise TypeError(
                "apply needs the tree of the params: splitstep.Reader(path, like=jax.eval_shape(init, key))."
            )
        self._like = like
        self._lock = threading.RLock()
        self._types: _Types | None = None
        self._steps: weakref.WeakKeyDictionary[CheckpointReader, _Step] = weakref.WeakKeyDictionary()

    def apply(
        self,
        function: Callable[..., PyTree],
        batch: PyTree,
        args: tuple[PyTree, ...],
        saved: CheckpointReader,
    ) -> PyTree:
        call = flatten_call(batch, args)
        with self._lock:
            step = self._steps[saved] = self._steps.get(saved) or self._open(saved)
            call = with_high_halves(call) if step.types.model.keyed else call
            compiled = _trace(step.types, function, call)
            for param in compiled.dense.union(compiled.program.lookups.id_leaves) - step.whole.keys():
                _warn_if_large_table(saved, step.entries[param], compiled)
                step.whole[param] = _read_whole(saved, step.entries[param])
            ids = compiled.unique_ids(step.types.layout, call, step.state, step.whole)
        params: dict[int, Array] = {param: step.whole[param] for param in compiled.dense}
        for part in ids.parts:
            entry = step.entries[part.param]
            params[part.param] = aligned_zeros((ids.capacities[part.param], *entry.shape[1:]), entry.dtype)
            params[part.param][part.span] = saved.take(entry, part.ids.astype(np.int64))
        outputs, _ = compiled.run(params, ids, step.state + call.arrays, Scratch())
        return compiled.program.outputs.fill(compiled.program.checked(jax.block_until_ready(outputs)))

    def _open(self, saved: CheckpointReader) -> _Step:
        params, state = _trees(saved, self._like)
        types = self._types
        keyed = {p: Keyed() for p, leaf in enumerate(params.leaves) if saved.entry("params", leaf.path).keyed}
        if types is None or (types.model.params.leaves, types.state, types.model.keyed) != (
            params.leaves,
            state,
            keyed,
        ):
            optimizer = optax.identity()
            model = Model(
                "apply", None, params, optimizer, split_optimizer(optimizer, params, None), False, keyed=keyed
            )
            types = self._types = _Types(model, state, lay_out(model.spec, 0))
        arrays = [
            _read_whole(saved, saved.entry("state", leaf.path)) for leaf in (state.leaves if state else ())
        ]
        return _Step(types, [saved.entry("params", leaf.path) for leaf in params.leaves], arrays)


def _trace(types: _Types, function: Callable[..., PyTree], call: FlatCall) -> Compiled:
    key = function, call.signature, jax.enable_x64.value
    if key not in types.traces:
        with call.explaining_frames():
            program = trace_apply(function, types.model, types.state, call.signature)
        types.traces[key] = Compiled(program, "", call, types.model.spec)
    types.traces.move_to_end(key)
    if len(types.traces) > _MOST_TRACES:
        types.traces.popitem(last=False)
    return types.traces[key]


def _warn_if_large_table(saved: CheckpointReader, entry: Entry, compiled: Compiled) -> None:
    if entry.path in (saved.manifest.tables or ()) and entry.nbytes >= LARGE_BYTES:
        warn(
            f"{compiled.name} uses all of {entry.name} ({entry.nbytes / 1e6:,.1f} MB), so the Reader loads "
            "that table whole. Index it by ids, as in table[ids], to read only their rows."
        )


def _read_whole(saved: CheckpointReader, entry: Entry) -> NDArray:
    saved.read_into([(entry, range(entry.rows), array := aligned_zeros(entry.shape, entry.dtype))])
    return array


def _trees(saved: CheckpointReader, like: PyTree) -> tuple[TreeSpec, TreeSpec | None]:
    """Returns the trees of the params and the state. A state that is all dicts need not be in `like`."""
    params, paths = tree_of(like), {entry.path for entry in saved.entries("params")}
    if type(like) in (tuple, list) and len(like) == 2 and {leaf.path for leaf in params.leaves} != paths:
        params, state = tree_of(like[0]), None if like[1] is None else tree_of(like[1])
    else:
        state = tree_of(_dicts(saved)) if saved.entries("state") else None
    if state is None and saved.entries("state"):
        raise MismatchError(f"The model in {saved.path} has a state. {_ASK_FOR_STATE}")
    return _as_saved(saved, "params", params), state and _as_saved(saved, "state", state)


def _as_saved(saved: CheckpointReader, part: str, tree: TreeSpec) -> TreeSpec:
    """Returns `tree` with the saved counts of rows, since tables grow, and a state's saved dtypes."""
    leaves = []
    for leaf in tree.leaves:
        entry = saved.manifest.by_name.get((part, leaf.path))
        if entry is not None and not entry.keyed and len(entry.shape) == len(leaf.shape):
            dtype = jax.dtypes.canonicalize_dtype(entry.dtype) if part == "state" else leaf.dtype
            leaf = ArraySpec(leaf.path, entry.shape[:1] + leaf.shape[1:], np.dtype(dtype))
        leaves.append(leaf)
    require_leaves(saved, part, leaves)
    return dataclasses.replace(tree, leaves=tuple(leaves))


def _dicts(saved: CheckpointReader) -> PyTree:
    """Returns the saved state's tree, if its paths show it to be nested dicts with strings as keys."""
    root: dict[str, Any] = {}
    for entry in saved.entries("state"):
        if _DICT_KEY.sub("", entry.path):
            raise MismatchError(f"The tree of {entry.name} cannot be told from its path. {_ASK_FOR_STATE}")
        keys: Sequence[str] = ["", *map(ast.literal_eval, _DICT_KEY.findall(entry.path))]
        node = root
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        node[keys[-1]] = struct_of(ArraySpec(entry.path, entry.shape, entry.dtype))
    return root[""]
