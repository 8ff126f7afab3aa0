"""The step loop that every strategy and both frameworks share: pull, push, report, follow the commit.

Until its report a step has changed nothing, so an error before that may be caught and training may go on.
Strategies differ in where the shards are, and in whether the coordinator waits for every trainer's report.
"""

import contextlib
import dataclasses
import itertools
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from splitstep._cluster.agreement import first_difference
from splitstep._cluster.client import INCARNATION_SHIFT, CoordinatorClient
from splitstep._cluster.commits import CommitPolicy, StartingPoint
from splitstep._cluster.context import ProcessContext, finish_at_exit
from splitstep._cluster.coordinator import Coordinator
from splitstep._cluster.errors import ViewChanged
from splitstep._cluster.journal import Mark, Note, Position, Upcoming
from splitstep._cluster.tracer import Tracer
from splitstep._cluster.transport import JOIN_SECONDS
from splitstep._engine.checkpoints import CheckpointManager
from splitstep._engine.frontend import Frontend, Options, StepResult
from splitstep._engine.geo import GeoSGD
from splitstep._engine.loop import Callback
from splitstep._engine.progress import TrainingProgress, warn_of_findings
from splitstep._engine.replicas import Replica
from splitstep._engine.shards import ShardGroup
from splitstep._engine.signals import DeferredInterrupt
from splitstep._engine.starting import agree, facts_of
from splitstep._spec.arrays import Array, Gradients, NDArray, Rows
from splitstep._spec.layout import lay_out, place
from splitstep._spec.messages import (
    CollectiveOp,
    CollectiveResult,
    Committed,
    Push,
    PushId,
    RuleWanted,
    StepReport,
)
from splitstep._spec.model import ModelSpec
from splitstep._spec.state import added, state_rules
from splitstep._spec.strategies import Geo, Servers, is_synchronous
from splitstep._tables.keyed.access import key_counts


class Engine:
    """Trains one model for one trainer. All trainers construct it together, and hold `lock` to use it.

    Attributes:
        layout: Where the model's arrays are, as the plan shows it.
        shards: The shards that this trainer computes from.
        groups: All the shards that hold the model, `shards` first.
        replica: Keeps the params inside this trainer, if it has any, equal to the other trainers'.
        step_count: The updates applied, as far as this trainer knows.
        own_steps: The steps that this trainer has taken part in.
        state: The arrays that the model carries from step to step but does not train.
        state_rules: How the trainers' new values of some of those arrays become one.
        callback: The callback of the `fit` in progress, if it has one.
        upcoming: What the `fit` in progress does after the present step.
        tables: The params that the job has used as tables so far.
        pending: An urgent op that another trainer is waiting in.
    """

    def __init__(
        self,
        context: ProcessContext,
        model: ModelSpec,
        state: Mapping[str, NDArray],
        frontend: Frontend,
        options: Options,
        facts: Mapping[str, str],
    ) -> None:
        """Starts, restores or takes over the model, together with the other trainers.

        `state` is by path. `facts` are the front end's own settings, on which all trainers must agree.
        """
        context.check()
        self.context, self.model, self.frontend, self.options = context, model, frontend, options
        if context.recovery.enabled and not isinstance(options.strategy, Servers):
            raise ValueError(
                f"--max-replacements needs the Servers strategy, under which a trainer holds nothing that "
                f"cannot be replaced, and this Trainer has {options.strategy}."
            )
        rules = state_rules(options.combine_state, state)
        self.number = next(context.model_numbers)
        # Starting is no step: a table takes its time to fill, however short the steps are.
        self.client = CoordinatorClient(
            context, self.number, options.timeout and max(options.timeout, JOIN_SECONDS)
        )
        self.tracer = Tracer(context.settings.trace)
        self.progress = TrainingProgress(self.tracer)
        self.lock = threading.RLock()
        self.closed = False
        self.synchronous = is_synchronous(options.strategy)
        self.step_count = self.own_steps = 0
        self.tables: frozenset[int] = frozenset()
        self.pending: CollectiveOp | None = None
        self.callback: Callback | None = None
        self.upcoming: Upcoming = None
        self._failure: BaseException | None = None
        self._push_ids = itertools.count(context.settings.incarnation << INCARNATION_SHIFT)
        self._first_batch: int | None = None
        self._has_reported = False
        self.replica = Replica(weakref.proxy(self))
        weakref.finalize(self, context.dropped.append, self.number)

        self.state_paths = tuple(state)
        self.state_rules = rules if self.client.trainers > 1 else {}
        facts = {**facts, **{f"combine_state{self.state_paths[n]}": rule for n, rule in rules.items()}}
        self.state = list(state.values())
        self.layout = place(model, options.strategy, context.settings.servers)
        every = options.strategy.every if isinstance(options.strategy, Geo) else 0
        self.geo = GeoSGD(weakref.proxy(self), every) if every else None
        layout = lay_out(model, 0) if self.geo else self.layout
        self.shards = ShardGroup(self.client, self.tracer, layout, options.timeout, len(model.arrays))
        self.groups = (self.shards, self.geo.servers) if self.geo else (self.shards,)
        if model.keyed and self.shards.local is not None:
            self.progress.keyed = partial(key_counts, self.shards.local.store)
        self.checkpoints = CheckpointManager(weakref.proxy(self))
        op = CollectiveOp("Trainer()", self.number, reduce=first_difference)
        facts = facts_of(model, state, options, facts) if self.client.trainers > 1 else {}
        if not self.client.together(op, facts, self._open, partial(self.checkpoints.mark, restored=True)):
            self._attach()
        self.checkpoints.watch_signals()
        self.client.timeout = options.timeout
        context.participants[self.number] = self
        finish_at_exit()
        if self.client.trainers > 1:
            context.pinned.add(self)

    def _open(self, difference: str | None) -> None:
        self.state = agree(self.client, difference, self.state)
        self.groups[-1].open()
        self.checkpoints.open()

    def _attach(self) -> None:
        """In a replacement, takes up the running job where the lost trainer stood."""
        client, past = self.client, self.context.recovery.past
        self._adopt(
            self.context.coordinator.call(client.timeout, Coordinator.attach, self.number, client.rank)
        )
        position, self._has_reported = past.positions[self.number], True
        self.own_steps = self.step_count if self.synchronous else position.own_steps
        self.checkpoints.attach(position.extra, past.series[self.number])
        self.frontend.attach(self, position.frontend)

    def position(self, extra: dict[str, Any], steps_ahead: int = 0) -> Position:
        """Returns where this trainer's script stands, from which a replacement would go on."""
        callback = self.callback.position if self.callback else None
        own_steps, frontend = self.own_steps + steps_ahead, self.frontend
        return Position(extra, own_steps, frontend.position(), callback, frontend.repeats)

    def step(self, result: StepResult | None, extra: dict[str, Any]) -> NDArray | None:
        """Commits this trainer's step. `result` is `None` if its batch had no weight.

        `extra` is the user's as it was for this batch, from `checkpoints.copy_extra`.

        Returns:
            The loss of the commit, or `None` if no batch in it had any weight.
        """
        if result is None or result.gradients is None:
            return self.commit(result, None, extra)
        return self.commit(result, self.shards.split(result.gradients, result.ids), extra)

    def commit(
        self, result: StepResult | None, gradients: Mapping[int, Gradients] | None, extra: dict[str, Any]
    ) -> NDArray | None:
        """Commits a step whose gradients are already cut into each shard's part. Returns its loss."""
        # Among several trainers the wait for the others must stay interruptible, and that fails the job.
        with self.changing(defer_interrupt=self.client.trainers == 1):
            if self.geo is not None:
                loss = self.geo.step(result, gradients[0] if gradients else {})
            else:
                committed = self._push_and_report(result, gradients, extra)
                self._follow(committed, result, gradients.get(self.layout.local, {}) if gradients else {})
                loss = None if committed.summary is None else committed.summary.loss
            self.checkpoints.committed_extra = extra
        return loss

    def _push_and_report(
        self, result: StepResult | None, gradients: Mapping[int, Gradients] | None, extra: dict[str, Any]
    ) -> Committed:
        """Pushes and reports, and does so again whenever a process is lost or replaced before the commit."""
        recovery, note = self.context.recovery, None
        if recovery.enabled:
            mark = Mark(self.number, self.position(extra, 1), is_step=True, upcoming=self.upcoming)
            note = recovery.note_step(mark, self.synchronous and self.client.trainers > 1)
        while True:
            try:
                epoch = recovery.view.epoch
                return self.report(self._push(result, gradients) if result else None, epoch, note)
            except ViewChanged as news:
                with self.tracer.span("waiting", "recovery"):
                    recovery.wait_out(news)

    def _push(self, result: StepResult, gradients: Mapping[int, Gradients] | None) -> StepReport:
        """Sends the servers their gradients, and returns the report that asks for them to be committed."""
        push_id, strategy = None, self.options.strategy
        if gradients is not None and self.layout.servers:
            strength = (isinstance(strategy, Servers) and strategy.delay_compensation) or 0.0
            taken_at = self.shards.split(result.params, result.ids) if strength else {}
            push_id = self.new_push_id()
            self.shards.push(
                [
                    Push(push_id, gradients[s], strength, taken_at.get(s, {}))
                    for s in range(self.layout.servers)
                ]
            )
            # Neither an asynchronous trainer nor a replacement may wait for a push that never comes.
            if not self.synchronous or self.context.recovery.enabled:
                self.shards.await_pushes()
        own = gradients.get(self.layout.local, {}) if gradients and self.client.trainers > 1 else {}
        replicated = {param: not isinstance(gradient, Rows) for param, gradient in own.items()}
        # Under staleness the coordinator's state may have moved on, so what is summed goes as a change.
        state, rules = dict(result.state), {} if self.synchronous else self.state_rules
        increments = {n: added(state.pop(n), self.state[n]) for n in result.state if rules.get(n) == "sum"}
        fields = result.weight, result.loss, result.update, state, increments, result.tables, replicated
        return StepReport(push_id, *fields, used=result.used)

    def report(self, report: StepReport | None, epoch: int = 0, note: Note | None = None) -> Committed:
        """Reports to the coordinator, first giving the servers the update's rule if they lack it."""
        if report is not None and not self._has_reported:
            report = dataclasses.replace(report, first_batch=self._first_batch)
        while True:
            with self.tracer.span("waiting", "step"):
                answer = self.client.report(report, epoch, note)
            if not isinstance(answer, RuleWanted):
                break
            assert report is not None
            servers, update = self.groups[-1], report.update
            with self.tracer.span("compiling", "make the servers' rules"):
                make = self.geo.make_rule if self.geo else self.frontend.make_rule
                servers.install(
                    update.key, [make(update, servers.layout, s) for s in range(servers.layout.servers)]
                )
            report = dataclasses.replace(report, rule_installed=True)
        if answer.summary is not None:
            warn_of_findings(answer.summary, self.client.rank, self.synchronous, self.state_paths)
        self.pending, self._has_reported = answer.pending, self._has_reported or report is not None
        return answer

    def _follow(self, committed: Committed, result: StepResult | None, own: Gradients) -> None:
        """Brings this trainer up to a commit, while the servers apply it."""
        summary, self.tables = committed.summary, committed.tables
        if summary is not None and self.shards.local is not None:
            if self.client.trainers > 1:
                share = 0.0 if result is None else result.weight / summary.total_weight
                scale = 1.0 if result and self.options.sums else share
                own = self.replica.sum(own, summary.replicated, scale)
            self.replica.update(self.shards.local, own, summary.update, committed.tables)
        self._adopt(committed)
        self.own_steps = self.step_count if self.synchronous else self.own_steps + 1
        if summary is not None:
            self.frontend.follow(self, committed)

    def _adopt(self, committed: Committed) -> None:
        self.shards.version = committed.version
        self.step_count, self.tables = committed.step_count, committed.tables
        if committed.state:
            self.state = [committed.state.get(number, array) for number, array in enumerate(self.state)]

    def new_push_id(self) -> PushId:
        return PushId(self.client.rank, next(self._push_ids))

    def note_batch(self, arrays: Iterable[Array]) -> None:
        """Takes a checksum of the first batch, by which the coordinator notices a forgotten `shard`."""
        if self._first_batch is None and self.client.trainers > 1:
            self._first_batch = hash(tuple(zlib.crc32(np.asarray(array).tobytes()) for array in arrays))

    def refresh(self) -> None:
        """Under staleness, learns of the other trainers' commits since this one's last step."""
        if not self.synchronous and self.geo is None:
            self._adopt(self.context.coordinator.call(self.client.timeout, Coordinator.status, self.number))

    def begin(self, step_count: int, own_steps: int, state: list[NDArray], tables: frozenset[int]) -> None:
        """Has training start from the shards' new or restored values. All trainers call it together."""
        self.step_count, self.own_steps = step_count, step_count if self.synchronous else own_steps
        self.state, self.tables = state, tables
        strategy = self.options.strategy
        staleness = strategy.staleness if isinstance(strategy, Servers) else 0 if self.synchronous else None
        policy = CommitPolicy(self.layout.servers, staleness, self.options.sums, self.state_rules)
        start = StartingPoint(step_count, state, tables)
        begin = self.context.coordinator.call
        self.client.one(
            "start-up", lambda: begin(self.client.timeout, Coordinator.begin, self.number, policy, start)
        )
        if self.geo is not None:
            self.geo.begin()
        self.frontend.follow(self, None)

    def join(self) -> None:
        """Waits until every trainer has no more batches, and takes part in their steps meanwhile."""
        with self.checkpoints.joining():
            self._idle(CollectiveOp("join", reduce=any))

    def close(self) -> None:
        """Joins for good, and saves the series if steps have followed its last save."""
        if self.closed:
            return
        try:
            if self.usable:
                self._idle(CollectiveOp("close", self.number, reduce=any))
                self.checkpoints.save_last_steps()
            elif self.client.trainers > 1:
                self.context.check()
        finally:
            self._retire()

    def abandon(self, error: BaseException) -> None:
        """Closes after an exception in the user's code, which the other trainers cannot go on without."""
        if self.client.trainers > 1:
            self.client.give_up(error)
        self._retire()

    def attend(self, result: CollectiveResult) -> None:
        with self.lock:
            self.check()
            self.pending = None
            if result.op.kind == "step":
                with self.changing():
                    self._follow(result.value, None, {})
            elif result.op.kind == "placement":
                self.replica.move(result.value)
            elif result.op.kind == "callback":
                if self.callback is not None:
                    self.callback.attend()
            elif not self.frontend.attend(self, result.op):
                self.checkpoints.attend(result)
                return
            if self.frontend.between_steps:
                self.checkpoints.obey_signal()

    def rejoin(self) -> None:
        with self.lock:
            self.frontend.rejoin(self)

    def flush(self) -> None:
        with self.lock:
            if self.usable:
                self.checkpoints.commit_extra_since_join()
                self.hand_over()
                self.frontend.flush(self)
                self.progress.report()
                self.checkpoints.obey_signal()

    def finish(self) -> None:
        with self.lock:
            try:
                if self.usable and self.options.checkpoint is not None:
                    self.catch_up()
                    self.checkpoints.save_last_steps()
            finally:
                self._retire()

    def hand_over(self) -> None:
        """Waits until the servers have all of this trainer's work."""
        with self.changing():
            if self.geo is not None:
                self.geo.hand_over()
            self.groups[-1].flush()

    def catch_up(self) -> None:
        """After a barrier, learns what the other trainers have done, where no commit has said so."""
        if self.geo is None:
            self.refresh()
        else:
            with self.changing():
                self.geo.synchronize()

    def stats(self) -> dict[str, Any]:
        figures = self.progress.figures() | {"step": self.step_count}
        if self.model.keyed:
            figures["keyed"] = self.shards.key_counts()
        return figures | {"servers": self.groups[-1].server_stats()}

    @property
    def usable(self) -> bool:
        context = self.context
        return not (self._failure or context.failure or context.stopped or context.ended)

    def check(self, change: str | None = None) -> None:
        """Raises unless the model can be read or, with the name of a method, changed."""
        if not self.usable:
            self.context.check()
            raise RuntimeError(
                f"This Trainer failed in the middle of an update, with {self._failure!r}. "
                "Make a new one, and restore a checkpoint."
            ) from self._failure
        if change and self.closed:
            raise RuntimeError(f"This Trainer is closed: call {change}() before close(), or inside `with`.")

    @contextlib.contextmanager
    def changing(self, defer_interrupt: bool = True) -> Iterator[None]:
        """Guards work that leaves the model torn if it breaks off."""
        with DeferredInterrupt(defer_interrupt):
            try:
                yield
            except ViewChanged:  # The op that this is a part of begins again.
                raise
            except BaseException as error:
                self._failure = self._failure or error
                self.client.give_up(error)
                raise

    def _idle(self, op: CollectiveOp) -> None:
        self.flush()
        with self.tracer.span("waiting", op.kind):
            self.client.meet(op, None, None)  # The others may still be at work, so there is no limit.
        self.catch_up()
        for participant in list(self.context.participants.values()):
            participant.rejoin()
        self.checkpoints.obey_signal()

    def _retire(self) -> None:
        self.closed = True
        self.checkpoints.close()
        self.context.participants.pop(self.number, None)
        self.context.pinned.discard(self)
