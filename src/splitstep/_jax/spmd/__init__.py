"""One program on many devices: `pmap`, `data_parallel`, and the collectives between trainers."""

from splitstep._jax.spmd.collectives import all_reduce
from splitstep._jax.spmd.connection import connect, disconnect
from splitstep._jax.spmd.devices import replicas
from splitstep._jax.spmd.divided import data_parallel
from splitstep._jax.spmd.mapped import pmap

__all__ = [
    "all_reduce",
    "connect",
    "data_parallel",
    "disconnect",
    "pmap",
    "replicas",
]
