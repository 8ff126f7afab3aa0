"""`Servers` with staleness: each push is one update, at once. Server 0 keeps the count and the state."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from splitstep._cluster.roll_call import Act
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import named
from splitstep._jax.transpiler.placement import require_independent_servers
from splitstep._server.shard import Stale
from splitstep._spec.arrays import Array, NDArray, aligned_zeros
from splitstep._spec.layout import Layout, Partition
from splitstep._spec.strategies import Servers
from splitstep._tables.gradients import whole
from splitstep._train.engine import Engine, Setup, Task, no_loss
from splitstep._train.evaluator import Result
from splitstep._train.seat import Seat
from splitstep._train.shards import Shards


class Asynchronous(Engine):
    def __init__(self, seat: Seat, setup: Setup, layout: Layout) -> None:
        require_independent_servers(setup.model, layout, setup.strategy)
        super().__init__(seat, setup, Shards(seat, layout))
        assert isinstance(setup.strategy, Servers)
        self._strategy = setup.strategy
        self._offset = 0  # From server 0's version to the step count.
        self._totals: dict[tuple[Model, frozenset[int]], Callable[..., Any] | None] = {}

    def step(self, task: Task) -> tuple[NDArray, PyTree]:
        if self.carried.arrays:
            self.refresh()  # Before the trace, since another trainer's step may have changed its dtypes.
        result = self.compute(task, self.trace(task))
        if result is None or not task.weight:
            self.own_steps += 1
            return no_loss(result)
        layout, totals = self.shards.layout, self._push_totals(task, result)
        strength = self._strategy.delay_compensation or 0.0
        with self.seat.changing():
            pushes = {}
            for shard, gradients in result.gradients.items():
                pulled = result.pulled.get(shard, {}) if strength else {}
                stale = Stale(totals, None if shard else result.state, strength, pulled)
                pushes[shard] = (gradients, self.recipes.recipe(task.keywords, layout, shard), stale)
            self.step_count = self._offset + self.shards.ask("push_stale", pushes)[0]
            self.own_steps += 1
            self.carried.set(result.state)
        return result.loss, result.aux

    def summons(self, expected: bool) -> Act | None:
        """Also waits while this trainer is too far ahead."""
        bound = self._strategy.staleness
        return self.seat.advance(bound) if expected or bound is not None else None

    def next_summons(self) -> Act | None:
        """The slowest trainer held nobody back while it waited in that act, so this one may be too far on."""
        bound = self._strategy.staleness
        return None if bound is None else self.seat.advance(bound, stepped=False)

    def refresh(self) -> None:
        version, state = self.shards.ask("carried", {0: ()})[0]
        self.step_count = self._offset + version
        self.carried.set(state)

    def begin(self, step_count: int, own_steps: int) -> None:
        super().begin(step_count, own_steps)
        version = self.seat.one("start-up", lambda: self.shards.replace_carried(self.carried.arrays))
        self._offset = step_count - version

    def _push_totals(self, task: Task, result: Result) -> list[NDArray]:
        """The optimizer's reductions over all servers, such as this push's global norm."""
        model, layout, counts = self.recipes.model(task.keywords), self.shards.layout, result.selection.counts
        lazy = frozenset(param for param in counts if param in model.trained and model.updated_by_rows(param))
        if (model, lazy) not in self._totals:
            require_independent_servers(model, layout, self._strategy)
            reduces = len(model.split.program(layout.held, 0).stages) > 1
            totals = named(model.split.push_totals(layout.held, lazy), f"{model.name}_totals")
            self._totals[model, lazy] = jax.jit(totals) if reduces else None
        if (run := self._totals[model, lazy]) is None:
            return []
        gradients, rows = zip(*(self._operand(param, result, counts) for param in model.trained), strict=True)
        with self.seat.meter.timing("compute", f"{model.name}_totals"):
            found = run(gradients, np.array(rows, np.int32), task.keywords.arrays)
            return list(map(np.asarray, found))

    def _operand(self, param: int, result: Result, counts: dict[int, int]) -> tuple[Array, int]:
        """A param's gradient as `push_totals` takes it, and how many of its rows are real."""
        model, layout = self.setup.model, self.shards.layout
        leaf = model.leaves[param]
        if param in result.buffers and param not in counts:
            return result.buffers[param], leaf.rows
        if model.divisible(param):
            if counts.get(param):
                return result.buffers[param], counts[param]
            return np.zeros((1, *leaf.shape[1:]), leaf.dtype), 0
        rows = result.gradients[layout.places[param][0]].get(param)
        return whole(rows, Partition(leaf)) if rows else aligned_zeros(leaf.shape, leaf.dtype), leaf.rows
