"""Sums between trainers, over one device of each.

Each trainer's array is handed to JAX as its copy of a replicated one. The copies differ, which
`shard_map` allows with its checks off, and so no array is reshaped or copied on its way in or out.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from splitstep._cluster.context import ProcessContext
from splitstep._cluster.deadline import within
from splitstep._jax.spmd.devices import mesh_of
from splitstep._jax.transpiler.naming import named
from splitstep._spec.arrays import accumulator

_AXIS = "splitstep_trainers"
_SMALL_BYTES = 1 << 16  # Below this, copying an array costs less than a round of messages of its own.


def all_reduce(
    context: ProcessContext,
    name: str,
    arrays: Sequence[jax.Array | NDArray[Any]],
    timeout: float | None,
    *,
    scale: float = 1.0,
) -> list[jax.Array]:
    """Sum arrays over the trainers. Each gets the same bits, on its first local device.

    The arrays may be donated. Floats narrower than float32 are summed in float32. This trainer's
    floats are multiplied by `scale` first, or dropped if it is 0. `name` is the user's function's.
    """
    if context.settings.trainers != jax.process_count():
        raise RuntimeError("An all-reduce needs trainers that `splitstep run` started.")
    program, sharding = _program(f"{name}_all_reduce", len(arrays))
    device = sharding.mesh.local_devices[0]

    def work() -> list[jax.Array]:
        with jax.enable_x64(True):  # So that 64-bit counts stay whole.
            inputs = [
                jax.make_array_from_single_device_arrays(array.shape, sharding, [_on(device, array)])
                for array in [*arrays, np.array(scale, np.float64)]
            ]
            return [output.addressable_data(0).block_until_ready() for output in program(*inputs)]

    return within(context, timeout, "an all-reduce", work) if jax.process_count() > 1 else work()


@functools.cache
def trainer_mesh() -> Mesh:
    """Return a mesh of the first device of each trainer."""
    return mesh_of([jax.local_devices(process)[0] for process in range(jax.process_count())], _AXIS)


def _on(device: Any, array: Any) -> Any:
    if isinstance(array, jax.Array) and array.devices() == {device}:
        return array
    return jax.device_put(array, device)


@functools.cache
def _program(name: str, count: int) -> tuple[Callable[..., list[jax.Array]], Any]:
    mesh, whole = trainer_mesh(), PartitionSpec()
    mapped = jax.shard_map(_sum, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(named(mapped, name), donate_argnums=range(count)), NamedSharding(mesh, whole)


def _sum(*inputs: jax.Array) -> list[jax.Array]:
    *arrays, scale = inputs
    sums = [_scaled(array.astype(accumulator(array.dtype)), scale) for array in arrays]
    small = defaultdict(list)
    for index, array in enumerate(sums):
        if array.size * array.dtype.itemsize < _SMALL_BYTES:
            small[array.dtype].append(index)
        else:
            sums[index] = jax.lax.psum(array, _AXIS)
    for indices in small.values():
        total = jax.lax.psum(jnp.concatenate([sums[index].ravel() for index in indices]), _AXIS)
        pieces = jax.lax.split(total, [sums[index].size for index in indices])
        for index, piece in zip(indices, pieces, strict=True):
            sums[index] = piece.reshape(sums[index].shape)
    return [total.astype(array.dtype) for total, array in zip(sums, arrays, strict=True)]


def _scaled(array: jax.Array, scale: jax.Array) -> jax.Array:
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    return jnp.where(scale == 0, 0, array * scale.astype(array.dtype))
