"""A shard's part in PyTorch's `backward` and `optimizer.step`. Only a foreign optimizer loads PyTorch.

With several synchronous trainers each `backward` is a commit, which adds to the gradients that the shards
keep, and a `step` is a commit with no gradient of its own. Otherwise a trainer keeps its gradients itself,
and pushes them with the `step`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from splitstep._spec.arrays import Gradient, Gradients
from splitstep._tables.accumulation import Edits, accumulated, copied, edited, partial_norms
from splitstep._tables.rule import Reduce
from splitstep._tables.store import Store
from splitstep._tables.torch_optim import LOWERINGS, Lowered, Settings
from splitstep._tables.updates import RowUpdate, Untouched

STEP = "step"
Slots = Mapping[int, Mapping[str, int]]  # By param and key of `optimizer.state[param]`: an array's number.


class OptimizerStep(NamedTuple):
    """One call of `optimizer.step`."""

    optimizer: int
    groups: Sequence[tuple[Settings, Sequence[int]]]  # With the params on the shards that have a gradient.
    attributes: bytes  # Of a foreign optimizer.
    ends_step: bool  # Whether every optimizer with gradients has now stepped.


class Call(NamedTuple):
    """The arguments of a commit: what the script has done to the gradients since the last, and its call."""

    edits: Edits
    step: OptimizerStep | None  # `None` is `backward`.


class ShardOptimizer(Protocol):
    """One optimizer's work on the params of a shard."""

    def step(self, store: Store, gradients: Gradients, call: OptimizerStep) -> None: ...


@dataclass(frozen=True)
class LoweredOptimizer:
    """One of `LOWERINGS`. Every shard counts each param's steps, whether or not it holds rows of it."""

    name: str
    slots: Slots
    lazy: frozenset[int]

    def step(self, store: Store, gradients: Gradients, call: OptimizerStep) -> None:
        updates = []
        for settings, params in call.groups:
            by_step: dict[int, Lowered] = {}
            for param in params:
                slots = self.slots[param]
                if slots[STEP] not in store.partitions:
                    continue
                count = store.writable(slots[STEP])
                count[()] = step = count.item() + 1
                if param not in store.partitions:
                    continue
                if step not in by_step:
                    by_step[step] = LOWERINGS[self.name](settings, step)
                program, keys, scalars = by_step[step]
                untouched = Untouched.SKIP if param in self.lazy else Untouched.CATCH_UP
                columns = (param, *[slots[key] for key in keys])
                updates.append(RowUpdate(program, columns, scalars, gradients.get(param), untouched))
        store.update(updates)


@dataclass(frozen=True)
class TorchRule:
    """The `UpdateRule` of all of a PyTorch model's commits."""

    optimizers: Sequence[ShardOptimizer]
    keeps_gradients: bool

    def apply(self, store: Store, gradients: Gradients, arguments: Call, reduce: Reduce) -> None:
        edits, step = arguments
        if self.keeps_gradients:
            kept = edited(store.gradients, edits)
            gradients = kept if step else accumulated(kept, copied(gradients), store.partitions)
            store.gradients = gradients
        if step and step.groups:
            self.optimizers[step.optimizer].step(store, gradients, step)


def kept_norms(store: Store, edits: Edits, order: float) -> dict[int, float]:
    """A task that gives the `partial_norms` of the gradients that a shard keeps, after `edits`."""
    return partial_norms(edited(store.gradients, edits), order)


def kept_gradient(store: Store, edits: Edits, param: int) -> Gradient | None:
    """A task that gives one of those gradients."""
    return edited({p: g for p, g in store.gradients.items() if p == param}, edits).get(param)
