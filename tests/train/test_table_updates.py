"""What a step costs a table, through a Trainer: exact catch-up, frozen tables, and look-ups outside XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._jax.host_lookups import HostLookups
from splitstep._jax.rule import OptaxRule
from splitstep._tables.store import Store
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.compiling import own_compiling
from tests.train.plain import Plain

ROWS, WIDTH, STEPS = 8200, 8, 24  # Just large enough to be caught up.
ADAMW = optax.adamw(optax.cosine_decay_schedule(0.02, STEPS), weight_decay=0.1)


def init(key):
    return {"out": jnp.linspace(-1, 1, WIDTH), "table": jax.random.uniform(key, (ROWS, WIDTH))}


def predict(params, ids):
    return params["table"][ids].sum(1) @ params["out"]


def loss_fn(params, ids):
    return jnp.mean((predict(params, ids) - 3) ** 2)


def ids_of(step):
    return np.random.default_rng(step).zipf(1.3, (8, 3)).astype(np.int32) % ROWS


def train(trainer, steps):
    for step in steps:
        trainer.step(ss.job().shard(ids_of(step)))
    return trainer.params(), trainer.opt_state()


@pytest.fixture(scope="module")
def undisturbed():
    with own_compiling(), ss.Trainer(loss_fn, ADAMW, init) as trainer:
        return train(trainer, range(STEPS))


@pytest.mark.filterwarnings("error:Every step updates all the rows")
@pytest.mark.parametrize(
    ("trainers", "servers", "strategy"), [(2, 2, ss.Servers()), (2, 1, ss.Hybrid()), (2, 0, ss.AllReduce())]
)
def test_clipped_adamw_gives_optaxs_numbers_and_never_sweeps(trainers, servers, strategy, monkeypatch):
    optimizer, swept = optax.chain(optax.clip_by_global_norm(1.0), ADAMW), []
    plain, update = Plain(optimizer, loss_fn, init), Store.update
    for step in range(STEPS):
        plain.step(ids_of(step))

    def spy(store, updates):
        update(store, updates)
        swept.append(store._lag_of(1) is None)

    def script(job):
        with ss.Trainer(loss_fn, optimizer, init, strategy=strategy) as trainer:
            return train(trainer, range(STEPS)), trainer.apply(predict, ids_of(0))

    monkeypatch.setattr(Store, "update", spy)
    expected = (plain.params, plain.opt_state), predict(plain.params, ids_of(0))
    assert_close(run_cluster(script, trainers, servers), [expected] * trainers)
    assert len(swept) >= STEPS and not any(swept)


@pytest.mark.optimized
def test_reading_and_the_count_of_servers_change_no_bit(undisturbed):
    def script(job):
        with ss.Trainer(loss_fn, ADAMW, init) as trainer:
            for step in range(STEPS):
                found = train(trainer, [step])
                trainer.apply(predict, ids_of(step + 5))
                assert_close(trainer.apply(lambda p, _: p["table"].max(), ids_of(0)), found[0]["table"].max())
            return found

    (found,) = run_cluster(script, 1, 3)
    assert_close(found, undisturbed, rtol=0, atol=0)


@pytest.mark.optimized
def test_resuming_on_other_servers_gives_the_same_bits(undisturbed, tmp_path):
    def until(stop):
        def script(job):
            with ss.Trainer(loss_fn, ADAMW, init, checkpoint=ss.Checkpoint(tmp_path, every=100)) as trainer:
                return train(trainer, range(trainer.step_count, stop))

        return script

    run_cluster(until(STEPS // 2), 1, 2)
    assert_close(run_cluster(until(STEPS))[0], undisturbed, rtol=0, atol=0)


def test_a_frozen_table_has_no_gradient_and_no_state(monkeypatch):
    optimizer = optax.selective_transform(ADAMW, freeze_mask={"out": False, "table": True})
    plain, apply, pushed = Plain(optimizer, loss_fn, init), OptaxRule.apply, set()

    def script(job):
        with ss.Trainer(loss_fn, optimizer, init) as trainer:
            return train(trainer, range(3))

    def spy(rule, store, gradients, *others):
        pushed.update(gradients)
        apply(rule, store, gradients, *others)

    monkeypatch.setattr(OptaxRule, "apply", spy)
    for step in range(3):
        plain.step(ids_of(step))
    assert_close(run_cluster(script, 1, 2)[0], (plain.params, plain.opt_state))
    assert pushed == {0}


def test_plain_look_ups_run_outside_xla_with_its_numbers(monkeypatch):
    def start(key):
        table = jnp.arange(1.0, 25.0).reshape(6, 4) / 24
        return dict.fromkeys(("column", "filled", "looped", "twice"), table) | {"vector": table[:, 0]}

    def loss(params, ids):
        rows = jnp.take(params["twice"], ids % 6, axis=0, mode="clip")
        total = rows * params["twice"][ids // 2 - 5] + params["filled"].at[ids].get(mode="fill", fill_value=2)
        total += jax.lax.map(lambda one: params["looped"][one], ids % 6)
        return jnp.sum(total.T**2 * params["column"][ids % 6, 1] * params["vector"][ids % 6]) / 99, rows

    gather, on_host = HostLookups.gather, set()
    monkeypatch.setattr(
        HostLookups, "gather", lambda self, *a: on_host.update(self.tables) or gather(self, *a)
    )
    plain, found, expected = Plain(optax.sgd(0.1), lambda *a: loss(*a)[0], start), [], []
    with ss.Trainer(loss, optax.sgd(0.1), start, has_aux=True) as trainer:
        for ids in np.array([[6, 7, 8, 9], [1, 1, 9, 4], [5, 0, 5, 5]]):  # At first every id is filled.
            expected.append(loss(plain.params, ids))
            plain.step(ids)
            found.append(trainer.step(ids))
        assert_close((found, trainer.params()), (expected, plain.params))
    assert on_host == {1, 3, 4}
