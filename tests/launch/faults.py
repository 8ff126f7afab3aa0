"""Kills or freezes a random process of a job at a random moment, and checks that nothing is lost.

    make faults ROUNDS=100

A round passes if the job ends by itself, names the process that was hit, leaves nothing running, goes
back no further than its last checkpoint, and prints the bits of a job that was never interrupted.
The seed fixes the layout, the way of saving, the victim, the signal and the moment aimed at.
"""

import argparse
import contextlib
import functools
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from splitstep._checkpoint import CheckpointError, list_series, open_checkpoint
from splitstep._launch.options import LaunchOptions
from tests.jobs import DEADLINE, QUICK_COMPILING, start_job, wait_until

SCRIPT = Path(__file__).with_name("small_model.py")
STEPS, EVERY = 24, 4
LAYOUTS = [
    (1, 0, "default"),
    (1, 1, "default"),
    (1, 2, "default"),
    (2, 0, "default"),
    (2, 1, "default"),
    (2, 2, "default"),
    (2, 1, "hybrid"),
]
SAVING = {
    "plain saves": [],
    "background saves": ["--background"],
    "incremental saves": ["--incremental"],
    "background, incremental saves": ["--background", "--incremental"],
}


@dataclass(frozen=True)
class Fault:
    layout: tuple[int, int, str]
    victim: str
    signal: signal.Signals
    moment: str
    step: int
    delay: float  # Seconds, or a share of the start-up.
    # Who notices a freeze first: the peers that wait for the victim, or the launcher.
    peers_notice: bool
    saving: str = "plain saves"

    @classmethod
    def from_seed(cls, seed):
        pick = random.Random(seed)
        trainers, servers, _ = layout = pick.choice(LAYOUTS)
        victim = pick.choice(LaunchOptions(trainers=trainers, servers=servers).members("", "")).name
        number = pick.choice([signal.SIGKILL, signal.SIGSTOP])
        moment = pick.choices(["start-up", "step", "save", "end"], [2, 3, 4, 1])[0]
        step = {"step": pick.randrange(1, STEPS), "save": pick.randrange(EVERY, STEPS, EVERY) - 1}
        delay = pick.random() * {"start-up": 1.0, "step": 0.02, "save": 0.02, "end": 0.05}[moment]
        peers_notice, saving = pick.random() < 0.5, pick.choice(list(SAVING))
        return cls(layout, victim, number, moment, step.get(moment, STEPS), delay, peers_notice, saving)


def flags_of(layout):
    return "--trainers", layout[0], "--servers", layout[1]


@functools.cache
def undisturbed(layout):
    """Every line that a job prints when nothing goes wrong, and the seconds until its first step."""
    args = ["--steps", STEPS, "--strategy", layout[2]]
    # It compiles its own programs, or equal bits would show only that the jobs share a cache.
    uncached = QUICK_COMPILING | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    with start_job(SCRIPT, *flags_of(layout), args=args, env=uncached) as job:
        wait_until(job.workers)
        start = time.monotonic()
        job.wait_for("] step 1 ")
        seconds = time.monotonic() - start
        result = job.finish()
    assert result.code == 0, result.output
    return result.lines(), seconds


def play(fault):
    """Raises AssertionError unless the job survives. Returns whether it had to restart."""
    expected, start_up_seconds = undisturbed(fault.layout)
    timeout, freeze_timeout = (
        (6, 10) if fault.peers_notice and fault.signal == signal.SIGSTOP else (DEADLINE, 1)
    )
    flags = (*flags_of(fault.layout), "--max-restarts", 5, "--freeze-timeout", freeze_timeout)
    with tempfile.TemporaryDirectory() as folder:
        args = ["--steps", STEPS, "--strategy", fault.layout[2], "--timeout", timeout, "--pause", 0.01]
        saves, struck = Path(folder, "saves"), Path(folder, "struck")
        saves.mkdir()
        if fault.moment != "end":  # Else a late strike would miss the job.
            args += ["--until", struck]
        args += ["--checkpoint", saves, "--every", EVERY, *SAVING[fault.saving]]
        with start_job(SCRIPT, *flags, args=args, env=QUICK_COMPILING) as job:
            durable = strike(job, fault, saves, start_up_seconds)
            struck.touch()
            result = job.finish()
        assert result.code == 0, result.output
        kept = [open_checkpoint(folder) for folder in list_series(saves)]
        assert kept[0].manifest.step_count == STEPS, result.output
        for saved in kept:
            saved.verify()

    restarts = [message for message in result.messages if "restarting" in message]
    assert not restarts or any(line.startswith(fault.victim) for line in restarts), result.output
    assert "Traceback" not in result.stderr and "damaged" not in result.stderr, result.output
    for trainer in range(fault.layout[0]):
        lines = result.lines(f"trainer-{trainer}")
        assert lines[-1] == expected[-1], result.output
        reached, behind = 0, "--background" in SAVING[fault.saving]
        for line in lines:
            word, number, *_ = line.split()
            if word == "from":
                # Training runs ahead of a background save.
                assert behind or int(number) >= reached // EVERY * EVERY, result.output
            else:
                assert line in expected, f"{line!r} is wrong:\n{result.output}"
                reached = int(number) if word == "step" else reached
    starts = [int(line.split()[1]) for line in result.lines() if line.startswith("from ")]
    assert len(starts) == 1 or starts[-1] >= durable, result.output
    return bool(restarts)


def strike(job, fault, checkpoints, start_up_seconds):
    """Returns the step of the newest checkpoint that had been committed before the signal."""

    def watch_for(condition):
        wait_until(lambda: condition() or job.process.poll() is not None, interval=0.004)

    victim = psutil.Process(wait_until(lambda: job.workers().get(fault.victim)))
    if fault.moment != "start-up":
        job.wait_for("] from 0")
        watch_for(lambda: f"] step {fault.step} " in job.so_far().stdout)
    if fault.moment == "save":
        before = set(checkpoints.iterdir())
        last = f"] step {STEPS} "
        watch_for(lambda: set(checkpoints.iterdir()) - before or last in job.so_far().stdout)
    time.sleep(fault.delay * (start_up_seconds if fault.moment == "start-up" else 1))
    steps = [int(folder.name.removeprefix("step-")) for folder in list_series(checkpoints)]
    with contextlib.suppress(psutil.NoSuchProcess):  # It had finished.
        victim.send_signal(fault.signal)
    return max(steps, default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--jobs", type=int, default=2, help="rounds to run at a time")
    options = parser.parse_args()

    def outcome_of(seed):
        fault, start = Fault.from_seed(seed), time.monotonic()
        try:
            outcome, details = "recovered" if play(fault) else "finished before it mattered", ""
        except (AssertionError, CheckpointError) as error:
            outcome, details = "FAILED", f"\n{error}"
        what = f"{fault.signal.name} to {fault.victim} of {fault.layout} in {fault.moment}, {fault.saving}"
        print(f"seed {seed}: {what}: {outcome} ({time.monotonic() - start:.0f} s){details}", flush=True)
        return outcome, fault.signal.name, fault.moment, fault.saving

    seeds = range(options.seed, options.seed + options.rounds)
    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(undisturbed, {Fault.from_seed(seed).layout for seed in seeds}))
        rounds = list(pool.map(outcome_of, seeds))
    for column in zip(*rounds, strict=True):
        print(", ".join(f"{count} {name}" for name, count in Counter(column).most_common()))
    sys.exit(any(outcome == "FAILED" for outcome, *_ in rounds))


if __name__ == "__main__":
    main()
