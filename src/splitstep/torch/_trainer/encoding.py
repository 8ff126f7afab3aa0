"""State dicts as JSON and named arrays, so that a checkpoint holds optimizers and schedulers with no pickle.

JSON alone would turn Adam's `betas` into a list and `MultiStepLR`'s `milestones` into a dict of strings. So
what JSON lacks is written as an object with one key, which names its type.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from splitstep._spec.arrays import NDArray
from splitstep.torch._trainer.tensors import from_numpy, to_numpy

MAX_DEPTH = 32
_MAPPINGS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": dict,
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
}
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {"tuple": tuple, "set": set}


def encode(value: Any, path: str, arrays: dict[str, NDArray], depth: int = 0) -> Any:
    """`value` as JSON. Its tensors and arrays go into `arrays`, under names that begin with `path`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"{path} is nested more than {MAX_DEPTH} deep, or holds itself.")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        while path in arrays:
            path += "'"
        arrays[path] = to_numpy(value) if isinstance(value, Tensor) else value
        return {"tensor" if isinstance(value, Tensor) else "array": path}
    if isinstance(value, dict):
        kind = type(value).__name__
        pairs = [
            [encode(key, path, arrays, depth + 1), encode(item, f"{path}.{key}", arrays, depth + 1)]
            for key, item in value.items()
        ]
        return {kind if kind in _MAPPINGS else "dict": pairs}
    if isinstance(value, list | tuple | set):
        items = [encode(item, f"{path}.{index}", arrays, depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"set" if isinstance(value, set) else "tuple": items}
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold without pickle. It holds "
        "tensors, arrays, numbers, strings and None, in lists, tuples, sets and dicts."
    )


def decode(encoded: Any, array: Callable[[str], NDArray]) -> Any:
    """The value that `encode` was given. `array` gives a fresh copy of an array by its name."""
    if isinstance(encoded, list):
        return [decode(item, array) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key, array): decode(item, array) for key, item in content})
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](decode(content, array))
    if kind == "float":
        return float(content)
    if kind in ("tensor", "array"):
        return from_numpy(array(content)) if kind == "tensor" else array(content)
    raise ValueError(f"The checkpoint holds a value of the unknown type {kind!r}.")
