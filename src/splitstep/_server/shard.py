"""A shard holds blocks, applies updates and counts rounds. It runs the programs that it is handed.

A trainer calls its own shard directly; a server is the same object behind an RRef. `version` counts the
updates applied since the shard was made. One lock guards everything, so a reader sees whole updates.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from splitstep._cluster import session
from splitstep._cluster.errors import late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.settings import trainer_name
from splitstep._server.changes import ChangeLog
from splitstep._server.load import Load
from splitstep._server.meter import SERVER_METER
from splitstep._server.remote import Remote
from splitstep._server.rounds import Partials, Round
from splitstep._spec.arrays import Gradient, Gradients, NDArray, Rows, Scratch, widened
from splitstep._spec.layout import Partition
from splitstep._spec.model import ModelSpec
from splitstep._tables.gradients import weighted_sum
from splitstep._tables.rows import take_rows
from splitstep._tables.rule import Initializer, UpdateRule
from splitstep._tables.store import Store

if TYPE_CHECKING:  # TensorStore loads only when a job saves.
    from splitstep._checkpoint import Draft, Entry, Receipt, Saved


@dataclass(frozen=True)
class Recipe:
    """Which update to run. A trainer sends each program once, and its key from then on."""

    key: str
    update: UpdateRule | None
    args: Sequence[NDArray]
    shards: int


@dataclass(frozen=True)
class Stale:
    """What only an asynchronous push carries."""

    totals: Sequence[NDArray]  # The reductions over all shards, which the trainer computed.
    state: list[NDArray] | None = None
    compensation: float = 0.0
    pulled: Mapping[int, NDArray] = field(default_factory=dict)  # What each gradient was taken at.


class Shard:
    def __init__(
        self,
        index: int,
        model: ModelSpec,
        blocks: Mapping[int, Partition],
        board: Remote | None,
        timeout: float | None,
    ) -> None:
        self.store = Store(model, blocks)
        self.version = 0
        self._index = index
        self._board = board and dataclasses.replace(board, timeout=timeout)
        self._timeout = timeout
        self._state: list[NDArray] = []  # The model's carried state, where trainers are not in step.
        self._rules: dict[str, UpdateRule] = {}
        self._round: Round[tuple[float, Gradients, Recipe | None]] = Round()
        self._changes = ChangeLog(self.store)
        self._sums = Scratch()
        self._load = Load()
        self._monitor = Monitor(outer=True)  # An update holds it while it waits at the board.
        session().watch(self._monitor)

    def set_timeout(self, timeout: float | None) -> None:
        """A wait here must end before the trainers' calls do, or they would blame this shard for it."""
        if self._board is not None and self._index == 0:
            self._board.call("set_timeout", timeout)
        self._timeout = timeout
        self._board = self._board and dataclasses.replace(self._board, timeout=timeout)

    def pull(self, version: int, wanted: Mapping[int, NDArray | slice | None]) -> dict[int, NDArray]:
        """Once `version` updates are in: of each array the numbered rows, a slice of them, or all."""
        with self._at(version):
            found, numbered = {}, {}
            for number, rows in wanted.items():
                if isinstance(rows, np.ndarray):
                    leaf = self.store.partitions[number].array
                    found[number] = np.empty((len(rows), *leaf.shape[1:]), leaf.dtype)
                    numbered[number] = rows, found[number]
                else:
                    found[number] = self.store.read(number, rows)
            self.store.gather(numbered)
            return found

    def push(
        self,
        version: int,
        trainer: int,
        members: Sequence[int],
        scale: float,
        gradients: Gradients,
        recipe: Recipe | None,
    ) -> None:
        """Returns when the round has been applied. Its lowest member gives the recipe."""
        with self._at(version):
            if pushes := self._round.add(trainer, members, (scale, gradients, recipe)):
                assert pushes[0][2] is not None
                self.apply([push[:2] for push in pushes], pushes[0][2])
            self._wait_for(version + 1)

    def apply(
        self,
        terms: Sequence[tuple[float, Gradients]],
        recipe: Recipe,
        totals: Sequence[NDArray] | None = None,
    ) -> None:
        """One update from a weighted sum of gradients."""
        with self._monitor, self._failing():
            if recipe.update is not None:
                self._rules.setdefault(recipe.key, recipe.update)
            stages, known = itertools.count(), iter(totals or ())

            def reduce(values: Sequence[NDArray], combine: Sequence[str]) -> Any:
                if totals is not None:
                    return [next(known) for _ in values]
                assert self._board is not None
                mine = Partials(
                    self.version, next(stages), self._index, recipe.shards, list(values), tuple(combine)
                )
                return self._board.call("exchange", mine)

            gradients = weighted_sum(terms, self.store.partitions, self._sums)
            self._rules[recipe.key].apply(self.store, gradients, recipe.args, reduce)
            self.version += 1
            self._monitor.notify_all()

    def push_stale(self, gradients: Gradients, recipe: Recipe, stale: Stale) -> int:
        """One update from one trainer, at once. Returns the new version."""
        with self._at(0):
            if stale.compensation:
                gradients = {p: self._compensate(p, gradient, stale) for p, gradient in gradients.items()}
            self.apply([(1.0, gradients)], recipe, stale.totals)
            if stale.state is not None:
                self._state = stale.state
            return self.version

    def merge(self, changes: Gradients, since: int) -> tuple[int, Gradients]:
        """Adds a trainer's changes. Returns the new version, and all that changed after version `since`."""
        with self._at(0), self._failing():
            self.version += 1
            self._changes.add(changes, self.version)
            return self.version, self._changes.since(since)

    def carried(
        self, add: Sequence[NDArray | None] = (), replace: Sequence[NDArray | None] = ()
    ) -> tuple[int, Any]:
        """The version and the carried state, after adding to its leaves or replacing them."""
        with self._at(0):
            state = dict(enumerate(self._state))
            state.update({i: value for i, value in enumerate(replace) if value is not None})
            state.update(
                {
                    i: np.asarray(state[i] + value, state[i].dtype)
                    for i, value in enumerate(add)
                    if value is not None
                }
            )
            self._state = list(state.values())
            return self.version, self._state

    def start(self, initializer: Initializer) -> None:
        with self._at(0):
            initializer.fill(self.store)

    def write(self, pieces: Mapping[int, tuple[slice | None, NDArray]]) -> None:
        with self._at(0):
            for number, (rows, values) in pieces.items():
                self.store.writable(number)[... if rows is None else rows] = values

    def keep(self, numbers: Sequence[int]) -> None:
        """Drops every other block, since it has moved."""
        with self._at(0):
            self.store.keep(numbers)

    def save(self, version: int, draft: "Draft", entries: Mapping[int, "Entry"]) -> list["Receipt"]:
        from splitstep._checkpoint import write_all

        store = self.store
        with self._at(version):
            return write_all(
                draft,
                [(e, store.partitions[n].index, np.asarray(store.array(n))) for n, e in entries.items()],
            )

    def restore(self, version: int, saved: "Saved", entries: Mapping[int, "Entry"]) -> None:
        with self._at(version):
            saved.read_all(
                (entries[n].part, entries[n].path, block.index, block.count, self.store.writable(n))
                for n, block in self.store.partitions.items()
            )

    def verify(self, saved: "Saved", share: int, shares: int) -> None:
        saved.verify(share, shares)

    def sees(self, mark: Any) -> bool:
        from splitstep._checkpoint import visible

        return visible(mark)

    def load(self) -> dict[str, Any]:
        return self._load.read()

    def _compensate(self, param: int, gradient: Gradient, stale: Stale) -> Gradient:
        def compensated(values: NDArray, now: NDArray) -> NDArray:
            wide, drift = widened(values), widened(now) - widened(stale.pulled[param])
            return np.asarray(wide + stale.compensation * wide * wide * drift, values.dtype)

        now = np.asarray(self.store.array(param))
        if not isinstance(gradient, Rows):
            return compensated(gradient, now)
        if not len(gradient.ids):
            return gradient
        values = compensated(gradient.values, take_rows(now, gradient.ids))
        return Rows(gradient.ids, values, gradient.bound)

    @contextlib.contextmanager
    def _at(self, version: int) -> Iterator[None]:
        with SERVER_METER.timing("waiting", "lock"):
            self._monitor.acquire()
        try:
            if self._monitor.failure is not None:
                raise self._monitor.failure
            self._wait_for(version)
            yield
        finally:
            self._monitor.release()

    def _wait_for(self, version: int) -> None:
        def overdue() -> BaseException:
            absent = [trainer_name(trainer) for trainer in self._round.absent()]
            return late(absent or ["the other trainers"], "step", self._timeout)

        if self.version < version:
            with SERVER_METER.timing("waiting", "other trainers"):
                self._monitor.until(lambda: self.version >= version, self._timeout, overdue)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        """An update that breaks off leaves the blocks torn, so everyone gets its error from then on."""
        try:
            yield
        except BaseException as error:
            self._monitor.fail(error)
            if self._board is not None:
                with contextlib.suppress(Exception):  # The board's own loss is no news.
                    self._board.call("fail", error)
            raise
