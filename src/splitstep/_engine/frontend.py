"""What a front end gives the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Protocol

from splitstep._engine.checkpoints import Checkpoint
from splitstep._spec.arrays import Array, NDArray
from splitstep._spec.layout import Layout
from splitstep._spec.messages import CollectiveOp, Committed, State, Update
from splitstep._spec.strategies import Strategy
from splitstep._tables.ids import UniqueIds
from splitstep._tables.rule import UpdateRule

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine
    from splitstep._engine.shards import ShardGroup


class Frontend(Protocol):
    """The part of training that needs a framework. It must not keep the engine alive."""

    @property
    def can_start_again(self) -> bool:
        """Whether `start` may be called a second time."""

    @property
    def between_steps(self) -> bool:
        """Whether the last commit completed a step of the user's loop, so that the job may stop here."""

    def start(self, shards: "ShardGroup") -> None:
        """Gives start values to the shards in `shards.mine`."""

    def make_rule(self, update: Update, layout: Layout, shard: int) -> UpdateRule:
        """The rule that `update` names, for one shard. The update may be another trainer's."""

    def all_reduce(
        self, engine: "Engine", arrays: Sequence[Array | None], like: Sequence[int], scale: float
    ) -> Sequence[Array] | None:
        """The sums over the trainers of `scale * array`, by the framework's own collectives.

        `like` are the params whose gradients these are, and `None` stands for zeros. Every trainer must
        return `None` alike to leave the sum to the engine, which sends the arrays by RPC.
        """

    def follow(self, engine: "Engine", committed: Committed | None) -> None:
        """Hears of a commit, joined or not, or with `None` of start values or restored ones."""

    def flush(self, engine: "Engine") -> None:
        """Hears that this trainer is about to wait for the others, in `join` or `close`."""

    def rejoin(self, engine: "Engine") -> None:
        """Hears that the wait is over. The other trainers that it is over for hear so too."""

    def attend(self, engine: "Engine", op: CollectiveOp) -> bool:
        """Takes part in an op that other trainers asked for, if it is the front end's own, and says so."""


@dataclass(frozen=True)
class Options:
    """The settings that every kind of Trainer has."""

    strategy: Strategy
    sums: bool = False  # Whether the trainers' losses are added, and not weighed.
    seed: int = 0
    checkpoint: Checkpoint | None = None
    timeout: float | None = 1800
    combine_state: Mapping[str, str] | None = None  # The user's rules, by path.

    def __post_init__(self) -> None:
        seed, timeout = self.seed, self.timeout
        if isinstance(seed, bool) or not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**63:
            raise TypeError(f"seed must be an int of at most 64 bits, not {seed!r}.")
        if self.checkpoint is not None and not isinstance(self.checkpoint, Checkpoint):
            raise TypeError(f"checkpoint must be a Checkpoint(path, every=steps), not {self.checkpoint!r}.")
        if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) <= 1e9):
            raise ValueError(
                f"timeout must be a positive number of seconds, or None for no limit, not {timeout!r}."
            )


@dataclass(frozen=True, slots=True)
class StepResult:
    """What one trainer has computed from a batch of positive weight.

    A table's gradient is a buffer with a row for each of `ids`, in their order. Any other is whole.
    """

    weight: float
    loss: NDArray
    update: Update
    ids: UniqueIds
    gradients: Mapping[int, Array] | None  # By param. With `None` nothing is pushed.
    params: Mapping[int, Array] = field(default_factory=dict)  # As `ShardGroup.pull` gave them.
    state: State = field(default_factory=dict)  # The arrays of the model's state that have new values.
    tables: frozenset[int] = frozenset()  # The params that later steps leave without rows, not with zeros.
    update_by_rows: frozenset[int] = frozenset()  # For Geo: params whose other rows an update leaves alone.
    used: frozenset[int] = frozenset()  # See `StepReport`.
