"""When a Trainer saves and restores: when asked to, when a save is due, and at SIGTERM."""

import contextlib
import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from splitstep._cluster.agreement import first_two_distinct
from splitstep._cluster.settings import trainer_name
from splitstep._engine import saving, signals
from splitstep._engine.starting import start
from splitstep._spec.messages import CollectiveOp, CollectiveResult
from splitstep._spec.strategies import require_count

if TYPE_CHECKING:  # TensorStore loads only when a job saves.
    from splitstep._checkpoint import Saved
    from splitstep._engine.engine import Engine


@final
@dataclass(frozen=True)
class Checkpoint:
    """Makes a `Trainer` save as it goes, at a clean close and at SIGTERM, and resume from the newest save.

    Args:
        path: The folder for the series of saves. Every host must see it.
        every: How many updates lie between saves, or `None` to save by steps never.
        keep: How many saves to keep, or `None` for all.
    """

    path: str | os.PathLike[str]
    every: int | None = None
    _: KW_ONLY
    keep: int | None = 3

    def __post_init__(self) -> None:
        os.fspath(self.path)
        if self.every is not None:
            require_count("every", self.every, 1)
        if self.keep is not None:
            require_count("keep", self.keep, 1)

    def _describe(self) -> str:
        """What all the trainers must agree on."""
        return f"{_locate(self.path)}, every {self.every}"


class CheckpointManager:
    """Decides when one model is saved or restored, and has all the trainers do it together.

    Attributes:
        extra: The user's own dict.
        committed_extra: What `extra` was for the last step that was committed. Another trainer can call
            for a save at any time, when the user may already have moved `extra` on to the next batch.
    """

    def __init__(self, engine: "Engine") -> None:
        self.seed = int(engine.options.seed)
        self.extra: dict[str, Any] = {}
        self.committed_extra: dict[str, Any] = {}
        self._engine = engine
        self._client = engine.client
        self._series = engine.options.checkpoint
        self._root = self._series and _locate(self._series.path)
        self._saved_step = 0
        self._saved_version = 0  # Unlike the step count, it is the same on all trainers under Geo too.
        self._restored = False

    def open(self) -> None:
        """Gives the model its first values."""
        if self._root and (saved := saving.resume(self._engine, self._root)):
            self._adopt(saved)
        else:
            start(self._engine)
        if self._root:
            signals.enlist(self._save_to_series)

    def close(self) -> None:
        signals.withdraw(self._save_to_series)

    def copy_extra(self, always: bool = False) -> dict[str, Any]:
        """`extra` as a save would keep it. Unless `always`, only a Trainer with a series copies it."""
        if not (self._root or always):
            return self.committed_extra
        if self.extra == {}:
            return {}
        from splitstep._checkpoint.manifest import copy_extra

        return copy_extra(self.extra, self._client.rank)

    def save(self, path: str | os.PathLike[str]) -> None:
        self.copy_extra(always=True)  # So that a bad one is this trainer's error alone.
        self._ask(CollectiveOp("save", self._client.model, reduce=first_two_distinct), _locate(path))

    def restore(self, path: str | os.PathLike[str]) -> None:
        self._ask(CollectiveOp("restore", self._client.model, reduce=first_two_distinct), _locate(path))

    def after_step(self) -> None:
        """Makes the save that is due, if one is, and comes to those that other trainers are waiting in."""
        engine, every = self._engine, self._series and self._series.every
        op = engine.pending
        if every and engine.step_count // every > self._saved_step // every:
            op = self._urgent("checkpoint")
        while op is not None:
            self._ask(op)
            # The slowest trainer held nobody back while it waited there, so this one may be too far on.
            op = engine.pending = None if engine.synchronous else self._client.poll().pending
        if signals.received:
            self.obey_signal()

    def save_last_steps(self) -> None:
        """At a clean close, when all trainers are idle: saves the series unless it is up to date."""
        if self._root and self._engine.groups[-1].version != self._saved_version:
            self._ask(self._urgent("checkpoint"))

    def obey_signal(self) -> None:
        if signals.received:
            self._ask(self._urgent("stop"))

    def attend(self, result: CollectiveResult) -> None:
        """Takes part in another trainer's op. An error that did not fail the job is for those who asked."""
        try:
            self._perform(result.op.kind, result.value)
        except Exception:
            self._engine.check()
            if result.op.kind == "stop":
                raise

    def _urgent(self, kind: str) -> CollectiveOp:
        return CollectiveOp(kind, self._client.model, urgent=True, reduce=any)

    def _ask(self, op: CollectiveOp, path: Path | None = None) -> None:
        with self._engine.tracer.span("waiting", op.kind):
            value = self._client.meet(op, path, self._client.timeout)
        if op.model == self._client.model:
            self._perform(op.kind, value)
        else:
            self._client.attend(CollectiveResult(op, value))

    def _perform(self, kind: str, paths: list[tuple[int, Path]]) -> None:
        engine = self._engine
        with engine.tracer.span("transfer", kind):
            if kind == "checkpoint":
                self._save_to_series()
            elif kind == "stop":
                signals.save_and_stop(engine.context)
            elif kind == "save":
                path, extra = _one_path(kind, paths), self.committed_extra
                with contextlib.suppress(TypeError):  # A trainer that has joined was not asked.
                    extra = self.copy_extra(always=True)
                saving.save(engine, extra, self.seed, lambda _: path)
            elif self._client.stage(
                kind, self._restored or engine.step_count or not engine.frontend.can_start_again
            ):
                self._adopt(saving.restore(engine, _one_path(kind, paths)))
            else:
                self._adopt(saving.restore_at_start(engine, _one_path(kind, paths)))

    def _save_to_series(self) -> None:
        from splitstep._checkpoint import prune, step_path

        assert self._series and self._root
        engine, root, keep = self._engine, self._root, self._series.keep
        self._saved_step = engine.step_count  # A save that fails is not tried again at every step.
        step = saving.save(engine, self.committed_extra, self.seed, lambda step: step_path(root, step))
        self._saved_step, self._saved_version = step, engine.groups[-1].version
        self._client.one("checkpoint", lambda: prune(root, keep, upto=step))

    def _adopt(self, saved: "Saved") -> None:
        manifest, rank = saved.manifest, self._client.rank
        self.seed, self._restored = manifest.seed, True
        self._saved_step, self._saved_version = manifest.step_count, self._engine.groups[-1].version
        # In place, since the user may hold the dict. A trainer that the saved job lacked gets the first's.
        self.extra.clear()
        self.extra.update(manifest.extra[rank if rank < len(manifest.extra) else 0] if manifest.extra else {})
        self.committed_extra = self.copy_extra(always=True)


def _locate(path: str | os.PathLike[str]) -> Path:
    from splitstep._checkpoint import folders

    return folders.locate(path)


def _one_path(kind: str, paths: list[tuple[int, Path]]) -> Path:
    (first, path), *others = paths
    for rank, other in others:
        raise ValueError(
            f"All trainers must {kind} the same path, but {trainer_name(first)} gave {path} and "
            f"{trainer_name(rank)} gave {other}."
        )
    return path
