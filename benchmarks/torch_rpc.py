"""The same PyTorch scripts on PyTorch's RPC, and on ours by way of `python -m splitstep.torch`.

Ours runs both as it is now and as it was released.
"""

import functools
import sys

from benchmarks import revisions
from benchmarks.ctr.contestants import at, torch_rpc
from benchmarks.ctr.race import race
from benchmarks.harness import Row, interleave
from benchmarks.revisions import RELEASE, RELEASED
from benchmarks.rpc import ask, start_pair

PEER = "PyTorch RPC"
LAYER = (sys.executable, "-m", "splitstep.torch")
CALLS = [
    ("Empty call, median", "empty", "µs"),
    ("4 KiB echo, median", "small", "µs"),
    ("remote + to_here, median", "remote", "µs"),
    ("Pipelined calls", "pipelined", "calls/s"),
    ("1 MiB echo, one host", "1MiB", "GB/s"),
]


def training(trainers: int) -> list[Row]:
    ours = torch_rpc(trainers, LAYER, "splitstep.torch")
    peers = {PEER: torch_rpc(trainers), RELEASED: at(RELEASE, ours)}
    speeds = {name: result.examples_per_second for name, result in race({"ours": ours, **peers}, 11).items()}
    case = f"ctr, {trainers} trainer{'s' * (trainers > 1)} + 1 server"
    return [Row(case, speeds["ours"], "examples/s", peer, speeds[peer]) for peer in peers]


def calls() -> list[Row]:
    rows = []
    with (
        start_pair("torch", {}, LAYER) as ours,
        start_pair("torch", {}) as theirs,
        start_pair("torch", revisions.environment(), LAYER) as released,
    ):
        peers = {PEER: theirs, RELEASED: released}
        pairs = {"ours": ours, **peers}
        for pair in pairs.values():
            ask(pair, "empty", 0.05)
        for case, measure, unit in CALLS:
            turns = {name: functools.partial(ask, pair, measure, 0.1) for name, pair in pairs.items()}
            figures = interleave(turns, 11)
            rows += [Row(case, figures["ours"], unit, peer, figures[peer], unit == "µs") for peer in peers]
    return rows


def run() -> list[Row]:
    return [*training(1), *training(2), *calls()]
