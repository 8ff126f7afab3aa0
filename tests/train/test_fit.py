"""`fit` equals the `step` loop, whatever its source does."""

import contextlib
import sqlite3
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from tests.cluster.memory import run_cluster
from tests.train.plain import small


def test_fit_draws_on_the_callers_thread_and_copes_with_a_source_that_reuses_its_array():
    def source():
        ids = np.zeros(1, np.int32)
        for ids[0] in range(4):
            threads.add(threading.current_thread())
            yield ids

    threads = set()
    with small() as trainer:
        assert trainer.fit(source()).tolist() == [2] * 4
        assert trainer.params()["table"][:5, 0].tolist() == [0.5] * 4 + [1]
        assert trainer.fit([]).shape == (0,)
    assert threads == {threading.current_thread()}


def test_fit_draws_under_the_callers_precision():
    def loss(params, values):
        return params["table"].sum() * 0 + values.sum()

    with jax.enable_x64(), small(loss=loss) as trainer:
        assert trainer.fit(jnp.ones(1) / 3 for _ in range(1)).tolist() == [1 / 3]


def test_fit_can_go_on_after_a_bad_batch_and_loses_no_other():
    batches = iter([np.array([10]), np.array([0]), np.array([11]), np.array([1])])
    with small() as trainer:
        for bad in (10, 11):
            with pytest.raises(IndexError, match=f"id {bad}"):
                trainer.fit(batches)
        trainer.fit(batches)
        assert trainer.params()["table"][:3, 0].tolist() == [0.5, 0.5, 1]


def test_fit_reads_from_an_sqlite_cursor():
    with contextlib.closing(sqlite3.connect(":memory:")) as database, small() as trainer:
        assert len(trainer.fit(map(np.array, database.execute("values (1), (2), (3)")))) == 3


@pytest.mark.parametrize(("trainers", "servers"), [(1, 0), (2, 1)])
def test_a_source_that_asks_the_trainer_sees_what_it_would_in_the_step_loop(trainers, servers):
    def noisy(params, batch):
        return ((params["table"][batch["ids"]] - batch["noise"]) ** 2).mean()

    def train(job, fit):
        def source():
            for step in range(12):
                questions = [
                    lambda: trainer.step_count,
                    lambda: trainer.params()["table"].tobytes(),
                    lambda: trainer.stats()["step"],
                    lambda: job.all_gather(None),
                ]
                seen.append(questions[step % 4]())
                yield {"ids": np.arange(4), "noise": jax.random.normal(trainer.key(), (4, 2))}

        seen = []
        with small(loss=noisy) as trainer:
            losses = trainer.fit(source()) if fit else np.array([trainer.step(batch) for batch in source()])
            return seen, losses.tobytes(), trainer.params()["table"].tobytes()

    for by_fit, by_step in run_cluster(lambda job: (train(job, True), train(job, False)), trainers, servers):
        assert by_fit == by_step


@pytest.mark.parametrize("series", [False, True])
@pytest.mark.parametrize(
    "stop", ["interrupt in the source", "error in the source", "interrupt before a step"]
)
def test_a_save_after_fit_was_cut_short_skips_no_batch(stop, series, tmp_path):
    def make(**options):
        def weight(ids):
            if stop == "interrupt before a step" and ids[0] == 5 and not stopped:
                raise KeyboardInterrupt
            return 1

        start = {"seen": np.zeros(10, np.float32)}
        return ss.Trainer(lambda p, ids: -p["seen"][ids].sum(), optax.sgd(1), start, weight=weight, **options)

    def batches(trainer):
        for number in range(trainer.extra.get("next", 0), 10):
            trainer.extra["next"] = number + 1
            if number == 5 and stop.endswith("source") and not stopped:
                raise KeyboardInterrupt if stop.startswith("interrupt") else OSError
            yield np.array([number])

    stopped = False
    with make(checkpoint=ss.Checkpoint(tmp_path / "series") if series else None) as trainer:
        with pytest.raises((KeyboardInterrupt, OSError)):
            trainer.fit(batches(trainer))
        trainer.save(tmp_path / "saved")
    stopped = True
    for path in ["saved", "series"][: 1 + series]:
        with make() as trainer:
            trainer.restore(tmp_path / path)
            trainer.fit(batches(trainer))
            assert trainer.params()["seen"].tolist() == [1] * 10
