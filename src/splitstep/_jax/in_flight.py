"""Finishes the training step that `fit` has begun, even if the iterator of batches blocks.

The caller's thread finishes the step once it has the next batch. But a stream may go quiet, or a producer
may wait for this very step. Then a watcher thread finishes it, so that nobody waits for an update or a save
that is ready. The watcher also saves for a SIGTERM that comes meanwhile.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Self, final

import jax

from splitstep._cluster.client import unfinished
from splitstep._engine import signals
from splitstep._engine.engine import Engine
from splitstep._spec.warning import warn

PATIENCE_SECONDS = 0.05  # The watcher looks this often, and finishes a step that it sees twice.
SILENCE_SECONDS = 10.0  # For how long an error may wait for the source before the user is warned of it.


@final
class StepInFlight:
    """Finishes each of `fit`'s steps exactly once. As a context manager, it runs the watcher thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._rest: Callable[[], None] | None = None
        self._error: BaseException | None = None
        self._away = False  # Whether the caller's thread will call `finish` before it uses the job again.
        self._over = threading.Event()

    def __enter__(self) -> Self:
        context, config = contextvars.copy_context(), jax.config
        context.run(signals.for_main_thread.set, threading.current_thread() is threading.main_thread())
        debugging = config.jax_disable_jit, config.jax_debug_nans, config.jax_debug_infs  # type: ignore[attr-defined]
        self._watcher = threading.Thread(None, context.run, "splitstep-fit", (self._watch, *debugging))
        self._watcher.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._over.set()
        if not self._away:  # Otherwise an interrupt has cut short the wait for a step that it is finishing.
            self._watcher.join()

    def hold(self, rest: Callable[[], None]) -> None:
        """Registers a step that has begun, with the function that finishes it."""
        self._rest, unfinished.step = rest, self.finish

    def leave(self) -> None:
        """Lets the watcher thread finish the step or handle SIGTERM, until the next call of `finish`."""
        unfinished.step, self._away = self.finish, True

    def finish(self) -> None:
        """Finishes the step, or waits for the watcher thread to. Raises the step's error either way."""
        with signals.DeferredInterrupt(self._engine.client.trainers == 1):  # Its batch counts as trained on.
            with self._lock:
                unfinished.step, self._away = None, False
                rest, error, self._rest, self._error = self._rest, self._error, None, None
            if error is not None:
                raise error
            if rest is not None:
                rest()

    def _watch(self, disable_jit: bool, debug_nans: bool, debug_infs: bool) -> None:
        seen = None
        with jax.disable_jit(disable_jit), jax.debug_nans(debug_nans), jax.debug_infs(debug_infs):
            while not self._over.wait(PATIENCE_SECONDS):
                with self._lock:
                    if self._away and (signals.received or self._is_overdue(seen)):
                        self._stand_in()
                    seen, failure = self._rest, self._error
                if failure is not None and not self._over.wait(SILENCE_SECONDS) and failure is self._error:
                    warn(f"A step has ended in {failure!r}, which fit will raise when its source returns.")
                    return

    def _is_overdue(self, seen: Callable[[], None] | None) -> bool:
        # For a replacement's sake, a step's report must say whether another batch follows.
        return seen is not None and seen is self._rest and not self._engine.context.recovery.enabled

    def _stand_in(self) -> None:
        rest, self._rest = self._rest, None
        try:
            if rest is not None:
                rest()
            with self._engine.lock:
                self._engine.checkpoints.obey_signal()
        except signals.HandedOver:
            self._away = False
        except BaseException as error:
            self._away, self._error = False, error
