"""Real jobs that replace lost processes. `make losses` runs many more."""

import json
import os
import signal

import pytest

from splitstep._checkpoint import open_checkpoint
from tests.jobs import QUICK_COMPILING, run_job, start_job
from tests.launch.faults import SCRIPT
from tests.launch.losses import Round, Strike, play

pytestmark = pytest.mark.processes

TWO_COPIES = ("--servers", 2, "--server-copies", 2, "--max-replacements", 9)
ENDLESS = ["--steps", 10**6, "--pause", 0.02]


def test_a_synchronous_job_keeps_its_bits_and_tells_of_each_loss(tmp_path):
    strikes = Strike(("trainer-0",)), Strike(("server-1",), signal.SIGSTOP), Strike(("server-0",))
    result = play(Round("jax", 2, 2, strikes, saves=()), "--trace", tmp_path / "trace.json")
    assert result.messages[0].startswith("trainer-0 was killed by SIGKILL")
    assert result.messages[1].startswith("the job goes on with a new trainer-0, ")
    assert result.messages[2].startswith("server-1 was lost: a signal stopped it")
    events = json.loads((tmp_path / "trace.json").read_text())
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    shown = [(names[event["pid"]], event["name"]) for event in events if event.get("cat") == "replacing"]
    assert shown[:4] == [(name, span) for name in ("trainer-0", "server-1") for span in ("lost", "replaced")]


def test_an_asynchronous_job_applies_each_batch_once():
    play(Round("asynchronous", 2, 2, (Strike(("trainer-0", "trainer-1")), Strike(("server-0",)))))


def test_losing_both_copies_falls_back_to_the_checkpoint_and_sigterm_waits_for_a_replacement(tmp_path):
    args = [*ENDLESS, "--checkpoint", tmp_path, "--every", 4]
    with start_job(SCRIPT, *TWO_COPIES, "--max-restarts", 1, args=args, env=QUICK_COMPILING) as job:
        job.wait_for("] step 6 ")
        for pid in [pid for name, pid in job.workers().items() if name.startswith("server")]:
            os.kill(pid, signal.SIGKILL)
        job.wait_for("] from ", count=2)
        job.wait_for("] step ", count=job.so_far().stdout.count("] step ") + 1)
        os.kill(job.workers()["trainer-0"], signal.SIGKILL)
        job.wait_for("trainer-0 was killed")
        job.process.terminate()
        result = job.finish()
    (restart,) = [message for message in result.messages if "restarting the job" in message]
    assert "cop" in restart, restart
    assert (result.code, result.messages[-1]) == (143, "stopped by SIGTERM"), result.output
    _, resumed, attached = (int(line.split()[1]) for line in result.lines() if line.startswith("from "))
    assert resumed >= 4 and open_checkpoint(tmp_path).manifest.step_count >= attached > resumed


def test_a_script_that_raises_is_not_replaced_and_pmap_cannot_span_the_trainers():
    script = """
        import splitstep as ss

        if ss.job().index == 1:
            import jax, numpy as np
            print(ss.pmap(abs, devices=jax.local_devices())(-np.ones(1)))
            ss.pmap(abs)(np.ones(1))
        ss.job().all_gather(None)
    """
    result = run_job(script, "--trainers", 2, "--servers", 1, "--max-replacements", 9, check=False)
    (message,) = result.messages
    assert message.startswith("trainer-1 failed with RuntimeError: pmap(abs) cannot span the trainers")
    assert (result.code, result.lines("trainer-1")) == (1, ["[1.]"])
