"""Runs scripts under the launcher, for tests.

    result = run_job(script, "--trainers", 2, "--servers", 1, args=[tmp_path])
    assert result.lines("trainer-0") == ["done"]

    with start_job(script, "--servers", 1) as job:
        job.wait_for("stepping")
        os.kill(job.workers()["server-0"], signal.SIGKILL)
        result = job.finish()

A script is a path, or source text. Every job is checked to have left no process behind.
"""

import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
SPLITSTEP = (sys.executable, "-m", "splitstep")
DEADLINE = 180.0
# For jobs of many tiny programs, which take half the time if XLA does not optimise them.
# Later versions lack the second flag, and under the first they round an exported program differently.
QUICK_COMPILING = (
    {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
    if importlib.metadata.version("jaxlib").startswith("0.10.")
    else {}
)
# For tests of "the same bits", which would hold trivially if both runs loaded one compiled program.
OWN_COMPILING = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
# JAX warns of a cached program that another process has not finished writing, and compiles its own.
HALF_WRITTEN = "Error reading persistent compilation cache entry"


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    def lines(self, worker="trainer-0"):
        """What one process printed to stdout, without the launcher's prefix."""
        prefix = f"[{worker}] "
        return [line.removeprefix(prefix) for line in self.stdout.split("\n") if line.startswith(prefix)]

    @property
    def messages(self):
        """What the launcher itself said, apart from progress."""
        said = [line for line in self.stderr.split("\n") if line.startswith("splitstep: ")]
        return [line.removeprefix("splitstep: ") for line in said if "examples/s" not in line]


def wait_until(condition, timeout=DEADLINE, interval=0.05):
    """Returns what `condition` returns, once that is true."""
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < deadline, f"not true after {timeout} s"
        time.sleep(interval)
    return found


class Running:
    """A command and all its descendants, which are known by a mark in their environment."""

    linger = 30.0  # Python's resource tracker, for one, ends after its parent.

    def __init__(self, command, folder, *, env=None, cwd=None, stdin=subprocess.DEVNULL):
        self._mark = uuid.uuid4().hex
        self._logs = [Path(folder, f"{self._mark}.{stream}") for stream in ("out", "err")]
        # Scripts may import the tests' own modules.
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environ = {**os.environ, "PYTHONPATH": path, **(env or {}), "TEST_JOB_MARK": self._mark}
        with self._logs[0].open("wb") as out, self._logs[1].open("wb") as err:
            self.process = subprocess.Popen(
                [str(word) for word in command], stdin=stdin, stdout=out, stderr=err, env=environ, cwd=cwd
            )

    def so_far(self):
        code = self.process.poll()
        return Result(code, *(log.read_bytes().decode(errors="replace") for log in self._logs))

    def wait_for(self, text, *, count=1, timeout=DEADLINE):
        """Waits until the output holds `text` that many times."""
        deadline = time.monotonic() + timeout
        while (result := self.so_far()).output.count(text) < count:
            assert result.code is None and time.monotonic() < deadline, f"no {text!r} in:\n{result.output}"
            time.sleep(0.02)

    def descendants(self):
        """Each live process's id, with its arguments and environment."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                environ = (folder / "environ").read_bytes()
                if f"TEST_JOB_MARK={self._mark}".encode() in environ:
                    pairs = (os.fsdecode(pair).partition("=") for pair in environ.split(b"\0"))
                    argv = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")
                    found[int(folder.name)] = (argv, {name: value for name, _, value in pairs})
        return found

    def workers(self):
        """The process id of each trainer, server and coordinator that is running, by name."""
        return {
            "{SPLITSTEP_ROLE}-{SPLITSTEP_INDEX}".format_map(environ).replace(
                "coordinator-0", "coordinator"
            ): pid
            for pid, (argv, environ) in sorted(self.descendants().items(), reverse=True)
            if argv[1:5] == ["-u", "-P", "-m", "splitstep._launch.worker"]
        }

    def finish(self, timeout=DEADLINE, *, linger=None):
        """Waits for the command. Its descendants must be gone `linger` seconds later."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s:\n{self.so_far().output}") from None
        deadline = time.monotonic() + (self.linger if linger is None else linger)
        while (left := self.descendants()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, f"left behind: {[argv for argv, _ in left.values()]}\n{self.so_far().output}"
        return self.so_far()

    def kill(self):
        self.process.kill()
        self.process.wait()
        for pid in self.descendants():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def start_command(command, **options):
    with tempfile.TemporaryDirectory() as folder:
        running = Running(command, folder, **options)
        try:
            yield running
        finally:
            running.kill()


@contextlib.contextmanager
def start_job(script, *flags, args=(), under=(), **options):
    """Starts `UNDER splitstep run FLAGS SCRIPT ARGS`. Options: `env` (added to ours), `cwd`, `stdin`."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(script, str):
            source, script = script, Path(folder, "script.py")
            script.write_text(textwrap.dedent(source))
        with start_command([*under, *SPLITSTEP, "run", *flags, script, *args], **options) as running:
            running.linger = 0.0  # The launcher outlives all that it started.
            yield running


def run_job(script, *flags, check=True, timeout=DEADLINE, **options):
    """Runs a job to its end. Unless `check` is false, it must succeed."""
    with start_job(script, *flags, **options) as job:
        result = job.finish(timeout)
    assert result.code == 0 or not check, f"exit code {result.code}:\n{result.output}"
    return result
