"""`fit`'s loop: the `step` loop, with each batch drawn while JAX computes the step before it.

Batches are drawn on the caller's thread. Whatever the source asks of the Trainer, or does together with the
other trainers, first finishes the step in flight, so the source sees just what it would in the `step` loop.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from splitstep._engine.engine import Engine
from splitstep._engine.loop import Callback
from splitstep._jax.in_flight import StepInFlight
from splitstep._jax.transpiler.leaves import PyTree


@dataclass(frozen=True)
class _Drawn:
    batch: PyTree
    extra: dict[str, Any] | None  # As the source left it.


class BatchSource:
    """Draws from an iterator, and keeps `extra` at the position of the last batch that was trained on.

    If `fit` is cut short with a batch drawn but not trained on, `extra` is put back, so that a save made
    then does not skip the batch. The batch itself is kept for another `fit` on the same iterator.
    """

    def __init__(self, iterator: Iterator[PyTree], engine: Engine) -> None:
        self.iterator = iterator
        self._engine = engine
        self._checkpoints = engine.checkpoints
        self._drawn: _Drawn | None = None
        self._before: dict[str, Any] | None = None

    def run(self, begin: Callable[[PyTree], None], step: StepInFlight, callback: Callback | None) -> None:
        """Calls `begin` for each batch, and finishes that step once the next has been drawn.

        Nothing is drawn ahead of the callback, so it may save or stop without losing a batch.
        """
        self._engine.upcoming = "either"
        if callback is not None and callback.resume():
            return
        self._before = self._copy_extra()
        if self._drawn is not None:
            self._set_extra(self._drawn.extra)
        try:
            while drawn := self._draw(step):
                try:
                    begin(drawn.batch)
                except Exception:  # A bad batch is passed over. One that is only interrupted is not.
                    self._drawn, self._before = None, drawn.extra
                    raise
                self._drawn, self._before = None, drawn.extra
                if callback is not None and callback.is_due(steps_ahead=1):
                    step.finish()
                    self._before = None  # What the callback does to `extra` stands, even if it raises.
                    if callback.is_due():
                        stop = callback.run()
                        self._checkpoints.after_callback()
                        if stop:
                            return
                    self._before = self._copy_extra()
        except BaseException:
            self._set_extra(self._before)
            raise

    def _draw(self, step: StepInFlight) -> _Drawn | None:
        try:
            step.leave()
            with contextlib.suppress(StopIteration):
                self._drawn = self._drawn or _Drawn(next(self.iterator), self._copy_extra())
            self._engine.upcoming = "step" if self._drawn else "join"
        finally:
            step.finish()
        if self._drawn:
            self._engine.upcoming = "either"
        return self._drawn

    def _copy_extra(self) -> dict[str, Any] | None:
        with contextlib.suppress(TypeError):  # What no save could hold need not be put back.
            return self._checkpoints.copy_extra(always=True)
        return None

    def _set_extra(self, extra: dict[str, Any] | None) -> None:
        if extra is not None and extra != self._copy_extra():
            self._checkpoints.extra.clear()
            self._checkpoints.extra.update(extra)
