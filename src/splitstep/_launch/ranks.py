"""Starts the process of the rank that another launcher has placed here, and beside rank 0 the coordinator.

No two launchers talk, so each derives the same address and secret from what all ranks were told.
"""

import contextlib
import hmac
import os
import re
import socket
import time
import zlib
from collections.abc import Callable, Iterator, Mapping

from splitstep._cluster.settings import Settings
from splitstep._cores import cpuset_cores, own_cores
from splitstep._launch import hardware
from splitstep._launch.events import LaunchError, WorkerGroup
from splitstep._launch.gpus import find_gpus
from splitstep._launch.options import LaunchOptions
from splitstep._launch.places import INDEXED_JOB, Place
from splitstep._launch.processes import Command, LocalWorkerGroup

# Below the ports that Linux hands out by itself.
_PORTS = range(20000, 30000)
_NAME_SECONDS = 600.0
_RETRY_SECONDS = 0.5


@contextlib.contextmanager
def start(
    options: LaunchOptions, place: Place, master: str | None, say: Callable[[str], None]
) -> Iterator[WorkerGroup]:
    """Start this rank's processes, and end them afterwards."""
    here = commands(options, place, master)
    if servers_crowd_one_host(options, place):
        say(
            f"all {options.servers} servers are on one of the job's hosts, whose memory and network "
            "then limit it; place the last ranks on different hosts, as `srun --distribution=cyclic` does"
        )
    await_name(here[0].settings.master.rpartition(":")[0].strip("[]"), say)
    with contextlib.closing(LocalWorkerGroup(here)) as workers:
        yield workers


def commands(options: LaunchOptions, place: Place, master: str | None) -> list[Command]:
    """Return what this rank starts. The coordinator takes none of the other launcher's ranks."""
    members = options.members(master_address(place, master), job_secret(place))
    found = [_command(options, place, members[place.rank])]
    if place.rank == 0 and members[0].has_coordinator:
        found.append(Command(members[-1], hardware.server_environ(threads=1)))
    return found


def servers_crowd_one_host(options: LaunchOptions, place: Place) -> bool:
    """Return whether several servers all share one of several hosts. Only the first of them says so."""
    return (
        options.servers > 1
        and place.rank == options.trainers
        and len(place.local_ranks) < place.size
        and set(place.local_ranks).issuperset(range(options.trainers, place.size))
    )


def master_address(place: Place, asked: str | None) -> str:
    """Return where trainer 0 listens. MASTER_PORT will not do, since torchrun itself listens there."""
    host, port = place.first_host, _PORTS[zlib.crc32(place.job.encode()) % len(_PORTS)]
    if asked is not None:
        parts = re.fullmatch(r"(\[[^\]]+\]|[^:\s\[\]]+)(?::(\d+))?", asked)
        if parts is None or not 0 < int(parts[2] or port) < 65536:
            raise LaunchError(f"--master takes HOST or HOST:PORT, not {asked!r}")
        return f"{parts[1]}:{parts[2] or port}"
    if host is None:
        raise LaunchError(f"{place.launcher} does not say which host has rank 0; name it with --master HOST")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def await_name(host: str, say: Callable[[str], None], timeout: float = _NAME_SECONDS) -> None:
    """Wait until rank 0's name resolves. A pod gets its name only once it is running."""
    deadline, told = time.monotonic() + timeout, False
    while True:
        try:
            socket.getaddrinfo(host, None)
            return
        except UnicodeError as error:
            raise LaunchError(f"{host!r} cannot be the name of rank 0's host") from error
        except socket.gaierror as error:
            problem = f"rank 0's host {host!r} has no address ({error.strerror})"
            if time.monotonic() >= deadline:
                raise LaunchError(f"{problem} after {timeout:.0f} s; name it with --master") from error
        if not told:
            say(f"{problem}; waiting up to {timeout:.0f} s for it")
            told = True
        time.sleep(_RETRY_SECONDS)


def job_secret(place: Place) -> str:
    """Derive the job's secret from SPLITSTEP_SECRET, or else from the key in the home folder."""
    from splitstep.rpc._transport.handshake import find_secret  # No other launch needs RPC's modules.

    # Clusters share home folders, so the first rank makes the key for all. Pods would each make their own.
    in_pod = place.launcher == INDEXED_JOB or "KUBERNETES_SERVICE_HOST" in os.environ
    try:
        key = find_secret(None, not in_pod or len(place.local_ranks) == place.size)
    except (OSError, RuntimeError, ValueError) as error:
        raise LaunchError(f"the ranks have no secret to share, so set SPLITSTEP_SECRET. {error}") from error
    return hmac.new(key, os.fsencode(place.job), "sha256").hexdigest()


def _command(options: LaunchOptions, place: Place, settings: Settings) -> Command:
    trains = settings.role == "trainer"
    alike = [rank for rank in place.local_ranks if (rank < options.trainers) == trains]
    # torchrun's ranks inherit one set of cores. srun and mpirun may bind each rank to a part of the cpuset.
    shared_cores = own_cores() if place.launcher == "torchrun" else cpuset_cores()
    threads = min(own_cores(), shared_cores // len(alike))
    if not trains:
        return Command(settings, hardware.server_environ(threads))
    gpus = find_gpus()
    if _has_own_gpus(place, len(gpus.ids), options.devices, os.environ):
        alike = [place.rank]
    environ = hardware.trainer_environ(threads, options.devices, gpus, alike.index(place.rank), len(alike))
    return Command(settings, environ, options.script, reads_stdin=place.rank == 0)


def _has_own_gpus(place: Place, visible: int, devices: int | None, environ: Mapping[str, str]) -> bool:
    """Return whether the GPUs that this rank sees are its alone, and not all of its host's ranks'."""
    if place.launcher == "srun":
        asked = f"gpu:{environ.get('SLURM_GPUS_PER_TASK', '')},{environ.get('SLURM_TRES_PER_TASK', '')}"
        on_node = environ.get("SLURM_GPUS_ON_NODE", "")
        per_task = re.findall(r"gpu(?::[^,:=]+)?[:=](\d+)(?:,|$)", asked)  # As in cpu=4,gres/gpu:a100=2.
        return str(visible) in per_task or (on_node.isdecimal() and visible < int(on_node))
    # mpirun binds no GPU itself, but a wrapper script that gives each rank its own is usual.
    selected = any(name in environ for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"))
    return place.launcher == "mpirun" and selected and visible == (devices or 1)
