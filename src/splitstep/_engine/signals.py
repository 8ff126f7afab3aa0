"""SIGTERM and Ctrl-C, which must not break into an update. Signals belong to the process, not to a job.

While some Trainer has a `Checkpoint`, SIGTERM's handler only takes note, and the next step acts on it.
"""

import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from splitstep._cluster.context import STOPPED_CODE, ProcessContext

Save = Callable[[], None]

_saves: list[weakref.WeakMethod[Save]] = []  # In the order of the Trainers, and so the same on all trainers.
received: list[tuple[Any, ...]] = []
_previous: Any = signal.SIG_DFL
_saved = False  # Whether another thread has made the saves, and the handler has only to exit.

# Set on a thread that stands in for the main one, which is blocked in the user's code.
for_main_thread = ContextVar("for_main_thread", default=False)


class HandedOver(SystemExit):
    """Unwinds a thread that has saved for SIGTERM, and has left it to the main thread to exit."""


class DeferredInterrupt:
    """Holds the first Ctrl-C back until the end of a block, so that a notebook keeps its model."""

    def __init__(self, enabled: bool) -> None:
        self._handler: Any = signal.getsignal(signal.SIGINT) if enabled and _may_set_handler() else None
        self._caught: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._defer)

    def __exit__(self, kind: type | None, *details: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._caught and kind is None:
                self._handler(*self._caught)

    def _defer(self, *details: Any) -> None:
        signal.signal(signal.SIGINT, self._handler)
        self._caught = details


def enlist(save: Save) -> None:
    """Has `save` called when the job stops for SIGTERM."""
    global _previous
    _saves.append(weakref.WeakMethod(save))
    if _may_set_handler() and signal.getsignal(signal.SIGTERM) is not _take_note:
        _previous = signal.signal(signal.SIGTERM, _take_note) or signal.SIG_DFL


def withdraw(save: Save) -> None:
    _saves[:] = [reference for reference in _saves if reference() not in (None, save)]
    if not _saves and not received and _may_set_handler() and signal.getsignal(signal.SIGTERM) is _take_note:
        signal.signal(signal.SIGTERM, _previous)


def save_and_stop(context: ProcessContext) -> NoReturn:
    """Saves every series and exits. All trainers call it together, also those that got no signal."""
    global _saved
    for reference in _saves:
        if save := reference():
            save()
    context.stopped = context.settings.has_coordinator
    if for_main_thread.get() and signal.getsignal(signal.SIGTERM) is _take_note:
        _saved = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        raise HandedOver(STOPPED_CODE)
    _stop()


def _stop() -> NoReturn:
    global _saved
    details, _saved = received[:1], False
    received.clear()
    if details and callable(_previous):
        _previous(*details[0])
    raise SystemExit(STOPPED_CODE)


def _take_note(*details: Any) -> None:
    if _saved:
        _stop()
    if received or any(reference() for reference in _saves):
        received.append(details)
    else:  # The Trainers were dropped without being closed.
        signal.signal(signal.SIGTERM, _previous)
        signal.raise_signal(signal.SIGTERM)


def _may_set_handler() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_parents_trainers() -> None:
    """Gives a forked child the earlier handler of SIGTERM.

    A forked child takes no step, so it would never obey SIGTERM, which is how a `Pool` ends it.
    """
    _saves.clear()
    received.clear()
    if signal.getsignal(signal.SIGTERM) is _take_note:
        signal.signal(signal.SIGTERM, _previous)


os.register_at_fork(after_in_child=_forget_parents_trainers)
