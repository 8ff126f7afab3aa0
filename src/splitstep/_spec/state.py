"""How the trainers' new values of an array of state become one: the rules of `combine_state`."""

from collections.abc import Mapping, Sequence

import numpy as np

from splitstep._spec.arrays import NDArray, is_inexact, widened
from splitstep._spec.paths import PathIndex


def state_rules(combine_state: Mapping[str, str] | None, state: Mapping[str, NDArray]) -> dict[int, str]:
    """Return the user's rules by the number of the array. `state` is by path."""
    if combine_state is None:
        return {}
    paths, rules = list(state), PathIndex(state, "leaf of the state").assign(combine_state, "combine_state")
    for number, rule in rules.items():
        if rule not in ("mean", "sum", "max", "min"):
            raise ValueError(f'combine_state takes the rules "mean", "sum", "max" and "min", not {rule!r}.')
        if rule in ("mean", "sum") and state[paths[number]].dtype == bool:
            raise ValueError(
                f'state{paths[number]} is of bools, so its rule must be "max" or "min", not {rule!r}.'
            )
    return rules


def combined(news: Sequence[NDArray], shares: Sequence[float], rule: str | None, old: NDArray) -> NDArray:
    """Return the one value that follows `old`. With no rule, floats are averaged and others are the first's.

    A mean on which all agree keeps its bits.
    """
    first = news[0]
    if len(news) == 1 or (rule is None and not is_inexact(first.dtype)):
        return first
    if rule in ("max", "min"):
        return np.asarray((np.maximum if rule == "max" else np.minimum).reduce(news))
    if rule == "sum":
        return np.asarray(widened(first) + sum(added(new, old) for new in news[1:]), first.dtype)
    mean = sum(widened(new) * share for new, share in zip(news, shares, strict=True))
    agreed = np.logical_and.reduce([new == first for new in news])
    return np.where(
        agreed, first, np.asarray(mean if is_inexact(first.dtype) else np.rint(mean), first.dtype)
    )


def added(new: NDArray, old: NDArray) -> NDArray:
    """Return what a trainer has added to `old`. Integers wrap, as they do when the change is added again."""
    wide = widened(new)
    return np.asarray(np.subtract(wide, old.astype(wide.dtype)))
