"""Reads, from the environment, where torchrun, mpirun, srun or an indexed Kubernetes Job has placed us."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from splitstep._launch.events import LaunchError

INDEXED_JOB = "Kubernetes"


@dataclass(frozen=True)
class Place:
    """One rank of a job that another launcher has started."""

    launcher: str
    rank: int
    size: int
    local_ranks: Sequence[int]  # Those on this host, in order.
    job: str  # The same on every rank, and different between jobs.
    first_host: str | None  # The host of rank 0, if the launcher says.


def find_place(environ: Mapping[str, str]) -> Place | None:
    """Return our place under torchrun, mpirun or srun, or None if there is none or it started only us.

    The innermost launcher counts: srun may start mpirun or torchrun, and mpirun may start torchrun.
    """
    try:
        if "RANK" in environ and "WORLD_SIZE" in environ:
            job = f"{environ.get('TORCHELASTIC_RUN_ID')}/{environ.get('MASTER_PORT')}"
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            place = _in_blocks("torchrun", environ, names, job)
        elif "OMPI_COMM_WORLD_RANK" in environ:
            place = _under_open_mpi(environ)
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


def place_in_indexed_job(index: str, trainers: int | None, servers: int) -> Place:
    """Return a pod's place. Kubernetes tells it only its `index`, so the flags give the count of pods."""
    if trainers is None:
        raise LaunchError("an indexed Job does not say how many pods it has, so give --trainers too")
    size = trainers + servers
    if not index.isdecimal() or int(index) >= size:
        raise LaunchError(
            f"this pod's JOB_COMPLETION_INDEX is {index!r}, but --trainers and --servers add up to {size}; "
            "make that the Job's completions and parallelism"
        )
    return Place(INDEXED_JOB, int(index), size, [int(index)], job="", first_host=None)


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list, such as ``rack[2-3]n[07,09-12],login``."""
    return re.sub(r"\[([^-,\]]*)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _in_blocks(launcher: str, environ: Mapping[str, str], names: Sequence[str], job: str) -> Place:
    rank, size = int(environ[names[0]]), int(environ[names[1]])
    local_rank = int(environ.get(names[2], 0))
    local_size = int(environ.get(names[3], local_rank + 1))
    first = rank - local_rank
    host = "127.0.0.1" if local_size == size else environ.get("MASTER_ADDR")
    return Place(launcher, rank, size, range(first, first + local_size), job, host)


def _under_open_mpi(environ: Mapping[str, str]) -> Place:
    """Return our place under Open MPI, which fills each host or, ranking by node, goes round-robin."""
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    place = _in_blocks("mpirun", environ, names, environ.get("PMIX_NAMESPACE", ""))
    hosts = int(environ.get("OMPI_MCA_orte_num_nodes", 0))
    mapping = environ.get("OMPI_MCA_rmaps_base_mapping_policy", "")
    if hosts > 0 and environ.get("OMPI_MCA_rmaps_base_ranking_policy", mapping).lower().startswith("node"):
        dealt, here = range(place.rank % hosts, place.size, hosts), place.local_ranks
        # They differ if a host has run out of slots.
        if len(dealt) == len(here) and place.rank - here[0] == place.rank // hosts:
            return replace(place, local_ranks=dealt)
    return place


def _under_slurm(environ: Mapping[str, str]) -> Place:
    rank, size = int(environ["SLURM_PROCID"]), int(environ["SLURM_STEP_NUM_TASKS"])
    local_ranks = sorted(int(word) for word in environ.get("SLURM_GTIDS", str(rank)).split(","))
    job = f"{environ['SLURM_JOB_ID']}.{environ['SLURM_STEP_ID']}"
    host = "127.0.0.1" if len(local_ranks) == size else first_host(environ["SLURM_STEP_NODELIST"])
    return Place("srun", rank, size, local_ranks, job, host)
