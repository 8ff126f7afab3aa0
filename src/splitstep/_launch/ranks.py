"""Starts the process that torchrun, mpirun or srun has placed here, and beside rank 0 the coordinator.

No two launchers talk, so each derives the same address and secret from what all ranks were told.
"""

import contextlib
import hmac
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from splitstep._cluster.settings import Settings
from splitstep._launch import hardware
from splitstep._launch.events import LaunchError, WorkerGroup
from splitstep._launch.options import Options
from splitstep._launch.processes import Command, LocalWorkerGroup

# Below the ports that Linux hands out by itself.
_PORTS = range(20000, 30000)


@dataclass(frozen=True)
class Place:
    """``job`` is the same on every rank and differs between jobs. ``first_host`` has rank 0, if known."""

    launcher: str
    rank: int
    size: int
    local_ranks: Sequence[int]
    job: str
    first_host: str | None


def find_place(environ: Mapping[str, str]) -> Place | None:
    """Our place under another launcher, or None if there is none or it started only us.

    The innermost launcher counts: srun may start mpirun or torchrun, and mpirun may start torchrun.
    """
    try:
        if "RANK" in environ and "WORLD_SIZE" in environ:
            job = f"{environ.get('TORCHELASTIC_RUN_ID')}/{environ.get('MASTER_PORT')}"
            names: Sequence[str] = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            place = _in_blocks("torchrun", environ, names, job)
        elif "OMPI_COMM_WORLD_RANK" in environ:
            names = tuple(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
            place = _in_blocks("mpirun", environ, names, environ.get("PMIX_NAMESPACE", ""))
        elif "PMI_RANK" in environ and "MPI_LOCALRANKID" in environ:
            names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
            place = _in_blocks("mpirun", environ, names, environ.get("SLURM_JOB_ID", ""))
        elif "SLURM_STEP_NUM_TASKS" in environ:
            # A batch script has SLURM_PROCID too, but only srun's tasks have a step.
            place = _under_slurm(environ)
        else:
            return None
    except KeyError as error:
        raise LaunchError(f"another launcher seems to have started us, but {error} is not set") from error
    except ValueError as error:
        raise LaunchError(f"cannot read our rank from the environment: {error}") from error
    if not 0 <= place.rank < place.size or place.rank not in place.local_ranks:
        raise LaunchError(
            f"{place.launcher}'s variables do not fit together: rank {place.rank} of {place.size}"
        )
    return place if place.size > 1 else None


def _in_blocks(launcher: str, environ: Mapping[str, str], names: Sequence[str], job: str) -> Place:
    rank, size = int(environ[names[0]]), int(environ[names[1]])
    local_rank = int(environ.get(names[2], 0))
    local_size = int(environ.get(names[3], local_rank + 1))
    first = rank - local_rank
    host = "127.0.0.1" if local_size == size else environ.get("MASTER_ADDR")
    return Place(launcher, rank, size, range(first, first + local_size), job, host)


def _under_slurm(environ: Mapping[str, str]) -> Place:
    rank, size = int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"])
    local_ranks = sorted(int(word) for word in environ.get("SLURM_GTIDS", str(rank)).split(","))
    job = f"{environ['SLURM_JOB_ID']}.{environ['SLURM_STEP_ID']}"
    host = "127.0.0.1" if len(local_ranks) == size else first_host(environ["SLURM_STEP_NODELIST"])
    return Place("srun", rank, size, local_ranks, job, host)


def first_host(nodes: str) -> str:
    """Of a Slurm node list, such as ``rack[2-3]n[07,09-12],login``."""
    return re.sub(r"\[([^-,\]]*)[^\]]*\]", r"\1", nodes).partition(",")[0]


def master_address(place: Place, asked: str | None) -> str:
    """Where trainer 0 listens. MASTER_PORT will not do, since torchrun itself listens there."""
    host, port = place.first_host, _PORTS[zlib.crc32(place.job.encode()) % len(_PORTS)]
    if asked is not None:
        parts = re.fullmatch(r"(\[[^\]]+\]|[^:\s\[\]]+)(?::(\d+))?", asked)
        if parts is None or not 0 < int(parts[2] or port) < 65536:
            raise LaunchError(f"--master takes HOST or HOST:PORT, not {asked!r}")
        return f"{parts[1]}:{parts[2] or port}"
    if host is None:
        raise LaunchError(f"{place.launcher} does not say which host has rank 0; name it with --master HOST")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def job_secret(place: Place) -> str:
    """From SPLITSTEP_SECRET, or else from the key in the home folder, which clusters share."""
    from splitstep.rpc._transport.handshake import find_secret  # It loads NumPy, which no other launch needs.

    try:
        key = find_secret(None, True)
    except (OSError, RuntimeError, ValueError) as error:
        raise LaunchError(f"the ranks have no secret to share, so set SPLITSTEP_SECRET. {error}") from error
    return hmac.new(key, os.fsencode(place.job), "sha256").hexdigest()


def commands(options: Options, place: Place, master: str | None) -> list[Command]:
    """Return what this rank starts. The coordinator takes none of the other launcher's ranks."""
    members = options.members(master_address(place, master), job_secret(place))
    found = [_command(options, place, members[place.rank])]
    if place.rank == 0 and members[0].has_coordinator:
        found.append(Command(members[-1], hardware.server_environ(threads=1)))
    return found


def _command(options: Options, place: Place, settings: Settings) -> Command:
    trains = settings.role == "trainer"
    alike = [rank for rank in place.local_ranks if (rank < options.trainers) == trains]
    # Cores and GPUs that the other launcher has already shared out are not divided again.
    bound = hardware.cores() < (os.cpu_count() or 1)
    threads = hardware.cores() if bound else hardware.cores() // len(alike)
    if not trains:
        return Command(settings, hardware.server_environ(threads))
    gpus = hardware.gpus()
    if "CUDA_VISIBLE_DEVICES" in os.environ and len(gpus) == (options.devices or 1):
        alike = [place.rank]
    environ = hardware.trainer_environ(threads, options.devices, gpus, alike.index(place.rank), len(alike))
    return Command(settings, environ, options.argv, reads_stdin=place.rank == 0)


@contextlib.contextmanager
def start(options: Options, place: Place, master: str | None) -> Iterator[WorkerGroup]:
    with contextlib.closing(LocalWorkerGroup(commands(options, place, master))) as workers:
        yield workers
