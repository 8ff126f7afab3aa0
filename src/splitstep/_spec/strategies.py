"""Where the params live, and when a round closes."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, final


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


@final
@dataclass(frozen=True)
class AllReduce:
    """Every trainer holds the params. Dense gradients are all-reduced; table gradients travel as rows."""


@final
@dataclass(frozen=True)
class Servers:
    """Servers hold the params and the optimizer's state.

    Args:
        staleness: 0 is synchronous. With k, no trainer is more than k steps ahead of the slowest, and
            with `None` there is no bound. Unless it is 0, each push is one unscaled update.
        delay_compensation: The λ of DC-ASGD: a stale gradient g becomes g + λ·g·g·(now - pulled).
    """

    staleness: int | None = 0
    delay_compensation: float | None = None

    def __post_init__(self) -> None:
        if self.staleness is not None:
            require_count("staleness", self.staleness, 0)
        strength = self.delay_compensation
        if strength is not None and not (isinstance(strength, Real) and 0 <= strength < math.inf):
            raise ValueError(f"delay_compensation must be a number of at least 0, not {strength!r}.")
        if strength and self.staleness == 0:
            raise ValueError("delay_compensation corrects stale gradients: give a staleness other than 0.")


@final
@dataclass(frozen=True)
class Hybrid:
    """Tables live on servers, and dense params are all-reduced. Synchronous."""


@final
@dataclass(frozen=True)
class Geo:
    """Trainers step alone, and synchronize through the servers now and then.

    Every so many steps, each adds its change, divided by the count of trainers, to the servers' copy, and
    takes that copy's values.
    """

    every: int = 100

    def __post_init__(self) -> None:
        require_count("every", self.every, 1)


Strategy = AllReduce | Servers | Hybrid | Geo


def choose_strategy(strategy: Strategy | None, trainers: int, servers: int) -> Strategy:
    if strategy is None:
        return Servers() if servers else AllReduce()
    if not isinstance(strategy, Strategy):
        raise TypeError(
            f"strategy must be AllReduce(), Servers(), Hybrid(), Geo() or None, not {strategy!r}."
        )
    if servers or isinstance(strategy, AllReduce):
        return strategy
    if trainers > 1:
        raise ValueError(f"{strategy} needs servers, and this job has none: add `--servers N`.")
    return AllReduce()  # With one trainer every strategy is the plain loop, so the script runs as it is.


def check_combine(combine: Any, weight: Any) -> None:
    if combine not in ("mean", "sum"):
        raise ValueError(f"combine must be 'mean' or 'sum', not {combine!r}.")
    if weight is not None and not callable(weight):
        raise TypeError(f"weight must be a function of the batch, not {weight!r}.")
    if weight is not None and combine == "sum":
        raise ValueError("combine='sum' adds the trainers' losses as they are, and takes no weight.")


def is_asynchronous(strategy: Strategy) -> bool:
    return isinstance(strategy, Servers) and strategy.staleness != 0


def is_synchronous(strategy: Strategy) -> bool:
    return not (is_asynchronous(strategy) or isinstance(strategy, Geo))
