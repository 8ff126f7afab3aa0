"""What stays on a GPU and what crosses to it. One CPU device stands for the GPU, and another for the host."""

import contextlib
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep.testing import assert_close, default_dtype
from tests.spmd.models import pretended_gpu

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("four_devices")]

BATCH, WIDTH = 6, 128
SHAPES = {"dense": (WIDTH, 32), "large": (600, WIDTH), "small": (20, WIDTH)}


def bare_adagrad(gradients, sums, params):
    sums = jax.tree.map(lambda g, s: s + g * g, gradients, sums)
    return jax.tree.map(lambda g, s: -0.01 * g / jnp.sqrt(s), gradients, sums), sums


CASES = {
    "row programs": (optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(0.1)), {}),
    "0 / 0 in untouched rows": (optax.GradientTransformation(optax.tree.zeros_like, bare_adagrad), {}),
    "rows in XLA": (
        optax.chain(
            optax.clip_by_global_norm(0.01),
            optax.stateless(lambda g, _: jax.tree.map(jnp.tanh, g)),
            optax.adagrad(optax.linear_schedule(1, 0.1, 4)),
        ),
        {"keyed": ["large"]},
    ),
    "swept in XLA": (optax.adafactor(0.1), {}),
    "lazy": (optax.adam(0.1), {"lazy": ["small"]}),
}


def init(key):
    return {name: 0.1 * jax.random.normal(key, shape) for name, shape in SHAPES.items()}


def loss_fn(params, batch):
    rows = params["large"][batch["large"]]
    if "small" in batch:
        rows += params["small"].at[batch["small"]].get(mode="fill", fill_value=0)
    return jnp.tanh(rows @ params["dense"]).mean()


def batch_of(seed):
    """Some ids of the small table count from its end, and some read no row."""
    rng = np.random.default_rng(seed)
    return {"large": rng.integers(600, size=BATCH), "small": rng.integers(-5, 25, size=BATCH)}


@contextlib.contextmanager
def matrices_moved(gpu):
    """Yields the shapes of the arrays that are put on the GPU, or taken off it, but for vectors."""
    put, moved = jax.device_put, []

    def counting(tree, *args):
        result = put(tree, *args)
        for old, new in zip(jax.tree.leaves(tree), jax.tree.leaves(result), strict=True):
            if new.ndim > 1 and on(gpu, old) != on(gpu, new):
                moved.append(new.shape)
        return result

    with mock.patch("jax.device_put", counting):
        yield moved


def on(device, array):
    return isinstance(array, jax.Array) and array.sharding.device_set == {device}


def shapes_on(gpu, trainer):
    store = trainer._engine.shards.local.store
    return {store.partitions[n].shape for n in store.partitions if on(gpu, store.array(n))}


@pytest.mark.parametrize("case", CASES)
def test_only_the_rows_of_tables_in_host_memory_cross_and_the_numbers_are_a_cpus(case):
    optimizer, options = CASES[case]
    resident = "lazy" not in options
    # In one step the small table has no gradient.
    batches = [batch_of(0), {"large": batch_of(1)["large"]} if case == "row programs" else batch_of(1)]
    batches += [batch_of(2), batch_of(3)]

    with default_dtype("float64"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every step updates all the rows")
        with pretended_gpu() as (gpu, _), ss.Trainer(loss_fn, optimizer, init, **options) as trainer:
            losses = [trainer.step(batch) for batch in batches[:-1]]
            with matrices_moved(gpu) as moved:
                losses.append(trainer.step(batches[-1]))
            assert moved == [(BATCH, WIDTH)] * (1 if resident else 2)
            held = shapes_on(gpu, trainer)
            assert [shape in held for shape in SHAPES.values()] == [True, False, resident]
            assert ("stays on the GPU" in str(trainer.plan)) == resident
            assert ("on the CPU" in trainer.plan.server_program(0)) == case.endswith("in XLA")
            found = losses, trainer.params(), trainer.opt_state()
        one_cpu = mock.patch("jax.local_device_count", return_value=1)
        with one_cpu, ss.Trainer(loss_fn, optimizer, init, **options) as trainer:
            expected = [trainer.step(batch) for batch in batches], trainer.params(), trainer.opt_state()
            assert "GPU" not in str(trainer.plan)
        assert np.isfinite(found[1]["small"]).all()
        assert_close(jax.device_get(found), jax.device_get(expected))


def test_a_small_table_on_the_gpu_is_still_a_table(tmp_path):
    def lookup(params, ids):
        return (params["small"][ids] ** 2).sum()

    params, ids = {"small": np.ones((20, 8), "f4")}, np.array([19, 3, 3])
    with pretended_gpu() as (gpu, _):
        with ss.Trainer(lookup, optax.adam(0.1), params, tables=["small"]) as trainer:
            trainer.step(ids)
            with pytest.raises(IndexError, match=r"20 is past the end of params\['small'\]"):
                trainer.step(ids + 1)
            assert trainer.plan.tables == ["['small']"] and (20, 8) in shapes_on(gpu, trainer)
            trainer.save(tmp_path / "saved")
            assert_close(trainer.apply(lookup, ids), trainer.step(ids))
            expected = jax.device_get(trainer.params())
        plans = [ss.transpile(lookup, optax.adam(0.1), params, ids, trainers=2, servers=n) for n in (0, 1)]
    assert "640 B all-reduced, 0 B of rows" in str(plans[0]) and "GPU" not in str(plans[1])
    with ss.Trainer(lookup, optax.adam(0.1), params) as trainer:
        trainer.restore(tmp_path / "saved")
        trainer.step(ids)
        assert_close(jax.device_get(trainer.params()), expected)
