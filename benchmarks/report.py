"""Rows as Markdown and as a chart, with what they were measured on."""

import importlib.metadata
import math
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.ctr.contestants import TENSORFLOW_PYTHON, TORCHREC_FOLDER
from benchmarks.harness import Row

_PACKAGES = ("jax", "optax", "numpy", "tensorstore", "torch")
_PEERS = {  # What is installed apart: the peer's name, its package, and where that is.
    "TensorFlow": ("tensorflow-cpu", list(TENSORFLOW_PYTHON.parents[1].glob("lib/*/site-packages"))),
    "FBGEMM": ("fbgemm-gpu-cpu", [TORCHREC_FOLDER]),
    "TorchRec": ("torchrec", [TORCHREC_FOLDER]),
}
_OURS, _THEIRS = "#2563eb", "#9ca3af"


def table(rows: Sequence[Row]) -> str:
    lines = ["| Case | splitstep | Beside | Its figure | Times as good |", "|---|--:|---|--:|--:|"]
    for row in rows:
        theirs = "" if row.theirs is None else f"{_figure(row.theirs)} {row.unit}"
        ratio = "" if row.ratio is None else _figure(row.ratio)
        cells = row.case, f"{_figure(row.ours)} {row.unit}", row.peer, theirs, ratio
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def provenance(name: str, rows: Sequence[Row]) -> str:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = [f"{package} {importlib.metadata.version(package)}" for package in _PACKAGES]
    for peer, (package, folders) in _PEERS.items():
        if any(peer in row.peer for row in rows):
            found = importlib.metadata.distributions(name=package, path=list(map(str, folders)))
            versions += [f"{package} {each.version}" for each in found]
    return (
        f"`python -m benchmarks {name}` on {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()} with {psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )


def with_section(page: str, name: str, text: str) -> str:
    """`page` with `text` between the marks of `name`, which are added at the end if it has none."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    if opening not in page:
        page = f"{page.rstrip()}\n\n{opening}\n{closing}\n"
    start = page.index(opening) + len(opening)
    return f"{page[:start]}\n{text}\n{page[page.index(closing, start) :]}"


def draw(rows: Sequence[Row], file: Path) -> None:
    """One panel of bars for each case, on one scale. The rows have one unit, and each has a peer."""
    import matplotlib
    from matplotlib.figure import Figure

    cases: dict[str, dict[str, float]] = {}
    for row in rows:
        cases.setdefault(row.case, {"splitstep": row.ours})[row.peer] = row.theirs or 0
    heights = [len(bars) for bars in cases.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 0.45 * len(cases)), layout="constrained")
    panels = figure.subplots(len(cases), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (case, bars) in zip(panels, cases.items(), strict=True):
        names = sorted(bars, key=bars.__getitem__)
        colours = [_OURS if name == "splitstep" else _THEIRS for name in names]
        drawn = panel.barh(names, [bars[name] for name in names], color=colours)
        panel.bar_label(drawn, [_figure(bars[name]) for name in names], padding=3)
        panel.set_title(f"{case} ({rows[0].unit})", loc="left", fontsize=10, fontweight="bold")
        panel.margins(x=0.12)
        panel.set_xticks([])
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "splitstep", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


def _figure(value: float) -> str:
    """Three significant digits, which is already more than timings repeat to. Counts stay exact."""
    if isinstance(value, int) or not value:
        return f"{value:,.0f}"
    decimals = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"
