"""Groups for tests. The test's process is "w0", and `python -m tests.rpc.cluster` is each of the others."""

import contextlib
import gc
import json
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from splitstep import rpc
from splitstep.rpc._agent import start_agent
from splitstep.rpc._rref import DefaultAgent

ROOT = Path(__file__).parents[2]
SECRET = "a secret for tests"


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"not true after {timeout} s"
        time.sleep(0.01)


def free_port():
    """From below the range that the kernel hands out, so that it stays free until it is used."""
    for port in random.SystemRandom().sample(range(10_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def join(rank, world_size, settings):
    kind = rpc.FaultyBackendOptions if "seed" in settings else rpc.SocketBackendOptions
    options = kind(**{"secret": SECRET, "join_timeout": 60, **settings})
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)


def spawn(rank, world_size, settings, prefix=()):
    """A worker that serves until the others shut down, and prints what its own shutdown raised."""
    command = [*prefix, sys.executable, "-m", __spec__.name, json.dumps([rank, world_size, settings])]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


@contextlib.contextmanager
def processes(directory, world_size, **settings):
    """Yield the other workers' processes by name."""
    settings = {"init_method": f"file://{directory}/meet", **settings}
    with contextlib.ExitStack() as stack:
        workers = {}
        for rank in range(1, world_size):
            workers[f"w{rank}"] = stack.enter_context(spawn(rank, world_size, settings))
            stack.callback(workers[f"w{rank}"].kill)
        join(0, world_size, settings)
        try:
            yield workers
        finally:
            if DefaultAgent.agent is not None:
                rpc.shutdown(graceful=False)


@contextlib.contextmanager
def agents(directory, world_size, **settings):
    """A whole group in this process."""
    settings = {"init_method": f"file://{directory}/meet", "secret": SECRET, "join_timeout": 60, **settings}
    with ThreadPoolExecutor(world_size) as pool:
        group = list(
            pool.map(lambda rank: start_agent(f"w{rank}", rank, world_size, **settings), range(world_size))
        )
    try:
        yield group
    finally:
        for agent in group:
            agent.shutdown(graceful=False)


def reference_counts():
    return sum(DefaultAgent.get().references.counts().values())


def wait_for_no_references(*names):
    """Also collects cycles, since a caught exception refers to the frames that it passed through."""
    start = time.monotonic()

    def none_left():
        busy = any(rpc.rpc_sync(name, reference_counts) for name in names)
        if busy and time.monotonic() - start > 0.1:
            for name in names:
                rpc.rpc_sync(name, gc.collect)
        return not busy

    wait_until(none_left)


def self_signed(directory):
    """The options for TLS with a new certificate."""
    certificate, key = str(directory / "certificate.pem"), str(directory / "key.pem")
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=job", "-days", "2"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return {"tls_certificate": certificate, "tls_key": key, "transport": "tcp"}


if __name__ == "__main__":
    join(*json.loads(sys.argv[1]))
    try:
        rpc.shutdown()
    except rpc.WorkerLostError as error:
        print(error)
