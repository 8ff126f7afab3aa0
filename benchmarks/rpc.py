"""splitstep.rpc beside torch.distributed.rpc: `python -m benchmarks.rpc [--quick]`.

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

from benchmarks.harness import Row, interleave
from benchmarks.report import table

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

# Title, measure, unit, our pair, the peers.
CASES = [
    ("Empty call, median", "empty", "µs", "ours", ["PyTorch", "raw socket"]),
    ("4 KiB echo, median", "small", "µs", "ours", ["PyTorch"]),
    ("Pipelined calls", "pipelined", "calls/s", "ours", ["PyTorch"]),
    ("remote + to_here, median", "remote", "µs", "ours", ["PyTorch"]),
    ("1 MiB echo, one host", "1MiB", "GB/s", "ours", ["PyTorch", "PyTorch with huge pages"]),
    ("4 KiB tensor echo, median", "small", "µs", "ours with tensors", ["PyTorch"]),
    ("1 MiB tensor echo, one host", "1MiB", "GB/s", "ours with tensors", ["PyTorch"]),
    ("64 MiB echo, one host", "64MiB", "GB/s", "ours", ["PyTorch", "PyTorch with huge pages"]),
    ("1 MiB echo, TCP", "1MiB", "GB/s", "ours on TCP", ["PyTorch on TCP"]),
    ("64 MiB echo, TCP", "64MiB", "GB/s", "ours on TCP", ["PyTorch on TCP"]),
    ("An RRef and 12 arrays (2 MiB) each way, one host", "step", "µs", "ours", ["PyTorch"]),
    ("An RRef and 12 arrays (2 MiB) each way, TCP", "step", "µs", "ours on TCP", ["PyTorch on TCP"]),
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
    rounds, seconds = (3, 0.1) if quick else (21, 0.5)
    rows = []
    with contextlib.ExitStack() as stack:
        pairs = {name: stack.enter_context(start_pair(*pair)) for name, pair in PAIRS.items()}
        for pair in pairs.values():
            ask(pair, "empty", 0.05)
        for title, measure, unit, ours, peers in CASES:
            turns = {name: functools.partial(ask, pairs[name], measure, seconds) for name in [ours, *peers]}
            figures = interleave(turns, rounds)
            rows += [Row(title, figures[ours], unit, peer, figures[peer], unit == "µs") for peer in peers]
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    print(table(run(parser.parse_args().quick)))
