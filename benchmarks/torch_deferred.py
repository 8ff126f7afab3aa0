"""A PyTorch table of 10 GB on 2 servers, made under `deferred()`. It needs 13 GB of free memory."""

import psutil

from benchmarks.ctr import workload
from benchmarks.ctr.contestants import module
from benchmarks.ctr.race import race
from benchmarks.harness import Row

LARGE_ROWS, SERVERS = 80_000_000, 2


def run() -> list[Row]:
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
