"""Asynchronous servers and Geo. Trainers take turns, so that the result is known."""

import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep.testing import assert_close
from tests.cluster.memory import Network, run_cluster
from tests.train.plain import Plain, batch_of, init, loss_fn, staircase
from tests.train.scenarios import Scenarios

scenario = Scenarios("tests.train.test_modes")
UNBOUNDED = ss.Servers(staleness=None)


def in_turns(job, trainer, steps):
    for step in range(steps):
        if step % job.trainers == job.index:
            trainer.step(batch_of(step))
        job.all_gather(None)
    trainer.join()


@scenario(real=[(2, 2)])
def each_push_is_one_update_clipped_by_its_global_norm(job):
    optimizer = optax.chain(optax.clip_by_global_norm(0.05), staircase())
    plain = Plain(optimizer)
    for step in range(5):
        plain.step(batch_of(step))
    with ss.Trainer(loss_fn, optimizer, init, strategy=UNBOUNDED) as trainer:
        in_turns(job, trainer, 5)
        assert trainer.step_count == 5
        assert_close((trainer.params(), trainer.opt_state()), (plain.params, plain.opt_state))


@scenario((2, 2))
def an_optimizer_with_norms_of_its_own_sees_all_the_servers(job):
    plain = Plain(optax.lamb(0.1))
    for step in range(3):
        plain.step(batch_of(step))
    with ss.Trainer(loss_fn, optax.lamb(0.1), init, strategy=UNBOUNDED) as trainer:
        in_turns(job, trainer, 3)
        assert_close(trainer.params(), plain.params)


@scenario(real=[(2, 2)])
def a_stale_gradient_is_compensated(job):
    """Trainer 1 makes a whole step between trainer 0's pull and its push."""

    def interrupted(params, batch):
        if job.index == 0:
            jax.debug.callback(lambda: job.all_gather(None) and job.all_gather(None))
        return loss_fn(params, batch)

    plain = Plain(optax.sgd(0.5))
    pulled, (_, stale) = plain.params, plain.gradient(plain.params, batch_of(0))
    plain.step(batch_of(1))
    plain.update(jax.tree.map(lambda g, now, then: g + 2 * g * g * (now - then), stale, plain.params, pulled))
    strategy = ss.Servers(staleness=None, delay_compensation=2)
    with ss.Trainer(interrupted, optax.sgd(0.5), init, strategy=strategy) as trainer:
        if job.index == 0:
            trainer.step(batch_of(0))
        else:
            job.all_gather(None)
            trainer.step(batch_of(1))
            job.all_gather(None)
        trainer.join()
        assert_close(trainer.params(), plain.params)


def counting(params, ids):
    """Under SGD at rate 1, row t counts the pushes of trainer t."""
    return -params["pushes"][ids].sum()


@scenario((2, 2))
def a_checkpoint_does_not_forgive_a_lead(job):
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "strategy": ss.Servers(staleness=2),
            "checkpoint": ss.Checkpoint(job.all_gather(folder)[0], every=4),
        }
        with ss.Trainer(counting, optax.sgd(1.0), {"pushes": np.zeros(2)}, **options) as trainer:
            for _ in range(10):
                time.sleep(0.1 * job.index)
                trainer.step(np.array([job.index]))
                fast, slow = trainer.params()["pushes"]
                assert fast - slow <= 2 + job.index


@scenario((2, 2))
def another_trainers_step_may_change_the_states_dtype(job):
    def loss(params, state, batch):
        return loss_fn(params, batch), (state + 1) / 2

    with ss.Trainer(loss, optax.sgd(0.1), init, strategy=UNBOUNDED, state=0) as trainer:
        in_turns(job, trainer, 2)
        assert trainer.state() == 0.75


@scenario((2, 2))
def a_fast_trainer_stays_within_the_bound_and_uses_it(job):
    leads = []
    with ss.Trainer(
        counting, optax.sgd(1.0), {"pushes": np.zeros(2)}, strategy=ss.Servers(staleness=2)
    ) as trainer:
        for step in range(8):
            deadline = time.monotonic() + 60
            # Trainer 1 is slow: it steps only once the other has gone as far as it may.
            while job.index == 1 and trainer.params()["pushes"][0] < min(step + 3, 8):
                assert time.monotonic() < deadline
            time.sleep(0.03 * job.index)
            trainer.step(np.array([job.index]))
            fast, slow = trainer.params()["pushes"]
            leads.append(fast - slow)
        trainer.join()
        assert max(leads) <= 2 + job.index  # Trainer 1 may see a push whose step has not returned.
        assert_close(trainer.params(), {"pushes": np.full(2, 8.0)})


@scenario((2, 2))
def without_a_bound_nobody_waits_and_state_goes_through_the_servers(job):
    def loss(params, state, ids):
        return counting(params, ids), state + 1

    with ss.Trainer(
        loss, optax.sgd(1.0), {"pushes": np.zeros(2)}, strategy=UNBOUNDED, state=np.int32(0)
    ) as trainer:
        for turn in range(2):
            for _ in range(20 * (turn == job.index)):
                trainer.step(np.array([job.index]))
            job.all_gather(None)
        assert_close((trainer.params(), trainer.state()), ({"pushes": np.full(2, 20.0)}, np.int32(40)))


@scenario(real=[(2, 2)])
def geo_adds_each_change_divided_by_the_trainer_count(job):
    for optimizer in (staircase(), optax.sgd(0.05, momentum=0.9)):
        copies = [Plain(optimizer), Plain(optimizer)]
        shared, bases = copies[0].params, [copies[0].params] * 2

        def trade(t, copies=copies, bases=bases):
            nonlocal shared
            shared = jax.tree.map(
                lambda s, now, base: s + (now - base) / 2, shared, copies[t].params, bases[t]
            )
            copies[t].params = bases[t] = shared

        for step in range(10):
            copies[step % 2].step(batch_of(step))
            if step // 2 % 2:
                trade(step % 2)
        trade(0), trade(1)  # join() hands in the fifth step.
        with ss.Trainer(loss_fn, optimizer, init, strategy=ss.Geo(every=2)) as trainer:
            in_turns(job, trainer, 10)
            assert trainer.step_count == 5
            assert_close(trainer.params(), shared)
            assert_close(trainer.opt_state(), copies[job.index].opt_state)


@scenario((2, 1))
def each_count_is_seen_once_though_a_trainer_is_held_back(job):
    strategy, counts = ss.Servers(staleness=1), []
    with ss.Trainer(counting, optax.sgd(1.0), {"pushes": np.zeros(2)}, strategy=strategy) as trainer:
        for _ in range(5):
            time.sleep(0.05 * job.index)
            trainer.step(np.array([job.index]))
            counts.append(trainer.step_count)
    assert sorted(np.concatenate(job.all_gather(counts))) == list(range(1, 11))


@scenario((2, 1))
def a_geo_trainer_with_empty_batches_comes_to_a_save(job):
    with tempfile.TemporaryDirectory() as own:
        folder, deadline = job.all_gather(own)[0], time.monotonic() + 30
        options = {"strategy": ss.Geo(every=100), "checkpoint": ss.Checkpoint(folder, every=1)}
        with ss.Trainer(counting, optax.sgd(1.0), {"pushes": np.zeros(2)}, **options) as trainer:
            trainer.step(np.zeros(1 - job.index, int))
            while job.index and not any(Path(folder).glob("step-*/*.json")):
                assert time.monotonic() < deadline
                trainer.step(np.zeros(0, int))


test_scenario = scenario.as_test()


class LateCommits(Network):
    def _delays(self, name):
        return [0.05 if name == "_commit" else 0]


@pytest.mark.parametrize("staleness", [1, None])
def test_a_step_sees_every_step_that_returned_before_it_began(staleness):
    turns = [threading.Semaphore(1), threading.Semaphore(0)]  # The job knows nothing of this order.

    def script(job):
        strategy, losses = ss.Servers(staleness=staleness), []
        with ss.Trainer(counting, optax.sgd(1.0), {"pushes": np.zeros(2)}, strategy=strategy) as trainer:
            for _ in range(3):
                assert turns[job.index].acquire(timeout=60)
                losses.append(float(trainer.step(np.array([job.index, 1 - job.index]))))
                turns[1 - job.index].release()
        return losses

    assert run_cluster(script, 2, 1, network=LateCommits()) == [[0, -4, -8], [-2, -6, -10]]
