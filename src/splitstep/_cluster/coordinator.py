"""The coordinator: the one place where a job's trainers agree, and where a step is committed.

No method blocks or reads a clock. One that must wait for other processes returns a future, so the
coordinator needs no thread for each trainer, and a test can play any order of events. A request that is
repeated gets the same answer. A failure is given as a value, so that it reaches the user without a traceback
of the coordinator's.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from splitstep._cluster.agreement import disagreement
from splitstep._cluster.barrier import Barrier
from splitstep._cluster.commits import CommitLog, CommitPolicy, StartingPoint
from splitstep._cluster.errors import JobError, late
from splitstep._cluster.reductions import Reductions, Totals
from splitstep._cluster.settings import server_name, trainer_name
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
    """The name of a request. A trainer numbers them in increasing order, for each model apart."""

    model: int | None
    rank: int
    sequence: int


class Outbox(Protocol):
    """What the coordinator tells other processes unasked. None of it waits for an answer."""

    def commit(self, server: int, model: int, commit: Commit) -> None: ...

    def drop(self, server: int, model: int) -> None: ...

    def fail(self, error: JobError) -> None: ...


@dataclass
class _Model:
    log: CommitLog
    reductions: Reductions
    step: CollectiveOp
    released: set[int] = field(default_factory=set)
    failure: JobError | None = None
    # The asynchronous trainers that are too far ahead to be answered yet, with their last commit.
    held: dict[int, tuple[Future[Answer], StepSummary | None]] = field(default_factory=dict)


class Coordinator:
    """The service that the trainers report to. Any thread may call it."""

    def __init__(self, trainers: int, outbox: Outbox) -> None:
        self._trainers = trainers
        self._outbox = outbox
        self._barrier = Barrier(trainers)
        self._models: dict[int, _Model] = {}
        self._latest: dict[tuple[int | None, int], tuple[int, Future[Answer]]] = {}  # By model and rank.
        self._arrived: dict[int, Future[Answer]] = {}
        self._failure: JobError | None = None
        self._lock = threading.Lock()
        self._effects: list[Callable[[], object]] = []

    def begin(self, model: int, policy: CommitPolicy, start: StartingPoint) -> None:
        """Takes note of a new model, or of one that has been restored."""
        with self._transaction():
            if model not in self._models:
                # Shards apply commits in order, and each trainer has at most one that some have yet to.
                reductions = Reductions(kept_versions=2 * self._trainers)
                log = CommitLog(policy, self._trainers)
                self._models[model] = _Model(log, reductions, CollectiveOp("step", model))
            self._models[model].log.restart_from(start)

    def report(self, request: RequestId, report: StepReport | None) -> Future[Answer]:
        """Takes one trainer's step. The answer to the op "step" is a `Committed`."""
        with self._transaction():
            answer, new = self._admit(request)
            if new and request.model is not None:
                model = self._models[request.model]
                if model.log.policy.staleness == 0:
                    self._arrive(request.rank, model.step, report, answer)
                elif report is not None and model.log.lacks_rule(report):
                    self._answer(answer, RuleWanted())
                else:
                    summary = None if report is None else self._commit(request.model, [report])
                    model.held[request.rank] = answer, summary
                    self._barrier.count_step(request.model, request.rank)
                    self._release_held()
            return answer

    def poll(self, request: RequestId) -> Future[Answer]:
        """Answers as for an asynchronous step, without counting one."""
        with self._transaction():
            answer, new = self._admit(request)
            if new and request.model is not None:
                self._models[request.model].held[request.rank] = answer, None
                self._release_held()
            return answer

    def collective(self, request: RequestId, op: CollectiveOp, value: Any) -> Future[Answer]:
        """Takes a trainer's arrival at the barrier. The answer may be for another op."""
        with self._transaction():
            answer, new = self._admit(request)
            if new:
                self._arrive(request.rank, op, value, answer)
            return answer

    def overdue(self, request: RequestId, timeout: float | None) -> Future[Answer]:
        """Fails the job, naming who is late, unless the request has just been answered."""
        with self._transaction():
            answer, _ = self._admit(request)
            if request.rank in self._arrived:
                late_ranks, what = self._barrier.absent(), self._barrier.op_of(request.rank)
            elif request.model in self._models and request.rank in self._models[request.model].held:
                steps, what = self._barrier.stepping(request.model), self._models[request.model].step
                late_ranks = [rank for rank, count in steps.items() if count == min(steps.values())]
            else:
                return answer
            self._fail(late(list(map(trainer_name, late_ranks)), str(what), timeout))
            return answer

    def status(self, model: int) -> Committed:
        with self._transaction():
            return self._models[model].log.head()

    def reduce(self, model: int, partials: Partials) -> Future[Totals]:
        """Takes one shard's partials, and answers with the totals over all the shards."""
        with self._transaction():
            answer, totals = self._models[model].reductions.post(partials)
            if (result := self._failure or self._models[model].failure or totals) is not None:
                self._answer(answer, result)
            return answer

    def reduce_overdue(self, model: int, partials: Partials, timeout: float | None) -> Future[Totals]:
        """Ends a reduction with an error that names who is late, unless it has just been answered."""
        with self._transaction():
            servers, absent = (
                self._models[model].log.policy.servers,
                self._models[model].reductions.absent(partials),
            )
        if names := [server_name(shard) if shard < servers else "the trainers" for shard in absent]:
            self.fail_update(model, late(names, "the optimizer's update", timeout))
        return self.reduce(model, partials)

    def fail_update(self, model: int, error: JobError) -> None:
        """Passes the error of a shard that cannot finish a commit on to the shards that wait for it."""
        with self._transaction():
            found = self._models[model]
            found.failure = found.failure or error
            for answer in found.reductions.unanswered():
                self._answer(answer, found.failure)

    def release(self, model: int, rank: int) -> None:
        """Frees a model, here and on the servers, once every trainer has dropped it."""
        with self._transaction():
            self._latest[model, rank] = sys.maxsize, Future()  # Whatever comes now is a repeat.
            if (found := self._models.get(model)) is not None:
                found.released.add(rank)
                if len(found.released) == self._trainers:
                    del self._models[model]
                    servers = range(found.log.policy.servers)
                    self._effects += [partial(self._outbox.drop, server, model) for server in servers]

    def fail(self, error: JobError) -> None:
        """Fails the job. The first failure answers every request from then on."""
        with self._transaction():
            self._fail(error)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """Changes the state under the lock, and sends what that calls for after releasing it."""
        with self._lock:
            try:
                yield
            finally:
                effects, self._effects = self._effects, []
        for effect in effects:
            effect()

    def _admit(self, request: RequestId) -> tuple[Future[Answer], bool]:
        """The future of a request's answer, and whether the request is yet to be acted on."""
        sequence, answer = self._latest.get(request[:2], (-1, None))
        if answer is not None and request.sequence <= sequence:
            return answer, False  # Nobody waits for the answer to an older one.
        answer = Future()
        self._latest[request[:2]] = request.sequence, answer
        if self._failure is not None:
            self._answer(answer, self._failure)
        return answer, self._failure is None

    def _arrive(self, rank: int, op: CollectiveOp, value: Any, answer: Future[Answer]) -> None:
        try:
            full = self._barrier.arrive(rank, op, value)
        except JobError as error:
            self._fail(error)
            return
        self._arrived[rank] = answer
        if full is None:
            self._release_held()
            return
        op, values = full
        if op.model in self._models and op == (model := self._models[op.model]).step:
            reports = {rank: report for rank, report in enumerate(values) if report is not None}
            if difference := disagreement({rank: report.update.facts for rank, report in reports.items()}):
                self._fail(JobError(f"The trainers do not make the same step: {difference}"))
                return
            if reports and model.log.lacks_rule(reports[first := min(reports)]):
                self._barrier.withdraw(first)
                self._answer(self._arrived.pop(first), RuleWanted())
                return
            result = model.log.head(self._commit(op.model, list(reports.values())) if reports else None)
        else:
            result = op.reduce(values)
        self._barrier.open(op)
        for rank in range(self._trainers):
            self._answer(
                self._arrived.pop(rank), CollectiveResult(op, result if op.root in (None, rank) else None)
            )

    def _commit(self, model: int, reports: list[StepReport]) -> StepSummary:
        log = self._models[model].log
        commit, summary = log.commit(reports)
        self._effects += [
            partial(self._outbox.commit, server, model, commit) for server in range(log.policy.servers)
        ]
        return summary

    def _release_held(self) -> None:
        """Answers the asynchronous trainers that are within their bound of the slowest."""
        for number, model in self._models.items():
            if not model.held:
                continue
            ready, bound = list(model.held), model.log.policy.staleness
            if bound is not None:
                steps = self._barrier.stepping(number)
                limit = min(steps.values(), default=0) + bound
                ready = [rank for rank in ready if steps.get(rank, 0) <= limit]
            for rank in ready:
                answer, summary = model.held.pop(rank)
                self._answer(
                    answer, CollectiveResult(model.step, model.log.head(summary, self._barrier.urgent()))
                )

    def _fail(self, error: JobError) -> None:
        if self._failure is not None:
            return
        self._failure = error
        waiting: list[Future[Any]] = [answer for _, answer in self._latest.values()]
        for model in self._models.values():
            waiting += model.reductions.unanswered()
        for answer in waiting:
            self._answer(answer, error)
        self._effects.append(partial(self._outbox.fail, error))

    def _answer(self, answer: Future[Any], value: Any) -> None:
        self._effects.append(partial(_settle, answer, value))


def _settle(answer: Future[Any], value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # The first answer stands.
        answer.set_result(value)
