"""Copies a trainer's `extra` as JSON would bring it back. This runs at every step of a job that saves."""

import json
from typing import Any

_MOST_DEPTH = 200
_MOST_KEYS_SHOWN = 8
_PLAIN = frozenset({str, int, float, bool, type(None)})


class _NotJsonError(Exception):
    """Says what is wrong with a value. The keys that lead to it gather as it rises, innermost first."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.keys: list[object] = []


def copy_extra(extra: dict[str, Any], trainer: int) -> dict[str, Any]:
    """Returns `extra` as it will be restored. Refuses what JSON would lose or change, but for tuples."""
    try:
        if not isinstance(extra, dict):
            raise _NotJsonError(f"is of type {type(extra).__name__}")
        copy: dict[str, Any] = _copy(extra, 0)
    except _NotJsonError as error:
        where = "".join(f"[{key!r}]" for key in error.keys[::-1][:_MOST_KEYS_SHOWN])
        raise TypeError(
            f"The `extra` of trainer {trainer} must be a JSON dict, but extra{where} {error.problem}."
        ) from None
    return copy


def _copy(value: Any, depth: int) -> Any:
    if depth > _MOST_DEPTH:
        raise _NotJsonError(f"holds itself, or is nested over {_MOST_DEPTH} deep")
    copy: Any
    if isinstance(value, dict):
        copy = dict(value)
        items: Any = copy.items()
        for key in copy:
            if not isinstance(key, str):
                raise _NotJsonError(f"has the key {key!r}, which is not a string")
    elif isinstance(value, list | tuple):
        copy = list(value)
        items = () if _PLAIN.issuperset(map(type, copy)) else enumerate(copy)
    elif isinstance(value, str | int | float):
        return json.loads(json.dumps(value))
    else:
        advice = ". Store its `.tolist()`" if hasattr(value, "tolist") else ""
        raise _NotJsonError(f"is of type {type(value).__name__}{advice}")
    for key, item in items:
        if type(item) not in _PLAIN:
            try:
                copy[key] = _copy(item, depth + 1)
            except _NotJsonError as error:
                error.keys.append(key)
                raise
    return copy
