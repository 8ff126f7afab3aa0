"""Losses in scripts of other shapes: two Trainers, saves in loops and in the background, more servers."""

import functools
import random

import numpy as np
import pytest

import splitstep as ss
from splitstep._checkpoint import begin, list_series, open_checkpoint, step_path
from splitstep._cluster.errors import ViewChanged
from splitstep._engine import signals
from splitstep._engine.series import SeriesWriter
from tests.cluster.faults import After, strike
from tests.cluster.memory import Network, run_cluster
from tests.engine.numpy_frontend import ROWS, WIDTH, NumpyTrainer, batch_of, start_values


def table_in(path):
    return ss.Reader(path).rows("table", np.arange(ROWS))


def faults_of(rng, trainers, servers, messages):
    """Up to four losses, of which one may be a server's."""
    victims = [f"trainer-{rng.randrange(trainers)}" for _ in range(rng.randint(1, 3))]
    victims.insert(rng.randrange(len(victims)), f"server-{rng.randrange(servers)}")
    return [(After(count=rng.randint(1, messages)), [victim]) for victim in victims]


def pretrain_and_tune(job, folder):
    """A second Trainer starts from the first one's series. Some batches have no weight."""
    engines = []
    for phase, start in enumerate([None, folder / "0"]):
        checkpoint = ss.Checkpoint(folder / str(phase), 2, background=True, incremental=True)
        trainer = NumpyTrainer(ss.Servers(), checkpoint=checkpoint, start_from=start)
        engines.append(trainer.engine)
        extra = trainer.engine.checkpoints.extra
        while (done := extra.get("batches", 0)) < 6 - job.index:
            extra["batches"] = done + 1
            trainer.step(*batch_of([phase, done, job.index], (done + job.index) % 3 * (done != 3)))
        trainer.engine.close()
    return [engine.step_count for engine in engines], table_in(folder / "1").tobytes()


@pytest.mark.parametrize("seed", range(2))
def test_random_losses_among_two_trainers_of_a_script_and_more_servers(tmp_path, seed):
    rng = random.Random(seed)
    servers = rng.choice([3, 4])
    network = strike(Network(seed), *faults_of(rng, 2, servers, 400))
    script, undisturbed = (functools.partial(pretrain_and_tune, folder=tmp_path / name) for name in "ab")
    results = run_cluster(script, 2, servers, network=network, replaceable=True, copies=2)
    assert results == run_cluster(undisturbed, 2, servers)
    assert network.lost


def mark_batches(trainer, job, end):
    """Each batch lowers a row of its own by 0.5."""
    extra = trainer.engine.checkpoints.extra
    while (done := extra.get("batches", 0)) < end:
        extra["batches"] = done + 1
        ids = np.array([job.index * 20 + done])
        trainer.step_with(ids, lambda table, vector, _: (0.0, [np.ones_like(table), np.ones_like(vector)]))


@pytest.mark.parametrize("seed", [0, 3])
def test_under_staleness_a_resumed_job_and_each_save_have_each_batch_once(tmp_path, seed):
    def script(job, end):
        checkpoint = ss.Checkpoint(tmp_path, 7, keep=None, background=seed % 2 == 0, incremental=True)
        trainer = NumpyTrainer(ss.Servers(staleness=[1, None][seed // 2 % 2]), checkpoint=checkpoint)
        mark_batches(trainer, job, end)

    run_cluster(functools.partial(script, end=2), 3, 2)
    network = strike(Network(seed), *faults_of(random.Random(seed), 3, 3, 300))
    run_cluster(functools.partial(script, end=12), 3, 3, network=network, replaceable=True, copies=2)
    for folder in [*list_series(tmp_path), tmp_path]:
        saved = open_checkpoint(folder).manifest
        done = np.array([[extra.get("batches", 0)] for extra in saved.extra])
        expected = np.repeat(0.5 * (np.arange(20) < done).reshape(60, 1), WIDTH, 1)
        np.testing.assert_allclose((start_values()[0] - table_in(folder))[:60], expected, atol=1e-12)
        assert saved.step_count == done.sum()
    assert done.sum() == 36 and network.lost


@pytest.mark.parametrize("trainers", [1, 2])
def test_a_save_in_a_loop_is_not_taken_for_the_one_before_the_first_step(tmp_path, trainers):
    def script(job):
        trainer = NumpyTrainer(ss.Servers())
        for step in range(trainer.engine.step_count, 4):
            if step % 2 == 0:
                trainer.engine.checkpoints.save(tmp_path / str(step))
            trainer.step(*batch_of([step, job.index], 4))

    network = strike(Network(), (After("send", "defer", count=2), ["trainer-0"]))
    run_cluster(script, trainers, 1, network=network, replaceable=True)
    assert ss.Reader(tmp_path / "2").step_count == 2 and network.lost


def test_a_restore_that_only_a_replacement_makes_does_not_roll_back_the_others(tmp_path):
    def script(job):
        trainer = NumpyTrainer(ss.Servers(staleness=None))
        if (tmp_path / "save").exists():
            trainer.engine.checkpoints.restore(tmp_path / "save")
        trainer.engine.checkpoints.save(tmp_path / "save")
        mark_batches(trainer, job, 5)

    network = strike(Network(), (After("reply", "report", sender="trainer-1", count=3), ["trainer-1"]))
    with pytest.raises(RuntimeError, match=r"trainer-1 cannot get in step.*restore"):
        run_cluster(script, 2, 1, network=network, replaceable=True)


def test_a_loss_that_only_a_background_save_notices_is_survived(tmp_path, monkeypatch):
    def add(*arguments, **keywords):
        monkeypatch.undo()
        raise ViewChanged(lost="server-1")  # As when the server is late in writing.

    def script(job):
        trainer = NumpyTrainer(ss.Servers(), checkpoint=ss.Checkpoint(tmp_path, 2, background=True))
        mark_batches(trainer, job, 2)

    monkeypatch.setattr(SeriesWriter, "add", add)
    run_cluster(script, 2, 2, network=(network := Network()), replaceable=True, copies=2)
    assert ss.Reader(tmp_path).step_count == 2 and network.lost == {"server-1"}


def test_after_a_loss_a_writer_removes_the_remains_of_anothers_save(tmp_path):
    def script(job):
        trainer = NumpyTrainer(ss.Servers(), checkpoint=ss.Checkpoint(tmp_path, 1, keep=None))
        mark_batches(trainer, job, 2)
        if job.index == 0:
            begin(step_path(tmp_path, 99))
        mark_batches(trainer, job, 4)

    network = strike(Network(), (After("send", "report", sender="trainer-1", count=4), ["trainer-1"]))
    run_cluster(script, 2, 1, network=network, replaceable=True)
    assert network.lost and sorted(tmp_path.iterdir()) == [tmp_path / f"step-{n:09d}" for n in (1, 2, 3, 4)]


def test_sigterm_after_a_loss_saves_every_series(tmp_path, monkeypatch):
    def save_all(context):  # Signals are the process's, which these trainers share.
        for engine in context.participants.values():
            engine.checkpoints._save_before_stop()

    def script(job):
        series = [ss.Checkpoint(tmp_path / name, 2, background=True) for name in "ab"]
        first, second = [NumpyTrainer(ss.Servers(), checkpoint=checkpoint) for checkpoint in series]
        mark_batches(second, job, 3)
        mark_batches(first, job, 3)
        first.engine.checkpoints._ask(first.engine.checkpoints._urgent("stop"))
        return [ss.Reader(checkpoint.path).step_count for checkpoint in series]

    monkeypatch.setattr(signals, "save_and_stop", save_all)
    network = strike(Network(), (After("send", op="stop"), ["trainer-1"]))
    assert run_cluster(script, 2, 1, network=network, replaceable=True) == [[3, 3]] * 2
