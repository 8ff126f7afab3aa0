"""Kills and freezes several processes of a job that replaces them, and checks that nothing is lost.

    make losses ROUNDS=30

A round passes if the job ends by itself with no restart, names each loss, and leaves nothing running. A
synchronous job must print the bits of one that was never disturbed, and an asynchronous one must have applied
each batch exactly once. The seed fixes the job, the victims, the signals and the moments aimed at.
"""

import argparse
import contextlib
import functools
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.jobs import OWN_COMPILING, QUICK_COMPILING, run_job, start_job, wait_until

STRIKES = 10
STEPS_PER_STRIKE = 30  # Half of them may pass while a server is being replaced.
SCRIPTS = {
    "jax": ("jax_model.py",),
    "torch": ("torch_model.py",),
    "asynchronous": ("exactly_once.py",),
    "jax, keyed, fit": ("jax_model.py", "--keyed", "--fit"),
    "torch, keyed": ("torch_model.py", "--keyed"),
    "staleness 2, keyed": ("exactly_once.py", "--staleness", 2, "--keyed"),
}
LAYOUTS = [(1, 2), (2, 1), (2, 2), (2, 2), (3, 3)]
SAVES = [None, (), ("--background",)]


@dataclass(frozen=True)
class Strike:
    victims: tuple[str, ...]
    number: signal.Signals = signal.SIGKILL
    steps_later: int = 3  # With 0 it comes at once: at start-up, or while the last loss is being mended.
    delay: float = 0.0


@dataclass(frozen=True)
class Round:
    script: str
    trainers: int
    servers: int  # Several hold two copies.
    strikes: tuple[Strike, ...]
    saves: tuple[str, ...] | None = None
    last_at_the_end: bool = False

    @classmethod
    def from_seed(cls, seed):
        pick = random.Random(seed)
        trainers, servers = pick.choice(LAYOUTS)
        all_trainers = tuple(f"trainer-{index}" for index in range(trainers))
        targets = [all_trainers, *((name,) for name in all_trainers)]
        targets += [(f"server-{index}",) for index in range(servers) if servers > 1]
        strikes = []
        for _ in range(STRIKES):
            later, number = pick.choice([0, *range(9)]), pick.choice([signal.SIGKILL, signal.SIGSTOP])
            delay = pick.random() * (0.01 if later else 3)
            strikes.append(Strike(pick.choice(targets), number, later, delay))
        script = list(SCRIPTS)[seed % len(SCRIPTS)]
        return cls(script, trainers, servers, tuple(strikes), pick.choice(SAVES), pick.random() < 0.3)

    @property
    def steps(self):
        return len(self.strikes) * STEPS_PER_STRIKE


def command(script, steps):
    name, *args = SCRIPTS[script]
    return Path(__file__).with_name(name), ["--steps", steps, *args]


@functools.cache
def expected_lines(script, trainers, servers, steps):
    """What each trainer prints in a job that is never disturbed."""
    path, args = command(script, steps)
    if path.name == "exactly_once.py":
        final = "final [1.0]" + f" {trainers * steps}" * 3
        return [[*(f"step {step + 1} done" for step in range(steps)), final]] * trainers
    flags = ("--trainers", trainers, "--servers", servers)
    if path.name == "torch_model.py":  # The flag changes how a lone trainer's gradient norm is rounded.
        flags += ("--max-replacements", 1)
    result = run_job(path, *flags, args=args, env=QUICK_COMPILING | OWN_COMPILING)
    return [result.lines(f"trainer-{index}") for index in range(trainers)]


def play(round, *flags):
    """Raises AssertionError unless the job survives. Returns its result."""
    expected = expected_lines(round.script, round.trainers, round.servers, round.steps)
    path, args = command(round.script, round.steps)
    flags += ("--trainers", round.trainers, "--servers", round.servers, "--max-replacements", 99)
    flags += ("--server-copies", min(2, round.servers), "--freeze-timeout", 0.5)
    with tempfile.TemporaryDirectory() as folder:
        (gate := Path(folder, "gate")).touch()
        args += ["--gate", gate]
        if round.saves is not None:
            args += ["--checkpoint", Path(folder, "saves"), *round.saves]
        with start_job(path, *flags, args=args, env=QUICK_COMPILING) as job:
            striker, struck = _Striker(job, round, gate), []
            for number, strike in enumerate(round.strikes, 1):
                at_the_end = round.last_at_the_end and number == len(round.strikes)
                striker.deal(strike, number * STEPS_PER_STRIKE, at_the_end)
                if not at_the_end:  # Then the victim may have finished.
                    struck += strike.victims
                    job.wait_for("; replacing it", count=len(struck))
            os.truncate(gate, round.steps + 1)
            result = job.finish()
    assert result.code == 0 and "Traceback" not in result.stderr, result.output
    for index, right in enumerate(expected):
        lines = [line for line in result.lines(f"trainer-{index}") if not line.startswith("from ")]
        assert right[-1] in lines, f"trainer-{index} did not print {right[-1]!r}:\n{result.output}"
        assert set(lines) <= set(right), f"{min(set(lines) - set(right))!r} is wrong:\n{result.output}"
    replaced = [message.split()[0] for message in result.messages if "; replacing it" in message]
    last = round.strikes[-1].victims * round.last_at_the_end
    assert Counter(struck) <= Counter(replaced) <= Counter([*struck, *last]), result.output
    return result


class _Striker:
    """Opens a job's gate a stretch at a time, so that every strike finds it stepping at full speed."""

    def __init__(self, job, round, gate):
        self._job, self._round, self._gate = job, round, gate

    def deal(self, strike, last_step, at_the_end):
        if strike.victims[0].startswith("server"):  # Or both copies of a shard would be gone.
            self._await(lambda: self._trickle(last_step) or self._servers_away() <= {*strike.victims}, 0.2)
        self._await(lambda: self._job.workers().keys() >= set(strike.victims))
        victims = [psutil.Process(self._job.workers()[name]) for name in strike.victims]
        aim = last_step if at_the_end else self._slowest_step() + strike.steps_later
        os.truncate(self._gate, last_step + at_the_end)
        self._await(lambda: self._slowest_step() >= aim, 0.003)
        time.sleep(strike.delay)
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.send_signal(strike.number)

    def _await(self, condition, interval=0.05):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self._job.process.poll() is not None or condition(), interval=interval)
        assert condition(), f"stuck at step {self._gate.stat().st_size}:\n{self._job.so_far().output}"

    def _trickle(self, last_step):
        os.truncate(self._gate, min(self._gate.stat().st_size + 1, last_step - STEPS_PER_STRIKE // 2))

    def _slowest_step(self):
        latest = dict(re.findall(r"trainer-(\d)\] (?:step|from) (\d+)", self._job.so_far().stdout))
        return min(int(latest.get(str(index), 0)) for index in range(self._round.trainers))

    def _servers_away(self):
        news = re.findall(r"splitstep: (the job goes on with a new )?(server-\d)", self._job.so_far().stderr)
        return {server for server, is_back in {server: back for back, server in news}.items() if not is_back}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10, help=f"of {STRIKES} strikes each")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--jobs", type=int, default=2, help="rounds to run at a time")
    options = parser.parse_args()

    def replacements_in(seed):
        round, start = Round.from_seed(seed), time.monotonic()
        what = f"seed {seed}: {round.script}, {round.trainers} + {round.servers}"
        try:
            count = play(round).stderr.count("; replacing it")
        except AssertionError as error:
            print(f"{what}: FAILED\n{round}\n{error}", flush=True)
            return None
        print(f"{what}: {count} replaced ({time.monotonic() - start:.0f} s)", flush=True)
        return count

    with ThreadPoolExecutor(options.jobs) as pool:
        counts = list(pool.map(replacements_in, range(options.seed, options.seed + options.rounds)))
    print(f"{sum(filter(None, counts))} replaced; {counts.count(None)} of {len(counts)} rounds failed")
    sys.exit(None in counts)


if __name__ == "__main__":
    main()
