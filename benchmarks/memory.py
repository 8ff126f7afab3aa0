"""The ctr workload with a table ten times as large, on 1 trainer and 2 servers. It needs 20 GB of memory.

Peaks are of resident memory, start-up included. The first pass over the batches is timed apart, since a
virtual machine may be slow to read each page for the first time. `python -m benchmarks.memory ROWS` tries
another size.
"""

import sys
from dataclasses import replace

import psutil

from benchmarks.ctr import workload
from benchmarks.ctr.contestants import splitstep
from benchmarks.ctr.race import race
from benchmarks.harness import Row
from benchmarks.report import table

SERVERS = 2
# Each optimizer's flags, and how many arrays of the table's size it needs, the table included.
OPTIMIZERS = {"Adagrad": ((), 2), "Adam": (("--adam", "exact"), 3)}
_PROCESSES_BYTES = 2e9


def run(rows: int = 10 * workload.ROWS) -> list[Row]:
    found, small_rows = [], rows // 10
    for name, (flags, arrays) in OPTIMIZERS.items():
        row_bytes = arrays * workload.WIDTH * 4
        needed = (rows + small_rows) * row_bytes + _PROCESSES_BYTES
        if needed > psutil.virtual_memory().available:
            raise MemoryError(f"{name} at {rows:,} rows needs {needed / 1e9:.0f} GB of free memory.")
        contestants = {}
        for count in (rows, small_rows):
            one = splitstep(f"{name}, {count:,} rows", "--rows", str(count), *flags, servers=SERVERS)
            contestants[one.label] = replace(one, warm_up_steps=workload.BATCHES)
        large, small = race(contestants, rounds=21).values()
        case, share = f"{name}, {rows:,} rows", rows * row_bytes / SERVERS
        large_ms, small_ms = (1e3 * workload.EXAMPLES / one.examples_per_second for one in (large, small))
        large_first, small_first = (1e3 * one.warm_up_seconds / workload.BATCHES for one in (large, small))
        first = f"{case}: each of the first {workload.BATCHES} steps"
        found += [
            Row(
                f"{case}: a server's peak", large.other_peak_bytes / 1e6, "MB", "its share", share / 1e6, True
            ),
            Row(f"{case}: the trainer's peak", large.trainer_peak_bytes / 1e6, "MB"),
            Row(f"{case}: a step", large_ms, "ms", f"{small_rows:,} rows", small_ms, True),
            Row(first, large_first, "ms", f"{small_rows:,} rows", small_first, True),
            Row(f"{case}: launch to first step", large.first_step_seconds, "s"),
        ]
    return found


if __name__ == "__main__":
    print(table(run(*map(int, sys.argv[1:]))))
