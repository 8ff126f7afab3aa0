"""The ctr workload as an `nn.Module` under `ss.torch.Trainer`, beside PyTorch's own ways to train it.

The last case, a table of 10 GB on 2 servers, needs 13 GB of free memory.
"""

import psutil

from benchmarks.ctr import workload
from benchmarks.ctr.contestants import choose, module
from benchmarks.ctr.race import race
from benchmarks.harness import Row

# One race for each line: our contestants, each with those that it is compared to.
RACES = (
    {"module": ("plain-module", "torch", "fbgemm", "torchrec"), "module-26": ("plain-module-26",)},
    {"module-server": ("torch-rpc",)},
    {"module-adam": ("plain-module-adam",)},
)
LARGE_ROWS, SERVERS = 80_000_000, 2


def run() -> list[Row]:
    rows = []
    for pairs in RACES:
        contestants = choose(name for ours, peers in pairs.items() for name in (ours, *peers))
        speeds = {name: result.examples_per_second for name, result in race(contestants).items()}
        rows += [
            Row(contestants[ours].label, speeds[ours], "examples/s", contestants[peer].label, speeds[peer])
            for ours, peers in pairs.items()
            for peer in peers
            if peer in speeds
        ]
    return rows + large_table()


def large_table() -> list[Row]:
    """Under SGD, so that the servers hold the table and nothing else."""
    nbytes = LARGE_ROWS * workload.WIDTH * 4
    if nbytes + 2.5e9 > psutil.virtual_memory().available:
        raise MemoryError(f"A table of {LARGE_ROWS:,} rows needs {nbytes / 1e9 + 2.5:.0f} GB of free memory.")
    case = f"A table of {nbytes / 1e9:.1f} GB on {SERVERS} servers"
    contestant = module(case, "--rows", str(LARGE_ROWS), "--optimizer", "sgd", servers=SERVERS)
    (result,) = race({case: contestant}, rounds=3).values()
    return [
        Row(f"{case}: the trainer's peak", result.trainer_peak_bytes / 1e6, "MB"),
        Row(
            f"{case}: a server's peak",
            result.other_peak_bytes / 1e6,
            "MB",
            "its share",
            nbytes / SERVERS / 1e6,
            True,
        ),
        Row(f"{case}: launch to first step", result.first_step_seconds, "s"),
    ]
