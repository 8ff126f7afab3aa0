"""Turns trainers' reports into commits: a state machine with no I/O.

A synchronous commit is made of every active trainer's report, and an asynchronous one of a single report.
Nothing else tells the two apart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from splitstep._spec.arrays import NDArray, is_inexact
from splitstep._spec.messages import CollectiveOp, Commit, Committed, State, StepReport, StepSummary
from splitstep._spec.state import combined


@dataclass(frozen=True)
class CommitPolicy:
    """When a model's commits are made, and where they go."""

    servers: int
    staleness: int | None  # 0 is synchronous.
    sums: bool  # Whether gradients are added as they are, and not weighed.
    state_rules: Mapping[int, str] = field(default_factory=dict)  # By array, from `combine_state`.


@dataclass(frozen=True)
class StartingPoint:
    """What the coordinator keeps of a model that has just been initialised or restored."""

    step_count: int
    state: Sequence[NDArray]
    tables: frozenset[int]


class CommitLog:
    """The head of one model's sequence of commits."""

    def __init__(self, policy: CommitPolicy, trainers: int) -> None:
        self.policy = policy
        self._trainers = trainers
        self._version = self._step_count = 0
        self._start: Sequence[NDArray] = ()
        self._changed: State = {}
        self._tables: frozenset[int] = frozenset()
        self._rules: set[str] = set()
        self._first_batches: list[int] = []
        self._found_unequal_state = False

    def restart_from(self, start: StartingPoint) -> None:
        """Takes the step count, the state and the tables of a model that is new or restored.

        Versions go on counting, so that no message from before is taken for a new one.
        """
        self._step_count, self._start, self._tables = start.step_count, start.state, start.tables
        self._changed = {}

    def lacks_rule(self, report: StepReport) -> bool:
        """Whether the servers have yet to be given the rule that this report names."""
        if report.rule_installed:
            self._rules.add(report.update.key)
        return bool(self.policy.servers) and report.update.key not in self._rules

    def commit(self, reports: Sequence[StepReport]) -> tuple[Commit, StepSummary]:
        """Makes the next commit from `reports`, which are in trainer order. The first one's update is run."""
        first, total = reports[0], math.fsum([report.weight for report in reports])
        shares = [report.weight / total for report in reports]
        scales = [1.0] * len(reports) if self.policy.sums else shares
        loss, pushes = 0.0, []
        replicated: dict[int, bool] = {}
        for report, scale in zip(reports, scales, strict=True):
            loss += scale * float(report.loss)
            if report.push is not None:
                pushes.append((report.push, scale))
            if not report.tables <= self._tables:
                self._tables |= report.tables
            for param, whole in report.replicated.items():
                replicated[param] = whole or replicated.get(param, False)
        self._changed = {**self._changed, **self._new_state(reports, shares)}
        self._version += 1
        self._step_count += first.update.counts
        same, used = self._began_alike(reports), first.used.union(*[report.used for report in reports[1:]])
        findings = same, used, self._unequal_state(reports)
        summary = StepSummary(np.array(loss, first.loss.dtype), total, first.update, replicated, *findings)
        return Commit(self._version, pushes, first.update, self._tables), summary

    def head(self, summary: StepSummary | None = None, pending: CollectiveOp | None = None) -> Committed:
        return Committed(self._version, self._step_count, self._changed, self._tables, summary, pending)

    def whole_head(self) -> Committed:
        """Returns where the model stands, with all of its state, for a trainer that has seen none of it."""
        state = {**dict(enumerate(self._start)), **self._changed}
        return Committed(self._version, self._step_count, state, self._tables)

    def _new_state(self, reports: Sequence[StepReport], shares: Sequence[float]) -> State:
        state = {}
        for number in {number for report in reports for number in report.state}:
            old = self._changed.get(number, self._start[number])
            news, rule = (
                [report.state.get(number, old) for report in reports],
                self.policy.state_rules.get(number),
            )
            if self.policy.staleness != 0 and rule in ("max", "min"):  # The report may not have seen `old`.
                news.append(old.astype(news[0].dtype))
            state[number] = combined(news, shares, rule, old)
        for report in reports:
            for number, increment in report.state_increments.items():
                old = state.get(number, self._changed.get(number, self._start[number]))
                state[number] = np.asarray(
                    old + increment, (old if is_inexact(old.dtype) else increment).dtype
                )
        return state

    def _unequal_state(self, reports: Sequence[StepReport]) -> int | None:
        """Finds, only once, integer state that differs between trainers and has no rule to combine it."""
        if self._found_unequal_state or len(reports) == 1:
            return None
        for number, first in reports[0].state.items():
            if number not in self.policy.state_rules and not is_inexact(first.dtype):
                self._found_unequal_state = any(
                    not np.array_equal(report.state.get(number, first), first) for report in reports[1:]
                )
                if self._found_unequal_state:
                    return number
        return None

    def _began_alike(self, reports: Sequence[StepReport]) -> bool:
        """Whether these reports are the first to show that all the trainers began with the same batch."""
        new = [report.first_batch for report in reports if report.first_batch is not None]
        self._first_batches += new
        return (
            bool(new) and 1 < len(self._first_batches) == self._trainers and len({*self._first_batches}) == 1
        )
