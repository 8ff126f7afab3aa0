"""Write the training step for one device; splitstep splits it over devices, hosts and servers.

Names load on first use, so that `splitstep.rpc` and the launcher start without JAX.

| Module | Its job |
|---|---|
| `_cli/`, `_launch/` | The command line; starting and watching a job |
| `_load`, `_reader` | `load` and `Reader`: a checkpoint's arrays, with no job running |
| `_jax/`, `torch/` | The front ends for JAX and PyTorch |
| `_engine/` | A trainer's step loop, and when it saves |
| `_shard/`, `_tables/` | Shards and servers; their rows in host memory |
| `_cluster/` | The coordinator, and typed calls between a job's processes |
| `_checkpoint/` | The checkpoint format |
| `_spec/` | Plain data: models, layouts, row programs and messages |
| `rpc/` | Calls, futures, RRefs and backends |
| `testing/` | `assert_close` and its settings |
| `_cores` | How many cores a process may use |
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splitstep import torch as torch
    from splitstep._checkpoint.matching import WarmStart as WarmStart
    from splitstep._cluster.job import job as job
    from splitstep._engine.checkpoints import Checkpoint as Checkpoint
    from splitstep._jax.ragged import Ragged as Ragged
    from splitstep._jax.spmd import data_parallel as data_parallel
    from splitstep._jax.spmd import pmap as pmap
    from splitstep._jax.spmd import replicas as replicas
    from splitstep._jax.trainer import Trainer as Trainer
    from splitstep._jax.transpiler.plan import Plan as Plan
    from splitstep._jax.transpiler.transpile import transpile as transpile
    from splitstep._launch.local import local as local
    from splitstep._load import load as load
    from splitstep._reader import Reader as Reader
    from splitstep._spec.keyed import Keyed as Keyed
    from splitstep._spec.keyed import KeyedRows as KeyedRows
    from splitstep._spec.keyed import hash_keys as hash_keys
    from splitstep._spec.strategies import AllReduce as AllReduce
    from splitstep._spec.strategies import Geo as Geo
    from splitstep._spec.strategies import Hybrid as Hybrid
    from splitstep._spec.strategies import Servers as Servers

_HOMES = {
    "AllReduce": "_spec.strategies",
    "Checkpoint": "_engine.checkpoints",
    "Geo": "_spec.strategies",
    "Hybrid": "_spec.strategies",
    "Keyed": "_spec.keyed",
    "KeyedRows": "_spec.keyed",
    "Plan": "_jax.transpiler.plan",
    "Ragged": "_jax.ragged",
    "Reader": "_reader",
    "Servers": "_spec.strategies",
    "Trainer": "_jax.trainer",
    "WarmStart": "_checkpoint.matching",
    "data_parallel": "_jax.spmd",
    "hash_keys": "_spec.keyed",
    "job": "_cluster.job",
    "load": "_load",
    "local": "_launch.local",
    "pmap": "_jax.spmd",
    "replicas": "_jax.spmd",
    "transpile": "_jax.transpiler.transpile",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # Type checkers would take it for a promise that every name exists.

    def __getattr__(name: str) -> Any:
        if name in ("rpc", "testing", "torch"):
            return importlib.import_module(f"splitstep.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'splitstep' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"splitstep.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, "rpc", "testing"]
