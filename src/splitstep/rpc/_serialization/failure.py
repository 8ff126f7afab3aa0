"""Carries an exception to another worker, and rebuilds it there."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

from .pickling import dumps

_MAX_TEXT = 1 << 16
_MAX_BYTES = 1 << 26


def recompose(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    """Make an exception without its own constructor, whose parameters need not be its `args`."""
    builtin = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    layout: Any = kind  # With several bases, only the one that gives the object its layout may allocate it.
    while layout.__module__ != "builtins":
        layout = layout.__base__
    error: BaseException = layout.__new__(kind, *args)
    builtin.__init__(error, *args)  # type: ignore[misc]
    for name, value in fields.items():
        object.__setattr__(error, name, value)
    return error


def _pickle(value: Any) -> tuple[bytes, list[bytearray]] | None:
    with contextlib.suppress(Exception):
        body, buffers = dumps(value)
        if len(body) + sum(buffer.size for buffer in buffers) <= _MAX_BYTES:
            return body, [bytearray(buffer.data) for buffer in buffers]
    return None


def decompose(error: BaseException) -> Any:
    """Return the arguments for `recompose`, or the error itself if it has its own way to be pickled."""
    kind = type(error)
    if any("__reduce__" in vars(base) for base in kind.__mro__ if base.__module__ != "builtins"):
        return error
    reduced: Any = error.__reduce__()
    fields = dict(reduced[2]) if len(reduced) > 2 else {}
    for base in kind.__mro__:
        slots = vars(base).get("__slots__", ())
        names = [slots] if isinstance(slots, str) else slots
        fields |= {name: getattr(error, name) for name in names if name[:2] != "__" and hasattr(error, name)}
    return kind, reduced[1], {name: value for name, value in fields.items() if _pickle(value)}


@dataclass(frozen=True)
class RemoteFailure:
    """An exception that a worker raised. `summary` and `trace` arrive even when it cannot be pickled."""

    worker: str
    summary: str
    trace: str
    pickled: tuple[bytes, list[bytearray]] | None

    @classmethod
    def of(cls, error: BaseException, worker: str) -> "RemoteFailure":
        if isinstance(error, Relayed):
            return error.failure
        summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_TEXT]
        trace = "".join(traceback.format_exception(error)).rstrip()[-_MAX_TEXT:]
        if isinstance(error, Exception):  # SystemExit and its like would end the caller.
            with contextlib.suppress(Exception):
                return cls(worker, summary, trace, _pickle(decompose(error)))
        return cls(worker, summary, trace, None)

    def rebuild(self) -> BaseException:
        """Return a new exception of the same type and fields, with a note of where it was raised."""
        error: Any = None
        if self.pickled is not None:
            with contextlib.suppress(Exception):
                parts = pickle.loads(self.pickled[0], buffers=self.pickled[1])
                error = recompose(*parts) if isinstance(parts, tuple) else parts
        if not isinstance(error, BaseException):
            error = RuntimeError(
                f"Worker {self.worker!r} raised an exception that cannot be raised here. "
                f"Original exception on remote side was {self.summary}"
            )
        note = f"Raised on worker {self.worker!r}:\n{self.trace}"
        # The trace shows the notes of earlier hops, so keeping those too would double the text at each hop.
        notes = [
            old for old in getattr(error, "__notes__", ()) if not str(old).startswith("Raised on worker")
        ]
        vars(error)["__notes__"] = [*notes, note]
        rebuilt: BaseException = error
        return rebuilt


class Relayed(Exception):
    """Raised in a handler to answer with a failure that was recorded earlier."""

    def __init__(self, failure: RemoteFailure) -> None:
        self.failure = failure
