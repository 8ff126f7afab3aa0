"""A small click model, and the plain JAX + optax loop that every strategy is compared with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss

ROWS, WIDTH, HIDDEN = 3001, 12, 700  # Large enough for the table and the matrix to be cut into blocks.


def init(key, dtype=float):
    table, hidden, out = jax.random.split(key, 3)
    params = {
        "table": 0.3 * jax.random.normal(table, (ROWS, WIDTH)),
        "bias": jnp.zeros(ROWS),
        "hidden": 0.2 * jax.random.normal(hidden, (3 * WIDTH, HIDDEN)),
        "out": 0.05 * jax.random.normal(out, (HIDDEN,)),
        "shift": jnp.full((), 0.1),
    }
    return jax.tree.map(lambda array: array.astype(dtype), params)


def predict(params, batch):
    ids = batch["ids"]
    hidden = jnp.tanh(params["table"][ids].reshape(len(ids), 3 * WIDTH) @ params["hidden"])
    return hidden @ params["out"] + params["bias"][ids[:, 0]] + params["shift"]


def errors(params, batch):
    return (predict(params, batch) - batch["y"]) ** 2


def loss_fn(params, batch):
    return errors(params, batch).mean()


def batch_of(seed, size=13):
    """Low ids repeat, within a batch and between batches."""
    rng = np.random.default_rng(seed)
    return {"ids": (rng.zipf(1.3, (size, 3)) % ROWS).astype(np.int32), "y": rng.normal(size=size)}


def joined(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def staircase():
    return optax.adagrad(optax.exponential_decay(0.1, transition_steps=2, decay_rate=0.5, staircase=True))


GRADIENT = jax.jit(jax.value_and_grad(loss_fn))  # Traced once for all the tests and trainers.


class Plain:
    def __init__(self, optimizer, loss=loss_fn, start=init, seed=0):
        self.params = jax.jit(start)(jax.random.key(seed))
        self.opt_state = optimizer.init(self.params)
        self.gradient = GRADIENT if loss is loss_fn else jax.jit(jax.value_and_grad(loss))

        @jax.jit
        def update(params, state, grads, extra):
            updates, state = optimizer.update(grads, state, params, **extra)
            return optax.apply_updates(params, updates), state

        self._update = update

    def update(self, grads, **extra):
        self.params, self.opt_state = self._update(self.params, self.opt_state, grads, extra)

    def step(self, batch, *args, **extra):
        loss, grads = self.gradient(self.params, batch, *args)
        self.update(grads, **extra)
        return loss


def lookup(params, ids):
    return (params["table"][ids] ** 2).sum()


def small(optimizer=None, loss=lookup, **options):
    return ss.Trainer(loss, optimizer or optax.sgd(0.25), {"table": np.ones((10, 2), np.float32)}, **options)
