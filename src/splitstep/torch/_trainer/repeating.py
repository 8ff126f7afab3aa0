"""How a replacement trainer finds its place in a loop that the script owns.

A step of that loop is several commits, and schedulers step after the last, so no commit marks a point at
which a script can begin. A replacement therefore begins one step early, and repeats the step in which the
lost trainer last committed. The commits that the job has already are skipped, so their numbers do not matter.
At the first, the script's objects are put back as they were. After the last, so are the gradients.
"""

import copy
import pickle
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from splitstep._cluster.errors import out_of_step
from splitstep._engine.engine import Engine
from splitstep._tables.accumulation import Edit
from splitstep._tables.torch_rule import kept_params
from splitstep.torch._trainer.gradients import TableGradients
from splitstep.torch._trainer.snapshots import Snapshots, generator_states, set_generator_states


class _Call(NamedTuple):
    """One commit of a step."""

    optimizer: int | None  # `None` is `backward`.
    shown: frozenset[int]  # The params whose `.grad` stood for a gradient on the shards before it.


@dataclass(frozen=True)
class StepRecord:
    """A trainer's latest step, as far as it has come. It goes with each report."""

    step_count: int  # This and `extra` are from before the step.
    extra: dict[str, Any]
    objects: bytes  # Optimizers, schedulers and generators, at its first commit.
    version: int  # The shards', when this trainer was last up to date.
    calls: tuple[_Call, ...] = ()
    edits: dict[int, list[Edit]] | None = None  # Those that went with the last call.
    caught_up: bytes | None = None  # What the end of a `join` has given it since.


class StepRecorder:
    """Records each step for a replacement, and in a replacement follows the lost trainer's record."""

    def __init__(self, snapshots: Snapshots) -> None:
        self.record: StepRecord | None = None
        self._snapshots = snapshots
        self._ended = True
        self._to_skip: deque[_Call] = deque()

    @property
    def repeating(self) -> bool:
        return bool(self._to_skip)

    @property
    def step_count(self) -> int:
        """While repeating, the count that the lost trainer had at this point."""
        assert self.record is not None
        skipped = self.record.calls[: -len(self._to_skip)]
        return self.record.step_count + sum(call.optimizer == 0 for call in skipped)

    def start(self, engine: Engine) -> None:
        """Begins a record, at a step's first commit or at new values."""
        objects = pickle.dumps((self._snapshots.capture(), generator_states()))
        extra = engine.checkpoints.committed_extra
        self.record, self._ended = StepRecord(engine.step_count, extra, objects, engine.shards.version), True

    def note(self, engine: Engine, optimizer: int | None, ends_step: bool, gradients: TableGradients) -> None:
        """Adds the commit that is about to be made."""
        if self._ended:
            self.start(engine)
        assert self.record is not None
        calls, version = (*self.record.calls, _Call(optimizer, gradients.shown())), engine.shards.version + 1
        self.record = replace(self.record, version=version, calls=calls, edits=gradients.edits)
        self._ended = ends_step

    def note_catch_up(self, engine: Engine, given: bytes | None) -> None:
        assert self.record is not None
        self.record = replace(
            self.record, version=engine.shards.version, caught_up=given or self.record.caught_up
        )

    def attach(self, engine: Engine, record: StepRecord) -> None:
        if record.calls and len(engine.context.recovery.past.stepped) > 1:
            raise out_of_step(engine.context.settings.name, "it cannot repeat a step of several Trainers.")
        self.record, self._to_skip = record, deque(record.calls)
        if record.calls:
            engine.checkpoints.extra = copy.deepcopy(record.extra)
            engine.checkpoints.committed_extra = record.extra
        self._put_back()

    def skip(self, engine: Engine, optimizer: int | None, ends_step: bool, gradients: TableGradients) -> None:
        """Stands for a commit that the lost trainer has made."""
        record = self.record
        assert record is not None
        if len(self._to_skip) == len(record.calls):
            self._put_back()
        call, self._ended = self._to_skip.popleft(), ends_step
        if call.optimizer != optimizer or (ends_step and self._to_skip):
            why = "its calls of backward() and step() differ from the lost trainer's."
            raise out_of_step(engine.context.settings.name, why)
        engine.context.recovery.skip_commit()
        shown = self._to_skip[0].shown if self._to_skip else call.shown
        if optimizer is None and not self._to_skip:
            shown = shown.union(
                *engine.shards.query(dict.fromkeys(engine.layout.shards, kept_params)).values()
            )
        if gradients.shared:
            # A backward pass in which no trainer had any weight is no commit, and leaves its edits waiting.
            waiting = not self._to_skip and engine.shards.version < record.version
            gradients.adopt(shown, dict(record.edits or {}) if waiting else {})

    def _put_back(self) -> None:
        assert self.record is not None
        captured, generators = pickle.loads(self.record.objects)
        self._snapshots.adopt(*captured)
        set_generator_states(generators)
