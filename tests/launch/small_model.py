"""A script for tests: a small model that prints the bits of every loss and of its final state."""

import argparse
import hashlib
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss

STRATEGIES = {"default": None, "all-reduce": ss.AllReduce(), "hybrid": ss.Hybrid()}
ROWS, WIDTH = 2048, 16

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--strategy", choices=STRATEGIES, default="default")
parser.add_argument("--checkpoint")
parser.add_argument("--every", type=int, default=4)
parser.add_argument("--background", action="store_true")
parser.add_argument("--incremental", action="store_true")
parser.add_argument("--timeout", type=float, default=1800)
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--until", type=Path, help="a file to wait for after the last step")
options = parser.parse_args()


def batch_of(step):
    # Ids never repeat within a batch, so one set of programs serves every step.
    random = np.random.default_rng(step)
    return {"ids": random.permutation(ROWS)[:12], "target": random.normal(size=12).astype(np.float32)}


def recommender_loss(params, batch):
    return jnp.mean((jnp.tanh(params["table"][batch["ids"]]) @ params["head"] - batch["target"]) ** 2)


random = np.random.default_rng(0)
start = {"table": random.random((ROWS, WIDTH), np.float32), "head": random.random(WIDTH, np.float32)}
job = ss.job()
ways = {"background": options.background, "incremental": options.incremental}
with ss.Trainer(
    recommender_loss,
    optax.adagrad(optax.linear_schedule(0.1, 0.01, 24)),
    start,
    strategy=STRATEGIES[options.strategy],
    checkpoint=options.checkpoint and ss.Checkpoint(options.checkpoint, every=options.every, keep=2, **ways),
    timeout=options.timeout,
) as trainer:
    print(f"from {trainer.step_count}")
    while trainer.step_count < options.steps:
        loss = trainer.step(job.shard(batch_of(trainer.step_count)))
        print(f"step {trainer.step_count} loss {float(loss).hex()}")
        time.sleep(options.pause)
    while options.until and not options.until.exists():
        time.sleep(0.01)
    leaves = jax.tree.leaves((trainer.params(), trainer.opt_state()))
    digest = hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves))
    print(f"final {digest.hexdigest()}")
