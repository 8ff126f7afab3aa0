"""`Geo`, or local SGD: each trainer steps on a copy of its own, and synchronizes now and then.

To the servers a synchronization is an ordinary asynchronous commit. Its "gradient" is the trainer's change,
and its rule adds that and stamps the rows, so that each trainer can fetch just those that it lacks.
"""

import dataclasses
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from splitstep._cluster.coordinator import Coordinator
from splitstep._engine.frontend import StepResult
from splitstep._engine.shards import ShardGroup
from splitstep._spec.arrays import ArraySpec, Gradient, Gradients, NDArray, Rows, is_inexact, widened
from splitstep._spec.layout import Layout
from splitstep._spec.messages import Push, StepReport, Update
from splitstep._spec.model import Home, ModelSpec
from splitstep._spec.state import added
from splitstep._tables.rule import Reduce, UpdateRule
from splitstep._tables.store import Store

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine

_STAMP = np.dtype(np.int64)


class GeoSGD:
    """One trainer's local steps, and what it knows of the servers' copy of the params."""

    def __init__(self, engine: "Engine", every: int) -> None:
        self._engine = engine
        self._every = every
        layout = dataclasses.replace(engine.layout, model=_with_stamps(engine.model))
        self.servers = ShardGroup(
            engine.client, engine.tracer, layout, engine.options.timeout, len(layout.places)
        )
        # The servers' values at the last synchronization, and their clocks then.
        self._base: dict[int, NDArray] = {}
        self._base_state: list[NDArray] = []
        self._seen = [0] * layout.servers
        self._loss: NDArray | None = None  # Of the last step since then, if there has been one.
        self._touched: dict[int, NDArray] = {}  # Of tables: a mask of the rows that may have changed since.
        self._swept: set[int] = set()

    def begin(self) -> None:
        engine = self._engine
        engine.step_count = engine.own_steps
        self._base = dict(zip(engine.model.trained, engine.shards.read(engine.model.trained), strict=True))
        self._base_state, self._loss, self._touched, self._swept = engine.state, None, {}, set()

    def step(self, result: StepResult | None, gradients: Gradients) -> NDArray | None:
        engine, shard = self._engine, self._engine.shards.local
        if result is None or shard is None:
            self._look_for_saves()
            return None
        engine.tables |= result.tables
        engine.replica.update(shard, gradients, result.update, engine.tables)
        engine.state = [result.state.get(number, array) for number, array in enumerate(engine.state)]
        engine.step_count = engine.own_steps = engine.own_steps + 1
        self._loss = result.loss
        for param in engine.model.trained:
            gradient = gradients.get(param)
            if param not in result.update_by_rows or not (gradient is None or isinstance(gradient, Rows)):
                self._swept.add(param)
            elif gradient is not None:
                if param not in self._touched:
                    self._touched[param] = np.zeros(engine.model.params[param].rows, bool)
                self._touched[param][gradient.ids] = True
        if engine.own_steps % self._every == 0:
            self.synchronize()
        else:
            self._look_for_saves()
        return result.loss

    def hand_over(self) -> None:
        if self._loss is not None:
            self.synchronize()

    def synchronize(self) -> None:
        """Adds this trainer's changes to the servers' copy, and takes that copy's values."""
        engine, servers = self._engine, self.servers
        with engine.tracer.span("compute", "synchronize"):
            if self._loss is None:
                committed = engine.context.coordinator.call(
                    engine.client.timeout, Coordinator.status, engine.number
                )
            else:
                committed = engine.report(self._push(self._loss))
            servers.version, engine.tables = committed.version, engine.tables | committed.tables
            engine.state = [committed.state.get(number, array) for number, array in enumerate(engine.state)]
            news = servers.run(
                {shard: partial(_changed_since, seen=seen) for shard, seen in enumerate(self._seen)}
            )
            for shard, (self._seen[shard], values) in news.items():
                self._take(shard, values)
        self._base_state, self._loss, self._touched, self._swept = engine.state, None, {}, set()

    @staticmethod
    def make_rule(update: Update, layout: Layout, shard: int) -> UpdateRule:
        return _AddChanges()

    def _look_for_saves(self) -> None:
        if self._engine.options.checkpoint is not None:
            self._engine.pending = self._engine.client.poll().pending

    def _push(self, loss: NDArray) -> StepReport:
        engine, layout, store = self._engine, self.servers.layout, self._store
        changes: list[dict[int, Gradient]] = [{} for _ in range(layout.servers)]
        for param in self._swept | self._touched.keys():
            now, base = np.asarray(store.array(param)), self._base[param]
            for shard in layout.places[param]:
                own = layout.partitions[shard][param].selector
                if param in self._swept:
                    changes[shard][param] = self._share(now[own], base[own])
                else:
                    ids = np.flatnonzero(self._touched[param][own])
                    changes[shard][param] = Rows(ids, self._share(now[own][ids], base[own][ids]))
        push_id = engine.new_push_id()
        self.servers.push([Push(push_id, some) for some in changes])
        self.servers.await_pushes()
        # With no rule, floats of the state are shared like params, and others are the last to synchronize's.
        replaced, increments = {}, {}
        for number, (now, base) in enumerate(zip(engine.state, self._base_state, strict=True)):
            if now is base:
                continue
            rule = engine.state_rules.get(number, "mean")
            if rule == "sum":
                increments[number] = added(now, base)
            elif rule == "mean" and is_inexact(now.dtype) and now.dtype == base.dtype:
                increments[number] = self._share(now, base)
            else:
                replaced[number] = now
        return StepReport(push_id, 1.0, loss, Update("geo"), replaced, increments, engine.tables)

    def _take(self, shard: int, news: Gradients) -> None:
        for param, values in news.items():
            own = self.servers.layout.partitions[shard][param].selector
            for array in (self._store.writable(param), self._base[param]):
                if isinstance(values, Rows):
                    array[own][values.ids] = values.values
                else:
                    array[own] = values

    def _share(self, now: NDArray, base: NDArray) -> NDArray:
        return np.asarray((widened(now) - widened(base)) / self._engine.client.trainers)

    @property
    def _store(self) -> Store:
        assert self._engine.shards.local is not None
        return self._engine.shards.local.store


def _with_stamps(model: ModelSpec) -> ModelSpec:
    """The model as the servers hold it.

    In place of the optimizer's state they keep a clock of their commits, and for each param the time at
    which each of its rows last changed.
    """
    stamps = [ArraySpec(f"{array.path} changed", array.shape[:1], _STAMP) for array in model.params]
    homes = [Home(param, param in model.divisible) for param in range(len(stamps))]
    clock = ArraySpec("clock", (), _STAMP)
    return dataclasses.replace(model, opt_state=(*stamps, clock), homes=(*homes, Home(None, False)))


class _AddChanges:
    """The servers' `UpdateRule`. Changes may be of a wider dtype than their params."""

    def apply(self, store: Store, gradients: Gradients, arguments: Any, reduce: Reduce) -> None:
        params = len(store.model.params)
        clock = store.writable(2 * params)
        clock += 1
        for param, change in gradients.items():
            rows, values = (change.ids, change.values) if isinstance(change, Rows) else (..., change)
            array = store.writable(param)
            array[rows] = array[rows] + values
            store.writable(params + param)[rows] = clock


def _changed_since(store: Store, seen: int) -> tuple[int, Gradients]:
    """The store's clock, and the present values of all that has changed since it showed `seen`."""
    params = len(store.model.params)
    news: dict[int, Gradient] = {}
    for param in filter(store.partitions.__contains__, range(params)):
        changed = store.array(params + param) > seen
        if changed.all():
            news[param] = store.read(param)
        elif changed.any():
            ids = np.flatnonzero(changed)
            news[param] = Rows(ids, store.array(param)[ids])
    return int(store.array(2 * params)), news
