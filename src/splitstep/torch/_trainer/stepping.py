"""`optimizer.step`: commits the update of the sharded params, and lets the optimizer see only the others.

A step of the user's loop ends when every optimizer with gradients has stepped. Schedulers step after that,
so a save that is due waits for the beginning of the next.
"""

import functools
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from splitstep._engine.engine import Engine
from splitstep._engine.signals import DeferredInterrupt
from splitstep._tables.ids import NO_IDS
from splitstep._tables.torch_rule import OptimizerStep
from splitstep.torch._trainer.frontend import TorchFrontend
from splitstep.torch._trainer.gradients import TableGradients
from splitstep.torch._trainer.inventory import Inventory, params_of
from splitstep.torch._trainer.optimizers import BoundOptimizer, settings_of
from splitstep.torch._trainer.tensors import not_compiled, to_numpy


class Stepper:
    """Takes over the `step` of one model's optimizers."""

    def __init__(
        self,
        engine: Engine,
        frontend: TorchFrontend,
        inventory: Inventory,
        optimizers: Sequence[BoundOptimizer],
        gradients: TableGradients,
    ) -> None:
        self._engine, self._frontend, self._inventory = engine, frontend, inventory
        self._optimizers, self._gradients = optimizers, gradients
        self._stepped: set[int] = set()
        self._ended = False
        self._elapsed = 0  # Steps of the first optimizer since a step last ended.
        self._hidden: dict[int, Tensor | None] = {}
        self._examples = 0
        self._started: tuple[float, float] | None = None  # When, and the seconds that the tracer had then.

    def begin(self, examples: int = 0) -> None:
        """Hears of a training forward or anything that follows one. The first of a step may save."""
        self._examples += examples
        if self._started is None:
            self.save_if_due()
            if self._frontend.recorder:
                self._frontend.recorder.begin_step()
            self._started = time.perf_counter(), sum(self._engine.tracer.seconds.values())

    def save_if_due(self) -> None:
        ended, self._ended = self._ended, False
        if ended and not self._engine.closed:
            with self._engine.lock:
                self._engine.checkpoints.after_step()

    def take_over(self, bound: BoundOptimizer, in_backward: Callable[[], bool]) -> Callable[[], None]:
        """Wraps an optimizer's `step`, and returns what undoes that."""
        optimizer, inner = bound.optimizer, bound.optimizer.step
        active = True

        @not_compiled
        @functools.wraps(inner)  # Schedulers mark it.
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if not active:
                return inner(*args, **kwargs)
            if in_backward():
                raise RuntimeError(
                    "optimizer.step() was called during backward, before the job's gradient exists."
                )
            return self._step(bound, lambda: inner(*args, **kwargs))

        def undo() -> None:
            nonlocal active
            active = False

        optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]
        if getattr(optimizer, "_step_supports_amp_scaling", False):  # `GradScaler` must unscale the tables'.
            optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        return undo

    def _step(self, bound: BoundOptimizer, run: Callable[[], Any]) -> Any:
        engine, entered, ends_step = self._engine, False, list[bool]()

        def commit() -> None:
            if ends_step:
                raise RuntimeError(
                    f"{bound.name} calls its closure more than once in a step, which splitstep cannot follow."
                )
            ends_step.append(self._commit(bound))

        def before(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal entered
            if entered:  # `super().step()` runs the hooks again.
                return None
            entered, closure = True, args[1] if len(args) > 1 else kwargs.get("closure")
            if not callable(closure):
                return commit()

            def evaluate() -> Any:
                loss = closure()
                commit()
                return loss

            return (
                ((args[0], evaluate, *args[2:]), kwargs)
                if len(args) > 1
                else (args, kwargs | {"closure": evaluate})
            )

        engine.check("optimizer.step")
        hook = bound.optimizer.register_step_pre_hook(before)  # Only now, so that the user's run before it.
        with DeferredInterrupt(engine.client.trainers == 1):
            try:
                with bound.stepping():
                    result = run()
                if not ends_step:
                    commit()
            finally:
                hook.remove()
                self._gradients.hidden = False
                stepped = list(self._hidden)
                while self._hidden:
                    number, gradient = self._hidden.popitem()
                    self._inventory.params[number].grad = gradient
            self._frontend.pull_dense(engine, stepped if engine.synchronous else None)
            if ends_step[0]:
                self._end()
        return result

    def _commit(self, bound: BoundOptimizer) -> bool:
        """Commits the update of the sharded params, and returns whether this call ends a step."""
        engine, inventory, frontend = self._engine, self._inventory, self._frontend
        self.begin()
        groups, attributes = bound.groups_to_step()
        stepped = [param for _, params in groups for param in params]
        facts: dict[str, str] = {}
        if engine.client.trainers > 1 or frontend.shared:
            self._require_known(bound)
        if frontend.shared and engine.client.trainers > 1:
            for index, group in enumerate(bound.optimizer.param_groups):
                facts |= {f"param_groups[{index}][{k!r}]": repr(v) for k, v in settings_of(group).items()}
        ends_step = bound.index in self._stepped or not any(
            other is not bound and other.index not in self._stepped and _has_gradients(other.optimizer)
            for other in self._optimizers
        )
        for param, settings in inventory.keyed.items():
            if settings.expire and not any(
                param in each.slots and inventory.params[param].requires_grad for each in self._optimizers
            ):
                raise RuntimeError(
                    f"The keyed table {inventory.paths[param]} is frozen or has no optimizer, so its keys "
                    "would expire. Leave out `expire`, or train it with a learning rate of 0."
                )
        elapsed = self._elapsed + (not bound.index)
        call = OptimizerStep(bound.index, groups, attributes, ends_step, elapsed if ends_step else 0)
        dense = {param: inventory.params[param].grad for param in stepped if param not in inventory.tables}
        with engine.lock, torch.no_grad():
            parts = self._gradients.to_push(stepped)
            frontend.require_dense_unchanged()
            if dense and not frontend.shared:
                arrays = {
                    param: to_numpy(gradient) for param, gradient in dense.items() if gradient is not None
                }
                for shard, more in engine.shards.split(arrays, NO_IDS).items():
                    parts[shard].update(more)
            frontend.commit_step(engine, call, parts, facts)
        self._elapsed = elapsed - call.elapsed
        self._stepped = set() if ends_step else self._stepped | {bound.index}
        self._gradients.hidden, self._hidden = True, dense
        for param in dense:
            inventory.params[param].grad = None
        return ends_step

    def _end(self) -> None:
        engine = self._engine
        assert self._started is not None
        (started_at, traced), self._started, self._ended = self._started, None, True
        seconds, others = time.perf_counter() - started_at, sum(engine.tracer.seconds.values()) - traced
        engine.tracer.add(
            "compute", f"{engine.model.name}_step", started_at, seconds, max(0.0, seconds - others)
        )
        examples, self._examples = self._examples, 0
        engine.progress.count(engine.step_count, None, examples, started_at)
        if engine.options.checkpoint is not None:
            self._frontend.snapshots.note_generators()

    def _require_known(self, bound: BoundOptimizer) -> None:
        for param in params_of(bound.optimizer):
            if self._inventory.number_of(param) is None:
                raise RuntimeError(
                    f"{bound.name} has a param of shape {list(param.shape)} that was made after "
                    "ss.torch.Trainer was constructed, so its gradient is this trainer's alone. Make it "
                    "first, and freeze it."
                )


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(param.grad is not None for param in params_of(optimizer))
