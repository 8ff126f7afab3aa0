"""Where a process's time goes. It feeds `Trainer.stats`, the live view and the trace."""

import threading
import time
from types import TracebackType
from typing import Any

import jax

from splitstep._cluster import report, session

CATEGORIES = ("compute", "waiting", "transfer", "compiling")
_EPOCH = time.time() - time.perf_counter()  # Spans are timed by one clock, so that they nest.
_COMPILE_EVENTS = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)


class _Thread(threading.local):
    span: "Span | None" = None


_thread = _Thread()


class Meter:
    """A second counts once, for the innermost span that is open on its thread."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(CATEGORIES, 0.0)
        self._events: list[tuple[str, str, float, float, int]] = []

    def timing(self, category: str, name: str) -> "Span":
        return Span(self, category, name)

    def add(self, category: str, name: str, start: float, seconds: float, own_seconds: float) -> None:
        """Counts work that began at `start`, by `time.perf_counter`."""
        self.seconds[category] += own_seconds
        if session().settings.trace:
            self._events.append((name, category, _EPOCH + start, seconds, threading.get_native_id()))

    def flush(self) -> None:
        events, self._events = self._events, []
        report.spans(events)


class Span:
    __slots__ = ("_category", "_inner_seconds", "_meter", "_name", "_outer", "_start")

    def __init__(self, meter: Meter, category: str, name: str) -> None:
        self._meter, self._category, self._name = meter, category, name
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
        self._meter.add(self._category, self._name, self._start, seconds, own_seconds)

    def attribute(self, category: str, name: str, seconds: float) -> None:
        """Gives the last `seconds` of this span to another category."""
        self._inner_seconds += seconds
        self._meter.add(category, name, time.perf_counter() - seconds, seconds, seconds)


def _on_jax_event(event: str, duration_secs: float, **details: Any) -> None:
    if event in _COMPILE_EVENTS and _thread.span is not None:
        _thread.span.attribute("compiling", f"compile {details.get('fun_name', '')}", duration_secs)


jax.monitoring.register_event_duration_secs_listener(_on_jax_event)
SERVER_METER = Meter()
