"""Decorators for functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._calls.callee import ASYNC_MARK

__all__ = ["async_execution"]

_P = ParamSpec("_P")
_F = TypeVar("_F")


def async_execution(fn: Callable[_P, _F]) -> Callable[_P, _F]:
    """Mark a function that returns a future. Its caller gets the future's result, and no thread waits for it.

    Put it below `staticmethod` or `classmethod`.
    """

    @functools.wraps(fn)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _F:
        return fn(*args, **kwargs)

    setattr(wrapper, ASYNC_MARK, fn)
    return wrapper
