"""`Trainer`: the user's side of a training job. A strategy's engine does the stepping."""

import contextlib
import dataclasses
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, Self, final

import jax
import numpy as np

from splitstep._cluster import session
from splitstep._cluster.roll_call import Act, Outcome
from splitstep._cluster.session import JOIN_SECONDS
from splitstep._jax.transpiler.calls import flatten_call
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.model import Lazy, trace_model
from splitstep._jax.transpiler.plan import Plan
from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout, place
from splitstep._spec.strategies import Geo, Strategy, choose_strategy, is_synchronous
from splitstep._train import keeper
from splitstep._train.agreement import agree
from splitstep._train.arguments import Weight, check_settings, make_task
from splitstep._train.asynchronous import Asynchronous
from splitstep._train.carried import Carried
from splitstep._train.checkpoint import Checkpoint
from splitstep._train.engine import Engine, Setup, Task
from splitstep._train.geo import Geographic
from splitstep._train.prefetch import Prefetcher
from splitstep._train.progress import Progress
from splitstep._train.seat import Seat
from splitstep._train.synchronous import Synchronous
from splitstep._train.verifier import require_verifiable

Drawn = tuple[Task, dict[str, Any]]  # With `extra` as it was then.
_STEP_KEYS = 0x5354_4550  # Keeps `key()` apart from the keys that `init` derives from the same seed.


@final
class Trainer:
    """Trains `loss_fn` with an optax optimizer on whatever devices, trainers and servers the job has.

    Every trainer process constructs it. A synchronous round is one optax update on the weighted mean of
    the trainers' losses.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`, written for one device.
        optimizer: An optax optimizer.
        init: A function from a PRNG key to the params, or the params themselves.
        strategy: By default `AllReduce()` in a job with no servers, else `Servers()`.
        seed: For `init`, `state` and `key()`.
        lazy: `True`, or tables' paths: update only the rows that were looked up, whatever the optimizer.
        combine: "mean" weighs the trainers' losses; "sum" adds them.
        weight: `weight(batch)`, for "mean". By default the batch's leading size.
        has_aux: `loss_fn` returns `(loss, aux)`.
        state: What is carried but not trained: a pytree, or a function of a key. Then
            `loss_fn(params, state, batch, *args)` returns `(loss, new_state)` or `(loss, (new_state, aux))`.
        checkpoint: Saves as the job goes, and resumes from the newest save.
        timeout: Seconds that a round may wait for a trainer or a server, or `None`.

    Example:
        >>> with splitstep.Trainer(loss_fn, optax.adagrad(0.05), init) as trainer:
        ...     for batch in batches:
        ...         loss = trainer.step(splitstep.job().shard(batch))
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        init: Any,
        *,
        strategy: Strategy | None = None,
        seed: int = 0,
        lazy: Lazy = False,
        combine: Literal["mean", "sum"] = "mean",
        weight: Weight | None = None,
        has_aux: bool = False,
        state: PyTree = None,
        checkpoint: Checkpoint | None = None,
        timeout: float | None = 1800,
    ) -> None:
        member = session()
        member.check()
        check_settings(seed, combine, weight, checkpoint, timeout)
        strategy = choose_strategy(strategy, member.settings.trainers, member.settings.servers)
        model = trace_model(loss_fn, optimizer, init, lazy)
        layout = place(model.spec, strategy, member.settings.servers)
        setup = Setup(loss_fn, has_aux, combine == "sum", model, strategy, Carried(state, seed), int(seed))
        if member.settings.verify:
            require_verifiable(setup)

        self._weight = weight
        self._x64 = jax.enable_x64.value
        self._lock = threading.RLock()
        self._closed = False
        self._prefetcher: Prefetcher[Drawn] | None = None
        # Starting is no round: a table takes its time to fill, however short the steps are.
        self._seat = seat = Seat(member, timeout and max(timeout, JOIN_SECONDS))
        self._progress = Progress(seat.meter)
        agree(seat, setup, checkpoint)
        self._engine = _engine_for(seat, setup, layout)
        self._keeper = keeper.Keeper(self._engine, checkpoint)
        self._keeper.open()
        seat.timeout = timeout
        for shards in self._engine.groups:
            shards.set_timeout(timeout)
        if seat.trainers > 1:
            member.attendants[seat.owner] = self._attend
        member.farewells.append(weakref.WeakMethod(self._pause))

    @property
    def step_count(self) -> int:
        """How many updates have been applied."""
        return self._engine.step_count

    @property
    def extra(self) -> dict[str, Any]:
        """A JSON dict of this trainer's own, saved with each checkpoint."""
        return self._keeper.extra

    @extra.setter
    def extra(self, value: dict[str, Any]) -> None:
        self._keeper.extra = value

    @property
    def plan(self) -> Plan:
        """The plan in force. Which params are tables is known from the first step on."""
        return self._engine.plan()

    def step(self, batch: PyTree, *args: PyTree, optimizer_args: Mapping[str, PyTree] | None = None) -> Any:
        """One update from this trainer's `batch`. Returns the loss, or `(loss, aux)` with `has_aux`.

        Args:
            batch: A pytree of arrays with one leading size.
            args: Never split. Arrays and numbers are traced; bools, strings and `None` are static.
            optimizer_args: Keywords for `optimizer.update`.
        """
        with self._using("step"):
            loss, aux = self._step(
                make_task(batch, args, optimizer_args, self._weight), self._keeper.snapshot()
            )
        return (loss, aux) if self._engine.setup.has_aux else loss

    def fit(self, batches: Iterable[PyTree]) -> np.ndarray[Any, Any]:
        """Steps through `batches`, then joins. Returns the losses.

        Another thread draws each batch one step ahead.
        """

        def prepare(batch: PyTree) -> Drawn:
            with jax.enable_x64(self._x64):
                task = make_task(batch, (), None, self._weight, copy=True)
                selection = self._engine.evaluator.select_ahead(task.call) if task.weight else None
            return dataclasses.replace(task, selection=selection), self._keeper.snapshot()

        total, source, losses = operator.length_hint(batches) or None, iter(batches), []
        with self._using("fit"):
            if self._prefetcher is None or self._prefetcher.source is not source:
                self._prefetcher = Prefetcher(source)
            drawn = self._prefetcher.run(prepare)
        with contextlib.closing(drawn), self._progress.bar(self._engine.setup.model.name, total) as advance:
            for task, extra in drawn:
                with self._using("fit"):
                    losses.append(self._step(task, extra)[0])
                advance()
        self._prefetcher = None
        self.join()
        return np.array(losses)

    def key(self) -> jax.Array:
        """A PRNG key that depends only on the seed, the step and this trainer's index."""
        with jax.enable_x64(self._x64):
            parts = np.array(
                [_STEP_KEYS, self._seat.index, *divmod(self._engine.own_steps, 2**32)], np.uint32
            )
            key: jax.Array = _fold_in(jax.random.key(self._keeper.seed), parts)
        return key

    def join(self) -> None:
        """Says "no more batches for now", and returns when every trainer has. Stepping may go on after."""
        with self._using("join"):
            self._idle(Act("join"))

    def close(self) -> None:
        """Joins for good. The model can still be read."""
        if not self._closed:
            try:
                if self._seat.usable:
                    with self._using("close"):
                        self._idle(self._seat.act("close"))
                elif self._seat.trainers > 1:
                    self._seat.session.check()
            finally:
                self._retire()

    def apply(self, fn: Callable[..., PyTree], batch: PyTree, *args: PyTree) -> PyTree:
        """`fn(params, batch, *args)`, or `fn(params, state, batch, *args)`, on only the rows it looks up."""
        with self._using():
            if self._engine.carried.arrays:
                self._engine.refresh()
            return self._engine.evaluator.apply(fn, flatten_call(batch, args))

    def params(self) -> PyTree:
        """A copy of all the params, in this host's memory."""
        skeleton = self._engine.setup.model.params
        with self._using():
            return skeleton.on_host(self._engine.shards.read(range(len(skeleton.leaves))))

    def opt_state(self) -> PyTree:
        """A copy of the optimizer's state, in this host's memory."""
        model = self._engine.setup.model
        with self._using():
            numbers = range(len(model.params.leaves), len(model.leaves))
            return model.split.state.on_host(self._engine.shards.read(numbers))

    def state(self) -> PyTree:
        """A copy of the carried state, or `None` if there is none."""
        with self._using():
            self._engine.refresh()
            carried = self._engine.carried
            return carried.skeleton and carried.skeleton.on_host([np.array(a) for a in carried.arrays])

    def stats(self) -> dict[str, Any]:
        """The figures of the live view: this trainer's, and each server's load and memory."""
        with self._using():
            shards = self._engine.groups[-1]
            servers = shards.ask("load", dict.fromkeys(range(shards.layout.servers), ()))
            return self._progress.figures() | {"step": self.step_count, "servers": list(servers.values())}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves all that is needed to go on. Every trainer that has not joined calls it."""
        with self._using("save"):
            self._keeper.ask("save", path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint of any layout. Every trainer that has not joined calls it."""
        with self._using("restore"):
            self._keeper.ask("restore", path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        if self._seat.trainers > 1 and not self._seat.session.stopped:
            self._seat.session.abandon(error)
        self._retire()

    @contextlib.contextmanager
    def _using(self, change: str | None = None) -> Iterator[None]:
        with self._lock, jax.enable_x64(self._x64):
            self._seat.check()
            if change and self._closed:
                raise RuntimeError(
                    f"This Trainer is closed: call {change}() before close(), or inside `with`."
                )
            yield

    def _step(self, task: Task, extra: dict[str, Any]) -> tuple[NDArray, PyTree]:
        started_at = time.perf_counter()
        loss, aux = self._engine.step(task)
        self._keeper.settled = extra
        self._progress.count(self.step_count, float(loss), task.examples, started_at)
        self._keeper.after_step()
        return loss, aux

    def _pause(self) -> None:
        if not self._closed and self._seat.usable:
            with self._using():
                self._keeper.settled = self._keeper.snapshot()
                self._engine.hand_in()
                self._progress.report()
                self._keeper.obey_signal()

    def _idle(self, act: Act) -> None:
        self._pause()
        self._seat.meet(act)
        self._engine.catch_up()
        self._keeper.obey_signal()

    def _attend(self, outcome: Outcome) -> None:
        with self._using():
            if outcome.act.kind in keeper.KINDS:
                self._keeper.attend(outcome)
            else:
                self._engine.attend(outcome)
                self._keeper.obey_signal()

    def _retire(self) -> None:
        self._closed = True
        self._keeper.close()
        self._seat.session.attendants.pop(self._seat.owner, None)


def _engine_for(seat: Seat, setup: Setup, layout: Layout) -> Engine:
    if is_synchronous(setup.strategy):
        return Synchronous(seat, setup, layout)
    if isinstance(setup.strategy, Geo):
        return Geographic(seat, setup, layout)
    return Asynchronous(seat, setup, layout)


@jax.jit
def _fold_in(key: jax.Array, parts: jax.Array) -> jax.Array:
    for part in parts:
        key = jax.random.fold_in(key, part)
    return key
