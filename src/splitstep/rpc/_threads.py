"""An agent's thread pool. It grows on demand, so that no blocked task can starve another."""

import logging
import math
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from ._interrupts import Lock, start_thread

log = logging.getLogger("splitstep.rpc")

_IDLE_SECONDS = 5.0
_Task = tuple[Callable[..., object], tuple[Any, ...]]


def seconds_until(deadline: float) -> float | None:
    """Return the timeout that ends at a `time.monotonic()` deadline, or None if that is infinite."""
    return None if deadline == math.inf else max(0.0, deadline - time.monotonic())


class ThreadPool:
    """Runs each task at once, on an idle thread or a new one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = Lock()
        self._idle: list[SimpleQueue[_Task | None]] = []
        self._all: set[threading.Thread] = set()
        self._closed = False

    def run(self, function: Callable[..., object], *args: Any) -> None:
        """Start a task. Raise RuntimeError if the system has no thread to spare."""
        with self._lock:
            if self._idle:
                idle = self._idle[-1]
                del self._idle[-1]  # Not `pop`: a signal handler could raise as it returns.
                idle.put((function, args))
                return
            inbox: SimpleQueue[_Task | None] = SimpleQueue()
            inbox.put((function, args))
            thread = threading.Thread(target=self._work, args=(inbox,), name=self._name, daemon=True)
            start_thread(thread)
            self._all.add(thread)

    def close(self, patience: float) -> None:
        """Wait for the threads to end. Those still in a user's function after `patience` are left to it."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)
            threads = self._all - {threading.current_thread()}
        deadline = time.monotonic() + patience
        for thread in threads:
            thread.join(seconds_until(deadline))

    def _work(self, inbox: SimpleQueue[_Task | None]) -> None:
        task = inbox.get()
        while task is not None:
            try:
                task[0](*task[1])
            except Exception:
                log.exception("A thread of %s failed.", self._name)
            del task
            task = self._next(inbox)
        with self._lock:
            self._all.discard(threading.current_thread())

    def _next(self, inbox: SimpleQueue[_Task | None]) -> _Task | None:
        with self._lock:
            if self._closed:
                return None
            self._idle.append(inbox)
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with self._lock:
                if inbox not in self._idle:
                    return inbox.get()
                self._idle.remove(inbox)
                return None
