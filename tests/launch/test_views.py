"""What the user sees of a job: lines, the live view and the trace."""

import contextlib
import itertools
import json
import os
import pty
import random
import re
import subprocess
import textwrap

import pytest
from rich.console import Console

from splitstep._cli.figures import Figures
from splitstep._cli.live_view import render
from splitstep._launch.events import Spans
from splitstep._launch.lines import Lines
from splitstep._launch.trace import Timeline
from tests.jobs import QUICK_COMPILING, SPLITSTEP, run_job
from tests.launch.faults import SCRIPT

REPORTING = r"""
    import numpy as np
    from splitstep._cluster.report import progress, watched

    seconds = {"compute": 6.0, "waiting": 3.0, "transfer": 1.0, "compiling": 0.0}
    progress({"busy": 0.25, "compiling": 0.1, "memory_bytes": 2.5e9})
    progress({"step": 1200, "loss": np.float32(0.5), "examples_per_second": 4e4, "seconds": seconds})
    print(watched(), "[bold]a[/bold] :smile: \x1b[2J\x1b]0;title\x07\x1b[31mred\x1b[0m")
"""


@pytest.mark.processes
def test_a_pipe_gets_plain_lines():
    assert run_job(REPORTING).stderr == (
        "splitstep: step 1,200  loss 0.5  40,000 examples/s"
        " | compute 60% waiting 30% transfer 10% compiling 0%"
        " | servers up to 25% busy, 10% compiling, 2.5 GB\n"
    )


@pytest.mark.processes
def test_a_terminal_gets_the_live_view_and_users_text_as_text(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(REPORTING))
    ours, theirs = pty.openpty()
    command = [*SPLITSTEP, "run", tmp_path / "train.py"]
    environ = {"TERM": "xterm", "COLUMNS": "100", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    shown = b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environ) as launcher:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while data := screen.read(4096):
                shown += data
    assert launcher.returncode == 0
    assert b"\x1b[2J" not in shown and b"title" not in shown and b"\x1b[31mred" in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor stays hidden"
    text = re.sub(r"\x1b\[[?0-9;]*[a-zA-Z]", "", shown.decode())
    assert "[trainer-0] True [bold]a[/bold] :smile: red" in text
    assert re.search(r"trainer-0 +1,200 +0.5 +40,000 +60% +30% +10% +0%", text)
    assert re.search(r"25% .* 10% +2.5 GB", text)


@pytest.mark.parametrize("width", [50, 72, 80, 120])
def test_no_figure_is_cut_short_in_a_narrow_terminal(width):
    figures, console = Figures(), Console(width=width)
    seconds = {"compute": 4, "waiting": 3, "transfer": 2, "compiling": 1}
    stats = {"step": 1234567, "loss": 1.2345e-5, "examples_per_second": 2e6, "seconds": seconds}
    figures.update("trainer-0", stats)
    figures.update("server-0", {"busy": 1.0, "compiling": 1.0, "memory_bytes": 2.5e11})
    figures.update("coordinator", {"busy": 1.0, "memory_bytes": 1e7})
    with console.capture() as shown:
        console.print(render(figures, console))
    assert "…" not in shown.get() and "250.0 GB" in shown.get() and "coordinator" not in shown.get()
    assert re.search(r"trainer-0 .*40% +30% +20% +10%", shown.get())


@pytest.mark.processes
def test_a_real_job_is_verified_shows_progress_and_writes_one_timeline(tmp_path):
    trace = tmp_path / "trace.json"
    flags = ("--servers", 1, "--devices", 2, "--verify", 3, "--trace", trace)
    result = run_job(SCRIPT, *flags, env=QUICK_COMPILING)
    assert re.search(r"splitstep: step \d+ .* examples/s", result.stderr)
    assert "from the plain loop after 3 steps" in result.stdout
    differences = re.findall(r"params\['(?:table|head)'\] +(\S+)", result.stdout)
    assert len(differences) == 2 and max(map(float, differences)) < 1e-5
    events = json.loads(trace.read_text())
    processes = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    spans = {
        name: [e for e in events if e["ph"] == "X" and e["pid"] == pid] for name, pid in processes.items()
    }
    assert len(spans["server-0"]) >= 24
    assert sum("recommender_loss" in span["name"] for span in spans["trainer-0"]) >= 24
    # Perfetto drops a span that crosses the end of another on its thread.
    times = [(span["tid"], span["ts"], span["ts"] + span["dur"]) for some in spans.values() for span in some]
    for (thread, start, end), (other_thread, other_start, other_end) in itertools.permutations(times, 2):
        assert not (thread == other_thread and start < other_start < end < other_end)


def test_several_launchers_share_a_timeline_that_is_always_whole(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("from an earlier job")
    timelines = {"trainer-0": Timeline(path, is_first=True), "server-0": Timeline(path, is_first=False)}
    assert json.loads(path.read_text()) == []
    for count, worker in enumerate(["server-0", "trainer-0", "server-0"], start=1):
        timelines[worker].add(Spans(worker, [('a "name"\n', "compute", 1.7e9, 0.25, 2**47)]))
        spans = [event for event in json.loads(path.read_text()) if event["ph"] == "X"]
        assert [(span["name"], span["dur"]) for span in spans] == [('a "name"\n', 250000)] * count
    assert spans[0]["tid"] == spans[2]["tid"] != spans[1]["tid"]


def test_shares_of_time_show_the_recent_past():
    figures = Figures()
    for second in range(30):
        figures.update("trainer-0", {"step": second, "seconds": {"compute": second, "compiling": 100}})
    assert figures.shares("trainer-0") == {"compute": 1, "waiting": 0, "transfer": 0, "compiling": 0}
    figures.update("trainer-0", {"step": 0, "seconds": {"compute": 1, "compiling": 3}})
    assert figures.shares("trainer-0")["compiling"] == 0.75


def test_a_trainer_that_knows_no_loss_shows_none():
    figures = Figures()
    figures.update("trainer-0", {"step": 3, "loss": None, "examples_per_second": 10})
    assert figures.headline() == "step 3  10 examples/s"


def test_lines_are_the_same_however_the_bytes_are_cut():
    data = "é\r\n\n1%\r2%\rdone\nlast".encode()
    for seed in range(100):
        cuts = sorted(random.Random(seed).choices(range(len(data)), k=5))
        lines = Lines()
        pieces = [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert [line for piece in pieces for line in lines.feed(piece, 0)] == ["é".encode(), b"", b"done"]
        assert (lines.overdue(1), lines.overdue(3), lines.overdue(9)) == ([], [b"last"], [])
        assert lines.feed(b"\n\nnext\n", 10) == [b"", b"next"]
