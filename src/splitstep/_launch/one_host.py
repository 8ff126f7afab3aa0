"""Starts a job whose processes are all on this host."""

import contextlib
import secrets
from collections.abc import Iterator

from splitstep._cluster.settings import COORDINATOR, Settings
from splitstep._launch import hardware
from splitstep._launch.events import WorkerGroup
from splitstep._launch.options import Options
from splitstep._launch.processes import Command, LocalWorkerGroup, reserved_port

# Far above real use. A slip of the finger would otherwise exhaust the host's memory.
MOST_PROCESSES = 256


@contextlib.contextmanager
def fresh_settings(options: Options) -> Iterator[list[Settings]]:
    """Every rank's settings, with a new port and a new secret."""
    with reserved_port("127.0.0.1") as port:
        yield options.members(f"127.0.0.1:{port}", secrets.token_hex(32))


def command(options: Options, settings: Settings) -> Command:
    """Servers and trainers take turns to compute, so each role shares out all the cores."""
    if settings.role == COORDINATOR:
        return Command(settings, hardware.server_environ(threads=1))
    if settings.role == "server":
        return Command(settings, hardware.server_environ(hardware.cores() // options.servers))
    threads = hardware.cores() // options.trainers
    environ = hardware.trainer_environ(
        threads, options.devices, hardware.gpus(), settings.index, options.trainers
    )
    return Command(settings, environ, options.argv, reads_stdin=settings.index == 0)


@contextlib.contextmanager
def start(options: Options) -> Iterator[WorkerGroup]:
    with fresh_settings(options) as members:
        commands = [command(options, settings) for settings in members]
        with contextlib.closing(LocalWorkerGroup(commands)) as workers:
            yield workers
