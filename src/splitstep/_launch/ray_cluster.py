"""Starts a job on a Ray cluster: one placement group, with a bundle and an actor for each process.

Ray places and watches. Training traffic goes over the job's own RPC, never through Ray.
"""

import contextlib
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from splitstep._cluster.settings import Settings
from splitstep._launch.events import Event, Exited, LaunchError, WorkerGroup
from splitstep._launch.options import Options
from splitstep._launch.ray_actor import WorkerActor

Bundle = Mapping[str, float]

_FORWARDED = ("JAX_", "XLA_", "NCCL_", "SPLITSTEP_TRANSPORT", "SPLITSTEP_INTERFACE")
_CONNECT_SECONDS = 10.0
_QUIET_SECONDS = 10.0
_PLACEMENT_SECONDS = 1800.0
_CLOSE_SECONDS = 5.0
# An actor takes one call at a time, so a signal may wait this long.
_POLL_SECONDS = 0.25


@contextlib.contextmanager
def connected(address: str, script: str) -> Iterator[None]:
    """Connect to the cluster, and ship the script's folder to it."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    environ = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    # Ray would kill an actor's subreaper outright, before that could end its descendants.
    environ["RAY_kill_child_processes_on_worker_exit"] = "false"
    try:
        if port.isdigit():
            # Ray itself would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(
            address,
            runtime_env={"working_dir": str(Path(script).absolute().parent), "env_vars": environ},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
        raise LaunchError(f"cannot use the Ray cluster at {address!r}: {_gist(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


def bundles(options: Options, trainer: Bundle, server: Bundle) -> list[dict[str, float]]:
    """Each rank's request: one CPU unless told otherwise, and GPUs for trainers if the cluster has any."""
    gpus = (options.devices or 1) if ray.cluster_resources().get("GPU") else 0
    requests = [{"CPU": 1, "GPU": gpus, **trainer}] * options.trainers + [
        {"CPU": 1, **server}
    ] * options.servers
    return [{name: amount for name, amount in request.items() if amount} for request in requests]


@contextlib.contextmanager
def start(
    options: Options, requests: list[dict[str, float]], say: Callable[[str], None]
) -> Iterator[WorkerGroup]:
    try:
        group = ray.util.placement_group(requests, strategy="PACK")
    except ValueError as error:
        raise LaunchError(f"Ray refuses the resources asked for: {_gist(error)}") from error
    try:
        if not group.wait(_QUIET_SECONDS):
            wanted = {name: sum(r.get(name, 0) for r in requests) for request in requests for name in request}
            free = {name: ray.available_resources().get(name, 0) for name in wanted}
            shortage = f"the job needs {_describe(wanted)}, and the cluster has {_describe(free)} free"
            say(f"waiting for Ray to make room: {shortage}")
            deadline = time.monotonic() + _PLACEMENT_SECONDS
            while not group.wait(1):
                if time.monotonic() > deadline:
                    raise LaunchError(f"Ray found no room in {_PLACEMENT_SECONDS:.0f} s: {shortage}")
        with contextlib.closing(_RayWorkerGroup(options, requests, group)) as workers:
            yield workers
    finally:
        ray.util.remove_placement_group(group)


class _RayWorkerGroup:
    """Each actor has one poll under way at all times. An actor that is gone is a lost process."""

    def __init__(self, options: Options, requests: Sequence[Bundle], group: Any) -> None:
        actors = [
            _actor(request, PlacementGroupSchedulingStrategy(group, rank))
            for rank, request in enumerate(requests)
        ]
        if Settings(trainers=options.trainers).has_coordinator:
            # It shares the fate of the driver, without which the job cannot go on either.
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            actors.append(_actor({}, here))
            requests = [*requests, {}]
        try:
            master = ray.get(actors[0].reserve_address.remote(), timeout=_PLACEMENT_SECONDS)
        except GetTimeoutError as error:
            raise LaunchError(f"Ray did not start trainer-0 in {_PLACEMENT_SECONDS:.0f} s") from error
        except RayError:
            master = ""  # The first poll fails likewise, and reports it.
        self.members = options.members(master, secrets.token_hex(32))
        self._actors = {member.name: actor for member, actor in zip(self.members, actors, strict=True)}
        # As an argument the secret stays out of the runtime environment, which Ray logs and shows.
        self._calls = {
            actor.start.remote(options, member, request, os.getcwd()): member.name
            for member, actor, request in zip(self.members, actors, requests, strict=True)
            if master or member.rank == 0
        }

    def poll(self, timeout: float) -> list[Event]:
        if not self._calls:
            time.sleep(timeout)
            return []
        ray.wait(list(self._calls), timeout=timeout)
        done, _ = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)
        events: list[Event] = []
        for call in done:
            worker = self._calls.pop(call)
            try:
                events += ray.get(call) or []
            except (RayTaskError, RuntimeEnvSetupError) as error:
                raise LaunchError(f"cannot start {worker}: {_gist(error, last=True)}") from error
            except ActorUnavailableError:
                events.append(Exited(worker, 1, lost="Ray cannot reach it, so its node may be down"))
            except RayError as error:
                events.append(Exited(worker, 1, lost=f"Ray says: {_gist(error, last=True)}"))
            else:
                self._calls[self._actors[worker].poll.remote(_POLL_SECONDS)] = worker
        return events

    def signal(self, worker: str, number: int) -> None:
        self._actors[worker].signal.remote(worker, number)

    def close(self) -> None:
        closing = [actor.close.remote() for actor in self._actors.values()]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        for actor in self._actors.values():
            ray.kill(actor)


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


def _describe(resources: Bundle) -> str:
    return ", ".join(
        f"{amount / 1e9:g} GB" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def _gist(error: Exception, last: bool = False) -> str:
    """Ray's messages run to many lines."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if last else 0].strip()
