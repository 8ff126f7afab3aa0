"""A job ends promptly with one message when a process fails, and goes on where it may."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from splitstep._checkpoint import open_checkpoint
from tests.jobs import DEADLINE, QUICK_COMPILING, run_job, start_job, wait_until
from tests.launch.faults import SCRIPT, Fault, play

pytestmark = pytest.mark.processes

ENDLESS = ["--steps", 10**6, "--pause", 0.02]


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text())


ENDINGS = {
    "sys.exit(7)": "exited with code 7",
    "sys.exit('no data')": "exited: no data",
    "sys.exit(0.5)": "exited with code 1, since sys.exit got no int but the float '0.5'",
    "os._exit(3)": "exited with code 3",
    "raise ValueError('one\\ntwo')": "failed with ValueError: one",
    "class Odd(Exception): __str__ = None\nraise Odd": "failed with Odd: <str() failed>",
    "def": "failed with SyntaxError: invalid syntax (<string>, line 1)",
    "os.kill(os.getpid(), 11)": "was killed by SIGSEGV",
}


def test_each_ending_is_named_and_counted_as_a_restart_with_a_new_secret(tmp_path):
    script = """
        import os, sys
        print(os.environ["SPLITSTEP_SECRET"])
        open(str(attempt := len(os.listdir())), "w").close()
        exec(sys.argv[1 + attempt])
    """
    *earlier, last = (f"trainer-0 {message}" for message in ENDINGS.values())
    options = {"args": ENDINGS, "cwd": tmp_path, "under": ["prlimit", "--core=0"]}
    result = run_job(script, "--max-restarts", len(earlier), check=False, **options)
    restarts = [f"{text}; restarting the job ({n} of {len(earlier)})" for n, text in enumerate(earlier, 1)]
    assert (result.code, result.messages) == (139, [*restarts, last])
    assert result.stderr.splitlines()[-1] == f"splitstep: {last}"
    assert len(set(result.lines())) == len(ENDINGS)


def test_only_the_first_failure_is_shown():
    script = """
        import splitstep as ss

        def read_data():
            raise KeyError("no such column")

        if ss.job().index == 1:
            read_data()
        ss.job().all_gather(0)
    """
    result = run_job(script, "--trainers", 2, "--servers", 1, check=False)
    *traceback, last = result.stderr.splitlines()
    assert (result.code, last) == (1, "splitstep: trainer-1 failed with KeyError: 'no such column'")
    assert all(line.startswith("[trainer-1] ") for line in traceback), result.stderr
    assert "in read_data" in result.stderr and "_launch" not in result.stderr


def test_a_killed_server_ends_a_job_whose_trainer_is_busy_elsewhere():
    script = "import time\ntry: print('ready'); time.sleep(600)\nfinally: print('tidying'); time.sleep(600)"
    with start_job(script, "--servers", 2) as job:
        job.wait_for("ready")
        os.kill(job.workers()["server-1"], signal.SIGKILL)
        killed = time.monotonic()
        result = job.finish()
        assert time.monotonic() - killed < 10
    (line,) = result.stderr.splitlines()
    assert result.code == 137 and line.startswith("splitstep: server-1 was killed by SIGKILL")
    assert result.lines() == ["ready", "tidying"]


def test_a_frozen_server_is_named_at_the_timeout():
    script = """
        import numpy as np, optax, splitstep as ss

        with ss.Trainer(lambda w, x: (x @ w).sum(), optax.sgd(0.1), np.ones(2), timeout=0.5) as trainer:
            print("ready")
            input()
            trainer.step(np.ones((1, 2)))
    """
    with start_job(script, "--servers", 1, stdin=subprocess.PIPE) as job:
        job.wait_for("ready")
        freeze(job.workers()["server-0"])
        job.process.communicate(b"\n", timeout=DEADLINE)
        result = job.finish()
    (message,) = result.messages
    assert result.code == 1 and message.startswith("server-0 was frozen")


def test_a_job_whose_trainer_succeeds_without_a_goodbye_has_succeeded():
    assert run_job("import os; os._exit(0)", "--servers", 1).output == ""


def test_a_zero_of_any_type_means_success():
    assert run_job("import sys, numpy; sys.exit(numpy.float32(1) > 2)").output == ""


def test_neither_a_short_freeze_nor_a_hang_up_under_nohup_does_harm():
    script = "print('ready'); print(input())"
    with start_job(script, stdin=subprocess.PIPE, under=["nohup"]) as job:
        job.wait_for("ready")
        for pid in job.descendants():
            os.kill(pid, signal.SIGHUP)
        freeze(pid := job.workers()["trainer-0"])
        os.kill(pid, signal.SIGCONT)
        job.process.communicate(b"on\n", timeout=DEADLINE)
        result = job.finish()
    assert (result.code, result.lines()) == (0, ["ready", "on"])


def test_a_killed_coordinator_is_named():
    with start_job("import time; print('ready'); time.sleep(600)", "--trainers", 2) as job:
        job.wait_for("ready", count=2)
        os.kill(job.workers()["coordinator"], signal.SIGKILL)
        result = job.finish()
    (line,) = result.stderr.splitlines()
    assert result.code == 137 and line.startswith("splitstep: coordinator was killed by SIGKILL")


def test_sigterm_to_every_process_saves_and_does_not_restart(tmp_path):
    args = [*ENDLESS, "--checkpoint", tmp_path, "--every", 10**6]
    flags = ("--trainers", 2, "--servers", 1, "--max-restarts", 1)
    with start_job(SCRIPT, *flags, args=args, env=QUICK_COMPILING) as job:
        job.wait_for("step 3 ", count=2)
        for pid in dict.fromkeys([job.process.pid, *job.descendants()]):
            with contextlib.suppress(ProcessLookupError):  # It has already obeyed the launcher.
                os.kill(pid, signal.SIGTERM)
        result = job.finish()
    assert (result.code, result.messages) == (143, ["stopped by SIGTERM"]), result.output
    last_printed = int(result.lines()[-1].split()[1])
    assert open_checkpoint(tmp_path).manifest.step_count in (last_printed, last_printed + 1)


@pytest.mark.parametrize("seed", [15, *(pytest.param(seed, marks=pytest.mark.long) for seed in (11, 34))])
def test_a_job_with_a_random_fault_ends_with_the_same_bits(seed):
    assert play(Fault.from_seed(seed))
