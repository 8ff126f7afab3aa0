"""Carries JAX's connection to its coordinator, and keeps the coordinator's death from it.

JAX's client aborts the process as soon as that connection closes, and no option prevents it. The
survivors would die before they could say who was lost. Through the relay, they hear only silence.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

_RETRY_SECONDS = 0.005


def start_relay(coordinator: tuple[str, int], timeout: float) -> str:
    """Start a relay that lasts as long as the process, and return its address, for one connection."""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(timeout)
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    _start(_serve, listener, coordinator, time.monotonic() + timeout)
    return address


def _start(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name="splitstep-relay", daemon=True).start()


def _serve(listener: socket.socket, coordinator: tuple[str, int], deadline: float) -> None:
    with listener:
        client, _ = listener.accept()
    os.dup(client.fileno())  # Never closed, so that the connection outlives the interpreter's clean-up.
    while time.monotonic() < deadline:
        try:
            server = socket.create_connection(coordinator, deadline - time.monotonic())
        except OSError:  # It does not listen yet. If it never does, start-up names trainer 0.
            time.sleep(_RETRY_SECONDS)
            continue
        for end in (client, server):
            end.settimeout(None)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _start(_forward, client, server)
        _forward(server, client)
        return


def _forward(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
