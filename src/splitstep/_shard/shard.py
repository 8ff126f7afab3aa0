"""A shard holds partitions, stages pushes and applies commits, with the rules that it is handed.

A trainer calls its own shard directly, and a server's through a stub. Messages may come in any order and
more than once: a commit is applied when it is the next one and all its pushes are here. One lock guards
everything, so a reader sees whole commits.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from splitstep._cluster.context import ProcessContext
from splitstep._cluster.coordinator import Coordinator
from splitstep._cluster.errors import JobError, failed, late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.settings import trainer_name
from splitstep._cluster.stubs import GRACE_SECONDS
from splitstep._cluster.tracer import Tracer
from splitstep._spec.arrays import Gradient, Gradients, NDArray, Rows, Scratch, no_rows, widened
from splitstep._spec.layout import Partition
from splitstep._spec.messages import Commit, Partials, Pull, Pulled, Push
from splitstep._spec.model import ModelSpec
from splitstep._tables.gradients import weighted_sum
from splitstep._tables.keyed import access
from splitstep._tables.rule import UpdateRule
from splitstep._tables.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class ShardSpec:
    """What a shard is made from."""

    model_number: int
    index: int
    model: ModelSpec
    partitions: Mapping[int, Partition]
    timeout: float | None  # For a commit that a reader needs, and for the other shards within one.
    version: int = 0


class Shard:
    """Some partitions of one model, and the commits that change them."""

    def __init__(self, context: ProcessContext, spec: ShardSpec, tracer: Tracer) -> None:
        self.store = Store(spec.model, spec.partitions)
        self.version = spec.version
        self._context = context
        self.spec = spec
        self._tracer = tracer
        self.rules: dict[str, tuple[UpdateRule, int]] = {}
        self._staged: dict[int, dict[int, Push]] = {}  # By rank and sequence.
        self._applied: dict[int, int] = {}  # By rank: the sequence of its last push that was committed.
        self._commits: dict[int, Commit] = {}  # Those that have come early, by version.
        self._deferred: Callable[[Any], object] | None = None
        self._sums = Scratch()
        self._monitor = Monitor()
        context.watch(self._monitor)

    def pull(self, pull: Pull) -> Pulled:
        """Copies of the values wanted, once the commits up to `pull.version` have been applied."""
        started_at = time.perf_counter()
        values = self.run(pull.version, partial(_read, wanted=pull.wanted))
        return Pulled(values, time.perf_counter() - started_at)

    def push(self, push: Push, after: int = 0) -> None:
        """Stages a gradient, and returns once the commits up to `after` have been applied.

        A gradient that has been committed already, or passed over, is ignored.
        """
        rank, sequence = push.id
        with self._monitor:
            if sequence > self._applied.get(rank, -1):
                self._staged.setdefault(rank, {})[sequence] = push
            self._advance()
            if self.version < after:
                self._monitor.until(lambda: self.version >= after, self.spec.timeout, self._overdue)

    def commit(self, commit: Commit) -> None:
        """Applies a commit, now or when its turn has come. A repeat is ignored."""
        with self._monitor:
            if commit.version > self.version:
                self._commits[commit.version] = commit
            self._advance()

    def install(self, key: str, rule: UpdateRule, shards: int) -> None:
        """Keeps a rule for the commits that name `key`. Its reductions span that many shards."""
        with self._monitor:
            self.rules.setdefault(key, (rule, shards))

    def run(self, version: int, task: Callable[[Store], T]) -> T:
        """Returns `task(store)`, run between two commits once those up to `version` have been applied."""
        with self._monitor:
            if self._monitor.failure is not None:
                raise self._monitor.failure
            if self.version < version:
                with self._tracer.span("waiting", "other trainers"):
                    self._monitor.until(lambda: self.version >= version, self.spec.timeout, self._overdue)
            with self._tracer.span("compute", "rows"), self._explaining():
                return task(self.store)

    def defer(self, version: int, task: Callable[[Store], Callable[[Any], object]]) -> None:
        """Runs a task between two commits, and keeps the function that it returns."""
        self._deferred = self.run(version, task)

    def finish_deferred(self, argument: Any) -> object:
        """Calls the function that `defer` kept, without the lock, so that commits go on."""
        work, self._deferred = self._deferred, None
        assert work is not None
        return work(argument)

    def _advance(self) -> None:
        if self._monitor.failure is not None:
            raise self._monitor.failure
        while (commit := self._commits.get(self.version + 1)) is not None and not self._missing(commit):
            try:
                with self._tracer.span("compute", f"{self.spec.model.name}_update"), self._explaining():
                    self._apply(commit)
            except BaseException as error:
                self._fail(error)
                raise
            for (rank, sequence), _ in commit.pushes:
                self._applied[rank] = sequence
                self._staged[rank] = {s: push for s, push in self._staged[rank].items() if s > sequence}
            del self._commits[commit.version]
            self.version = commit.version
            self._monitor.notify_all()

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        tables = self.store.keyed.values()
        return access.explaining_lack_of_memory(tables) if tables else contextlib.nullcontext()

    def _missing(self, commit: Commit) -> list[int]:
        """The trainers whose pushes for a commit have yet to come."""
        return [rank for (rank, sequence), _ in commit.pushes if sequence not in self._staged.get(rank, ())]

    def _apply(self, commit: Commit) -> None:
        store, spec = self.store, self.spec
        terms = [
            (scale, self._compensated(self._staged[rank][sequence]))
            for (rank, sequence), scale in commit.pushes
        ]
        gradients = weighted_sum(terms, store.partitions, self._sums)
        # To a lazy optimizer, a table that a step leaves out has no rows, where a dense param has zeros.
        if unused := commit.tables.difference(gradients).intersection(store.partitions):
            gradients = {**gradients, **{param: no_rows(spec.model.params[param]) for param in unused}}
        rule, shards = self.rules[commit.update.key]
        stages = itertools.count()

        def reduce(values: Sequence[NDArray], combine: Sequence[str]) -> Sequence[NDArray]:
            if shards == 1:
                return values
            partials = Partials(commit.version, next(stages), spec.index, shards, values, combine)
            overdue = partial(
                Coordinator.reduce_overdue, model=spec.model_number, partials=partials, timeout=spec.timeout
            )
            return self._context.coordinator.ask(
                spec.timeout, overdue, Coordinator.reduce, spec.model_number, partials
            )

        rule.apply(store, gradients, commit.update.arguments, reduce)

    def _compensated(self, push: Push) -> Gradients:
        """A push's gradients, corrected as in DC-ASGD for how far the params have moved since its pull."""
        if not push.compensation:
            return push.gradients

        def corrected(values: NDArray, now: NDArray, then: NDArray) -> NDArray:
            wide = widened(values)
            return np.asarray(
                wide + push.compensation * wide * wide * (widened(now) - widened(then)), values.dtype
            )

        wanted = {p: g.ids if isinstance(g, Rows) else None for p, g in push.gradients.items()}
        gradients: dict[int, Gradient] = {}
        for param, now in _read(self.store, wanted).items():
            gradient, then = push.gradients[param], push.taken_at[param]
            if isinstance(gradient, Rows):
                gradients[param] = replace(gradient, values=corrected(gradient.values, now, then.values))
            else:
                gradients[param] = corrected(gradient, now, np.asarray(then))
        return gradients

    def _overdue(self) -> JobError:
        commit = self._commits.get(self.version + 1)
        names = (
            list(map(trainer_name, self._missing(commit))) if commit else [self._context.coordinator.process]
        )
        return late(names, "step", self.spec.timeout)

    def _fail(self, error: BaseException) -> None:
        """Gives every later call the error of a commit that broke off, and so left the partitions torn."""
        self._monitor.fail(error)
        news = error if isinstance(error, JobError) else failed(self._context.settings.name, error)
        with contextlib.suppress(Exception):  # The coordinator's own loss is no news.
            self._context.coordinator.call(
                GRACE_SECONDS, Coordinator.fail_update, self.spec.model_number, news
            )


def _read(store: Store, wanted: Mapping[int, NDArray | slice | None]) -> dict[int, NDArray]:
    values, by_id = {}, {}
    for number, rows in wanted.items():
        if isinstance(rows, np.ndarray):
            array = store.partitions[number].array
            values[number] = np.empty((len(rows), *array.shape[1:]), array.dtype)
            by_id[number] = rows, values[number]
        else:
            values[number] = store.read(number, rows)
    access.gather(store, by_id)
    return values
