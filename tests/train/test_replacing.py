"""A JAX job that loses processes in `fit`, in its callback and in evaluations, on clusters in memory."""

import functools

import jax
import numpy as np
import optax
import pytest

import splitstep as ss
from tests.cluster.faults import After, strike
from tests.cluster.memory import Network, run_cluster
from tests.compiling import own_compiling

ROWS = 20_000  # Enough for both servers to hold some.
START = {
    "rows": np.ones((ROWS, 2), np.float32),
    "keys": np.ones((4, 2), np.float32),
    "out": np.ones(2, np.float32),
}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1))


def predict(params, state, batch):
    return (params["rows"][batch["row"]] * params["keys"][batch["key"]]) @ params["out"]


def loss_fn(params, state, batch):
    return ((predict(params, state, batch) - batch["y"]) ** 2).mean(), 0.5 * state + batch["y"].mean()


def batch_of(*seed):
    rng = np.random.default_rng(seed)
    return {
        "row": rng.integers(9, size=4),
        "key": rng.integers(9, size=4) << 40,
        "y": rng.random(4, np.float32),
    }


def train(job, folder):
    """Two epochs of uneven length, cut short by early stopping. Its whole position is in `extra`."""
    checkpoint = ss.Checkpoint(folder / "series", 2, background=True, incremental=True)
    keyed = {"keys": ss.Keyed(admit=2, expire=3, std=0.1)}
    trainer = ss.Trainer(loss_fn, OPTIMIZER, START, state=np.float32(0), keyed=keyed, checkpoint=checkpoint)
    extra = trainer.extra

    def batches(epoch):
        for index in range(extra["index"] if extra.get("epoch") == epoch else 0, [7, 4][job.index]):
            extra.update(epoch=epoch, index=index + 1)
            yield batch_of(job.index, epoch, index)

    def callback(trainer):
        scores = trainer.evaluate(predict, [batch_of(job.index)])
        extra["scores"] = [*extra.get("scores", []), float(scores.sum())]
        trainer.save(folder / "latest")
        return len(extra["scores"]) == 4 and job.index == 1

    with trainer:
        for epoch in range(extra.get("epoch", 0), 2):
            trainer.fit(batches(epoch), every=3, callback=callback)
        values = trainer.params(), trainer.opt_state(), trainer.state(), jax.random.key_data(trainer.key())
    saved = ss.load(folder / "series"), ss.load(folder / "latest")
    return (
        trainer.step_count,
        extra,
        [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves((values, saved))],
    )


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    with own_compiling():
        results = run_cluster(functools.partial(train, folder=tmp_path_factory.mktemp("job")), 2, 2)
    assert results[0][0] == 12
    return results


def after_step(step):
    return After("reply", "report", sender="trainer-0", count=step + 1)  # One is answered with `RuleWanted`.


FAULTS = {
    "with a batch drawn ahead, and with a callback due": [
        (after_step(1), ["trainer-0"]),
        (After("reply", "report", sender="trainer-1", count=2), ["trainer-1"]),
    ],
    "in an evaluation: busy, joined, and a server": [
        (After("send", op="evaluate"), ["trainer-0"]),
        (After("send", op="evaluate", sender="trainer-1", count=2), ["trainer-1"]),
        (After("reply", op="evaluate", count=3), []),
        (After("send", "pull"), ["server-0"]),
    ],
    "in and after a callback's end": [
        (After("send", op="the end of fit's callback", count=2), ["trainer-1"]),
        (After("reply", op="the end of fit's callback", count=3), ["trainer-0"]),
    ],
    "in an epoch's join, and in the next epoch": [
        (after_step(5), ["trainer-1"]),
        (After("reply", "report", sender="trainer-0", count=3), ["trainer-0"]),
    ],
    "after the callback that stops": [
        (After("reply", op="the end of fit's callback", count=7), ["trainer-0"])
    ],
    "each server, in background saves": [
        (After("send", "finish_deferred"), ["server-0"]),
        (After("reply", "copied"), []),
        (After("send", "finish_deferred"), ["server-1"]),
    ],
}


@pytest.mark.parametrize("case", FAULTS)
def test_losses_change_no_bit(tmp_path, undisturbed, case):
    network, script = strike(Network(), *FAULTS[case]), functools.partial(train, folder=tmp_path)
    assert run_cluster(script, 2, 2, network=network, replaceable=True, copies=2) == undisturbed
    assert len(network.lost) == sum(len(victims) for _, victims in FAULTS[case])


def simple_trainer():
    return ss.Trainer(lambda params, y: ((params - y) ** 2).mean(), optax.sgd(0.1), np.float32(0))


def steps_of(job, first, end):
    return [np.float32([step + job.index]) for step in range(first, end)]


def test_a_replacement_passes_through_the_fits_that_the_job_has_finished():
    def script(job):
        with simple_trainer() as trainer:
            for epoch in range(3):
                trainer.fit(steps_of(job, trainer.step_count, 4 * epoch + 4))
            return trainer.step_count, trainer.params()

    network = strike(Network(), (after_step(9), ["trainer-0"]))
    assert run_cluster(script, 2, 1, network=network, replaceable=True) == run_cluster(script, 2, 1)


@pytest.mark.parametrize("callback", [{}, {"every": 4, "callback": lambda _: None}], ids=["known", "likely"])
def test_a_replacement_that_skips_an_epochs_join_fails_the_job(callback):
    def script(job):
        with simple_trainer() as trainer:
            for epoch in range(trainer.step_count // 4, 2):
                trainer.fit(steps_of(job, trainer.step_count, 4 * epoch + 4), **callback)

    network = strike(Network(), (after_step(4), ["trainer-0"]))
    with pytest.raises(RuntimeError, match=r"trainer-0 cannot get in step.* skip.* join"):
        run_cluster(script, 2, 1, network=network, replaceable=True)
