"""A step's batch and arguments, checked before anything depends on them."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from splitstep._cluster.batches import leading_size
from splitstep._jax.transpiler.calls import FlatCall, OptimizerArgs, flatten_call, flatten_optimizer_args
from splitstep._jax.transpiler.leaves import PyTree

Weight = Callable[[PyTree], Any]
_UNEVEN = ' If that is meant, as in a graph, pass weight= or combine="sum" to the Trainer.'


@dataclass(frozen=True, slots=True)
class StepInput:
    """What one step is computed from."""

    call: FlatCall
    keywords: OptimizerArgs
    examples: int
    weight: float
    started_at: float  # By `time.perf_counter`.


def step_input(
    batch: PyTree,
    args: tuple[PyTree, ...],
    optimizer_args: Mapping[str, PyTree] | None,
    weight: Weight | None,
    sums: bool,
    copy: bool,
) -> StepInput:
    """Checks and flattens a step's arguments. With `copy`, the caller may reuse its arrays at once."""
    started_at, examples = time.perf_counter(), leading_size(batch, sums or weight is not None, _UNEVEN)
    call, keywords = flatten_call(batch, args, copy), flatten_optimizer_args(optimizer_args)
    value = weight(batch) if weight else examples
    if weight and (np.ndim(value) or not 0 <= float(value) < math.inf):
        raise ValueError(f"weight(batch) must be one finite number of at least 0, not {value!r}.")
    return StepInput(call, keywords, examples, float(value), started_at)
