"""Shares a host's cores and GPUs among the processes on it, by way of their environment."""

import os

from splitstep._launch.events import LaunchError
from splitstep._launch.gpus import HIDDEN, Gpus

# XLA sizes its CPU thread pools by PJRT_NPROC, and PyTorch by OMP_NUM_THREADS.
_THREAD_VARIABLES = ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def server_environ(threads: int) -> dict[str, str]:
    """Return the variables of a server or the coordinator, which see no GPU."""
    return _thread_environ(threads) | HIDDEN | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}


def trainer_environ(
    threads: int, devices: int | None, gpus: Gpus, place: int = 0, neighbours: int = 1
) -> dict[str, str]:
    """Return the variables of the trainer that is number ``place`` of the ``neighbours`` sharing ``gpus``.

    JAX takes most of a GPU's memory, so too few for it are an error. GPUs that only PyTorch can use are
    dealt out in turn, since the script may want none.
    """
    environ = _thread_environ(threads)
    if devices is not None and not gpus.for_jax:
        environ["JAX_NUM_CPU_DEVICES"] = str(devices)
    if count := len(gpus.ids):
        each = devices or max(1, count // neighbours)
        if gpus.for_jax and each * neighbours > count:
            raise LaunchError(
                f"{neighbours} trainer(s) with {each} device(s) each need {each * neighbours} GPUs, and this "
                f"host has {count}; ask for fewer, or set JAX_PLATFORMS=cpu to train on CPUs"
            )
        share = [gpus.ids[(place * each + number) % count] for number in range(min(each, count))]
        environ |= dict.fromkeys(gpus.variables, ",".join(share))
    return environ


def _thread_environ(threads: int) -> dict[str, str]:
    """Return the thread counts that the user has not set."""
    return {variable: str(max(1, threads)) for variable in _THREAD_VARIABLES if variable not in os.environ}
