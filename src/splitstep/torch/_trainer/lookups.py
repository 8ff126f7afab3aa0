"""The forward pass: pulls the rows that it looks up, and hangs them from their table for autograd.

A call of the model begins by guessing its ids, with an `IdProgram`, and pulls the rows of all tables at once.
A look-up that the guess does not cover pulls its own.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from splitstep._cluster.settings import Settings
from splitstep._engine.engine import Engine
from splitstep._spec.arrays import NDArray, Scratch
from splitstep._spec.warning import warn
from splitstep._tables import _native
from splitstep._tables.ids import IdPartitioner, UniqueIds
from splitstep._tables.store import Store
from splitstep.torch._trainer.id_programs import IdProgram, IdRecorder
from splitstep.torch._trainer.tensors import Function, Keywords, from_numpy, to_numpy
from splitstep.torch._trainer.weight import ID_DTYPES, TableHandle, TableWeight

if TYPE_CHECKING:
    from splitstep.torch._trainer.backward import BackwardHooks
    from splitstep.torch._trainer.frontend import TorchFrontend

Partitioner = Callable[[tuple[tuple[int, int], ...]], IdPartitioner]


class IdBatch:
    """The ids of some look-ups, and the distinct rows among them.

    Attributes:
        ids, positions: Of each look-up. A position is a row of its table's buffer of distinct rows.
        counts: By table, how many distinct rows there are.
    """

    def __init__(self, partitioner: Partitioner, lookups: Sequence[tuple[int, NDArray]]) -> None:
        by_table: dict[int, list[int]] = {}
        for index, (param, _) in enumerate(lookups):
            by_table.setdefault(param, []).append(index)
        order = [index for indices in by_table.values() for index in indices]
        self.all_ids = np.concatenate([lookups[index][1] for index in order], dtype=np.int64)
        spans, stop = [slice(0)] * len(order), 0
        for index in order:
            spans[index] = slice(stop, stop := stop + len(lookups[index][1]))
        self._spans = {p: slice(spans[some[0]].start, spans[some[-1]].stop) for p, some in by_table.items()}
        tables = tuple([(param, span.stop - span.start) for param, span in self._spans.items()])
        self.unique: UniqueIds = partitioner(tables).partition(self.all_ids)
        self.counts = self.unique.counts
        self.ids = [self.all_ids[span] for span in spans]
        self.positions = [self.unique.positions[span] for span in spans]

    def distinct(self, param: int) -> NDArray:
        """The id of each row of a table's buffer."""
        ids, span = np.empty(self.counts[param], self.all_ids.dtype), self._spans[param]
        ids[self.unique.positions[span]] = self.all_ids[span]
        return ids


@dataclass(slots=True, eq=False)
class Lookup:
    """One look-up's part of a pull."""

    table: TableHandle
    batch: IdBatch
    index: int
    rows: NDArray | None  # The table's buffer, until the next pull may reuse it.
    values: NDArray | None = None  # A row for each id, if those were gathered ahead.
    padded: bool = False  # Whether some of its rows take no gradient.

    @property
    def positions(self) -> NDArray:
        return self.batch.positions[self.index]


class _Rows(torch.autograd.Function):
    """Values that came from a table. Their gradient goes to `receive`, and the table gets none."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, values: list[Tensor], receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        return values.pop()  # As an argument they would count as an input, which nothing may change in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        # `backward(inputs=[rows])` runs this node, and stops short of the table.
        if torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            ctx.receive(gradient)
        return None, None, None


_from_table: Callable[..., Tensor] = _Rows.apply


@dataclass
class _Learned:
    """What is known of one way to call a module."""

    program: IdProgram | None = None
    misses: int = 0


@dataclass
class _Forward:
    """The outermost call of a module on one thread."""

    module: nn.Module
    learned: _Learned
    version: int
    recorder: IdRecorder | None = None
    guessed: dict[int, list[Lookup]] = field(default_factory=dict)
    lookups: int = 0
    missed: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forward: _Forward | None = None
        self.guessed_rows, self.own_rows = Scratch(), Scratch()


class RowFetcher:
    """Serves the reads of one model's tables.

    Attributes:
        tables: By param.
    """

    def __init__(
        self,
        engine: Engine,
        frontend: "TorchFrontend",
        backward: "BackwardHooks",
        begin_step: Callable[[], None],
        overwrite: Callable[[TableHandle, Tensor], None],
    ) -> None:
        self.tables: list[TableHandle] = []
        self.overwrite = overwrite
        self._engine, self._frontend = engine, frontend
        self._backward = backward
        self._begin_step = begin_step
        self._partitioner = partitioner_of(engine)
        self._thread = _Thread()
        self._learned: dict[tuple[int, bool, int], _Learned] = {}
        self._warned: set[int] = set()
        self._gathered: set[int] = set()  # The tables of which a look-up has needed a row for each id.

    def enter(self, module: nn.Module, inputs: Sequence[Tensor], is_model: bool) -> None:
        """Hears that a module with tables in it is being called."""
        if (outer := self._thread.forward) is not None:
            if not is_model and outer.module is not module:
                return
            self.leave(outer.module)  # Ctrl-C skips a module's hooks.
        learned = self._learned.setdefault((id(module), module.training, len(inputs)), _Learned())
        forward = self._thread.forward = _Forward(module, learned, self._engine.shards.version)
        if learned.program is None:
            forward.recorder = IdRecorder(inputs)
            forward.recorder.start()
        elif len(learned.program.lookups) > 1 or learned.program.casts:
            self._guess(forward, learned.program.run(inputs))

    def leave(self, module: nn.Module) -> None:
        forward = self._thread.forward
        if forward is None or forward.module is not module:
            return
        self._thread.forward, learned = None, forward.learned
        if forward.recorder is not None:
            learned.program = forward.recorder.finish()
        elif (forward.missed and forward.lookups > 1) or any(forward.guessed.values()):
            learned.misses += 1
            if learned.misses.bit_count() == 1:  # Some ids can never be guessed, so we try ever more seldom.
                learned.program = None

    def embed(self, func: Function, weight: TableWeight, ids: Tensor, options: Keywords) -> Tensor:
        """`F.embedding` or `F.embedding_bag`."""
        table, padding = weight.table, options.get("padding_idx")
        by_frequency, max_norm = options.get("scale_grad_by_freq"), options.get("max_norm")
        if by_frequency or max_norm is not None:
            check_options(table.array.path, max_norm, by_frequency, self._engine.context.settings)
        if len(table.array.shape) != 2:
            raise RuntimeError(f"{func.__name__} needs a matrix, and {table.array.path} is {table.array}.")
        lookup = self._find(table, ids)
        if max_norm is not None:
            table.require_numbered("max_norm")
            lookup = self._renormalize(lookup, max_norm, options.get("norm_type", 2.0))
        if padding is not None:
            padding += table.array.rows * (padding < 0 and not table.keyed)
            hits = np.flatnonzero(lookup.batch.ids[lookup.index] == padding)
            padding = int(lookup.positions[hits[0]]) if len(hits) else None
            lookup.padded = padding is not None
        if func is functional.embedding and padding is None and not by_frequency:
            return self._gather(weight, lookup, ids.shape)
        assert lookup.rows is not None
        rows = from_numpy(lookup.rows[: lookup.batch.counts[table.param]].copy())
        rows = self._attach(weight, lookup, rows, self._backward.receive_distinct)
        places = lookup.positions
        if by_frequency:  # What `embedding_bag` makes of it depends on the order of the rows.
            order = lookup.batch.distinct(table.param).argsort()
            rows, ranks = rows[order], order.argsort()
            places, padding = ranks[places], None if padding is None else int(ranks[padding])
        positions = torch.from_numpy(places).view(ids.shape).to(table.device, _signed(ids).dtype)
        # A sparse gradient names just the rows that took part, and needs no sort.
        sparse = not by_frequency and options.get("mode") != "max"
        found: Tensor = func(
            positions, rows, **options | {"padding_idx": padding, "max_norm": None, "sparse": sparse}
        )
        return found

    def select(self, weight: TableWeight, ids: Tensor, wrap: bool = False) -> Tensor:
        """`weight[ids]`. With `wrap`, negative ids count from the end."""
        return self._gather(weight, self._find(weight.table, ids, wrap), ids.shape)

    def read(self, table: TableHandle) -> Any:
        """A copy of a table: an array, or `KeyedRows`."""
        return self._frontend.read(self._engine, table.param)

    def whole(self, weight: TableWeight, why: str) -> Tensor:
        """All of a table, for the operation `why`."""
        table = weight.table
        table.require_numbered(why)
        values = from_numpy(self.read(table))
        if not (torch.is_grad_enabled() and weight.requires_grad):
            return values
        if table.param not in self._warned:
            self._warned.add(table.param)
            warn(
                f"{why} reads all of the table {table.array.path} and takes its gradient, so a step costs "
                f"all its {table.array.rows:,} rows. Look up the rows that you need, or use torch.no_grad()."
            )
        tracked: Tensor = _from_table(weight, [values], partial(self._backward.receive_whole, table))
        return tracked

    def _find(self, table: TableHandle, ids: Tensor, wrap: bool = False) -> Lookup:
        if ids.dtype not in ID_DTYPES or (ids.dtype is torch.uint64 and not table.keyed):
            raise RuntimeError(f"The ids for {table.array.path} must be int64 or int32, not {ids.dtype}.")
        flat, forward = _signed(ids).numpy(force=True).reshape(-1), self._thread.forward
        if wrap:
            flat = _wrapped(flat, table)
        if forward is None:
            if torch.is_grad_enabled():
                self._begin_step()
        elif forward.recorder is not None:
            forward.recorder.note_lookup(table.param, ids, table.array.path if table.keyed else None)
        else:
            forward.lookups += 1
            guesses = forward.guessed.get(table.param, [])
            for guess in guesses if forward.version == self._engine.shards.version else ():
                expected = guess.batch.ids[guess.index]
                if expected.tobytes() == flat.astype(np.int64, copy=False).tobytes():
                    guesses.remove(guess)
                    return guess
            forward.missed = True
        return self._pull([(table.param, flat)], self._thread.own_rows)[0]

    def _guess(self, forward: _Forward, guesses: list[tuple[int, Tensor]]) -> None:
        wanted = [
            (param, _signed(ids).numpy().reshape(-1)) for param, ids in guesses if ids.dtype in ID_DTYPES
        ]
        with contextlib.suppress(_BadIdError):  # If the guess was right, the look-up raises it again.
            lookups = self._pull(wanted, self._thread.guessed_rows, wrap=True) if wanted else []
            _expand([lookup for lookup in lookups if lookup.table.param in self._gathered])
            for lookup in lookups:
                forward.guessed.setdefault(lookup.table.param, []).append(lookup)

    def _pull(self, wanted: list[tuple[int, NDArray]], scratch: Scratch, wrap: bool = False) -> list[Lookup]:
        try:
            batch = IdBatch(self._partitioner, wanted)
            if len(batch.all_ids) and batch.all_ids.min() < 0:  # To the engine, -1 is no row.
                _refuse_negative(wanted, self.tables)
        except IndexError as error:
            if not wrap:
                raise _BadIdError(*error.args) from None
            return self._pull([(p, _wrapped(ids, self.tables[p])) for p, ids in wanted], scratch)
        rows = self._frontend.pull(self._engine, batch.unique, (), scratch)
        return [Lookup(self.tables[p], batch, index, rows[p]) for index, (p, _) in enumerate(wanted)]

    def _gather(self, weight: TableWeight, lookup: Lookup, shape: tuple[int, ...]) -> Tensor:
        if lookup.values is None:
            self._gathered.add(lookup.table.param)
            _expand([lookup])
        assert lookup.values is not None
        values = lookup.values.reshape(tuple(shape) + lookup.values.shape[1:])
        return self._attach(weight, lookup, from_numpy(values), self._backward.receive)

    def _attach(
        self, weight: TableWeight, lookup: Lookup, values: Tensor, receive: Callable[[Lookup, Tensor], None]
    ) -> Tensor:
        lookup.rows = lookup.values = None
        if lookup.table.device.type != "cpu":
            values = values.to(lookup.table.device)
        return _from_table(weight, [values], partial(receive, lookup)) if torch.is_grad_enabled() else values

    def _renormalize(self, lookup: Lookup, max_norm: float, order: float) -> Lookup:
        """Writes back the rows that `max_norm` shortens, as PyTorch does."""
        engine, param = self._engine, lookup.table.param
        if self._thread.forward is not None:
            self._thread.forward.guessed.pop(param, None)
        (lookup,) = self._pull([(param, lookup.batch.ids[lookup.index])], self._thread.own_rows)
        assert lookup.rows is not None
        rows = lookup.rows[: lookup.batch.counts[param]]
        before, tensor = rows.copy(), from_numpy(rows)
        torch.embedding_renorm_(tensor, torch.arange(len(rows), device="cpu"), max_norm, order)
        changed = (to_numpy(tensor) != before).any(axis=1)
        tasks = {
            shard: partial(Store.scatter, given={param: (ids[changed[span]], rows[span][changed[span]])})
            for _, shard, ids, span, *_ in lookup.batch.unique.parts
            if changed[span].any()
        }
        with engine.lock:
            engine.shards.run(tasks)
        return lookup


class _BadIdError(IndexError):
    """An id that is out of range. Unlike a server's error, a wrong guess of the ids may cause it."""


def partitioner_of(engine: Engine) -> Partitioner:
    """Gives the `IdPartitioner` for some tables and their counts of ids."""
    return functools.lru_cache(maxsize=256)(partial(IdPartitioner, engine.shards.layout))


def check_options(path: str, max_norm: float | None, by_frequency: Any, job: Settings) -> None:
    """Refuses the options of an embedding that would make this job train otherwise than the plain script."""
    if max_norm is not None and (job.trainers > 1 or job.replaceable):
        why = "max_norm, which rewrites rows during each trainer's forward pass"
    elif by_frequency and job.trainers > 1:
        why = "scale_grad_by_freq, which would count ids in each trainer's batch alone"
    else:
        return
    cause = "several trainers" if job.trainers > 1 else "--max-replacements"
    raise ValueError(f"The table {path} has {why}. With {cause} that is not the same training: remove it.")


def _expand(lookups: list[Lookup]) -> None:
    """Gives look-ups their `values`, in one call that all the cores share."""
    moves: list[Any] = []
    for lookup in lookups:
        array, positions = lookup.table.array, lookup.positions
        lookup.values = np.empty((len(positions), *array.shape[1:]), array.dtype)
        moves.append((lookup.rows, positions, lookup.values))
    _native.gather(tuple(moves))


def _signed(ids: Tensor) -> Tensor:
    return ids.view(torch.int64) if ids.dtype is torch.uint64 else ids


def _wrapped(ids: NDArray, table: TableHandle) -> NDArray:
    rows = 0 if table.keyed else table.array.rows
    return np.where((ids < 0) & (ids >= -rows), ids + np.int64(rows), ids)


def _refuse_negative(wanted: list[tuple[int, NDArray]], tables: list[TableHandle]) -> None:
    for param, ids in wanted:
        if len(ids) and not tables[param].keyed and (lowest := ids.min()) < 0:
            table = tables[param].array
            raise IndexError(
                f"The id {lowest} is before the start of {table.path}, which has {table.rows} rows."
            )
