"""Saving and restoring a job. Every trainer, idle ones too, runs these together, so no update is under way.

A save has two halves. All the trainers stand still for a snapshot. Then one of them, the writer, has it
written, which needs nothing of the others. An error that has changed nothing is raised on all of them, and
the job may go on.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, final

import numpy as np

from splitstep import _checkpoint as ck
from splitstep._checkpoint import CheckpointReader, Entry, Location
from splitstep._cluster.agreement import concatenated, furthest
from splitstep._cluster.errors import ViewChanged
from splitstep._cluster.settings import server_name, trainer_name
from splitstep._engine.starting import start
from splitstep._shard import keyed_saving, saving
from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout
from splitstep._spec.warning import warn

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine

_WARM_START_HINT = "To begin a changed model with these values, make its Trainer with start_from=PATH."
_NO_IDS = np.empty(0, np.int64)


@final
class JobSnapshot:
    """One step of the whole job, held by the shards until it is written or released. Any thread may do that.

    Attributes:
        own: The arrays that the writer holds itself, such as the model's state.
    """

    def __init__(
        self, engine: "Engine", seed: int, trainers: Sequence[tuple[int, Any, Any]], track: bool
    ) -> None:
        """Holds what a save needs besides the shards' rows.

        `trainers` has each one's count of steps, `extra` and front end's data.
        """
        layout, extras = engine.shards.layout, engine.frontend.snapshot(engine)
        arrays = {("state", path): a for path, a in zip(engine.state_paths, engine.state, strict=True)}
        self.own = {Entry(*name, a.shape, a.dtype): a for name, a in (arrays | dict(extras.arrays)).items()}
        entries = _entries(layout)
        steps, extra, trainer_data = zip(*trainers, strict=True)
        self.manifest = ck.Manifest(
            engine.step_count,
            seed,
            (*entries.values(), *self.own),
            extra,
            steps,
            tuple(engine.model.params[param].path for param in sorted(engine.tables)),
            keyed=engine.shards.run({0: keyed_saving.settings})[0] if engine.model.keyed else {},
            aliases=extras.aliases,
            frontend=extras.data,
            trainer_data=trainer_data if any(trainer_data) else (),
        )
        tasks = {}
        for shard in layout.shards:
            written = {n: entries[n] for n in layout.partitions[shard] if shard in layout.sources(n)}
            tasks[shard] = partial(saving.HeldRows, entries=written, track=track)
        self._finish: Callable[[Any], dict[int, Any]] | None = engine.shards.defer(tasks)

    def write(
        self,
        path: Location,
        base: CheckpointReader | None = None,
        before: Mapping[Entry, NDArray] = {},
        background: bool = False,
    ) -> tuple[ck.PendingCheckpoint, ck.Contents]:
        """Does all of a save but its commit.

        With `base`, the checkpoint of the last tracked snapshot, it leaves out what has not changed since.
        `before` is that snapshot's `own`.
        """
        assert self._finish is not None
        pending = ck.begin(path)
        try:
            finish, self._finish = self._finish, None
            results = list(finish(saving.WriteOrder(pending, base is not None, background)).values())
            groups = [
                ck.RowGroup(0, {entry: entry.empty(0)}, _NO_IDS, incremental=True)
                if base and entry.part == "state" and before.get(entry) is array
                else ck.RowGroup(0, {entry: array})
                for entry, array in self.own.items()
            ]
            return pending, ck.prepare(pending, self.manifest, [*results, ck.write(pending, groups)], base)
        except BaseException:
            ck.discard(pending)
            raise

    def release(self) -> None:
        """Lets the shards drop the snapshot, unless they have been told to write it."""
        if self._finish is not None:
            finish, self._finish = self._finish, None
            with contextlib.suppress(Exception):  # The caller has a better error to report.
                finish(None)


def snapshot(
    engine: "Engine",
    extra: dict[str, Any],
    seed: int,
    then: Callable[[JobSnapshot], None],
    track: bool = False,
) -> tuple[int, int]:
    """Takes a snapshot, and calls `then` with it on the writer. Returns the writer and the step count."""
    client, frontend = engine.client, engine.frontend
    with client.fatal():
        engine.hand_over()
        # Where trainers have optimizers of their own, that of the one furthest ahead is kept.
        lead = -1 if frontend.behind else engine.own_steps if engine.geo else 0
        writer = client.stage("save", lead, furthest)
        trainers = client.stage("save", (engine.own_steps, extra, frontend.trainer_data()), list, root=writer)
        engine.catch_up()

    def take() -> int:
        then(JobSnapshot(engine, seed, trainers, track))
        return engine.step_count

    return writer, client.one("save", take, by=writer)


def save(engine: "Engine", extra: dict[str, Any], seed: int, path: Location) -> None:
    """Writes a checkpoint that stands alone, and returns when it is durable."""

    def write(held: JobSnapshot) -> None:
        try:
            ck.commit(*held.write(path))
        finally:
            held.release()

    snapshot(engine, extra, seed, write)


def restore(engine: "Engine", path: Location) -> CheckpointReader:
    """Restores the job from a checkpoint.

    Checks every byte before it overwrites any. The servers share that work, or else the trainers.
    """
    client, shards = engine.client, engine.groups[-1]
    saved, servers = _open(engine, path), shards.layout.servers

    def verify() -> None:
        if not servers:
            saved.verify(client.rank, client.trainers)
        elif client.rank == 0:
            task = partial(saving.verify, saved=saved, shares=servers)
            shards.query({server: partial(task, share=server) for server in range(servers)})

    client.each("restore", verify)
    with engine.changing():
        _go_on_from(engine, saved, _read(engine, saved))
    return saved


def restore_at_start(engine: "Engine", path: Location) -> CheckpointReader:
    """Restores before any update: it reads once, and if that breaks off makes the start values again."""
    saved = _open(engine, path)
    try:
        state = _read(engine, saved)
    except BaseException as error:
        if engine.usable and not isinstance(error, ViewChanged):
            with engine.changing():
                start(engine)
        raise
    with engine.changing():
        _go_on_from(engine, saved, state)
    return saved


def resume(engine: "Engine", root: Location) -> CheckpointReader | None:
    """Restores the newest sound checkpoint of a series, if it has any."""
    client = engine.client
    token = client.one("resume", lambda: ck.mark(root))
    try:
        require_shared(engine, token)
    finally:
        if client.rank == 0:
            ck.unmark(token)
    folders = client.one("resume", lambda: ck.list_series(root))
    for folder in folders:
        try:
            saved = _open(engine, folder)
            state = _read(engine, saved)
        except ck.DamagedError as error:
            if folder == folders[-1]:
                error.add_note(
                    f"No checkpoint in {root} is sound. Remove the folder to start from the beginning."
                )
                raise
            if client.rank == 0:
                warn(f"{error}\nResuming from the checkpoint before it.")
            continue
        if saved.contents.nan and client.rank == 0:
            clean = ck.newest_without_nan(folders)
            advice = f" The newest checkpoint with none is {clean}: go back with restore()." if clean else ""
            warn(f"Resuming from {folder}, which has NaN in its params.{advice}")
        with engine.changing():
            _go_on_from(engine, saved, state)
        return saved
    return None


def require_shared(engine: "Engine", file: Location) -> None:
    """Raises, on every trainer, unless all the processes see a file that trainer 0 does."""
    client, shards = engine.client, engine.groups[-1]
    with client.fatal():
        servers = range(0 if client.rank else shards.layout.servers)
        seen = shards.run(dict.fromkeys(servers, partial(saving.sees, file=file)))
        found = {trainer_name(client.rank): ck.visible(file)} | {server_name(s): ok for s, ok in seen.items()}
        blind = client.stage("restore", [name for name, ok in found.items() if not ok], concatenated)
    if blind:
        need = (
            "Checkpoints need a file system that every host mounts at the same place, or an object store."
            if file.has_folders
            else "Every process needs the object store's address and credentials in its environment."
        )
        raise ck.CheckpointError(f"{', '.join(blind)} cannot see the folder {file.parent}. {need}")


def _open(engine: "Engine", path: Location) -> CheckpointReader:
    def check() -> CheckpointReader:
        saved = ck.open_checkpoint(path)
        _require_match(engine, saved)
        return saved

    saved = engine.client.one("restore", check)
    require_shared(engine, saved.path / ck.FILE_NAME)
    return saved


def _require_match(engine: "Engine", saved: CheckpointReader) -> None:
    dtypes = {entry.path: entry.dtype for entry in saved.entries("state")}  # Steps may have changed them.
    state = zip(engine.state_paths, engine.state, strict=True)
    wanted = [
        *(
            (entry.part, entry.path, entry.named_shape, entry.dtype)
            for entry in _entries(engine.shards.layout).values()
        ),
        *(("state", path, a.shape, dtypes.get(path, a.dtype)) for path, a in state),
        *engine.frontend.expects(saved),
    ]
    for part in ("params", "opt_state", "state"):
        saved.require(part, [array[1:] for array in wanted if array[0] == part], _WARM_START_HINT)


def _read(engine: "Engine", saved: CheckpointReader) -> list[NDArray]:
    """Overwrites the shards, and returns the model's state."""
    model, state = engine.model, dict[str, NDArray]()

    def read() -> None:
        for shards in engine.groups:
            tasks = {}
            for shard in shards.mine:
                names = {n: (model.part(n), model.arrays[n].path) for n in shards.partitions(shard)}
                tasks[shard] = partial(saving.restore, saved=saved, names=names, lag=engine.geo is None)
            shards.run(tasks)
        state.update(saved.read("state"))

    engine.client.each("restore", read)
    engine.client.each("restore", lambda: engine.frontend.load(saved))
    return [state[path] for path in engine.state_paths]


def _go_on_from(engine: "Engine", saved: CheckpointReader, state: list[NDArray]) -> None:
    step_count, counts = saved.manifest.step_count, saved.manifest.trainer_steps
    # Under Geo a trainer's own count is its step count, which asynchronous trainers' counts are not.
    comparable = len(counts) == engine.client.trainers and not (engine.geo and max(counts) != step_count)
    paths = set(saved.manifest.tables or ())
    tables = frozenset(param for param, array in enumerate(engine.model.params) if array.path in paths)
    engine.begin(step_count, counts[engine.client.rank] if comparable else step_count, state, tables)


def _entries(layout: Layout) -> dict[int, Entry]:
    model = layout.model
    return {
        number: Entry(
            model.part(number),
            array.path,
            array.shape,
            array.dtype,
            len(layout.sources(number)),
            number in model.keyed_by,
        )
        for number, array in enumerate(model.arrays)
    }
