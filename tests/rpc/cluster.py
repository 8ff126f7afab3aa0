"""Groups for tests. The test's process is "w0", and the others are forked from a server."""

import contextlib
import gc
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import random
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from splitstep import rpc
from splitstep.rpc._agent import start_agent
from splitstep.rpc._rref import DefaultAgent

ROOT = Path(__file__).parents[2]
SECRET = "a secret for tests"
forks = multiprocessing.get_context("forkserver")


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


def serve(rank, world_size, settings, prepare, report):
    gc.freeze()
    prepare()
    join(rank, world_size, settings)
    try:
        rpc.shutdown()
    except rpc.WorkerLostError as error:
        report.send(str(error))
    else:
        report.send("")


class Worker(forks.Process):
    """A process that serves until the others shut down."""

    def __init__(self, *args):
        self._report, sending = forks.Pipe(duplex=False)
        super().__init__(target=serve, args=(*args, sending))

    def finish(self):
        """Wait for a clean exit, and return what its shutdown raised."""
        self.join(30)
        assert self.exitcode == 0
        return self._report.recv()


@contextlib.contextmanager
def processes(directory, world_size, prepare=int, **settings):
    """Yield the other workers by name. Each calls `prepare` before it joins."""
    settings = {"init_method": f"file://{directory}/meet", **settings}
    forks.set_forkserver_preload([__name__, "tests.rpc.work", "ml_dtypes", "pytest"])
    with contextlib.ExitStack() as stack:
        workers = {f"w{rank}": Worker(rank, world_size, settings, prepare) for rank in range(1, world_size)}
        for worker in workers.values():
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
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


def stop_fork_server():
    """The next one can then preload other modules."""
    multiprocessing.forkserver._forkserver._stop()
    multiprocessing.resource_tracker._resource_tracker._stop()
