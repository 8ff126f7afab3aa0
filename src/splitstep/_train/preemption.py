"""SIGTERM, while some Trainer has a `Checkpoint`. The handler only takes note; the next step acts on it."""

import os
import signal
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from splitstep._cluster import Session
from splitstep._cluster.session import STOPPED_CODE

Save = Callable[[], None]

_saves: list[weakref.WeakMethod[Save]] = []  # In the order of the Trainers, and so the same on all trainers.
_received: list[tuple[Any, ...]] = []
_previous: Any = signal.SIG_DFL


def enlist(save: Save) -> None:
    global _previous
    _saves.append(weakref.WeakMethod(save))
    if _may_set_handler() and signal.getsignal(signal.SIGTERM) is not _take_note:
        _previous = signal.signal(signal.SIGTERM, _take_note) or signal.SIG_DFL


def withdraw(save: Save) -> None:
    _saves[:] = [reference for reference in _saves if reference() not in (None, save)]
    if not _saves and not _received and _may_set_handler() and signal.getsignal(signal.SIGTERM) is _take_note:
        signal.signal(signal.SIGTERM, _previous)


def requested() -> bool:
    return bool(_received)


def save_and_stop(member: Session) -> NoReturn:
    """Every trainer calls this together, also those that got no signal."""
    for reference in _saves:
        if save := reference():
            save()
    member.stopped = member.settings.trainers > 1
    details = _received[:1]
    _received.clear()
    if details and callable(_previous):
        _previous(*details[0])
    raise SystemExit(STOPPED_CODE)


def _take_note(*details: Any) -> None:
    if _received or any(reference() for reference in _saves):
        _received.append(details)
    else:  # The Trainers were dropped without being closed.
        signal.signal(signal.SIGTERM, _previous)
        signal.raise_signal(signal.SIGTERM)


def _may_set_handler() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget_parents_trainers() -> None:
    """A forked child takes no step, so it would never obey SIGTERM, which is how a `Pool` ends it."""
    _saves.clear()
    _received.clear()
    if signal.getsignal(signal.SIGTERM) is _take_note:
        signal.signal(signal.SIGTERM, _previous)


os.register_at_fork(after_in_child=_forget_parents_trainers)
