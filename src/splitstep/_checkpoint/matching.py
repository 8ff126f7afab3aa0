"""Decides which arrays of a new model start from which of a checkpoint. No I/O."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import final

from splitstep._checkpoint.errors import MismatchError, listed
from splitstep._checkpoint.folders import locate
from splitstep._checkpoint.manifest import Entry, full_name
from splitstep._checkpoint.reading import CheckpointReader
from splitstep._spec.arrays import ArraySpec, is_inexact
from splitstep._spec.paths import PathIndex

Name = tuple[str, str]  # A part and a path.
_MODEL_PARTS = ("params", "state")
_MOST_NAMED = 12  # In a line of the report.
_OPTAX_FIELD = re.compile(r"(?P<state>.*)(?P<field>\.\w+)", re.DOTALL)
_TORCH_SLOT = re.compile(r"(?P<optimizer>\d+)\.(?P<param>.*)\.(?P<slot>\w+)", re.DOTALL)


@final
@dataclass(frozen=True)
class WarmStart:
    """Start values from another model's checkpoint. Params and `state` are matched by path.

    Further rows, new leaves and those in `skip` keep the values that the new model gives them. The step
    count, schedules and `extra` start anew.

    Args:
        path: A checkpoint, or a series to take the newest from.
        rename: The new path of each saved leaf that has moved.
        skip: Paths of the new model that are not to be read. `*` matches any text.
        opt_state: Also keeps the optimizer's arrays of each param that is kept, and their bias correction.

    Example:
        >>> source = splitstep.WarmStart("monday", rename={"user": "embed/user"}, skip=["head/*"])
        >>> splitstep.Trainer(loss_fn, optimizer, init, start_from=source)
    """

    path: str | os.PathLike[str]
    rename: Mapping[str, str] | None = None
    skip: Sequence[str] = ()
    opt_state: bool = False

    def __post_init__(self) -> None:
        locate(self.path)
        if not isinstance(self.rename, Mapping | None):
            raise TypeError(f'rename must be a dict, such as {{"saved": "new"}}, not {self.rename!r}.')
        if isinstance(self.skip, str | bytes) or not isinstance(self.skip, Iterable):
            raise TypeError(f'skip must be a list of paths, such as ["head/*"], not {self.skip!r}.')
        if not isinstance(self.opt_state, bool):
            raise TypeError(f"opt_state must be True or False, not {self.opt_state!r}.")
        object.__setattr__(self, "skip", tuple(self.skip))


@dataclass(frozen=True)
class Matches:
    """The saved array that each of a model's begins with, and what to tell the user."""

    sources: dict[Name, Entry]
    report: str


def match(
    saved: CheckpointReader,
    arrays: Mapping[Name, ArraySpec],
    options: WarmStart,
    keyed: Collection[Name] = (),
) -> Matches:
    """Pairs a model's arrays with saved ones. Raises `MismatchError` if a pair does not fit, or none is.

    The `keyed` arrays take any count of rows, and row i of a numbered one becomes their key i.
    """
    leaves = [name for name in arrays if name[0] in _MODEL_PARTS]
    sources = _match_leaves(saved, leaves, options)
    if not sources:
        have, want = [e.name for part in _MODEL_PARTS for e in saved.entries(part)], _names(leaves)
        raise MismatchError(
            f"Nothing in the checkpoint {saved.path} matches the model. It has {_some(have)}, and the model "
            f"has {_some(want)}. Pair them with splitstep.WarmStart(path, rename={{saved: new}})."
        )
    if options.opt_state:
        sources |= _match_optimizer(saved, arrays, sources)
    misfits = [
        f"{full_name(*name)} is {entry.type} in the checkpoint and {arrays[name]} in the model"
        for name, entry in sources.items()
        if not _fits(entry, arrays[name], name[0], name in keyed)
    ]
    if misfits:
        raise MismatchError(
            f"The model cannot start from the checkpoint {saved.path}:{listed(misfits)}\nAn array may only "
            "gain rows, or become keyed. To start one anew, list it in splitstep.WarmStart(path, skip=[...])."
        )
    return Matches(sources, "\n  ".join(_report(saved, arrays, sources, options, keyed)))


def _match_leaves(saved: CheckpointReader, leaves: Sequence[Name], options: WarmStart) -> dict[Name, Entry]:
    old = {(part, entry.path): entry for part in _MODEL_PARTS for entry in saved.entries(part)}
    old |= {
        ("params", alias): old["params", path]
        for alias, path in saved.manifest.aliases.items()
        if ("params", path) in old
    }
    old_paths, new_paths = (list(dict.fromkeys(path for _, path in names)) for names in (old, leaves))
    old_index, new_index = PathIndex(old_paths, "saved leaf"), PathIndex(new_paths, "leaf of the model")
    was: dict[str, str] = {}  # By new path.
    for before, after in (options.rename or {}).items():
        path = new_paths[new_index.find(after, "rename")]
        if path in was:
            raise ValueError(f"rename gives the name {after!r} to two saved leaves.")
        was[path] = old_paths[old_index.find(before, "rename")]
    moved, skipped = set(was.values()), {new_paths[i] for i in new_index.select(options.skip, "skip")}
    sources = {}
    for part, path in leaves:
        if path in skipped or (path in moved and path not in was):
            continue
        # Only a leaf that the user has named may move between the params and the state.
        places = [(p, was[path]) for p in (part, *_MODEL_PARTS)] if path in was else [(part, path)]
        if entry := next((old[place] for place in places if place in old), None):
            sources[part, path] = entry
    return sources


def _match_optimizer(
    saved: CheckpointReader, arrays: Mapping[Name, ArraySpec], kept: Mapping[Name, Entry]
) -> dict[Name, Entry]:
    """Pairs the optimizers' arrays of the params that are kept. Their place in a chain may have changed."""
    old = {entry.path: entry for entry in saved.entries("opt_state")}
    places: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for path, state, field, param in _slots(old, [entry.path for entry in saved.entries("params")]):
        places.setdefault((param, field), []).append((state, path))
    sources = {}
    params, slots = ([path for part, path in arrays if part == wanted] for wanted in ("params", "opt_state"))
    for path, state, field, param in _slots(slots, params):
        found = places.get((kept["params", param].path, field), []) if ("params", param) in kept else []
        if len(found) > 1:
            found = [place for place in found if place[0] == state]
        for old_state, old_path in found:
            sources["opt_state", path] = old[old_path]
            # In optax a count beside the moments corrects their bias, and a schedule has its own.
            if ("opt_state", f"{state}.count") in arrays and f"{old_state}.count" in old:
                sources["opt_state", f"{state}.count"] = old[f"{old_state}.count"]
    return sources


def _slots(paths: Iterable[str], params: Iterable[str]) -> Iterator[tuple[str, str, str, str]]:
    """Yields each optimizer's array that belongs to a param: its path, its state's, its field, the param's.

    optax's are like `[0].mu['w']`, and PyTorch's like `0.w.exp_avg`.
    """
    known = set(params)
    for path in paths:
        if (slot := _TORCH_SLOT.fullmatch(path)) and slot["param"] in known:
            yield path, slot["optimizer"], slot["slot"], slot["param"]
            continue
        for cut in (*(key.start() for key in re.finditer(r"[.\[]", path)), len(path)):
            if path[cut:] in known and (owner := _OPTAX_FIELD.fullmatch(path[:cut])):
                if owner["field"] != ".count":
                    yield path, owner["state"], owner["field"], path[cut:]
                break


def _fits(entry: Entry, array: ArraySpec, part: str, keyed: bool) -> bool:
    floats = all(is_inexact(dtype) and dtype.kind != "c" for dtype in (entry.dtype, array.dtype))
    same_rows = len(entry.shape) == len(array.shape) and entry.shape[1:] == array.shape[1:]
    converts = entry.dtype == array.dtype or floats or (part == "state" and not is_inexact(array.dtype))
    return same_rows and (keyed or (entry.rows <= array.rows and not entry.keyed)) and converts


def _report(
    saved: CheckpointReader,
    arrays: Mapping[Name, ArraySpec],
    sources: Mapping[Name, Entry],
    options: WarmStart,
    keyed: Collection[Name],
) -> Iterator[str]:
    yield f"Starting from step {saved.manifest.step_count} of {saved.path}"
    leaves = [name for name in arrays if name[0] in _MODEL_PARTS]
    notes = {
        name: _changes(sources[name], name, arrays[name], name in keyed) for name in leaves if name in sources
    }
    if whole := [name for name, note in notes.items() if not note]:
        yield f"kept: {_some(_names(whole))}"
    yield from (f"kept: {full_name(*name)} ({note})" for name, note in notes.items() if note)
    if new := [name for name in leaves if name not in sources]:
        yield f"new: {_some(_names(new))}"
    used = set(sources.values())
    if unused := [e.name for part in _MODEL_PARTS for e in saved.entries(part) if e not in used]:
        yield f"left in the checkpoint: {_some(unused)}"
    total, kept = (sum(part == "opt_state" for part, _ in names) for names in (arrays, sources))
    yield f"optimizer state: {f'kept {kept} of {total} arrays' if options.opt_state else 'new'}"


def _changes(entry: Entry, name: Name, array: ArraySpec, keyed: bool) -> str:
    changes = {
        f"was {entry.name}": (entry.part, entry.path) != name,
        f"was {entry.dtype}": entry.dtype != array.dtype and name[0] != "state",
        f"the first {entry.rows:,} of {array.rows:,} rows": entry.rows < array.rows and not keyed,
        f"its {entry.rows:,} rows as keys from 0": keyed and not entry.keyed,
    }
    return ", ".join(text for text, holds in changes.items() if holds)


def _names(names: Iterable[Name]) -> list[str]:
    return [full_name(*name) for name in names]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (", ".join(names[:_MOST_NAMED]) or "no leaf") + more
