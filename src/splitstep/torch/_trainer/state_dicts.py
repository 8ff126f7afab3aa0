"""`state_dict` and `load_state_dict` of the model and its optimizers, which move whole tables."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from splitstep._cluster.agreement import first_two_distinct
from splitstep._cluster.settings import trainer_name
from splitstep._engine.engine import Engine
from splitstep._engine.shards import ShardGroup
from splitstep._spec.arrays import ArraySpec
from splitstep._spec.messages import CollectiveOp
from splitstep.torch._trainer.deferred import DeferredTensor
from splitstep.torch._trainer.inventory import Inventory, params_of
from splitstep.torch._trainer.optimizers import BoundOptimizer
from splitstep.torch._trainer.start_values import PIECE_SIZE, Given
from splitstep.torch._trainer.tensors import Hook, ReadOnlyCopy, from_numpy, to_numpy, torch_dtype
from splitstep.torch._trainer.weight import TableHandle, TableWeight

LOAD = "load_state_dict"


class StateDicts:
    """The hooks that put what the shards hold into state dicts, and back."""

    def __init__(
        self,
        engine: Engine,
        inventory: Inventory,
        optimizers: Sequence[BoundOptimizer],
        pull_dense: Callable[[], None],
    ) -> None:
        self._engine, self._inventory, self._optimizers = engine, inventory, optimizers
        self._pull_dense = pull_dense

    def watch(self) -> list[Any]:
        """Registers the hooks, and returns their handles."""
        inventory, handles = self._inventory, []
        for module in {module for number in inventory.tables for module, _ in inventory.owners[number]}:
            handles.append(module.register_state_dict_post_hook(Hook(_fetch_tables)))
        if len(inventory.sharded) > len(inventory.tables):
            handles.append(inventory.model.register_load_state_dict_post_hook(Hook(self._send_dense)))
        for bound in self._optimizers:
            if bound.formats:
                optimizer = bound.optimizer
                handles.append(
                    optimizer.register_state_dict_post_hook(partial(self._fetch_state, bound), prepend=True)
                )
                handles.append(optimizer.register_load_state_dict_post_hook(partial(self._send_state, bound)))
        return handles

    def overwrite(self, table: TableHandle, values: Tensor) -> None:
        """`weight.copy_(values)`, which is how `load_state_dict` writes."""
        if isinstance(values, TableWeight):
            values = values.detach().clone()
        self._write({table.param: values}, table.array.path)

    def read_state(self, bound: BoundOptimizer) -> dict[int, dict[str, Any]]:
        """What `optimizer.state` would hold for each sharded param."""
        engine = self._engine
        numbers = [number for slots in bound.slots.values() for number in slots.values()]
        with engine.lock:
            engine.check()
            engine.refresh()
            arrays = dict(zip(numbers, map(from_numpy, engine.shards.read(numbers)), strict=True))
        return {
            param: bound.formats[param].unflatten({key: arrays[number] for key, number in slots.items()})
            for param, slots in bound.slots.items()
        }

    def _fetch_state(self, bound: BoundOptimizer, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        if bound.uses_shards:
            states, state = self.read_state(bound), packed["state"]
            for position, param in enumerate(params_of(optimizer)):
                if (number := self._inventory.number_of(param)) is not None and states.get(number):
                    state[position] = states[number]
            packed["state"] = dict(sorted(state.items()))

    def _send_state(self, bound: BoundOptimizer, optimizer: Optimizer) -> None:
        if bound.uses_shards:
            try:
                self._write(bound.flatten_sharded(), f"the state of {bound.name}")
            finally:
                bound.forget_sharded()

    def _send_dense(self, module: nn.Module, incompatible: Any) -> None:
        inventory = self._inventory
        self._write(
            {n: inventory.params[n] for n in inventory.sharded[len(inventory.tables) :]}, "the dense params"
        )
        self._pull_dense()

    def _write(self, values: Mapping[int, Tensor | float], what: str) -> None:
        """Sets arrays on the shards. All trainers call it together, with the same values."""
        engine, client = self._engine, self._engine.client
        checksum = 0
        for number, value in values.items():
            for _, piece in _pieces(value, engine.model.arrays[number]):  # It also checks their shapes.
                if client.trainers > 1:
                    checksum = zlib.crc32(
                        np.ascontiguousarray(to_numpy(piece)).reshape(-1).view(np.uint8).data, checksum
                    )
        with engine.lock:
            engine.check(LOAD)
            engine.hand_over()
            checksums = client.meet(CollectiveOp(LOAD, engine.number), checksum, client.timeout)
            if None in checksums:
                raise RuntimeError(
                    f"Every trainer must load {what}, but {trainer_name(checksums.index(None))} has joined "
                    "or left. Call join() on all of them first."
                )
            if others := first_two_distinct(checksums)[1:]:
                raise ValueError(
                    f"trainer-0 and {trainer_name(others[0][0])} are loading different values into {what}."
                )
            with engine.changing():
                engine.refresh()
                client.each(LOAD, lambda: write_arrays(engine.shards, values))


def write_arrays(shards: ShardGroup, values: Mapping[int, Tensor | float], over_zeros: bool = False) -> None:
    """Sets arrays on the shards in `shards.mine`, a piece at a time."""
    fills = {}
    for number, value in values.items() if shards.mine else ():
        spec = shards.layout.model.arrays[number]
        for start, piece in _pieces(value, spec):
            if piece.dim():
                shards.write_rows(number, start, to_numpy(piece))
            elif not over_zeros or piece.item():  # Memory that is never written costs nothing.
                fills[number] = to_numpy(piece)
    shards.fill(fills)


def _pieces(value: Tensor | float, spec: ArraySpec) -> Iterator[tuple[int, Tensor]]:
    """Ranges of an array's rows, each with the number of its first. A scalar stands for all of them."""
    dtype = torch_dtype(spec.dtype)
    if isinstance(value, DeferredTensor):
        if not isinstance(given := value.start_values, Given) or any(given.tensor.stride()):
            yield from ((start, piece.to(dtype)) for start, piece in given.pieces())
            return
        value = given.tensor[(0,) * given.tensor.dim()]
    tensor = (
        value.detach().to_dense()
        if isinstance(value, Tensor)
        else torch.tensor(value, dtype=dtype, device="cpu")
    )
    if not tensor.dim():
        yield 0, tensor.to(dtype)
        return
    tensor, step = tensor.expand(spec.shape), max(1, PIECE_SIZE // max(1, math.prod(spec.shape[1:])))
    for start in range(0, spec.rows, step):
        yield start, tensor[start : start + step].to(dtype)


def _fetch_tables(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, param in module._parameters.items():
        value = state.get(prefix + name)
        if isinstance(value, TableWeight) and id(value) != id(param):  # `keep_vars` gives the param itself.
            state[prefix + name] = ReadOnlyCopy.of(value.table.lookups.whole(value, "state_dict"))
