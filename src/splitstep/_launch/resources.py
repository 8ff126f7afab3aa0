"""Reads what a role asks of a Ray node, written as ``cpu=4,gpu=1,memory=16GB``."""

import math
import re

from splitstep._launch.events import LaunchError

_RAY_NAMES = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)(?:([kmgt])(i?)b?)?", re.IGNORECASE)


def parse_resources(text: str) -> dict[str, float]:
    """Return the amounts under Ray's names. Any other name is one of the cluster's custom resources."""
    resources = {}
    for request in filter(None, map(str.strip, text.split(","))):
        name, _, amount = map(str.strip, request.partition("="))
        name = _RAY_NAMES.get(name.lower(), name)
        parts = _AMOUNT.fullmatch(amount)
        if not name or parts is None or (parts[2] and name != "memory") or not math.isfinite(float(parts[1])):
            raise LaunchError(
                f"cannot read the resource {request!r}; write them as in cpu=4,gpu=1,memory=16GB"
            )
        unit = (1024 if parts[3] else 1000) ** ("kmgt".index(parts[2].lower()) + 1) if parts[2] else 1
        resources[name] = round(float(parts[1]) * unit) if name == "memory" else float(parts[1])
    return resources
