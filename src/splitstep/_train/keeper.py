"""When a Trainer saves and restores: because it was asked to, because it is due, or because of SIGTERM."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from splitstep._cluster.roll_call import Act, Outcome
from splitstep._cluster.settings import trainer_name
from splitstep._train import preemption, saving
from splitstep._train.checkpoint import Checkpoint
from splitstep._train.engine import Engine
from splitstep._train.starting import start

if TYPE_CHECKING:
    from splitstep._checkpoint import Saved

KINDS = ("save", "restore", "checkpoint", "stop")


class Keeper:
    """Holds the user's `extra`, and as `settled` what it was for the last step that was applied.

    A peer can call for a save at any time, when the user may already have moved `extra` on to the next batch.
    """

    def __init__(self, engine: Engine, checkpoint: Checkpoint | None) -> None:
        self.seed = engine.setup.seed
        self.extra: dict[str, Any] = {}
        self.settled: dict[str, Any] = {}
        self._engine = engine
        self._seat = engine.seat
        self._checkpoint = checkpoint
        self._saved_at = 0
        self._restored = False
        self._root = checkpoint and locate(checkpoint.path)

    def open(self) -> None:
        """Gives the model its first values."""
        if self._root and (saved := saving.resume(self._engine, self._root)):
            self._adopt(saved)
        else:
            start(self._engine)
        if self._root:
            preemption.enlist(self._save_to_series)

    def close(self) -> None:
        preemption.withdraw(self._save_to_series)

    def snapshot(self) -> dict[str, Any]:
        """What `settled` is to become. Only a Trainer that saves by itself pays for the copy."""
        return self._copy_extra() if self._root else self.settled

    def ask(self, kind: str, path: str | os.PathLike[str]) -> None:
        """The user's own "save" or "restore"."""
        if kind == "save":
            self._copy_extra()  # So that a bad one is this trainer's error alone.
        self._perform(kind, self._seat.meet(self._seat.act(kind), locate(path)))

    def after_step(self) -> None:
        act = self._engine.summons(expected=self._root is not None)
        if (
            self._checkpoint
            and self._engine.step_count // self._checkpoint.every > self._saved_at // self._checkpoint.every
        ):
            act = self._seat.act("checkpoint", urgent=True)
        while act is not None:
            self._call(act)
            act = self._engine.next_summons()
        self.obey_signal()

    def obey_signal(self) -> None:
        if preemption.requested():
            self._call(self._seat.act("stop", urgent=True))

    def attend(self, outcome: Outcome) -> None:
        """An error that did not fail the job is for those who asked."""
        try:
            self._perform(outcome.act.kind, outcome.tally)
        except Exception:
            self._seat.check()
            if outcome.act.kind == "stop":
                raise

    def _call(self, act: Act) -> None:
        tally = self._seat.meet(act)
        if act.owner == self._seat.owner:
            self._perform(act.kind, tally)
        elif act.owner is not None:
            self._seat.session.attendants[act.owner](Outcome(act, tally))

    def _perform(self, kind: str, paths: list[Path | None]) -> None:
        with self._seat.meter.timing("transfer", kind):
            if kind == "checkpoint":
                self._save_to_series()
            elif kind == "stop":
                preemption.save_and_stop(self._seat.session)
            elif kind == "save":
                path, extra = _one_path(kind, paths), self.settled
                with contextlib.suppress(TypeError):  # A trainer that has joined was not asked.
                    extra = self._copy_extra()
                saving.save(self._engine, extra, self.seed, lambda _: path)
            elif self._restored or any(self._seat.follow_up(kind, self._engine.step_count)):
                self._adopt(saving.restore(self._engine, _one_path(kind, paths)))
            else:
                self._adopt(saving.restore_at_start(self._engine, _one_path(kind, paths)))

    def _save_to_series(self) -> None:
        from splitstep._checkpoint import prune, step_path

        assert self._checkpoint and self._root
        root, keep = self._root, self._checkpoint.keep
        self._saved_at = self._engine.step_count  # A save that fails is not tried again at every step.
        step = self._saved_at = saving.save(
            self._engine, self.settled, self.seed, lambda step: step_path(root, step)
        )
        self._seat.one("checkpoint", lambda: prune(root, keep, upto=step))

    def _adopt(self, saved: "Saved") -> None:
        manifest, index = saved.manifest, self._seat.index
        self.seed, self._saved_at, self._restored = manifest.seed, manifest.step_count, True
        # In place, since the user may hold the dict. A trainer that the saved job lacked gets the first's.
        self.extra.clear()
        self.extra.update(
            manifest.extra[index if index < len(manifest.extra) else 0] if manifest.extra else {}
        )
        self.settled = self._copy_extra()

    def _copy_extra(self) -> dict[str, Any]:
        from splitstep._checkpoint.manifest import copy_extra

        return copy_extra(self.extra, self._seat.index)


def locate(path: str | os.PathLike[str]) -> Path:
    from splitstep._checkpoint import folders

    return folders.locate(path)


def _one_path(kind: str, paths: list[Path | None]) -> Path:
    (first, path), *others = [(trainer, path) for trainer, path in enumerate(paths) if path is not None]
    for trainer, other in others:
        if other != path:
            raise ValueError(
                f"All trainers must {kind} the same path, but {trainer_name(first)} gave {path} and "
                f"{trainer_name(trainer)} gave {other}."
            )
    return path
