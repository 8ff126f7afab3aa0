"""Users' function names, carried into compiled programs, profiles and traces."""

import functools
from collections.abc import Callable
from typing import Any


def name_of(function: Any) -> str:
    """Return a function's name, looking through `functools.partial`."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return `function` under the name that `jax.jit` gives its module and its operations' metadata."""

    def renamed(*args: Any) -> Any:
        return function(*args)

    renamed.__name__ = renamed.__qualname__ = name
    return renamed
