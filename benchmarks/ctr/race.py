"""Runs contestants in turn. Each is a set of processes, frozen outside its turns so that it takes no CPU."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.ctr.turns import SOCKET_VARIABLE
from benchmarks.ctr.workload import EXAMPLES
from benchmarks.harness import interleave
from benchmarks.revisions import ROOT

_DEADLINE = 300
_FIRST_TURN_STEPS = 8
_LEAST_STEPS = 4
_LOSS_MUST_FALL_TO = 0.9
_STAY_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "NO_GCE_CHECK": "true"}


@dataclass(frozen=True)
class Contestant:
    """`commands` start together, from the repository's root. "{scratch}" in one is a fresh folder.

    `drivers` is how many processes call `take_turns`, if not every trainer does. `imports` are folders to
    search for modules before any other.
    """

    label: str
    commands: Sequence[Sequence[str]]
    trainers: int = 1
    drivers: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    imports: Sequence[Path] = ()
    warm_up_steps: int = 8


@dataclass(frozen=True)
class Result:
    examples_per_second: float
    first_step_seconds: float
    warm_up_seconds: float
    trainer_peak_bytes: int
    other_peak_bytes: int  # Of the largest process that is not a trainer.
    steps: int  # In the timed turns.
    other_growth_bytes: int  # The most that the resident memory of such a process grew in those steps.


def race(contestants: Mapping[str, Contestant], rounds: int = 11, seconds: float = 0.25) -> dict[str, Result]:
    """Medians over `rounds` turns of about `seconds`. Raises unless every contestant's loss falls."""
    with ExitStack() as stack:
        runners = {name: stack.enter_context(_started(one, seconds)) for name, one in contestants.items()}
        speeds = interleave({name: runner.turn for name, runner in runners.items()}, rounds)
        return {name: runner.result(speeds[name]) for name, runner in runners.items()}


class _Runner:
    def __init__(self, contestant: Contestant, scratch: Path, seconds: float) -> None:
        self._contestant, self._scratch, self._seconds = contestant, scratch, seconds
        self._started: list[subprocess.Popen] = []
        self._family: set[psutil.Process] = set()
        self._connections: list[socket.socket] = []
        self._losses: list[float] = []
        self._trainer_pids: set[int] = set()
        self._steps = _FIRST_TURN_STEPS
        self._first_step_seconds = self._warm_up_seconds = 0.0
        self._timed_steps = 0
        self._warm_bytes: dict[int, int] = {}

    def start(self) -> None:
        contestant, address = self._contestant, str(self._scratch / "turns")
        environment = {**os.environ, **_STAY_ON_LOOPBACK, **contestant.environment, SOCKET_VARIABLE: address}
        folders = [*map(str, contestant.imports), str(ROOT), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            launched = time.perf_counter()
            with (self._scratch / "log").open("ab") as log:
                for command in contestant.commands:
                    words = [word.replace("{scratch}", str(self._scratch)) for word in command]
                    self._started.append(
                        subprocess.Popen(
                            words, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                        )
                    )
            for _ in range(contestant.drivers or contestant.trainers):
                self._await(listener)
                self._connections.append(listener.accept()[0])
        self._train(1)
        self._first_step_seconds = time.perf_counter() - launched
        self._train(contestant.warm_up_steps)
        self._warm_up_seconds = time.perf_counter() - launched - self._first_step_seconds
        self.turn()
        self.turn()
        self._timed_steps, self._warm_bytes = 0, self._memory("VmRSS")

    def turn(self) -> float:
        self._signal(signal.SIGCONT)
        steps, start = self._steps, time.perf_counter()
        self._train(steps)
        elapsed = time.perf_counter() - start
        self._signal(signal.SIGSTOP)
        self._timed_steps += steps
        self._steps = max(_LEAST_STEPS, round(steps * self._seconds / elapsed))
        return steps * self._contestant.trainers * EXAMPLES / elapsed

    def result(self, speed: float) -> Result:
        first, last = self._losses[0], self._losses[-1]
        print(f"{self._contestant.label}: {speed:,.0f}/s, loss {first:.3f} to {last:.3f}", file=sys.stderr)
        if not last < _LOSS_MUST_FALL_TO * first:
            raise self._failure(f"did not learn: its loss went from {first} to {last}")
        peaks, now = self._memory("VmHWM"), self._memory("VmRSS")
        trainer_peak = max(peaks.pop(pid) for pid in self._trainer_pids)
        growth = max((now[pid] - self._warm_bytes.get(pid, 0) for pid in peaks), default=0)
        other_peak = max(peaks.values(), default=0)
        seconds = self._first_step_seconds, self._warm_up_seconds
        return Result(speed, *seconds, trainer_peak, other_peak, self._timed_steps, growth)

    def stop(self) -> None:
        self._signal(signal.SIGKILL)
        for process in self._started:
            process.wait()
        psutil.wait_procs(self._family, timeout=10)  # The next race may need their memory.
        for connection in self._connections:
            connection.close()

    def _train(self, steps: int) -> None:
        for connection in self._connections:
            connection.sendall(b"%d\n" % steps)
        for connection in self._connections:
            self._await(connection)
            if not (line := connection.makefile().readline()):
                time.sleep(1)  # For its traceback to reach the log.
                raise self._failure("ended early")
            reply = json.loads(line)
            self._losses.append(reply["loss"])
            self._trainer_pids.add(reply["pid"])

    def _await(self, source: socket.socket) -> None:
        for _ in range(_DEADLINE):
            if select.select([source], [], [], 1)[0]:
                return
            if any(process.poll() is not None for process in self._started):
                raise self._failure("ended early")
        raise self._failure(f"was silent for {_DEADLINE} s")

    def _signal(self, number: int) -> None:
        for process in self._started:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                self._family |= {parent, *parent.children(recursive=True)}
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def _memory(self, field: str) -> dict[int, int]:
        return {
            process.pid: _status_bytes(process.pid, field) for process in self._family if process.is_running()
        }

    def _failure(self, what: str) -> RuntimeError:
        log = (self._scratch / "log").read_text(errors="replace")
        return RuntimeError(f"{self._contestant.label} {what}. Its output ends:\n{log[-6000:]}")


@contextmanager
def _started(contestant: Contestant, seconds: float) -> Iterator[_Runner]:
    with tempfile.TemporaryDirectory() as scratch:
        runner = _Runner(contestant, Path(scratch), seconds)
        try:
            runner.start()
            yield runner
        finally:
            runner.stop()


def _status_bytes(pid: int, field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * int(fields.get(field, "0").split()[0])
