"""The Ray actor that holds one process's resources, and runs it as the local launcher would.

The process is a child of the actor, so it has its own interpreter and signals, and ends with the actor.
"""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path

import ray

from splitstep._cluster.settings import Settings
from splitstep._launch import hardware
from splitstep._launch.events import JobEvent
from splitstep._launch.gpus import HIDDEN, Gpus, find_gpus
from splitstep._launch.options import LaunchOptions
from splitstep._launch.processes import Command, LocalWorkerGroup, reserved_port


class WorkerActor:
    """A Ray actor that runs one process of a job, and passes on its events."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()

    def reserve_address(self) -> str:
        host = ray.util.get_node_ip_address()
        port = self._held.enter_context(reserved_port(host))
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    def start(
        self,
        options: LaunchOptions,
        settings: Settings,
        bundle: Mapping[str, float],
        folder: str,
        shipped_path: str,
    ) -> None:
        """Start the process. `folder` is the launcher's current one."""
        threads = math.ceil(bundle.get("CPU", 1))
        if settings.role != "trainer":
            command = Command(settings, hardware.server_environ(threads))
        else:
            assert options.script is not None
            # Ray has made only the GPUs of the bundle visible, if it has any.
            environ = hardware.trainer_environ(
                threads, options.devices, find_gpus() if "GPU" in bundle else Gpus()
            )
            if "GPU" not in bundle:
                environ |= HIDDEN
            # We stand in the shipped copy of the user's code, which Ray deletes after the job.
            # Where the node sees the user's own folder, relative paths should mean what they do there.
            script = dataclasses.replace(options.script, path=os.path.abspath(shipped_path))
            shared = Path(folder).is_dir() and Path(folder, options.script.path).exists()
            command = Command(settings, environ, script, folder=folder if shared else None)
        self._workers = self._held.enter_context(contextlib.closing(LocalWorkerGroup([command])))

    def poll(self, timeout: float) -> list[JobEvent]:
        return self._workers.poll(timeout)

    def signal(self, worker: str, number: int) -> None:
        self._workers.signal(worker, number)

    def close(self) -> None:
        self._held.close()
