"""When a Trainer saves and restores: when asked to, when a save is due, and at SIGTERM.

What the manager knows of the series, it learns in collectives, so that all the trainers decide alike.
"""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from time import monotonic
from typing import TYPE_CHECKING, Any, final

from splitstep._checkpoint import CheckpointReader, Location, copy_extra, locate
from splitstep._cluster.agreement import first_two_distinct
from splitstep._cluster.errors import ViewChanged
from splitstep._cluster.journal import Mark, SeriesPosition
from splitstep._cluster.settings import trainer_name
from splitstep._engine import saving, signals
from splitstep._engine.series import SeriesWriter
from splitstep._engine.starting import start
from splitstep._engine.warm_start import warm_start
from splitstep._spec.messages import CollectiveOp, CollectiveResult
from splitstep._spec.strategies import require_count
from splitstep._spec.warning import warn

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine


@final
@dataclass(frozen=True)
class Checkpoint:
    """Makes a `Trainer` save as it goes, at a clean close and at SIGTERM, and resume from the newest save.

    Args:
        path: The folder for the series of saves, which every host must see, or an `s3://` or `gs://` URL.
        every: How many updates lie between saves, or `None` to save by steps never.
        keep: How many saves to keep, or `None` for all.
        seconds: Also saves when this much time has passed since the last save.
        background: Training waits only for a snapshot, and the writing goes on behind it.
        incremental: Most saves hold only the rows that changed since the one before.

    Example:
        >>> splitstep.Checkpoint("s3://models/run", seconds=600, background=True, incremental=True)
    """

    path: str | os.PathLike[str]
    every: int | None = None
    _: KW_ONLY
    keep: int | None = 3
    seconds: float | None = None
    background: bool = False
    incremental: bool = False

    def __post_init__(self) -> None:
        os.fspath(self.path)
        if self.every is not None:
            require_count("every", self.every, 1)
        if self.keep is not None:
            require_count("keep", self.keep, 1)
        seconds = self.seconds
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds < math.inf):
            raise ValueError(f"seconds must be a positive number, or None, not {seconds!r}.")
        for name in ("background", "incremental"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")

    def _describe(self) -> str:
        """Returns the checkpoint settings, on which all the trainers must agree."""
        ways = ", in the background" * self.background + ", incremental" * self.incremental
        return f"{locate(self.path)}, every {self.every}{ways}"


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
        self._joining_extra: dict[str, Any] | None = None  # While in `join`: as it was at the call.
        self._after_join: tuple[int, dict[str, Any]] | None = None  # Own steps and `extra` at its return.
        self._engine = engine
        self._client = engine.client
        self._options = options = engine.options.checkpoint
        self._series = options and SeriesWriter(locate(options.path), options.keep)
        self._has_values = False  # Whether the model has values that `start` would not give it again.
        self._due_from = 0, monotonic()  # The step and the time from which the next save falls due.
        self._owed = False  # Whether a save fell due while this trainer was writing the one before.
        self._saved_version = 0  # Unlike the step count, it is the same on all trainers under Geo too.
        self._writer: int | None = None  # The trainer that has the series' last snapshot.
        self._unsettled: int | None = None  # The version of a background save whose outcome is not known.
        self._abandon_after: int | None = None  # The step of a `restore`, until a save has followed it.
        self._epoch = -1  # Of the cluster's view in which all the above is known to hold.
        self._replaceable = engine.context.recovery.enabled
        if self._series:
            weakref.finalize(self, self._series.close)

    def open(self) -> None:
        """Gives the model its first values."""
        engine = self._engine
        if self._options and (saved := saving.resume(engine, locate(self._options.path))):
            self._adopt(saved)
        elif engine.options.start_from is not None:
            warm_start(engine, engine.options.start_from)
            self._has_values = True
        else:
            start(engine)
        self._due_from, self._epoch = (self._due_from[0], monotonic()), engine.context.recovery.view.epoch

    def attach(self, extra: dict[str, Any], series: SeriesPosition) -> None:
        """In a replacement, takes up the lost trainer's `extra` and its place in the series."""
        self.extra.update(extra)
        self.committed_extra, self._has_values = self.copy_extra(always=True), True
        self.seed, self._abandon_after = series.seed, series.abandon_after
        self._due_from = series.due_from, monotonic()

    def mark(self, restored: bool = False) -> Mark:
        """Returns the journal's record of the op just performed, which a replacement would need."""
        series = SeriesPosition(self.seed, self._due_from[0], self._abandon_after)
        return Mark(
            self._engine.number, self._engine.position(self.committed_extra) if restored else None, series
        )

    def watch_signals(self) -> None:
        if self._series:
            signals.enlist(self._save_before_stop)

    def close(self) -> None:
        signals.withdraw(self._save_before_stop)
        if self._series:
            self._series.close()

    def copy_extra(self, always: bool = False) -> dict[str, Any]:
        """Copies the user's `extra` as a save would keep it: if `always`, or if this Trainer may need it."""
        if not (self._series or self._replaceable or always):
            return self.committed_extra
        return {} if self.extra == {} else copy_extra(self.extra, self._client.rank)

    def commit_extra(self) -> None:
        """Makes the present value of the user's `extra` the one that checkpoints of this step hold."""
        self.committed_extra, self._joining_extra = self.copy_extra(), None

    def commit_extra_since_join(self) -> None:
        """Commits `extra` if the script has changed it after a `join` that follows the last step.

        That is a record such as the epoch. An earlier change may be for a batch that was drawn and dropped.
        """
        steps, extra = self._after_join or (None, None)
        if steps == self._engine.own_steps and (now := self.copy_extra()) != extra:
            self.committed_extra = now

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Has the saves that others make during a `join` hold `extra` as it is now."""
        self._joining_extra = self.copy_extra()
        try:
            yield
        finally:
            self._joining_extra = None
        self._after_join = self._engine.own_steps, self.copy_extra()

    def save(self, path: str | os.PathLike[str]) -> None:
        self.copy_extra(always=True)  # So that a bad one is this trainer's error alone.
        self._ask(CollectiveOp("save", self._client.model, reduce=first_two_distinct), locate(path))

    def restore(self, path: str | os.PathLike[str]) -> None:
        op = CollectiveOp("restore", self._client.model, reduce=first_two_distinct, overwrites=True)
        self._ask(op, locate(path))

    def after_step(self) -> None:
        """Makes the save that is due, if one is, and comes to those that other trainers are waiting in."""
        engine = self._engine
        op = self._urgent("checkpoint") if self._is_due() else engine.pending
        while op is not None:
            self._ask(op)
            # The slowest trainer held nobody back while it waited there, so this one may be too far on.
            op = engine.pending = None if engine.synchronous else self._client.poll().pending
        if signals.received:
            self.obey_signal()

    def after_callback(self) -> None:
        """Makes a save that fell due in the step before `fit`'s callback, and has waited for it."""
        with self._engine.lock:
            if self._is_due():
                self._engine.check("fit")
                self.after_step()

    def save_last_steps(self) -> None:
        """At a clean close, when all trainers are idle: saves the series unless it is up to date."""
        if self._series and (self._replaceable or self._version != self._saved_version):
            self._ask(self._urgent("last checkpoint"))

    def obey_signal(self) -> None:
        if signals.received:
            self._ask(self._urgent("stop"))

    def attend(self, result: CollectiveResult) -> None:
        """Takes part in another trainer's op. An error that did not fail the job is for those who asked."""
        try:
            self._client.take_part(
                result.op, partial(self._perform, result.op.kind, result.value), self._mark(result.op)
            )
        except Exception:
            self._engine.check()
            if result.op.kind == "stop":
                raise

    @property
    def _version(self) -> int:
        return self._engine.groups[-1].version

    @property
    def _settled_extra(self) -> dict[str, Any]:
        return self.committed_extra if self._joining_extra is None else self._joining_extra

    def _is_due(self) -> bool:
        if self._options is None or self._series is None:
            return False
        if self._engine.callback and self._engine.callback.is_due():  # Else a job that resumed would miss it.
            return False
        every, seconds, (step, since) = self._options.every, self._options.seconds, self._due_from
        return (
            (every is not None and self._engine.step_count // every > step // every)
            or (seconds is not None and monotonic() - since >= seconds)
            or (self._owed and not self._series.busy)
        )

    def _urgent(self, kind: str) -> CollectiveOp:
        return CollectiveOp(kind, self._client.model, urgent=True, reduce=any)

    def _ask(self, op: CollectiveOp, path: Location | None = None) -> None:
        client = self._client
        with self._engine.tracer.span("waiting", op.kind):
            if op.model == client.model:
                client.together(op, path, partial(self._perform, op.kind), self._mark(op))
            else:
                client.attend(CollectiveResult(op, client.meet(op, path, client.timeout)))

    def _mark(self, op: CollectiveOp) -> Callable[[], Mark]:
        return partial(self.mark, restored=op.overwrites)

    def _perform(self, kind: str, paths: list[tuple[int, Location]]) -> None:
        engine = self._engine
        with engine.tracer.span("transfer", kind):
            self._forget_saves_after_loss()
            if kind == "checkpoint":
                self._save_when_due()
            elif kind == "last checkpoint":
                with self._after_background():
                    if self._version != self._saved_version:
                        self._save_to_series()
            elif kind == "stop":
                signals.save_and_stop(engine.context)
            elif kind == "save":
                path, extra = _one_path(kind, paths), self._settled_extra
                with contextlib.suppress(TypeError):  # A trainer that has joined was not asked.
                    extra = self.copy_extra(always=True)
                with self._after_background():
                    saving.save(engine, extra, self.seed, path)
            else:
                self._restore(_one_path(kind, paths))

    def _forget_saves_after_loss(self) -> None:
        """Makes the next save a full one that is never skipped, if a lost process may have broken one off."""
        if self._epoch == (epoch := self._engine.context.recovery.view.epoch):
            return
        self._epoch, self._saved_version = epoch, -1
        self._writer, self._unsettled, self._owed = None, None, False
        if self._series:
            self._client.each("checkpoint", self._series.wait_out_loss)

    def _restore(self, path: Location) -> None:
        engine = self._engine
        if failure := self._settle():
            raise failure
        has_values = self._has_values or engine.step_count or not engine.frontend.can_start_again
        read = saving.restore if self._client.stage("restore", has_values) else saving.restore_at_start
        self._writer = None
        engine.refresh()  # No commit that is still on its way may follow the new values.
        saved = read(engine, path)
        self._adopt(saved)
        self._abandon_after = saved.manifest.step_count

    def _save_when_due(self) -> None:
        """Saves, unless the last save is still being written. Then the next is made once that is done."""
        assert self._options and self._series
        step, busy = self._engine.step_count, self._series.busy
        try:
            if self._unsettled is not None and self._client.stage("checkpoint", busy):
                self._owed = self._owed or busy
                return
            self._owed = False
            with self._after_background():
                step = self._save_to_series(self._options.background)
        finally:  # A save that fails is not tried again at every step.
            self._due_from = step, monotonic()

    def _save_before_stop(self) -> None:
        self._forget_saves_after_loss()  # The op may be another Trainer's.
        if (failure := self._settle()) and self._client.rank == 0:
            warn(f"A background save failed: {failure}")
        self._save_to_series()

    def _save_to_series(self, background: bool = False) -> int:
        """Adds a save to the series, and returns its step count. No background save may be under way."""
        assert self._options and self._series
        engine, series, rank = self._engine, self._series, self._client.rank
        track = self._options.incremental and engine.geo is None
        follows, self._writer = self._writer == rank, None
        add = series.add
        if background:  # Were the Trainer dropped meanwhile, its servers would drop the model.
            add = partial(series.add_in_background, owner=engine.context.participants.get(engine.number))
        then = partial(add, incremental=track and follows, abandon_after=self._abandon_after)
        self._writer, step = saving.snapshot(engine, self._settled_extra, self.seed, then, track)
        if background:
            self._unsettled = self._version
        else:
            self._saved_version, self._abandon_after = self._version, None
        return step

    def _settle(self) -> Exception | None:
        """Waits for the background save, if there is one. Returns its error to every trainer."""
        if self._unsettled is None:
            return None
        assert self._series and self._writer is not None
        try:
            self._client.one("checkpoint", self._series.wait, by=self._writer)
        except Exception as error:
            self._unsettled = None
            if isinstance(error, ViewChanged) or not self._engine.usable:
                raise
            return error
        self._saved_version, self._unsettled, self._abandon_after = self._unsettled, None, None
        return None

    @contextlib.contextmanager
    def _after_background(self) -> Iterator[None]:
        """Runs a save once the background one has ended. If that failed, its error is raised afterwards."""
        failure = self._settle()
        try:
            yield
        except Exception as error:
            if failure:
                error.add_note(f"The background save before it failed too: {failure}")
            raise
        if failure:
            raise failure

    def _adopt(self, saved: CheckpointReader) -> None:
        manifest, rank = saved.manifest, self._client.rank
        self.seed, self._has_values, self._owed = manifest.seed, True, False
        self._due_from, self._saved_version = (manifest.step_count, monotonic()), self._version
        # In place, since the user may hold the dict. A trainer that the saved job lacked gets the first's.
        self.extra.clear()
        self.extra.update(manifest.extra[rank if rank < len(manifest.extra) else 0] if manifest.extra else {})
        self.committed_extra, self._joining_extra, self._after_join = self.copy_extra(always=True), None, None


def _one_path(kind: str, paths: list[tuple[int, Location]]) -> Location:
    (first, path), *others = paths
    for rank, other in others:
        raise ValueError(
            f"All trainers must {kind} the same path, but {trainer_name(first)} gave {path} and "
            f"{trainer_name(rank)} gave {other}."
        )
    return path
