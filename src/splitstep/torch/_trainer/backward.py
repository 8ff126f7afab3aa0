"""The backward pass. Hooks collect this trainer's gradients, and at its end they become the job's."""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitstep._engine.engine import Engine
from splitstep._spec.arrays import Gradient, NDArray, Scratch
from splitstep._spec.warning import warn
from splitstep._tables import _native
from splitstep._tables.accumulation import accumulated
from splitstep._tables.ids import NO_IDS
from splitstep.torch._trainer.gradients import TableGradients
from splitstep.torch._trainer.inventory import Inventory
from splitstep.torch._trainer.lookups import IdBatch, Lookup, partitioner_of
from splitstep.torch._trainer.tensors import as_plain_tensors, not_compiled, to_numpy
from splitstep.torch._trainer.weight import TableHandle

if TYPE_CHECKING:
    from splitstep.torch._trainer.frontend import TorchFrontend


class _Received(NamedTuple):
    """The gradient of one look-up: a row of `values`, on any leading axes, for each of `positions`."""

    lookup: Lookup
    positions: NDArray
    values: NDArray

    def ids(self) -> NDArray:
        """The ids that have a gradient. Those of a keyed table are all that were looked up, and so count."""
        lookup = self.lookup
        if lookup.table.keyed:
            return lookup.batch.ids[lookup.index]
        return lookup.batch.distinct(lookup.table.param)[self.positions]

    def moved(self, places: NDArray) -> NDArray:
        """`positions` in another buffer, in which `ids` have these places."""
        if not self.lookup.table.keyed:
            return places
        moves = np.empty(self.lookup.batch.counts[self.lookup.table.param], places.dtype)
        moves[self.lookup.positions] = places
        return moves[self.positions]


class BackwardHooks:
    """Collects the gradients of one call of `backward` at a time.

    Attributes:
        weight: The user's weight for the next one, if any.
    """

    def __init__(
        self,
        engine: Engine,
        frontend: "TorchFrontend",
        inventory: Inventory,
        gradients: TableGradients,
        begin_step: Callable[[], None],
    ) -> None:
        self.weight: float | None = None
        self._engine, self._frontend, self._inventory = engine, frontend, inventory
        self._gradients = gradients
        self._begin_step = begin_step
        self._partitioner = partitioner_of(engine)
        self._sums = Scratch()
        self._end: weakref.ref[Callable[[], None]] | None = None
        self._rows: list[_Received] = []
        self._wholes: list[tuple[TableHandle, NDArray]] = []
        self._earlier: dict[int, Tensor | None] = {}  # Dense params' `.grad` from before this pass.
        self._sizes: set[int] = set()  # Of the inputs of the calls that this pass goes through.
        self._latest: tuple[int, set[int]] = 0, set()  # The step count at the latest call, and its sizes.
        self._warned = False

    @property
    def running(self) -> bool:
        return bool(self._rows or self._wholes or self._earlier)

    def watch(self) -> list[Any]:
        """Puts hooks on the params, frozen ones too, since they may thaw. Returns their handles."""
        inventory, handles, owner = self._inventory, [], weakref.proxy(self)
        for number in range(len(inventory.params)) if self._frontend.shared else inventory.tables:
            param = inventory.params[number]
            hook = BackwardHooks._on_table if number in inventory.tables else BackwardHooks._on_dense
            with as_plain_tensors():
                if param.is_floating_point() or param.is_complex():
                    trained = param.requires_grad
                    handles.append(param.requires_grad_().register_hook(partial(hook, owner, number)))
                    param.requires_grad_(trained)
        return handles

    def note_call(self, sizes: set[int], outputs: Sequence[Tensor]) -> None:
        """Ties the leading sizes of a call's inputs to the backward passes that go through its outputs."""
        self._latest = self._engine.step_count, sizes
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.register_prehook(partial(self._on_output, sizes))

    def receive(self, lookup: Lookup, gradient: Tensor) -> None:
        """Takes the gradient of a look-up's result."""
        self._open()
        # It is often a slice of a wider gradient, which a reshape would copy.
        values = (
            to_numpy(gradient)
            if gradient.dim() >= len(lookup.table.array.shape)
            else to_numpy(gradient)[None]
        )
        self._rows.append(_Received(lookup, lookup.positions, values))

    def receive_distinct(self, lookup: Lookup, gradient: Tensor) -> None:
        """Takes the gradient of the buffer of distinct rows that a look-up has read."""
        self._open()
        if gradient.is_sparse:
            self._rows.append(
                _Received(lookup, to_numpy(gradient._indices()[0]), to_numpy(gradient._values()))
            )
        else:
            read = np.unique(lookup.positions)
            self._rows.append(_Received(lookup, read, to_numpy(gradient)[read]))

    def receive_whole(self, table: TableHandle, gradient: Tensor) -> None:
        self._open()
        self._wholes.append((table, to_numpy(gradient).copy()))

    @not_compiled
    def _on_table(self, number: int, gradient: Tensor | None) -> None:
        """Handles a gradient for a table itself.

        Only an `autograd.Function` that was given the table itself has a gradient for it.
        """
        if gradient is not None:
            self.receive_whole(self._inventory.params[number].table, gradient)  # type: ignore[attr-defined]
            torch._C._current_autograd_node().register_prehook(lambda _: (None,))

    @not_compiled
    def _on_dense(self, number: int, gradient: Tensor | None) -> None:
        self._open()
        if number not in self._earlier:
            param = self._inventory.params[number]
            self._earlier[number], param.grad = param.grad, None
            hooked = len(param._backward_hooks or ()) > 1 or param._post_accumulate_grad_hooks
            if hooked and not self._warned and self._engine.client.trainers > 1:
                self._warned = True
                warn(
                    f"A hook on {self._inventory.paths[number]} sees this trainer's own gradient, not the "
                    "job's. If it does more than read, mask or scale that, do its work after backward()."
                )

    @not_compiled
    def _on_output(self, sizes: set[int], gradients: Any) -> None:
        self._open()
        self._sizes |= sizes

    def _open(self) -> None:
        if self._end is None:
            end = partial(self._finish)
            self._end = weakref.ref(end, self._reset)  # Autograd drops it uncalled if the pass fails.
            torch.autograd.Variable._execution_engine.queue_callback(end)

    def _reset(self, _: object = None) -> None:
        for number, earlier in self._earlier.items():
            self._inventory.params[number].grad = earlier
        self._end, self._rows, self._wholes, self._earlier, self._sizes = None, [], [], {}, set()

    @not_compiled
    def _finish(self) -> None:
        params, engine = self._inventory.params, self._engine
        sizes = self._sizes or (self._latest[1] if self._latest[0] == engine.step_count else set())
        with as_plain_tensors():  # A table that was frozen since the forward pass takes no gradient.
            rows = [received for received in self._rows if params[received.lookup.table.param].requires_grad]
            wholes = [(table, values) for table, values in self._wholes if params[table.param].requires_grad]
        dense = {n: gradient for n in self._earlier if (gradient := params[n].grad) is not None}
        self._reset()
        if not (rows or wholes or dense):  # As after `autograd.grad`.
            return
        weight, self.weight = self.weight, None
        tables = {received.lookup.table for received in rows} | {table for table, _ in wholes}
        with engine.lock, torch.no_grad():
            self._begin_step()
            if not self._frontend.shared:
                self._gradients.add(self._parts(rows, wholes))
                for table in tables:
                    self._gradients.show(table)
                return
            engine.check("backward")
            if weight is None:
                weight = 1.0 if engine.options.sums or engine.client.trainers == 1 else _only_size(sizes)
            used, parts = frozenset([*(table.param for table in tables), *dense]), self._parts(rows, wholes)
            served = {n: to_numpy(dense.pop(n)) for n in used if n in dense and n in self._inventory.sharded}
            for shard, more in engine.shards.split(served, NO_IDS).items():
                parts[shard].update(more)
            used, sums = self._frontend.commit_backward(engine, weight, parts, dense, used)
            for number in used:
                param = params[number]
                if number not in sums:
                    self._gradients.show(self._gradients.handles[number])
                elif param.grad is not None:
                    param.grad += sums[number]
                else:
                    param.grad = (
                        sums[number] if param.is_contiguous() else torch.empty_like(param).copy_(sums[number])
                    )

    def _parts(
        self, rows: list[_Received], wholes: list[tuple[TableHandle, NDArray]]
    ) -> dict[int, dict[int, Gradient]]:
        """This trainer's gradients, summed by row, as each shard's part."""
        shards = self._engine.shards
        parts = shards.split(*self._sum_rows(rows)) if rows else shards.split({}, NO_IDS)
        for table, values in wholes:
            for shard, more in shards.split({table.param: values}, NO_IDS).items():
                parts[shard] = accumulated(parts[shard], more, shards.layout.partitions[shard])
        return parts

    def _sum_rows(self, rows: list[_Received]) -> tuple[dict[int, NDArray], Any]:
        batch, positions = rows[0].lookup.batch, [received.positions for received in rows]
        # A row with no gradient is left out, since SparseAdam and lazy updates tell it from one of zeros.
        if len(rows) != len(batch.ids) or any(r.lookup.batch is not batch or r.lookup.padded for r in rows):
            batch = IdBatch(self._partitioner, [(r.lookup.table.param, r.ids()) for r in rows])
            positions = [r.moved(new) for r, new in zip(rows, batch.positions, strict=True)]
        by_table: dict[TableHandle, list[int]] = {}
        for index, received in enumerate(rows):
            by_table.setdefault(received.lookup.table, []).append(index)
        sums, jobs = {}, []
        for table, indices in by_table.items():
            # A gradient that this trainer still holds lies in the last buffer.
            scratch = Scratch() if self._gradients.holds(table) else self._sums
            total = sums[table.param] = scratch.rows(table.param, table.array, batch.counts[table.param])
            values, segments = rows[indices[0]].values, positions[indices[0]]
            if len(indices) > 1:
                values = np.concatenate([rows[i].values.reshape(-1, *total.shape[1:]) for i in indices])
                segments = np.concatenate([positions[i] for i in indices])
            jobs.append((values, segments, total))
        _native.sum_segments(tuple(jobs))
        return sums, batch.unique


def check_weight(weight: Any, sums: bool) -> float | None:
    if weight is None:
        return None
    if sums:
        raise ValueError("combine='sum' adds the trainers' losses as they are, and takes no weight.")
    if not 0 <= (value := float(weight)) < math.inf:
        raise ValueError(f"trainer.weight must be a finite number of at least 0, not {weight!r}.")
    return value


def _only_size(sizes: set[int]) -> int:
    if len(sizes) == 1:
        return next(iter(sizes))
    cause = (
        f"the model's inputs have the leading sizes {sorted(sizes)}"
        if sizes
        else "the model itself was not called with tensors"
    )
    raise RuntimeError(
        f"This trainer's share of the job's loss is not known, since {cause}. Before each backward, set "
        "trainer.weight to the number of examples that the loss is the mean of."
    )
