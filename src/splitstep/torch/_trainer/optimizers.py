"""What the user's optimizers keep on the shards, and how that maps to their own `state`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from splitstep._spec.arrays import ArraySpec
from splitstep._spec.model import Home, ModelSpec
from splitstep._tables.torch_optim import LOWERINGS, Settings
from splitstep._tables.torch_rule import STEP, LoweredOptimizer, ShardOptimizer
from splitstep._tables.untouched import zero_gradient_step
from splitstep._tables.updates import Untouched
from splitstep.torch._trainer.foreign import ForeignOptimizer, ForeignState, pickled_attributes
from splitstep.torch._trainer.inventory import Inventory
from splitstep.torch._trainer.tensors import (
    Function,
    Placeholder,
    as_plain_tensors,
    conversion,
    name_of,
    torch_dtype,
)

State = dict[str, Any]  # `optimizer.state[param]`
Group = dict[str, Any]
# By exact class: a subclass may do anything.
_LOWERED = {getattr(optim, name): name for name in LOWERINGS}


class StateFormat(Protocol):
    """One optimizer's state for one param, as a fixed set of arrays.

    Attributes:
        specs: By key. Their paths are the keys too.
    """

    specs: Mapping[str, ArraySpec]

    def flatten(self, state: State) -> Mapping[str, Tensor | float]:
        """A value for each of `specs`. A number stands for an array that is filled with it."""

    def unflatten(self, arrays: Mapping[str, Tensor]) -> State: ...


class LoweredState:
    """The `StateFormat` of an optimizer that has a row program."""

    def __init__(self, optimizer: Optimizer, group: Group, param: ArraySpec) -> None:
        self._name = _LOWERED[type(optimizer)]
        self._fill = optimizer.defaults.get("initial_accumulator_value", 0)
        self._slots = LOWERINGS[self._name](settings_of(group), 1).slots
        self.specs: Mapping[str, ArraySpec] = {
            STEP: ArraySpec(STEP, (), np.dtype(np.int64)),
            **{key: ArraySpec(key, param.shape, param.dtype) for key in self._slots},
        }

    def flatten(self, state: State) -> Mapping[str, Tensor | float]:
        given = {key: state[key] for key in self._slots if state.get(key) is not None}
        return dict.fromkeys(self._slots, self._fill) | given | {STEP: int(state.get(STEP, bool(given)))}

    def unflatten(self, arrays: Mapping[str, Tensor]) -> State:
        step, slots = int(arrays[STEP]), {key: arrays[key] for key in self._slots}
        if not step and self._name != "Adagrad":
            return {}
        if self._name == "SGD":
            return slots
        dtype = torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
        return {STEP: step if self._name == "SparseAdam" else torch.tensor(step, dtype=dtype), **slots}


class _SlotStandIn(Placeholder):
    """A value of a `StateStandIn`. It allows only moving, which Lightning does to all state."""

    state: "StateStandIn"

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        slot = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, cls))
        with as_plain_tensors():
            if name in ("device", "is_cuda", "is_cpu", "__hash__"):
                return func(*args, **kwargs)
            if (
                name in ("to", "cpu", "cuda")
                and args[0] is slot
                and conversion(name, args, kwargs)[1] is slot.dtype
            ):
                return slot
        slot.state.refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return "<on the shards>"


class StateStandIn(State):
    """`optimizer.state[param]` of a sharded param. It refuses reads and edits, and a copy of it is real."""

    def __init__(self, path: str, specs: Mapping[str, ArraySpec], read: Callable[[], State]) -> None:
        self.path, self.read = path, read
        self._slots = {key: _SlotStandIn.shaped((), torch_dtype(spec.dtype)) for key, spec in specs.items()}
        for slot in self._slots.values():
            slot.state = self

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"The optimizer's state for {self.path} is on the shards, not in optimizer.state. Read it with "
            "optimizer.state_dict(), and change or reset it with optimizer.load_state_dict()."
        )

    __contains__ = __delitem__ = __getitem__ = __ior__ = refuse
    clear = copy = get = pop = popitem = setdefault = update = refuse

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self._slots or value is not self._slots[key]:
            self.refuse()

    def __iter__(self) -> Iterator[str]:
        return iter(self._slots)

    def keys(self) -> Any:
        return self._slots.keys()

    def values(self) -> Any:
        return self._slots.values()

    def items(self) -> Any:
        return self._slots.items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self.read(),)


class BoundOptimizer:
    """One of the user's optimizers, and its arrays on the shards.

    Attributes:
        lowered: The name of its row program, if it has one.
        formats: By sharded param.
        slots: By sharded param and key, the number of each array of state, once `model_spec` has run.
        stand_ins: By sharded param.
    """

    def __init__(self, index: int, optimizer: Optimizer, inventory: Inventory, lazy: frozenset[int]) -> None:
        self.index, self.optimizer = index, optimizer
        self.lowered = _LOWERED.get(type(optimizer))
        self.uses_shards = True
        self.name = type(optimizer).__name__
        self.formats: dict[int, StateFormat] = {}
        self.slots: dict[int, dict[str, int]] = {}
        self.stand_ins: dict[int, StateStandIn] = {}
        self._inventory = inventory
        self._lazy = frozenset(inventory.tables) if self.lowered == "SparseAdam" else lazy
        self._foreign: dict[int, ForeignState] = {}
        if isinstance(optimizer, optim.LBFGS):
            raise TypeError(
                "LBFGS decides its step from the loss, which each trainer sees only a part of, and it "
                "writes to all params at once. Use another optimizer."
            )
        for group in optimizer.param_groups:
            for param in self._sharded_in(group):
                spec, is_table = inventory.spec(param), param in inventory.tables
                if group.get("differentiable"):
                    raise ValueError(
                        f"The update of {spec.path} is made on a shard, so it cannot be differentiable."
                    )
                if self.lowered:
                    self.formats[param] = LoweredState(optimizer, group, spec)
                else:
                    self.formats[param] = self._foreign[param] = ForeignState(
                        optimizer, group, spec, is_table, param in inventory.keyed
                    )

    def on_shards(self) -> ShardOptimizer:
        if self.lowered or not self._foreign:
            return LoweredOptimizer(self.lowered or "", self.slots, self._lazy)
        return ForeignOptimizer(type(self.optimizer), self.slots, self._foreign, self._lazy)

    @contextlib.contextmanager
    def without_shards(self) -> Iterator[None]:
        """Within it, `state_dict` and `load_state_dict` know only of what the optimizer itself holds."""
        self.uses_shards = False
        try:
            yield
        finally:
            self.uses_shards = True

    def flatten_sharded(self) -> dict[int, Tensor | float]:
        """By number, the arrays that the shards would hold for what is now in `optimizer.state`."""
        values: dict[int, Tensor | float] = {}
        for param, form in self.formats.items():
            state = self.optimizer.state.get(self._inventory.params[param], {})
            values |= {self.slots[param][key]: value for key, value in form.flatten(state).items()}
        return values

    def forget_sharded(self) -> None:
        """Puts the stand-ins into `optimizer.state`."""
        for param, stand_in in self.stand_ins.items():
            self.optimizer.state[self._inventory.params[param]] = stand_in

    def drop_stand_ins(self) -> list[StateStandIn]:
        """Takes the stand-ins out of `optimizer.state`, and returns those that the script had removed."""
        state, params = self.optimizer.state, self._inventory.params
        return [x for n, x in self.stand_ins.items() if type(state.pop(params[n], None)) is not StateStandIn]

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Keeps the stand-ins out of the optimizer's way. A reset that missed the shards is an error."""
        try:
            for stand_in in self.drop_stand_ins():
                stand_in.refuse()
            yield
        finally:
            self.forget_sharded()

    def groups_to_step(self) -> tuple[Sequence[tuple[Settings, list[int]]], bytes]:
        """The `groups` and `attributes` of an `OptimizerStep`, or an error if the shards cannot make it."""
        groups, own, params = [], [], self._inventory.params
        for group in self.optimizer.param_groups:
            if stepped := [param for param in self._sharded_in(group) if params[param].grad is not None]:
                settings = settings_of(group)
                needed = LOWERINGS[self.lowered](settings, 1).slots if self.lowered else ()
                for param in stepped:
                    self._require_slots(param, needed)
                groups.append((settings, stepped))
                own.append(group)
        return groups, pickled_attributes(self.optimizer, own) if groups and not self.lowered else b""

    def cost(self, param: int) -> str:
        """What an update of a table costs, for the plan."""
        if param in self._lazy:
            return "lazy: only the rows touched are updated"
        if not self.lowered:
            return f"an update costs all its rows, since {self.name} runs as itself, in PyTorch"
        group = next(group for group in self.optimizer.param_groups if param in self._sharded_in(group))
        program, slots, _ = LOWERINGS[self.lowered](settings_of(group), 2)
        step = zero_gradient_step(program, [self._inventory.spec(param).dtype] * (1 + len(slots)))
        if step.untouched is Untouched.SWEEP:
            with_l2 = (
                group.get("weight_decay")
                and self.lowered != "SGD"
                and not group.get("decoupled_weight_decay")
            )
            why = f"{self.name} adds weight_decay to every row's gradient" if with_l2 else step.reason
            return f"an update costs all its rows, since {why}"
        return "an update costs the rows touched"

    def _sharded_in(self, group: Group) -> list[int]:
        numbers = map(self._inventory.number_of, group["params"])
        return [number for number in numbers if number is not None and number in self._inventory.sharded]

    def _require_slots(self, param: int, needed: Sequence[str]) -> None:
        path = self._inventory.paths[param]
        if self.lowered == "SparseAdam" and param not in self._inventory.tables:
            raise RuntimeError(f"SparseAdam updates rows, and {path} is no table. `tables=` can make it one.")
        if param not in self.slots:
            raise RuntimeError(
                f"{path} was added to {self.name} after ss.torch.Trainer was constructed, so the shards have "
                "no state for it. Give it to the optimizer from the start, and freeze it with "
                "requires_grad_(False)."
            )
        for key in needed:
            if key not in self.slots[param]:
                raise RuntimeError(
                    f"{self.name} now needs {key} for {path}, which its settings did not when "
                    "ss.torch.Trainer was constructed. Turn momentum or amsgrad on from the start."
                )


def model_spec(inventory: Inventory, optimizers: Sequence[BoundOptimizer]) -> ModelSpec:
    """Numbers the arrays that the shards hold, and fills each optimizer's `slots`."""
    params = tuple(map(inventory.spec, inventory.sharded))
    arrays: list[ArraySpec] = []
    homes = []
    for bound in optimizers:
        for param, form in bound.formats.items():
            bound.slots[param] = {key: len(params) + len(arrays) + i for i, key in enumerate(form.specs)}
            is_table = param in inventory.tables
            for key, spec in form.specs.items():
                arrays.append(
                    ArraySpec(state_path(bound.index, params[param].path, key), spec.shape, spec.dtype)
                )
                homes.append(
                    Home(None if is_table and not spec.shape else param, is_table and bool(spec.shape))
                )
    name = type(inventory.model).__name__
    for param in inventory.keyed:
        if sum(param in bound.formats for bound in optimizers) > 1:
            raise ValueError(
                f"The keyed table {params[param].path} has several optimizers, each of whose steps would "
                "count its keys. Give it to one."
            )
    return ModelSpec(name, params, tuple(arrays), tuple(homes), frozenset(inventory.tables), inventory.keyed)


def state_path(optimizer: int, param: str, key: str) -> str:
    """The path of an array of optimizer state, wherever it is held."""
    return f"{optimizer}.{param}.{key}"


def settings_of(group: Group) -> dict[str, Any]:
    """A param group less its params, in values that need no PyTorch."""
    return {key: _plain(value) for key, value in group.items() if key not in ("params", "param_names")}


def _plain(value: Any) -> Any:
    if value is None or type(value) in (float, bool, int, str):
        return value
    if isinstance(value, Tensor | np.generic | np.ndarray):
        return value.tolist() if value.shape != (1,) else value.item()
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, int | float) else type(value).__name__
