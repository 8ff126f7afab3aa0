"""Splits a call's 64-bit integers into halves on their way into a program, and joins those that come out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler.calls import FlatCall
from splitstep._jax.transpiler.jaxprs import prune
from splitstep._jax.transpiler.keyed.rewrite import NO_FAILURE, KeyedParam, KeyRewriter
from splitstep._jax.transpiler.keyed.values import Keys, as_keys, padded
from splitstep._jax.transpiler.leaves import struct_of
from splitstep._jax.transpiler.tracing import DebugInfo, trace
from splitstep._spec.arrays import Array, ArraySpec, NDArray

Function = Callable[[list[Array], list[Array]], Sequence[Array]]  # Of the params and the inputs.


def with_high_halves(call: FlatCall) -> FlatCall:
    """Return a call that also has the top 32 bits of each array that JAX narrows, after its other arrays."""
    highs = [(original >> 32).astype(np.int32) for original in call.narrowed.values()]
    signature = call.signature._replace(wide=tuple(call.narrowed))
    return replace(call, signature=signature, arrays=[*call.arrays, *highs], narrowed={})


@dataclass(frozen=True)
class KeyOutputs:
    """What follows a function's outputs: the high halves of some, and the number of a check that failed."""

    wide: tuple[int, ...]
    errors: tuple[str, ...]

    def finish(self, outputs: Sequence[Array]) -> list[Array]:
        """Return the function's outputs, with keys as 64-bit NumPy arrays. Raises if a check failed."""
        *own, failure = outputs
        if self.errors and (number := int(np.asarray(failure))) != NO_FAILURE:
            raise OverflowError(self.errors[number])
        for output in reversed(self.wide):
            low, high = np.asarray(own[output]), np.asarray(own.pop())
            joined = high.astype(np.int64) << 32 | low.astype(np.uint32)
            own[output] = np.asarray(joined, np.int64).view(f"{low.dtype.kind}8")
        return own


class KeyedFunction:
    """A user's function that takes high halves after its inputs, and whose keyed look-ups are marked.

    Its look-ups in any table read zeros for the padding of bags.

    Attributes:
        outputs: Known once the function has been called, if there are keyed tables.
    """

    outputs: KeyOutputs | None = None

    def __init__(
        self,
        function: Function,
        params: Sequence[ArraySpec],
        keyed: Collection[int],
        inputs: Sequence[jax.ShapeDtypeStruct],
        wide: Sequence[int],
        bags: Mapping[int, int],
        debug_info: DebugInfo,
        narrow_outputs: int,
    ) -> None:
        """Rewrites a function to carry 64-bit keys.

        `inputs` end with the high halves of those numbered `wide`. The first outputs must stay narrow.

        `bags` has the numbers of the inputs that are padded ids, each with that of its lengths.
        """
        structs, count = [*map(struct_of, params), *inputs[: len(inputs) - len(wide)]], len(params)
        traced = trace(lambda arrays: function(arrays[:count], arrays[count:]), structs, debug_info)
        self._program, self._live = prune(traced)  # Arithmetic whose result is unused is no error.
        self._keyed = {param: params[param] for param in keyed}
        self._wide = wide
        self._bags = bags
        self._narrow_outputs = narrow_outputs

    def __call__(self, params: list[Array], inputs: list[Array]) -> list[Array]:
        args = [*params, *inputs]
        for param, array in self._keyed.items():
            args[param] = KeyedParam(params[param], array.path)
        for number, high in zip(self._wide, inputs[len(inputs) - len(self._wide) :], strict=True):
            args[len(params) + number] = replace(as_keys(inputs[number]), high=high, narrowed=True)
        for number, lengths in self._bags.items():
            args[len(params) + number] = padded(args[len(params) + number], inputs[lengths])
        rewriter = KeyRewriter({array.rows for array in self._keyed.values()}, bool(self._bags))
        outputs, highs = [], {}
        for number, result in enumerate(rewriter.run(self._program, [args[n] for n in self._live])):
            if number < self._narrow_outputs:
                outputs.append(rewriter.plain(result, "goes into the state"))
            elif isinstance(result, Keys) and result.narrowed and not result.index:
                outputs.append(result.array)
                highs[number] = result.high
            else:
                outputs.append(rewriter.plain(result, "is returned after a cast"))
        if not self._keyed:  # Only bags were followed: no key can overflow.
            return outputs
        self.outputs = KeyOutputs(tuple(highs), tuple(rewriter.errors))
        return [*outputs, *highs.values(), jnp.asarray(rewriter.failure)]


def pack_ids(tables: Sequence[Array]) -> tuple[Array, Array]:
    """Return several tables' ids as the halves of one vector of `int64`, and where they are no keys.

    Each table's are as `Lookups.ids` gives them. Traceable; `unpack_ids` takes the result.
    """
    parts = []
    for ids in tables:
        if ids.ndim == 1:
            keys = as_keys(ids)
            ids = jnp.stack([keys.low, keys.high, jnp.zeros_like(keys.low)], axis=1)
        parts.append(ids)
    return jnp.concatenate([ids[:, :2] for ids in parts]), jnp.concatenate([ids[:, 2] != 0 for ids in parts])


def unpack_ids(packed: tuple[Array, Array]) -> tuple[NDArray, NDArray]:
    """Return what `IdPartitioner.partition` takes."""
    halves, unread = map(np.asarray, packed)
    return halves.reshape(-1).view(np.int64), unread
