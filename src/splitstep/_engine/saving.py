"""Saving and restoring a job. Every trainer, idle ones too, runs these together, so no update is under way.

An error that has changed nothing is raised on all of them, and the job may go on.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitstep._cluster.agreement import concatenated, furthest
from splitstep._cluster.settings import server_name, trainer_name
from splitstep._engine.shards import ShardGroup
from splitstep._engine.starting import start
from splitstep._spec.arrays import NDArray
from splitstep._spec.warning import warn

if TYPE_CHECKING:  # TensorStore loads only when a job saves.
    from splitstep._checkpoint import Entry, Saved
    from splitstep._engine.engine import Engine


def save(engine: "Engine", extra: dict[str, Any], seed: int, path_of: Callable[[int], Path]) -> int:
    """Saves the model, and returns the step count that it was at, which `path_of` turns into the folder."""
    from splitstep._checkpoint import Manifest, begin, commit, discard, write_all
    from splitstep._shard import saving

    client, shards = engine.client, engine.shards
    with client.fatal():
        engine.hand_over()
        # Where trainers have optimizers of their own, that of the one furthest ahead is kept.
        writer = client.stage("save", engine.own_steps, furthest)
        gathered = client.stage("save", (engine.own_steps, extra), list, root=writer)
        engine.catch_up()

    def write() -> int:
        entries, state = _entries(shards), _state_entries(engine)
        steps, extras = zip(*gathered, strict=True)
        tables = tuple(engine.model.params[param].path for param in sorted(engine.tables))
        manifest = Manifest(engine.step_count, seed, (*entries.values(), *state), extras, steps, tables)
        draft = begin(path_of(engine.step_count), manifest)
        try:
            tasks = {
                shard: partial(
                    saving.save,
                    draft=draft,
                    entries={n: e for n, e in entries.items() if shard in shards.layout.sources(n)},
                )
                for shard in shards.layout.shards
            }
            receipts = [receipt for some in shards.run(tasks).values() for receipt in some]
            receipts += write_all(draft, [(e, 0, a) for e, a in zip(state, engine.state, strict=True)])
            commit(draft, receipts)
        except BaseException:
            discard(draft)
            raise
        return engine.step_count

    return client.one("save", write, by=writer)


def restore(engine: "Engine", path: Path) -> "Saved":
    """Every byte is checked before any is overwritten. The servers share that work, or else the trainers."""
    from splitstep._shard import saving

    client, shards = engine.client, engine.groups[-1]
    saved, servers = _open(engine, path), shards.layout.servers

    def verify() -> None:
        if not servers:
            saved.verify(client.rank, client.trainers)
        elif client.rank == 0:
            shards.run(
                {s: partial(saving.verify, saved=saved, share=s, shares=servers) for s in range(servers)}
            )

    client.each("restore", verify)
    with engine.changing():
        _go_on_from(engine, saved, _read(engine, saved))
    return saved


def restore_at_start(engine: "Engine", path: Path) -> "Saved":
    """Before any update: reads once, and if that breaks off makes the start values again."""
    saved = _open(engine, path)
    try:
        state = _read(engine, saved)
    except BaseException:
        if engine.usable:
            with engine.changing():
                start(engine)
        raise
    with engine.changing():
        _go_on_from(engine, saved, state)
    return saved


def resume(engine: "Engine", root: Path) -> "Saved | None":
    """From the newest sound checkpoint of a series, if it has any."""
    from splitstep._checkpoint import DamagedError, mark, series, unmark

    client = engine.client
    token = client.one("resume", lambda: mark(root))
    try:
        _require_shared(engine, token)
    finally:
        if client.rank == 0:
            unmark(token)
    folders = client.one("resume", lambda: series(root))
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
            if client.rank == 0:
                warn(f"{error}\nResuming from the checkpoint before it.")
            continue
        with engine.changing():
            _go_on_from(engine, saved, state)
        return saved
    return None


def _open(engine: "Engine", path: Path) -> "Saved":
    from splitstep._checkpoint import manifest, open_checkpoint

    def check() -> "Saved":
        saved = open_checkpoint(path)
        _require_match(engine, saved)
        return saved

    saved = engine.client.one("restore", check)
    _require_shared(engine, saved.path / manifest.FILE_NAME)
    return saved


def _read(engine: "Engine", saved: "Saved") -> list[NDArray]:
    """Overwrites the shards, and returns the model's state."""
    from splitstep._shard import saving

    state: dict[str, NDArray] = {}

    def read() -> None:
        for shards in engine.groups:
            entries = _entries(shards)
            held = {shard: {n: entries[n] for n in shards.partitions(shard)} for shard in shards.mine}
            shards.run(
                {shard: partial(saving.restore, saved=saved, entries=own) for shard, own in held.items()}
            )
        state.update(saved.read("state"))

    engine.refresh()  # No commit that is still on its way may follow the new values.
    engine.client.each("restore", read)
    return [state[path] for path in engine.state_paths]


def _go_on_from(engine: "Engine", saved: "Saved", state: list[NDArray]) -> None:
    step_count, counts = saved.manifest.step_count, saved.manifest.trainer_steps
    # Under Geo a trainer's own count is its step count, which asynchronous trainers' counts are not.
    comparable = len(counts) == engine.client.trainers and not (engine.geo and max(counts) != step_count)
    paths = set(saved.manifest.tables or ())
    tables = frozenset(param for param, array in enumerate(engine.model.params) if array.path in paths)
    engine.begin(step_count, counts[engine.client.rank] if comparable else step_count, state, tables)


def _require_shared(engine: "Engine", file: Path) -> None:
    """Raises, on every trainer, unless all the processes see a file that trainer 0 does."""
    from splitstep._checkpoint import CheckpointError, visible
    from splitstep._shard import saving

    client, shards = engine.client, engine.groups[-1]
    with client.fatal():
        servers = range(0 if client.rank else shards.layout.servers)
        seen = shards.run(dict.fromkeys(servers, partial(saving.sees, file=file)))
        found = {trainer_name(client.rank): visible(file)} | {server_name(s): ok for s, ok in seen.items()}
        blind = client.stage("restore", [name for name, ok in found.items() if not ok], concatenated)
    if blind:
        raise CheckpointError(
            f"{', '.join(blind)} cannot see the folder {file.parent}. Checkpoints need a file system that "
            "every host mounts at the same place."
        )


def _require_match(engine: "Engine", saved: "Saved") -> None:
    for part, arrays in (("params", engine.model.params), ("opt_state", engine.model.opt_state)):
        saved.require(part, [(array.path, array.shape, array.dtype) for array in arrays])
    dtypes = {entry.path: entry.dtype for entry in saved.entries("state")}  # Steps may have changed them.
    saved.require("state", [(e.path, e.shape, dtypes.get(e.path, e.dtype)) for e in _state_entries(engine)])


def _entries(shards: ShardGroup) -> dict[int, "Entry"]:
    from splitstep._checkpoint import Entry

    layout = shards.layout
    return {
        number: Entry(
            layout.model.part(number), array.path, array.shape, array.dtype, len(layout.sources(number))
        )
        for number, array in enumerate(layout.model.arrays)
    }


def _state_entries(engine: "Engine") -> list["Entry"]:
    from splitstep._checkpoint import Entry

    pairs = zip(engine.state_paths, engine.state, strict=True)
    return [Entry("state", path, array.shape, array.dtype) for path, array in pairs]
