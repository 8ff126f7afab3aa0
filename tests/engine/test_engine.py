"""The engine under a NumPy front end, on a network that delays, repeats and reorders."""

import itertools
import threading
import time

import numpy as np
import pytest

import splitstep as ss
from splitstep._cluster.context import current_context
from splitstep._cluster.errors import JobError
from splitstep._cluster.transport import Request
from splitstep._shard.server import Server
from tests.cluster.memory import Network, run_cluster
from tests.engine.numpy_frontend import RATE, NumpyTrainer, batch_of, plain_step, start_values
from tests.jobs import run_job, wait_until


def assert_params(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("seed", range(24))
def test_any_synchronous_job_gives_the_plain_loops_numbers(seed):
    rng = np.random.default_rng(seed)
    trainers, strategy = int(rng.integers(1, 5)), [ss.Servers(), ss.Hybrid(), ss.AllReduce()][seed % 3]
    servers = 0 if seed % 3 == 2 else int(rng.integers(1, 4))
    # Each trainer has its own count of batches, and some batches are empty.
    batches = [
        [batch_of([seed, rank, step], rng.integers(4) * 3) for step in range(rng.integers(7))]
        for rank in range(trainers)
    ]
    expected, losses = start_values(), []
    for together in itertools.zip_longest(*batches):
        given = [batch for batch in together if batch is not None and len(batch[0])]
        losses.append(plain_step(expected, given) if given else None)

    def script(job):
        trainer = NumpyTrainer(strategy)
        found = [trainer.step(*batch) for batch in batches[job.index]]
        trainer.engine.join()
        np.testing.assert_allclose(np.array(found, float), np.array(losses[: len(found)], float), rtol=1e-12)
        assert trainer.engine.step_count == sum(loss is not None for loss in losses)
        return trainer.params()

    first, *others = run_cluster(script, trainers, servers, seed=seed)
    assert_params(first, expected)
    assert all(a.tobytes() == b.tobytes() for params in others for a, b in zip(params, first, strict=True))


def count_on(trainer, row, amount=1.0):
    """A step that takes `RATE * amount` off one row of the table."""

    def compute(table, vector, positions):
        return 0.0, [np.full_like(table, amount), np.full_like(vector, amount)]

    return trainer.step_with(np.array([row]), compute)


def counts_of(params, trainers):
    return np.round((start_values()[0] - params[0])[:trainers, 0] / RATE).astype(int).tolist()


@pytest.mark.parametrize("seed", range(9))
def test_every_asynchronous_push_is_applied_once_and_within_the_bound(seed):
    bound, network = [1, 3, None][seed % 3], Network(seed)

    def script(job):
        trainer = NumpyTrainer(ss.Servers(staleness=bound))
        for step in range(1, 9):
            count_on(trainer, job.index)
            if bound is not None:
                assert min(counts_of(trainer.params(), 3)) >= step - bound
        trainer.engine.join()
        return counts_of(trainer.params(), 3), trainer.engine.step_count

    assert run_cluster(script, 3, 2, network=network) == [([8, 8, 8], 24)] * 3
    assert network.delivered["push"] > 2 * 24 and network.delivered["_commit"] > 2 * 24  # Some came twice.


@pytest.mark.parametrize("seed", range(4))
def test_geo_adds_every_trainers_change_once(seed):
    def script(job):
        trainer = NumpyTrainer(ss.Geo(every=2))
        for _ in range(3 * (job.index + 1)):
            count_on(trainer, job.index)
        trainer.engine.join()
        return counts_of(trainer.params(), 3)

    assert run_cluster(script, 3, 2, seed=seed) == [[1, 2, 3]] * 3


@pytest.mark.parametrize("strategy", [ss.Servers(), ss.Hybrid(), ss.AllReduce()], ids=str)
def test_gradients_are_added_in_the_order_of_the_trainers_whichever_comes_first(strategy):
    """In float32, (1e8 + 1) - 1e8 is 0, and (1e8 - 1e8) + 1 is 1."""
    amounts = [1e8, 1.0, -1e8]

    def script(job):
        trainer = NumpyTrainer(strategy, np.float32, sums=True)
        for order in itertools.permutations(range(3)):
            time.sleep(0.01 * order.index(job.index))
            count_on(trainer, 0, amounts[job.index])
        return trainer.params()

    for params in run_cluster(script, 3, 2, seed=0):
        assert [array.tobytes() for array in params] == [a.tobytes() for a in start_values(np.float32)]


def test_a_push_that_is_never_reported_changes_nothing():
    def script(job):
        trainer = NumpyTrainer(ss.Servers())
        report, trainer.engine.report = trainer.engine.report, lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            count_on(trainer, 0)
        trainer.engine.report, trainer.engine._failure = report, None
        count_on(trainer, 1)
        return counts_of(trainer.params(), 2)

    assert run_cluster(script, 1, 2) == [[0, 1]]


def test_asynchronous_trainers_go_on_while_the_first_one_answers_nothing():
    done = threading.Event()

    def script(job):
        trainer = NumpyTrainer(ss.Servers(staleness=None))
        if job.index == 0:
            context = current_context()
            context.serve = lambda request: done.wait(60)
            assert done.wait(60)
            del context.serve
        else:
            for _ in range(5):
                count_on(trainer, 1)
            done.set()
        trainer.engine.join()
        return counts_of(trainer.params(), 2)

    assert run_cluster(script, 2, 2) == [[0, 5]] * 2


@pytest.mark.parametrize("victim", ["server-1", "coordinator", "trainer-1"])
def test_a_lost_process_is_named_to_every_trainer(victim):
    network, noticed = Network(0), threading.Event()
    network.on_lost = lambda _: noticed.set()

    def script(job):
        trainer = NumpyTrainer(ss.Servers())
        count_on(trainer, job.index)
        if job.index == 1:
            network.lose(victim)
            assert noticed.wait(60)  # Or this trainer's own end could be the first news.
            raise JobError("gone", victim)
        with pytest.raises(JobError) as caught:
            count_on(trainer, job.index)
        culprits.append(caught.value.culprit)

    culprits = []
    with pytest.raises(JobError):
        run_cluster(script, 3, 2, network=network)
    assert culprits == [victim] * 2


def test_servers_free_a_model_that_every_trainer_has_dropped():
    def models_on_server():
        request = Request(
            Server, lambda server: [k[0] for k in server._context.services if type(k) is tuple], ()
        )
        return current_context().transport.call("server-0", request, 60)

    def script(job):
        first = NumpyTrainer(ss.Servers())
        first.engine.close()
        del first.engine  # It has the front end, so this breaks a cycle.
        kept = NumpyTrainer(ss.Servers())
        wait_until(lambda: models_on_server() == [kept.engine.number])

    run_cluster(script, 2, 1, seed=0)


WITHOUT_FRAMEWORKS = """
import sys, numpy as np, splitstep as ss
from tests.engine.numpy_frontend import NumpyTrainer, batch_of, plain_step, start_values
job, expected = ss.job(), start_values()
trainer = NumpyTrainer(ss.Servers())
for step in range(5):
    batches = [batch_of([step, rank], 6 + rank) for rank in range(job.trainers)]
    np.testing.assert_allclose(trainer.step(*batches[job.index]), plain_step(expected, batches), rtol=1e-12)
trainer.engine.checkpoints.save(sys.argv[1])
trainer.step(*batch_of(9, 5))
trainer.engine.checkpoints.restore(sys.argv[1])
for found, wanted in zip(trainer.params(), expected):
    np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)
print("trained")
"""


@pytest.mark.processes
def test_real_servers_train_and_save_with_neither_framework_importable(tmp_path, monkeypatch):
    for name in ("jax", "jaxlib", "optax", "torch"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not to be imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = run_job(WITHOUT_FRAMEWORKS, "--trainers", 2, "--servers", 2, args=[tmp_path / "saved"])
    assert result.lines("trainer-0") == result.lines("trainer-1") == ["trained"]
