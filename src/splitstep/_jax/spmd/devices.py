"""Which devices there are, and how an array is spread over this trainer's own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Device = Any  # jax.Device, which type checkers do not take for a type.


@dataclasses.dataclass(frozen=True)
class Replicas:
    """How many copies of a function `pmap` runs."""

    local: int
    """On this trainer: the size of the mapped axis of inputs and outputs."""
    total: int
    """On all trainers: the size of the axis that collectives see."""


def replicas() -> Replicas:
    """Return the counts of replicas on this trainer and in the whole job."""
    return Replicas(local=jax.local_device_count(), total=jax.device_count())


def host_device() -> Device:
    """Return the CPU, where programs on whole tables run even if there is a GPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise RuntimeError(
            "A Trainer keeps tables and start values in host memory, so it needs JAX's CPU backend too. "
            f"Unset JAX_PLATFORMS, or set it to '{jax.config.values['jax_platforms']},cpu'."
        ) from error


def mesh_of(devices: Sequence[Device], axis_name: Any) -> Mesh:
    return Mesh(list(devices), (axis_name,), axis_types=(AxisType.Auto,))


def checked_devices(devices: Sequence[Device]) -> tuple[Device, ...]:
    chosen = tuple(devices)
    if not all(isinstance(device, jax.Device) for device in chosen):
        raise TypeError(f"devices must hold devices, as jax.local_devices() does, but is {chosen!r}.")
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"devices must name at least one device and none twice, but is {chosen!r}.")
    return chosen


def local_mesh(devices: Sequence[Device] | None = None) -> Mesh:
    """Return a mesh with one axis over this trainer's devices, along which the compiler divides the work."""
    return mesh_of(jax.local_devices() if devices is None else devices, "splitstep_devices")


def along(axis: int | None, mesh: Mesh) -> PartitionSpec:
    """Return the layout that spreads one axis of an array over the mesh, or none."""
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh.axis_names[0])


def divide(x: jax.Array, mesh: Mesh, axis: int = 0) -> jax.Array:
    """Spread an axis of `x`, of any size, over the mesh, inside `jit`. The value is unchanged."""
    if mesh.size == 1 or x.ndim == 0 or x.size == 0:
        return x
    divided: jax.Array = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, along(axis, mesh)))
    return divided
