"""A call's batch and further arguments, as flat arrays and a key that says which trace they need."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.ragged import Ragged, pad_together
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._spec.arrays import Array

_FRAME_ADVICE = (
    "A data frame becomes one 2-D array. To keep its columns' names and dtypes, pass a dict of them, "
    "such as dict(frame) in pandas."
)
_TEXT_ADVICE = " splitstep.hash_keys turns strings into keys for a keyed table."


class _TracedArgument(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool


class _StaticArgument(NamedTuple):
    value: Any
    kind: type  # True == 1, but they are not the same argument.


class CallSignature(NamedTuple):
    """The structure, shapes, dtypes and static values of a call. Calls with equal ones share a trace."""

    treedef: Any
    slots: tuple[_TracedArgument | _StaticArgument, ...]
    wide: tuple[int, ...] = ()  # The arrays whose top 32 bits follow the others, for keyed tables.

    @property
    def structs(self) -> list[jax.ShapeDtypeStruct]:
        traced = [slot for slot in self.slots if isinstance(slot, _TracedArgument)]
        own = [jax.ShapeDtypeStruct(slot.shape, slot.dtype, weak_type=slot.weak_type) for slot in traced]
        return own + [jax.ShapeDtypeStruct(own[number].shape, np.int32) for number in self.wide]

    @property
    def paths(self) -> dict[str, list[str]]:
        """Where the arrays lie in the batch and in the arguments."""
        paths: dict[str, list[str]] = {"batch": [], "args": []}

        def note(arrays: list[Array]) -> None:
            pairs = jax.tree_util.tree_leaves_with_path(self.fill(arrays))
            for ((first, *rest), _), slot in zip(pairs, self.slots, strict=True):
                if isinstance(slot, _TracedArgument):
                    paths[("batch", "args")[first.idx]].append(jax.tree_util.keystr(tuple(rest)))

        jax.eval_shape(note, self.structs)  # A user's pytree class may accept only arrays.
        return paths

    @property
    def bags(self) -> dict[int, int]:
        """The position of each `Ragged`'s values among the arrays, and that of its lengths."""
        found: dict[int, int] = {}

        def note(arrays: list[Array]) -> None:
            positions = {id(array): position for position, array in enumerate(arrays)}
            for bags in filter(_is_ragged, jax.tree.leaves(self.fill(arrays), is_leaf=_is_ragged)):
                found[positions[id(bags.values)]] = positions[id(bags.lengths)]

        jax.eval_shape(note, self.structs)
        return found

    def fill(self, arrays: list[Array]) -> tuple[PyTree, tuple[PyTree, ...]]:
        """Return the batch and the arguments, with `arrays` in them."""
        remaining = iter(arrays)
        values = [slot.value if isinstance(slot, _StaticArgument) else next(remaining) for slot in self.slots]
        batch, args = self.treedef.unflatten(values)
        return batch, args


@dataclass(frozen=True)
class FlatCall:
    """A batch and further arguments, as a list of arrays."""

    signature: CallSignature
    arrays: list[Array]  # The batch's first, in the dtypes that JAX computes with.
    batch_arrays: int
    narrowed: dict[int, np.ndarray[Any, Any]]  # The originals of integer arrays that lost their top bits.
    frames: tuple[str, ...]  # The paths of the data frames, each of which has become one 2-D array.

    @contextlib.contextmanager
    def explaining_frames(self) -> Iterator[None]:
        """Around a trace: explain the error of a function that takes a data frame's columns by name."""
        try:
            yield
        except (AttributeError, IndexError, TypeError) as error:
            if not self.frames:
                raise
            raise TypeError(
                f"{self.frames[0]} is a data frame, and tracing failed with {error!r}. {_FRAME_ADVICE}"
            ) from error


def flatten_call(batch: PyTree, args: tuple[PyTree, ...], copy: bool = False, pad: bool = True) -> FlatCall:
    """Flatten a batch and its arguments. With `copy`, they keep their values if the caller reuses them.

    Without `pad`, bags lose any padding that they have.
    """
    treedef: Any
    values, treedef = jax.tree.flatten((batch, args), is_leaf=_is_ragged)
    if any(isinstance(value, Ragged | Mapping) for value in values):
        batch, args = _with_resized_bags((_with_dicts(batch), args), pad)
        values, treedef = jax.tree.flatten((batch, args))
    arrays: list[Array] = []
    slots: list[_TracedArgument | _StaticArgument] = []
    narrowed, frames = {}, []
    for position, value in enumerate(values):
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            slots.append(_TracedArgument(value.shape, value.dtype, getattr(value, "weak_type", False)))
        elif hasattr(value, "__array__"):
            original = _to_numpy(value)
            if is_frame := hasattr(value, "columns"):
                frames.append(_path((batch, args), position))
            if original.dtype.kind in "OSUMm" or original.dtype.names:
                path = _path((batch, args), position)
                advice = f" {_FRAME_ADVICE}" if is_frame else _TEXT_ADVICE * (original.dtype.kind in "OSU")
                raise TypeError(
                    f"{path} has dtype {original.dtype}, and JAX computes only with numbers.{advice}"
                )
            dtype = jax.dtypes.canonicalize_dtype(original.dtype.newbyteorder("="))
            value = original.astype(dtype, copy=copy)
            if dtype.kind in "iu" and dtype.itemsize < original.dtype.itemsize:
                narrowed[len(arrays)] = original.copy() if copy else original
            slots.append(_TracedArgument(value.shape, dtype, False))
        elif isinstance(value, int | float | complex) and not isinstance(value, bool):
            slots.append(_TracedArgument((), jax.typeof(value).dtype, True))
        else:
            try:
                hash(value)
            except TypeError as error:
                path, kind = _path((batch, args), position), type(value).__name__
                raise TypeError(f"{path} is a {kind}: neither an array, a number nor hashable.") from error
            slots.append(_StaticArgument(value, type(value)))
            continue
        arrays.append(value)
    signature = CallSignature(treedef, tuple(slots))
    return FlatCall(signature, arrays, treedef.children()[0].num_leaves, narrowed, tuple(frames))


def _is_ragged(node: Any) -> bool:
    return type(node) is Ragged


def _with_dicts(tree: PyTree) -> PyTree:
    """Return a tree with a dict for each mapping that JAX would take for a leaf."""
    return jax.tree.map(lambda leaf: _with_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf, tree)


def _with_resized_bags(tree: PyTree, pad: bool) -> PyTree:
    treedef: Any
    leaves, treedef = jax.tree.flatten(tree, is_leaf=_is_ragged)
    features = list(filter(_is_ragged, leaves))
    resized = iter(pad_together(features) if pad else [bags[:] for bags in features])
    return treedef.unflatten([next(resized) if _is_ragged(leaf) else leaf for leaf in leaves])


def _to_numpy(value: Any) -> np.ndarray[Any, Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # NumPy has no such dtype of its own.
            value = np.asarray(value.detach().view(torch.int16)).view(jnp.bfloat16)
        else:
            value = value.detach()
    return np.asarray(value)


def _path(call: tuple[PyTree, tuple[PyTree, ...]], position: int) -> str:
    first, *rest = jax.tree_util.tree_leaves_with_path(call)[position][0]
    return ("batch", "args")[first.idx] + jax.tree_util.keystr(tuple(rest))


class OptimizerArgs(NamedTuple):
    """A step's keywords for `optimizer.update`."""

    signature: CallSignature
    arrays: list[np.ndarray[Any, Any]]
    tree: dict[str, PyTree]  # On the host, so that it can go to another trainer.


def flatten_optimizer_args(keywords: Mapping[str, PyTree] | None) -> OptimizerArgs:
    if not keywords:
        return _NO_OPTIMIZER_ARGS
    if not isinstance(keywords, Mapping):
        raise TypeError(f"optimizer_args must be a dict of keywords for optimizer.update, not {keywords!r}.")
    tree = jax.tree.map(lambda x: np.bool_(x) if isinstance(x, bool) else x, jax.device_get(dict(keywords)))
    call = flatten_call((), (tree,))
    structs = call.signature.structs
    arrays = [np.asarray(array, struct.dtype) for array, struct in zip(call.arrays, structs, strict=True)]
    return OptimizerArgs(call.signature, arrays, call.signature.fill(call.arrays)[1][0])


_NO_OPTIMIZER_ARGS = OptimizerArgs(CallSignature(None, ()), [], {})
