"""Reserves room on a Ray cluster: trainers close together, and servers on as many nodes as there are."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitstep._launch.events import LaunchError
from splitstep._launch.options import LaunchOptions

Bundle = Mapping[str, float]

PLACEMENT_SECONDS = 1800.0
_QUIET_SECONDS = 10.0


def bundles(
    options: LaunchOptions, trainer: Bundle, server: Bundle, say: Callable[[str], None]
) -> list[Bundle]:
    """Return each rank's request: one CPU unless told otherwise, and a trainer's GPUs if there are any."""
    gpus = (options.devices or 1) if ray.cluster_resources().get("GPU") else 0
    if not gpus and "GPU" not in trainer:
        say(
            "the cluster has no GPU now, so the trainers get none; `--trainer-resources gpu=1` waits for "
            "GPU nodes to come up, and `gpu=0` says that CPUs are meant"
        )
    requests = [{"CPU": 1, "GPU": gpus, **trainer}] * options.trainers
    requests += [{"CPU": 1, **server}] * options.servers
    return [{name: amount for name, amount in request.items() if amount} for request in requests]


@contextlib.contextmanager
def reserved(
    requests: Sequence[Bundle], options: LaunchOptions, say: Callable[[str], None]
) -> Iterator[list[Any]]:
    """Hold room for every rank, and yield the scheduling strategy that puts an actor into each bundle.

    Spreading takes two placement groups. A job never waits long with one of them held, since two such jobs
    could wait for each other for ever: it waits as one group.
    """
    trainers = options.trainers
    with contextlib.ExitStack() as held:
        nodes = _count_nodes()
        slots = _spread(held, requests, trainers)
        if slots is None:
            slots = _packed(held, requests, say)
            if len(requests) - trainers > 1 and _count_nodes() > nodes:  # An autoscaler has added some.
                held.close()
                slots = _spread(held, requests, trainers) or _packed(held, requests, say)
        homes = [_node_of(slot) for slot in slots]
        order = [trainers + server for server in neighbours_apart(homes[trainers:])]
        ring = [homes[rank] for rank in order]
        if len(ring) > 1 and len(set(ring)) == 1 < len(set(homes)):
            say(f"Ray found room for the {len(ring)} servers only on one node, which they share")
        elif options.copies > 1 and any(node == ring[number - 1] for number, node in enumerate(ring)):
            say("one node has over half of the servers, and so both copies of some shard")
        yield [*slots[:trainers], *(slots[rank] for rank in order)]


def neighbours_apart(nodes: Sequence[str]) -> list[int]:
    """Order positions in `nodes` as a ring in which neighbours differ, unless one node has over half.

    A shard's two copies are on servers whose numbers are neighbours.
    """
    counts = Counter(nodes)
    crowded_first = sorted(
        range(len(nodes)), key=lambda position: (-counts[nodes[position]], nodes[position])
    )
    ring, half = list(crowded_first), (len(nodes) + 1) // 2
    ring[::2], ring[1::2] = crowded_first[:half], crowded_first[half:]
    return ring


def _spread(held: contextlib.ExitStack, requests: Sequence[Bundle], trainers: int) -> list[Any] | None:
    """Place the servers apart, then the trainers. Returns None if that is pointless or finds no room."""
    if len(requests) - trainers < 2 or _count_nodes() < 2:
        return None
    slots: list[Any] = []
    for part, strategy in ((requests[trainers:], "SPREAD"), (requests[:trainers], "PACK")):
        group = _request(held, part, strategy)
        if not group.wait(_QUIET_SECONDS):
            held.close()
            return None
        slots = _slots(group) + slots
    return slots


def _packed(held: contextlib.ExitStack, requests: Sequence[Bundle], say: Callable[[str], None]) -> list[Any]:
    group = _request(held, requests, "PACK")
    if not group.wait(_QUIET_SECONDS):
        wanted = {name: sum(r.get(name, 0) for r in requests) for request in requests for name in request}
        free = {name: ray.available_resources().get(name, 0) for name in wanted}
        shortage = f"the job needs {_describe(wanted)}, and the cluster has {_describe(free)} free"
        say(f"waiting for Ray to make room: {shortage}")
        deadline = time.monotonic() + PLACEMENT_SECONDS
        while not group.wait(1):
            if time.monotonic() > deadline:
                raise LaunchError(f"Ray found no room in {PLACEMENT_SECONDS:.0f} s: {shortage}")
    return _slots(group)


def _request(held: contextlib.ExitStack, requests: Sequence[Bundle], strategy: str) -> Any:
    try:
        group = ray.util.placement_group([dict(request) for request in requests], strategy=strategy)
    except ValueError as error:
        raise LaunchError(f"Ray refuses the resources asked for: {gist(error)}") from error
    held.callback(ray.util.remove_placement_group, group)
    return group


def _slots(group: Any) -> list[Any]:
    return [PlacementGroupSchedulingStrategy(group, index) for index in range(group.bundle_count)]


def _node_of(slot: Any) -> str:
    table = ray.util.placement_group_table(slot.placement_group)
    return str(table["bundles_to_node_id"][slot.placement_group_bundle_index])


def _count_nodes() -> int:
    return sum(node["Alive"] for node in ray.nodes())


def _describe(resources: Bundle) -> str:
    return ", ".join(
        f"{amount / 1e9:g} GB" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )


def gist(error: Exception, last: bool = False) -> str:
    """Return the first or last line of one of Ray's errors, which run to many."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if last else 0].strip()
