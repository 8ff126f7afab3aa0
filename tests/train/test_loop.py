"""`evaluate`, `fit`'s callback and `combine_state`, on clusters in memory."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._checkpoint import open_checkpoint
from tests.cluster.memory import run_cluster

STRATEGIES = [
    ss.AllReduce(),
    ss.Servers(),
    ss.Servers(staleness=1),
    ss.Servers(staleness=None),
    ss.Geo(every=3),
]
each_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
PARAMS = {"table": np.arange(40, dtype=np.float32)}


def predict(params, ids):
    return {"id": ids, "score": params["table"][ids]}


def loss_fn(params, ids):
    return (predict(params, ids)["score"] ** 2).mean()


def batches_of(job, counts):
    return [np.arange(2) + 2 * n % 10 + 10 * job.index for n in range(counts[job.index])]


def run(script, strategy, trainers=3):
    return run_cluster(script, trainers, int(strategy != ss.AllReduce()), seed=0)


@each_strategy
def test_all_trainers_evaluate_one_model_and_stop_together(strategy, tmp_path):
    synchronous = strategy in STRATEGIES[:2]

    def script(job):
        seen = []

        def callback(trainer):
            results = trainer.evaluate(predict, batches_of(job, [0, 3, 1]))
            assert results["id"].tolist() == [*range(10, 16), 20, 21]
            np.testing.assert_array_equal(
                results["score"], np.asarray(trainer.params()["table"])[results["id"]]
            )
            assert job.all_gather(job.index) == [0, 1, 2]
            trainer.save(tmp_path / str(len(seen)))
            seen.append((trainer.step_count, results["score"].tolist()))
            return job.index == 2 and len(seen) == 3  # On the one that has had no batch to train on.

        with ss.Trainer(loss_fn, optax.sgd(0.1), PARAMS, strategy=strategy) as trainer:
            batches = iter(batches_of(job, [100, 5, 0]))
            losses = trainer.fit(batches, every=4, callback=callback)
            assert len(losses) + len(list(batches)) == [100, 5, 0][job.index]  # No batch is lost.
            return seen, trainer.step_count

    results = run(script, strategy)
    seen, last_step = results[0]
    assert [step // 4 for step, _ in seen] == [1, 2, 3] and last_step == seen[-1][0]
    assert not synchronous or last_step == 12
    assert seen[0][1] != [*range(10, 16), 20, 21]
    for theirs, _ in results:
        assert [scores for _, scores in theirs] == [scores for _, scores in seen]
        assert isinstance(strategy, ss.Geo) or theirs == seen


def test_evaluate_with_sums_errors_no_batches_and_a_joined_trainer():
    def totals(params, ids, factor):
        return {"sum": factor * params["table"][ids].sum(), "count": len(ids), "any": ids[0] >= 0}

    def failing(job):
        yield np.arange(2) + 100 * job.index

    def script(job):
        with ss.Trainer(loss_fn, optax.sgd(0.1), PARAMS) as trainer:
            assert trainer.evaluate(predict, []) is None
            sums = trainer.evaluate(totals, batches_of(job, [2, 0, 1]), 2.0, reduce="sum")
            assert sums == {"sum": 2 * (6 + 41), "count": 6, "any": 3}
            with pytest.raises(IndexError if job.index else RuntimeError, match="is past the end"):
                trainer.evaluate(predict, failing(job))
            with pytest.raises((ValueError, RuntimeError), match=r'is a scalar.*reduce="sum"'):
                trainer.evaluate(loss_fn, batches_of(job, [0, 1, 0]))
            with pytest.raises(RuntimeError, match=r"cannot join result, which has the shape \(1, 1\)"):
                trainer.evaluate(lambda _, x: x, [np.ones((1, 1 + job.index))])
            if job.index:
                assert trainer.evaluate(predict, batches_of(job, [1, 1, 1]))["id"].tolist() == [
                    10,
                    11,
                    20,
                    21,
                ]

    run(script, ss.AllReduce())


def test_a_callback_comes_between_a_step_and_the_next_batch():
    events = []

    def batches():
        for number in range(5):
            events.append(f"draw {number}")
            yield np.arange(2)

    def callback(trainer):
        events.append(f"step {trainer.step_count}")
        trainer.extra["calls"] = trainer.extra.get("calls", 0) + 1
        if trainer.step_count == 4:
            raise KeyError

    with ss.Trainer(loss_fn, optax.sgd(0.1), PARAMS) as trainer:
        trainer.step(np.arange(2))
        with pytest.raises(KeyError):
            trainer.fit(batches(), every=2, callback=callback)
        assert events == ["draw 0", "step 2", "draw 1", "draw 2", "step 4"] and trainer.extra == {"calls": 2}
        for options in ({"every": 2}, {"callback": callback}, {"every": 0, "callback": callback}):
            with pytest.raises((TypeError, ValueError), match="every"):
                trainer.fit([], **options)
        with pytest.raises(ValueError, match="reduce must be"):
            trainer.evaluate(predict, [], reduce="mean")
        with pytest.raises(TypeError, match="iterable of batches"):
            trainer.evaluate(predict, {"ids": np.arange(2)})


@pytest.mark.parametrize("strategy", [ss.AllReduce(), ss.Servers(staleness=1), ss.Geo(every=3)], ids=str)
def test_a_checkpoint_holds_what_the_callback_of_its_step_did(strategy, tmp_path):
    def script(job):
        def callback(trainer):
            trainer.extra["calls"] = trainer.extra.get("calls", 0) + 1
            return trainer.extra["calls"] == 3

        options = {"strategy": strategy, "checkpoint": ss.Checkpoint(tmp_path, every=4)}
        with ss.Trainer(loss_fn, optax.sgd(0.1), PARAMS, **options) as trainer:
            trainer.fit(batches_of(job, [100, 1]), every=4, callback=callback)

    run(script, strategy, trainers=2)
    extras = [open_checkpoint(path).manifest.extra for path in sorted(tmp_path.glob("step-*"))]
    assert [list(extra) for extra in extras] == [[{"calls": calls}] * 2 for calls in (1, 2, 3)]


COUNTERS = {"counts": np.zeros(40, np.int32), "total": 0, "top": np.int8(-1), "least": np.inf, "steps": 0}
RULES = {"counts": "sum", "total": "sum", "top": "max", "least": "min"}


def counting(params, state, ids):
    return loss_fn(params, ids), {
        "counts": state["counts"].at[ids].add(1),
        "total": state["total"] + ids.sum() / 2,  # It becomes a float.
        "top": jnp.maximum(state["top"], ids.max().astype(np.int8)),
        "least": jnp.minimum(state["least"], ids.min() + 1),
        "steps": state["steps"] + 1,
    }


@each_strategy
def test_counters_equal_those_of_one_process(strategy):
    def script(job):
        options = {"strategy": strategy, "state": COUNTERS, "combine_state": RULES}
        with ss.Trainer(counting, optax.sgd(0.1), PARAMS, **options) as trainer:
            trainer.fit(batches := batches_of(job, [7, 2]))
            return trainer.state(), np.concatenate(batches)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*combine_state")
        states, ids = zip(*run(script, strategy, trainers=2), strict=True)
    ids = np.concatenate(ids)
    for state in states:
        np.testing.assert_array_equal(
            state["counts"], np.bincount(ids, minlength=40).astype(np.int32), strict=True
        )
        assert (state["total"], state["top"], state["least"]) == (ids.sum() / 2, ids.max(), 1)


def test_integers_that_differ_between_trainers_warn_once():
    def script(job):
        with ss.Trainer(
            counting, optax.sgd(0.1), PARAMS, state=COUNTERS, combine_state={"top": "mean"}
        ) as trainer:
            trainer.step(np.arange(2) + 10 * job.index)
            assert trainer.state()["top"] == 6
            trainer.fit(batches_of(job, [2, 2]))

    with pytest.warns(UserWarning, match=r"state\['counts'\] differs between trainers") as caught:
        run(script, ss.AllReduce(), trainers=2)
    assert sum("combine_state" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("rules", "message"),
    [({"count": "sum"}, "nearest are 'counts'"), ({"top": "add"}, "not 'add'"), ({"seen": "sum"}, "bool")],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(ValueError, match=message):
        ss.Trainer(counting, optax.sgd(0.1), PARAMS, state=COUNTERS | {"seen": False}, combine_state=rules)
