"""Turns trainers' reports into commits: a state machine with no I/O.

A synchronous commit is made of every active trainer's report, and an asynchronous one of a single report.
Nothing else tells the two apart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splitstep._spec.arrays import NDArray, is_inexact, widened
from splitstep._spec.messages import CollectiveOp, Commit, Committed, State, StepReport, StepSummary


@dataclass(frozen=True)
class CommitPolicy:
    """When a model's commits are made, and where they go."""

    servers: int
    staleness: int | None  # 0 is synchronous.
    sums: bool  # Whether gradients are added as they are, and not weighed.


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

    def restart_from(self, start: StartingPoint) -> None:
        """Versions go on counting, so that no message from before is taken for a new one."""
        self._step_count, self._start, self._tables = start.step_count, start.state, start.tables
        self._changed = {}

    def lacks_rule(self, report: StepReport) -> bool:
        """Whether the servers have yet to be given the rule that this report names."""
        if report.rule_installed:
            self._rules.add(report.update.key)
        return bool(self.policy.servers) and report.update.key not in self._rules

    def commit(self, reports: Sequence[StepReport]) -> tuple[Commit, StepSummary]:
        """The commit point. `reports` are in trainer order, and the first one's update is run."""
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
        summary = StepSummary(np.array(loss, first.loss.dtype), total, first.update, replicated, same, used)
        return Commit(self._version, pushes, first.update, self._tables), summary

    def head(self, summary: StepSummary | None = None, pending: CollectiveOp | None = None) -> Committed:
        return Committed(self._version, self._step_count, self._changed, self._tables, summary, pending)

    def _new_state(self, reports: Sequence[StepReport], shares: Sequence[float]) -> State:
        state = {}
        for number in {number for report in reports for number in report.state}:
            old = self._changed.get(number, self._start[number])
            state[number] = combined([report.state.get(number, old) for report in reports], shares)
        for report in reports:
            for number, increment in report.state_increments.items():
                old = state.get(number, self._changed.get(number, self._start[number]))
                state[number] = np.asarray(old + increment, old.dtype)
        return state

    def _began_alike(self, reports: Sequence[StepReport]) -> bool:
        """True once: when the last trainer's first batch turns out to be the same as all the others'."""
        new = [report.first_batch for report in reports if report.first_batch is not None]
        self._first_batches += new
        return (
            bool(new) and 1 < len(self._first_batches) == self._trainers and len({*self._first_batches}) == 1
        )


def combined(arrays: Sequence[NDArray], shares: Sequence[float]) -> NDArray:
    """The trainers' new values of one array of state, as one: floats are averaged, others are the first's.

    Values on which all agree keep their bits.
    """
    if len(arrays) == 1 or not is_inexact(arrays[0].dtype):
        return arrays[0]
    total = sum(widened(array) * share for array, share in zip(arrays, shares, strict=True))
    agreed = np.logical_and.reduce([array == arrays[0] for array in arrays])
    return np.where(agreed, arrays[0], np.asarray(total, arrays[0].dtype))
