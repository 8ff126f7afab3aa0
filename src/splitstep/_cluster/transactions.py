"""A lock for a state machine that holds back the machine's messages until it is released."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any


class Transactions:
    """A context manager that locks a state machine, and holds back its messages meanwhile.

    No message is sent under the lock, so none can block it or come back into it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._effects: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *details: object) -> None:
        effects, self._effects = self._effects, []
        self._lock.release()
        for effect in effects:
            effect()

    def then(self, effect: Callable[[], object]) -> None:
        self._effects.append(effect)

    def settle(self, answer: Future[Any], value: Any) -> None:
        """Gives a future its value once the lock is released. The first value stands."""
        self._effects.append(partial(_settle, answer, value))


def _settle(answer: Future[Any], value: Any) -> None:
    with contextlib.suppress(InvalidStateError):
        answer.set_result(value)
