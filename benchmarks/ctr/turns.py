"""A trainer's side of a race: it takes as many steps as it is told to, and says what the loss was."""

import json
import os
import socket
import time
from collections.abc import Callable

from benchmarks.ctr.workload import EXAMPLES
from benchmarks.revisions import check_import

SOCKET_VARIABLE = "CTR_SOCKET"


def take_turns(train: Callable[[int], float]) -> None:
    """`train(steps)` returns the last loss, once all its work is done. Outside a race, prints a short run."""
    if SOCKET_VARIABLE not in os.environ:
        for steps in (1, 20, 50, 50):
            start = time.perf_counter()
            loss = train(steps)
            print(f"loss {loss:.4f}, {steps * EXAMPLES / (time.perf_counter() - start):,.0f} examples/s")
        return
    check_import()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        for line in connection.makefile():
            connection.sendall(json.dumps({"loss": train(int(line)), "pid": os.getpid()}).encode() + b"\n")
