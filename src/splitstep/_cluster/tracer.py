"""Where a process's time goes. It feeds `Trainer.stats`, the live view and the trace."""

import threading
import time
from types import TracebackType

from splitstep._cluster import report

CATEGORIES = ("compute", "waiting", "transfer", "compiling")
_EPOCH = time.time() - time.perf_counter()  # Spans are timed by one clock, so that they nest.


class _OpenSpan(threading.local):
    span: "Span | None" = None


_thread = _OpenSpan()


class Tracer:
    """Adds up spans of time by category. A second counts once, for the innermost span on its thread."""

    def __init__(self, recording: bool) -> None:
        self.seconds = dict.fromkeys(CATEGORIES, 0.0)
        self._recording = recording
        self._events: list[tuple[str, str, float, float, int]] = []

    def span(self, category: str, name: str) -> "Span":
        return Span(self, category, name)

    def add(self, category: str, name: str, start: float, seconds: float, own_seconds: float) -> None:
        """Counts work that began at `start`, by `time.perf_counter`."""
        self.seconds[category] += own_seconds
        if self._recording:
            self._events.append((name, category, _EPOCH + start, seconds, threading.get_native_id()))

    def flush(self) -> None:
        """Sends the spans recorded so far to the launcher."""
        events, self._events = self._events, []
        report.spans(events)


class Span:
    """A context manager that times its block."""

    __slots__ = ("_category", "_inner_seconds", "_name", "_outer", "_start", "_tracer")

    def __init__(self, tracer: Tracer, category: str, name: str) -> None:
        self._tracer, self._category, self._name = tracer, category, name
        self._inner_seconds = 0.0

    def __enter__(self) -> "Span":
        self._outer, _thread.span = _thread.span, self
        self._start = time.perf_counter()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        seconds = time.perf_counter() - self._start
        _thread.span = self._outer
        if self._outer is not None:
            self._outer._inner_seconds += seconds
        own_seconds = max(0.0, seconds - self._inner_seconds)
        self._tracer.add(self._category, self._name, self._start, seconds, own_seconds)

    def attribute(self, category: str, name: str, seconds: float) -> None:
        """Gives the last `seconds` of this span to another category."""
        self._inner_seconds += seconds
        self._tracer.add(category, name, time.perf_counter() - seconds, seconds, seconds)


def attribute(category: str, name: str, seconds: float) -> None:
    """Gives the last `seconds` of this thread's open span, if it has one, to another category."""
    if _thread.span is not None:
        _thread.span.attribute(category, name, seconds)
