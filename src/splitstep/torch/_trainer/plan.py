"""The plan of a PyTorch model as users read it: where each param lives, and what its update costs."""

from collections.abc import Mapping, Sequence
from typing import final

from splitstep._spec.layout import Layout
from splitstep._spec.model import describe_keyed
from splitstep._spec.plan import PlanView, sized
from splitstep._spec.strategies import Strategy
from splitstep.torch._trainer.inventory import Inventory
from splitstep.torch._trainer.optimizers import BoundOptimizer


@final
class TorchPlan(PlanView):
    """How a PyTorch job is split. Print it."""

    def __init__(
        self,
        inventory: Inventory,
        optimizers: Sequence[BoundOptimizer],
        layout: Layout,
        strategy: Strategy,
        trainers: int,
        key_counts: Mapping[str, Mapping[str, int]],
    ) -> None:
        self._key_counts = key_counts
        self._inventory, self._optimizers = inventory, optimizers
        self._layout, self._strategy, self._trainers = layout, strategy, trainers

    @property
    def tables(self) -> list[str]:
        """The paths of the tables."""
        return self._inventory.paths[: len(self._inventory.tables)]

    def _rows(self) -> list[tuple[str, ...]]:
        inventory = self._inventory
        rows: list[tuple[str, ...]] = []
        for param in inventory.in_model_order():
            spec, is_table = inventory.spec(param), param in inventory.tables
            why = [inventory.why_dense.get(spec.path, "")]
            if not inventory.params[param].requires_grad:
                why.append("frozen")
            elif is_table:
                why += dict.fromkeys(
                    bound.cost(param) for bound in self._optimizers if param in bound.slots
                ) or ["no optimizer has it"]
            kind, shape = "table" if is_table else "dense", str(spec)
            if param in inventory.keyed:
                kind, shape = "keyed", shape.replace(f"[{spec.rows}", "[keys")
            rows.append((spec.path, shape, kind, self._where(param), "; ".join(filter(None, why))))
        return rows

    def _notes(self) -> list[str]:
        inventory, layout = self._inventory, self._layout
        notes = []
        for shard in layout.shards:
            fixed = [part for n, part in layout.partitions[shard].items() if n not in layout.model.keyed_by]
            held = sized(sum(partition.nbytes for partition in fixed))
            where = "each trainer" if shard == layout.local else f"server {shard}"
            notes.append(f"{where} holds {held} of params and their state")
            notes[-1] += ", and its keyed rows" * (len(fixed) < len(layout.partitions[shard]))
        dense = sized(sum(inventory.spec(param).nbytes for param in inventory.dense))
        if inventory.served:
            notes.append(f"each trainer pushes and pulls {dense} of dense params in a step")
        else:
            notes.append(f"each trainer's own optimizer updates {dense} of dense params")
            notes[-1] += ", whose gradients are all-reduced" * (self._trainers > 1)
        return notes + [describe_keyed(layout.model, param, self._key_counts) for param in inventory.keyed]
