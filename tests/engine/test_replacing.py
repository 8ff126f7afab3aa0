"""Losing processes of an in-memory cluster at chosen and at random moments. The bits must not change."""

import functools
import random

import numpy as np
import pytest

import splitstep as ss
from splitstep._cluster.settings import name_at
from tests.cluster.faults import After, strike
from tests.cluster.memory import Network, run_cluster
from tests.engine.numpy_frontend import ROWS, WIDTH, NumpyTrainer, batch_of

STEPS = [9, 7, 7]  # Of each trainer, so that some of them are made while others have joined.


def script(job, folder, timeout=60):
    """Has every kind of op, and finds its place in the way that a restart needs."""
    names = job.all_gather(f"trainer {job.index}")
    trainer = NumpyTrainer(
        ss.Servers(), checkpoint=ss.Checkpoint(folder / "series", 3, keep=None), timeout=timeout
    )
    engine, extra = trainer.engine, trainer.engine.checkpoints.extra
    engine.checkpoints.save(folder / "start")
    engine.checkpoints.restore(folder / "start")
    while (done := extra.get("batches", 0)) < STEPS[job.index]:
        # A loss just before its second pass could have the first replayed, which the manual warns of.
        sizes = job.all_gather(done + job.index + 2) if done else [3]
        extra["batches"] = done + 1
        trainer.step(*batch_of([done, job.index], sum(filter(None, sizes))))
    engine.join()
    engine.checkpoints.save(folder / "end")
    params = trainer.params()
    engine.close()
    return names, engine.step_count, dict(extra), [array.tobytes() for array in params]


def run(folder, network, trainers=3, servers=2, timeout=60, **settings):
    job = functools.partial(script, folder=folder, timeout=timeout)
    results = run_cluster(job, trainers, servers, network=network, **settings)
    saved = [ss.Reader(folder / name) for name in ("series", "end")]
    return results, [(reader.step_count, reader.rows("table", np.arange(ROWS)).tobytes()) for reader in saved]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return functools.cache(lambda trainers=3: run(tmp_path_factory.mktemp("job"), Network(), trainers))


MOMENTS = {
    "after part of a push": After("send", "push", sender="trainer-1", receiver="server-1", count=7),
    "before a report": After("send", "report", sender="trainer-1", count=4),
    "between report and commit": After("send", "report", count=12),
    "before the commit reaches a shard": After("send", "_commit", count=10),
    "before the reply": After("reply", "report", sender="trainer-0", count=4),
    "during a cross-shard norm": After("send", "reduce", count=10),
    "during the rule's installation": After("reply", "install"),
    "during a snapshot": After("reply", "defer", count=3),
    "during a save's writing": After("send", "finish_deferred", count=4),
    "at the end of a save": After("send", op="the end of checkpoint", count=3),
    "during the last save": After("send", "finish_deferred", count=9),
    "during a restore": After("reply", op="restore", count=20),
    "during a join": After("reply", op="join", count=1),
    "during a gather": After("send", op="all_gather", count=9),
    "on entering": After("reply", "enter", count=2),
    "during start-up": After("reply", "open", count=2),
    "at the close": After("send", op="close", count=2),
    "at the exit": After("send", op="exit", count=3),
}


@pytest.mark.parametrize("role", ["trainer", "server"])
@pytest.mark.parametrize("moment", MOMENTS)
def test_one_loss_changes_no_bit(tmp_path, undisturbed, moment, role):
    victim = "server-1" if role == "server" else MOMENTS[moment].sender or "trainer-0"
    network = strike(Network(), (MOMENTS[moment], [victim]))
    assert run(tmp_path, network, replaceable=True, copies=2) == undisturbed()
    assert network.lost == {victim}


STEP_4 = After("reply", "report", count=10)
SEVERAL = {
    "all the trainers": [(STEP_4, ["trainer-0", "trainer-1", "trainer-2"])],
    "a trainer and a server": [(STEP_4, ["trainer-2", "server-0"])],
    "a replacement, as it attaches": [(STEP_4, ["trainer-0"]), (After("reply", "attach"), ["trainer-0"])],
    "a replacement, after its steps": [
        (STEP_4, ["trainer-0"]),
        (After("reply", "report", count=9), ["trainer-0"]),
    ],
    "the target of a copy": [(STEP_4, ["server-0"]), (After("reply", "next_piece", count=2), ["server-0"])],
    "a trainer, during a copy": [(STEP_4, ["server-0"]), (After("reply", "next_piece"), ["trainer-1"])],
    "each server in turn": [(STEP_4, ["server-0"]), (After("reply", "copied"), ["server-1"])],
}


@pytest.mark.parametrize("case", SEVERAL)
def test_several_losses_change_no_bit(tmp_path, undisturbed, case):
    network = strike(Network(), *SEVERAL[case])
    assert run(tmp_path, network, replaceable=True, copies=2) == undisturbed()
    assert len(network.lost) == sum(len(victims) for _, victims in SEVERAL[case])


def random_faults(rng, trainers, messages):
    """Up to four losses. A server is lost only when the other holds all."""
    faults, may_lose_server = [], True
    for _ in range(rng.randint(1, 4)):
        victims = [f"trainer-{index}" for index in range(trainers)] + [
            "server-0",
            "server-1",
        ] * may_lose_server
        faults.append((After(count=rng.randint(1, messages)), [victim := rng.choice(victims)]))
        may_lose_server &= victim.startswith("trainer")
    return faults


@pytest.mark.parametrize("seed", range(12))
def test_random_losses_on_an_unkind_network_change_no_bit(tmp_path, undisturbed, seed):
    rng = random.Random(seed)
    trainers = rng.choice([1, 3])
    network = strike(Network(seed), *random_faults(rng, trainers, 150 * trainers))
    assert run(tmp_path, network, trainers, replaceable=True, copies=2) == undisturbed(trainers)
    assert network.lost


@pytest.mark.parametrize("seed", range(9))
def test_under_staleness_each_batch_is_applied_once(seed):
    def count_batches(job):
        trainer = NumpyTrainer(ss.Servers(staleness=[1, 3, None][seed % 3]))
        engine, extra = trainer.engine, trainer.engine.checkpoints.extra
        while (done := extra.get("batches", 0)) < 20:
            assert engine.own_steps == done
            extra["batches"] = done + 1
            ids = np.array([job.index * 20 + done])
            trainer.step_with(
                ids, lambda table, vector, _: (0.0, [np.ones_like(table), np.ones_like(vector)])
            )
        engine.join()
        return engine.step_count, trainer.params()[0][:61]

    start = run_cluster(lambda job: NumpyTrainer(ss.AllReduce()).params()[0][:61])[0]
    network = strike(Network(seed), *random_faults(random.Random(seed), 3, 400))
    for steps, table in run_cluster(count_batches, 3, 2, network=network, replaceable=True, copies=2):
        assert steps == 60
        np.testing.assert_allclose(start - table, np.repeat([[0.5]] * 60 + [[0]], WIDTH, 1), atol=1e-12)
    assert network.lost


@pytest.mark.parametrize("victim", ["trainer-1", "server-0"])
def test_a_frozen_process_is_replaced_and_counts_no_more_when_it_wakes(tmp_path, undisturbed, victim):
    network = strike(Network(), (MOMENTS["after part of a push"], [victim]), how=Network.freeze)
    assert run(tmp_path, network, timeout=2, replaceable=True, copies=2) == undisturbed()
    assert set(map(name_at, network.lost)) >= {victim}


@pytest.mark.parametrize(
    ("copies", "faults"),
    [
        (1, [(STEP_4, ["server-1"])]),
        (2, [(STEP_4, ["server-0", "server-1"])]),
        (2, [(STEP_4, ["server-0"]), (After("send", "next_piece"), ["server-1"])]),
    ],
    ids=["the only copy", "both copies", "the source of a copy"],
)
def test_losing_every_copy_fails_the_job(tmp_path, copies, faults):
    with pytest.raises(RuntimeError, match=r"Every copy of server-\d's part of the model is lost"):
        run(tmp_path, strike(Network(), *faults), replaceable=True, copies=copies)


def test_a_replacement_that_skips_a_call_which_others_wait_in_fails_the_job():
    def gather_after_each_step(job):
        trainer = NumpyTrainer(ss.Servers())
        for step in range(trainer.engine.step_count, 5):
            trainer.step(*batch_of([step, job.index], 4))
            job.all_gather(step)

    network = strike(Network(), (After("send", op="all_gather", sender="trainer-1", count=2), ["trainer-1"]))
    with pytest.raises(RuntimeError, match=r"trainer-1 cannot get in step.*all_gather"):
        run_cluster(gather_after_each_step, 2, 1, network=network, replaceable=True)


def test_a_script_that_raises_is_not_replaced():
    def fail(job):
        trainer = NumpyTrainer(ss.Servers())
        trainer.step(*batch_of(job.index, 4))
        trainer.step(*batch_of(job.index, [4][job.index]))

    with pytest.raises(IndexError):
        run_cluster(fail, 2, 1, replaceable=True)


@pytest.mark.parametrize("strategy", [ss.AllReduce(), ss.Hybrid(), ss.Geo()], ids=str)
def test_other_strategies_are_refused(strategy):
    with pytest.raises(ValueError, match="--max-replacements needs the Servers strategy"):
        run_cluster(lambda job: NumpyTrainer(strategy), 1, 1, replaceable=True)
