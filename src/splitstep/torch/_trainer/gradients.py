"""Tables' gradients, from `backward` to `zero_grad`.

Several synchronous trainers share them: the shards keep the sums, and a trainer keeps only the script's
edits, which go with its next commit. So does one that can be replaced. Under `Servers` that covers the dense
params too. Any other trainer keeps its own, as each shard's part.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from splitstep._engine.engine import Engine
from splitstep._spec.arrays import Gradient, Gradients, aligned_zeros
from splitstep._tables import accumulation
from splitstep._tables.accumulation import CLEAR, Edit
from splitstep._tables.gradients import whole
from splitstep._tables.torch_rule import kept_gradient, kept_norms
from splitstep.torch._trainer.tensors import from_numpy
from splitstep.torch._trainer.weight import TableGradient, TableHandle, refuse_edit

if TYPE_CHECKING:
    from splitstep.torch._trainer.repeating import StepRecorder

Parts = Mapping[int, Gradients]  # By shard.


class TableGradients:
    """The gradients of one model's tables.

    Attributes:
        handles: By param, of all those whose gradients are here.
        shared: Whether the shards keep them.
        hidden: Whether tables seem to have none, so that the user's optimizer passes over them.
        edits: Of shared gradients: what the next commit has yet to tell the shards.
    """

    def __init__(self, engine: Engine, shared: bool, recorder: "StepRecorder | None") -> None:
        self.handles: list[TableHandle] = []
        self.hidden = False
        self.edits: dict[int, list[Edit]] = {}
        self._engine, self._recorder = engine, recorder
        self.shared = shared
        self._own: dict[int, dict[int, Gradient]] = {shard: {} for shard in engine.shards.layout.shards}
        self._tensors: dict[int, TableGradient] = {}
        self._norms: dict[tuple[int, float], list[dict[int, float]]] = {}  # By version and order.

    def add(self, parts: Parts) -> None:
        """Adds to this trainer's own gradients."""
        partitions = self._engine.shards.layout.partitions
        for shard, more in parts.items():
            self._own[shard] = accumulation.accumulated(self._own[shard], more, partitions[shard])

    def holds(self, table: TableHandle) -> bool:
        """Whether this trainer has a gradient of its own for a table."""
        return any(table.param in own for own in self._own.values())

    def show(self, table: TableHandle) -> None:
        """Gives a param a `.grad`."""
        if table.dense is not None and table.dense.device != table.device:
            table.device = table.dense.device
            self._tensors.pop(table.param, None)
        if table.param not in self._tensors:
            self._tensors[table.param] = TableGradient.of(table)
        table.grad = self._tensors[table.param]
        if table.dense is not None:
            table.dense.grad = table.grad

    def shown(self) -> frozenset[int]:
        return frozenset(table.param for table in self.handles if table.grad is not None)

    def adopt(self, shown: Collection[int], edits: dict[int, list[Edit]]) -> None:
        """Takes another trainer's view of the shared gradients."""
        for table in self.handles:
            if table.param in shown:
                self.show(table)
            elif table.grad is not None:
                table.grad = None
                if table.dense is not None:
                    table.dense.grad = None
        self.edits = edits
        self._norms.clear()

    def notice_assignments(self) -> None:
        """Finds what the script has assigned to dense params' `.grad`, which no hook reports."""
        for table in self.handles:
            if table.dense is not None and (gradient := table.dense.grad) is not table.grad:
                if gradient is not None:
                    refuse_edit("Assigning to it", table)
                self.drop(table)

    def to_push(self, params: Collection[int]) -> dict[int, dict[int, Gradient]]:
        return {shard: {p: own[p] for p in params if p in own} for shard, own in self._own.items()}

    def drop(self, table: TableHandle) -> None:
        if table.grad is not None:
            self.edit(table, CLEAR)
            table.grad.dropped, table.grad = True, None
            del self._tensors[table.param]

    def edit(self, table: TableHandle, edit: Edit) -> None:
        param = table.param
        if self.shared:
            self.edits[param] = [edit] if edit is CLEAR else [*self.edits.get(param, ()), edit]
            self._norms.clear()
            return
        for shard in self._engine.shards.layout.places[param]:
            if (gradient := self._own[shard].pop(param, None)) is not None and edit is not CLEAR:
                self._own[shard].update(accumulation.edited({param: gradient}, {param: [edit]}))

    def norm(self, table: TableHandle, order: float) -> float:
        compute = partial(self._norm, table, order)
        return self._recorder.norm(compute) if self._recorder else compute()

    def _norm(self, table: TableHandle, order: float) -> float:
        param, engine = table.param, self._engine
        if not self.shared:
            owns = [{param: own[param]} for own in self._own.values() if param in own]
            return accumulation.total_norm(
                [accumulation.partial_norms(own, order)[param] for own in owns], order
            )
        if (key := (engine.shards.version, order)) not in self._norms:  # One call serves all the tables.
            task = partial(kept_norms, edits=self.edits, order=order)
            with engine.lock, engine.tracer.span("transfer", "gradient norms"):
                self._norms = {key: list(engine.shards.query(dict.fromkeys(self._own, task)).values())}
        return accumulation.total_norm([norms[param] for norms in self._norms[key] if param in norms], order)

    def whole(self, table: TableHandle) -> Tensor:
        param, engine = table.param, self._engine
        layout = engine.shards.layout
        parts = {shard: self._own[shard].get(param) for shard in layout.places[param]}
        if self.shared:
            with engine.lock:
                parts = engine.shards.query(
                    dict.fromkeys(parts, partial(kept_gradient, edits=self.edits, param=param))
                )
        values = aligned_zeros(table.array.shape, table.array.dtype)
        for shard, gradient in parts.items():
            if gradient is not None:
                partition = layout.partitions[shard][param]
                values[partition.selector] = whole(gradient, partition)
        return from_numpy(values)
