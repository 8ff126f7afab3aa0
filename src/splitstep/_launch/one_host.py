"""Starts a job whose processes are all on this host."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence

from splitstep._cluster.settings import COORDINATOR, Settings
from splitstep._cores import own_cores
from splitstep._launch import hardware
from splitstep._launch.events import WorkerGroup
from splitstep._launch.gpus import Gpus, find_gpus
from splitstep._launch.options import LaunchOptions
from splitstep._launch.processes import Command, LocalWorkerGroup, reserved_port

# Far above real use. A slip of the finger would otherwise exhaust the host's memory.
MOST_PROCESSES = 256


@contextlib.contextmanager
def fresh_settings(options: LaunchOptions) -> Iterator[list[Settings]]:
    """Yield every process's settings, with a new port and a new secret."""
    with reserved_port("127.0.0.1") as port:
        yield options.members(f"127.0.0.1:{port}", secrets.token_hex(32))


def commands(options: LaunchOptions, members: Sequence[Settings]) -> list[Command]:
    """Return how to start `members`. Servers and trainers take turns, so each role shares out all cores."""
    cores = own_cores()
    gpus = find_gpus() if any(settings.role == "trainer" for settings in members) else Gpus()

    def command(settings: Settings) -> Command:
        if settings.role != "trainer":
            threads = cores // options.servers if settings.role == "server" else 1
            return Command(settings, hardware.server_environ(threads))
        threads = cores // options.trainers
        environ = hardware.trainer_environ(threads, options.devices, gpus, settings.index, options.trainers)
        return Command(settings, environ, options.script, reads_stdin=settings.index == 0)

    # The coordinator starts first, since the others may have to join through it.
    return [command(settings) for settings in sorted(members, key=lambda each: each.role != COORDINATOR)]


@contextlib.contextmanager
def start(options: LaunchOptions) -> Iterator[WorkerGroup]:
    """Start every process of the job, and end them all afterwards."""
    with (
        fresh_settings(options) as members,
        contextlib.closing(LocalWorkerGroup(commands(options, members))) as workers,
    ):
        yield workers
