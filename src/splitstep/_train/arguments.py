"""A Trainer's arguments and each step's, checked before anything depends on them."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from splitstep._cluster.batches import leading_size
from splitstep._jax.transpiler.calls import flatten_call, flatten_optimizer_args
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._spec.strategies import check_combine
from splitstep._train.checkpoint import Checkpoint
from splitstep._train.engine import Task

Weight = Callable[[PyTree], Any]


def check_settings(seed: Any, combine: Any, weight: Any, checkpoint: Any, timeout: Any) -> None:
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not -(2**63) <= int(seed) < 2**63:
        raise TypeError(f"seed must be an int of at most 64 bits, not {seed!r}.")
    check_combine(combine, weight)
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        raise TypeError(f"checkpoint must be a Checkpoint(path, every=steps), not {checkpoint!r}.")
    if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) <= 1e9):
        raise ValueError(
            f"timeout must be a positive number of seconds, or None for no limit, not {timeout!r}."
        )


def make_task(
    batch: PyTree,
    args: tuple[PyTree, ...],
    optimizer_args: Mapping[str, PyTree] | None,
    weight: Weight | None,
    copy: bool = False,
) -> Task:
    examples = leading_size(batch)
    call = flatten_call(batch, args, copy)
    return Task(
        call, examples, _weigh(weight, batch) if weight else examples, flatten_optimizer_args(optimizer_args)
    )


def _weigh(weight: Weight, batch: PyTree) -> float:
    value = weight(batch)
    if np.ndim(value) or not 0 <= float(value) < math.inf:
        raise ValueError(f"weight(batch) must be one finite number of at least 0, not {value!r}.")
    return float(value)
