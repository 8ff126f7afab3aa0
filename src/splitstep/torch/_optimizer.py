"""An optimizer for parameters on several workers."""

import copy
import inspect
import math
import numbers
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._calls import call_all
from ._contexts import contexts, inside
from ._rref import RRef
from ._sparse_adagrad import update_tables

__all__ = ["DistributedOptimizer"]

# Optimizers read `.grad`, and those of several trainers may share a parameter.
_stepping = threading.Lock()


class DistributedOptimizer:
    """Makes `optimizer_class(parameters, *args, **kwargs)` on each worker that owns some of `params_rref`.

    An optimizer that needs a closure (LBFGS) couples all parameters. It is made here instead, on copies.
    """

    def __init__(
        self, optimizer_class: Callable[..., Any], params_rref: Iterable[RRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        rrefs = list(params_rref)
        places: dict[str, list[int]] = {}
        for index, rref in enumerate(rrefs):
            if not isinstance(rref, RRef):
                raise TypeError(
                    f"params_rref must hold RRefs, but item {index} is a {type(rref).__name__}. "
                    "Write RRef(parameter) for a local one."
                )
            places.setdefault(rref.owner_name(), []).append(index)
        self._count = len(rrefs)
        self._indices = list(places.values())  # For each owner, its parameters' places in `params_rref`.
        coupled = _needs_closure(optimizer_class)
        constructor = None if coupled else (optimizer_class, args, kwargs)
        self.remote_optimizers: list[RRef[_LocalOptimizer]] = call_all(
            [
                (owner, _make_local, ([rrefs[i] for i in indices], constructor))
                for owner, indices in places.items()
            ]
        )
        self._coupled: Any = None
        if coupled:
            self._copies = self._gather(_LocalOptimizer.values)
            self._coupled = optimizer_class(self._copies, *args, **kwargs)

    def step(self, context_id: int, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """Update the parameters from their gradients in a context. Steps on one worker take turns.

        `closure` computes the loss, calls `autograd.backward` in that context, and returns the loss.
        """
        with inside(contexts().find(context_id)):
            if self._coupled is not None:
                return self._step_coupled(context_id, closure)
            loss = None if closure is None else closure()
            self._on_owners(_LocalOptimizer.step, [context_id] * len(self._indices))
        return loss

    def set_lr(self, lr: float | Tensor) -> None:
        """Set the learning rate of later steps, on every worker."""
        if not isinstance(lr, numbers.Real | Tensor):
            raise TypeError(f"The learning rate must be a number, but got {lr!r}.")
        if not 0 <= (rate := float(lr)) < math.inf:
            raise ValueError(f"The learning rate must be finite and not negative, but got {lr!r}.")
        if self._coupled is not None:
            _set_lr(self._coupled, rate)
        else:
            self._on_owners(_LocalOptimizer.set_lr, [rate] * len(self._indices))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy, on the host, of the state that one optimizer over `params_rref` would have."""
        if self._coupled is not None:
            return copy.deepcopy(dict(self._coupled.state_dict()))
        parts = self._on_owners(_LocalOptimizer.state_dict)
        state = {
            indices[local]: value
            for indices, part in zip(self._indices, parts, strict=True)
            for local, value in part["state"].items()
        }
        groups = [_only_group(part) | {"params": list(range(self._count))} for part in parts[:1]]
        return {"state": dict(sorted(state.items())), "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load the state of this or of a local optimizer, wherever the parameters were when it was saved."""
        group, state = _only_group(state_dict), state_dict["state"]
        keys = group["params"]
        if len(keys) != self._count:
            raise ValueError(f"The state is for {len(keys)} parameters, but the optimizer has {self._count}.")
        if self._coupled is not None:
            self._coupled.load_state_dict(copy.deepcopy(state_dict))
            return
        parts = [
            {
                "state": {local: state[keys[i]] for local, i in enumerate(indices) if keys[i] in state},
                "param_groups": [group | {"params": list(range(len(indices)))}],
            }
            for indices in self._indices
        ]
        self._on_owners(_LocalOptimizer.load_state_dict, tree_map_only(Tensor, Tensor.cpu, parts))

    def _step_coupled(self, context_id: int, closure: Callable[[], Tensor] | None) -> Tensor:
        if closure is None:
            raise TypeError(
                f"{type(self._coupled).__name__} needs a closure: call step(context_id, closure)."
            )
        ids = [context_id] * len(self._indices)

        def publish() -> None:
            self._on_owners(
                _LocalOptimizer.assign, [[self._copies[i] for i in indices] for indices in self._indices]
            )

        def evaluate() -> Tensor:
            publish()
            self._on_owners(_LocalOptimizer.clear_gradients, ids)
            loss = closure()
            for local, gradient in zip(
                self._copies, self._gather(_LocalOptimizer.gradients, ids), strict=True
            ):
                local.grad = gradient
            return loss

        for local, value in zip(self._copies, self._gather(_LocalOptimizer.values), strict=True):
            local.copy_(value)
        loss: Tensor = self._coupled.step(evaluate)
        publish()
        return loss

    def _on_owners(self, method: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        """Call a method of every worker's optimizer, each with its own argument if there are any."""
        return call_all(
            [
                (
                    part.owner(),
                    _call_local,
                    (part, method, *(() if arguments is None else (arguments[index],))),
                )
                for index, part in enumerate(self.remote_optimizers)
            ]
        )

    def _gather(self, method: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        """Call a method of every worker's optimizer, and return its results in the order of `params_rref`."""
        found: dict[int, Any] = {}
        for indices, results in zip(self._indices, self._on_owners(method, arguments), strict=True):
            found.update(zip(indices, results, strict=True))
        return [found[index] for index in range(self._count)]


class _LocalOptimizer:
    """The parameters that one worker owns, and their optimizer."""

    optimizer: torch.optim.Optimizer

    def __init__(self, parameters: list[Tensor]) -> None:
        # PyTorch accepts tensors that are no leaves, which get no gradient. `torch.optim` does not.
        self.parameters = [parameter if parameter.is_leaf else parameter.detach() for parameter in parameters]

    def step(self, context_id: int) -> None:
        gradients = contexts().find(context_id).gradients
        own = [parameter.grad for parameter in self.parameters]
        try:
            for parameter in self.parameters:
                parameter.grad = gradients.get(parameter)
            update_tables(self.optimizer)
            self.optimizer.step()
        finally:
            for parameter, gradient in zip(self.parameters, own, strict=True):
                parameter.grad = gradient

    def set_lr(self, lr: float) -> None:
        _set_lr(self.optimizer, lr)

    def state_dict(self) -> Any:
        return tree_map_only(Tensor, _host_copy, self.optimizer.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def values(self) -> list[Tensor]:
        return [_host_copy(parameter) for parameter in self.parameters]

    def assign(self, values: list[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.detach().copy_(value)

    def gradients(self, context_id: int) -> list[Tensor | None]:
        gradients = contexts().find(context_id).gradients
        return [
            gradients[parameter].cpu() if parameter in gradients else None for parameter in self.parameters
        ]

    def clear_gradients(self, context_id: int) -> None:
        for parameter in self.parameters:
            contexts().find(context_id).gradients.pop(parameter, None)


def _make_local(rrefs: list[RRef[Tensor]], constructor: Any) -> RRef[_LocalOptimizer]:
    part = _LocalOptimizer([rref.local_value() for rref in rrefs])
    if constructor is not None:
        optimizer_class, args, kwargs = constructor
        part.optimizer = optimizer_class(part.parameters, *args, **kwargs)
    return RRef(part)


def _call_local(part: RRef[_LocalOptimizer], method: Callable[..., Any], *args: Any) -> Any:
    with _stepping:
        return method(part.local_value(), *args)


def _set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group.get("lr"), Tensor):  # A fused or captured step reads it where it is.
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


def _needs_closure(optimizer_class: Any) -> bool:
    if not isinstance(optimizer_class, type) or not issubclass(optimizer_class, torch.optim.Optimizer):
        return False
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def _only_group(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    groups = state_dict["param_groups"]
    if len(groups) != 1:
        raise ValueError(f"A DistributedOptimizer has one parameter group, but the state has {len(groups)}.")
    return {key: value for key, value in groups[0].items() if key != "param_names"}


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
