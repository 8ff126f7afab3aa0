"""Predicts clicks from raw ids, on a simulated stream in which new ads keep replacing old ones.

    python examples/clicks.py
    splitstep run --trainers 2 --servers 2 examples/clicks.py --checkpoint runs/clicks

There is no vocabulary. Users are 64-bit database keys and ads are strings, and both tables are keyed.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss

WIDTH, BATCH = 8, 1024
LIVE_ADS, NEW_ADS_IN_STEP = 500, 2

parser = argparse.ArgumentParser(description="Train a click model on raw ids.")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--checkpoint", metavar="FOLDER", help="save here as training goes, and resume from here")
options = parser.parse_args()


def impressions(step):
    """A few users come often, and most only once. Each user and each ad has its own rate of clicks."""
    rng = np.random.default_rng(step)
    users = rng.zipf(1.2, BATCH).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    ads = ss.hash_keys([f"ad-{n}" for n in step * NEW_ADS_IN_STEP + rng.integers(LIVE_ADS, size=BATCH)])
    logits = (users % 5 - 2.0) / 2 + (ads % 7 - 3.0) / 2 - 1
    return {"user": users, "ad": ads, "click": logits + rng.logistic(size=BATCH) > 0}


def init(key):
    """The count of rows is no limit. They only show what a new key's row should look like."""
    user, ad, out = jax.random.split(key, 3)
    return {
        "user": 0.01 * jax.random.normal(user, (1000, WIDTH)),
        "ad": 0.01 * jax.random.normal(ad, (1000, WIDTH)),
        "out": jax.random.normal(out, (3 * WIDTH,)) / 2,
        "bias": jnp.zeros(()),
    }


def loss_fn(params, batch):
    user, ad = params["user"][batch["user"]], params["ad"][batch["ad"]]
    logits = jnp.concatenate([user, ad, user * ad], axis=1) @ params["out"] + params["bias"]
    return optax.sigmoid_binary_cross_entropy(logits, batch["click"]).mean()


job = ss.job()
keyed = {"user": ss.Keyed(admit=3, expire=500), "ad": ss.Keyed(expire=50)}
checkpoint = ss.Checkpoint(options.checkpoint, every=250) if options.checkpoint else None
with ss.Trainer(loss_fn, optax.adam(0.01), init, keyed=keyed, checkpoint=checkpoint) as trainer:
    for step in range(trainer.step_count, options.steps):
        loss = trainer.step(job.shard(impressions(step)))  # The model has not seen this batch before.
        if job.index == 0 and (step + 1) % 100 == 0:
            print(f"step {step + 1}: loss {loss:.4f}")
    if job.index == 0:
        print(trainer.plan)
