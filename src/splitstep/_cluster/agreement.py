"""Functions with which the coordinator compares the trainers' values, so that no reply holds them all."""

from collections.abc import Mapping, Sequence
from typing import Any

from splitstep._cluster.settings import trainer_name


def first_difference(facts: Sequence[Mapping[str, str] | None]) -> str | None:
    """A message about the first fact in which the trainers' models or settings differ, if there is one."""
    present = [theirs for theirs in facts if theirs is not None]
    if len(present) < len(facts):
        return (
            f"Every trainer must construct each Trainer, but {trainer_name(facts.index(None))} has joined, "
            "closed or left."
        )
    difference = disagreement(dict(enumerate(present)))
    return difference and f"The trainers were started with different models or settings: {difference}"


def disagreement(facts: Mapping[int, Mapping[str, str]]) -> str | None:
    """A clause about the first fact, by name, in which a trainer differs from the first of these."""
    for rank, theirs in facts.items():
        lowest, first = next(iter(facts.items()))
        for name in {**first, **theirs} if theirs != first else ():
            if first.get(name) != theirs.get(name):
                return (
                    f"{name} is {first.get(name, 'absent')} on {trainer_name(lowest)} and "
                    f"{theirs.get(name, 'absent')} on {trainer_name(rank)}."
                )
    return None


def differing(values: Sequence[Mapping[int, Any]]) -> list[int]:
    """The keys whose values are not the same on all trainers."""
    return [key for key, first in values[0].items() if any(theirs[key] != first for theirs in values)]


def first_two_distinct(values: Sequence[Any]) -> list[tuple[int, Any]]:
    """The first value given, and the first that differs from it if any does, each with its trainer."""
    first, *others = [(rank, value) for rank, value in enumerate(values) if value is not None]
    return [first, *[other for other in others if other[1] != first[1]][:1]]


def furthest(steps: Sequence[int]) -> int:
    """The trainer that has made the most steps."""
    return steps.index(max(steps))


def concatenated(lists: Sequence[Sequence[str]]) -> list[str]:
    return [item for items in lists for item in items]
