"""`state_dict` and `load_state_dict` of the model and its optimizers, which move whole tables."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from splitstep._spec.arrays import ArraySpec, NDArray
from splitstep._spec.keyed import SAMPLED_ROWS, KeyedRows, shard_of
from splitstep._spec.messages import CollectiveOp
from splitstep._tables.torch_rule import load_keyed
from splitstep.torch._trainer.deferred import DeferredTensor
from splitstep.torch._trainer.inventory import Inventory, params_of
from splitstep.torch._trainer.optimizers import BoundOptimizer, StateStandIn
from splitstep.torch._trainer.start_values import PIECE_SIZE, Given
from splitstep.torch._trainer.tensors import Hook, ReadOnlyCopy, from_numpy, to_numpy, torch_dtype
from splitstep.torch._trainer.weight import TableHandle, TableWeight

LOAD = "load_state_dict"
_KEYS, _VALUES = "keys", "values"


@dataclass(frozen=True)
class _Uncast:
    """Hides keys from `Optimizer.load_state_dict`, which would cast them to floats."""

    keys: Tensor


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
            if inventory.keyed:
                handles.append(module.register_load_state_dict_pre_hook(Hook(self._send_keyed)))
        if inventory.served:
            handles.append(inventory.model.register_load_state_dict_post_hook(Hook(self._send_dense)))
        for bound in self._optimizers:
            if bound.formats:
                optimizer = bound.optimizer
                bound.stand_ins = {param: self._stand_in(bound, param) for param in bound.formats}
                bound.forget_sharded()
                handles.append(
                    optimizer.register_state_dict_post_hook(partial(self._fetch_state, bound), prepend=True)
                )
                handles.append(optimizer.register_load_state_dict_pre_hook(_hide_keys))
                handles.append(optimizer.register_load_state_dict_post_hook(partial(self._send_state, bound)))
        return handles

    def overwrite(self, table: TableHandle, values: Tensor) -> None:
        """`weight.copy_(values)`, which is how `load_state_dict` writes."""
        if isinstance(values, TableWeight):
            values = values.detach().clone()
        self._write({table.param: values}, table.array.path)

    def read_state(self, bound: BoundOptimizer, only: int | None = None) -> dict[int, dict[str, Any]]:
        """What `optimizer.state` would hold for each sharded param, or for `only` one."""
        engine, wanted = self._engine, bound.slots if only is None else {only: bound.slots[only]}
        numbers = [number for slots in wanted.values() for number in slots.values()]
        with engine.lock:
            engine.check()
            engine.refresh()
            arrays = dict(zip(numbers, engine.shards.read(numbers), strict=True))
        states = {}
        for param, slots in wanted.items():
            own = {key: arrays[number] for key, number in slots.items()}
            keyed = {key: rows for key, rows in own.items() if isinstance(rows, KeyedRows)}
            own |= {key: rows.values for key, rows in keyed.items()}
            states[param] = bound.formats[param].unflatten({key: from_numpy(x) for key, x in own.items()})
            if states[param] and keyed:
                states[param][_KEYS] = from_numpy(keyed.popitem()[1].keys)
        return states

    def _stand_in(self, bound: BoundOptimizer, param: int) -> StateStandIn:
        path, specs = self._inventory.paths[param], bound.formats[param].specs
        return StateStandIn(path, specs, lambda: self.read_state(bound, param)[param])

    def _fetch_state(self, bound: BoundOptimizer, optimizer: Optimizer, packed: dict[str, Any]) -> None:
        packed["state"] = {k: own for k, own in packed["state"].items() if not isinstance(own, StateStandIn)}
        if bound.uses_shards:
            states, state = self.read_state(bound), packed["state"]
            for position, param in enumerate(params_of(optimizer)):
                if (number := self._inventory.number_of(param)) is not None and states.get(number):
                    state[position] = states[number]
            packed["state"] = dict(sorted(state.items()))

    def _send_state(self, bound: BoundOptimizer, optimizer: Optimizer) -> None:
        states = {n: optimizer.state.get(self._inventory.params[n], {}) for n in self._inventory.keyed}
        keys = {number: state.pop(_KEYS).keys for number, state in states.items() if _KEYS in state}
        try:
            if bound.uses_shards:
                self._write(bound.flatten_sharded(), f"the state of {bound.name}", keys)
        finally:
            bound.forget_sharded()

    def _send_keyed(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, param in module._parameters.items():
            names = [f"{prefix}{name}.{part}" for part in (_KEYS, _VALUES)]
            if isinstance(param, TableWeight) and param.table.keyed and all(n in state for n in names):
                (keys, values), table = map(state.pop, names), param.table
                self._write({table.param: values}, table.array.path, {table.param: keys})
                state[prefix + name] = param  # Copying a table to itself does nothing.

    def _send_dense(self, module: nn.Module, incompatible: Any) -> None:
        inventory = self._inventory
        self._write({n: inventory.params[n] for n in inventory.served}, "the dense params")
        self._pull_dense()

    def _write(
        self, values: Mapping[int, Tensor | float], what: str, keys: Mapping[int, Tensor] | None = None
    ) -> None:
        """Sets arrays on the shards. All trainers call it together, with the same values.

        `keys` are by keyed table. Without them, row i is that of key i.
        """
        engine, client, model = self._engine, self._engine.client, self._engine.model
        numbered = {number: value for number, value in values.items() if number not in model.keyed_by}
        keyed = {
            param: _sorted_by_key(columns, (keys or {}).get(param), model.arrays)
            for param in model.keyed
            if (columns := {n: values[n] for n in model.columns(param) if n in values})
        }
        checksum = 0
        for array in itertools.chain(
            (
                to_numpy(piece)
                for n, value in numbered.items()
                for _, piece in _pieces(value, model.arrays[n])
            ),
            (array for own_keys, rows in keyed.values() for array in (own_keys, *rows.values())),
        ):  # With one trainer too, since that checks their shapes.
            if client.trainers > 1:
                checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)

        def write() -> None:
            write_arrays(engine.shards, numbered)
            for param, (own_keys, rows) in keyed.items():
                _write_keyed(engine.shards, param, own_keys, rows)

        def perform(checksums: list[int | None]) -> None:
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
                client.each(LOAD, write)

        with engine.lock:
            engine.check(LOAD)
            engine.hand_over()
            op = CollectiveOp(LOAD, engine.number, overwrites=True)
            client.together(op, checksum, perform, engine.checkpoints.mark)


def write_arrays(shards: ShardGroup, values: Mapping[int, Tensor | float], over_zeros: bool = False) -> None:
    """Sets arrays on the shards in `shards.mine`, a piece at a time. Keyed ones get their first rows."""
    fills = {}
    for number, value in values.items() if shards.mine else ():
        spec = shards.layout.model.arrays[number]
        rows = SAMPLED_ROWS if number in shards.layout.model.keyed_by else spec.rows
        for start, piece in _pieces(value, spec):
            if piece.dim():
                shards.write_rows(number, start, to_numpy(piece[: rows - start]))
                if start + len(piece) >= rows:
                    break
            elif not over_zeros or piece.item():  # Memory that is never written costs nothing.
                fills[number] = to_numpy(piece)
    shards.fill(fills)


def _sorted_by_key(
    columns: Mapping[int, Tensor | float], keys: Tensor | None, specs: Sequence[ArraySpec]
) -> tuple[NDArray, dict[int, NDArray]]:
    """Checks the arrays that are to be loaded into a keyed table. A number stands for no rows."""
    rows = {
        n: to_numpy(x).astype(specs[n].dtype, copy=False)
        if isinstance(x, Tensor)
        else np.empty((0, *specs[n].shape[1:]), specs[n].dtype)
        for n, x in columns.items()
    }
    first = next(iter(rows))
    given = np.arange(len(rows[first])) if keys is None else to_numpy(keys)
    if given.dtype not in (np.int64, np.uint64) or given.ndim != 1:
        raise ValueError(f"The keys for {specs[first].path} must be a vector of int64, not of {given.dtype}.")
    distinct, order = np.unique(given.view(np.int64), return_index=True)
    for number, values in rows.items():
        if len(distinct) < len(given) or values.shape != (len(given), *specs[number].shape[1:]):
            raise ValueError(
                f"{specs[number].path} needs a row of shape {list(specs[number].shape[1:])} for each of "
                f"{len(distinct):,} distinct keys, and was given {list(values.shape)}."
            )
    return distinct, {number: values[order] for number, values in rows.items()}


def _write_keyed(shards: ShardGroup, param: int, keys: NDArray, rows: Mapping[int, NDArray]) -> None:
    holders = shards.layout.places[param]
    stripes = shard_of(keys, len(holders))
    for stripe, shard in enumerate(holders):
        if shard in shards.mine:
            own = {number: values[stripes == stripe] for number, values in rows.items()}
            shards.run({shard: partial(load_keyed, param=param, keys=keys[stripes == stripe], rows=own)})


def _hide_keys(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    params, states = params_of(optimizer), dict(packed["state"])
    positions = (position for group in packed["param_groups"] for position in group["params"])
    for position, param in zip(positions, params, strict=False):
        if _KEYS in (state := states.get(position, {})) and isinstance(param, TableWeight):
            states[position] = {**state, _KEYS: _Uncast(state[_KEYS])}
    return {**packed, "state": states}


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
            table, path = value.table, prefix + name
            if not table.keyed:
                state[path] = ReadOnlyCopy.of(from_numpy(table.lookups.read(table)))
                continue
            del state[path]
            for part, array in zip((_KEYS, _VALUES), table.lookups.read(table), strict=True):
                state[f"{path}.{part}"] = ReadOnlyCopy.of(from_numpy(array))
