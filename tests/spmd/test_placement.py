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
from tests.jobs import run_job
from tests.spmd.models import pretended_gpu
from tests.transpiler.tables_support import READS

pytestmark = pytest.mark.processes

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
    "adafactor, swept in XLA": (optax.adafactor(0.1), {}),
    "lazy": (optax.adam(0.1), {"lazy": ["small"]}),
    "lazy, with norms": (optax.chain(optax.lamb(0.1), optax.clip_by_block_rms(0.005)), {"lazy": True}),
    "adafactor, lazy in XLA": (optax.adafactor(0.1, min_dim_size_to_factor=8), {"lazy": True}),
}


def init(key):
    return {name: 0.1 * jax.random.normal(key, shape) for name, shape in SHAPES.items()}


def loss_fn(params, batch):
    rows = params["large"][batch["large"]]
    if "small" in batch:
        rows += params["small"].at[batch["small"]].get(mode="fill", fill_value=0)
    return jnp.tanh(rows @ params["dense"]).mean()


def batch_of(seed):
    """Some ids of the small table count from its end, and some read no row: with the seed 2, all."""
    rng = np.random.default_rng(seed)
    small = np.full(BATCH, 20) if seed == 2 else rng.integers(-5, 25, size=BATCH)
    return {"large": rng.integers(600, size=BATCH), "small": small}


@contextlib.contextmanager
def arrays_moved(gpu):
    """Yields the shapes of the arrays that are put on the GPU, or taken off it, but for the few scalars."""
    put, moved = jax.device_put, []

    def counting(tree, *args):
        result = put(tree, *args)
        for old, new in zip(jax.tree.leaves(tree), jax.tree.leaves(result), strict=True):
            if new.size >= BATCH and on(gpu, old) != on(gpu, new):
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
@pytest.mark.usefixtures("four_devices")
def test_only_the_rows_of_tables_in_host_memory_cross_and_the_numbers_are_a_cpus(case):
    optimizer, options = CASES[case]
    # In one step the small table has no gradient.
    batches = [batch_of(0), {"large": batch_of(1)["large"]} if case == "row programs" else batch_of(1)]
    batches += [batch_of(2), batch_of(3)]

    with default_dtype("float64"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Every step updates all the rows")
        with pretended_gpu() as (gpu, _), ss.Trainer(loss_fn, optimizer, init, **options) as trainer:
            losses = [trainer.step(batch) for batch in batches[:-1]]
            with arrays_moved(gpu) as moved:
                losses.append(trainer.step(batches[-1]))
            if "adafactor" in case:  # The GPU's update and the CPU's exchange their sums over columns.
                moved = [shape for shape in moved if shape not in [(WIDTH,), (32,)]]
            # The large table's rows, a position for each id, and which rows of a lazy table were looked up.
            assert moved == [(BATCH, WIDTH), (2 * BATCH,), *[(20,)] * ("lazy" in options)], moved
            held = shapes_on(gpu, trainer)
            assert [shape in held for shape in SHAPES.values()] == [True, False, True]
            assert "stays on the GPU" in str(trainer.plan)
            assert ("on the CPU" in trainer.plan.server_program(0)) == case.endswith("in XLA")
            assert "_gradient" in trainer.plan.trainer_program()
            found = losses, trainer.params(), trainer.opt_state()
        one_cpu = mock.patch("jax.local_device_count", return_value=1)
        with one_cpu, ss.Trainer(loss_fn, optimizer, init, **options) as trainer:
            expected = [trainer.step(batch) for batch in batches], trainer.params(), trainer.opt_state()
            assert "GPU" not in str(trainer.plan)
        assert np.isfinite(found[1]["small"]).all()
        assert_close(jax.device_get(found), jax.device_get(expected))


@pytest.mark.parametrize("how", ["frozen", "no gradient"])
@pytest.mark.usefixtures("four_devices")
def test_params_that_are_not_trained_cross_once_and_follow_a_restore(how, tmp_path):
    def loss_fn(params, ids):
        fixed = params["fixed"] if how == "frozen" else jax.lax.stop_gradient(params["fixed"])
        rows = fixed["small"][ids] * params["integers"]
        return jnp.tanh(rows @ fixed["dense"] @ params["out"]).mean()

    def params(seed):
        fixed = {name: array for name, array in init(jax.random.key(seed)).items() if name != "large"}
        return {"fixed": fixed, "out": jnp.ones(32), "integers": np.arange(WIDTH, dtype="i4") % (2 + seed)}

    optimizer, ids = optax.adamw(0.1, weight_decay=0.5), np.arange(BATCH)
    if how == "frozen":
        optimizer = optax.selective_transform(
            optimizer, freeze_mask={"fixed": True, "out": False, "integers": True}
        )
    with ss.Trainer(loss_fn, optimizer, params(1)) as trainer:
        trainer.save(tmp_path / "saved")
        expected = [trainer.step(ids) for _ in range(3)], trainer.params()
    with pretended_gpu() as (gpu, _), ss.Trainer(loss_fn, optimizer, params(0)) as trainer:
        trainer.step(ids)
        trainer.restore(tmp_path / "saved")
        losses = [trainer.step(ids)]
        with arrays_moved(gpu) as moved:
            losses += [trainer.step(ids), trainer.step(ids)]
            trainer.apply(loss_fn, ids)
        assert moved == [(BATCH,)] * 3
        assert "stays on the GPU" in str(trainer.plan) and "_update" in trainer.plan.server_program(0)
        assert_close(jax.device_get((losses, trainer.params())), jax.device_get(expected))


@pytest.mark.parametrize("keyed", [None, ["keyed"]])
@pytest.mark.usefixtures("four_devices")
def test_ids_cross_once_however_they_are_read_and_out_of_range_do_as_in_jax(keyed):
    whole_rows = READS[:8] + READS[9:]  # One that also picks a column needs the ids themselves.

    def loss_fn(params, batch):
        rows = [read(params[name], batch["ids"]) for read in whole_rows for name in ("small", "large")]
        rows += [params[name][batch["ids"] - 9000] for name in ("small", "large")]
        rows += [params["keyed"][batch["keys"]]]
        return sum(jnp.sin(number * some).mean() for number, some in enumerate(rows, 1))

    rng, optimizer = np.random.default_rng(0), optax.sgd(1.0)
    params = {
        name: rng.normal(size=(rows, 8)) for name, rows in [("small", 10), ("large", 8192), ("keyed", 8)]
    }
    batch = {"ids": np.array([9, -8, 0, -2, 3, 3]), "keys": np.array([-2, -1, 0, 1, -2, 5])}
    with default_dtype("float64"):
        plain, start = jax.jit(jax.value_and_grad(loss_fn)), params | {"keyed": np.zeros((8, 8))}
        with pretended_gpu() as (gpu, _), ss.Trainer(loss_fn, optimizer, start, keyed=keyed) as trainer:
            with arrays_moved(gpu) as moved:
                losses = [trainer.step(batch) for _ in range(2)]
            found = jax.device_get(trainer.params())
        assert len([shape for shape in moved if len(shape) == 1]) == len(losses), moved
        for loss in losses:
            expected, gradients = plain(start, batch)
            start = jax.tree.map(np.subtract, start, gradients)
            assert_close(loss, expected)
        assert_close([found["small"], found["large"]], [start["small"], start["large"]])


@pytest.mark.usefixtures("four_devices")
def test_several_gpus_give_the_numbers_of_cpus():
    def train():
        optimizer = optax.selective_transform(optax.adam(0.1), freeze_mask={n: n == "dense" for n in SHAPES})
        with ss.Trainer(loss_fn, optimizer, init, lazy=True) as trainer:
            return jax.device_get(([trainer.step(batch_of(seed)) for seed in range(3)], trainer.params()))

    with default_dtype("float64"):
        expected = train()
        with mock.patch("jax.default_backend", return_value="gpu"):
            assert_close(train(), expected)


def test_a_lazy_table_on_gpus_is_updated_where_any_trainer_looked_it_up():
    script = """
        from unittest import mock
        import jax, numpy as np, optax, splitstep as ss
        from splitstep.testing import assert_close

        def loss_fn(params, ids):  # Row 0 is looked up, and has no gradient.
            return (params["table"][ids] ** 2 * ids[:, None] + params["bias"] ** 2).mean()

        def train():
            params = {"table": np.ones((20, 8), "f4"), "bias": np.ones(8, "f4")}
            with ss.Trainer(loss_fn, optax.adamw(0.1, weight_decay=0.5), params, lazy=True) as trainer:
                for step in range(2 + 2 * ss.job().index):  # Trainer 0 runs out of batches.
                    trainer.step(np.array([0, 1 + step, 10 + ss.job().index]))
                plan = str(trainer.plan)
            return jax.device_get((trainer.params(), trainer.opt_state())), "stays on the GPU" in plan

        expected, _ = train()
        with mock.patch("jax.default_backend", return_value="gpu"):
            found, stays = train()
        assert_close(found, expected)
        print(stays, np.flatnonzero(found[0]["table"][:, 0] != 1).tolist())
    """
    assert run_job(script, "--trainers", 2).lines() == ["True [0, 1, 2, 3, 4, 10, 11]"]


@pytest.mark.usefixtures("four_devices")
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
