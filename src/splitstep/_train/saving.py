"""Saving and restoring a job. Every trainer, idle ones too, runs these together, so no update is under way.

An error that has changed nothing is raised on all of them, and the job may go on.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from splitstep._cluster.settings import server_name, trainer_name
from splitstep._spec.arrays import NDArray
from splitstep._spec.strategies import Geo
from splitstep._train.engine import Engine
from splitstep._train.shards import Shards
from splitstep._train.starting import start

if TYPE_CHECKING:  # TensorStore loads only when a job saves.
    from splitstep._checkpoint import Entry, Saved


def save(engine: Engine, extra: dict[str, Any], seed: int, path_of: Callable[[int], Path]) -> int:
    """Returns the step count that was saved, which `path_of` turns into the folder."""
    from splitstep._checkpoint import Manifest, begin, commit, discard, write_all

    seat, shards = engine.seat, engine.shards
    with seat.fatal():
        engine.hand_in()
        steps, extras = zip(*seat.follow_up("save", (engine.own_steps, extra)), strict=True)
        engine.catch_up()

    def write() -> int:
        entries, carried = _entries(shards), _carried_entries(engine)
        manifest = Manifest(engine.step_count, seed, (*entries.values(), *carried), extras, steps)
        draft = begin(path_of(engine.step_count), manifest)
        try:
            requests = {
                shard: (
                    shards.version,
                    draft,
                    {n: e for n, e in entries.items() if shard in shards.layout.sources(n)},
                )
                for shard in shards.layout.shards
            }
            receipts = [receipt for some in shards.ask("save", requests).values() for receipt in some]
            receipts += write_all(
                draft, [(e, 0, a) for e, a in zip(carried, engine.carried.arrays, strict=True)]
            )
            commit(draft, receipts)
        except BaseException:
            discard(draft)
            raise
        return engine.step_count

    # Where trainers have optimizers of their own, that of the one furthest ahead is kept.
    return seat.one("save", write, by=steps.index(max(steps)))


def restore(engine: Engine, path: Path) -> "Saved":
    """Every byte is checked before any is overwritten. The servers share that work, or else the trainers."""
    seat, shards = engine.seat, engine.groups[-1]
    saved, servers = _open(engine, path), shards.layout.servers

    def verify() -> None:
        if not servers:
            saved.verify(seat.index, seat.trainers)
        elif seat.index == 0:
            shards.ask("verify", {shard: (saved, shard, servers) for shard in range(servers)})

    seat.each("restore", verify)
    with seat.changing():
        _go_on_from(engine, saved, _read(engine, saved))
    return saved


def restore_at_start(engine: Engine, path: Path) -> "Saved":
    """Before any update: reads once, and if that breaks off makes the start values again."""
    saved = _open(engine, path)
    try:
        state = _read(engine, saved)
    except BaseException:
        if engine.seat.usable:
            with engine.seat.changing():
                start(engine)
        raise
    with engine.seat.changing():
        _go_on_from(engine, saved, state)
    return saved


def resume(engine: Engine, root: Path) -> "Saved | None":
    """From the newest sound checkpoint of a series, if it has any."""
    from splitstep._checkpoint import DamagedError, mark, series, unmark

    seat = engine.seat
    token = seat.one("resume", lambda: mark(root))
    try:
        _require_shared(engine, token)
    finally:
        if seat.index == 0:
            unmark(token)
    folders = seat.one("resume", lambda: series(root))
    for folder in folders:
        try:
            saved = _open(engine, folder)
            state = _read(engine, saved)
        except DamagedError as error:
            if folder == folders[-1]:
                error.add_note(
                    f"No checkpoint in {root} is sound. Remove the folder to start from the beginning."
                )
                raise
            if seat.index == 0:
                warnings.warn(f"{error}\nResuming from the checkpoint before it.", stacklevel=4)
            continue
        with seat.changing():
            _go_on_from(engine, saved, state)
        return saved
    return None


def _open(engine: Engine, path: Path) -> "Saved":
    from splitstep._checkpoint import manifest, open_checkpoint

    def check() -> "Saved":
        saved = open_checkpoint(path)
        _require_match(engine, saved)
        return saved

    saved = engine.seat.one("restore", check)
    _require_shared(engine, saved.path / manifest.FILE_NAME)
    return saved


def _read(engine: Engine, saved: "Saved") -> list[NDArray]:
    """Overwrites the shards, and returns the carried state."""
    state: dict[str, NDArray] = {}

    def read() -> None:
        for shards in engine.groups:
            shards.ask("restore", dict.fromkeys(shards.mine, (shards.version, saved, _entries(shards))))
        state.update(saved.read("state"))

    engine.seat.each("restore", read)
    return [state[entry.path] for entry in _carried_entries(engine)]


def _go_on_from(engine: Engine, saved: "Saved", state: list[NDArray]) -> None:
    step_count, counts = saved.manifest.step_count, saved.manifest.trainer_steps
    # Under Geo a trainer's own count is its step count, which asynchronous trainers' counts are not.
    in_geo = isinstance(engine.setup.strategy, Geo)
    comparable = len(counts) == engine.seat.trainers and not (in_geo and max(counts) != step_count)
    engine.carried.set(state)
    engine.begin(step_count, counts[engine.seat.index] if comparable else step_count)


def _require_shared(engine: Engine, file: Path) -> None:
    """Raises, on every trainer, unless all the processes see a file that trainer 0 does."""
    from splitstep._checkpoint import CheckpointError, visible

    seat, servers = engine.seat, engine.groups[-1]

    def look() -> list[str]:
        seen = servers.ask("sees", dict.fromkeys(range(0 if seat.index else servers.layout.servers), (file,)))
        found = {trainer_name(seat.index): visible(file)} | {server_name(s): ok for s, ok in seen.items()}
        return [name for name, ok in found.items() if not ok]

    if blind := [name for names in seat.each("restore", look) for name in names]:
        raise CheckpointError(
            f"{', '.join(blind)} cannot see the folder {file.parent}. Checkpoints need a file system that "
            "every host mounts at the same place."
        )


def _require_match(engine: Engine, saved: "Saved") -> None:
    model = engine.setup.model
    for part, skeleton in (("params", model.params), ("opt_state", model.split.state)):
        saved.require(part, [(leaf.path, leaf.shape, leaf.dtype) for leaf in skeleton.leaves])
    dtypes: dict[str, np.dtype[Any]] = {entry.path: entry.dtype for entry in saved.entries("state")}
    # Steps may have changed the carried state's dtypes.
    saved.require("state", [(e.path, e.shape, dtypes.get(e.path, e.dtype)) for e in _carried_entries(engine)])


def _entries(shards: Shards) -> dict[int, "Entry"]:
    from splitstep._checkpoint import Entry

    layout = shards.layout
    return {
        number: Entry(
            "params" if number < len(layout.places) else "opt_state",
            leaf.path,
            leaf.shape,
            leaf.dtype,
            layout.partitions[layout.sources(number)[0]][number].count,
        )
        for number, leaf in enumerate(layout.model.arrays)
    }


def _carried_entries(engine: Engine) -> list["Entry"]:
    from splitstep._checkpoint import Entry

    leaves = engine.carried.skeleton.leaves if engine.carried.skeleton else ()
    return [Entry("state", leaf.path, leaf.shape, leaf.dtype) for leaf in leaves]
