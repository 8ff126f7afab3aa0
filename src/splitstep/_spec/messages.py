"""The messages of a step, in the order in which they are sent.

A trainer pulls, computes, pushes its gradient to the shards, and reports to the coordinator. The coordinator
makes a commit of the reports, and sends it to the shards. Only a commit changes the model. Commits are
numbered from 1, and the *version* of a shard is the number of the last one that it has applied.

The dataclasses have no `slots`, with which pickling them would run Python code.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from splitstep._spec.arrays import Gradients, NDArray

State = Mapping[int, NDArray]  # Some arrays of the state that a model carries but does not train.


class Pull(NamedTuple):
    """A request for values that have every commit up to `version` in them."""

    version: int
    wanted: Mapping[int, NDArray | slice | None]  # By array: some rows' ids, a range of rows, or all.


class Pulled(NamedTuple):
    """The answer to a `Pull`."""

    values: dict[int, NDArray]
    seconds: float  # How long the shard took, mostly in waiting for the version.


class PushId(NamedTuple):
    """The name of a push. Each trainer numbers its own in increasing order."""

    rank: int
    sequence: int


@dataclass(frozen=True)
class Push:
    """One trainer's unscaled gradient for one shard, which stages it until a commit names it."""

    id: PushId
    gradients: Gradients
    compensation: float = 0.0  # The λ of DC-ASGD.
    taken_at: Gradients = field(default_factory=dict)  # With `compensation`: the params as they were pulled.


@dataclass(frozen=True)
class Update:
    """Which `UpdateRule` a commit runs, and with what. No field may need a framework to be unpickled."""

    key: str  # The same on every trainer for the same rule.
    arguments: Any = ()
    source: bytes = b""  # What another trainer's front end needs to make the rule.
    counts: bool = True  # Whether the commit adds to the step count.
    facts: Mapping[str, str] = field(default_factory=dict)  # What the reports of one commit must agree on.


@dataclass(frozen=True)
class StepReport:
    """One trainer's weight, loss and state for a step. A trainer whose batch has weight 0 sends `None`."""

    push: PushId | None
    weight: float
    loss: NDArray
    update: Update
    state: State = field(default_factory=dict)  # New values. The arrays left out are unchanged.
    state_increments: State = field(default_factory=dict)  # What to add to arrays that are not in `state`.
    tables: frozenset[int] = frozenset()
    # Of the params that every trainer holds, those with a gradient, and whether it is whole.
    replicated: Mapping[int, bool] = field(default_factory=dict)
    first_batch: int | None = None  # A checksum, in a trainer's first report.
    rule_installed: bool = False  # In answer to `RuleWanted`.
    used: frozenset[int] = frozenset()  # The front end's own numbers for the params that have a gradient.


@dataclass(frozen=True)
class RuleWanted:
    """The coordinator's answer to a report whose rule the servers lack: install it, and report again."""


@dataclass(frozen=True)
class Commit:
    """One change of the model: a rule applied to a weighted sum of pushes, added in the order given."""

    version: int
    pushes: Sequence[tuple[PushId, float]]
    update: Update
    tables: frozenset[int]  # The params that the loss has used as tables so far, on any trainer.


@dataclass(frozen=True)
class Partials:
    """One shard's part of some reductions within a commit, such as its part of a global norm."""

    version: int
    stage: int
    shard: int
    shards: int
    values: Sequence[NDArray]
    combine: Sequence[str]  # The name of a NumPy ufunc for each value.


@dataclass(frozen=True)
class StepSummary:
    """What the reports of one commit add up to. Its size does not depend on how many there were."""

    loss: NDArray
    total_weight: float
    update: Update
    replicated: Mapping[int, bool]
    same_batches: bool  # Every trainer began with the same batch.
    used: frozenset[int] = frozenset()  # By any trainer.
    unequal_state: int | None = None  # An array of state whose values could not be combined.


@dataclass(frozen=True)
class CollectiveOp:
    """Something that all the trainers do together, beginning with a barrier."""

    kind: str
    model: int | None = None  # Which Trainer of the script, by order of construction.
    urgent: bool = False  # It goes before whatever the others came for, and they take part.
    inner: bool = False  # It is a stage of another op, which all take part in.
    reduce: Callable[[list[Any]], Any] = list  # What the coordinator makes of the trainers' values.
    root: int | None = None  # The only trainer that gets the result, if not all do.
    overwrites: bool = False  # It gives the model other values, so it must not be left half done.

    def __str__(self) -> str:
        return self.kind if self.model is None else f"{self.kind} (Trainer {self.model})"


class CollectiveResult(NamedTuple):
    """The op that a barrier chose, and its result. A trainer that came for another op gave `None`."""

    op: CollectiveOp
    value: Any


@dataclass(frozen=True)
class Committed:
    """Where a model stands, as the coordinator tells a trainer."""

    version: int
    step_count: int
    state: State  # The arrays that steps have changed.
    tables: frozenset[int]
    summary: StepSummary | None = None  # Of the commit that answers a report, if there was one.
    pending: CollectiveOp | None = None  # An urgent op that another trainer is waiting in.
