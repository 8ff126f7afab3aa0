"""Measures and splits batches along their leading axis, with no framework.

A batch is made of dicts and other mappings, lists, tuples, dataclasses and, if JAX is loaded, its
registered pytrees. Its leaves are arrays, tensors, data frames or bags. No value or dtype is ever changed.
"""

import copy
import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from splitstep._spec.arrays import BatchLeaf

T = TypeVar("T")
MAX_BATCH_DEPTH = 100


class _Container(NamedTuple):
    """One level of a batch."""

    children: Iterable[Any]
    labels: Callable[[], Iterable[str]]  # How each child is written in a path. Only errors need these.
    rebuild: Callable[[list[Any]], Any]


def leading_size(batch: Any, uneven: bool = False, advice: str = "") -> int:
    """Return the one leading size of a batch's arrays, or raise a ValueError that names the odd ones.

    If they may be `uneven`, as a graph's nodes and edges are, it is the smallest other than 0.
    `advice` ends the error about sizes that differ.
    """
    sizes = leading_sizes(batch)
    if len(set(sizes)) == 1 and sizes[0] is not None:
        return sizes[0]
    found: dict[int, str] = {}
    for path, leaf in _leaves_with_paths(batch, "batch"):
        if (size := _size(leaf)) is None:
            raise ValueError(
                f"{path}, of type {type(leaf).__name__}, has no leading axis. A batch holds only arrays with "
                "one row per example; pass anything else after it, as a further argument."
            )
        found.setdefault(size, path)
    if not found:
        raise ValueError("The batch holds no array.")
    if uneven:
        return min(filter(None, found))
    described = " and ".join(f"{path} has {size}" for size, path in found.items())
    raise ValueError(f"The arrays of a batch must have one leading size, but {described}.{advice}")


def leading_sizes(batch: Any, depth: int = 0) -> list[int | None]:
    """Return the leading size of each leaf of a batch, and `None` for a leaf that has no leading axis."""
    if (container := _open(batch)) is None:
        return [_size(batch)]
    if depth == MAX_BATCH_DEPTH:
        raise ValueError(f"The batch contains itself, or is nested more than {MAX_BATCH_DEPTH} deep.")
    return [size for child in container.children for size in leading_sizes(child, depth + 1)]


def split_batch(batch: T, index: int, parts: int) -> T:
    """Return part `index` of a batch cut into contiguous parts, whose sizes differ by at most one."""
    each, spare = divmod(leading_size(batch), parts)
    start = index * each + min(index, spare)
    part: T = _take(batch, slice(start, start + each + (index < spare)))
    return part


def _take(batch: Any, examples: slice) -> Any:
    if (container := _open(batch)) is None:
        return getattr(batch, "iloc", batch)[examples]
    return container.rebuild([_take(child, examples) for child in container.children])


def _size(leaf: Any) -> int | None:
    shape = getattr(leaf, "shape", (len(leaf),) if isinstance(leaf, BatchLeaf) else ())
    return int(shape[0]) if shape else None


def _leaves_with_paths(batch: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (container := _open(batch)) is None:
        yield path, batch
        return
    for label, child in zip(container.labels(), container.children, strict=True):
        yield from _leaves_with_paths(child, path + label)


def _open(node: Any) -> _Container | None:
    """Return the parts of a container, or `None` for a leaf."""
    if isinstance(node, np.ndarray | BatchLeaf):
        return None
    if node is None:
        return _Container((), tuple, lambda _: None)
    if type(node) not in (dict, list, tuple) and (pytree := _open_pytree(node)):
        return pytree
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return _Container(node, lambda: _attributes(node._fields), lambda new: type(node)(*new))
    if isinstance(node, list | tuple):
        return _Container(node, lambda: _items(range(len(node))), type(node))
    if getattr(node, "shape", ()):
        return None
    if isinstance(node, Mapping):
        return _Container(node.values(), lambda: _items(node), lambda new: _with_values(node, new))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        children = [getattr(node, name) for name in names]
        return _Container(children, lambda: _attributes(names), lambda new: _with_fields(node, names, new))
    return None


def _open_pytree(node: Any) -> _Container | None:
    trees = sys.modules.get("jax.tree_util")
    if trees is None or trees.all_leaves([node]):
        return None
    pairs, treedef = trees.tree_flatten_with_path(node, is_leaf=lambda value: value is not node)
    children = [child for _, child in pairs]
    return _Container(children, lambda: [trees.keystr(path) for path, _ in pairs], treedef.unflatten)


def _items(keys: Iterable[Any]) -> list[str]:
    return [f"[{key!r}]" for key in keys]


def _attributes(names: Iterable[str]) -> list[str]:
    return [f".{name}" for name in names]


def _with_values(mapping: Mapping[Any, Any], values: list[Any]) -> Mapping[Any, Any]:
    """Return a mapping with the same keys and new values.

    A copy of anything but a dict or a `UserDict` could share its storage, so it becomes a dict.
    """
    result = copy.copy(mapping) if isinstance(mapping, dict | UserDict) else {}
    for key, value in zip(mapping, values, strict=True):
        result[key] = value
    return result


def _with_fields(instance: Any, names: list[str], values: list[Any]) -> Any:
    """Return a copy of a dataclass with new values in its fields.

    `dataclasses.replace` would run `__post_init__` on values that have been through it.
    """
    result = copy.copy(instance)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(result, name, value)
    return result
