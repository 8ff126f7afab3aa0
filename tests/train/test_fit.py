"""`fit` equals the `step` loop, whatever its source does."""

import contextlib
import signal
import sqlite3
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._engine.checkpoints import CheckpointManager
from splitstep._jax import in_flight
from splitstep._jax.forward_backward import ForwardBackward
from tests.cluster.memory import run_cluster
from tests.jobs import start_command, wait_until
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


@pytest.mark.parametrize(("trainers", "strategy"), [(1, None), (2, ss.Servers()), (2, ss.Geo(every=2))])
def test_a_step_and_its_save_do_not_wait_for_a_source_that_blocks(trainers, strategy, tmp_path):
    def source(index):
        for step in range(1, 4):
            yield np.array([step + 4 * index])
            wait_until((tmp_path / f"step-{step:09d}" / "splitstep-manifest.json").exists, 30)

    def script(job):
        with small(strategy=strategy, checkpoint=ss.Checkpoint(tmp_path, 1, keep=None)) as trainer:
            return trainer.fit(source(job.index)).tolist()

    layout = (trainers, 0) if strategy is None else (trainers, 1)
    assert run_cluster(script, *layout) == [[2] * 3] * trainers


def test_a_step_that_fails_while_the_source_blocks_is_told_of_and_loses_no_other(monkeypatch, recwarn):
    def source():
        yield np.array([0])
        wait_until(lambda: any("OSError('no room'), which fit will" in str(w.message) for w in recwarn), 30)
        yield np.array([1])

    def fail_once(manager):
        monkeypatch.setattr(CheckpointManager, "after_step", after_step)
        raise OSError("no room")

    after_step, batches = CheckpointManager.after_step, source()
    monkeypatch.setattr(CheckpointManager, "after_step", fail_once)
    monkeypatch.setattr(in_flight, "SILENCE_SECONDS", 0)
    with small() as trainer:
        with pytest.raises(OSError, match="no room"):
            trainer.fit(batches)
        trainer.fit(batches)
        assert trainer.params()["table"][:3, 0].tolist() == [0.5, 0.5, 1]


BLOCKED = """
import os, signal, sys, threading, time, numpy as np, splitstep as ss
from tests.train.plain import small

def own_handler(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Only the main thread may.
    sys.exit(9)

def source():
    yield np.array([0])
    threading.Timer(float(sys.argv[2]), os.kill, (os.getpid(), signal.SIGTERM)).start()
    time.sleep(3600)

if sys.argv[3] == "9":
    signal.signal(signal.SIGTERM, own_handler)
with small(checkpoint=ss.Checkpoint(sys.argv[1])) as trainer:
    trainer.fit(source())
"""


@pytest.mark.processes
@pytest.mark.parametrize(("delay", "code"), [(0, 143), (1, 9)])
def test_sigterm_saves_and_exits_while_the_source_blocks(delay, code, tmp_path):
    with start_command([sys.executable, "-c", BLOCKED, tmp_path, str(delay), str(code)]) as running:
        result = running.finish()
    assert (result.code, ss.Reader(tmp_path).step_count) == (code, 1), result.output


@pytest.mark.parametrize("blocks", [False, True])
def test_ctrl_c_lets_the_step_in_flight_finish_on_whichever_thread(blocks, monkeypatch, request):
    def interrupted(*arguments):
        begun.set()
        wait_until(lambda: signal.getsignal(signal.SIGINT) is not handler, 30)
        signal.raise_signal(signal.SIGINT)
        return finish(*arguments)

    def source():
        yield np.array([0])
        assert not blocks or begun.wait(30)

    finish, handler, begun = ForwardBackward.finish, signal.default_int_handler, threading.Event()
    before = signal.signal(signal.SIGINT, handler)  # A background job starts ignoring it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(ForwardBackward, "finish", interrupted)
    with small() as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(source())
        assert trainer.step_count == 1


@pytest.mark.parametrize("patience", [0.0001, 60])
@pytest.mark.parametrize(("trainers", "servers"), [(1, 0), (2, 1)])
def test_a_source_that_asks_the_trainer_sees_what_it_would_in_the_step_loop(
    trainers, servers, patience, monkeypatch
):
    monkeypatch.setattr(in_flight, "PATIENCE_SECONDS", patience)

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
                time.sleep(0.001 * (step % 3))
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
