"""Compiled programs, kept by function and signature."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Generic, TypeVar

T = TypeVar("T")
_MAX_PROGRAMS = 256  # For one function. Past it, the oldest is compiled anew when it is next needed.


class ProgramCache(Generic[T]):
    """The programs of one function. It is shared by the function's wrappers, and ends with the function."""

    _by_function: ClassVar[dict[int, "ProgramCache[Any]"]] = {}

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function  # Programs call this, since holding the function would keep it alive.
        self._programs: dict[Hashable, T] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, fn: Callable[..., Any]) -> "ProgramCache[Any]":
        if not callable(fn):
            raise TypeError(f"Expected a function, but got {fn!r:.100}.")
        if id(fn) not in cls._by_function:
            try:
                weakref.finalize(fn, cls._by_function.pop, id(fn), None)
            except TypeError:  # It takes no weak references.
                return cls(lambda: fn)
            cls._by_function[id(fn)] = cls(weakref.ref(fn))
        return cls._by_function[id(fn)]

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        try:
            return self._programs[key]
        except (KeyError, TypeError):  # Building names the leaf that cannot be hashed.
            pass
        program = build()
        with self._lock:
            self._programs[key] = program
            if len(self._programs) > _MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        return program
