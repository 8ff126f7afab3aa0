"""`Future`, which holds the result of an asynchronous call."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, NoReturn, TypeVar

from ._interrupts import Lock
from ._threads import log

T = TypeVar("T")
U = TypeVar("U")

# One lock serves all futures: it is held for a few instructions, and a lock each would slow every call.
_lock = Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Future(Generic[T]):
    """A value or an error that arrives later. It can be waited for, chained and awaited."""

    # Defaults on the class make a future free to construct.
    _done = False
    _value: Any = None
    _error: BaseException | None = None
    _callbacks: tuple[Callable[["Future[T]"], object], ...] = ()
    _wakers: tuple[Callable[[], object], ...] = ()  # These never block, so any thread runs them.

    def done(self) -> bool:
        """Whether the value or the error has arrived."""
        return self._done

    def wait(self) -> T:
        """Block until done, then return the value or raise the error."""
        if not self._done:
            self._wait(math.inf)
        try:
            return self.value()
        finally:
            del self  # As in `value`.

    def value(self) -> T:
        """Return the value or raise the error, without waiting. The future must be done."""
        if not self._done:
            raise RuntimeError("The future is not done. Call wait() instead of value().")
        if self._error is None:
            value: T = self._value
            return value
        try:
            raise self._error.with_traceback(self._traceback)
        finally:
            del self  # The traceback holds this frame: without this, only the cycle collector frees either.

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Run `callback(self)` once done. It may block. What it raises is logged."""
        _require_callable(callback)
        with _lock:
            if not self._done:
                self._callbacks += (callback,)
                return
        self._run((callback,))

    def then(self, callback: Callable[["Future[T]"], U]) -> "Future[U]":
        """Return a future of what `callback(self)` returns or raises, once this one is done."""
        _require_callable(callback)
        chained: Future[U] = Future()

        def chain(future: Future[T]) -> None:
            try:
                value = callback(future)
            except BaseException as error:
                chained.set_exception(error)
                if isinstance(error, KeyboardInterrupt):
                    raise
            else:
                chained.set_result(value)

        self.add_done_callback(chain)
        return chained

    def set_result(self, result: T) -> None:
        """Complete the future with a value, and run its callbacks."""
        self._complete(result, None)

    def set_exception(self, result: BaseException) -> None:
        """Complete the future with an error, and run its callbacks."""
        if not isinstance(result, BaseException):
            raise TypeError(f"set_exception takes an exception, but got {result!r}.")
        self._complete(None, result)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # Slow to import, and loaded already in any program that awaits.

        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(arrived.set)

        self._when_done(wake)
        yield from arrived.wait().__await__()
        return self.value()

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "Can not pickle a Future. To return one, decorate the function with async_execution."
        )

    def _complete(self, value: Any, error: BaseException | None) -> None:
        callbacks = self._settle(value, error)
        if callbacks is None:
            raise RuntimeError("Future can only be marked completed once.")
        self._run(callbacks)

    def _settle(self, value: Any, error: BaseException | None) -> tuple[Callable[..., object], ...] | None:
        """Wake the waiters and return the callbacks to run, or None if it was done already."""
        with _lock:
            if self._done:
                return None
            self._value = value
            if error is not None:
                self._error, self._traceback = error, error.__traceback__
            self._done = True
        if self._wakers:
            for waker in self.__dict__.pop("_wakers"):
                waker()
        return self.__dict__.pop("_callbacks") if self._callbacks else ()

    def _run(self, callbacks: tuple[Callable[..., object], ...]) -> None:
        for callback in callbacks:
            try:
                callback(self)
            except KeyboardInterrupt:
                raise
            except BaseException:  # SystemExit would end this thread unseen, with other callbacks still due.
                log.exception("A future's callback failed.")

    def _when_done(self, waker: Callable[[], object]) -> None:
        with _lock:
            if not self._done:
                self._wakers += (waker,)
                return
        waker()

    def _wait(self, seconds: float) -> bool:
        gate = threading.Lock()
        gate.acquire()
        self._when_done(gate.release)
        return gate.acquire(True, -1 if seconds == math.inf else seconds)


def _require_callable(callback: object) -> None:
    if not callable(callback):
        raise TypeError(f"A future's callback must be callable, but got {callback!r}.")
