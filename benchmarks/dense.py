"""The dense workload: an MLP 784-1024-1024-10 with Adam and a global batch of 512, on CPUs.

Every contestant's processes start once and stay, blocked on a socket while the others take their turns.
"""

import argparse
import contextlib
import functools
import math
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks import revisions
from benchmarks.dense_worker import BATCH
from benchmarks.harness import Row, interleave
from benchmarks.report import table

WORKER = str(Path(__file__).with_name("dense_worker.py"))
WAIT_SECONDS = 300
OUR_SUM, GLOO_SUM = "the sum alone, 2 trainers", "torch.distributed's all_reduce on Gloo"
# By name: the worker's mode, its trainers and its servers.
CONTESTANTS = {
    "one device": ("splitstep", 1, 0),
    "jitted loop": ("jax", 1, 0),
    "PyTorch, defaults": ("torch", 1, 0),
    "PyTorch, tuned": ("tuned torch", 1, 0),
    "AllReduce, 2 trainers": ("splitstep", 2, 0),
    "Servers, 2 trainers and 2 servers": ("splitstep", 2, 2),
    "a PyTorch model, tuned, 2 trainers": ("splitstep torch", 2, 0),
    "JAX on Gloo": ("jax", 2, 0),
    "PyTorch DDP on Gloo, defaults": ("torch", 2, 0),
    "PyTorch DDP on Gloo, tuned": ("tuned torch", 2, 0),
    OUR_SUM: ("splitstep sum", 2, 0),
    GLOO_SUM: ("gloo sum", 2, 0),
}
# The release runs those of ours that it has, under the names that this gives.
AT_RELEASE = {name: f"{name}, released" for name, (mode, *_) in CONTESTANTS.items() if mode == "splitstep"}
CONTESTANTS |= {old: (*CONTESTANTS[name], True) for name, old in AT_RELEASE.items()}
COMPARISONS = [
    ("one device", "jitted loop"),
    ("one device", "PyTorch, defaults"),
    ("one device", "PyTorch, tuned"),
    ("AllReduce, 2 trainers", "JAX on Gloo"),
    ("AllReduce, 2 trainers", "PyTorch DDP on Gloo, defaults"),
    ("AllReduce, 2 trainers", "PyTorch DDP on Gloo, tuned"),
    ("Servers, 2 trainers and 2 servers", "PyTorch DDP on Gloo, defaults"),
    ("Servers, 2 trainers and 2 servers", "PyTorch DDP on Gloo, tuned"),
    ("a PyTorch model, tuned, 2 trainers", "PyTorch DDP on Gloo, tuned"),
    *AT_RELEASE.items(),
]


class Contestant:
    """The trainers of one system, which step when told to."""

    def __init__(self, listener: socket.socket, trainers: int) -> None:
        self._listener, self._trainers = listener, trainers
        self._connections: list[Connection] = []
        self.losses: list[float] = []

    def meet(self) -> None:
        self._connections = [Connection(self._listener.accept()[0].detach()) for _ in range(self._trainers)]

    def examples_per_second(self, steps: int) -> float:
        for connection in self._connections:
            connection.send(steps)
        if not all(connection.poll(WAIT_SECONDS) for connection in self._connections):
            raise TimeoutError(f"{steps} steps took more than {WAIT_SECONDS} s.")
        seconds, losses = zip(*(connection.recv() for connection in self._connections), strict=True)
        self.losses.append(sum(losses) / len(losses))
        return float(steps * BATCH / max(seconds))

    def dismiss(self) -> None:
        for connection in self._connections:
            connection.close()


@contextlib.contextmanager
def started(mode: str, trainers: int, servers: int, released: bool = False) -> Iterator[Contestant]:
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/control")
        listener.listen()
        listener.settimeout(WAIT_SECONDS)
        with socket.create_server(("127.0.0.1", 0)) as free:
            worker = [WORKER, mode, folder, str(free.getsockname()[1]), str(trainers)]
        commands = [[*worker, str(index)] for index in range(trainers)]
        if mode.startswith("splitstep") and trainers > 1:
            commands = [
                ["-m", "splitstep", "run", f"--trainers={trainers}", f"--servers={servers}", *commands[0]]
            ]
        environ = {**os.environ, "JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
        environ |= revisions.environment() if released else {}
        environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [environ.get("PYTHONPATH"), str(revisions.ROOT)])
        )
        with open(f"{folder}/log", "w+") as log:
            processes = [
                subprocess.Popen([sys.executable, *command], env=environ, stdout=log, stderr=log)
                for command in commands
            ]
            contestant = Contestant(listener, trainers)
            try:
                yield contestant
            except BaseException:
                for process in processes:
                    process.kill()
                print(Path(log.name).read_text(), end="", file=sys.stderr)
                raise
            finally:
                contestant.dismiss()
                for process in processes:
                    process.wait(WAIT_SECONDS)


def run(quick: bool = False, only: list[str] | None = None) -> list[Row]:
    steps, rounds = (5, 1) if quick else (12, 15)
    with contextlib.ExitStack() as stack:
        contestants = {name: stack.enter_context(started(*CONTESTANTS[name])) for name in only or CONTESTANTS}
        for contestant in contestants.values():
            contestant.meet()
        for contestant in contestants.values():
            contestant.examples_per_second(3)
        timers = {
            name: functools.partial(each.examples_per_second, steps) for name, each in contestants.items()
        }
        speeds = interleave(timers, rounds)
        for contestant in contestants.values():  # So that they end side by side.
            contestant.dismiss()
    for name, contestant in contestants.items():
        if name not in (OUR_SUM, GLOO_SUM) and not contestant.losses[-1] < contestant.losses[0]:
            raise RuntimeError(f"The loss of {name} did not fall: {contestant.losses}.")
    labels = dict.fromkeys(AT_RELEASE.values(), revisions.RELEASED)
    rows = [
        Row(f"dense, {ours}", speeds[ours], "examples/s", labels.get(theirs, theirs), speeds[theirs])
        for ours, theirs in COMPARISONS
        if ours in speeds and theirs in speeds
    ]
    if OUR_SUM in speeds and GLOO_SUM in speeds:
        if not math.isclose(contestants[OUR_SUM].losses[-1], contestants[GLOO_SUM].losses[-1], rel_tol=1e-5):
            raise RuntimeError("Our sum differs from Gloo's.")
        by_rpc, by_gloo = (1e3 * BATCH / speeds[name] for name in (OUR_SUM, GLOO_SUM))
        rows.append(Row(f"dense, {OUR_SUM}", by_rpc, "ms", GLOO_SUM, by_gloo, lower_is_better=True))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few steps, to see that it runs")
    parser.add_argument(
        "--only", nargs="+", choices=CONTESTANTS, metavar="NAME", help="just these contestants"
    )
    print(table(run(**vars(parser.parse_args()))))
