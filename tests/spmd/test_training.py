"""A trainer's local devices share the work, and change nothing else."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep.testing import assert_close, default_dtype
from tests.spmd import models
from tests.spmd.models import HIDDEN, Plain, batch_of, whole

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("four_devices")]


def trainer_of(optimizer):
    return ss.Trainer(
        models.contrastive, optimizer, models.init_model, state=models.init_statistics, has_aux=True
    )


class Compiled:
    """What XLA has compiled since this was made, and still holds."""

    def __init__(self):
        self._client = jax.devices()[0].client
        self._before = self._client.live_executables()

    def programs(self):
        new = [each for each in self._client.live_executables() if each not in self._before]
        return [(each.hlo_modules()[0].to_string(), each.local_devices()) for each in new]

    def text(self, name):
        (found,) = [text for text, _ in self.programs() if text.startswith(f"HloModule jit_{name},")]
        return found


def test_four_devices_give_what_one_gives():
    optimizer = optax.adagrad(0.1)
    with default_dtype("float64"), trainer_of(optimizer) as trainer:
        plain = Plain(optimizer)
        for seed, size in enumerate([8, 9, 2, 9, 8]):
            batch, key = batch_of(seed, size), trainer.key()
            loss, (aux,) = plain.step([batch], [key])
            assert_close(trainer.step(batch, key), (loss, aux))
        assert_close(whole(trainer), plain.whole())
        for size in (1, 7):
            batch = batch_of(size, size)
            expected = models.predict(plain.params, plain.statistics, batch)
            assert_close(trainer.apply(models.predict, batch), expected)


def test_bags_and_a_frozen_state_on_four_devices():
    def loss_fn(table, state, bags):
        rows = table[bags.values] * state["frozen"][state["ids"][bags.values]]
        pooled = sum(bags.pool(rows, mode) for mode in ("sum", "mean", "max"))
        return (pooled**2).mean() + (rows**2).sum(), state

    rng = np.random.default_rng(0)
    table, frozen = rng.normal(size=(2, 20_000, 4)).astype(np.float32)
    state = {"frozen": frozen, "ids": rng.permutation(20_000).astype(np.int32)}
    bags = ss.Ragged(rng.integers(50, size=40), [0, 30, 1, 0, 9, 0])
    gradient = jax.jit(jax.grad(loss_fn, has_aux=True))(table, state, bags)[0]
    with ss.Trainer(loss_fn, optax.sgd(0.1), table, state=state, tables=["*"]) as trainer:
        trainer.step(bags)
        assert_close(trainer.params(), table - 0.1 * gradient)


def test_bags_of_keys_on_four_devices():
    def loss_fn(table, bags):
        return (bags.pool(table[bags.values], "mean") ** 2).mean()

    keys, rng = np.arange(-4, 4) << 32, np.random.default_rng(0)
    rows = ss.Ragged(rng.integers(8, size=40), [0, 30, 1, 0, 9, 0, 0, 0])
    with ss.Trainer(loss_fn, optax.sgd(0.1), rng.normal(size=(9, 4)), keyed=["*"]) as trainer:
        table = np.asarray(trainer.apply(lambda table, keys: table[keys], keys))
        trainer.step(ss.Ragged(keys[rows.values], rows.lengths))
        assert_close(
            trainer.params(), ss.KeyedRows(keys, table - 0.1 * jax.jit(jax.grad(loss_fn))(table, rows))
        )


def test_batches_may_lie_on_any_devices():
    devices, optimizer = jax.devices(), optax.sgd(0.1)
    spread = jax.NamedSharding(jax.sharding.Mesh(devices[::-1], "theirs"), jax.P("theirs"))
    with default_dtype("float64"), trainer_of(optimizer) as trainer:
        plain = Plain(optimizer)
        for seed, place in enumerate([None, devices[2], spread]):
            batch, key = batch_of(seed, 8), trainer.key()
            placed = jax.device_put(batch, place)
            assert_close(trainer.step(placed, key)[0], plain.step([batch], [key])[0])
            assert_close(placed, batch, rtol=0, atol=0)
        assert_close(whole(trainer), plain.whole())


@pytest.mark.parametrize(("examples", "each"), [(40, 10), (41, 11)])
def test_the_work_is_divided(examples, each):
    def regression(params, batch):
        return ((jnp.tanh(models.features(params, batch)) - batch["targets"]) ** 2).mean()

    def rows_of_products(text):
        return set(map(int, re.findall(rf"f32\[(\d+),{HIDDEN}\]\S* dot\(", text)))

    text = Compiled().text
    with ss.Trainer(regression, optax.sgd(0.1), models.init_model) as trainer:
        trainer.step(batch_of(0, examples))
        trainer.apply(models.features, batch_of(0, examples))
        assert rows_of_products(text("features")) == {each}
        gradient = text("regression_gradient")
        assert each in rows_of_products(gradient) and examples not in rows_of_products(gradient)
        assert "all-reduce" in gradient and f"[{models.ROWS}," not in gradient


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gradients_are_summed_in_float32(dtype):
    # Added one by one in half precision, the small terms would each be lost.
    half_step = float(jnp.finfo(dtype).eps) / 2
    batch = np.array([[1], [half_step], [half_step], [0]], dtype)
    with ss.Trainer(lambda w, x: (x @ w).sum(), optax.sgd(1.0), np.zeros(1, dtype)) as trainer:
        trainer.step(batch)
        assert_close(trainer.params(), np.array([-1 - 2 * half_step], dtype), rtol=0, atol=0)


@pytest.mark.parametrize(("ordered", "devices"), [(False, 4), (True, 1)])
def test_effects_run_once_on_the_whole_batch(ordered, devices):
    seen = []

    def noisy(w, x):
        jax.debug.callback(lambda values: seen.append(values.tolist()), x, ordered=ordered)
        return (w * x).mean()

    text = Compiled().text
    with ss.Trainer(noisy, optax.sgd(1.0), np.ones((), np.float32)) as trainer:
        assert_close(trainer.step(jax.device_put(np.arange(8.0), jax.devices()[3])), 3.5)
        jax.effects_barrier()
        assert seen == [list(range(8))]
        assert ("num_partitions=4" in text("noisy_gradient")) == (devices == 4)


def test_a_bad_batch_changes_nothing_and_an_empty_one_gives_its_aux():
    with trainer_of(optax.sgd(0.1)) as trainer:
        before, batch = whole(trainer), batch_of(0, 8)
        batch["ids"][7, 1] = models.ROWS
        with pytest.raises(IndexError, match=r"id 3001 .*params\['table'\]"):
            trainer.step(batch, trainer.key())
        assert_close(trainer.step(batch_of(0, 0), trainer.key()), (0.0, np.zeros(0, np.float32)))
        assert_close(whole(trainer), before, rtol=0, atol=0)


@pytest.mark.parametrize("examples", [3, 9])
def test_padding_never_shows(examples):
    """XLA pads a batch that does not divide. Each of these operations could let the padding in."""

    def mixed(params, batch):
        x, labels = params["table"][batch["ids"]], batch["labels"]  # (examples, 2, WIDTH)
        flat, scores = x.reshape(-1), x[:, 0, 0]
        kernel = params["hidden"][:2, :3].reshape(1, 2, 3)

        def turn(carry, ids):
            return 0.5 * carry + params["table"][ids], None

        results = {
            "extremes": jnp.stack([(-(x**2) - 1).max(), (x**2 + 1).min(), x.prod(0).sum(), scores.argmax()]),
            "sorted": jnp.sort(scores + jnp.arange(examples) / 64) * jnp.arange(examples),
            "top": jax.lax.top_k(flat + jnp.arange(flat.size) / 64, 2)[0],
            "running": jnp.cumsum(x, 0) + jax.lax.cumlogsumexp(x, 0),
            "moved": jnp.concatenate([jnp.roll(x, 1, 0), x[::-1], x[1:] - x[:-1]]),
            "chosen": jnp.take_along_axis(x[:, 1], labels[:, None], 1) + x[labels, 0, :1],
            "segments": jax.ops.segment_sum(scores, labels, 3) + jax.ops.segment_sum(1 + scores, labels, 3),
            "set": x.at[jnp.arange(examples), 0, labels].set(0),
            "convolved": jax.lax.conv(x, kernel, (1,), "SAME"),
            "along the batch": jnp.convolve(scores, kernel[0, 0], "same"),
            "scanned": jax.lax.scan(turn, x[:, 0], batch["ids"].T)[0],
            "norms": jnp.linalg.norm(x, axis=-1),
        }
        return sum(jnp.sin(result).sum() for result in results.values()), results

    batch = {"ids": batch_of(0, examples)["ids"], "labels": np.arange(examples, dtype=np.uint8) % 3}
    with (
        default_dtype("float64"),
        ss.Trainer(mixed, optax.sgd(1), models.init_model, has_aux=True) as trainer,
    ):
        before = jax.device_get(trainer.params())
        results, grads = jax.jit(jax.value_and_grad(mixed, has_aux=True))(before, batch)
        assert_close(trainer.step(batch), results)
        assert_close(trainer.params(), jax.tree.map(np.subtract, before, jax.device_get(grads)))


@pytest.mark.parametrize("rounded", [False, True])
def test_dense_params_stay_on_the_gpu_and_ids_go_there_only_if_floats_decide_them(rounded):
    def loss_fn(params, ids):
        ids = jnp.floor(ids * 0.7).astype(int) if rounded else ids % 7
        return jnp.tanh(params["table"][ids] @ params["dense"]).mean()

    params, compiled = {"table": np.ones((10_000, 8), "f4"), "dense": np.ones((8, 512), "f4")}, Compiled()
    with models.pretended_gpu() as (gpu, host), ss.Trainer(loss_fn, optax.adamw(0.1), params) as trainer:
        trainer.step(np.arange(4))
        with mock.patch("jax.device_put", wraps=jax.device_put) as put:
            trainer.step(np.arange(4))
        places = {re.match(r"HloModule jit_(\w+)", text)[1]: on for text, on in compiled.programs()}
    assert places["loss_fn_gradient"] == places["loss_fn_update"] == [gpu]
    assert places["loss_fn_ids"] == [gpu if rounded else host]
    given = jax.tree.leaves([call.args[0] for call in put.call_args_list])
    moved = [x for x in given if not isinstance(x, jax.Array) or x.sharding.device_set != {gpu}]
    assert sum(array.nbytes for array in moved) < 200  # Four rows, their positions and the batch.
