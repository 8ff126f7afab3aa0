"""What the strategies have in common. They differ in where blocks live, and in when a round closes."""

import abc
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitstep._cluster.roll_call import Act, Outcome
from splitstep._jax.transpiler.calls import Call, OptimizerArgs
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.plan import Plan
from splitstep._spec.arrays import NDArray
from splitstep._spec.strategies import Strategy
from splitstep._train.carried import Carried
from splitstep._train.compiled import Compiled
from splitstep._train.evaluator import Evaluator, Result
from splitstep._train.recipes import Recipes
from splitstep._train.seat import Seat
from splitstep._train.selection import Selection
from splitstep._train.shards import Shards


@dataclass(frozen=True)
class Setup:
    """A Trainer's arguments, checked and traced."""

    loss_fn: Callable[..., Any]
    has_aux: bool
    sums: bool
    model: Model
    strategy: Strategy
    carried: Carried
    seed: int


@dataclass(frozen=True)
class Task:
    """One step's input."""

    call: Call
    examples: int
    weight: float
    keywords: OptimizerArgs
    selection: Selection | None = None


class Engine(abc.ABC):
    """Runs one strategy for one trainer.

    Attributes:
        shards: Those that this trainer computes from.
        groups: All that hold the model, `shards` first.
        step_count: The updates applied, as far as this trainer knows.
        own_steps: What `key()` follows.
    """

    def __init__(self, seat: Seat, setup: Setup, *groups: Shards) -> None:
        self.seat = seat
        self.setup = setup
        self.groups = groups
        self.shards = groups[0]
        self.carried = setup.carried
        self.evaluator = Evaluator(
            setup.model, setup.loss_fn, setup.has_aux, self.shards, self.carried, seat.meter
        )
        self.recipes = Recipes(setup.model, seat.meter)
        self.step_count = self.own_steps = 0
        self._advised = seat.index > 0

    @abc.abstractmethod
    def step(self, task: Task) -> tuple[NDArray, PyTree]:
        """The loss and the aux. An error that leaves the model torn has gone through `Seat.changing`."""

    def attend(self, outcome: Outcome) -> None:
        """Takes part in a strategy's own act that other trainers asked for."""
        raise AssertionError(f"{self.setup.strategy} has no act {outcome.act}.")

    def summons(self, expected: bool) -> Act | None:
        """After a step: an urgent act that a peer waits in. With `expected` false there can be none."""
        return None

    def next_summons(self) -> Act | None:
        """Likewise after such an act."""
        return None

    def hand_in(self) -> None:  # noqa: B027
        """Before a meeting, gives the servers what only this trainer has."""

    def catch_up(self) -> None:
        """After a meeting, learns what the other trainers have done, where no round has said so."""
        self.refresh()

    def refresh(self) -> None:  # noqa: B027
        """Before a read, fetches the step count and the carried state if they are kept elsewhere."""

    def begin(self, step_count: int, own_steps: int) -> None:
        """Every trainer calls this once the shards and the carried state have been given new values."""
        self.step_count, self.own_steps = step_count, own_steps
        self.evaluator.forget_values()

    def trace(self, task: Task) -> Compiled | None:
        """Raises what is wrong with the task. One with no weight is run only for its aux."""
        if task.weight:
            self.recipes.model(task.keywords)
        if not (task.weight or self.setup.has_aux):
            return None
        compiled = self.evaluator.trace(task.call)
        self.recipes.dense = frozenset(compiled.program.lookups.dense)
        if not self._advised:
            self._advised = True
            self._advise(compiled)
        return compiled

    def compute(self, task: Task, compiled: Compiled | None) -> Result | None:
        return self.evaluator.gradient(compiled, task.call, task.selection) if compiled else None

    def plan(self) -> Plan:
        compiled, selection = self.evaluator.latest or (None, None)
        model, optimizer_args = self.recipes.latest
        return Plan(
            model,
            self.groups[-1].layout,
            self.setup.strategy,
            self.seat.trainers,
            compiled.program if compiled else None,
            selection.counts if selection else {},
            optimizer_args,
        )

    def _advise(self, compiled: Compiled) -> None:
        model = self.setup.model
        swept = [
            param
            for param in (table.leaf for table in compiled.program.lookups.tables)
            if param in model.trained and model.divisible(param) and not model.updated_by_rows(param)
        ]
        if swept and model.lazy is False:
            names = ", ".join(f"params{model.leaves[param].path}" for param in swept)
            warnings.warn(
                f"Every step updates all the rows of {names}, since {model.why_swept(swept[0])}. That is "
                "exactly optax. With lazy=True a step costs only the rows looked up, and the other rows keep "
                "their values and optimizer state.",
                stacklevel=6,
            )


def no_loss(result: Result | None) -> tuple[NDArray, PyTree]:
    """What a step returns when no batch had any weight."""
    return (np.zeros((), np.float32), None) if result is None else (np.zeros_like(result.loss), result.aux)
