"""The step that `fit` has begun, while it draws the next batch.

The drawing thread finishes it once it has that batch. But a source may block for long: a stream goes quiet,
or a producer waits for this very step. Then a watcher finishes it, so that nobody waits for an update or a
save that is ready.
"""

import contextvars
import threading
from collections.abc import Callable
from typing import Self, final

from splitstep._cluster.client import unfinished
from splitstep._spec.warning import warn

PATIENCE_SECONDS = 0.05  # The watcher looks this often, and finishes a step that it sees twice.
SILENCE_SECONDS = 10.0  # For how long an error may wait for the source before the user is warned of it.


@final
class StepInFlight:
    """Holds at most one step, and has it finished exactly once. Use it as a context manager."""

    def __init__(self, watched: bool) -> None:
        self._watched = watched
        self._lock = threading.Lock()
        self._rest: Callable[[], None] | None = None
        self._error: BaseException | None = None
        self._over = threading.Event()

    def __enter__(self) -> Self:
        if self._watched:
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(self._watch,), name="splitstep-fit", daemon=True).start()
        return self

    def __exit__(self, *details: object) -> None:
        self._over.set()

    def hold(self, rest: Callable[[], None]) -> None:
        """Takes a step that has begun. `rest` finishes it."""
        self._rest, unfinished.step = rest, self.finish

    def finish(self) -> None:
        """On the drawing thread: returns when the step is finished, or raises its error."""
        with self._lock:
            unfinished.step = None
            rest, error, self._rest, self._error = self._rest, self._error, None, None
        if error is not None:
            raise error
        if rest is not None:
            rest()

    def _watch(self) -> None:
        seen = None
        while not self._over.wait(PATIENCE_SECONDS):
            with self._lock:
                if seen is not None and seen is self._rest:
                    self._rest = None
                    try:
                        seen()
                    except BaseException as error:
                        self._error = error
                seen, failure = self._rest, self._error
            if failure is not None and not self._over.wait(SILENCE_SECONDS) and failure is self._error:
                warn(f"A step has ended in {failure!r}, which fit will raise when its source returns.")
                return
