"""`Trainer`: the user's side of a JAX training job. A step is `_begin`, then `_finish`."""

import contextlib
import functools
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Literal, ParamSpec, Self, final

import jax
import numpy as np

from splitstep._checkpoint.matching import WarmStart
from splitstep._cluster.client import unfinished
from splitstep._cluster.context import current_context
from splitstep._engine.checkpoints import Checkpoint
from splitstep._engine.engine import Engine
from splitstep._engine.frontend import Options
from splitstep._engine.loop import Callback, Results, evaluate
from splitstep._jax.fitting import BatchSource
from splitstep._jax.forward_backward import ForwardBackward, RunningStep
from splitstep._jax.frontend import JaxFrontend
from splitstep._jax.in_flight import StepInFlight
from splitstep._jax.inputs import StepInput, Weight, step_input
from splitstep._jax.keys import step_key
from splitstep._jax.ragged import without_padding
from splitstep._jax.transpiler.calls import flatten_call
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.model import Lazy
from splitstep._jax.transpiler.plan import Plan
from splitstep._jax.transpiler.transpile import Transpiler
from splitstep._jax.verifier import Verifier
from splitstep._spec.arrays import NDArray
from splitstep._spec.keyed import KeyedOption
from splitstep._spec.strategies import Strategy, check_combine, choose_strategy

P = ParamSpec("P")
_Begun = tuple[StepInput, RunningStep | None, dict[str, Any]]  # With `extra` as it was then.


def _refusing_pytorch(constructor: Callable[P, None]) -> Callable[P, None]:
    """Has the constructor refuse a PyTorch model.

    Checks before the arguments are bound, since a PyTorch user gives no `init`.
    """

    @functools.wraps(constructor)
    def checked(*args: P.args, **kwargs: P.kwargs) -> None:
        torch = sys.modules.get("torch")
        if torch and any(isinstance(given, torch.nn.Module) for given in (*args, *kwargs.values())):
            raise TypeError(
                "splitstep.Trainer trains a JAX loss. For a PyTorch module, use "
                "splitstep.torch.Trainer(model, optimizer), and keep your own loop."
            )
        constructor(*args, **kwargs)

    return checked


@final
class Trainer:
    """Trains `loss_fn` with an optax optimizer on whatever devices, trainers and servers the job has.

    Every trainer process constructs it. A synchronous step is one optax update on the weighted mean of
    the trainers' losses.

    Args:
        loss_fn: `loss_fn(params, batch, *args)`, written for one device.
        optimizer: An optax optimizer.
        init: A function from a PRNG key to the params, or the params themselves.
        strategy: By default `AllReduce()` in a job with no servers, else `Servers()`.
        seed: For `init`, `state` and `key()`.
        tables: Paths of params that must be tables in the loss. Without it, a large one that is not warns.
        keyed: Paths of tables whose ids are any 64-bit keys, or a `Keyed` for each such path.
        lazy: `True`, or tables' paths: update only the rows that were looked up, whatever the optimizer.
        combine: "mean" weighs the trainers' losses; "sum" adds them.
        weight: `weight(batch)`, for "mean". By default the batch's leading size.
        has_aux: `loss_fn` returns `(loss, aux)`.
        state: What is carried but not trained: a pytree, or a function of a key. Then
            `loss_fn(params, state, batch, *args)` returns `(loss, new_state)` or `(loss, (new_state, aux))`.
        combine_state: By path, how the trainers' new values of a `state` leaf become one: "mean", "max",
            "min", or "sum", which adds up their changes.
        checkpoint: Saves as the job goes, and resumes from the newest save.
        start_from: Another model's checkpoint, or a `WarmStart`, for start values. Resuming comes first.
        timeout: Seconds that a step may wait for a trainer or a server, or `None`.

    Example:
        >>> with splitstep.Trainer(loss_fn, optax.adagrad(0.05), init) as trainer:
        ...     for batch in batches:
        ...         loss = trainer.step(splitstep.job().shard(batch))
    """

    @_refusing_pytorch
    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        init: Any,
        *,
        strategy: Strategy | None = None,
        seed: int = 0,
        tables: Sequence[str] | None = None,
        keyed: KeyedOption = None,
        lazy: Lazy = False,
        combine: Literal["mean", "sum"] = "mean",
        weight: Weight | None = None,
        has_aux: bool = False,
        state: PyTree = None,
        combine_state: Mapping[str, str] | None = None,
        checkpoint: Checkpoint | None = None,
        start_from: str | os.PathLike[str] | WarmStart | None = None,
        timeout: float | None = 1800,
    ) -> None:
        context = current_context()
        context.check()
        check_combine(combine, weight)
        settings = context.settings
        strategy = choose_strategy(strategy, settings.trainers, settings.servers)
        options = Options(strategy, combine == "sum", seed, checkpoint, timeout, combine_state, start_from)
        self._transpiler = transpiler = Transpiler(
            loss_fn, optimizer, init, lazy, has_aux, settings.trainers, strategy, tables, keyed
        )
        model = transpiler.model
        lazy_paths = (
            model.lazy if isinstance(model.lazy, bool) else [model.leaves[p].path for p in sorted(model.lazy)]
        )
        verifier = Verifier(transpiler, options.sums, settings.verify) if settings.verify else None
        self._frontend = JaxFrontend(transpiler, int(seed), verifier)
        start = transpiler.start_state(state, int(seed))
        self._engine = Engine(context, model.spec, start, self._frontend, options, {"lazy": str(lazy_paths)})
        transpiler.forget_given_params()
        self._forward_backward = ForwardBackward(transpiler, self._frontend, self._engine)
        self._weight = weight
        self._generator = jax.default_prng_impl.value
        self._source: BatchSource | None = None

    @property
    def step_count(self) -> int:
        """How many updates have been applied."""
        self._finish_fit_step()
        return self._engine.step_count

    @property
    def extra(self) -> dict[str, Any]:
        """A JSON dict of this trainer's own, saved with each checkpoint."""
        return self._engine.checkpoints.extra

    @extra.setter
    def extra(self, value: dict[str, Any]) -> None:
        self._engine.checkpoints.extra = value

    @property
    def plan(self) -> Plan:
        """The plan in force. Which params are tables is known from the first step on."""
        return self._forward_backward.plan()

    def step(self, batch: PyTree, *args: PyTree, optimizer_args: Mapping[str, PyTree] | None = None) -> Any:
        """One update from this trainer's `batch`. Returns the loss, or `(loss, aux)` with `has_aux`.

        Args:
            batch: A pytree of arrays with one leading size, or with any under `weight` or `combine="sum"`.
            args: Never split. Arrays and numbers are traced; bools, strings and `None` are static.
            optimizer_args: Keywords for `optimizer.update`.
        """
        with self._using("step"):
            loss, aux = self._finish(*self._begin(batch, args, optimizer_args, copy=False))
        return (loss, aux) if self._transpiler.has_aux else loss

    def fit(
        self,
        batches: Iterable[PyTree],
        *,
        every: int | None = None,
        callback: Callable[["Trainer"], object] | None = None,
    ) -> NDArray:
        """Steps through `batches`, then joins. Returns the losses.

        It equals the `step` loop, but draws each batch while the step before it is being computed.

        Args:
            batches: This trainer's own, however many.
            every: How many steps lie between calls of `callback`.
            callback: `callback(trainer)` runs on all trainers together, even those whose batches have run
                out. It may evaluate, gather and save. If it returns true on any, `fit` returns on all.
        """
        if (every is None) != (callback is None) or not (callback is None or callable(callback)):
            raise TypeError("fit takes every=steps and callback=function together.")
        engine, losses = self._engine, []
        in_flight = StepInFlight(engine)

        def begin(batch: PyTree) -> None:
            with self._using("fit"):
                in_flight.hold(functools.partial(finish, self._begin(batch, (), None, copy=True)))
            if not engine.synchronous and engine.geo is None:  # Its gradient would only grow staler.
                in_flight.finish()

        def finish(step: _Begun) -> None:
            with self._using("fit"):
                losses.append(self._finish(*step)[0])
            advance()

        def call_back() -> object:
            stop = callback and callback(self)
            # A trainer whose batches have run out takes no step that would do this.
            engine.checkpoints.commit_extra()
            return stop

        total, iterator = operator.length_hint(batches) or None, iter(batches)
        with self._using("fit"):
            if self._source is None or self._source.iterator is not iterator:
                self._source = BatchSource(iterator, engine)
        if every is not None and callback is not None:
            engine.callback = Callback(engine, every, call_back)
        try:
            with engine.progress.bar(engine.model.name, total) as advance, in_flight:
                self._source.run(begin, in_flight, engine.callback)
            self._source = None
            self.join()
        finally:
            engine.callback = engine.upcoming = None
        return np.array(losses)

    def evaluate(
        self,
        fn: Callable[..., PyTree],
        batches: Iterable[PyTree],
        *args: PyTree,
        reduce: Literal["sum"] | None = None,
    ) -> PyTree:
        """`apply` over all the trainers' batches. Every trainer that has not joined calls it.

        Args:
            fn: As in `apply`.
            batches: This trainer's own, however many.
            args: Further arguments of `fn`.
            reduce: With "sum" the results are added up, in 64 bits. Else they are concatenated on axis 0,
                in trainer order.

        Returns:
            The same NumPy arrays on every trainer, or `None` if no trainer had a batch.
        """
        if reduce not in (None, "sum"):
            raise ValueError(f'reduce must be None or "sum", not {reduce!r}.')
        if isinstance(batches, Mapping):
            raise TypeError("evaluate takes an iterable of batches. Put a single batch in a list.")
        trees: list[Any] = []

        def results() -> Iterator[Results]:
            for batch in batches:
                pairs, tree = jax.tree.flatten_with_path(without_padding(self.apply(fn, batch, *args)))
                trees[:] = [tree]
                paths = [jax.tree_util.keystr(path) for path, _ in pairs]
                pickled = pickle.dumps(tree) if self._transpiler.trainers > 1 else b""
                yield Results(pickled, paths, [np.array(leaf) for _, leaf in pairs])

        with self._using():
            if (pooled := evaluate(self._engine, results(), sums=reduce == "sum")) is None:
                return None
        return (trees[0] if trees else pickle.loads(pooled.tree)).unflatten(pooled.arrays)

    def key(self) -> jax.Array:
        """A PRNG key that depends only on the seed, the step and this trainer's index."""
        self._finish_fit_step()
        with jax.enable_x64(self._frontend.x64):
            engine = self._engine
            return step_key(self._generator, engine.checkpoints.seed, engine.client.rank, engine.own_steps)

    def join(self) -> None:
        """Says "no more batches for now", and returns when every trainer has. Stepping may go on after."""
        with self._using("join"):
            self._engine.join()

    def close(self) -> None:
        """Joins for good, and saves a `Checkpoint`'s last steps. The model can still be read."""
        self._finish_fit_step()
        with self._engine.lock:
            self._engine.close()

    def apply(self, fn: Callable[..., PyTree], batch: PyTree, *args: PyTree) -> PyTree:
        """`fn(params, batch, *args)`, or `fn(params, state, batch, *args)`, on only the rows it looks up."""
        with self._using():
            return self._forward_backward.apply(fn, flatten_call(batch, args))

    def params(self) -> PyTree:
        """A copy of all the params, in this host's memory. A keyed table comes as `KeyedRows`."""
        tree = self._transpiler.model.params
        with self._using():
            self._engine.refresh()
            return tree.on_host(self._engine.shards.read(range(len(tree.leaves))))

    def opt_state(self) -> PyTree:
        """A copy of the optimizer's state, in this host's memory."""
        model = self._transpiler.model
        with self._using():
            self._engine.refresh()
            numbers = range(len(model.params.leaves), len(model.leaves))
            return model.split.state.on_host(self._engine.shards.read(numbers))

    def state(self) -> PyTree:
        """A copy of the carried state, or `None` if there is none."""
        with self._using():
            self._engine.refresh()
            tree = self._transpiler.state_tree(self._engine.state)
            return tree and tree.on_host([np.array(array) for array in self._engine.state])

    def stats(self) -> dict[str, Any]:
        """The figures of the live view: this trainer's, and each server's load and memory."""
        with self._using():
            return self._engine.stats()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves all that is needed to go on. Every trainer that has not joined calls it."""
        with self._using("save"):
            self._engine.checkpoints.save(path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint of any layout. Every trainer that has not joined calls it."""
        with self._using("restore"):
            self._engine.checkpoints.restore(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._engine.abandon(error)

    def _begin(
        self, batch: PyTree, args: tuple[PyTree, ...], keywords: Mapping[str, PyTree] | None, copy: bool
    ) -> _Begun:
        """Pulls, and sets JAX to work. Nothing has changed yet."""
        step = step_input(batch, args, keywords, self._weight, self._engine.options.sums, copy)
        extra = self._engine.checkpoints.copy_extra()
        return step, self._forward_backward.start(step), extra

    def _finish(
        self, step: StepInput, running: RunningStep | None, extra: dict[str, Any]
    ) -> tuple[NDArray, PyTree]:
        """Has the step committed, and makes the save that may then be due. Returns the loss and the aux."""
        engine, result, aux = self._engine, None, None
        own_loss = np.zeros((), np.float32)
        if running is not None:
            result, own_loss, aux = self._forward_backward.finish(step, running)
        if self._frontend.verifier is not None:
            self._frontend.verifier.witness(step)
        if (loss := engine.step(result, extra)) is None:
            loss = np.zeros_like(own_loss)
        engine.progress.count(engine.step_count, float(loss), step.examples, step.started_at)
        engine.checkpoints.after_step()
        return loss, aux

    @contextlib.contextmanager
    def _using(self, change: str | None = None) -> Iterator[None]:
        self._finish_fit_step()
        with self._engine.lock, jax.enable_x64(self._frontend.x64):
            self._engine.check(change)
            yield

    @staticmethod
    def _finish_fit_step() -> None:
        """Finishes the step that `fit` has in flight on this thread, when its source calls a Trainer."""
        if unfinished.step is not None:
            unfinished.step()
