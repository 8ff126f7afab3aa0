"""A shard's part in PyTorch's `backward` and `optimizer.step`. Only a foreign optimizer loads PyTorch.

With several synchronous trainers each `backward` is a commit, which adds to the gradients that the shards
keep, and a `step` is a commit with no gradient of its own. Otherwise a trainer keeps its gradients itself,
and pushes them with the `step`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from splitstep._spec.arrays import Gradient, Gradients, NDArray, Rows
from splitstep._tables.accumulation import Edits, accumulated, copied, edited, partial_norms
from splitstep._tables.keyed import access
from splitstep._tables.keyed.start import start_state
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
    elapsed: int  # If so, how far the step count has risen since a step last ended. Keys age by that much.


class Call(NamedTuple):
    """The arguments of a commit: what the script has done to the gradients since the last, and its call."""

    edits: Edits
    step: OptimizerStep | None  # `None` is `backward`.
    # If a replacement may repeat this step of the script's loop: the versions of its commits, this one last.
    versions: range | None = None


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
        edits, step, versions = arguments
        if self.keeps_gradients:
            kept = edited(store.gradients, edits)
            gradients = kept if step else accumulated(kept, copied(gradients), store.partitions)
            store.gradients = gradients
        if step is None:
            return
        stepped = {p: gradients[p] for _, params in step.groups for p in params if p in gradients}
        if versions:
            store.overwritten = {v: values for v, values in store.overwritten.items() if v in versions}
            store.overwritten[versions[-1]] = _values_under(store, stepped)
        if store.keyed:
            gradients = access.admit(store, stepped)
        if step.groups:
            self.optimizers[step.optimizer].step(store, gradients, step)
        for _ in range(step.elapsed):
            access.end_step(store)


def _values_under(store: Store, gradients: Gradients) -> Gradients:
    """Copies of the params, or of those of their rows, that have these gradients."""
    rows = {}
    for param, gradient in gradients.items():
        if isinstance(gradient, Rows):
            rows[param] = Rows(gradient.ids, np.empty(gradient.values.shape, store.model.params[param].dtype))
    access.gather(store, {param: (some.ids, some.values) for param, some in rows.items()})
    return {param: rows[param] if param in rows else store.read(param) for param in gradients}


def load_keyed(store: Store, param: int, keys: NDArray, rows: Mapping[int, NDArray]) -> None:
    """A task for `load_state_dict`: sets some arrays of a keyed table to `rows`, which have sorted `keys`.

    If the table itself is among them, it loses its other keys. Otherwise their state starts anew.
    """
    table = store.keyed[param]
    held, waiting = table.snapshot().read(), table.snapshot(candidates=True).read()
    kept = keys if param in rows else np.union1d(held["key"], keys)
    columns = {n: np.empty((len(kept), *array.shape[1:]), array.dtype) for n, array in table.columns.items()}
    access.gather(store, {number: (kept, out) for number, out in columns.items()})
    for number, values in rows.items():
        if number != param:
            columns[number] = start_state(table.spec, table.columns[number], columns[param])
        columns[number][kept.searchsorted(keys)] = values
    last_seen, counts = np.full(len(kept), table.step), np.full(len(kept), table.spec.admit)
    _, known, records = np.intersect1d(kept, held["key"], assume_unique=True, return_indices=True)
    last_seen[known], counts[known] = held["last_seen"][records], held["count"][records]
    access.clear(store, param, table.spec, table.step)
    access.load(store, param, kept, last_seen, counts, columns)
    access.load_candidates(store, param, waiting["key"], waiting["last_seen"], waiting["count"])


def kept_norms(store: Store, edits: Edits, order: float) -> dict[int, float]:
    """A task that gives the `partial_norms` of the gradients that a shard keeps, after `edits`."""
    return partial_norms(edited(store.gradients, edits), order)


def kept_params(store: Store) -> frozenset[int]:
    """A task that gives the params which have such a gradient."""
    return frozenset(store.gradients)


def overwritten(store: Store) -> dict[int, Gradients]:
    """A task that gives what the optimizers found in the last step, by the version of their commit."""
    return dict(store.overwritten)


def kept_gradient(store: Store, edits: Edits, param: int) -> Gradient | None:
    """A task that gives one of the gradients that a shard keeps, after `edits`."""
    return edited({p: g for p, g in store.gradients.items() if p == param}, edits).get(param)
