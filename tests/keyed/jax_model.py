"""A small JAX model with a keyed table, and its comparison with the plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss
from splitstep.testing import assert_close
from tests.keyed.reference import KEYS, Dictionary, numbered


def init(key):
    return {"table": 0.3 * jax.random.normal(key, (8, 3)), "out": jnp.linspace(0.5, 1.5, 3)}


def look_up(params, keys):
    return params["table"][keys]


def loss_fn(params, batch):
    rows = look_up(params, batch["keys"])
    return jnp.mean((jnp.tanh(rows[:, 0] + 2 * rows[:, 1]) @ params["out"] - batch["target"]) ** 2)


def make_trainer(optimizer, settings=None, **options):
    return ss.Trainer(loss_fn, optimizer, init, keyed={"table": ss.Keyed(**settings or {})}, **options)


class PlainLoop:
    """Trains a row for each of `KEYS`. Those that the dictionary lacks are held at their start."""

    def __init__(self, trainer, optimizer, settings):
        self.dictionary = Dictionary(**settings)
        self.params = trainer.params() | {"table": trainer.apply(look_up, KEYS)}
        self.opt_state = optimizer.init(self.params)
        start = self.params, self.opt_state

        @jax.jit
        def step(params, opt_state, batch, lacks):
            def reset(now, first):
                return jnp.where(lacks[:, None], first, now) if now.shape[:1] == KEYS.shape else now

            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
            updates, opt_state = optimizer.update(
                jax.tree.map(lambda g: reset(g, 0), grads), opt_state, params
            )
            return loss, *jax.tree.map(reset, (optax.apply_updates(params, updates), opt_state), start)

        self._step = step

    def step(self, batch):
        self.dictionary.train_on(batch["keys"])
        lacks = self.dictionary.lacks()
        loss, self.params, self.opt_state = self._step(self.params, self.opt_state, numbered(batch), lacks)
        return loss

    def check(self, trainer):
        stored = ~self.dictionary.lacks()
        ours = jax.tree.leaves(
            (trainer.params(), trainer.opt_state()), is_leaf=lambda leaf: isinstance(leaf, ss.KeyedRows)
        )
        for found, expected in zip(ours, jax.tree.leaves((self.params, self.opt_state)), strict=True):
            if expected.shape[:1] == KEYS.shape:
                np.testing.assert_array_equal(found.keys, KEYS[stored], strict=True)
                found, expected = found.values, np.asarray(expected)[stored]
            assert_close(found, expected)
        assert_close(trainer.apply(look_up, KEYS), self.params["table"])


def compare(optimizer, settings, batches, **options):
    """Trains beside the plain loop, and returns the params."""
    with make_trainer(optimizer, settings, **options) as trainer:
        plain = PlainLoop(trainer, optimizer, settings)
        for batch in batches:
            assert_close(trainer.step(ss.job().shard(batch)), plain.step(batch))
        plain.check(trainer)
        assert trainer.stats()["keyed"] == {"['table']": plain.dictionary.figures}
        return trainer.params()
