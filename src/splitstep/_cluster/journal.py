"""What a replacement needs of its trainer's past: where it stood, and the results of its collective calls.

A replacement runs the script from the top, so it repeats calls that the other trainers have long finished.
Those are answered from the journal. It keeps the calls before a model's first step, which every script makes
again, and those since the last step, which the script may or may not reach. A call is known by its *site*,
the user's lines that led to it. A PyTorch replacement repeats its last step, so the calls within that are
kept too.
"""

import os
import sys
import zlib
from copy import copy
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal, NamedTuple

from splitstep._spec.messages import CollectiveOp

MOST_ENTRIES = 10_000  # Past this many calls with no step between them, the earlier ones are forgotten.
_OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep

# What a trainer does next, as far as is known. Within `fit` it is "either" until the next batch is drawn.
Upcoming = Literal["step", "join", "either"] | None


class FinishedCall(NamedTuple):
    """A collective call that has returned."""

    site: int
    op: CollectiveOp
    result: Any


class CallbackPosition(NamedTuple):
    """Where the callback of a `fit` stands."""

    site: int | None  # Of the `fit`.
    last_step: int
    phase: Literal["running", "ended"] | None  # Of a call since the trainer's last step.


class Position(NamedTuple):
    """Where a trainer's script stands in one model's training."""

    extra: dict[str, Any]
    own_steps: int
    frontend: Any  # Plain data.
    callback: CallbackPosition | None
    repeats: int = 0  # How many of its last commits a replacement comes to again, and skips.


class SeriesPosition(NamedTuple):
    """What a trainer knows from the saves and restores so far."""

    seed: int
    due_from: int
    abandon_after: int | None


class Mark(NamedTuple):
    """A change of what the journal knows of one model. What is `None` stays as it was."""

    model: int
    position: Position | None = None
    series: SeriesPosition | None = None
    is_step: bool = False  # Whether the script will go on from here, and so not repeat the calls before.
    upcoming: Upcoming = None


class Note(NamedTuple):
    """What to put in a trainer's journal if the op that it has come for is carried out."""

    site: int | None = None
    mark: Mark | None = None
    # A replacement may have skipped a join to make this step, or may be repeating this join.
    doubtful: bool = False
    ends_with: CollectiveOp | None = None  # The last stage of a call of which this op is only the first.


@dataclass
class Journal:
    """One trainer's past. The coordinator writes it, and a replacement reads a copy."""

    prologue: list[FinishedCall] = field(default_factory=list)
    recent: list[FinishedCall] = field(default_factory=list)
    repeated: list[list[FinishedCall]] = field(default_factory=list)  # Before each commit that is skipped.
    positions: dict[int, Position] = field(default_factory=dict)  # By model.
    series: dict[int, SeriesPosition] = field(default_factory=dict)
    stepped: set[int] = field(default_factory=set)
    joins: set[int] = field(default_factory=set)  # The sites of those that have returned.
    upcoming: Upcoming = None

    def write(self, note: Note, op: CollectiveOp, result: Any) -> None:
        if note.mark is not None:
            self._mark(note.mark)
        if note.site is None or note.ends_with is not None:
            return
        self.recent.append(FinishedCall(note.site, op, result))
        del self.recent[:-MOST_ENTRIES]
        if op.kind == "join":
            self.joins.add(note.site)
            self.upcoming = None

    def forget(self, site: int | None, op: CollectiveOp) -> bool:
        """Removes a call from those that a replacement would replay first, and says whether it was there."""
        before, self.prologue = self.prologue, [entry for entry in self.prologue if entry[:2] != (site, op)]
        return len(before) != len(self.prologue)

    def copy(self) -> "Journal":
        return Journal(**{name: copy(value) for name, value in vars(self).items()})

    def _mark(self, mark: Mark) -> None:
        if mark.position is not None:
            self.positions[mark.model], repeats = mark.position, mark.position.repeats
            del self.repeated[max(0, repeats - mark.is_step) :]
            if repeats and mark.is_step:
                self.repeated.append(self.recent)
        if mark.series is not None:
            self.series[mark.model] = mark.series
        if mark.is_step:
            self.prologue += [] if mark.model in self.stepped else self.recent
            self.stepped.add(mark.model)
            self.recent, self.upcoming = [], mark.upcoming


def call_site() -> int:
    """A checksum of the lines outside this package that are running on this thread, the same on any host."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OWN_FILES):
            lines.append((frame.f_code.co_qualname, frame.f_lineno))
        frame = frame.f_back
    return zlib.crc32(repr(lines).encode())
