"""Keyed tables under the JAX Trainer, in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import splitstep as ss
from splitstep._tables.keyed import memory
from splitstep.testing import assert_close
from tests.keyed.jax_model import compare, init, look_up, loss_fn, make_trainer
from tests.keyed.reference import KEYS, batches
from tests.libraries import import_nnx

AGING = {"admit": 3, "expire": 4, "padding": -1}
SOFT_DECAY = optax.stateless(lambda grads, params: jax.tree.map(lambda g, p: g + jnp.tanh(p), grads, params))
OPTIMIZERS = {
    "adagrad": optax.adagrad(0.3),
    "adamw": optax.adamw(optax.linear_schedule(0.05, 0.01, 20), weight_decay=0.1),
    "clipped momentum": optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.1, momentum=0.9)),
    "swept": optax.amsgrad(0.02),
    "swept by XLA": optax.chain(SOFT_DECAY, optax.sgd(0.05)),
    "state that copies the param": optax.contrib.schedule_free_sgd(0.1),
}


@pytest.mark.filterwarnings("ignore:Every step updates all the rows")
@pytest.mark.parametrize(("seed", "name"), list(enumerate(OPTIMIZERS)))
def test_training_follows_the_plain_loop(seed, name):
    compare(OPTIMIZERS[name], AGING if seed else {}, batches(30, seed))


def test_training_with_64_bit_types(float64):
    compare(optax.adagrad(0.3), AGING, batches(8))


@pytest.fixture(scope="module")
def trainer():
    return make_trainer(optax.sgd(0.1))


@pytest.fixture(scope="module")
def rows(trainer):
    return np.asarray(trainer.apply(look_up, KEYS))


def test_no_two_keys_share_a_row_and_reading_stores_none(trainer, rows):
    assert len(np.unique(rows, axis=0)) == len(KEYS)
    np.testing.assert_array_equal(trainer.apply(look_up, KEYS.view(np.uint64)), rows)
    assert trainer.params()["table"].values.shape == (0, 3)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_narrow_integers_are_the_same_keys(trainer, dtype):
    keys = np.array([np.iinfo(dtype).min, 5, np.iinfo(dtype).max], dtype)
    np.testing.assert_array_equal(trainer.apply(look_up, keys), trainer.apply(look_up, keys.astype(np.int64)))


def carried(table, keys):
    return lax.scan(lambda last, key: (key, table[last]), keys[-1], keys)[1]


# What a function does with the table and the keys, and which keys that must look up.
MOVES = {
    "take": (lambda t, k: jnp.take(t, k, axis=0), KEYS),
    "clip": (lambda t, k: jnp.take(t, k, axis=0, mode="clip"), KEYS),
    "fill": (lambda t, k: t.at[k].get(mode="fill", fill_value=0), KEYS),
    "columns": (lambda t, k: t[k[:, None], jnp.arange(3)], KEYS),
    "vmap": (lambda t, k: jax.vmap(lambda key: t[key])(k), KEYS),
    "map": (lambda t, k: lax.map(lambda key: t[key], k), KEYS),
    "carry": (carried, np.roll(KEYS, 1)),
    "slices": (
        lambda t, k: t[jnp.concatenate([k[::-3], k.reshape(4, -1).T[1]])],
        [*KEYS[::-3], *KEYS[1::10]],
    ),
    "gathered": (lambda t, k: t[k[jnp.array([3, -1])]], KEYS[[3, -1]]),
    "where": (lambda t, k: t[jnp.where(k == 1, -1, k)], np.where(KEYS == 1, -1, KEYS)),
    "maximum": (lambda t, k: t[jnp.maximum(k, 0)], np.maximum(KEYS, 0)),
    "pad": (lambda t, k: t[jnp.pad(k, 1, constant_values=-1)], [-1, *KEYS, -1]),
    "cond": (lambda t, k: lax.cond(k[0] < 0, lambda: t[k], lambda: t[k[::-1]]), KEYS),
    "remat": (lambda t, k: jax.checkpoint(jax.jit(lambda t, k: t[k]))(t, k), KEYS),
    "scalar constant": (lambda t, k: jnp.stack([t[jnp.array(-1)], t[np.array(-1)]]), [-1, -1]),
}


@pytest.mark.parametrize("name", MOVES)
def test_keys_reach_their_look_ups_whole(trainer, rows, name):
    function, keys = MOVES[name]
    found = trainer.apply(lambda params, keys: function(params["table"], keys), KEYS)
    np.testing.assert_array_equal(found, rows[np.searchsorted(KEYS, keys)])


@pytest.mark.parametrize("x64", [False, True])
def test_unsigned_keys_reach_their_look_ups_whole(x64):
    """JAX 0.12's indexing clamps them to int32, which must not be taken for the user's own `minimum`."""

    def function(params, keys):
        reads = [MOVES[name][0](params["table"], keys) for name in ("take", "columns", "vmap", "map")]
        least = jnp.minimum(keys, 2**31 - 1)
        return [params["table"][keys], *reads], [params["table"][k] for k in (least, least.astype(np.int32))]

    keys = KEYS.view(np.uint64)
    with jax.enable_x64(x64):
        trainer = make_trainer(optax.sgd(0.1))
        found, clamped = trainer.apply(function, keys)
        np.testing.assert_array_equal(found, [trainer.apply(look_up, KEYS)] * 5)
        least = keys.clip(max=2**31 - 1).astype(np.int64)
        np.testing.assert_array_equal(clamped, [trainer.apply(look_up, least)] * 2)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_comparisons_are_true_and_results_keep_64_bits(trainer, dtype):
    def function(_, k):
        return k[:, None] == k, k[:, None] < k, k != 0, k >= 5, k.astype(bool), k[::-1], k[3]

    keys = KEYS.view(dtype)
    for found, expected in zip(trainer.apply(function, keys), function(None, keys), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda p, k: p["table"][k + 1], "goes into `add` at test_jax.py"),
        (lambda p, k: p["table"][k + 8], "goes into `add`"),  # As if to wrap around the declared rows.
        (lambda p, k: p["table"][k + np.array([0, 10])], "goes into `add`"),
        (lambda p, k: p["table"][k % 7], "does not fit in 32 bits"),
        (lambda p, k: p["table"][k.astype(float).astype(int)], "goes into `convert_element_type`"),
        (lambda p, k: p["table"][jnp.sort(k)], "goes into `sort`"),
        (lambda p, k: jnp.arange(9)[k], "does not fit in 32 bits"),
        (lambda p, k: lax.map(lambda key: key * 2, k), "goes into `mul`"),
    ],
)
def test_arithmetic_on_a_large_key_is_an_error(trainer, function, message):
    trainer.apply(function, np.array([1, 2]))
    with pytest.raises(OverflowError, match=message):
        trainer.apply(function, np.array([1, 2**32 + 2]))


@pytest.mark.parametrize(
    "cross",
    [
        lambda a, b: a * 2**15 * 2**15 + b,
        lambda a, b: a << 30 | b,
        lambda a, b: (b - a * 2**29 - a * 2**29) % 7,
    ],
)
def test_a_key_that_outgrows_32_bits_in_the_function_is_an_error(trainer, cross):
    def function(params, pair):
        return look_up(params, cross(*pair))

    small = np.array([[1, -1], [5, 6]])
    np.testing.assert_array_equal(trainer.apply(function, small), trainer.apply(look_up, cross(*small)))
    with pytest.raises(OverflowError, match="outgrown"):
        trainer.apply(function, small * 3)


def test_a_key_that_a_float_may_have_rounded_is_an_error(trainer, rows):
    def function(params, column):
        return params["table"][column.astype(int)]

    np.testing.assert_array_equal(trainer.apply(function, np.array([5.0])), rows[KEYS == 5])
    with pytest.raises(OverflowError, match="has been a float"):
        trainer.apply(function, np.array([2.0**24 + 1]))


HASHES = ss.hash_keys(["unknown", "other"])


@pytest.mark.parametrize(
    "function",
    [
        lambda t, k: t[np.array([-1])],
        lambda t, k: t.take(KEYS, 0),
        lambda t, k: t[ss.hash_keys("unknown")],
        lambda t, k: t[jnp.where(k == 0, HASHES[0], k)],
        lambda t, k: k == HASHES[0],
        lambda t, k: jnp.isin(k, HASHES),
    ],
)
def test_keys_that_a_function_closes_over_are_an_error(trainer, function):
    with pytest.raises(OverflowError, match="constant, of which JAX drops the top bits"):
        trainer.apply(lambda params, keys: function(params["table"], keys), KEYS)


def test_constants_that_are_no_keys_are_no_error(trainer):
    def function(params, keys, numbers):
        hashed = look_up(params, numbers * np.int32(40_503_001) % np.int32(1_000_003))
        drawn = look_up(params, jax.random.randint(jax.random.key(0), (2,), 0, np.int32(10**6)))
        return jnp.isin(keys, np.array([-1, 5])), keys < 10**6, keys == 2**31 - 1, hashed, drawn

    found = trainer.apply(function, KEYS, np.arange(2, dtype=np.int32))
    np.testing.assert_array_equal(found[:3], [np.isin(KEYS, [-1, 5]), KEYS < 10**6, KEYS == 2**31 - 1])


def test_keys_that_jax_narrows_before_the_step_do_not_pass_in_silence():
    with pytest.raises(OverflowError, match=r"state\['seen'\] holds -9223372036854775808"):
        make_trainer(optax.sgd(1), state={"seen": KEYS})
    with pytest.raises(OverflowError, match=r"params\['vocabulary'\] holds"):
        ss.Trainer(loss_fn, optax.sgd(1), {"table": np.ones(2), "vocabulary": KEYS}, keyed=["table"])
    with pytest.warns(UserWarning, match=r"keys for params\['table'\] are in a JAX array"):
        make_trainer(optax.sgd(1)).apply(look_up, jnp.asarray(KEYS))


def test_a_step_that_fails_changes_nothing_and_aux_keeps_keys():
    def loss(params, keys, shift):
        return look_up(params, keys + shift if shift else keys).sum(), keys

    trainer = ss.Trainer(loss, optax.sgd(0.1), init, keyed=["table"], has_aux=True)
    with pytest.raises(OverflowError):
        trainer.step(KEYS, True)
    assert trainer.step_count == 0 and not len(trainer.params()["table"].keys)
    np.testing.assert_array_equal(trainer.step(KEYS, False)[1], KEYS, strict=True)


def test_keys_do_not_go_into_the_state_truncated():
    def loss(params, _, keys):
        return look_up(params, keys).sum(), keys[0]

    with pytest.raises(OverflowError, match="goes into the state"):
        ss.Trainer(loss, optax.sgd(0.1), init, keyed=["table"], state=0).step(KEYS)


def test_one_matrix_holds_keys_and_row_numbers_and_fit_keeps_them():
    def loss(params, ids):
        return (params["keyed"][ids[:, 0]] + params["numbered"][ids[:, 1]]).sum()

    def source():
        ids = np.zeros((2, 2), np.int64)
        for key in 2**40, -(2**50):
            ids[:] = [[key, 1], [key + 1, 1]]
            yield ids

    trainer = ss.Trainer(loss, optax.sgd(1), {"keyed": np.ones(4), "numbered": np.zeros(3)}, keyed=["keyed"])
    trainer.fit(source())
    params = trainer.params()
    assert params["keyed"].keys.tolist() == [-(2**50), 1 - 2**50, 2**40, 2**40 + 1]
    assert params["keyed"].values.tolist() == [0] * 4 and params["numbered"].tolist() == [0, -4, 0]
    with pytest.raises(OverflowError, match="does not fit in 32 bits"):
        trainer.step(np.array([[1, 2**32 + 1]] * 2))


def test_start_values_follow_the_first_declared_rows_the_seed_and_the_path():
    def start(seed, **keyed):
        def init(_):
            table = jnp.where(jnp.arange(10**8) < 1024, 3 + 2 * (jnp.arange(10**8) % 2), 99.0)
            return {"a": table, "b": table}

        trainer = ss.Trainer(loss_fn, optax.adam(1), init, keyed={"*": ss.Keyed(**keyed)}, seed=seed)
        return np.array(trainer.apply(lambda p, k: [p["a"][k], p["b"][k]], np.arange(20_000)))

    first, narrow = start(0), start(1, std=0.1)
    np.testing.assert_allclose(
        [first.mean(), first.std(), narrow.mean(), narrow.std()], [4, 1, 4, 0.1], rtol=0.02
    )
    np.testing.assert_allclose(np.corrcoef([*first, *narrow]), np.eye(4), atol=0.03)


def test_a_frozen_table_keeps_the_keys_in_use():
    optimizer = optax.partition(
        {"table": optax.set_to_zero(), "out": optax.sgd(0.1)}, {"table": "table", "out": "out"}
    )
    compare(optimizer, AGING, batches(8))


def flax_model():
    import flax.linen as nn

    module = nn.Embed(4, 3)
    return lambda key: module.init(key, np.zeros(1, int)), module.apply


def nnx_model():
    nnx = import_nnx()
    graph, params = nnx.split(nnx.Embed(4, 3, rngs=nnx.Rngs(0)))
    return params, lambda params, keys: nnx.merge(graph, params)(keys)


def equinox_model():
    import equinox

    return lambda key: equinox.nn.Embedding(4, 3, key=key), lambda model, keys: jax.vmap(model)(keys)


def haiku_model():
    import haiku

    model = haiku.without_apply_rng(haiku.transform(lambda keys: haiku.Embed(4, 3)(keys)))
    return lambda key: model.init(key, np.zeros(1, int)), model.apply


@pytest.mark.parametrize("make", [flax_model, nnx_model, equinox_model, haiku_model])
def test_libraries_layers_take_keys(make):
    start, embed = make()
    trainer = ss.Trainer(lambda params, keys: embed(params, keys).sum(), optax.sgd(1), start, keyed=["*"])
    before = trainer.apply(embed, KEYS)
    trainer.step(KEYS)
    keys, values = jax.tree.leaves(trainer.params())
    np.testing.assert_array_equal(keys, KEYS)
    assert_close(values, before - 1)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.lamb(0.1), "rows with no gradient count in"),
        (optax.chain(optax.clip_by_block_rms(1), optax.sgd(1)), "rows with no gradient count in"),
        (optax.sm3(0.1), r"keyed lists \['table'\]"),
    ],
)
def test_optimizers_that_need_all_the_rows_are_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(optimizer)


def test_with_lazy_statistics_cover_the_rows_looked_up():
    optimizer = optax.lamb(0.1)
    trainer, (batch,) = make_trainer(optimizer, lazy=True), batches(1)
    keys, positions = np.unique(batch["keys"], return_inverse=True)
    params = trainer.params() | {"table": trainer.apply(look_up, keys)}
    trainer.step(batch)
    updates, _ = jax.jit(optimizer.update)(
        jax.jit(jax.grad(loss_fn))(params, batch | {"keys": positions}), optimizer.init(params), params
    )
    assert_close(trainer.params()["table"].values, params["table"] + updates["table"])


def test_other_uses_of_a_keyed_table_are_refused(trainer):
    with pytest.raises(ValueError, match=r"keyed lists \['table'\], which is no table: .*test_jax.py"):
        trainer.apply(lambda params, keys: params["table"][keys] @ params["table"].T, KEYS)
    with pytest.raises(ValueError, match="is keyed, so its rows have no order"):
        trainer.apply(lambda params, keys: params["table"][keys] + params["table"][-1], KEYS)
    with pytest.raises(TypeError, match="hash_keys turns strings"):
        trainer.apply(look_up, np.array(["alice"]))
    with pytest.raises(ValueError, match="which has one row"):
        ss.Trainer(loss_fn, optax.sgd(1), np.ones((1, 3)), keyed=["*"])
    with pytest.raises(ValueError, match="Geo"):
        ss.transpile(
            loss_fn, optax.sgd(1), init, batches(1)[0], servers=1, strategy=ss.Geo(2), keyed=["table"]
        )


def test_the_plan_shows_settings_and_figures():
    keyed, (batch,) = {"table": ss.Keyed(admit=2, expire=1000)}, batches(1)
    plan = repr(ss.transpile(loss_fn, optax.adam(1), init, batch, servers=3, keyed=keyed))
    assert "float32[keys, 3]" in plan and "3 on servers 0, 1, 2" in plan and "caught up" in plan
    assert "admit=2, expire=1000" in plan
    trainer = make_trainer(optax.sgd(1), {"expire": 1})
    for keys in [[1, 2], [2, 3]], [[3, 4], [4, 3]]:
        trainer.step({"keys": np.array(keys), "target": np.zeros(2)})
    assert "2 rows, 0 candidates, 4 admissions, 2 expiries" in repr(trainer.plan)
    assert "gather" in trainer.plan.trainer_program() and "c0" in trainer.plan.server_program(0)


def test_a_table_that_cannot_grow_says_what_to_do(monkeypatch):
    trainer = make_trainer(optax.sgd(1))
    monkeypatch.setattr(memory, "available_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match=r"(?s)\['table'\] cannot grow.*admit.*expire"):
        trainer.step(batches(1)[0])
