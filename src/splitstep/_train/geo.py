"""`Geo`: each trainer steps on a copy of its own, and now and then trades changes with the servers."""

from collections import defaultdict

import numpy as np

from splitstep._cluster.roll_call import Act
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._spec.arrays import Gradient, NDArray, Rows, widened
from splitstep._spec.layout import Layout, lay_out
from splitstep._spec.strategies import Geo
from splitstep._tables.rows import put_rows, row_numbers, take_rows
from splitstep._train.carried import is_averaged
from splitstep._train.engine import Engine, Setup, Task, no_loss
from splitstep._train.seat import Seat
from splitstep._train.shards import Shards


class Geographic(Engine):
    def __init__(self, seat: Seat, setup: Setup, layout: Layout) -> None:
        own, self._servers = (
            Shards(seat, lay_out(setup.model.spec, 0)),
            Shards(seat, layout, params_only=True),
        )
        super().__init__(seat, setup, own, self._servers)
        assert isinstance(setup.strategy, Geo) and own.local is not None
        self._every, self._shard = setup.strategy.every, own.local
        # The servers' values at the last trade, and the versions that they had then.
        self._base: dict[int, NDArray] = {}
        self._base_state: list[NDArray] = []
        self._versions = [0] * layout.servers
        # Since then: the rows of each table that may have changed, and the params that may have, whole.
        self._touched: dict[int, NDArray] = {}
        self._swept: set[int] = set()
        self._stepped = False

    def step(self, task: Task) -> tuple[NDArray, PyTree]:
        result = self.compute(task, self.trace(task))
        if result is None or not task.weight:
            return no_loss(result)
        model, gradients = self.setup.model, result.gradients[0]
        with self.seat.changing(), self.seat.meter.timing("compute", f"{model.name}_update"):
            self._shard.apply([(1.0, gradients)], self.recipes.recipe(task.keywords, self.shards.layout, 0))
            self.carried.set(result.state)
            self.step_count = self.own_steps = self.own_steps + 1
            self._stepped = True
            for param in model.trained:
                if isinstance(rows := gradients.get(param), Rows) and model.updated_by_rows(param):
                    if param not in self._touched:
                        self._touched[param] = np.zeros(model.leaves[param].rows, bool)
                    self._touched[param][rows.ids] = True
                elif rows is not None or not model.stays_put(param):
                    self._swept.add(param)
        if self.own_steps % self._every == 0:
            self._trade()
        return result.loss, result.aux

    def summons(self, expected: bool) -> Act | None:
        return self.seat.advance(None) if expected else None

    def hand_in(self) -> None:
        if self._stepped:
            self._trade()

    def catch_up(self) -> None:
        self._trade()

    def begin(self, step_count: int, own_steps: int) -> None:
        super().begin(own_steps, own_steps)
        trained = self.setup.model.trained
        self._base = dict(zip(trained, self.shards.read(trained), strict=True))
        self._base_state = self.carried.arrays
        self._touched, self._swept, self._stepped = {}, set(), False
        self.seat.one("start-up", lambda: self._servers.replace_carried(self.carried.arrays))

    def _trade(self) -> None:
        layout, store = self._servers.layout, self._shard.store
        with self.seat.changing(), self.seat.meter.timing("compute", "trade"):
            changes = self._changes()
            requests = {shard: (changes[shard], since) for shard, since in enumerate(self._versions)}
            for shard, (version, news) in self._servers.ask("merge", requests).items():
                self._versions[shard] = version
                for param, values in news.items():
                    block = layout.partitions[shard][param]
                    for array in (store.writable(param), self._base[param]):
                        if isinstance(values, Rows):
                            rows = values.ids.astype(np.int64) * block.count + block.index
                            put_rows(array, rows, values.values)
                        else:
                            array[block.selector] = values
            if self.carried.arrays:
                self._trade_state()
            self._touched, self._swept, self._stepped = {}, set(), False

    def _changes(self) -> dict[int, dict[int, Gradient]]:
        layout, store = self._servers.layout, self._shard.store
        changes: dict[int, dict[int, Gradient]] = defaultdict(dict)
        for param in self._swept | self._touched.keys():
            now, base = np.asarray(store.array(param)), self._base[param]
            for shard in layout.places[param]:
                block = layout.partitions[shard][param]
                if param in self._swept:
                    changes[shard][param] = self._share(now[block.selector], base[block.selector])
                    continue
                numbers = np.flatnonzero(self._touched[param][block.selector])
                rows = numbers * block.count + block.index
                share = self._share(take_rows(now, rows), take_rows(base, rows))
                changes[shard][param] = Rows(row_numbers(numbers, block.rows), share, len(numbers))
        return changes

    def _trade_state(self) -> None:
        """Float leaves are traded like params. The others are the last trader's."""
        pairs = list(zip(self.carried.arrays, self._base_state, strict=True)) if self._stepped else []
        added = [
            self._share(now, base) if is_averaged(now) and now.dtype == base.dtype else None
            for now, base in pairs
        ]
        replaced = [now if share is None else None for (now, _), share in zip(pairs, added, strict=True)]
        _, self._base_state = self._servers.ask("carried", {0: (added, replaced)})[0]
        self.carried.set(self._base_state)

    def _share(self, now: NDArray, base: NDArray) -> NDArray:
        return np.asarray((widened(now) - widened(base)) / self.seat.trainers)
