"""A model whose table is large enough to be split and is changed by rows, with a state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss
from splitstep.testing import assert_close
from tests.compiling import own_compiling

ROWS, WIDTH = 4000, 20  # Enough for its rows to lag under Adam.
OPTIMIZERS = {
    "adagrad": optax.adagrad(0.1),
    "adam": optax.adamw(optax.linear_schedule(0.1, 0.01, 20), weight_decay=0.1),
}


def init(key):
    return {"table": jax.random.normal(key, (ROWS, WIDTH)), "w": jnp.ones(WIDTH)}


def predict(params, state, ids):
    return params["table"][ids] @ params["w"] + state["mean"]


def loss_fn(params, state, ids):
    loss = ((predict(params, state, ids) - 1) ** 2).mean()
    return loss, {"mean": 0.5 * state["mean"] + 0.01 * loss}


def ids_of(step):
    return np.random.default_rng(step).integers(ROWS if step % 2 else 100, size=60)


def make(optimizer="adagrad", **options):
    return ss.Trainer(loss_fn, OPTIMIZERS[optimizer], init, state={"mean": jnp.zeros(())}, **options)


def train(trainer, until):
    for step in range(trainer.step_count, until):
        trainer.extra["next"] = step + 1
        trainer.step(ss.job().shard(ids_of(step)))


def everything(trainer):
    return {"params": trainer.params(), "opt_state": trainer.opt_state(), "state": trainer.state()}


@functools.cache
def history(optimizer="adagrad", steps=24):
    """All the values after each count of steps, in one process that never saves."""
    with own_compiling(), make(optimizer) as trainer:
        return [train(trainer, step) or everything(trainer) for step in range(steps + 1)]


def assert_holds(path, expected):
    """Asserts that a checkpoint has these very bits."""
    found = {part: ss.load(str(path), like=tree, part=part) for part, tree in expected.items()}
    assert_close(found, expected, rtol=0, atol=0)
