"""What a front end gives the engine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Protocol

from splitstep._checkpoint import CheckpointReader
from splitstep._checkpoint.matching import Name, WarmStart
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


@dataclass(frozen=True)
class FrontendState:
    """What a checkpoint holds of a front end's own. No later step may change it."""

    arrays: Mapping[Name, NDArray] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)  # JSON.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Further names of params, with their paths.


class CheckpointHooks(Protocol):
    """How a front end saves and restores what it keeps outside the shards. By default that is nothing."""

    @property
    def behind(self) -> bool:
        """Whether what this trainer keeps is out of date, so that another must be the one to save it."""
        return False

    @property
    def repeats(self) -> int:
        """How many commits that have been made a replacement's script would come to a second time."""
        return 0

    def trainer_data(self) -> dict[str, Any]:
        """JSON that is saved for each trainer."""
        return {}

    def position(self) -> Any:
        """The front end's place in training, as plain data that each report carries for a replacement."""
        return None

    def attach(self, engine: "Engine", position: Any) -> None:
        """Takes up a lost trainer's work in its replacement.

        It is called in place of `start`. `position` is that of the last committed report.
        """
        return

    def snapshot(self, engine: "Engine") -> FrontendState:
        """Returns the front end's own state for a save.

        It is called on the one trainer that writes a save, before the engine's state is read.
        """
        return FrontendState()

    def expects(self, saved: CheckpointReader) -> Sequence[tuple[str, str, tuple[int, ...], Any]]:
        """The part, path, shape and dtype of each further array that `saved` must have to be restored."""
        return ()

    def load(self, saved: CheckpointReader) -> None:
        """Restores the front end's own state. Every trainer calls it once the shards have been read."""
        return

    def warm_arrays(self) -> Mapping[Name, NDArray]:
        """Returns the start values that the front end keeps itself, for a warm start to overwrite."""
        return {}

    def warm_started(self, arrays: Mapping[Name, NDArray]) -> None:
        """Adopts the front end's own start values, once a warm start has overwritten them."""
        return

    def restart_optimizer(self, shards: "ShardGroup", numbers: Sequence[int]) -> None:
        """After a warm start, makes again those of these optimizer arrays that start from params' values."""
        return


class Frontend(CheckpointHooks, Protocol):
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
        """Hears of each commit, even while this trainer has joined. `None` means new or restored values."""

    def flush(self, engine: "Engine") -> None:
        """Hears that this trainer is about to wait for the others, in `join` or `close`."""

    def rejoin(self, engine: "Engine") -> None:
        """Hears that the wait in `join` or `close` is over, as do the other trainers that waited."""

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
    start_from: str | os.PathLike[str] | WarmStart | None = None

    def __post_init__(self) -> None:
        seed, timeout = self.seed, self.timeout
        if isinstance(seed, bool) or not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**63:
            raise TypeError(f"seed must be an int of at most 64 bits, not {seed!r}.")
        if self.checkpoint is not None and not isinstance(self.checkpoint, Checkpoint):
            raise TypeError(f"checkpoint must be a Checkpoint(path, every=steps), not {self.checkpoint!r}.")
        if not isinstance(self.start_from, str | os.PathLike | WarmStart | None):
            raise TypeError(f"start_from must be a path or a WarmStart(path), not {self.start_from!r}.")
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
