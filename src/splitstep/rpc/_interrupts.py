"""Finalizers, weak tables and locks that neither swallow Ctrl-C nor are broken by it.

Python runs a signal handler in whatever Python code the main thread enters next, and discards what a
`__del__` method or a weak reference's callback raises. So the finalizers here run C functions only.
"""

import _thread
import operator
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Finalized:
    """An object that calls its `finalize` as it is freed. Set that to a `partial` of a C function."""

    finalize: Callable[[], object] = staticmethod(int)
    __del__: Any = property(operator.attrgetter("finalize"))


class WeakValues(Generic[K, V]):
    """A table that does not keep its values alive. `get` and `add` of one key must not race."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.KeyedRef[K, V]] = {}
        self._dead: list[Any] = []

    def get(self, key: K) -> V | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def add(self, key: K, value: V) -> None:
        self._purge()
        self._references[key] = weakref.KeyedRef(value, self._dead.append, key)

    def values(self) -> list[V]:
        self._purge()
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]

    def _purge(self) -> None:
        while self._dead:
            try:
                reference: Any = self._dead.pop()
            except IndexError:  # Another thread took the last.
                return
            if self._references.get(reference.key) is reference:
                del self._references[reference.key]


if sys.version_info >= (3, 14):

    class Lock(_thread.RLock):
        """A reentrant lock that `with` releases, whenever an interrupt comes.

        Python 3.14 can run a signal handler after a C `__enter__` has returned and before the block begins.
        It runs none after a Python one.
        """

        def __enter__(self) -> bool:
            taken: list[bool] = []
            try:
                taken.extend(map(self.acquire, (True,)))  # No handler runs between these two.
            except BaseException:
                if taken:
                    self.release()
                raise
            return True

else:
    Lock = _thread.RLock
