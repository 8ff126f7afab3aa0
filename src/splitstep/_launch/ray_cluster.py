"""Starts a job on a Ray cluster, with an actor for each process.

Ray places and watches. Training traffic goes over the job's own RPC, never through Ray.
"""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import (
    ActorUnavailableError,
    GetTimeoutError,
    RayError,
    RayTaskError,
    RuntimeEnvSetupError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from splitstep._launch.events import Exited, Failed, JobEvent, LaunchError, WorkerGroup
from splitstep._launch.options import LaunchOptions, Script
from splitstep._launch.ray_actor import WorkerActor
from splitstep._launch.ray_placement import PLACEMENT_SECONDS, Bundle, gist, reserved

_FORWARDED = ("JAX_", "XLA_", "TORCH_", "PYTORCH_", "NCCL_", "SPLITSTEP_TRANSPORT", "SPLITSTEP_INTERFACE")
_CONNECT_SECONDS = 10.0
_CLOSE_SECONDS = 5.0
# An actor takes one call at a time, so a signal may wait this long.
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def connected(address: str, script: Script) -> Iterator[str]:
    """Connect to the cluster and ship the user's code. Yields the script's path as an actor sees it."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    environment, path = runtime_environment(script)
    try:
        if port.isdigit():
            # Ray itself would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
        raise LaunchError(f"cannot use the Ray cluster at {address!r}: {gist(error)}") from error
    try:
        yield path
    finally:
        ray.shutdown()


def runtime_environment(script: Script) -> tuple[dict[str, Any], str]:
    """Return what to add to the job's runtime environment, and the script's path from the shipped folder.

    What `ray job submit` has set stands, since Ray refuses to be told anything twice.
    """
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    # Ray would kill an actor's subreaper outright, before that could end its descendants.
    variables["RAY_kill_child_processes_on_worker_exit"] = "false"
    for name in submitted.get("env_vars") or ():
        variables.pop(name, None)
    environment: dict[str, Any] = {"env_vars": variables}

    here = Path.cwd()
    path = here if script.module else Path(script.path).parent.resolve() / Path(script.path).name
    if "working_dir" in submitted:
        # We were started in this node's copy of it, but the entrypoint may have gone into a subfolder.
        copies = (folder for folder in here.parents if folder.parent.name == "working_dir_files")
        shipped = next(copies, here)
    elif script.module and not PathFinder.find_spec(script.module.partition(".")[0], [str(here)]):
        return environment, str(path)  # It is installed, and must be on every node too.
    else:
        shipped = path if script.module else path.parent
        environment["working_dir"] = str(shipped)
    return environment, str(path.relative_to(shipped) if path.is_relative_to(shipped) else path)


@contextlib.contextmanager
def start(
    options: LaunchOptions, requests: Sequence[Bundle], shipped_path: str, say: Callable[[str], None]
) -> Iterator[WorkerGroup]:
    """Reserve room for the job and start its processes. Both are given up afterwards."""
    with (
        reserved(requests, options, say) as slots,
        contextlib.closing(_RayWorkerGroup(options, requests, slots, shipped_path)) as workers,
    ):
        yield workers


class _RayWorkerGroup:
    """A `WorkerGroup` of actors. Each has a poll under way, and one that is gone is a lost process."""

    def __init__(
        self, options: LaunchOptions, requests: Sequence[Bundle], slots: Sequence[Any], shipped_path: str
    ) -> None:
        if options.has_coordinator:
            # It shares the fate of the driver, without which the job cannot go on either.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            requests, slots = [*requests, {}], [*slots, here]
        actors = [_actor(request, slot) for request, slot in zip(requests, slots, strict=True)]
        first = len(actors) - 1 if options.replaceable else 0  # The one that the others join through.
        try:
            master = ray.get(actors[first].reserve_address.remote(), timeout=PLACEMENT_SECONDS)
        except GetTimeoutError as error:
            raise LaunchError(f"Ray started no process in {PLACEMENT_SECONDS:.0f} s") from error
        except RayError:
            master = ""  # The first poll fails likewise, and reports it.
        self.members = options.members(master, secrets.token_hex(32))
        self._options, self._shipped_path = options, shipped_path
        self._settings = {member.name: member for member in self.members}
        self._actors = dict(zip(self._settings, actors, strict=True))
        self._places = dict(zip(self._settings, zip(requests, slots, strict=True), strict=True))
        self._calls: dict[Any, str] = {}
        self._placed_by: dict[str, float] = {}  # The deadlines of new actors that have not answered yet.
        for member in self.members:
            if master or member.rank == first:
                self._start(member.name)

    def poll(self, timeout: float) -> list[JobEvent]:
        if not self._calls:
            time.sleep(timeout)
            return []
        ray.wait(list(self._calls), timeout=timeout)
        done, _ = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)
        events: list[JobEvent] = []
        for call in done:
            worker = self._calls.pop(call)
            try:
                result = ray.get(call)
            except (RayTaskError, RuntimeEnvSetupError) as error:
                raise LaunchError(f"cannot start {worker}: {gist(error, last=True)}") from error
            except RayError as error:
                if worker in self._placed_by:  # Ray may not have known yet that the node is dead.
                    self._place(worker)
                elif isinstance(error, ActorUnavailableError):
                    events.append(Exited(worker, 1, lost="Ray cannot reach it, so its node may be down"))
                else:
                    events.append(Exited(worker, 1, lost=f"Ray says: {gist(error, last=True)}"))
            else:
                if self._placed_by.pop(worker, None) is not None:
                    self._start(worker)
                else:
                    events += result or []
                    self._calls[self._actors[worker].poll.remote(_POLL_SECONDS)] = worker
        for worker in [worker for worker, due in self._placed_by.items() if time.monotonic() > due]:
            del self._placed_by[worker]
            self._forget(worker)
            events.append(Failed(worker, 1, f"found no room on the cluster in {PLACEMENT_SECONDS:.0f} s"))
        return events

    def replace(self, worker: str) -> None:
        old = self._settings[worker]
        self._settings[worker] = dataclasses.replace(old, incarnation=old.incarnation + 1)
        self._placed_by[worker] = time.monotonic() + PLACEMENT_SECONDS
        self._place(worker)

    def signal(self, worker: str, number: int) -> None:
        self._actors[worker].signal.remote(worker, number)

    def close(self) -> None:
        closing = [actor.close.remote() for actor in self._actors.values()]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for actor in self._actors.values():
            ray.kill(actor)

    def _forget(self, worker: str) -> None:
        self._calls = {call: name for call, name in self._calls.items() if name != worker}
        ray.kill(self._actors[worker])

    def _place(self, worker: str) -> None:
        """Make a new actor. Its process starts only once it answers, so no incarnation starts twice."""
        self._forget(worker)
        # Ray moves the bundles of a dead node to wherever there is room, and the new actor waits for that.
        self._actors[worker] = _actor(*self._places[worker])
        self._calls[self._actors[worker].__ray_ready__.remote()] = worker

    def _start(self, worker: str) -> None:
        # As an argument the secret stays out of the runtime environment, which Ray logs and shows.
        arguments = (
            self._options,
            self._settings[worker],
            self._places[worker][0],
            os.getcwd(),
            self._shipped_path,
        )
        self._calls[self._actors[worker].start.remote(*arguments)] = worker


def _actor(request: Bundle, placement: Any) -> Any:
    custom = dict(request)
    return (
        ray.remote(WorkerActor)
        .options(
            num_cpus=custom.pop("CPU", 0),
            num_gpus=custom.pop("GPU", 0),
            memory=custom.pop("memory", None),
            resources=custom,
            scheduling_strategy=placement,
        )
        .remote()
    )
