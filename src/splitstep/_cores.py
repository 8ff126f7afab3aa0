"""Counts the cores that a process may use, given its affinity, its cpuset and its cgroups' quotas."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def own_cores() -> int:
    """Return how many cores this process can keep busy."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(bound, quota()))


def cpuset_cores() -> int:
    """Return how many cores this process could keep busy if no launcher had bound it to some of them."""
    bound = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, range(max(os.sysconf("SC_NPROCESSORS_CONF"), max(bound) + 1)))
    except OSError:  # A sandbox may forbid it.
        return own_cores()
    try:
        return own_cores()  # The kernel has granted only what the cpuset holds.
    finally:
        os.sched_setaffinity(0, bound)


def quota(root: Path = Path("/")) -> float:
    """Return the tightest CPU quota, in cores, of this process's cgroups and their ancestors."""
    return min(_quotas(root), default=math.inf)


def _quotas(root: Path) -> Iterator[float]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # Version 2 has one hierarchy.
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup" / controllers, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have its own cgroup at the top of the mount, and none of the folders below.
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError):
                limit, period = " ".join((mount / group / file).read_text() for file in files).split()
                if limit not in ("max", "-1"):
                    yield int(limit) / int(period)
