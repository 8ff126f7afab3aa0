"""From a loss, an optimizer and a batch to a `Plan`, with no process started and no param made."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from splitstep._jax.transpiler.calls import FlatCall, flatten_call, flatten_optimizer_args
from splitstep._jax.transpiler.leaves import PyTree
from splitstep._jax.transpiler.loss.programs import TrainerProgram, trace_loss
from splitstep._jax.transpiler.model import Lazy, start_state, trace_model
from splitstep._jax.transpiler.optimizer.programs import with_optimizer_args
from splitstep._jax.transpiler.plan import Plan
from splitstep._spec.arrays import Array
from splitstep._spec.layout import place
from splitstep._spec.strategies import Strategy, check_combine, choose_strategy, require_count


def transpile(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    init: Any,
    batch: PyTree,
    *args: PyTree,
    trainers: int = 1,
    servers: int = 0,
    strategy: Strategy | None = None,
    seed: int = 0,
    lazy: Lazy = False,
    combine: str = "mean",
    weight: Callable[[PyTree], Any] | None = None,
    has_aux: bool = False,
    state: PyTree = None,
    optimizer_args: Mapping[str, PyTree] | None = None,
) -> Plan:
    """The plan that a `Trainer` with these arguments would follow on such a job.

    `batch` is one trainer's. It may hold `jax.ShapeDtypeStruct`s; traffic is then an upper bound.

    Example:
        >>> print(splitstep.transpile(loss_fn, optax.adagrad(0.05), init, batch, trainers=8, servers=4))
    """
    require_count("trainers", trainers, 1)
    require_count("servers", servers, 0)
    check_combine(combine, weight)
    strategy = choose_strategy(strategy, trainers, servers)

    # 1. Trace init, and find which of the optimizer's operations go row by row.
    model = trace_model(loss_fn, optimizer, init, lazy)
    keywords = flatten_optimizer_args(optimizer_args)
    if optimizer_args:
        model = with_optimizer_args(model, keywords.tree)

    # 2. Trace the loss, find its tables, and split it into an id program and a gradient program.
    carried, skeleton = ([], None) if state is None else start_state(state, jax.random.key(seed))
    call = flatten_call(batch, args)
    program = trace_loss(loss_fn, has_aux, model, skeleton, call.signature)

    # 3. Cut large params into blocks, and balance them over the servers.
    layout = place(model.spec, strategy, servers, program.lookups.dense)

    # 4. The plan emits each shard's update and start-up programs from that layout.
    return Plan(model, layout, strategy, trainers, program, _touched(program, carried, call), keywords.arrays)


def _touched(program: TrainerProgram, carried: list[Array], call: FlatCall) -> dict[int, int]:
    """How many distinct rows of each table the batch reads, if its values tell."""
    lookups = program.lookups
    if lookups.id_leaves or any(isinstance(array, jax.ShapeDtypeStruct) for array in call.arrays):
        return {}
    ids = jax.device_get(jax.jit(lookups.ids)([*carried, *call.arrays]))
    return {
        table.leaf: len(np.unique(rows[rows >= 0])) for table, rows in zip(lookups.tables, ids, strict=True)
    }
