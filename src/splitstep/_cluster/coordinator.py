"""The coordinator: the one place where a job's trainers agree, and where a step is committed.

No method blocks or reads a clock. One that must wait for other processes returns a future, so the
coordinator needs no thread for each trainer, and a test can play any order of events. A request that is
repeated gets the same answer. A failure is given as a value, so that it reaches the user without a traceback
of the coordinator's.
"""

import sys
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from splitstep._cluster.agreement import disagreement
from splitstep._cluster.barrier import Barrier
from splitstep._cluster.commits import CommitLog, CommitPolicy, StartingPoint
from splitstep._cluster.errors import JobError, ViewChanged, late, orphaned, out_of_step
from splitstep._cluster.journal import Journal, Note
from splitstep._cluster.membership import ClusterView, Membership
from splitstep._cluster.reductions import Reductions, Totals
from splitstep._cluster.replacements import Replacements
from splitstep._cluster.settings import Settings, name_at, server_name, trainer_name
from splitstep._cluster.transactions import Transactions
from splitstep._spec.messages import (
    CollectiveOp,
    CollectiveResult,
    Commit,
    Committed,
    Partials,
    RuleWanted,
    StepReport,
    StepSummary,
)

Answer = CollectiveResult | RuleWanted | JobError


class RequestId(NamedTuple):
    """The name of a request. A rank's sequence rises, for each model apart, also across replacements."""

    model: int | None
    rank: int
    sequence: int
    epoch: int = 0
    sender: str = ""


class Welcome(NamedTuple):
    """What a process is told as it enters a job in which processes can be replaced."""

    view: ClusterView
    journal: Journal
    to_copy: dict[int, int] | None = None  # For a server that must copy its shards: each model's version.


class Outbox(Protocol):
    """What the coordinator tells others unasked. None of it waits for an answer."""

    def commit(self, address: str, model: int, shard: int, commit: Commit) -> None: ...

    def drop(self, address: str, model: int) -> None: ...

    def fail(self, address: str, error: JobError) -> None: ...

    def announce(self, news: str, address: str) -> None:
        """Tells the launcher that a process is "lost", or that the job has "recovered" with this one."""


@dataclass
class _Model:
    log: CommitLog
    reductions: Reductions
    step: CollectiveOp
    released: set[int] = field(default_factory=set)
    failure: JobError | None = None
    # The asynchronous trainers that are too far ahead to be answered yet, with their last commit.
    held: dict[int, tuple[Future[Answer], Committed | None]] = field(default_factory=dict)


class Coordinator:
    """The service that the trainers report to. Any thread may call it."""

    def __init__(self, settings: Settings, outbox: Outbox) -> None:
        self.members = Membership(settings)
        self._trainers = settings.trainers
        self._replaceable = settings.replaceable
        self._outbox = outbox
        self._barrier = Barrier(settings.trainers)
        self._models: dict[int, _Model] = {}
        self._latest: dict[tuple[int | None, int], tuple[int, Future[Answer]]] = {}  # By model and rank.
        self._arrived: dict[int, tuple[Future[Answer], Note | None]] = {}
        self._failure: JobError | None = None
        self._transaction = Transactions()
        self._replacements = Replacements(settings.trainers, self.members, self._barrier)
        self._view_waits: list[tuple[int, Future[ClusterView | JobError]]] = []
        self._end: Future[JobError | None] = Future()

    def begin(self, model: int, policy: CommitPolicy, start: StartingPoint) -> None:
        """Takes note of a new model, or of one that has been restored."""
        with self._transaction:
            if model not in self._models:
                # Shards apply commits in order, and each trainer has at most one that some have yet to.
                reductions = Reductions(kept_versions=2 * self._trainers)
                log = CommitLog(policy, self._trainers)
                self._models[model] = _Model(log, reductions, CollectiveOp("step", model))
            self._models[model].log.restart_from(start)

    def report(
        self, request: RequestId, report: StepReport | None, note: Note | None = None
    ) -> Future[Answer]:
        """Takes one trainer's step. The answer to the op "step" is a `Committed`."""
        with self._transaction:
            answer, new = self._admit(request)
            if new and request.model is not None:
                model = self._models[request.model]
                if model.log.policy.staleness == 0:
                    self._arrive(request.rank, model.step, report, answer, note)
                elif note is not None and (
                    error := self._replacements.objection(model.step, {request.rank: note})
                ):
                    self._fail(error)
                elif report is not None and model.log.lacks_rule(report):
                    self._transaction.settle(answer, RuleWanted())
                else:
                    own = None if report is None else model.log.head(self._commit(request.model, [report]))
                    model.held[request.rank] = answer, own
                    if note is not None:
                        self._back_in_step(request.rank)
                        self._replacements.record(request.rank, note, model.step, None)
                    self._barrier.count_step(request.model, request.rank)
                    self._release_held()
            return answer

    def poll(self, request: RequestId) -> Future[Answer]:
        """Answers with where an asynchronous model stands, once the trainer is within its staleness bound."""
        with self._transaction:
            answer, new = self._admit(request)
            if new and request.model is not None:
                self._models[request.model].held[request.rank] = answer, None
                self._release_held()
            return answer

    def collective(
        self, request: RequestId, op: CollectiveOp, value: Any, note: Note | None = None
    ) -> Future[Answer]:
        """Takes a trainer's arrival at the barrier. The answer may be for another op."""
        with self._transaction:
            answer, new = self._admit(request)
            if new:
                self._arrive(request.rank, op, value, answer, note)
            return answer

    def overdue(self, request: RequestId, timeout: float | None) -> Future[Answer]:
        """Gives up on those who are late, unless the request has just been answered.

        They are lost if they can be replaced. Otherwise the job fails, with their names.
        """
        with self._transaction:
            answer, _ = self._admit(request)
            rank, members = request.rank, self.members
            if rank in self._arrived:
                late_ranks, what = self._barrier.absent(), self._barrier.op_of(rank)
            elif request.model in self._models and rank in self._models[request.model].held:
                steps = self._barrier.stepping(request.model, members.returning)
                late_ranks = [rank for rank, count in steps.items() if count == min(steps.values())]
                what = self._models[request.model].step
            else:
                return answer
            names = list(map(trainer_name, late_ranks))
            verdict = self._replacements.judge(rank, late_ranks, timeout) if self._replaceable else "fail"
            if verdict == "wait":
                answer = Future()
                answer.set_result(ViewChanged())  # With no epoch, it has the same request made again.
            elif verdict == "replace":
                for name in names:
                    self._lose(members.addresses[name])
            else:
                self._fail(late(names, str(what), timeout))
            return answer

    def status(self, model: int) -> Committed:
        """Where a model stands now."""
        with self._transaction:
            return self._models[model].log.head()

    def reduce(self, model: int, partials: Partials) -> Future[Totals]:
        """Takes one shard's partials, and answers with the totals over all the shards."""
        with self._transaction:
            answer, totals = self._models[model].reductions.post(partials)
            if (result := self._failure or self._models[model].failure or totals) is not None:
                self._transaction.settle(answer, result)
            return answer

    def reduce_overdue(self, model: int, partials: Partials, timeout: float | None) -> Future[Totals]:
        """Ends a reduction with an error that names who is late, unless it has just been answered."""
        with self._transaction:
            servers, absent = (
                self._models[model].log.policy.servers,
                self._models[model].reductions.absent(partials),
            )
        if names := [server_name(shard) if shard < servers else "the trainers" for shard in absent]:
            self.fail_update(model, late(names, "the optimizer's update", timeout))
        return self.reduce(model, partials)

    def fail_update(self, model: int, error: JobError) -> None:
        """Passes the error of a shard that cannot finish a commit on to the shards that wait for it."""
        with self._transaction:
            found = self._models[model]
            found.failure = found.failure or error
            for answer in found.reductions.unanswered():
                self._transaction.settle(answer, found.failure)

    def release(self, model: int, rank: int) -> None:
        """Frees a model, here and on the servers, once every trainer has dropped it."""
        with self._transaction:
            self._latest[model, rank] = sys.maxsize, Future()  # Whatever comes now is a repeat.
            if (found := self._models.get(model)) is not None:
                found.released.add(rank)
                if len(found.released) == self._trainers:
                    del self._models[model]
                    for address in filter(None, self.members.view.servers):
                        self._transaction.then(partial(self._outbox.drop, address, model))

    def fail(self, error: JobError) -> None:
        """Fails the job. The first failure answers every request from then on."""
        with self._transaction:
            self._fail(error)

    def enter(self, address: str) -> Future[Welcome | JobError]:
        """Admits a process. One that had its name before is lost, if that was not known yet."""
        answer: Future[Welcome | JobError] = Future()
        with self._transaction:
            if (predecessor := self.members.addresses.get(name_at(address))) is not None:
                self._lose(predecessor)
            rank, to_copy = self.members.rank_at(address), None
            if self.members.enter(address):
                to_copy = {number: model.log.head().version for number, model in self._models.items()}
            elif rank is None and address != name_at(address):
                self._transaction.then(partial(self._outbox.announce, "recovered", address))
            if rank is None:
                self._view_changed()
            journal = Journal() if rank is None else self._replacements.journals[rank].copy()
            self._transaction.settle(answer, self._failure or Welcome(self.members.view, journal, to_copy))
        return answer

    def attach(self, model: int, rank: int) -> Committed:
        """Where a running model stands, for a replacement."""
        with self._transaction:
            if model not in self._models:
                raise out_of_step(trainer_name(rank), f"the job has freed the script's Trainer {model}.")
            return self._models[model].log.whole_head()

    def peek(self) -> ClusterView:
        """Returns the present view of the servers, even while one is still copying its shards."""
        return self.members.view

    def copied(self, address: str) -> None:
        """Takes note that a new server has copied its shards, and puts it in the view."""
        with self._transaction:
            if address not in self.members.lost:
                self.members.copied(address)
                self._view_changed()
                self._transaction.then(partial(self._outbox.announce, "recovered", address))

    def lose(self, address: str) -> None:
        """Shuts a process out of the job, so that the launcher replaces it."""
        with self._transaction:
            self._lose(address)

    def await_view(self, after: int, lost: str | None) -> Future[ClusterView | JobError]:
        """Shuts out the process `lost`, if given, and answers with the first settled view past an epoch."""
        answer: Future[ClusterView | JobError] = Future()
        with self._transaction:
            if lost is not None:
                self._lose(lost)
            self._view_waits.append((after, answer))
            self._release_view_waits()
        return answer

    def leave(self, rank: int) -> None:
        """Takes note that a trainer's script has ended, and all that follows it."""
        with self._transaction:
            self.members.leave(rank)
            self._back_in_step(rank)
            if self.members.over:
                self._transaction.settle(self._end, None)

    def await_end(self) -> Future[JobError | None]:
        """Answers when every trainer has left, or with the job's failure."""
        return self._end

    def _admit(self, request: RequestId) -> tuple[Future[Answer], bool]:
        """The future of a request's answer, and whether the request is yet to be acted on."""
        sequence, answer = self._latest.get(request[:2], (-1, None))
        if answer is not None and request.sequence <= sequence:
            return answer, False  # Nobody waits for the answer to an older one.
        answer = Future()
        if request.sender in self.members.lost:
            return answer, False
        self._latest[request[:2]] = request.sequence, answer
        self._replacements.excused.discard(request.rank)
        stale = request.epoch != self.members.view.epoch
        if self._failure is not None or stale:
            self._transaction.settle(answer, self._failure or ViewChanged(request.epoch))
        return answer, self._failure is None and not stale

    def _arrive(
        self, rank: int, op: CollectiveOp, value: Any, answer: Future[Answer], note: Note | None
    ) -> None:
        try:
            full = self._barrier.arrive(rank, op, value)
        except JobError as error:
            returning = min(self.members.returning, default=None)
            self._fail(error if returning is None else out_of_step(trainer_name(returning), str(error)))
            return
        self._arrived[rank] = answer, note
        if note is not None:
            self._replacements.arrived(rank, op, note)
        if full is None:
            if self._replaceable and any(map(self.members.has_left, self._barrier.absent())):
                self._fail(out_of_step(trainer_name(rank), f"it is in {op}, and they have finished."))
            self._release_held()
            return
        self._carry_out(*full)

    def _carry_out(self, op: CollectiveOp, values: list[Any]) -> None:
        """Answers all the trainers, which have come to the barrier, with the result of the chosen op."""
        if self._replaceable:
            notes = {rank: note for rank, (_, note) in self._arrived.items()}
            if error := self._replacements.objection(op, notes):
                self._fail(error)
                return
        if op.model in self._models and op == (model := self._models[op.model]).step:
            reports = {rank: report for rank, report in enumerate(values) if report is not None}
            if difference := disagreement({rank: report.update.facts for rank, report in reports.items()}):
                self._fail(JobError(f"The trainers do not make the same step: {difference}"))
                return
            if reports and model.log.lacks_rule(reports[first := min(reports)]):
                self._barrier.withdraw(first)
                self._transaction.settle(self._arrived.pop(first)[0], RuleWanted())
                return
            result = model.log.head(self._commit(op.model, list(reports.values())) if reports else None)
        else:
            result = op.reduce(values)
        if self._replaceable:
            self._replacements.chosen(op)
        for rank in range(self._trainers):
            answer, note = self._arrived.pop(rank)
            own = result if op.root in (None, rank) else None
            if self._replaceable:
                self._back_in_step(rank)
                self._replacements.record(rank, note if self._barrier.op_of(rank) == op else None, op, own)
            self._transaction.settle(answer, CollectiveResult(op, own))
        self._barrier.open(op)

    def _commit(self, model: int, reports: list[StepReport]) -> StepSummary:
        log, view = self._models[model].log, self.members.view
        commit, summary = log.commit(reports)
        for shard, address in view.placements(log.policy.servers):
            self._transaction.then(partial(self._outbox.commit, address, model, shard, commit))
        return summary

    def _release_held(self) -> None:
        """Answers the asynchronous trainers that are within their bound of the slowest."""
        for number, model in self._models.items():
            if not model.held:
                continue
            ready, bound = list(model.held), model.log.policy.staleness
            if bound is not None:
                steps = self._barrier.stepping(number, self.members.returning)
                limit = min(steps.values(), default=0) + bound
                ready = [rank for rank in ready if steps.get(rank, 0) <= limit]
            for rank in ready:
                answer, own = model.held.pop(rank)
                committed = model.log.head(own.summary if own else None, self._barrier.urgent())
                if own is not None:  # So each count is seen by one trainer, however long it was held.
                    committed = replace(committed, step_count=own.step_count)
                self._transaction.settle(answer, CollectiveResult(model.step, committed))

    def _back_in_step(self, rank: int) -> None:
        if rank in self.members.returning:
            self.members.returning.remove(rank)
            self._barrier.level(rank, self.members.returning)
            self._replacements.restart_waits()
            address = self.members.addresses[trainer_name(rank)]
            self._transaction.then(partial(self._outbox.announce, "recovered", address))

    def _lose(self, address: str) -> None:
        epoch = self.members.view.epoch
        if self._failure is not None or not self.members.lose(address):
            return
        self._transaction.then(partial(self._outbox.announce, "lost", address))
        self._replacements.restart_waits()
        if (shard := self.members.orphan()) is not None:
            self._fail(orphaned(shard))
        elif self.members.view.epoch != epoch:
            if (rank := self.members.rank_at(address)) is not None:
                self._latest = {key: latest for key, latest in self._latest.items() if key[1] != rank}
                for model in self._models.values():
                    model.held.pop(rank, None)
                    model.released.discard(rank)
            self._view_changed()

    def _view_changed(self) -> None:
        """Breaks off all that is not committed, after a process has left or entered the job."""
        self._replacements.restart_waits()
        for rank, (answer, _) in self._arrived.items():
            self._barrier.withdraw(rank)
            self._transaction.settle(answer, ViewChanged(self.members.view.epoch - 1))
        self._arrived.clear()
        self._release_held()
        self._release_view_waits()

    def _release_view_waits(self) -> None:
        view, waits, self._view_waits = self.members.view, self._view_waits, []
        for after, answer in waits:
            if self._failure is not None or (self.members.settled and view.epoch > after):
                self._transaction.settle(answer, self._failure or view)
            else:
                self._view_waits.append((after, answer))

    def _fail(self, error: JobError) -> None:
        if self._failure is not None:
            return
        self._failure = error
        waiting: list[Future[Any]] = [self._end, *(answer for _, answer in self._latest.values())]
        for model in self._models.values():
            waiting += model.reductions.unanswered()
        for answer in waiting:
            self._transaction.settle(answer, error)
        self._release_view_waits()
        for address in self.members.addresses.values():
            self._transaction.then(partial(self._outbox.fail, address, error))
