"""Whatever becomes of the launcher's output, it obeys signals, and trainers get their chance to save."""

import os
import signal
import subprocess
import sys
import threading

import pytest

from splitstep._cli import streams
from tests.jobs import start_job, wait_until

# It saves at SIGTERM as a Trainer does: the handler takes note, and the loop acts.
SAVING = """
    import pathlib, signal, sys, time

    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(True))
    print("ready", file=sys.stderr)
    while not asked:
        print("x" * int(sys.argv[1]))
        time.sleep(0.01)
    print("saving" * int(sys.argv[1]))
    pathlib.Path("saved").touch()
    sys.exit(143)
"""


def redirected(target):
    return ["sh", "-c", f'exec "$@" > {target}', "sh"]


@pytest.mark.processes
def test_sigterm_is_obeyed_while_nobody_reads(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with (
        open(reader, "rb", buffering=0) as pipe,
        start_job(SAVING, args=[500_000], cwd=tmp_path, under=redirected("pipe")) as job,
    ):
        wait_until(lambda: pipe.read(1))  # The rest of that line is more than a pipe holds.
        job.process.terminate()
        result = job.finish()
    assert (result.code, result.messages) == (143, ["stopped by SIGTERM"])
    assert (tmp_path / "saved").exists()


@pytest.mark.processes
@pytest.mark.parametrize("to_all", [False, True], ids=["launcher", "every process"])
def test_a_job_outlives_a_full_log_disk_and_saves_at_a_hang_up(to_all, tmp_path):
    under = ["env", "--default-signal=HUP", *redirected("/dev/full")]  # The tests may run under nohup.
    options = {"args": [1], "cwd": tmp_path, "under": under}
    with start_job(SAVING, "--servers", int(to_all), "--max-restarts", 1, **options) as job:
        job.wait_for("output is lost")
        for pid in [job.process.pid, *(job.workers().values() if to_all else ())]:
            subprocess.run(["kill", "-HUP", str(pid)], capture_output=True)  # It may have ended already.
        result = job.finish()
    lost = "some of the job's output is lost: No space left on device"
    assert (result.code, result.messages) == (128 + signal.SIGHUP, [lost, "stopped by SIGHUP"])
    assert (tmp_path / "saved").exists()


@pytest.mark.processes
def test_a_closed_pipe_stops_the_job_quietly_after_a_save(tmp_path):
    under = ["bash", "-c", 'set -o pipefail; "$@" | head -1', "bash"]
    with start_job(SAVING, args=[1], cwd=tmp_path, under=under) as job:
        result = job.finish()
    assert (result.code, result.output) == (128 + signal.SIGPIPE, "[trainer-0] x\n[trainer-0] ready\n")
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_gets_both_streams_in_order_up_to_the_limit(blocking, monkeypatch):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    with open(reader, "rb") as source, open(writer, "w") as out, open(os.dup(writer), "w") as err:
        monkeypatch.setattr(sys, "stdout", out)
        monkeypatch.setattr(sys, "stderr", err)
        monkeypatch.setattr(streams, "_MOST_QUEUED_BYTES", 3 << 20)
        both, pieces = streams.Streams(), [bytes([number]) * (1 << 20) for number in range(6)]
        for number, piece in enumerate(pieces):
            (both.stderr if number % 2 else both.stdout).write(piece)
        assert not both.drain(0) and both.problem == "nobody reads it"
        assert source.read(4 << 20) == b"".join(pieces[:4])
        assert both.drain(threading.TIMEOUT_MAX)
