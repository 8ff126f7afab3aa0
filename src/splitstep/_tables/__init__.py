"""A shard's arrays in host memory, and the work on their rows. No framework.

| Module | Its job |
|---|---|
| `store` | `Store`: one shard's partitions |
| `rule` | `UpdateRule` and `Initializer`: what a front end hands a shard to run on its store |
| `updates` | What a rule asks of the store for one table |
| `untouched` | What a row program does to a row whose gradient is zero |
| `lag` | Rows that make up their missed steps when they are next used |
| `snapshots` | The arrays as they were at one step, for saving |
| `copying` | A second store with the same contents |
| `keyed` | Tables whose rows are stored by 64-bit key |
| `gradients` | Weighted sums of gradients, in a fixed order |
| `torch_rule`, `torch_optim` | PyTorch's `backward` and `step` on a shard, and its optimizers' programs |
| `accumulation` | Gradients that a shard keeps from PyTorch's `backward` to its `step` |
| `ids` | From a batch's ids to each shard's distinct rows |
| `_native` | The kernels, whose C++ is in `native/` |
"""

import os

from splitstep._cores import own_cores
from splitstep._tables import _native

# Launchers, ours among them, give each process its share of a host's cores in OMP_NUM_THREADS.
_cores, _share = own_cores(), os.environ.get("OMP_NUM_THREADS", "")
_native.set_threads(min(_cores, int(_share) or _cores) if _share.isdecimal() else _cores)
