"""Between the engine and one PyTorch model: makes its commits, and answers what the engine asks.

Dense params stay in the model, and the user's optimizer updates them, except under `Servers`, where the model
has copies. A synchronous trainer that has joined takes part in the sums but cannot run the script's step, so
it falls behind until its join returns.
"""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from splitstep._checkpoint import CheckpointReader
from splitstep._cluster.client import first_given
from splitstep._engine.engine import Engine
from splitstep._engine.frontend import CheckpointHooks, FrontendState, StepResult
from splitstep._engine.shards import ShardGroup
from splitstep._engine.starting import take_first_trainers
from splitstep._spec.arrays import Array, NDArray, Scratch
from splitstep._spec.layout import Layout
from splitstep._spec.messages import CollectiveOp, Committed, StepSummary, Update
from splitstep._tables.ids import NO_IDS, UniqueIds
from splitstep._tables.rule import UpdateRule
from splitstep._tables.torch_rule import Call, OptimizerStep, TorchRule
from splitstep.torch._trainer.collectives import DenseSum
from splitstep.torch._trainer.gradients import Parts, TableGradients
from splitstep.torch._trainer.inventory import Inventory
from splitstep.torch._trainer.optimizers import BoundOptimizer
from splitstep.torch._trainer.repeating import StepRecorder
from splitstep.torch._trainer.snapshots import Name, Snapshots
from splitstep.torch._trainer.state_dicts import LOAD, write_arrays
from splitstep.torch._trainer.tensors import from_numpy, to_numpy

_CATCH_UP = "the end of join"
_NO_LOSS = np.zeros((), np.float32)  # The script never shows us its loss.


class TorchFrontend(CheckpointHooks):
    """The `Frontend` of one PyTorch model.

    Attributes:
        shared: Whether every `backward` is a commit, as it is for synchronous trainers that are several or
            can be replaced.
        recorder: If this trainer can be replaced.
        gradients: Set once the engine exists.
    """

    can_start_again = behind = False
    gradients: TableGradients

    def __init__(
        self,
        inventory: Inventory,
        optimizers: Sequence[BoundOptimizer],
        snapshots: Snapshots,
        shared: bool,
        replaceable: bool,
    ) -> None:
        self.recorder = StepRecorder(snapshots) if replaceable else None
        self.snapshots = snapshots
        self.shared = shared
        self.between_steps = True
        self._inventory, self._optimizers = inventory, optimizers
        self._own: tuple[float, Mapping[int, Tensor]] | None = None  # In a commit: weight, dense gradients.
        self._summed: tuple[frozenset[int], dict[int, Tensor]] = frozenset(), {}
        self._sum = DenseSum()
        self._pulled: dict[int, NDArray] = {}

    def commit_backward(
        self, engine: Engine, weight: float, parts: Parts, dense: Mapping[int, Tensor], used: frozenset[int]
    ) -> tuple[frozenset[int], dict[int, Tensor]]:
        """Commits one backward pass.

        Returns the params that have a gradient on any trainer, and the sums of the dense ones.
        """
        self._commit(engine, None, parts, {"the call": "backward()"}, weight, dense, used)
        summed, self._summed = self._summed, (frozenset(), {})
        if self.recorder:
            self.recorder.summed |= summed[0]
        return summed

    def commit_step(self, engine: Engine, step: OptimizerStep, parts: Parts, facts: dict[str, str]) -> None:
        if self.shared:
            stepped = [self._inventory.paths[param] for _, params in step.groups for param in params]
            facts = {
                "the call": f"step() of optimizer {step.optimizer}",
                **facts,
                "the list of tables to update": str(stepped),
            }
        self._commit(engine, step, parts, facts, 1.0, {}, frozenset())

    def pull(
        self, engine: Engine, ids: UniqueIds, whole: Sequence[int], scratch: Scratch
    ) -> dict[int, Array]:
        """Rows and whole params for the script to compute from, as `ShardGroup.pull` gives them."""
        with engine.lock:
            engine.check()
            pulled = engine.shards.pull(ids, whole, scratch)
        if self.recorder and self.recorder.repeating:
            self.recorder.rewind(engine, pulled, ids)
        return pulled

    def read(self, engine: Engine, param: int) -> Any:
        """A copy of a table for the script: an array, or `KeyedRows`."""
        with engine.lock:
            engine.check()
            engine.refresh()
            read = {param: engine.shards.read([param])[0]}
        if self.recorder and param not in self._inventory.keyed:
            self.recorder.rewind(engine, read, NO_IDS)
        return read[param]

    def pull_dense(self, engine: Engine, numbers: Sequence[int] | None = None) -> None:
        """Gives the model the dense params that the servers hold, or some of them."""
        if wanted := self._inventory.served if numbers is None else numbers:
            for number, array in self.pull(engine, NO_IDS, wanted, Scratch()).items():
                self._pulled[number] = np.array(array)
                self._inventory.params[number].data.copy_(from_numpy(self._pulled[number]))

    def require_dense_unchanged(self) -> None:
        for number, array in self._pulled.items():
            if not _same_bits(to_numpy(self._inventory.params[number]), array):
                raise RuntimeError(
                    f"The script has changed {self._inventory.paths[number]} in place. Under Servers the "
                    "servers hold it, and it changes only through its optimizer and the whole model's "
                    "load_state_dict."
                )

    def start(self, shards: ShardGroup) -> None:
        params = self._inventory.params
        values: dict[int, Tensor | float] = {number: params[number] for number in self._inventory.sharded}
        for bound in self._optimizers:
            values |= bound.flatten_sharded()
        write_arrays(shards, values, over_zeros=True)

    def make_rule(self, update: Update, layout: Layout, shard: int) -> UpdateRule:
        return TorchRule([bound.on_shards() for bound in self._optimizers], self.shared)

    def all_reduce(
        self, engine: Engine, arrays: Sequence[Array | None], like: Sequence[int], scale: float
    ) -> None:
        """Leaves the sum to the engine, since tables' gradients are in host memory."""

    def follow(self, engine: Engine, committed: Committed | None) -> None:
        if committed is None:
            self.behind = False
            self._adopt_buffers(engine, range(len(engine.state)))
            self.pull_dense(engine)
            if engine.client.trainers > 1 and not hasattr(self, "gradients"):
                self._start_alike(engine)
            if self.recorder:
                self.recorder.start(engine)
            return
        assert committed.summary is not None
        step = committed.summary.update.arguments.step
        self.behind, self.between_steps = self._own is None or self.behind, bool(step and step.ends_step)
        self.gradients.edits = {}
        if step is None or not self.shared:
            self._adopt_buffers(engine, committed.state)
        if step is None:
            self._sum_dense(engine, committed.summary)

    def flush(self, engine: Engine) -> None:
        pass

    def rejoin(self, engine: Engine) -> None:
        if self.shared:
            op, mark = (
                CollectiveOp(_CATCH_UP, engine.number, reduce=any),
                partial(engine.checkpoints.mark, True),
            )
            if not engine.client.together(op, None, lambda _: self._catch_up(engine), mark):
                assert self.recorder is not None
                if self.recorder.record.caught_up and not self.recorder.repeating:
                    self._adopt_script(self.recorder.record.caught_up)
        elif not engine.synchronous:
            engine.refresh()
            self._adopt_buffers(engine, range(len(engine.state)))
            self.pull_dense(engine)

    def attend(self, engine: Engine, op: CollectiveOp) -> bool:
        if op.kind == _CATCH_UP:
            engine.client.take_part(
                op, partial(self._catch_up, engine), partial(engine.checkpoints.mark, True)
            )
        elif op.kind == LOAD:  # It fails on those who asked.
            engine.client.take_part(op, lambda: None, engine.checkpoints.mark)
        return op.kind in (_CATCH_UP, LOAD)

    @property
    def repeats(self) -> int:
        return len(self.recorder.record.calls) if self.recorder else 0

    def position(self) -> bytes:
        assert self.recorder is not None
        return pickle.dumps(self.recorder.record)  # The coordinator has no PyTorch to import its class with.

    def attach(self, engine: Engine, position: bytes) -> None:
        assert self.recorder is not None
        self.recorder.attach(engine, record := pickle.loads(position))
        self.behind = self.shared and engine.shards.version > record.version
        self._adopt_buffers(engine, range(len(engine.state)))
        self.pull_dense(engine)

    def trainer_data(self) -> dict[str, Any]:
        return self.snapshots.generators()

    def snapshot(self, engine: Engine) -> FrontendState:
        data, arrays = self.snapshots.capture()
        # A forward pass of the next step may have changed the model's buffers, but not the engine's.
        if engine.client.trainers == 1 or (self.shared and self._own is None):
            arrays |= {("state", path): array for path, array in self.buffers().items()}
        return FrontendState(arrays, data, self._inventory.aliases)

    def expects(self, saved: CheckpointReader) -> list[tuple[str, str, tuple[int, ...], Any]]:
        return self.snapshots.expects(saved)

    def load(self, saved: CheckpointReader) -> None:
        self.snapshots.restore(saved)

    def warm_arrays(self) -> dict[Name, NDArray]:
        return self.snapshots.warm_arrays()

    def warm_started(self, arrays: Mapping[Name, NDArray]) -> None:
        self.snapshots.warm_started(arrays)

    def buffers(self) -> dict[str, NDArray]:
        """Copies of the model's buffers."""
        return {path: to_numpy(self._inventory.buffer(path)).copy() for path in self._inventory.buffers}

    def _commit(
        self,
        engine: Engine,
        step: OptimizerStep | None,
        parts: Parts,
        facts: dict[str, str],
        weight: float,
        dense: Mapping[int, Tensor],
        used: frozenset[int],
    ) -> None:
        self.gradients.notice_assignments()
        edits, checkpoints, paths = self.gradients.edits, engine.checkpoints, self._inventory.paths
        facts |= {f"what was done to {paths[param]}.grad": str(done) for param, done in edits.items()}
        sends_buffers = (engine.client.trainers > 1 or self.recorder) and (step is None or not self.shared)
        extra, versions = checkpoints.copy_extra() if step else checkpoints.committed_extra, None
        if self.recorder and self.recorder.repeating:
            self.recorder.skip(engine, step, used, self.gradients)
            checkpoints.committed_extra = checkpoints.copy_extra() if step else extra
            self.between_steps = bool(step and step.ends_step)
            self._adopt_buffers(engine, range(len(engine.state)) if sends_buffers else ())
            return
        state = self._changed_buffers(engine) if sends_buffers else {}
        if self.recorder:
            versions = self.recorder.note(engine, step, used, self.gradients)
        call = Call(edits, step, versions if self.shared else None)
        update = Update("torch", call, counts=step is not None and not step.optimizer, facts=facts)
        result = StepResult(weight, _NO_LOSS, update, NO_IDS, None, state=state, used=used)
        self._own = weight, dense
        try:
            engine.commit(result if weight else None, parts if weight else None, extra)
        finally:
            self._own = None

    def _sum_dense(self, engine: Engine, summary: StepSummary) -> None:
        weight, own = self._own or (0.0, {})
        params = {
            n: self._inventory.params[n] for n in sorted(summary.used) if n not in self._inventory.sharded
        }
        sums = {}
        if params:
            scale = 1.0 if engine.options.sums else weight / summary.total_weight
            with engine.tracer.span("transfer", "all-reduce"):
                sums = self._sum(engine, own if weight else {}, scale, params)
        if self._own is not None:
            self._summed = summary.used, sums

    def _start_alike(self, engine: Engine) -> None:
        tensors = self.snapshots.tensors()
        arrays = [to_numpy(tensor).copy() for tensor in tensors]
        take_first_trainers(engine.client, dict(enumerate(arrays)))
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.data.copy_(from_numpy(array))

    def _changed_buffers(self, engine: Engine) -> dict[int, NDArray]:
        changed = {}
        for number, (path, old) in enumerate(zip(engine.state_paths, engine.state, strict=True)):
            new = to_numpy(self._inventory.buffer(path))
            if new.shape != old.shape:
                raise RuntimeError(
                    f"The buffer {path} has changed its shape from {list(old.shape)} to {list(new.shape)}, "
                    "so the trainers cannot share it. If it is a cache, register it with persistent=False."
                )
            if not _same_bits(new, old):
                changed[number] = new.copy()
        return changed

    def _adopt_buffers(self, engine: Engine, numbers: Iterable[int]) -> None:
        for number in numbers:
            buffer, array = self._inventory.buffer(engine.state_paths[number]), engine.state[number]
            if not _same_bits(to_numpy(buffer), array):
                buffer.data.copy_(from_numpy(array))

    def _catch_up(self, engine: Engine) -> None:
        """Gives the trainers that are behind all that another has in its script's hands."""
        client, params, given = engine.client, self._inventory.params, None
        behind = client.stage(_CATCH_UP, self.behind, list)
        if any(behind):
            with engine.changing(defer_interrupt=False):
                source, own = behind.index(False), None
                if client.rank == source:
                    self.gradients.notice_assignments()
                    gradients = {n: params[n].grad for n in range(len(self._inventory.sharded), len(params))}
                    dense = {
                        n: to_numpy(gradient) for n, gradient in gradients.items() if gradient is not None
                    }
                    kept = self.gradients.shown(), self.gradients.edits
                    own = pickle.dumps((self.snapshots.capture(), self.buffers(), dense, kept))
                if self.recorder:  # It is small then, and the coordinator outlasts a loss.
                    given = client.stage(_CATCH_UP, own, first_given)
                else:
                    parts = [own if late else None for late in behind]
                    given = engine.context.mailbox.exchange(parts, _CATCH_UP, client.timeout)[source]
                if given := given if self.behind else None:
                    self._adopt_script(given)
                    self.pull_dense(engine)
                    self.behind = False
        if self.recorder:
            self.recorder.note_catch_up(engine, given)

    def _adopt_script(self, given: bytes) -> None:
        captured, buffers, dense, kept = pickle.loads(given)
        params = self._inventory.params
        self.snapshots.adopt(*captured)
        for path, array in buffers.items():
            self._inventory.buffer(path).data.copy_(from_numpy(array))
        for number in range(len(self._inventory.sharded), len(params)):
            param = params[number]
            param.grad = from_numpy(dense[number]).to(param.device) if number in dense else None
        self.gradients.adopt(*kept)


def _same_bits(one: NDArray, other: NDArray) -> bool:
    return one.dtype == other.dtype and one.tobytes() == other.tobytes()
