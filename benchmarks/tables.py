"""Models with many tables: a step of ctr with 26 tables on 2 servers, and the first step with 300 tables.

`python -m benchmarks.tables splitstep|jax TABLES` times one first step.
"""

import os
import subprocess
import sys
import time

from benchmarks.ctr.contestants import choose
from benchmarks.ctr.race import race
from benchmarks.harness import Row
from benchmarks.revisions import ROOT

MANY = 300
WIDTH, EXAMPLES = 16, 256


def run() -> list[Row]:
    contestants = choose(["servers-26", "servers"])
    many, one = race(contestants, rounds=15).values()
    case = contestants["servers-26"].label
    ours, theirs = (_first_step_in_a_new_process(library) for library in ("splitstep", "jax"))
    return [
        Row(case, many.examples_per_second, "examples/s", "one table", one.examples_per_second),
        Row(f"{case}: a server's growth in {many.steps} steps", many.other_growth_bytes / 1e6, "MB"),
        Row(f"{MANY} tables: time to the first step", ours, "s", "plain JAX + optax", theirs, True),
    ]


def _first_step_in_a_new_process(library: str) -> float:
    command = [sys.executable, "-m", "benchmarks.tables", library, str(MANY)]
    environment = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    return float(
        subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE).stdout
    )


def first_step_seconds(library: str, tables: int) -> float:
    """From after the imports until the first step of Adam has ended. No two tables have the same size."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax

    from splitstep import Trainer

    def loss_fn(params, ids):
        rows = sum(table[ids[:, column]] for column, table in enumerate(params))
        return jnp.mean((rows.sum(axis=1) - 1) ** 2)

    def step(params, state, ids):
        loss, grads = jax.value_and_grad(loss_fn)(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    optimizer = optax.adam(1e-3)
    rng = np.random.default_rng(0)
    # NumPy draws them, since XLA takes minutes to compile so many draws, for either contestant.
    params = [0.01 * rng.standard_normal((10_000 + n, WIDTH), np.float32) for n in range(tables)]
    ids = rng.integers(10_000, size=(EXAMPLES, tables), dtype=np.int32)
    start = time.perf_counter()
    if library == "splitstep":
        with Trainer(loss_fn, optimizer, params) as trainer:
            trainer.step(ids)
            return time.perf_counter() - start
    params = jax.device_put(params)
    jax.block_until_ready(jax.jit(step, donate_argnums=(0, 1))(params, jax.jit(optimizer.init)(params), ids))
    return time.perf_counter() - start


if __name__ == "__main__":
    print(first_step_seconds(sys.argv[1], int(sys.argv[2])))
