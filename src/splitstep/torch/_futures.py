"""The futures of calls, as PyTorch's own."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.futures import Future
from torch.futures import collect_all as _collect_all

from splitstep import rpc
from splitstep.rpc._interrupts import Lock
from splitstep.rpc._serialization.failure import decompose, recompose

from . import _modes
from ._contexts import Context, inside, this_thread

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _CallFuture(Future[Any]):
    """A PyTorch future that raises a fresh copy of its error each time."""

    def set_exception(self, result: Any) -> None:
        # Raising the error itself would tie its traceback, and the frames that hold this future, to C++
        # memory. The cycle collector cannot see there, so they would never be freed.
        self._set_unwrap_func(_raise_copy)
        self.set_result(_copy(result))


def _copy(error: BaseException) -> BaseException:
    parts = decompose(error)
    fresh: BaseException = recompose(*parts) if isinstance(parts, tuple) else copy.copy(error)
    return fresh


def _raise_copy(error: Any) -> None:
    raise _copy(error)


def future_of(call: rpc.Future[Any]) -> Future[Any]:
    """Return PyTorch's future for a call that this thread has just made.

    Its callbacks run in the call's autograd context and modes.
    """
    future = _CallFuture()
    call.add_done_callback(functools.partial(_complete, future, this_thread.context, _modes.current()))
    return future


def _complete(
    future: Future[Any], context: Context | None, modes: _modes.Modes, call: rpc.Future[Any]
) -> None:
    with inside(context, borrowed=True):
        if call._error is None:
            _modes.call_in(modes, future.set_result, (call._value,))
        else:
            _modes.call_in(modes, future.set_exception, (call._error,))


def collect_all(futures: list[Future[Any]]) -> Future[list[Future[Any]]]:
    """`torch.futures.collect_all`, which ends at a call's first error as it does for PyTorch's RPC.

    PyTorch's own cannot see an error that was set from Python until all the futures are done.
    """
    if not any(isinstance(future, _CallFuture) for future in futures):
        return _collect_all(futures)
    futures, collected, lock = list(futures), _CallFuture(), Lock()
    waiting = len(futures)

    def count(future: Future[Any]) -> None:
        nonlocal waiting
        error = None
        try:
            future.value()
        except Exception as raised:
            error = _copy(raised)
        with lock:
            last = waiting == 1 or (waiting > 0 and error is not None)
            waiting = 0 if last else waiting - 1
        if last and error is None:
            collected.set_result(futures)
        elif last:
            collected.set_exception(error)

    for future in futures:
        future.add_done_callback(count)
    return collected


def wait_all(futures: list[Future[Any]]) -> list[Any]:
    """Return the results of all the futures, or raise the first error as soon as it comes."""
    return [future.wait() for future in collect_all(futures).wait()]


def async_execution(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """Mark a function that returns a future. Its caller gets the future's result, and no thread waits for it.

    Put it below `staticmethod` or `classmethod`.
    """

    @functools.wraps(fn)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        future = fn(*args, **kwargs)
        if not hasattr(future, "add_done_callback"):
            raise RuntimeError(
                "Functions decorated with @rpc.async_function must return a torch.futures.Future object, "
                f"but {fn!r} returned a {type(future).__name__}."
            )
        return future

    return rpc.functions.async_execution(checked)
