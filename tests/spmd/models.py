"""A model with all that could tell devices apart, and the plain loop that trains it on one."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

ROWS, WIDTH, HIDDEN = 3001, 6, 16


def init_model(key):
    table, hidden = jax.random.split(key)
    return {
        "table": jax.random.normal(table, (ROWS, WIDTH)),
        "hidden": 0.3 * jax.random.normal(hidden, (2 * WIDTH, HIDDEN)),
        "gain": jnp.ones(HIDDEN),
    }


def init_statistics(key):
    return {"mean": jnp.zeros(HIDDEN), "steps": 0}


def features(params, batch):
    return params["table"][batch["ids"]].reshape(-1, 2 * WIDTH) @ params["hidden"]


def contrastive(params, statistics, batch, key):
    """BatchNorm, dropout, in-batch negatives and a mask."""
    hidden = features(params, batch)
    mean = hidden.mean(0)
    hidden = params["gain"] * (hidden - mean) * jax.lax.rsqrt(hidden.var(0) + 0.1)
    hidden = jnp.where(jax.random.bernoulli(key, 0.8, hidden.shape), hidden / 0.8, 0)
    losses = -jnp.diagonal(jax.nn.log_softmax(hidden @ batch["targets"].T))
    statistics = {"mean": 0.9 * statistics["mean"] + 0.1 * mean, "steps": statistics["steps"] + 1}
    return (losses * batch["mask"]).sum() / batch["mask"].sum(), (statistics, losses)


def predict(params, statistics, batch):
    return params["gain"] * (features(params, batch) - statistics["mean"])


def unmasked(batch):
    return batch["mask"].sum()


def batch_of(seed, size):
    """Low ids repeat, and the first example is never masked."""
    rng = np.random.default_rng(seed)
    return {
        "ids": (rng.zipf(1.3, (size, 2)) % ROWS).astype(np.int32),
        "targets": rng.normal(size=(size, HIDDEN)),
        "mask": (rng.random(size) < 0.7) | (np.arange(size) == 0),
    }


_gradient = jax.jit(jax.value_and_grad(contrastive, has_aux=True))


class Plain:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.params = jax.jit(init_model)(jax.random.key(0))
        self.statistics = jax.jit(init_statistics)(None)
        self.opt_state = optimizer.init(self.params)
        self._update = jax.jit(self._updated)

    def step(self, batches, keys):
        """One update on the weighted mean of the batches' losses. Returns that, and each batch's aux."""
        shares = np.array([unmasked(batch) for batch in batches]) / sum(map(unmasked, batches))
        results = [_gradient(self.params, self.statistics, *pair) for pair in zip(batches, keys, strict=True)]
        loss, mean, grads = jax.tree.map(
            lambda *values: np.tensordot(shares, np.array(values), 1),
            *[(loss, statistics["mean"], grads) for (loss, (statistics, _)), grads in results],
        )
        self.params, self.opt_state = self._update(self.params, self.opt_state, grads)
        self.statistics = {"mean": mean, "steps": np.asarray(self.statistics["steps"]) + 1}
        return loss, [aux for (_, (_, aux)), _ in results]

    def _updated(self, params, opt_state, grads):
        updates, opt_state = self.optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def whole(self):
        return self.params, self.statistics, self.opt_state


def whole(trainer):
    return trainer.params(), trainer.state(), trainer.opt_state()


@contextlib.contextmanager
def pretended_gpu():
    """Yields two CPU devices, which splitstep takes for a GPU and for the host."""
    gpu, *_, host = jax.devices()
    with (
        mock.patch("jax.default_backend", return_value="gpu"),
        mock.patch("jax.local_devices", lambda backend=None: [host] if backend == "cpu" else [gpu]),
        mock.patch("jax.local_device_count", return_value=1),
    ):
        yield gpu, host
