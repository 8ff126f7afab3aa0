"""What a process tells the launcher that started it. With no launcher, nothing is sent.

Each report is one packet of JSON, ``[kind, body]``, so threads need no lock.
"""

import contextlib
import json
import socket
from collections.abc import Mapping, Sequence
from typing import Any

PACKET_BYTES = 1 << 17
_SPANS_PER_PACKET = 64
_NAME_CHARACTERS = 128

_launcher: socket.socket | None = None


def attach(descriptor: int) -> None:
    """Send reports to this inherited socket, and keep it from the programs that we start."""
    global _launcher
    _launcher = socket.socket(fileno=descriptor)
    _launcher.setblocking(True)
    _launcher.set_inheritable(False)


def watched() -> bool:
    """Whether a launcher shows this process's progress."""
    return _launcher is not None


def progress(stats: Mapping[str, Any]) -> None:
    """Report current figures. They are dropped if the launcher is behind."""
    send("progress", dict(stats), socket.MSG_DONTWAIT)


def spans(events: Sequence[tuple[str, str, float, float, int]]) -> None:
    """Report timed work: name, category, start by ``time.time()``, seconds and thread id."""
    for start in range(0, len(events), _SPANS_PER_PACKET):
        packet = events[start : start + _SPANS_PER_PACKET]
        send("spans", [(name[:_NAME_CHARACTERS], *rest) for name, *rest in packet])


def send(kind: str, body: Any, flags: int = 0) -> None:
    if _launcher is not None:
        # If the launcher is gone, this process is about to be ended.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            _launcher.send(json.dumps([kind, body], default=float).encode(), flags)
