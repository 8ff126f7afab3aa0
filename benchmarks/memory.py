"""The ctr workload with a table ten times as large, on 1 trainer and 2 servers. It needs 20 GB of memory.

Peaks are of resident memory, start-up included. `python -m benchmarks.memory ROWS` tries another size.
"""

import sys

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
        large, small = race(
            {
                label: splitstep(label, "--rows", str(count), *flags, servers=SERVERS)
                for count in (rows, small_rows)
                for label in [f"{name}, {count:,} rows"]
            }
        ).values()
        case, share = f"{name}, {rows:,} rows", rows * row_bytes / SERVERS
        large_ms, small_ms = (1e3 * workload.EXAMPLES / one.examples_per_second for one in (large, small))
        found += [
            Row(
                f"{case}: a server's peak", large.other_peak_bytes / 1e6, "MB", "its share", share / 1e6, True
            ),
            Row(f"{case}: the trainer's peak", large.trainer_peak_bytes / 1e6, "MB"),
            Row(f"{case}: a step", large_ms, "ms", f"{small_rows:,} rows", small_ms, True),
            Row(f"{case}: launch to first step", large.first_step_seconds, "s"),
        ]
    return found


if __name__ == "__main__":
    print(table(run(*map(int, sys.argv[1:]))))
