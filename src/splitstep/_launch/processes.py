"""Runs processes of a job on this host, each under a subreaper, and turns what they do into events."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from splitstep._cluster.report import PACKET_BYTES
from splitstep._cluster.settings import Settings
from splitstep._launch.events import (
    Exited,
    Failed,
    Finished,
    Frozen,
    JobEvent,
    LaunchError,
    Output,
    ProgressReport,
    Ready,
    Recovered,
    Spans,
    Unreachable,
)
from splitstep._launch.lines import Lines
from splitstep._launch.options import Script

_SUBREAPER = str(Path(__file__).with_name("subreaper.py"))
_CLOSE_SECONDS = 30.0
_PIPE_BYTES = 1 << 20
_REPORTS_PER_READ = 1024


@dataclass(frozen=True)
class Command:
    """How to start one process. ``environ`` is laid over ours, and only a trainer has a ``script``."""

    settings: Settings
    environ: Mapping[str, str]
    script: Script | None = None
    reads_stdin: bool = False
    folder: str | None = None


def require_linux() -> None:
    """Refuse other systems, where nothing would end a job's processes if the launcher died."""
    if not sys.platform.startswith("linux"):
        raise LaunchError(
            f"starting a job's processes needs Linux, and this is {sys.platform}; plain `python` runs the "
            "script as one process"
        )


@contextlib.contextmanager
def reserved_port(host: str) -> Iterator[int]:
    """Yield a free port, which the kernel gives to no one else meanwhile. The job can listen on it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]


class LocalWorkerGroup:
    """A `WorkerGroup` whose processes are children of this one."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.members = [command.settings for command in commands]
        self._selector = selectors.DefaultSelector()
        self._processes: dict[str, _Process] = {}
        self._replaced: list[_Process] = []  # Their subreapers may still be ending their descendants.
        try:
            for command in commands:
                self._start(command)
        except BaseException:
            self.close()
            raise

    def poll(self, timeout: float) -> list[JobEvent]:
        ready = dict.fromkeys(key.data for key, _ in self._selector.select(timeout))
        events = [event for process in ready for event in process.read()]
        return events + [event for process in self._processes.values() for event in process.overdue()]

    def signal(self, worker: str, number: int) -> None:
        with contextlib.suppress(ConnectionError):
            self._processes[worker].control.send(bytes([number]))

    def replace(self, worker: str) -> None:
        old = self._processes.pop(worker)
        old.disconnect()
        self._replaced = [process for process in (*self._replaced, old) if not process.reap(0.0)]
        settings = old.command.settings
        self._start(replace(old.command, settings=replace(settings, incarnation=settings.incarnation + 1)))

    def close(self) -> None:
        for process in self._processes.values():
            process.control.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for process in (*self._replaced, *self._processes.values()):
            process.reap(max(0.0, deadline - time.monotonic()))
        while self._processes:
            self._processes.popitem()[1].disconnect()
        self._selector.close()

    def _start(self, command: Command) -> None:
        try:
            self._processes[command.settings.name] = _Process(command, self._selector)
        except OSError as error:
            raise LaunchError(f"cannot start {command.settings.name}: {error}") from error


class _Process:
    """One running process: its subreaper, and the pipes and sockets that its events come from."""

    def __init__(self, command: Command, selector: selectors.BaseSelector) -> None:
        self.command = command
        self._name = command.settings.name
        self._selector = selector
        self._traceback = ""
        self._exited = False
        self.control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._reports, their_reports = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with their_control, their_reports:
            control, reports = their_control.fileno(), their_reports.fileno()
            subreaper = [sys.executable, "-I", "-S", _SUBREAPER, str(control), str(reports)]
            worker = [sys.executable, "-u", "-P", "-m", "splitstep._launch.worker", str(reports)]
            if command.script is not None:
                worker += [command.script.module, command.script.path, *command.script.args]
            self._subreaper = subprocess.Popen(
                [*subreaper, *worker],
                env={**os.environ, **command.environ, **command.settings.to_environ()},
                cwd=command.folder,
                stdin=None if command.reads_stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(control, reports),
                # Ctrl-C, and a kill of the launcher's group, must not reach the subreaper.
                start_new_session=True,
            )
        assert self._subreaper.stdout and self._subreaper.stderr
        self._files = (self._subreaper.stdout, self._subreaper.stderr, self._reports, self.control)
        self._streams = {
            False: (self._subreaper.stdout.fileno(), Lines()),
            True: (self._subreaper.stderr.fileno(), Lines()),
        }
        for file in self._files:
            os.set_blocking(file.fileno(), False)
            selector.register(file, selectors.EVENT_READ, self)

    def read(self) -> Iterator[JobEvent]:
        # An exit is read first and told last, so that all that the process said comes before it.
        message = self._receive(self.control.fileno(), 64)
        reports = list(self._read_reports())
        for is_stderr, (descriptor, lines) in self._streams.items():
            whole = lines.feed(self._receive(descriptor, _PIPE_BYTES) or b"", time.monotonic())
            if message is not None or any(isinstance(report, Failed) for report in reports):
                whole += lines.flush()
            if whole:
                yield Output(self._name, whole, is_stderr)
        yield from reports
        if message is None or self._exited:
            return
        match message.split():
            case [b"exited", code]:
                self._exited = True
                yield Exited(self._name, int(code))
            case [state]:
                yield Frozen(self._name, state == b"stopped")
            case []:
                # The subreaper was killed. Until we reap it, its number still names its group.
                self._exited = True
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._subreaper.pid, signal.SIGKILL)
                yield Exited(self._name, -signal.SIGKILL)

    def overdue(self) -> Iterator[JobEvent]:
        for is_stderr, (_, lines) in self._streams.items():
            if late := lines.overdue(time.monotonic()):
                yield Output(self._name, late, is_stderr)

    def reap(self, timeout: float) -> bool:
        """Wait for the subreaper, and return whether it has ended."""
        self._subreaper.send_signal(signal.SIGCONT)
        # A process stuck in the kernel cannot be killed. Its subreaper stays, and goes on trying.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._subreaper.wait(timeout)
        return self._subreaper.returncode is not None

    def disconnect(self) -> None:
        for file in self._files:
            with contextlib.suppress(KeyError):
                self._selector.unregister(file)
            file.close()

    def _read_reports(self) -> Iterator[JobEvent]:
        for _ in range(_REPORTS_PER_READ):
            packet = self._receive(self._reports.fileno(), PACKET_BYTES)
            if not packet:
                return
            match json.loads(packet):
                case ["progress", stats]:
                    yield ProgressReport(self._name, stats)
                case ["spans", spans]:
                    yield Spans(self._name, spans)
                case ["ready", _]:
                    yield Ready(self._name)
                case ["finished", _]:
                    yield Finished(self._name)
                case ["lost", body]:
                    yield Unreachable(body["process"], body["incarnation"])
                case ["recovered", body]:
                    yield Recovered(body["process"], body["incarnation"])
                case ["traceback", text]:
                    self._traceback += text
                case ["failed", body]:
                    yield Failed(self._name, traceback=self._traceback, **body)

    def _receive(self, descriptor: int, limit: int) -> bytes | None:
        """Return what there is to read: None for nothing yet, and no bytes at the end."""
        try:
            data = os.read(descriptor, limit)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            # The other end left a signal unread. What it sent before that is still to come.
            return self._receive(descriptor, limit)
        if not data and descriptor in self._selector.get_map():
            self._selector.unregister(descriptor)
        return data
