"""Finalizers, weak tables and locks that neither swallow Ctrl-C nor are broken by it.

Python runs a signal handler in whatever Python code the main thread enters next, and discards what a
`__del__` method or a weak reference's callback raises. So the finalizers here run C functions only.
The standard `Condition` and `Event` take and release their locks in Python code, and so can be left held.
"""

import _thread
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from queue import SimpleQueue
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
                reference = self._dead.pop()
            except IndexError:  # Another thread took the last.
                return
            key = reference.key
            if self._references.get(key) is reference:
                del self._references[key]


class WeakList(Generic[V]):
    """Objects that it does not keep alive. Any thread may add to it or iterate over it, with no lock."""

    def __init__(self) -> None:
        self._table: WeakValues[object, V] = WeakValues()

    def add(self, value: V) -> None:
        self._table.add(object(), value)

    def __iter__(self) -> Iterator[V]:
        return iter(self._table.values())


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


class Condition(threading.Condition):
    """A condition variable whose `with` goes straight to its lock."""

    __enter__: Any = property(operator.attrgetter("lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("lock.__exit__"))

    def __init__(self) -> None:
        self.lock = Lock()
        super().__init__(self.lock)

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        finally:
            if not self.lock._is_owned():  # type: ignore[attr-defined]
                self.lock.acquire()  # Or the block's end would raise an error in place of the interrupt.


class Event(threading.Event):
    """An event that an interrupted `set` or `wait` leaves usable."""

    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition()


def start_thread(thread: threading.Thread) -> None:
    """Start a thread where no signal handler runs.

    An interrupt in `Thread.start` can leave a lock held that the new thread needs, and on Python 3.14 one
    that every later thread needs too. So the main thread has a bare one do it.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return thread.start()
    outcome: SimpleQueue[Exception | None] = SimpleQueue()

    def start() -> None:
        try:
            thread.start()
        except Exception as error:
            outcome.put(error)
        else:
            outcome.put(None)

    _thread.start_new_thread(start, ())
    if (error := outcome.get()) is not None:
        raise error
