"""Runs the benchmarks, all or by name, each in a fresh process, and prints their tables."""

import argparse
import importlib
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
MODULES = {"ctr": "ctr.compare"} | {
    name: name
    for name in (
        "adam",
        "rows",
        "tables",
        "keyed",
        "memory",
        "scale",
        "checkpoint",
        "saving",
        "warm_start",
        "reader",
        "replacing",
        "dense",
        "pmap",
        "rpc",
        "torch_rpc",
        "torch_trainer",
        "torch_deferred",
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODULES))
    parser.add_argument("--write", action="store_true", help="put the results in docs/performance.md")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODULES]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(MODULES)}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that contestants are stopped.
    if len(options.names) == 1:
        return run(options.names[0], options.write)
    command = [sys.executable, "-m", "benchmarks", *["--write"] * options.write]
    if failed := [name for name in options.names or MODULES if subprocess.call([*command, name], cwd=ROOT)]:
        sys.exit(f"Failed: {', '.join(failed)}")


def run(name: str, write: bool) -> None:
    start = time.perf_counter()
    module = importlib.import_module(f"benchmarks.{MODULES[name]}")  # First, since it may set up XLA.
    from benchmarks import report

    rows = module.run()
    text = f"{report.table(rows)}\n\n{report.provenance(name, rows)}"
    print(f"\n## {name} ({time.perf_counter() - start:.0f} s)\n\n{text}\n", flush=True)
    if write:
        if name == "ctr":
            report.draw(module.charted(rows), CHART)
            text = f"![Examples a second in splitstep and in its peers]({CHART.name})\n\n{text}"
        PAGE.write_text(
            report.with_section(PAGE.read_text() if PAGE.exists() else "# Performance", name, text)
        )


if __name__ == "__main__":
    main()
