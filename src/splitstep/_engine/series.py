"""Adds snapshots to a series of checkpoints: in full or as changes, at once or behind the training."""

import contextlib
import threading
from collections.abc import Mapping
from typing import final

from splitstep import _checkpoint as ck
from splitstep._checkpoint import CheckpointReader, Entry, Location
from splitstep._cluster.errors import ViewChanged
from splitstep._engine.saving import JobSnapshot
from splitstep._spec.arrays import NDArray
from splitstep._spec.warning import warn

MOST_LINKS = 8  # A full checkpoint and the incremental ones that build on it.


@final
class SeriesWriter:
    """One trainer's writing of a series. It has at most one save under way."""

    def __init__(self, root: Location, keep: int | None) -> None:
        self._root = root
        self._keep = keep
        self._clean = False  # Whether the series is known to hold no remains of a save.
        self._last: tuple[Location, str, Mapping[Entry, NDArray]] | None = None  # Folder, group, own arrays.
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None
        self._warned_of: Exception | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def add(
        self, held: JobSnapshot, incremental: bool, abandon_after: int | None, background: bool = False
    ) -> None:
        """Writes a snapshot and prunes the series.

        Args:
            incremental: Whether the snapshot knows the changes since the last one that was added here.
            abandon_after: The step that the job has gone back to. Later checkpoints are set aside.
        """
        root, step = self._root, held.manifest.step_count
        path, clean = ck.step_path(root, step), self._clean
        last, self._last, self._clean = self._last, None, False
        try:
            if not clean:  # Remains may take the very room that this save needs.
                ck.prune(root, None)
            roll_back = None if abandon_after is None else ck.RollBack(root, abandon_after, path)
            base = _base(*last[:2], step) if incremental and last else None
            pending, contents = held.write(path, base, last[2] if last else {}, background)
        finally:
            held.release()
        if roll_back:
            roll_back.before_commit()
        ck.commit(pending, contents)
        self._last = path, contents.group, {e: a for e, a in held.own.items() if e.part == "state"}
        if roll_back:
            roll_back.after_commit()
        if self._keep is not None or not clean:  # A failed save's writers may have gone on since it ended.
            ck.prune(root, self._keep, upto=step)
        self._clean = True

    def add_in_background(
        self, held: JobSnapshot, incremental: bool, abandon_after: int | None, owner: object
    ) -> None:
        """Starts `add` on a thread, which keeps `owner` alive. Call `wait` before the next save."""

        def add(owner: object) -> None:
            try:
                self.add(held, incremental, abandon_after, background=True)
            except Exception as error:
                error.add_note(f"That was the background save of step {held.manifest.step_count}.")
                self._failure = error

        # It is no daemon, so that a script's end does not cut a save short.
        thread = threading.Thread(target=add, args=(owner,), name="splitstep-save", daemon=False)
        thread.start()
        self._thread = thread

    def wait(self) -> None:
        """Waits for the background save, and raises its error if no call has."""
        self._join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def wait_out_loss(self) -> None:
        """Waits for the background save. That the loss of a process has broken it off is no error."""
        with contextlib.suppress(ViewChanged):
            self.wait()
        self._clean = False  # Another trainer may have been writing.

    def close(self) -> None:
        """Waits for the background save, and warns of its error, which no call may be left to raise."""
        self._join()
        if self._failure not in (None, self._warned_of):
            self._warned_of = self._failure
            warn(f"A background save failed: {self._failure}")

    def _join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()


def _base(folder: Location, group: str, step: int) -> CheckpointReader | None:
    """Returns the last save, if the one of `step` should hold only the changes since."""
    with contextlib.suppress(ck.DamagedError, ck.MissingError, ck.ReplacedError):
        base = ck.open_checkpoint(folder)
        *changes, full = (link.contents.nbytes for link in base.chain.links)
        short = len(changes) + 1 < MOST_LINKS and sum(changes) < full
        if short and base.contents.group == group and base.manifest.step_count < step:
            base.chain.check_sizes()
            return base
    return None
