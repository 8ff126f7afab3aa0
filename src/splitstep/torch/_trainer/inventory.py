"""What a model is made of: its tables, its dense params and its buffers."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from splitstep._spec.arrays import ArraySpec
from splitstep._spec.keyed import Keyed, KeyedOption, choose_keyed
from splitstep._spec.paths import PathIndex
from splitstep._spec.programs import DTYPES
from splitstep.torch._trainer.tensors import numpy_dtype

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule")


class Inventory:
    """Numbers a model's params, and those that only its optimizers have.

    Tables come first, then the other params that shards hold, and then those that stay in the trainer.

    Attributes:
        tables: The numbers of the tables.
        keyed: The settings of those that are keyed.
        sharded: The numbers of the params that shards hold: with `serves_dense`, all those of floats.
        served: Those of them that are no tables.
        why_dense: For each weight of an embedding that is no table, the reason.
        owners: By param, each module that holds it, with its name there.
        buffers: By path, the module and name of each buffer in the `state_dict`.
        aliases: The further paths of tied params and buffers, each with the first.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        tables: Iterable[str],
        keyed: KeyedOption,
        serves_dense: bool,
    ) -> None:
        self.model, self.serves_dense = model, serves_dense
        self.aliases: dict[str, str] = {}
        self.buffers: dict[str, tuple[nn.Module, str]] = {}
        self.why_dense: dict[str, str] = {}
        found, owners = self._walk(optimizers)
        self._first_paths = list(found)
        names = [*found, *(alias for alias, path in self.aliases.items() if path in found)]
        self._index = PathIndex(names)
        self._indexed = [*found, *(path for path in self.aliases.values() if path in found)]

        chosen = {path for path, param in found.items() if self._is_table(path, param, owners.get(path, []))}
        specs = [spec_of(name, found[path]) for name, path in zip(names, self._indexed, strict=True)]
        by_key = {self._indexed[i]: settings for i, settings in choose_keyed(keyed, specs).items()}
        for path in by_key.keys() & self.why_dense.keys():
            raise ValueError(f"keyed lists {path}, which must be whole, since {self.why_dense[path]}.")
        chosen.update(by_key)
        for path in map(self._indexed.__getitem__, self._index.select(tables, "tables")):
            if not (found[path].dim() and _can_be_sharded(found[path])):
                raise ValueError(
                    f"tables lists {path}, which is {spec_of(path, found[path])}. A table has rows of floats."
                )
            chosen.add(path)
        served = chosen | {path for path, param in found.items() if serves_dense and _can_be_sharded(param)}
        self.paths = sorted(found, key=lambda path: (path not in chosen, path not in served))
        self.params = [found[path] for path in self.paths]
        self.owners = [owners.get(path, []) for path in self.paths]
        self.tables, self.sharded = range(len(chosen)), range(len(served))
        self.served = range(len(chosen), len(served))
        self.dense = range(len(chosen), len(found))
        self.keyed = {n: _padded(by_key[p], self.owners[n]) for n, p in enumerate(self.paths) if p in by_key}
        self._numbers = {id(param): number for number, param in enumerate(self.params)}

    def number_of(self, param: Tensor) -> int | None:
        return self._numbers.get(id(param))

    def spec(self, number: int) -> ArraySpec:
        return spec_of(self.paths[number], self.params[number])

    def select(self, names: Iterable[str], option: str) -> frozenset[int]:
        """The numbers of the params that a user's paths name, by any of their names."""
        return frozenset(self.paths.index(self._indexed[i]) for i in self._index.select(names, option))

    def in_model_order(self) -> list[int]:
        return list(map(self.paths.index, self._first_paths))

    def buffer(self, path: str) -> Tensor:
        module, name = self.buffers[path]
        buffer: Tensor = getattr(module, name)
        return buffer

    def _walk(
        self, optimizers: Sequence[Optimizer]
    ) -> tuple[dict[str, Tensor], dict[str, list[tuple[nn.Module, str]]]]:
        found: dict[str, Tensor] = {}
        owners: dict[str, list[tuple[nn.Module, str]]] = {}
        paths: dict[int, str] = {}

        def is_first(path: str, tensor: Tensor) -> bool:
            _require_values(path, tensor)
            if paths.setdefault(id(tensor), path) != path:
                self.aliases[path] = paths[id(tensor)]
            return path not in self.aliases

        for prefix, module in self.model.named_modules(remove_duplicate=False):
            _refuse_wrapper(prefix, module)
            prefix += "." * bool(prefix)
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
                if is_first(prefix + name, param):
                    found[prefix + name] = param
                owners.setdefault(paths[id(param)], []).append((module, name))
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                kept = name not in module._non_persistent_buffers_set and buffer.layout is torch.strided
                if kept and is_first(prefix + name, buffer):
                    self.buffers[prefix + name] = module, name
        for index, optimizer in enumerate(optimizers):
            for position, param in enumerate(params_of(optimizer)):
                if id(param) not in paths and is_first(path := f"optimizer{index}.param{position}", param):
                    found[path] = param
        return found, owners

    def _is_table(self, path: str, param: Tensor, owners: list[tuple[nn.Module, str]]) -> bool:
        others = [
            module for module, name in owners if not (isinstance(module, EMBEDDINGS) and name == "weight")
        ]
        if len(others) == len(owners):
            return False
        if others:
            self.why_dense[path] = f"a {type(others[0]).__name__} shares it"
        elif not _can_be_sharded(param):
            self.why_dense[path] = "a table has rows of floats"
        return path not in self.why_dense


def params_of(optimizer: Optimizer) -> list[Tensor]:
    """An optimizer's params, in the order in which its `state_dict` numbers them."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def spec_of(path: str, tensor: Tensor) -> ArraySpec:
    return ArraySpec(path, tuple(tensor.shape), numpy_dtype(tensor.dtype))


def unwrapped(model: Any) -> nn.Module:
    """The module that was given, or the one inside `torch.compile`, whose paths a checkpoint should have."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"ss.torch.Trainer takes a torch.nn.Module, not a {type(model).__name__}. "
            "A JAX loss goes to ss.Trainer."
        )
    inner: nn.Module = model._modules.get("_orig_mod") or model
    return inner


def _padded(settings: Keyed, owners: list[tuple[nn.Module, str]]) -> Keyed:
    """Takes a keyed table's padding from its modules, unless it has one."""
    given = {module.padding_idx for module, _ in owners if isinstance(module, EMBEDDINGS)}
    if settings.padding is None and len(given) == 1:
        return dataclasses.replace(settings, padding=given.pop())
    return settings


def _can_be_sharded(param: Tensor) -> bool:
    return bool(param.numel()) and str(param.dtype).removeprefix("torch.") in DTYPES


def _refuse_wrapper(path: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule) and "Embedding" in getattr(module, "original_name", ""):
        raise TypeError(
            f"{path or 'The model'} is TorchScript, whose look-ups splitstep cannot see. "
            "Script a copy after training."
        )
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPERS and kind.__module__.startswith("torch."):
            raise TypeError(
                f"{path or 'The model'} is wrapped in {kind.__name__}. ss.torch.Trainer sums the trainers' "
                "gradients itself: give it the plain module."
            )


def _require_values(path: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(
            f"{path} has no shape yet. Call the model once before constructing ss.torch.Trainer."
        )
    if tensor.is_meta:
        raise ValueError(
            f"{path} is on the meta device, and so has no values. To construct a table without memory, "
            "use `with ss.torch.deferred():`."
        )
