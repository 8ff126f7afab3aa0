"""How a replacement trainer finds its place in a loop that the script owns.

A step of that loop is several commits, and schedulers step after the last, so a step is over only when the
next has begun. A replacement therefore begins with the step in which the lost trainer last committed, and
skips the commits that the job has already. It reads what the lost trainer read: the params that those commits
overwrote, the same random numbers and the same gradient norms. So what the script makes of its loss, such as
a scheduler's decision, is the same too.
"""

import copy
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from splitstep._cluster.errors import out_of_step
from splitstep._engine.engine import Engine
from splitstep._spec.arrays import Array, Gradients, Rows
from splitstep._spec.layout import Layout
from splitstep._tables.accumulation import Edit
from splitstep._tables.ids import UniqueIds
from splitstep._tables.torch_rule import OptimizerStep, kept_params, overwritten
from splitstep.torch._trainer.gradients import TableGradients
from splitstep.torch._trainer.snapshots import Snapshots, generator_states, set_generator_states

_Generators = dict[str, bytes]


class _Call(NamedTuple):
    """One commit of a step."""

    optimizer: int | None  # `None` is `backward`.
    version: int
    used: frozenset[int]  # The params for which it had a gradient of this trainer's own.
    shown: frozenset[int]  # Those whose `.grad` stood for a gradient on the shards before it.
    summed: frozenset[int]  # Those to which the commit before, if a `backward`, gave one.
    norms: tuple[float, ...]  # Those that the script read of such gradients since the commit before.


@dataclass(frozen=True)
class StepRecord:
    """A trainer's latest step, as far as it has come. It goes with each report."""

    step_count: int  # This, `extra` and `generators` are from before the step.
    extra: dict[str, Any]
    generators: _Generators
    at_forward: _Generators  # As its first training forward began.
    objects: bytes  # Optimizers, schedulers and generators, at its first commit.
    version: int  # The shards', when this trainer was last up to date.
    calls: tuple[_Call, ...] = ()
    edits: dict[int, list[Edit]] | None = None  # Those that went with the last call.
    last_extra: dict[str, Any] | None = None  # As it was at the last call.
    caught_up: bytes | None = None  # What the end of a `join` has given it since.


class StepRecorder:
    """Records each step for a replacement, and in a replacement follows the lost trainer's record.

    Attributes:
        summed: The params to which the last commit, if it was a `backward`, gave a gradient.
    """

    record: StepRecord  # Set by `start` or `attach`.

    def __init__(self, snapshots: Snapshots) -> None:
        self.summed: frozenset[int] = frozenset()
        self._snapshots = snapshots
        self._ended = True
        self._at_last_step = self._at_forward = generator_states()
        self._norms: list[float] = []  # Those read since the last commit.
        self._to_skip: deque[_Call] = deque()
        self._overwritten: dict[int, dict[int, Gradients]] = {}  # By shard and version.

    @property
    def repeating(self) -> bool:
        return bool(self._to_skip)

    @property
    def step_count(self) -> int:
        """While repeating, the count that the lost trainer had at this point."""
        return self.record.step_count + sum(
            call.optimizer == 0 for call in self.record.calls[: self._skipped]
        )

    def start(self, engine: Engine) -> None:
        """Begins a record with no step in it, when the model has been given new values."""
        self._at_last_step = self._at_forward = generator_states()
        self._new_record(engine)

    def begin_step(self) -> None:
        """Hears that a step's first training forward is beginning."""
        if self.repeating:
            set_generator_states(self.record.at_forward)
        self._at_forward = generator_states()

    def note(
        self, engine: Engine, step: OptimizerStep | None, used: frozenset[int], gradients: TableGradients
    ) -> range:
        """Adds the commit that is about to be made. Returns the versions of the step's commits so far."""
        if self._ended:
            self._new_record(engine)
        version = engine.shards.version + 1
        call = _Call(step and step.optimizer, version, used, gradients.shown(), self.summed, (*self._norms,))
        self.record = replace(
            self.record,
            version=version,
            calls=(*self.record.calls, call),
            edits=gradients.edits,
            last_extra=engine.checkpoints.copy_extra(),
        )
        self._end_call(step)
        return range(self.record.calls[0].version, version + 1)

    def note_catch_up(self, engine: Engine, given: bytes | None) -> None:
        self.record = replace(
            self.record, version=engine.shards.version, caught_up=given or self.record.caught_up
        )

    def attach(self, engine: Engine, record: StepRecord) -> None:
        """Makes a replacement's objects what they were before the step of `record`."""
        if record.calls and len(engine.context.recovery.past.stepped) > 1:
            raise out_of_step(engine.context.settings.name, "it cannot repeat a step of several Trainers.")
        self.record, self._to_skip = record, deque(record.calls)
        if record.calls:
            engine.checkpoints.extra = copy.deepcopy(record.extra)
            engine.checkpoints.committed_extra = record.extra
            self._overwritten = engine.shards.query(dict.fromkeys(engine.layout.shards, overwritten))
        self._put_back()
        set_generator_states(record.generators)
        self._at_last_step = record.generators

    def rewind(self, engine: Engine, pulled: dict[int, Array], ids: UniqueIds) -> None:
        """Undoes, in values that have just been pulled, the commits that are yet to be skipped."""
        for call in reversed(self._to_skip):
            for shard, by_version in self._overwritten.items() if call.optimizer is not None else ():
                _overlay(pulled, ids, shard, by_version.get(call.version, {}), engine.layout)

    def norm(self, compute: Callable[[], float]) -> float:
        """A gradient's norm, which in a step that is being repeated is the one that the lost trainer read."""
        known, index = self._to_skip[0].norms if self._to_skip else (), len(self._norms)
        self._norms.append(known[index] if index < len(known) else compute())
        return self._norms[-1]

    def skip(
        self, engine: Engine, step: OptimizerStep | None, used: frozenset[int], gradients: TableGradients
    ) -> None:
        """Stands for a commit that the lost trainer has made."""
        record = self.record
        if not self._skipped:
            self._put_back()
        call = self._to_skip.popleft()
        self._end_call(step)
        if (call.optimizer, call.used) != (step and step.optimizer, used) or (self._ended and self._to_skip):
            why = "its calls of backward() and step() differ from the lost trainer's."
            raise out_of_step(engine.context.settings.name, why)
        engine.context.recovery.skip_commit()
        if not self._to_skip:
            self._overwritten = {}
            if record.last_extra is not None:
                _set_in_place(engine.checkpoints.extra, record.last_extra)
        if self._to_skip:
            self.summed = self._to_skip[0].summed
        elif step is None:
            kept = engine.shards.query(dict.fromkeys(engine.layout.shards, kept_params))
            self.summed = self.summed.union(*kept.values())
        if gradients.shared:
            # A backward pass in which no trainer had any weight is no commit, and leaves its edits waiting.
            waiting = not self._to_skip and engine.shards.version < record.version
            gradients.adopt(call.shown | self.summed, dict(record.edits or {}) if waiting else {})

    @property
    def _skipped(self) -> int:
        return len(self.record.calls) - len(self._to_skip)

    def _new_record(self, engine: Engine) -> None:
        objects = pickle.dumps((self._snapshots.capture(), generator_states()))
        before = engine.step_count, engine.checkpoints.committed_extra, self._at_last_step
        self.record, self._ended = StepRecord(*before, self._at_forward, objects, engine.shards.version), True

    def _end_call(self, step: OptimizerStep | None) -> None:
        self._ended, self._norms, self.summed = step is not None and step.ends_step, [], frozenset()
        if self._ended:
            self._at_last_step = generator_states()

    def _put_back(self) -> None:
        captured, generators = pickle.loads(self.record.objects)
        self._snapshots.adopt(*captured)
        set_generator_states(generators)


def _overlay(pulled: dict[int, Array], ids: UniqueIds, shard: int, old: Gradients, layout: Layout) -> None:
    """Writes some of one shard's values over those that a pull has given."""
    for param in (old.keys() & pulled.keys()).difference(ids.capacities):
        whole = pulled[param] = np.require(pulled[param], requirements="W")
        selector, own = layout.partitions[shard][param].selector, old[param]
        if isinstance(own, Rows):
            whole[selector][own.ids] = own.values
        else:
            whole[selector] = own
    for part in ids.parts:
        if part.shard == shard and (values := old.get(part.param)) is not None:
            rows = pulled[part.param][part.span]
            if isinstance(values, Rows):
                _, here, there = np.intersect1d(part.ids, values.ids, return_indices=True)
                rows[here] = values.values[there]
            else:
                rows[...] = values[part.ids]


def _set_in_place(live: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Makes one JSON dict equal to another, so that the script's references into it stay good."""
    for key in live.keys() - wanted.keys():
        del live[key]
    for key, value in wanted.items():
        if isinstance(live.get(key), dict) and isinstance(value, dict):
            _set_in_place(live[key], value)
        elif isinstance(live.get(key), list) and isinstance(value, list):
            live[key][:] = copy.deepcopy(value)
        elif key not in live or live[key] != value:
            live[key] = copy.deepcopy(value)
