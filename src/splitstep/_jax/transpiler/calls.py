"""A call's batch and further arguments, as flat arrays and a key that says which trace they need."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler.leaves import PyTree
from splitstep._spec.arrays import Array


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

    @property
    def structs(self) -> list[jax.ShapeDtypeStruct]:
        traced = [slot for slot in self.slots if isinstance(slot, _TracedArgument)]
        return [jax.ShapeDtypeStruct(slot.shape, slot.dtype, weak_type=slot.weak_type) for slot in traced]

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


def flatten_call(batch: PyTree, args: tuple[PyTree, ...], copy: bool = False) -> FlatCall:
    """Flatten a batch and its arguments. With `copy`, they keep their values if the caller reuses them."""
    treedef: Any
    values, treedef = jax.tree.flatten((batch, args))
    arrays: list[Array] = []
    slots: list[_TracedArgument | _StaticArgument] = []
    narrowed = {}
    for position, value in enumerate(values):
        if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            slots.append(_TracedArgument(value.shape, value.dtype, getattr(value, "weak_type", False)))
        elif hasattr(value, "__array__"):
            original = _to_numpy(value)
            if original.dtype.kind in "OSUMm" or original.dtype.names:
                path = _path((batch, args), position)
                raise TypeError(f"{path} has dtype {original.dtype}, and JAX computes only with numbers.")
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
    return FlatCall(CallSignature(treedef, tuple(slots)), arrays, treedef.children()[0].num_leaves, narrowed)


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

Call, Signature = FlatCall, CallSignature  # For `_train`.
