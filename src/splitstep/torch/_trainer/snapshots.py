"""What a trainer holds in the script's own objects, as JSON and named arrays: for checkpoints, and for peers.

Dense params and the state of the stock optimizers have the names that they would have on the shards, so a
checkpoint resumes under any strategy.
"""

import base64
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from splitstep._checkpoint import CheckpointReader, MismatchError
from splitstep._spec.arrays import ArraySpec, NDArray
from splitstep.torch._trainer.encoding import decode, encode
from splitstep.torch._trainer.inventory import Inventory, params_of, spec_of
from splitstep.torch._trainer.optimizers import BoundOptimizer, LoweredState, state_path
from splitstep.torch._trainer.tensors import from_numpy, to_numpy

Name = tuple[str, str]  # A part and a path.
Json = dict[str, Any]
_PARAMS, _OPT_STATE = "params", "opt_state"


class Snapshots:
    """Reads and writes the dense params, optimizers, schedulers and generators of one trainer."""

    def __init__(
        self, inventory: Inventory, optimizers: Sequence[BoundOptimizer], schedulers: Sequence[Any], rank: int
    ) -> None:
        self._inventory, self._optimizers, self._schedulers, self._rank = (
            inventory,
            optimizers,
            schedulers,
            rank,
        )
        self._own = range(len(inventory.sharded), len(inventory.params))
        self._generators: dict[str, bytes] | None = None
        self._with_extra_state = {
            path: module
            for path, module in inventory.model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def note_generators(self) -> None:
        """Keeps the generators' state for the next save, which may come after the next batch was drawn."""
        self._generators = generator_states()

    @contextlib.contextmanager
    def present_generators(self) -> Iterator[None]:
        """Within it, a save holds the generators' state as it is now."""
        noted, self._generators = self._generators, None
        try:
            yield
        finally:
            self._generators = noted

    def generators(self) -> Json:
        """The generators' state for a save."""
        states = self._generators or generator_states()
        return {"generators": {name: base64.b64encode(state).decode() for name, state in states.items()}}

    def describe(self) -> list[str]:
        """The optimizers and schedulers, which a checkpoint must have been saved with."""
        sizes = [
            [len(group["params"]) for group in bound.optimizer.param_groups] for bound in self._optimizers
        ]
        return [
            *(
                f"{bound.name} with groups of {own} params"
                for bound, own in zip(self._optimizers, sizes, strict=True)
            ),
            *(type(scheduler).__name__ for scheduler in self._schedulers),
        ]

    def tensors(self) -> list[Tensor]:
        """The dense params, and what the optimizers have for them so far."""
        params = [self._inventory.params[number] for number in self._own]
        states = [bound.optimizer.state.get(param, {}) for bound in self._optimizers for param in params]
        values = [*params, *(value for state in states for value in state.values())]
        return [value for value in values if isinstance(value, Tensor) and not value.is_sparse]

    def capture(self) -> tuple[Json, dict[Name, NDArray]]:
        named: dict[str, NDArray] = {}  # Those that the JSON names.
        arrays = self._dense_params()
        optimizers = []
        for bound in self._optimizers:
            packed, states = self._unpack(bound)
            for path, (form, state) in self._lowered(bound, states).items():
                arrays |= _flattened(bound, path, form, state)
                del states[path]
            attributes = {k: v for k, v in vars(bound.optimizer).items() if type(v) in (int, float)}
            parts = {"state": states, "rest": packed, "attributes": attributes}
            optimizers.append({name: encode(part, str(bound.index), named) for name, part in parts.items()})
        extra_states = {path: module.get_extra_state() for path, module in self._with_extra_state.items()}
        data = {
            "framework": "torch",
            "objects": self.describe(),
            "optimizers": optimizers,
            "schedulers": encode(
                [scheduler.state_dict() for scheduler in self._schedulers], "schedulers", named
            ),
            "extra_states": encode(extra_states, "extra_states", named),
            "arrays": list(named),
        }
        return data, arrays | {(_OPT_STATE, path): array.copy() for path, array in named.items()}

    def adopt(self, data: Json, arrays: Mapping[Name, NDArray]) -> None:
        """Writes captured values back into the script's own objects."""

        def decoded(value: Any) -> Any:
            return decode(value, lambda path: arrays[_OPT_STATE, path].copy())

        self._set_dense_params(arrays)
        for bound, saved in zip(self._optimizers, data["optimizers"], strict=False):
            self._pack(bound, decoded(saved["rest"]), decoded(saved["state"]), arrays)
            vars(bound.optimizer).update(decoded(saved["attributes"]))
        for scheduler, state in zip(self._schedulers, decoded(data["schedulers"]), strict=False):
            scheduler.load_state_dict(state)
        for path, state in decoded(data["extra_states"]).items():
            self._with_extra_state[path].set_extra_state(state)

    def expects(self, saved: CheckpointReader) -> list[tuple[str, str, tuple[int, ...], Any]]:
        """The arrays that a checkpoint must have besides those of the shards."""
        data, objects = saved.manifest.frontend, self.describe()
        if data.get("framework") != "torch" or (objects and data["objects"] != objects):
            found = ", ".join(data.get("objects", ["JAX"])) or "no optimizer"
            raise MismatchError(
                f"The checkpoint {saved.path} was saved with {found}, and this Trainer has "
                f"{', '.join(objects) or 'a PyTorch model'}. To take only its params, use start_from=PATH."
            )
        wanted = [(_PARAMS, s.path, s.shape, s.dtype) for s in map(self._inventory.spec, self._own)]
        named, paths = set(data["arrays"]), self._inventory.paths
        owners = {state_path(b.index, paths[n], "") for b in self._optimizers if b.lowered for n in self._own}
        for entry in saved.entries(_OPT_STATE):
            if not objects or entry.path in named or entry.path[: entry.path.rfind(".") + 1] in owners:
                wanted.append((_OPT_STATE, entry.path, entry.shape, entry.dtype))
        return wanted

    def restore(self, saved: CheckpointReader) -> None:
        wanted = [saved.entry(part, path) for part, path, *_ in self.expects(saved)]
        named = saved.manifest.frontend["arrays"]
        entries = [e for e in wanted if self._optimizers or e.part == _PARAMS or e.path in named]
        arrays = {entry: np.empty(entry.shape, entry.dtype) for entry in entries}
        saved.read_into((entry, range(entry.rows), out) for entry, out in arrays.items())
        self.adopt(saved.manifest.frontend, {(entry.part, entry.path): out for entry, out in arrays.items()})
        if self._rank < len(trainers := saved.manifest.trainer_data):
            texts = trainers[self._rank]["generators"]
            set_generator_states({name: base64.b64decode(text) for name, text in texts.items()})
        self.note_generators()

    def warm_arrays(self) -> dict[Name, NDArray]:
        arrays = self._dense_params()
        for bound in self._optimizers:
            for path, (form, state) in self._lowered(bound, self._unpack(bound)[1]).items():
                arrays |= _flattened(bound, path, form, state)
        return arrays

    def warm_started(self, arrays: Mapping[Name, NDArray]) -> None:
        self._set_dense_params(arrays)
        for bound in self._optimizers:
            packed, states = self._unpack(bound)
            lowered = self._lowered(bound, states)
            self._pack(
                bound, packed, {path: own for path, own in states.items() if path not in lowered}, arrays
            )

    def _dense_params(self) -> dict[Name, NDArray]:
        paths, params = self._inventory.paths, self._inventory.params
        return {(_PARAMS, paths[number]): to_numpy(params[number]).copy() for number in self._own}

    def _set_dense_params(self, arrays: Mapping[Name, NDArray]) -> None:
        paths, params = self._inventory.paths, self._inventory.params
        for number in self._own:  # Unseen by autograd, since a replacement does this inside a `backward`.
            params[number].data.copy_(from_numpy(arrays[_PARAMS, paths[number]]))

    def _held(self, bound: BoundOptimizer) -> dict[str, tuple[int, int, Tensor]]:
        """By path, an optimizer's params that no shard holds: each one's position, group and tensor."""
        groups = [index for index, group in enumerate(bound.optimizer.param_groups) for _ in group["params"]]
        held = {}
        for position, param in enumerate(params_of(bound.optimizer)):
            if (number := self._inventory.number_of(param)) is None:
                raise RuntimeError(
                    f"{bound.name} has a param that was made after ss.torch.Trainer was constructed."
                )
            if number in self._own:
                held[self._inventory.paths[number]] = position, groups[position], param
        return held

    def _unpack(self, bound: BoundOptimizer) -> tuple[dict[str, Any], dict[str, Any]]:
        """An optimizer's `state_dict` less its "state", and that by path."""
        with bound.without_shards():
            packed = dict(bound.optimizer.state_dict())
        state = packed.pop("state")
        return packed, {path: state.get(position, {}) for path, (position, *_) in self._held(bound).items()}

    def _pack(
        self,
        bound: BoundOptimizer,
        packed: dict[str, Any],
        states: dict[str, Any],
        arrays: Mapping[Name, NDArray],
    ) -> None:
        """Joins an optimizer's `state_dict` and its state by path. What `states` lacks is in `arrays`."""
        state = {}
        for path, (position, group, param) in self._held(bound).items():
            own = states.get(path)
            if bound.lowered and own is None:
                form = LoweredState(bound.optimizer, packed["param_groups"][group], spec_of(path, param))
                own = form.unflatten(
                    {
                        key: from_numpy(arrays[_OPT_STATE, state_path(bound.index, path, key)].copy())
                        for key in form.specs
                    }
                )
            if own:
                state[position] = own
        with bound.without_shards():
            bound.optimizer.load_state_dict({**packed, "state": state})
        # That has cast the state to its param's dtype, which an unbroken run would not have done.
        params = params_of(bound.optimizer)
        for position, own in state.items():
            loaded = bound.optimizer.state[params[position]]
            for key, value in own.items():
                if isinstance(value, Tensor) and value.dtype != loaded[key].dtype:
                    loaded[key] = value.to(loaded[key].device)

    def _lowered(self, bound: BoundOptimizer, states: dict[str, Any]) -> dict[str, tuple[LoweredState, Any]]:
        """Those of `states` that a shard could hold, each with its format."""
        found = {}
        for path, (_, group, param) in self._held(bound).items() if bound.lowered else ():
            form = LoweredState(bound.optimizer, bound.optimizer.param_groups[group], spec_of(path, param))
            if states[path].keys() <= form.specs.keys():
                found[path] = form, states[path]
        return found


def _flattened(bound: BoundOptimizer, path: str, form: LoweredState, state: Any) -> dict[Name, NDArray]:
    values = form.flatten(state)
    return {
        (_OPT_STATE, state_path(bound.index, path, key)): _filled(spec, values[key])
        for key, spec in form.specs.items()
    }


def _filled(spec: ArraySpec, value: Tensor | float) -> NDArray:
    return np.full(spec.shape, to_numpy(value) if isinstance(value, Tensor) else value, spec.dtype)


def generator_states() -> dict[str, bytes]:
    states = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return {name: state.numpy().tobytes() for name, state in states.items()}


def set_generator_states(states: Mapping[str, bytes]) -> None:
    for name, data in states.items():
        state = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        if name == "cpu":
            torch.set_rng_state(state)
        elif torch.cuda.is_available():
            torch.cuda.set_rng_state(state)
