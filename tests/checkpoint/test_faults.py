"""A kill or a full disk at any moment leaves the previous checkpoint good."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from splitstep import _checkpoint as ck
from tests.checkpoint import saver

pytestmark = pytest.mark.processes
ROOT = Path(__file__).parents[2]
SAVER = [sys.executable, "-m", "tests.checkpoint.saver"]


def output_of(*command):
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_next_save_clears_up(folder):
    saver.save_step(folder, 10**6)
    assert saver.check(folder) == (10**6, 10**6)
    assert len(os.listdir(folder / "single")) == 2
    assert len(list(folder.glob("series/*/*"))) == 2


def test_a_stop_before_every_change_to_the_folder(tmp_path):
    output_of(*SAVER, "snapshots", tmp_path)
    moments = sorted(tmp_path.glob("moment-*"))
    steps = [saver.check(moment) for moment in moments]
    assert steps == sorted(steps)
    assert set(steps) == {(1, 1), (2, 1), (2, 2)}
    for moment in moments:
        assert_next_save_clears_up(moment)


def test_kills_at_random_moments(tmp_path):
    saver.save_step(tmp_path, 0)
    rng = random.Random(0)
    for _ in range(4):
        with subprocess.Popen([*SAVER, "forever", tmp_path], cwd=ROOT, stdout=subprocess.PIPE) as process:
            try:
                reported = process.stdout.readline()
                time.sleep(rng.uniform(0, 0.1))
            finally:
                process.kill()
            last = int((reported + process.stdout.read()).split()[-1])
        assert set(saver.check(tmp_path)) <= {last, last + 1}
    assert_next_save_clears_up(tmp_path)


def test_a_disk_that_fills_at_every_page(tmp_path):
    script = 'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    assert int(output_of(*mounted, *SAVER, "full_disk", tmp_path)) >= 5


def test_writes_that_the_kernel_cuts_short(tmp_path):
    assert int(output_of(*SAVER, "size_limit", tmp_path)) == 3


def test_a_save_while_the_interpreter_exits(tmp_path):
    script = "import atexit, pathlib, sys; from tests.checkpoint import saver; "
    script += "atexit.register(saver.save_step, pathlib.Path(sys.argv[1]), 3)"
    output_of(sys.executable, "-c", script, tmp_path)
    assert saver.check(tmp_path) == (3, 3)
    assert len(ck.list_series(tmp_path / "series")) == 1
