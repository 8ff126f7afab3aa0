"""Synchronous jobs give the plain loop's numbers."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._cluster.context import current_context
from splitstep.testing import assert_close
from tests.cluster.memory import Network, run_cluster
from tests.train.plain import ROWS, Plain, batch_of, errors, init, joined, loss_fn, predict, staircase
from tests.train.scenarios import Scenarios

scenario = Scenarios("tests.train.test_synchronous")
SIZES = (13, 13, 13, 13, 13, 5)  # Two trainers get 7 and 6 examples, and the last batch is shorter.


def strategies(job):
    return [ss.Servers(), ss.Hybrid(), ss.AllReduce()] if job.servers else [None]


def follow(job, optimizer, strategy=None, sizes=SIZES):
    plain = Plain(optimizer)
    with ss.Trainer(loss_fn, optimizer, init, strategy=strategy) as trainer:
        assert_close(trainer.params(), plain.params, rtol=0, atol=0)
        for step, size in enumerate(sizes):
            batch = batch_of(step, size)
            assert_close(trainer.step(job.shard(batch)), plain.step(batch))
        assert trainer.step_count == len(sizes)
        assert trainer.plan.tables == ["['bias']", "['table']"]
        assert_close(trainer.params(), plain.params)
        assert_close(trainer.opt_state(), plain.opt_state)
        assert_close(trainer.apply(predict, batch), predict(plain.params, batch))


@scenario((1, 0), (1, 1), (2, 1), real=[(2, 3)])
def uneven_batches_repeated_ids_and_a_schedule(job):
    follow(job, staircase())


@scenario(real=[(2, 3)])
def norms_cover_all_blocks_after_the_trainers_are_combined(job):
    for strategy in strategies(job):
        follow(job, optax.chain(optax.clip_by_global_norm(0.05), optax.lamb(0.01)), strategy, SIZES[:3])


@scenario(real=[(2, 3)])
def two_runs_give_the_same_bits(job):
    def run():
        jax.clear_caches()
        with ss.Trainer(loss_fn, optax.adagrad(0.1), lambda key: init(key, jnp.float32)) as trainer:
            losses = trainer.fit(job.shard(batch_of(step, 64)) for step in range(10))
            arrays = [losses, *jax.tree.leaves(trainer.params())]
        return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()

    assert len(set(job.all_gather(run()) + job.all_gather(run()))) == 1


@scenario((3, 1))
def trainers_have_five_eight_and_no_batches(job):
    counts = (5, 8, 0)
    plain = Plain(staircase())
    expected = [
        plain.step(joined([batch_of([step, t], 6 + t) for t in range(3) if step < counts[t]]))
        for step in range(8)
    ]
    for strategy in strategies(job):
        with ss.Trainer(loss_fn, staircase(), init, strategy=strategy) as trainer:
            losses = trainer.fit(
                batch_of([step, job.index], 6 + job.index) for step in range(counts[job.index])
            )
            assert_close(losses, np.array(expected[: counts[job.index]]))
            assert trainer.step_count == 8
            assert_close(trainer.params(), plain.params)


@scenario((3, 1))
def any_split_of_the_global_batch_gives_the_same_numbers(job):
    rng = np.random.default_rng(0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), staircase())
    for strategy in strategies(job)[:2]:
        plain = Plain(optimizer)
        with ss.Trainer(loss_fn, optimizer, init, strategy=strategy) as trainer:
            for step in range(12):
                batch = batch_of(step, 9)
                mine = np.split(rng.permutation(9), 3 * np.sort(rng.integers(4, size=2)))[job.index]
                assert_close(
                    trainer.step({name: array[mine] for name, array in batch.items()}), plain.step(batch)
                )
            assert_close(trainer.params(), plain.params)


@scenario((3, 1))
def large_gradients_are_summed_by_rpc_with_the_same_bits_everywhere(job):
    def loss(params, x, narrow=True):
        wide = jnp.tanh(x @ params["wide"] + params["shift"] + params["empty"].sum()).mean()
        return wide + params["half"].astype(float).sum() * x.mean() if narrow else wide

    def part(step, trainer):
        return np.random.default_rng([step, trainer]).random((2 + trainer, 7))

    start = {"wide": np.full((7, 20_001), 0.1), "half": np.ones(70_001, jnp.bfloat16)}
    start |= {"shift": np.zeros(()), "empty": np.zeros((0, 3))}
    counts, optimizer = (2, 3, 1), optax.sgd(0.25)
    plain = Plain(
        optimizer, lambda params, parts: sum(w * loss(params, *p) for w, p in parts), lambda _: start
    )
    plain.gradient = plain.gradient.__wrapped__
    for step in range(3):  # Trainer 0 leaves one param out.
        parts = [(part(step, t), t > 0) for t in range(3) if step < counts[t]]
        plain.step([(len(x) / sum(len(x) for x, _ in parts), (x, narrow)) for x, narrow in parts])
    with ss.Trainer(loss, optimizer, start, strategy=ss.AllReduce()) as trainer:
        for step in range(counts[job.index]):
            trainer.step(part(step, job.index), job.index > 0)
    assert_close(trainer.params(), plain.params)
    for theirs in job.all_gather(trainer.params()):
        assert_close(theirs, trainer.params(), rtol=0, atol=0)


@scenario((2, 1))
def half_precision_params_follow_the_plain_loop(job):
    def loss(params, batch):
        return (params["table"][batch["ids"]] * params["scale"] * batch["x"]).mean()

    for dtype, strategy in zip((jnp.bfloat16, jnp.float16, jnp.bfloat16), strategies(job), strict=True):
        start = {"table": np.ones(4, dtype), "scale": np.ones((), dtype)}
        plain = Plain(optax.sgd(0.25), loss, lambda key, start=start: start)
        with ss.Trainer(loss, optax.sgd(0.25), start, strategy=strategy) as trainer:
            for step in range(3):
                batch = {"ids": np.arange(7) % 3, "x": np.linspace(step, 3, 7).astype(dtype)}
                assert_close(trainer.step(job.shard(batch)), plain.step(batch))
            assert_close(trainer.params(), plain.params)


@scenario((2, 1))
def masked_tokens_are_weighed_and_a_trainer_with_none_is_dropped(job):
    def masked(params, batch):
        return (errors(params, batch) * batch["mask"]).sum() / batch["mask"].sum()

    masks = [[1, 1, 1, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 0, 1], [0] * 8, [1, 0, 0, 0, 0, 0, 0, 0]]
    for strategy in strategies(job):
        plain = Plain(staircase(), masked)
        with ss.Trainer(
            masked, staircase(), init, strategy=strategy, weight=lambda b: b["mask"].sum()
        ) as trainer:
            for step, mask in enumerate(masks):
                batch = batch_of(step, 8) | {"mask": np.array(mask)}
                assert_close(
                    float(trainer.step(job.shard(batch))), float(plain.step(batch)) if any(mask) else 0.0
                )
            assert trainer.step_count == 3
            assert_close(trainer.params(), plain.params)


@scenario((2, 1))
def losses_can_be_summed_and_a_part_may_be_empty(job):
    def summed(params, batch):
        return errors(params, batch).sum()

    plain = Plain(optax.sgd(0.01), summed)
    with ss.Trainer(summed, optax.sgd(0.01), init, combine="sum") as trainer:
        for step, size in enumerate([13, 1]):
            assert_close(trainer.step(job.shard(batch_of(step, size))), plain.step(batch_of(step, size)))
        assert_close(trainer.params(), plain.params)


@scenario((2, 1))
def state_is_averaged_by_weight_and_aux_stays_at_home(job):
    def loss(params, state, batch):
        new = {"mean": 0.5 * state["mean"] + 0.5 * batch["y"].mean(), "size": jnp.int32(len(batch["y"]))}
        return loss_fn(params, batch), (new, {"y": batch["y"]})

    mean = 0.0
    with ss.Trainer(loss, optax.sgd(0.1), init, state={"mean": 0, "size": 0}, has_aux=True) as trainer:
        for step in range(3):
            batch = batch_of(step)
            _, aux = trainer.step(job.shard(batch))
            mean = 0.5 * mean + 0.5 * batch["y"].mean()
            assert_close(aux, {"y": job.shard(batch)["y"]})
        assert_close(trainer.state(), {"mean": np.float64(mean), "size": np.int32(7)})
        assert_close(trainer.apply(lambda params, state, batch: state["mean"], batch), np.float64(mean))


@scenario((2, 1))
def optimizer_args_come_from_the_lowest_trainer_in_the_round(job):
    optimizer = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    values = [1.0, 2.0, 3.0, 0.5, 4.0]
    for strategy in strategies(job)[:2]:
        plain = Plain(optimizer)
        with ss.Trainer(loss_fn, optimizer, init, strategy=strategy) as trainer:
            for step, value in enumerate(values):
                lowest, batch = (step + 1) % 2, batch_of(step, 4)
                own = batch if job.index >= lowest else jax.tree.map(lambda x: x[:0], batch)
                trainer.step(own, optimizer_args={"value": value if job.index == lowest else -1.0})
                plain.step(batch, value=value)
            assert_close(trainer.params(), plain.params)


@scenario((2, 3))
def lazy_adam_moves_only_the_rows_that_some_trainer_looked_up(job):
    plain = Plain(optax.adam(0.01))
    with ss.Trainer(loss_fn, optax.adam(0.01), init, lazy=["['table']"]) as trainer:
        for step in range(4):
            batch, before = batch_of(step), (plain.params, plain.opt_state)
            assert_close(trainer.step(job.shard(batch)), plain.step(batch))
            touched = np.isin(np.arange(ROWS), batch["ids"])[:, None]
            plain.params, plain.opt_state = jax.tree.map(
                lambda new, old, rows=touched: jnp.where(rows, new, old) if new.shape == (ROWS, 12) else new,
                (plain.params, plain.opt_state),
                before,
            )
        assert_close((trainer.params(), trainer.opt_state()), (plain.params, plain.opt_state))


@scenario((2, 1))
def a_bad_batch_on_one_trainer_changes_nothing(job):
    plain = Plain(staircase())
    with ss.Trainer(loss_fn, staircase(), init) as trainer:
        for step in range(2):
            batch = batch_of(step)
            if job.index == 1:
                with pytest.raises(IndexError, match=rf"id {ROWS} is past the end of params\['bias'\]"):
                    trainer.step(job.shard(batch | {"ids": np.full((13, 3), ROWS, np.int32)}))
            assert_close(trainer.step(job.shard(batch)), plain.step(batch))


@scenario((2, 1))
def one_joins_while_the_other_steps_a_second_trainer(job):
    plain = Plain(staircase())
    with (
        ss.Trainer(loss_fn, staircase(), init) as first,
        ss.Trainer(loss_fn, staircase(), init, strategy=ss.AllReduce()) as second,
    ):
        for step in range(2):
            plain.step(batch_of(step))
            if job.index == 1:
                second.step(batch_of(step))
                assert job.all_gather(step) == [None, step]
        first.join()
        assert (first.step_count, second.step_count) == (0, 2)
        assert_close(second.step(job.shard(batch_of(2))), plain.step(batch_of(2)))
        assert_close(second.params(), plain.params)


@scenario((2, 1))
def start_values_are_the_first_trainers(job):
    start = {"w": np.full((5, 2), 1.0 + job.index)}
    for strategy, given in [
        (ss.AllReduce(), start),
        (ss.AllReduce(), lambda key: start),
        (ss.Servers(), start),
    ]:
        with ss.Trainer(
            lambda params, ids: params["w"][ids].sum(), optax.sgd(1), given, strategy=strategy
        ) as trainer:
            assert_close(trainer.params(), {"w": np.ones((5, 2))})


@scenario((2, 1))
def keys_differ_by_trainer_and_step(job):
    keys = []
    with ss.Trainer(loss_fn, staircase(), init) as trainer:
        for step in range(2):
            assert trainer.key() == trainer.key()
            keys += job.all_gather(tuple(jax.random.key_data(trainer.key()).tolist()))
            trainer.step(job.shard(batch_of(step)))
    assert len(set(keys)) == 4


@scenario(real=[(2, 3)])
def traffic_is_what_the_plan_says(job):
    batch, agent = batch_of(0, 2000), current_context().transport.agent
    with ss.Trainer(loss_fn, staircase(), init) as trainer:
        trainer.step(batch)
        before = agent.traffic()
        for _ in range(4):
            trainer.step(batch)
        after, predicted = agent.traffic(), trainer.plan._traffic
    assert (after.bytes_sent - before.bytes_sent) / 4 == pytest.approx(sum(predicted.sent), rel=0.05)
    assert (after.bytes_received - before.bytes_received) / 4 == pytest.approx(
        sum(predicted.received), rel=0.05
    )


def test_many_tables_need_no_more_calls_than_one():
    def loss(tables, ids):
        return sum((table[ids] ** 2).mean() for table in tables)

    def script(job):
        for count in (1, 26):
            with ss.Trainer(loss, optax.sgd(0.1), [np.ones((10, 2))] * count) as trainer:
                trainer.step(np.arange(3))
                before = network.delivered.copy()
                for _ in range(20):
                    trainer.step(np.arange(3))
                assert network.delivered - before == {"pull": 20, "push": 20, "_commit": 20}
                assert len(trainer.plan.tables) == count

    network = Network()
    run_cluster(script, 1, 1, network=network)


test_scenario = scenario.as_test()
