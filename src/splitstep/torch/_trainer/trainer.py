"""`Trainer`: the user's side of a PyTorch training job."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, Literal, Self, final

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from splitstep._checkpoint.matching import WarmStart
from splitstep._cluster.context import ProcessContext, current_context
from splitstep._cluster.settings import Settings
from splitstep._cluster.transport import JOIN_SECONDS
from splitstep._engine.checkpoints import Checkpoint
from splitstep._engine.engine import Engine
from splitstep._engine.frontend import Options
from splitstep._spec.keyed import KeyedOption
from splitstep._spec.strategies import (
    Geo,
    Hybrid,
    Servers,
    Strategy,
    check_combine,
    choose_strategy,
    is_synchronous,
)
from splitstep._tables import _native
from splitstep.torch._trainer.backward import BackwardHooks, check_weight
from splitstep.torch._trainer.deferred import DeferredTensor
from splitstep.torch._trainer.frontend import TorchFrontend
from splitstep.torch._trainer.gradients import TableGradients
from splitstep.torch._trainer.id_programs import tensors_in
from splitstep.torch._trainer.inventory import EMBEDDINGS, Inventory, spec_of, unwrapped
from splitstep.torch._trainer.lookups import RowFetcher, check_options
from splitstep.torch._trainer.optimizers import BoundOptimizer, model_spec
from splitstep.torch._trainer.plan import TorchPlan
from splitstep.torch._trainer.snapshots import Snapshots
from splitstep.torch._trainer.state_dicts import StateDicts
from splitstep.torch._trainer.stepping import Stepper
from splitstep.torch._trainer.tensors import Hook, to_numpy
from splitstep.torch._trainer.weight import TableHandle, TableWeight


@final
class Trainer:
    """Makes a PyTorch model and its optimizers part of the job, in place. The script's loop stays as it is.

    Every trainer process constructs it, and starts with trainer 0's values. From then on the weights of
    embeddings are tables, which cost only the rows that a batch touches, `backward` gives the gradient of the
    job's loss, and `optimizer.step` updates the job's model.

    Args:
        model: A `torch.nn.Module`.
        optimizers_and_schedulers: All the model's optimizers, and whatever else has a `state_dict` for
            checkpoints to hold. With no optimizer the model is only evaluated.
        strategy: By default `AllReduce()` in a job with no servers, else `Hybrid()`, or `Servers()` if
            processes can be replaced.
        tables: The paths of further params that are looked up by rows.
        keyed: The paths of tables whose rows are stored by 64-bit key, or a `Keyed` for each path.
        lazy: `True`, or tables' paths: update only the rows that were looked up, whatever the optimizer.
        combine: "mean" weighs the trainers' losses; "sum" adds them.
        checkpoint: Saves as the job goes, and resumes from the newest save.
        start_from: A checkpoint's path, or a `WarmStart`, to take start values from.
        timeout: Seconds that a step may wait for a trainer or a server, or `None`.

    Example:
        >>> trainer = splitstep.torch.Trainer(model, optimizer)
        >>> for batch in batches:
        ...     x, y = splitstep.job().shard(batch)
        ...     optimizer.zero_grad()
        ...     loss_fn(model(x), y).backward()
        ...     optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module,
        *optimizers_and_schedulers: Any,
        strategy: Strategy | None = None,
        tables: Iterable[str] | None = None,
        keyed: KeyedOption = None,
        lazy: bool | Iterable[str] = False,
        combine: Literal["mean", "sum"] = "mean",
        checkpoint: Checkpoint | None = None,
        start_from: str | os.PathLike[str] | WarmStart | None = None,
        timeout: float | None = 1800,
    ) -> None:
        context = current_context()
        context.check()
        check_combine(combine, None)
        model, settings = unwrapped(model), context.settings
        strategy = _choose_strategy(strategy, context)
        optimizers, schedulers = _sort_out(optimizers_and_schedulers)
        if previous := model.__dict__.get(_ATTRIBUTE):
            previous()
        self._inventory = inventory = Inventory(
            model, optimizers, tables or (), keyed, isinstance(strategy, Servers)
        )
        _check_params(inventory, settings)
        lazy_tables = _choose_lazy(lazy, inventory)
        self._optimizers = [
            BoundOptimizer(i, each, inventory, lazy_tables) for i, each in enumerate(optimizers)
        ]
        spec = model_spec(inventory, self._optimizers)
        seed = (context.gather("Trainer()", torch.initial_seed(), timeout and JOIN_SECONDS)[0] or 0) % 2**63
        options = Options(strategy, combine == "sum", seed, checkpoint, timeout, start_from=start_from)

        _make_dense_values(inventory, optimizers)
        snapshots = Snapshots(inventory, self._optimizers, schedulers, settings.index)
        if checkpoint is not None or settings.replaceable:
            snapshots.capture()  # What a checkpoint cannot hold is an error now, not at the first save.
        shared = (settings.trainers > 1 or settings.replaceable) and is_synchronous(strategy)
        self._frontend = frontend = TorchFrontend(
            inventory, self._optimizers, snapshots, shared, settings.replaceable
        )
        facts = {
            path: str(spec_of(path, param))
            for path, param in zip(inventory.paths, inventory.params, strict=True)
        }
        facts |= {
            "lazy": str([inventory.paths[param] for param in sorted(lazy_tables)]),
            "the list of optimizers and schedulers": str(snapshots.describe()),
            "the count of dense tensors": str(len(snapshots.tensors())),
        }
        self._engine = Engine(context, spec, frontend.buffers(), frontend, options, facts)
        self._attach()
        _native.use_openmp(True)

    @property
    def step_count(self) -> int:
        """How many steps the first optimizer has made."""
        recorder = self._frontend.recorder
        return recorder.step_count if recorder and recorder.repeating else self._engine.step_count

    @property
    def weight(self) -> float | None:
        """This trainer's weight in the job's loss, for the next `backward` alone.

        With `None` it is the leading size of the model's inputs.
        """
        return self._backward.weight

    @weight.setter
    def weight(self, value: float | None) -> None:
        self._backward.weight = check_weight(value, self._engine.options.sums)

    @property
    def extra(self) -> dict[str, Any]:
        """A JSON dict of this trainer's own, saved with each checkpoint."""
        return self._engine.checkpoints.extra

    @extra.setter
    def extra(self, value: dict[str, Any]) -> None:
        self._engine.checkpoints.extra = value

    @property
    def plan(self) -> TorchPlan:
        """Where each param lives, and what its update costs."""
        engine = self._engine
        with engine.lock:
            counts = engine.shards.key_counts() if engine.model.keyed and engine.usable else {}
        strategy, trainers = engine.options.strategy, engine.client.trainers
        return TorchPlan(self._inventory, self._optimizers, engine.layout, strategy, trainers, counts)

    def stats(self) -> dict[str, Any]:
        """The figures of the live view: this trainer's, and each server's load and memory."""
        with self._engine.lock:
            self._engine.check()
            return self._engine.stats()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves all that is needed to go on. Every trainer that has not joined calls it."""
        with self._engine.lock:
            self._engine.check("save")
            with self._frontend.snapshots.present_generators():
                self._engine.checkpoints.save(path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint of any layout. Every trainer that has not joined calls it."""
        with self._engine.lock:
            self._engine.check("restore")
            self._engine.checkpoints.restore(path)

    def join(self) -> None:
        """Says "no more batches for now", and returns when every trainer has. Stepping may go on after."""
        with self._engine.lock:
            self._engine.check("join")
            self._stepper.save_if_due()
            self._engine.join()

    def close(self) -> None:
        """Joins for good, and saves a `Checkpoint`'s last steps. The model can still be read and called."""
        with self._engine.lock:
            self._engine.close()
        _native.use_openmp(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, frames: TracebackType | None) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._engine.abandon(error)

    def _attach(self) -> None:
        """Turns the tables' weights into stand-ins, and hooks into the model and the optimizers."""
        engine, frontend, inventory, model = (
            self._engine,
            self._frontend,
            self._inventory,
            self._inventory.model,
        )
        frontend.gradients = gradients = TableGradients(engine, frontend.shared, frontend.recorder)
        self._stepper = stepper = Stepper(engine, frontend, inventory, self._optimizers, gradients)
        self._backward = backward = BackwardHooks(engine, frontend, inventory, gradients, stepper.begin)
        self._state_dicts = StateDicts(
            engine, inventory, self._optimizers, lambda: frontend.pull_dense(engine)
        )
        self._lookups = lookups = RowFetcher(
            engine, frontend, backward, stepper.begin, self._state_dicts.overwrite
        )
        for number in inventory.tables:
            param = inventory.params[number]
            spec, keyed = inventory.spec(number), number in inventory.keyed
            table = TableHandle(number, spec, param.dtype, param.device, lookups, gradients, keyed)
            lookups.tables.append(table)
            _become(param, TableWeight.of(table))
        gradients.handles += lookups.tables
        for number in inventory.served if frontend.shared else ():
            param, spec = inventory.params[number], inventory.spec(number)
            gradients.handles.append(
                TableHandle(number, spec, param.dtype, param.device, lookups, gradients, False, param)
            )

        handles = [*backward.watch(), *self._state_dicts.watch()]
        holders = Counter(module for number in inventory.tables for module, _ in inventory.owners[number])
        for module in model.modules():
            if module is model or sum(holders[inner] for inner in module.modules()) > 1:
                handles.append(module.register_forward_pre_hook(Hook(self._enter), with_kwargs=True))
                handles.append(
                    module.register_forward_hook(Hook(self._leave), with_kwargs=True, always_call=True)
                )
        self._undo: list[Callable[[], None]] = [handle.remove for handle in handles]
        self._undo += [stepper.take_over(bound, lambda: backward.running) for bound in self._optimizers]
        model.__dict__[_ATTRIBUTE] = Hook(self._detach)

    def _detach(self) -> None:
        """Gives the model and its optimizers their values back, for another Trainer."""
        if not self._engine.closed:
            raise RuntimeError("This model already has an ss.torch.Trainer. close() that one first.")
        params = self._inventory.params
        for table in self._lookups.tables:
            table.require_numbered("A second ss.torch.Trainer for one model")
        for bound in self._optimizers:
            states = self._state_dicts.read_state(bound)
            bound.drop_stand_ins()
            bound.optimizer.state.update({params[number]: state for number, state in states.items() if state})
        self._frontend.gradients.adopt((), {})
        while self._undo:
            self._undo.pop()()
        for number in self._inventory.tables:
            _become(params[number], params[number].detach().clone())
        del self._inventory.model.__dict__[_ATTRIBUTE]

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs, is_model = tensors_in((args, kwargs)), module is self._inventory.model
        if module.training and torch.is_grad_enabled():
            self._stepper.begin(inputs[0].shape[0] if is_model and inputs and inputs[0].dim() else 0)
            if is_model and inputs:
                self._engine.note_batch(
                    to_numpy(x) for x in inputs if x.layout is torch.strided and not x.is_nested
                )
        if self._lookups.tables:
            self._lookups.enter(module, inputs, is_model)

    def _leave(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        self._lookups.leave(module)
        if self._frontend.shared and module is self._inventory.model and torch.is_grad_enabled():
            *kwargs, output = kwargs_and_output  # After an error PyTorch leaves the keywords out.
            sizes = {x.size(0) for x in tensors_in((args, kwargs)) if x.dim()}
            self._backward.note_call(sizes, tensors_in([output]))


_ATTRIBUTE = "_splitstep_detach"  # Of a model that has a Trainer.


def _choose_strategy(strategy: Strategy | None, context: ProcessContext) -> Strategy:
    settings = context.settings
    if settings.verify:
        raise ValueError(
            "--verify replays a loss function, and a PyTorch script owns its loop. To check one, compare the "
            "job's results with those of the script under plain `python`."
        )
    if isinstance(strategy, Geo):
        raise ValueError(
            "ss.torch.Trainer has no Geo. For trainers that do not wait, use Servers(staleness=...)."
        )
    if isinstance(strategy, Servers) and strategy.delay_compensation:
        raise ValueError(
            "ss.torch.Trainer has no delay_compensation: a gradient may come from several pulls."
        )
    if strategy is None and settings.servers and not settings.replaceable:
        return Hybrid()
    return choose_strategy(strategy, settings.trainers, settings.servers)


def _sort_out(objects: Iterable[Any]) -> tuple[list[Optimizer], list[Any]]:
    optimizers: list[Optimizer] = []
    schedulers = []
    for given in objects:
        if isinstance(given, Optimizer):
            if given in optimizers:
                raise ValueError(f"ss.torch.Trainer was given the same {type(given).__name__} twice.")
            optimizers.append(given)
        elif (
            hasattr(given, "state_dict")
            and hasattr(given, "load_state_dict")
            and not isinstance(given, nn.Module)
        ):
            schedulers.append(given)
        else:
            raise TypeError(
                f"After the model, ss.torch.Trainer takes optimizers and schedulers, not a "
                f"{type(given).__name__}. Put several models into one nn.ModuleDict."
            )
    return optimizers, schedulers


def _choose_lazy(lazy: bool | Iterable[str], inventory: Inventory) -> frozenset[int]:
    if isinstance(lazy, bool):
        return frozenset(inventory.tables if lazy else ())
    chosen = inventory.select(lazy, "lazy")
    for param in chosen.difference(inventory.tables):
        raise ValueError(
            f"lazy lists {inventory.paths[param]}, which is no table. `tables=` can make it one."
        )
    return chosen


def _check_params(inventory: Inventory, settings: Settings) -> None:
    for path, param in zip(inventory.paths, inventory.params, strict=True):
        if isinstance(param, TableWeight):
            raise RuntimeError(
                f"{path} is a table of another ss.torch.Trainer. Give one Trainer all that share it."
            )
    for number in inventory.tables:
        if inventory.params[number].grad is not None:
            raise RuntimeError(
                f"{inventory.paths[number]} has a gradient. Call zero_grad() before ss.torch.Trainer."
            )
        if inventory.params[number]._backward_hooks or inventory.params[number]._post_accumulate_grad_hooks:
            raise ValueError(
                f"The table {inventory.paths[number]} has a hook on its gradient, which holds only the rows "
                "that were looked up. Put the hook on those rows, or detach the ones that are not to learn."
            )
    for path, module in inventory.model.named_modules():
        if isinstance(module, EMBEDDINGS):
            check_options(f"{path}.weight".lstrip("."), module.max_norm, module.scale_grad_by_freq, settings)
    for number in inventory.keyed:
        if any(getattr(module, "max_norm", None) is not None for module, _ in inventory.owners[number]):
            raise ValueError(f"keyed lists {inventory.paths[number]}, whose max_norm needs numbered rows.")
    for number in (
        range(len(inventory.sharded), len(inventory.params))
        if settings.replaceable and inventory.serves_dense
        else ()
    ):
        if (param := inventory.params[number]).requires_grad and param.numel():
            raise ValueError(
                f"With --max-replacements the servers must hold all that is trained, and they cannot hold "
                f"{inventory.paths[number]}, which is {inventory.spec(number)}."
            )


def _make_dense_values(inventory: Inventory, optimizers: list[Optimizer]) -> None:
    """Computes the values and state of a deferred weight that has turned out to be no table."""
    for number in inventory.dense:
        param = inventory.params[number]
        for state in (optimizer.state.get(param, {}) for optimizer in optimizers):
            state.update(
                {
                    k: v.start_values.whole().to(v.device)
                    for k, v in state.items()
                    if isinstance(v, DeferredTensor)
                }
            )
        if isinstance(param, DeferredTensor):
            _become(param, param.start_values.whole().to(param.device))


def _become(param: Tensor, values: Tensor) -> None:
    """Changes a param's class and contents. It stays the same object, so ties and optimizers hold."""
    new = (
        values.requires_grad_(param.requires_grad)
        if isinstance(values, TableWeight)
        else nn.Parameter(values, param.requires_grad)
    )
    if isinstance(new, TableWeight):
        new._is_param = True
    ours = ("table", "_storage", "_rows", "_is_param")
    new.__dict__.update({name: value for name, value in param.__dict__.items() if name not in ours})
    torch.utils.swap_tensors(param, new)
