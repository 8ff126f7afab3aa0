"""splitstep.rpc beside torch.distributed.rpc and the release: `python -m benchmarks.rpc [--quick]`.

Each contestant is a pair of processes. It is frozen outside its turns, since an idle pair of PyTorch's polls
shared memory on two cores.
"""

import argparse
import contextlib
import functools
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from benchmarks import revisions
from benchmarks.harness import Row, interleave
from benchmarks.report import table
from benchmarks.revisions import RELEASED

Pair = list[subprocess.Popen[str]]

# Name -> the library, and what is added to its environment.
PAIRS = {
    "ours": ("splitstep", {"SPLITSTEP_TRANSPORT": "auto"}),
    "ours on TCP": ("splitstep", {"SPLITSTEP_TRANSPORT": "tcp"}),
    "ours with tensors": ("splitstep-tensors", {"SPLITSTEP_TRANSPORT": "auto"}),
    "PyTorch": ("torch", {}),
    "PyTorch on TCP": ("torch-tcp", {}),
    "PyTorch with huge pages": ("torch", {"THP_MEM_ALLOC_ENABLE": "1"}),
    "raw socket": ("socket", {}),
}

# The release runs these pairs too, under the names that this gives.
AT_RELEASE = {"ours": RELEASED, "ours on TCP": f"{RELEASED} on TCP"}

# The measure, its unit, and the cases that take turns together, each with its title, our pair and the peers.
HEATS = [
    ("empty", "µs", [("Empty call, median", "ours", ["PyTorch", "raw socket"])]),
    (
        "small",
        "µs",
        [
            ("4 KiB echo, median", "ours", ["PyTorch"]),
            ("4 KiB tensor echo, median", "ours with tensors", ["PyTorch"]),
        ],
    ),
    ("pipelined", "calls/s", [("Pipelined calls", "ours", ["PyTorch"])]),
    ("remote", "µs", [("remote + to_here, median", "ours", ["PyTorch"])]),
    (
        "1MiB",
        "GB/s",
        [
            ("1 MiB echo, one host", "ours", ["PyTorch", "PyTorch with huge pages"]),
            ("1 MiB tensor echo, one host", "ours with tensors", ["PyTorch"]),
            ("1 MiB echo, TCP", "ours on TCP", ["PyTorch on TCP"]),
        ],
    ),
    (
        "64MiB",
        "GB/s",
        [
            ("64 MiB echo, one host", "ours", ["PyTorch", "PyTorch with huge pages"]),
            ("64 MiB echo, TCP", "ours on TCP", ["PyTorch on TCP"]),
        ],
    ),
    (
        "step",
        "µs",
        [
            ("An RRef and 12 arrays (2 MiB) each way, one host", "ours", ["PyTorch"]),
            ("An RRef and 12 arrays (2 MiB) each way, TCP", "ours on TCP", ["PyTorch on TCP"]),
        ],
    ),
]


@contextlib.contextmanager
def start_pair(
    library: str, settings: dict[str, str], python: Sequence[str] = (sys.executable,)
) -> Iterator[Pair]:
    """Yield the callee and the caller, which answers each line on its input with a figure."""
    environment = os.environ | {
        "SPLITSTEP_SECRET": secrets.token_hex(16),
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        **settings,
    }
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        pair = []
        for rank in (1, 0):
            command = [*python, "-m", "benchmarks.rpc_worker", library, str(rank), f"{directory}/meet"]
            worker = stack.enter_context(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
            )
            stack.callback(worker.kill)
            pair.append(worker)
        yield pair


def ask(pair: Pair, measure: str, seconds: float) -> float:
    for worker in pair:
        worker.send_signal(signal.SIGCONT)
    print(measure, seconds, file=pair[-1].stdin, flush=True)
    figure = float(pair[-1].stdout.readline())
    for worker in pair:
        worker.send_signal(signal.SIGSTOP)
    return figure


def run(quick: bool = False) -> list[Row]:
    rounds, seconds = (3, 0.1) if quick else (21, 0.2)
    rows = []
    with contextlib.ExitStack() as stack:
        pairs = {name: stack.enter_context(start_pair(*pair)) for name, pair in PAIRS.items()}
        for name, old in AT_RELEASE.items():
            library, settings = PAIRS[name]
            pairs[old] = stack.enter_context(start_pair(library, settings | revisions.environment()))
        for pair in pairs.values():
            ask(pair, "empty", 0.05)
        for measure, unit, cases in HEATS:
            compared = [
                (title, ours, peer)
                for title, ours, peers in cases
                for peer in filter(None, [*peers, AT_RELEASE.get(ours)])
            ]
            names = [name for _, *both in compared for name in both]
            turns = {name: functools.partial(ask, pairs[name], measure, seconds) for name in names}
            figures = interleave(turns, rounds)
            rows += [
                Row(title, figures[ours], unit, peer, figures[peer], unit == "µs")
                for title, ours, peer in compared
            ]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    print(table(run(parser.parse_args().quick)))
