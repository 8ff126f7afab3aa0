"""Runs one JAX program on many devices: `pmap`, `data_parallel`, and the sums between trainers.

This package is imported in the middle of a script's `import jax`, so it imports no library built on JAX.

| Module | Its job |
|---|---|
| `mapped`, `program` | `pmap`, and the program that it compiles for one signature |
| `across` | Runs such a program on the devices of several trainers |
| `divided`, `partitioning` | `data_parallel`, and what XLA needs to divide a batch of any size |
| `arguments`, `results`, `packing`, `cache` | Flatten a call, pack its small arrays, and find its program |
| `rewriting`, `precision`, `ordering` | Rewrite a jaxpr to sum in float32, and to keep effects in order |
| `devices` | The devices, and meshes of them |
| `connection`, `relay` | Connect the trainers' JAX runtimes |
| `collectives` | Sum over the trainers |
"""

from splitstep._jax.spmd.collectives import all_reduce
from splitstep._jax.spmd.connection import connect
from splitstep._jax.spmd.devices import replicas
from splitstep._jax.spmd.divided import data_parallel
from splitstep._jax.spmd.mapped import pmap

__all__ = ["all_reduce", "connect", "data_parallel", "pmap", "replicas"]
