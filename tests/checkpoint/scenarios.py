"""What the trainers of `test_jobs` run, in memory or as `scenarios.py FOLDER NAME...`."""

import functools
import re
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep.testing import assert_close, default_dtype
from tests.checkpoint.helpers import damage
from tests.train.plain import Plain, batch_of, init, loss_fn, staircase

STRATEGIES = {
    "asynchronous": ss.Servers(staleness=None),
    "geo": ss.Geo(every=2),
    "hybrid": ss.Hybrid(),
    "servers": ss.Servers(),
    "all-reduce": ss.AllReduce(),
}
SAVED_AT, LAST = 3, 6


@functools.cache
def plain_run():
    """The params and optimizer state after each count of steps."""
    plain = Plain(staircase())
    found = [(plain.params, plain.opt_state)]
    for step in range(LAST):
        plain.step(batch_of(step))
        found.append((plain.params, plain.opt_state))
    return found


def train(job, trainer, until, mode="servers"):
    """In every mode, so that the result is the plain loop's."""
    start = trainer.step_count
    job.all_gather(None)  # Under staleness, another trainer's first step would add to the count.
    for step in range(start, until):
        if mode == "asynchronous":
            if step % job.trainers == job.index:
                trainer.step(batch_of(step))
            job.all_gather(None)
        elif mode == "geo":
            trainer.step(batch_of(step))
        else:
            trainer.step(job.shard(batch_of(step)))
        if mode == "geo" and trainer.step_count % 2 == 0:
            trainer.join()  # Or one would go on from values that lack the others' changes.
            job.all_gather(None)  # Or one that is slow to leave `join` would take later ones too.


def assert_at(job, trainer, step):
    assert trainer.step_count == step
    assert_close((trainer.params(), trainer.opt_state()), plain_run()[step])
    job.all_gather(None)


def save_under_each_strategy(job, folder):
    for mode, strategy in STRATEGIES.items():
        with ss.Trainer(loss_fn, staircase(), init, strategy=strategy) as trainer:
            train(job, trainer, SAVED_AT, mode)
            trainer.extra["trainer"] = job.index
            trainer.save(folder / mode)


def go_on_from_each_under_each(job, folder):
    for mode, strategy in STRATEGIES.items() if job.servers else [("alone", None)]:
        with ss.Trainer(loss_fn, staircase(), init, strategy=strategy) as trainer:
            for source in STRATEGIES:
                print(source, "to", mode)
                trainer.restore(folder / source)
                assert (trainer.step_count, trainer.extra) == (SAVED_AT, {"trainer": job.index})
                train(job, trainer, LAST, mode)
                trainer.join()
                assert_at(job, trainer, LAST)


def a_joined_trainer_serves_saves_and_restores(job, folder):
    checkpoint = ss.Checkpoint(folder / "joined", every=2)
    with ss.Trainer(loss_fn, staircase(), init, checkpoint=checkpoint) as trainer:
        trainer.extra["trainer"] = job.index
        if job.index == 1:
            for step in range(5):
                trainer.step(batch_of(step))
                if step == 2:
                    trainer.save(folder / "three")
            with pytest.raises(FileNotFoundError):
                trainer.restore(folder / "nothing")
            trainer.restore(folder / "three")
        trainer.join()
        assert trainer.extra == {"trainer": job.index}
        assert_at(job, trainer, 3)
    with ss.Trainer(loss_fn, staircase(), init, checkpoint=checkpoint) as trainer:
        assert trainer.extra == {"trainer": job.index}
        assert_at(job, trainer, 4)


def failures_reach_every_trainer_and_lose_nothing(job, folder):
    root = folder / "failures"
    with ss.Trainer(loss_fn, staircase(), init, checkpoint=ss.Checkpoint(root, every=2)) as trainer:
        train(job, trainer, 5)
        with pytest.raises(RuntimeError, match="it is not a checkpoint"):
            trainer.save(root)
        with pytest.raises(ValueError, match="All trainers must save the same path"):
            trainer.save(folder / str(job.index))
        for path, stripe in [("['table']", 0), ("['table']", 1), ("['shift']", 0), ("['hidden']", 1)]:
            on_first(job, damage, root, path, stripe)
            with pytest.raises(ck.DamagedError, match=re.escape(f"in params{path}")):
                trainer.restore(root)
            assert_at(job, trainer, 5)
            on_first(job, damage, root, path, stripe)
        train(job, trainer, 6)
        assert_at(job, trainer, 6)

    on_first(job, damage, root, "['table']", 1)
    with ss.Trainer(loss_fn, staircase(), init, checkpoint=ss.Checkpoint(root, every=2)) as trainer:
        assert_at(job, trainer, 4)
    with ss.Trainer(loss_fn, staircase(), init) as trainer:
        with pytest.raises(ck.DamagedError):
            trainer.restore(root)
        assert_at(job, trainer, 0)


def on_first(job, function, *args):
    if job.index == 0:
        function(*args)
    job.all_gather(None)


def counter(strategy, root, behind=False):
    """Each step adds 1 to every value, on every server, and to the state."""
    return ss.Trainer(
        lambda params, state, batch: (-params.sum(), state + 1),
        optax.sgd(1.0),
        lambda key: jnp.zeros((4096, 8)),
        state=jnp.zeros(()),
        strategy=strategy,
        checkpoint=ss.Checkpoint(root, every=5, keep=None, background=behind, incremental=behind),
    )


def trainers_out_of_step_save_one_consistent_state(job, folder, behind):
    def batches(extra):
        for step in range(extra.get("done", 0), (30, 11)[job.index]):
            time.sleep(0.003 * job.index)
            extra["done"] = step + 1
            yield np.zeros(1)

    strategies = {
        "free": ss.Servers(staleness=None),
        "bound": ss.Servers(staleness=1),
        "geo": ss.Geo(every=3),
    }
    for name, strategy in strategies.items():
        share = 1 / job.trainers if name == "geo" else 1
        with counter(strategy, folder / name, behind) as trainer:
            trainer.fit(batches(trainer.extra))
        job.all_gather(None)
        series = ck.list_series(folder / name)
        assert len(series) >= (2 if behind else 6)
        for path in series:
            manifest = ck.open_checkpoint(path).manifest
            counts = manifest.trainer_steps
            assert counts == tuple(extra.get("done", 0) for extra in manifest.extra)
            assert manifest.step_count == (max(counts) if name == "geo" else sum(counts))
            assert np.all(ss.load(path)[""] == share * sum(counts))
        with counter(strategy, folder / name) as trainer:
            trainer.restore(series[-1])
            assert trainer.state() == ss.load(series[-1], part="state")[""] > 0
            job.all_gather(None)
            trainer.fit(batches(trainer.extra))
            assert np.all(trainer.params() == share * 41)

    with counter(strategies["geo"], folder / "free") as trainer:
        assert trainer.step_count == ck.open_checkpoint(folder / "free").manifest.step_count


def a_host_that_cannot_see_the_folder_is_named(job, folder):
    blind = "server-0, trainer-1 cannot see the folder"
    with pytest.raises(RuntimeError, match=blind):
        ss.Trainer(loss_fn, staircase(), init, checkpoint=ss.Checkpoint(folder / "series", every=1))
    with ss.Trainer(loss_fn, staircase(), init, strategy=ss.AllReduce()) as trainer:
        trainer.save(folder / "first")
    with ss.Trainer(loss_fn, staircase(), init) as trainer:
        train(job, trainer, 1)
        with pytest.raises(RuntimeError, match=r"(?s)does not share that folder.*server-0"):
            trainer.save(folder / "second")
        with pytest.raises(RuntimeError, match=blind):
            trainer.restore(folder / "first")
        assert_at(job, trainer, 1)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        with default_dtype("float64"):
            globals()[name](ss.job(), Path(sys.argv[1]))
