"""What it costs to be able to replace a process, and what a loss costs, on the ctr workload.

The losses strike a model of 10 GB, and need 22 GB of memory for two copies of it; a smaller host takes a
smaller model for those. `python -m benchmarks.replacing ROWS` tries another size.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.ctr import workload
from benchmarks.ctr.contestants import choose
from benchmarks.ctr.race import race
from benchmarks.harness import Row
from benchmarks.report import table

_ROW_BYTES = 2 * workload.WIDTH * 4  # With Adagrad's accumulator.
_STEPS_BEFORE = 60


def run(rows: int = 10 * workload.ROWS) -> list[Row]:
    speeds = {
        name: result.examples_per_second
        for name, result in race(choose(["servers", "replaceable", "two-copies"])).items()
    }
    copied_rows = rows if 2.5 * rows * _ROW_BYTES < psutil.virtual_memory().available else rows // 2
    restarted, _, _ = _lose("trainer-0", rows, "--max-restarts", "1")
    replaced, _, _ = _lose("trainer-0", rows, "--max-replacements", "1")
    resumed, step, copied = _lose("server-0", copied_rows, "--max-replacements", "1", "--server-copies", "2")
    trainer, server = (f"{count * _ROW_BYTES / 1e9:.1f} GB" for count in (rows, copied_rows))
    return [
        Row("With `--max-replacements`", speeds["replaceable"], "examples/s", "without", speeds["servers"]),
        Row("With two copies", speeds["two-copies"], "examples/s", "one", speeds["replaceable"]),
        Row(f"Time lost to a killed trainer, {trainer}", replaced, "s", "a restart", restarted, True),
        Row(f"The first step after a killed server, {server}", resumed, "s", "100 steps", 100 * step, True),
        Row(f"Time lost to that server in all, {server}", copied, "s"),
    ]


def _lose(victim: str, rows: int, *flags: str) -> tuple[float, float, float]:
    """Kills a process just after a save, which is when a restart loses least.

    Returns the seconds until the next step ends, those of a usual step, and how far the job is behind
    once it is whole again.
    """
    with _job(rows, *flags) as launcher:
        lines = (line.partition("] ")[2] if line[0] == "[" else line for line in launcher.stdout)
        times = [float(line.split()[1]) for line in _until(lines, "saved") if line.startswith("step ")]
        step = statistics.median(after - before for before, after in itertools.pairwise(times))
        _find(launcher, victim).kill()
        killed_at, later = time.time(), []
        launcher.stdin.write("\n")
        launcher.stdin.flush()
        if "--max-replacements" in flags:
            later += _until(lines, "splitstep: the job goes on")
        later += [*_until(lines, "step "), *_until(lines, "step ")]
    times = [float(line.split()[1]) for line in later if line.startswith("step ")]
    return times[0] - killed_at, step, times[-1] - killed_at - len(times) * step


@contextlib.contextmanager
def _job(rows: int, *flags: str) -> Iterator[subprocess.Popen]:
    script = Path(__file__).with_name("replacing_worker.py")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "splitstep", "run", "--servers", "2", *flags, str(script)]
        command += [str(rows), str(_STEPS_BEFORE), folder if "--max-restarts" in flags else ""]
        path = os.pathsep.join(filter(None, [str(script.parents[1]), os.getenv("PYTHONPATH")]))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, text=True, **pipes) as launcher:
            try:
                yield launcher
            finally:
                family = psutil.Process(launcher.pid).children(recursive=True)
                launcher.kill()
                psutil.wait_procs(family, timeout=30)  # The next job needs their memory.


def _until(lines: Iterator[str], start: str) -> list[str]:
    seen = []
    for line in lines:
        seen.append(line)
        if line.startswith(start):
            return seen
    raise RuntimeError(f"The job ended before it said {start!r}:\n{''.join(seen[-40:])}")


def _find(launcher: subprocess.Popen, name: str) -> psutil.Process:
    """The launcher's children are subreapers, each with the environment of its one child."""
    for subreaper in psutil.Process(launcher.pid).children():
        if "{SPLITSTEP_ROLE}-{SPLITSTEP_INDEX}".format_map(subreaper.environ()) == name:
            return subreaper.children()[0]
    raise LookupError(name)


if __name__ == "__main__":
    print(table(run(*map(int, sys.argv[1:]))))
