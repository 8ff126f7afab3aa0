"""A script for tests: a JAX model with much that a replacement could get wrong. It prints the bits of all.

That is Adam's catch-up, a norm that spans the servers, a schedule, dropout, state, and keys that come and go.
"""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from paced import checkpoint, options, steps_from

import splitstep as ss

ROWS, WIDTH = 2048, 16


def batch_of(step):
    random = np.random.default_rng(step)
    ids = random.permutation(ROWS // 16)[:12] * (-(2**40) - 1 if options.keyed else 13)
    return job.shard({"ids": ids, "target": random.normal(size=12).astype(np.float32)})


def with_dropout(batch):
    return batch | {"kept": jax.random.bernoulli(trainer.key(), 0.9, (len(batch["ids"]), WIDTH))}


def loss_fn(params, state, batch):
    scores = (jnp.tanh(params["table"][batch["ids"]]) * batch["kept"]) @ params["head"]
    return jnp.mean((scores - state["mean"] - batch["target"]) ** 2), {"mean": scores.mean() / 2}


def score(params, state, batch):
    return (params["table"][batch["ids"]] @ params["head"]).sum()


def report(trainer):
    total = trainer.evaluate(score, [batch_of(0)], reduce="sum")
    print(f"step {trainer.step_count} score {float(total).hex()}")


job, random = ss.job(), np.random.default_rng(0)
with ss.Trainer(
    loss_fn,
    optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(0.05, 0.01, options.steps))),
    {"table": random.random((ROWS, WIDTH), np.float32), "head": random.random(WIDTH, np.float32)},
    state={"mean": np.float32(0)},
    keyed={"table": ss.Keyed(admit=2, expire=15)} if options.keyed else None,
    checkpoint=checkpoint,
) as trainer:
    batches = (with_dropout(batch_of(step)) for step in steps_from(trainer.step_count))
    if options.fit:
        trainer.fit(batches, every=2, callback=report)
    else:
        for batch in batches:
            loss = trainer.step(batch)
            print(f"step {trainer.step_count} loss {float(loss).hex()}")
    leaves = jax.tree.leaves((trainer.params(), trainer.opt_state(), trainer.state()))
    print("final", hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest())
