"""The job that wrote the series `format-1-series`, which must never be written again.

It ran on the release 06c2314, as `splitstep run --trainers 2 --servers 2 released.py FOLDER`. Beside the
series it left the digests of what that release's Trainer held in memory.
"""

import hashlib
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss

ROWS, WIDTH, STEPS = 4001, 20, 4
OPTIMIZER = optax.adam(optax.linear_schedule(0.1, 0.01, 20))


def init(key):
    table = jnp.arange(ROWS * WIDTH).reshape(ROWS, WIDTH) % 7 / 8
    return {"table": table, "w": jax.random.normal(key, (WIDTH,))}


def loss_fn(params, state, ids):
    return ((params["table"][ids] @ params["w"]) ** 2).mean(), state + 1


def ids_of(step):
    return np.array([0, step, 2 * step + 1, ROWS - 1 - step])


def make_trainer(**options):
    return ss.Trainer(loss_fn, OPTIMIZER, init, state=jnp.int32(0), **options)


def digests(trainer):
    """The SHA-256 of each leaf, by part and path."""
    parts = {"params": trainer.params(), "opt_state": trainer.opt_state(), "state": trainer.state()}
    return {
        part: {jax.tree_util.keystr(path): digest(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
        for part, tree in parts.items()
    }


def digest(array):
    return f"{array.dtype}{list(array.shape)} {hashlib.sha256(np.asarray(array).tobytes()).hexdigest()}"


if __name__ == "__main__":
    with make_trainer(checkpoint=ss.Checkpoint(sys.argv[1], every=2, keep=1)) as trainer:
        for step in range(STEPS):
            trainer.extra["next"] = step + 1
            trainer.step(ss.job().shard(ids_of(step)))
        if ss.job().index == 0:
            Path(sys.argv[1], "digests.json").write_text(json.dumps(digests(trainer), indent=1) + "\n")
