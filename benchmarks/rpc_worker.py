"""One process of a pair in benchmarks.rpc. Both libraries run the same measures, on their own arrays."""

import functools
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.revisions import check_import

PIPELINE_DEPTH = 1000
STEP_BYTES = [1 << 20, 1 << 19, *[1 << 17] * 4, *[1 << 10] * 6]


def nothing() -> None:
    pass


def echo(value: Any) -> Any:
    return value


def exchange(store: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """Gradients in, parameters out."""
    return store.local_value()


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    for _ in range(2):
        call()
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(rpc: Any, ones: Callable[[int], Any], name: str, seconds: float) -> float:
    if name == "empty":
        return 1e6 * median_seconds(lambda: rpc.rpc_sync("callee", nothing), seconds)
    if name == "remote":
        return 1e6 * median_seconds(lambda: rpc.remote("callee", nothing).to_here(), seconds)
    if name == "pipelined":

        def burst() -> None:
            for future in [rpc.rpc_async("callee", nothing) for _ in range(PIPELINE_DEPTH)]:
                future.wait()

        return PIPELINE_DEPTH / median_seconds(burst, seconds)
    if name == "step":
        arrays = {f"layer {index}": ones(size // 4) for index, size in enumerate(STEP_BYTES)}
        store = rpc.remote("callee", echo, (arrays,))
        return 1e6 * median_seconds(
            lambda: rpc.rpc_async("callee", exchange, (store, arrays)).wait(), seconds
        )
    size = {"small": 4 << 10, "1MiB": 1 << 20, "64MiB": 64 << 20}[name]
    payload = ones(size // 4)
    taken = median_seconds(lambda: rpc.rpc_sync("callee", echo, (payload,)), seconds)
    return 1e6 * taken if name == "small" else 2 * size / taken / 1e9


def join(library: str, rank: int, path: str) -> Callable[[str, float], float]:
    if library.startswith("splitstep"):
        import numpy as np

        from splitstep import rpc

        options = rpc.SocketBackendOptions(init_method=f"file://{path}")
        ones = functools.partial(np.ones, dtype=np.float32)
        if library == "splitstep-tensors":
            from torch import ones
    else:
        import torch
        from torch.distributed import rpc

        only_tcp = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]} if library == "torch-tcp" else {}
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{path}", **only_tcp)
        ones = torch.ones
    rpc.init_rpc(("caller", "callee")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    return functools.partial(measure, rpc, ones)


def join_raw(rank: int, path: str) -> Callable[[str, float], float]:
    """A byte there and back on a Unix socket: the floor for blocking calls."""
    if rank == 1:
        connection, _ = socket.create_server(path, family=socket.AF_UNIX).accept()
        while byte := connection.recv(1):
            connection.send(byte)
        sys.exit()
    connection = socket.socket(socket.AF_UNIX)
    for _ in range(600):
        if connection.connect_ex(path) == 0:
            break
        time.sleep(0.1)
    return lambda _, seconds: (
        1e6 * median_seconds(lambda: (connection.send(b"x"), connection.recv(1)), seconds)
    )


if __name__ == "__main__":
    library, rank, path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    figure = join_raw(rank, path) if library == "socket" else join(library, rank, path)
    check_import()
    for line in sys.stdin:
        name, seconds = line.split()
        print(figure(name, float(seconds)), flush=True)
