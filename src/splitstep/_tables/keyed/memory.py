"""Room for keyed tables to grow.

Linux grants memory that it does not have, and kills a process later. So growth asks first how much is left.
Other systems do not say, and there only the host's whole memory limits a table.
"""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from splitstep._spec.keyed import KEY_BYTES, MOST_COUNTED

_HEADROOM = 64 << 20  # bytes; to report the error
_STEP_BUFFERS = 4  # A step's rows are also pulled, pushed and summed.
_CHECKED_EVERY = 16 << 20  # bytes of growth
_ADDRESS_SPACE = 1 << 44  # bytes; what one shard's keyed tables may reserve of the 2^47 that a process has
_CGROUPS = Path("/sys/fs/cgroup")


class GrowthBudget:
    """Follows the growth of all the keyed tables of one shard."""

    def __init__(self, tables: int) -> None:
        self._tables = tables
        self._granted = 0  # Bytes that may yet be taken before the system is asked again.

    def most_keys(self, row_bytes: int) -> int:
        """How many keys to reserve addresses for. That takes no memory."""
        addresses = min(_ADDRESS_SPACE, _left_under(resource.RLIMIT_AS, "VmSize") / 2) / self._tables
        rows = _total_bytes() // (row_bytes + 16)
        return max(1, int(min(MOST_COUNTED, rows, addresses // (row_bytes + 2 * KEY_BYTES))))

    def require(self, more: int) -> None:
        """Raises `MemoryError` unless a table can take `more` bytes."""
        if more > self._granted:
            if available_bytes() < _STEP_BUFFERS * more + _HEADROOM:
                raise MemoryError
            self._granted = more + _CHECKED_EVERY

    def spend(self, taken: int) -> None:
        self._granted -= max(taken, 0)


def available_bytes() -> float:
    """How much more this process can take, by its host, its control groups and its limit on data."""
    if sys.platform != "linux":
        return math.inf
    memory = _fields(Path("/proc/meminfo"))
    on_host = (memory["MemAvailable"] + memory["SwapFree"]) * 1024
    return min(on_host, _left_under(resource.RLIMIT_DATA, "VmData"), *_left_in_cgroups())


def _total_bytes() -> int:
    swap = _fields(Path("/proc/meminfo"))["SwapTotal"] * 1024 if sys.platform == "linux" else 0
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + swap


def _left_under(kind: int, field: str) -> float:
    if sys.platform != "linux" or (limit := resource.getrlimit(kind)[0]) == resource.RLIM_INFINITY:
        return math.inf
    return limit - _fields(Path("/proc/self/status"))[field] * 1024


def _left_in_cgroups() -> Iterator[int]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, limit, used, cache = _CGROUPS, "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            root, cache = _CGROUPS / "memory", "total_"
            limit, used = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(name.lstrip("/"))
        for folder in (root / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # It is hidden, or has no limit.
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = _fields(folder / "memory.stat")
                yield left + stat[f"{cache}inactive_file"] + stat[f"{cache}active_file"]


def _fields(file: Path) -> dict[str, int]:
    lines = (line.split() for line in file.read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if words[1:] and words[1].isdigit()}
