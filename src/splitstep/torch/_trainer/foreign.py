"""Optimizers that have no row program: the user's own class runs on each shard, which loads PyTorch for it.

That is exact if a row's update depends on no other row or param, which a trial on a few rows decides.
"""

import collections
import contextlib
import io
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from splitstep._spec.arrays import ArraySpec, Gradient, Gradients, NDArray, Rows, no_rows
from splitstep._tables.store import Store
from splitstep._tables.torch_rule import OptimizerStep, Slots
from splitstep.torch._trainer.tensors import from_numpy, to_numpy, torch_dtype

STARTED = "_started"  # Whether the optimizer has made its state.
_TRIAL_ROWS = 6
_TRIAL_SCALES = (1.0, 1e3, 1e-3, 1.0, 30.0, 0.1)  # Of the gradients, so that a threshold is crossed.
_NOT_ATTRIBUTES = ("state", "param_groups", "step")


def pickled_attributes(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> bytes:
    """What an optimizer is made of besides its class, params and state."""

    class _AttributePickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> None:
            if isinstance(value, nn.Parameter | nn.Module | Optimizer):
                raise TypeError(f"it holds a {type(value).__name__} outside its param_groups")

    attributes = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _NOT_ATTRIBUTES and not name.startswith("_optimizer_")
    }
    settings = [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in groups]
    with io.BytesIO() as file:
        _AttributePickler(file).dump((attributes, settings))
        return file.getvalue()


def _rebuild(kind: type[Optimizer], attributes: bytes, params: Sequence[list[Tensor]]) -> Optimizer:
    """The optimizer on other params. Its constructor is not run, since we do not know its arguments."""
    own, settings = pickle.loads(attributes)
    groups = [
        {**group, "params": [param.requires_grad_() for param in some]}  # Some pass over any other.
        for group, some in zip(settings, params, strict=True)
    ]
    optimizer = kind.__new__(kind)
    Optimizer.__setstate__(optimizer, {**own, "state": collections.defaultdict(dict), "param_groups": groups})
    return optimizer


class ForeignState:
    """The `StateFormat` of a foreign optimizer, as a trial finds it. It raises unless that is exact.

    Attributes:
        sparse: Whether the optimizer insists on sparse gradients.
    """

    def __init__(
        self, optimizer: Optimizer, group: Mapping[str, Any], param: ArraySpec, is_table: bool, keyed: bool
    ) -> None:
        self.sparse = False
        self._fills: dict[str, float] = {}
        dtype = torch_dtype(param.dtype)
        shape = (_TRIAL_ROWS, *param.shape[1:]) if is_table else param.shape
        if "lr" in group and not group["lr"]:  # At the start of a warm-up, any optimizer would pass.
            group = {**group, "lr": 0.01}
        try:
            attributes = pickled_attributes(optimizer, [group])
            with torch.random.fork_rng(devices=[]):
                states = self._try(type(optimizer), attributes, shape, dtype, is_table)
                if keyed:
                    self._fills = self._find_fills(optimizer, group, shape, dtype)
        except Exception as error:
            raise TypeError(
                f"{type(optimizer).__name__} cannot update {param.path} on a shard: {error}. Give that "
                "param to another optimizer, such as Adagrad or Adam, and pass both to ss.torch.Trainer."
            ) from error
        specs = {STARTED: ArraySpec(STARTED, (), np.dtype(bool))}
        self._numbers = {key for key, value in states.items() if not isinstance(value, Tensor)}
        for key, value in states.items():
            array = to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
            by_rows = is_table and array.ndim
            specs[key] = ArraySpec(
                key, (param.rows, *array.shape[1:]) if by_rows else array.shape, array.dtype
            )
        self.specs: Mapping[str, ArraySpec] = specs

    def flatten(self, state: dict[str, Any]) -> Mapping[str, Tensor | float]:
        if state and state.keys() != self.specs.keys() - {STARTED}:
            expected = sorted(self.specs.keys() - {STARTED})
            raise ValueError(f"The optimizer's state has the keys {sorted(state)}, and not {expected}.")
        return dict.fromkeys(self.specs, 0) | self._fills | state | {STARTED: bool(state)}

    def unflatten(self, arrays: Mapping[str, Tensor]) -> dict[str, Any]:
        if not arrays[STARTED]:
            return {}
        return {key: x.item() if key in self._numbers else x for key, x in arrays.items() if key != STARTED}

    def _find_fills(
        self, optimizer: Optimizer, group: Mapping[str, Any], shape: tuple[int, ...], dtype: torch.dtype
    ) -> dict[str, float]:
        """What a new key's state starts as: that of a row which has never had a gradient."""
        still = {**group, "weight_decay": 0} if "weight_decay" in group else group
        param = torch.rand(shape, dtype=dtype, device="cpu")
        trial = _rebuild(type(optimizer), pickled_attributes(optimizer, [still]), [[param]])
        fills: dict[str, float] = {}
        for _ in range(2):
            param.grad = torch.zeros_like(param).to_sparse(1) if self.sparse else torch.zeros_like(param)
            trial.step()
            for key, value in trial.state[param].items():
                if isinstance(value, Tensor) and value.dim():
                    values = value.to_dense().flatten()
                    if (values != fills.setdefault(key, values[0].item())).any():
                        raise TypeError(f"the table is keyed, and a new key's {key!r} would be no one number")
        return fills

    def _try(
        self,
        kind: type[Optimizer],
        attributes: bytes,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        by_rows: bool,
    ) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        draws = torch.randn(
            1 + len(_TRIAL_SCALES), 2, *shape, generator=generator, dtype=torch.float64, device="cpu"
        )

        def run(params: int, rows: Any, dtype: torch.dtype, steps: int | None = None) -> dict[Any, Any]:
            values = [draws[0, index][rows].to(dtype, copy=True) for index in range(params)]
            optimizer = _rebuild(kind, attributes, [values])
            for scale, gradients in zip(_TRIAL_SCALES[:steps], draws[1:], strict=False):
                for value, gradient in zip(values, gradients, strict=False):
                    gradient = (gradient[rows] * scale).to(dtype)
                    value.grad = gradient.to_sparse(1) if self.sparse else gradient
                optimizer.step()
            return {None: values[0], **optimizer.state[values[0]]}

        try:
            first = run(1, ..., dtype, steps=1)
        except RuntimeError:
            self.sparse = True
            first = run(1, ..., dtype, steps=1)
        some = slice(_TRIAL_ROWS // 2) if by_rows else ...
        together, alone = run(2, ..., torch.float64), run(1, some, torch.float64)
        if first.keys() != together.keys():
            raise TypeError("the keys of its state change from step to step")
        for key, value in together.items():
            if not isinstance(value, Tensor | int | float):
                raise TypeError(f"its state holds a {type(value).__name__}")
            found, expected = torch.as_tensor(alone[key]), torch.as_tensor(value)
            follows_rows = not (by_rows and expected.dim()) or len(expected) == _TRIAL_ROWS
            expected = expected[some] if expected.dim() else expected
            if not (
                follows_rows
                and found.shape == expected.shape
                and torch.allclose(found, expected, 1e-9, 0, True)
            ):
                raise TypeError(f"an update depends on other {'rows' if by_rows else 'params'}")
        return {key: value for key, value in first.items() if key is not None}


class ForeignOptimizer:
    """The `ShardOptimizer` of a foreign class."""

    def __init__(
        self, kind: type[Optimizer], slots: Slots, formats: Mapping[int, ForeignState], lazy: frozenset[int]
    ) -> None:
        with _by_value(kind):
            self._pickled_kind = cloudpickle.dumps(kind)
        self._kind: type[Optimizer] | None = kind
        self._slots, self._formats, self._lazy = slots, formats, lazy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kind": None}

    def step(self, store: Store, gradients: Gradients, call: OptimizerStep) -> None:
        self._kind = kind = self._kind or pickle.loads(self._pickled_kind)
        groups = [
            [
                self._open(store, p, gradients.get(p))
                for p in params
                if self._slots[p][STARTED] in store.partitions
            ]
            for _, params in call.groups
        ]
        optimizer = _rebuild(kind, call.attributes, [[piece.param for piece in group] for group in groups])
        pieces = [piece for group in groups for piece in group]
        for piece in pieces:
            if state := piece.state():
                optimizer.state[piece.param] = state
        optimizer.step()
        for piece in pieces:
            piece.close(optimizer.state[piece.param])

    def _open(self, store: Store, param: int, gradient: Gradient | None) -> "_Piece":
        if gradient is None:
            gradient = no_rows(store.model.params[param])
        only_rows = param not in store.partitions or (param in self._lazy and isinstance(gradient, Rows))
        return _Piece(store, param, self._slots[param], self._formats[param], gradient, only_rows)


class _Piece:
    """A shard's rows of one param and of its state, as tensors, for one step.

    With `only_rows` they are copies of the gradient's rows, and a row of zeros. That one shows what the
    state of the other rows starts as, and lets a shard with no rows keep count.
    """

    def __init__(
        self,
        store: Store,
        param: int,
        slots: Mapping[str, int],
        form: ForeignState,
        gradient: Gradient,
        only_rows: bool,
    ) -> None:
        self._store, self._number, self._slots, self._form = store, param, slots, form
        self._ids: NDArray | None = gradient.ids if only_rows else None
        self._copies: dict[int, NDArray] = {}
        self._arrays = {key: self._tensor(number) for key, number in slots.items()}
        self.param = self._tensor(param)
        if not isinstance(gradient, Rows):
            values = from_numpy(np.array(gradient))
            self.param.grad = values.to_sparse(1) if form.sparse else values
            return
        ids = (
            torch.arange(len(gradient.ids)) if only_rows else torch.from_numpy(gradient.ids.astype(np.int64))
        )
        values = from_numpy(gradient.values.copy())
        if form.sparse:
            self.param.grad = torch.sparse_coo_tensor(
                ids[None], values, self.param.shape, check_invariants=False
            )
        else:
            self.param.grad = torch.zeros_like(self.param).index_copy_(0, ids, values)

    def state(self) -> dict[str, Any]:
        return self._form.unflatten(self._arrays)

    def close(self, state: dict[str, Any]) -> None:
        store, started = self._store, bool(self._arrays[STARTED])
        for key, value in self._form.flatten(state).items():
            if value is not self._arrays[key]:
                self._arrays[key][...] = value.to_dense() if isinstance(value, Tensor) else value
        for number, rows in self._copies.items():
            if number in store.partitions and self._ids is not None:
                if not started and number != self._number:
                    store.writable(number)[...] = rows[-1]
                store.scatter({number: (self._ids, rows[:-1])})

    def _tensor(self, number: int) -> Tensor:
        store, spec = self._store, self._store.model.arrays[number]
        if self._ids is None or not spec.shape:
            return from_numpy(store.writable(number))
        rows = self._copies[number] = np.zeros((len(self._ids) + 1, *spec.shape[1:]), spec.dtype)
        if number in store.partitions:
            store.gather({number: (self._ids, rows[:-1])})
        return from_numpy(rows)


@contextlib.contextmanager
def _by_value(kind: type) -> Iterator[None]:
    """Has the user's own classes pickled by value.

    Servers do not run the script, so they cannot import a class from a file that lies beside it.
    """
    known = cloudpickle.list_registry_pickle_by_value()
    modules = {sys.modules[base.__module__] for base in kind.__mro__ if base.__module__ not in known}
    own = [
        m
        for m in modules
        if "-packages" not in getattr(m, "__file__", "-packages")
        and m.__name__ not in sys.stdlib_module_names
    ]
    with contextlib.ExitStack() as stack:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
