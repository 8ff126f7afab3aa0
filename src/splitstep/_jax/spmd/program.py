"""A mapped function, compiled for one signature: `jit` around `shard_map` around one replica's work."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import Mesh, NamedSharding

from splitstep._jax.spmd.arguments import ARRAYS, NUMBERS, Signature, TracedLeaf, broadcast_axes
from splitstep._jax.spmd.devices import along
from splitstep._jax.spmd.ordering import run_in_order
from splitstep._jax.spmd.packing import Pack, pack
from splitstep._jax.spmd.precision import COLLECTIVE_SUMS, widen
from splitstep._jax.spmd.results import FlatResult, ResultStructure
from splitstep._jax.transpiler.naming import name_of, named


class ReplicatedProgram:
    """A `pmap` function for one signature. Its inputs are the arguments that travel alone, then packs."""

    def __init__(
        self,
        function: Callable[[], Any],
        signature: Signature,
        mesh: Mesh,
        out_axes: Any,
        donated: Collection[int],
    ) -> None:
        self.name = name_of(function())
        self.signature, self.mesh = signature, mesh
        self.local_replicas, self.total_replicas = len(mesh.local_devices), mesh.size
        self._check_size()
        self._packs, alone = pack(signature.arguments)
        self._positions = [argument.position for argument in alone]
        self.axes = [argument.axis for argument in alone] + [group.axis for group in self._packs]
        layouts = {axis: NamedSharding(mesh, along(axis, mesh)) for axis in set(self.axes)}
        self.shardings = [layouts[axis] for axis in self.axes]
        on_devices = [index for index, argument in enumerate(alone) if not argument.on_host]
        # jit moves no committed array, and in a job of several processes no host array either.
        self._moves_inputs = jax.process_count() > 1

        types = [(each.shape, each.dtype, each.weak_type) for each in alone]
        types += [(group.shape(self.local_replicas), group.members[0].dtype, False) for group in self._packs]
        self.types = [
            jax.ShapeDtypeStruct(
                resized(shape, axis, mesh.size), dtype, weak_type=weak, sharding=layouts[axis]
            )
            for (shape, dtype, weak), axis in zip(types, self.axes, strict=True)
        ]
        self.jitted = jax.jit(
            named(_mapped(function, signature, mesh, alone, self._packs, out_axes), self.name),
            in_shardings=tuple(self.shardings),
            donate_argnums=[index for index in on_devices if self._positions[index] in donated],
        )

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        inputs = [leaves[position] for position in self._positions]
        return inputs + [group.join(leaves, self.local_replicas) for group in self._packs]

    def run(self, leaves: Sequence[Any]) -> Any:
        inputs = self.inputs(leaves)
        if not self._moves_inputs:
            try:  # Looking at every array's layout first would cost a third of the call.
                return self.jitted(*inputs).whole()
            except ValueError:
                if not any(map(_misplaced, inputs, self.shardings)):
                    raise
                self._moves_inputs = True
        return self.jitted(*jax.device_put(inputs, self.shardings)).whole()

    def lower(self) -> jax.stages.Lowered:
        return self.jitted.lower(*self.types)

    def _check_size(self) -> None:
        size, argument = self.signature.mapped_size(f"pmap({self.name})")
        if size == self.local_replicas:
            return
        advice = "To use fewer devices, pass devices=; for a batch of any size, use data_parallel."
        if size == self.total_replicas:
            advice = "Each trainer passes only its own part, which job().shard gives."
        raise ValueError(
            f"pmap({self.name}) takes one entry for each local replica, but "
            f"{self.signature.paths()[argument.position]} has {size} along axis {argument.axis}. The local "
            f"replica count is {self.local_replicas} and the total is {self.total_replicas}. {advice}"
        )


def _misplaced(array: Any, sharding: NamedSharding) -> bool:
    return isinstance(array, jax.Array) and getattr(array, "sharding", None) != sharding


def resized(shape: Sequence[int], axis: int | None, size: int) -> tuple[int, ...]:
    return tuple(size if index == axis else old for index, old in enumerate(shape))


def _mapped(
    function: Callable[[], Any],
    signature: Signature,
    mesh: Mesh,
    alone: Sequence[TracedLeaf],
    packs: Sequence[Pack],
    out_axes: Any,
) -> Callable[..., FlatResult]:
    in_axes = [argument.axis for argument in alone] + [group.axis for group in packs]

    def unpack(blocks: Sequence[jax.Array]) -> list[jax.Array]:
        values = {}
        for argument, block in zip(alone, blocks, strict=False):
            if argument.weak_type:  # An array put together from trainers' parts has lost this.
                block = convert_element_type_p.bind(
                    block, new_dtype=block.dtype, weak_type=True, sharding=None
                )
            values[argument.position] = block if argument.axis is None else block.squeeze(argument.axis)
        for group, row in zip(packs, blocks[len(alone) :], strict=True):
            values.update(zip([member.position for member in group.members], group.split(row), strict=True))
        return [values[argument.position] for argument in signature.arguments]

    def run(*inputs: jax.Array) -> FlatResult:
        results: list[tuple[ResultStructure, list[int | None]]] = []

        def call(blocks: Sequence[jax.Array]) -> list[jax.Array]:
            args, kwargs = signature.fill(unpack(blocks))
            whole = function()(*args, **kwargs)
            result = FlatResult.of(whole, traced=(*ARRAYS, *NUMBERS))
            axes = _result_axes(whole, result, out_axes)
            results.append((result.template, axes))
            return [
                jnp.asarray(array) if axis is None else jnp.expand_dims(array, 0)
                for array, axis in zip(result.arrays, axes, strict=True)
            ]

        def replica(*blocks: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            traced = jax.make_jaxpr(lambda: call(blocks))()
            outputs = run_in_order(widen(traced.jaxpr, COLLECTIVE_SUMS), traced.consts)
            # shard_map wants the layouts before it has seen the results, so the replicas' axis is first.
            pairs = list(zip(outputs, results[-1][1], strict=True))
            return [x for x, axis in pairs if axis is not None], [x for x, axis in pairs if axis is None]

        # With the checks off, a shared argument is each replica's own value, and so is its gradient.
        mapped, shared = map(
            iter,
            jax.shard_map(
                replica,
                mesh=mesh,
                in_specs=tuple(along(axis, mesh) for axis in in_axes),
                out_specs=(along(0, mesh), along(None, mesh)),
                check_vma=False,
            )(*inputs),
        )
        template, axes = results[-1]
        arrays = [next(shared) if axis is None else jnp.moveaxis(next(mapped), 0, axis) for axis in axes]
        layouts = [NamedSharding(mesh, along(axis, mesh)) for axis in axes]
        return FlatResult(jax.lax.with_sharding_constraint(arrays, layouts), template)

    return run


def _result_axes(whole: Any, result: FlatResult, out_axes: Any) -> list[int | None]:
    """Return where the replicas' axis goes in each array of the result."""
    axes = []
    leaves = zip(jax.tree.leaves_with_path(whole), broadcast_axes("out_axes", out_axes, whole), strict=True)
    for position, ((path, leaf), axis) in enumerate(leaves):
        if position in result.template.statics:
            continue
        rank = jnp.ndim(leaf) + 1
        if axis is not None and not -rank <= axis < rank:
            name = f"result{jax.tree_util.keystr(path)}"
            raise ValueError(f"out_axes is {axis} for {name}, which has shape {jnp.shape(leaf)}.")
        axes.append(None if axis is None else axis % rank)
    return axes
