"""The plan as users read it: where each parameter lives and why, what that costs, and the programs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, final

import jax
import numpy as np

from splitstep._jax.transpiler.init.programs import emit_startup, trace_startup
from splitstep._jax.transpiler.init.split import Startup
from splitstep._jax.transpiler.leaves import struct_of
from splitstep._jax.transpiler.loss.programs import TrainerProgram
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.optimizer.local import GradientKinds, emit_local_updates
from splitstep._jax.transpiler.optimizer.programs import ShardUpdate, emit_update, stage_arguments
from splitstep._jax.transpiler.traffic import PredictedTraffic, predict_traffic
from splitstep._spec.layout import Layout, Partition, lay_out
from splitstep._spec.model import describe_keyed
from splitstep._spec.plan import PlanView, counted, sized
from splitstep._spec.strategies import Geo, Hybrid, Strategy
from splitstep._tables.updates import Untouched


@final
class Plan(PlanView):
    """How a job is split. `transpile` and `Trainer.plan` return one; print it."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        strategy: Strategy,
        trainers: int,
        program: TrainerProgram | None,
        touched: Mapping[int, int],
        optimizer_args: Sequence[Any],
        key_counts: Mapping[str, Mapping[str, int]],
    ) -> None:
        self._model = model
        self._layout = layout
        self._strategy = strategy
        self._trainers = trainers
        self._program = program
        self._touched = touched
        self._key_counts = key_counts
        self._optimizer_args = optimizer_args
        self._ids = {table.leaf: table.count for table in program.lookups.tables} if program else {}
        self._resident = program.resident if program else frozenset()

    @property
    def tables(self) -> list[str]:
        """The paths of the params that the loss only looks rows up in."""
        return [self._model.leaves[param].path for param in self._ids]

    def trainer_program(self) -> str:
        """The id program and the gradient program, as jaxprs."""
        if (program := self._program) is None:
            raise RuntimeError("The loss is traced at the first step, and there has been none.")
        leaves, lookups, inputs = self._model.params.leaves, program.lookups, list(program.inputs)
        params: list[Any] = [struct_of(leaf) if p in lookups.dense else None for p, leaf in enumerate(leaves)]
        for param, count in self._ids.items():
            leaf = leaves[param]
            rows = count if param in self._model.keyed else min(count, leaf.rows)
            rows = leaf.rows if param in self._resident else rows
            params[param] = jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype)
        positions = [jax.ShapeDtypeStruct((count,), np.int32) for count in self._ids.values()]
        ids = jax.make_jaxpr(lookups.ids)(inputs, {param: params[param] for param in lookups.id_leaves})
        return (
            f"# {program.name}_ids: the rows of {', '.join(self.tables) or 'no table'}\n{ids}\n"
            f"# {program.name}_gradient: on the fetched rows and the dense params\n"
            f"{jax.make_jaxpr(program.run)(params, positions, inputs)}"
        )

    def server_program(self, index: int) -> str:
        """A server's update, as jaxprs and row programs. With no servers, 0 is the shard in each trainer."""
        partitions = self._partitions(index)
        if isinstance(self._strategy, Geo):
            return f"# {self._names(partitions)}: each trainer's change is added as it arrives"
        dense = frozenset(self._program.lookups.dense if self._program else ())
        if index != self._layout.local:
            return self._update_program(emit_update(self._model, self._layout, index, dense), partitions)
        kinds = GradientKinds(dense)
        if (program := self._program) and jax.default_backend() != "cpu":
            used, graded = (dense | program.resident) - self._model.frozen, frozenset(program.differentiated)
            kinds = GradientKinds(used & graded - program.lazy, program.lazy, used - graded)
        updates = emit_local_updates(self._model, self._layout, kinds, dense)
        return "\n".join(self._update_program(update, partitions) for update in updates)

    def _update_program(self, update: ShardUpdate, partitions: Mapping[int, Partition]) -> str:
        rows = {param: partitions[param].rows for param in update.params}
        for param in update.by_rows & set(self._ids) - update.masked:
            rows[param] = max(1, min(rows[param], self._ids[param] * self._trainers))
        arguments = stage_arguments(update, self._model, rows, self._optimizer_args)
        parts = []
        for number, (stage, structs) in enumerate(zip(update.stages, arguments, strict=True), 1):
            title = f"# {update.name}{' on the CPU' * update.on_host}, stage {number} of {len(arguments)}"
            parts += [
                f"{title}: {r.op} over {self._columns(r.columns)}\n{r.program}" for r in stage.reductions
            ]
            if stage.function:
                names = self._names(update.params) or "scalars"
                parts.append(f"{title}: {names}\n{jax.make_jaxpr(stage.function)(*structs)}")
        parts += [f"# {update.name}, by rows: {self._columns(t.columns)}\n{t.program}" for t in update.tables]
        return "\n".join(parts)

    def startup_program(self, index: int) -> str:
        """What makes a server's start values, as jaxprs."""
        partitions = self._partitions(index)
        if self._model.given:
            return f"# {self._names(partitions)}: copied from the params that were given"
        return "\n".join(
            f"# {start.name}: {self._names(start.outputs)}, "
            f"{'whole' if start.piece_rows is None else f'{start.piece_rows:,} rows at a time'}\n"
            f"{jax.make_jaxpr(start.function)(*start.structs)}"
            for start in emit_startup(self._model, self._startup, partitions)
        )

    @cached_property
    def _startup(self) -> Startup:
        return trace_startup(self._model)

    @cached_property
    def _traffic(self) -> PredictedTraffic | None:
        return predict_traffic(self._layout, self._program, self._touched) if self._program else None

    def _partitions(self, index: int) -> dict[int, Partition]:
        if index not in self._layout.shards:
            raise IndexError(f"This plan has no server {index}: it uses {self._layout.servers}.")
        partitions = self._layout.partitions[index]
        params = len(self._model.params.leaves)
        return {n: p for n, p in partitions.items() if n < params or not isinstance(self._strategy, Geo)}

    def _names(self, numbers: Any) -> str:
        leaves, params = self._model.leaves, len(self._model.params.leaves)
        return ", ".join(f"{'params' if n < params else 'opt_state'}{leaves[n].path}" for n in numbers)

    def _columns(self, numbers: Sequence[int]) -> str:
        return ", ".join(f"c{column} = {self._names([number])}" for column, number in enumerate(numbers))

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for param, leaf in enumerate(self._model.params.leaves):
            kind, why = self._kind(param)
            shape = str(leaf)
            if param in self._model.keyed:
                kind, shape = "keyed", shape.replace(f"[{leaf.rows}", "[keys")
            rows.append((leaf.path or "params", shape, kind, self._where(param), why))
        return rows

    def _kind(self, param: int) -> tuple[str, str]:
        model, trained = self._model, self._model.leaves[param].inexact
        if self._program is None:
            return "?", "the loss is traced at the first step"
        if param in self._ids:
            return "table", f"only looked up, by {counted(self._ids[param], 'id')}; {self._update_of(param)}"
        why = self._program.lookups.dense.get(param, "not used by the loss")
        if not trained:
            why += "; not trained"
        elif param in model.frozen:
            why += "; frozen"
        elif model.leaves[param].shape and param in model.split.whole and self._layout.servers > 1:
            why += f"; in one block, since {model.split.whole[param]}"
        return "dense", why

    def _update_of(self, table: int) -> str:
        """What an update of a table costs, and what runs it."""
        model = self._model
        stays = "small, so it stays on the GPU"
        if table in model.frozen:
            why = "frozen" if model.leaves[table].inexact else "not trained"
            return f"{why}; {stays}" if table in self._resident else why
        if self._program and table in self._program.lazy:
            return f"lazy: only the rows touched are updated; {stays}"
        if table in self._resident:
            return f"{stays} and is updated whole"
        untouched, lowered = model.untouched(table), model.split.lower(table)
        by_xla = f", in XLA, since {lowered}" if isinstance(lowered, str) else ""
        if model.is_lazy(table):
            return f"lazy: only the rows touched are updated{by_xla}"
        if untouched is Untouched.SKIP:
            return f"an update costs the rows touched{by_xla}"
        if untouched is Untouched.CATCH_UP:
            return "an update costs the rows touched: the others are caught up when next used"
        return f"an update costs all its rows{', in XLA' if by_xla else ''}, since {model.why_swept(table)}"

    def _notes(self) -> list[str]:
        layout, geo = self._layout, isinstance(self._strategy, Geo)
        notes = []
        for shard in layout.shards:
            fixed = [part for n, part in self._partitions(shard).items() if n not in layout.model.keyed_by]
            held = sized(sum(part.nbytes for part in fixed))
            held += " and its keyed rows" * (len(fixed) < len(self._partitions(shard)))
            notes.append(f"{'each trainer' if shard == layout.local else f'server {shard}'} holds {held}")
            if self._traffic and shard != layout.local and not geo:
                sent, received = self._traffic.sent[shard], self._traffic.received[shard]
                notes[-1] += f", takes {sized(sent)} and returns {sized(received)} per trainer and step"
        if isinstance(self._strategy, Geo):
            held = sized(sum(part.nbytes for part in lay_out(self._model.spec, 0).partitions[0].values()))
            notes.append(f"each trainer holds whole tables: {held}, and a second copy of the params")
            notes.append(f"traffic: what has changed, every {counted(self._strategy.every, 'step')}")
        elif self._traffic:
            notes.append(self._traffic_note(self._traffic))
        elif isinstance(self._strategy, Hybrid):
            notes.append("dense params move into the trainers at the first step")
        notes += [
            describe_keyed(layout.model, param, self._key_counts) for param in sorted(layout.model.keyed)
        ]
        if self._model.given:
            notes.append("init is the params themselves, so a trainer holds them and their state whole")
        else:
            for number, why in self._startup.costly.items():
                size = sized(self._model.leaves[number].nbytes)
                notes.append(f"start-up makes all {size} of {self._names([number])} at once, since {why}")
        return notes

    def _traffic_note(self, traffic: PredictedTraffic) -> str:
        parts = []
        if traffic.messages:
            total = sized(sum(traffic.sent) + sum(traffic.received))
            parts.append(f"{total} in {counted(traffic.messages, 'call')} to servers")
        if self._trainers > 1 and self._layout.local_params:
            parts.append(f"{sized(traffic.all_reduced)} all-reduced")
            parts.append(f"{sized(traffic.all_gathered)} of rows to every trainer")
        bound = "at most " if parts and set(self._ids) - set(self._touched) - self._resident else ""
        return f"traffic per trainer and step: {bound}{', '.join(parts) or 'none'}"
