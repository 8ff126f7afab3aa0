"""Rows of start values have the bits of `jit(init)`, and cost only those rows."""

import math

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import random
from jax.extend.random import threefry2x32_p
from jax.nn import initializers

from splitstep._jax.transpiler.init.split import split_startup
from splitstep._jax.transpiler.leaves import take_apart
from splitstep._jax.transpiler.optimizer.split import split_optimizer
from tests.libraries import import_nnx

pytestmark = pytest.mark.optimized

ROWS = 1203
SHAPE = (ROWS, 6)
KEY = random.key(7)
KEY_DATA = np.asarray(random.key_data(KEY))
# Both ends, repeats, no order, and a count that fills no vector register.
NUMBERS = np.array([0, 1, 2, 3, 4, 5, ROWS - 1, 0, *range(ROWS - 2, 0, -41)], np.int32)


def normal(key, shape=SHAPE):
    return random.normal(key, shape)


def flat(init):
    return lambda key: take_apart(init(key))[0]


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(*(np.ascontiguousarray(x).view(np.uint8) for x in (actual, expected)))


def check_rows(init, numbers=NUMBERS):
    """Every output with `ROWS` rows is made by rows, in a program exported for any count of them."""
    expected = [np.asarray(array) for array in jax.jit(flat(init))(KEY)]
    outputs = [number for number, array in enumerate(expected) if array.shape[:1] == (ROWS,)]
    assert outputs
    startup = split_startup(flat(init), outputs)
    assert startup.costly == {}
    any_count = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.int32)
    exported = jax.export.export(jax.jit(startup.rows(outputs)))(KEY_DATA, any_count)
    program = jax.jit(jax.export.deserialize(exported.serialize()).call)
    for output, rows in zip(outputs, program(KEY_DATA, numbers), strict=True):
        assert_same_bits(rows, expected[output][numbers])


def with_own_keys(*makers):
    return lambda key: [make(own) for make, own in zip(makers, random.split(key, len(makers)), strict=True)]


def on_one_draw(*makers):
    """Compiling a draw is slow, so these share one."""

    def init(key):
        x = normal(key)
        return [make(x, key) for make in makers]

    return init


INITS = {
    "distributions": with_own_keys(
        lambda key: normal(key) / math.sqrt(6) + 1,
        lambda key: random.uniform(key, SHAPE, minval=-0.3, maxval=0.1),
        lambda key: random.truncated_normal(key, -2, 2, (ROWS, 2, 3)),
        lambda key: random.bernoulli(key, 0.3, (ROWS,)),
        lambda key: (random.uniform(key, SHAPE) - 0.5) / 6,
        lambda key: random.randint(key, (ROWS,), 0, 1000),
    ),
    "jax.nn": with_own_keys(
        *(
            lambda key, make=make: make(key, SHAPE)
            for make in (
                initializers.glorot_uniform(),
                initializers.he_normal(),
                initializers.constant(0.5),
                initializers.zeros,
            )
        )
    ),
    "half precision": with_own_keys(
        lambda key: random.normal(key, SHAPE, jnp.bfloat16) * 0.1,
        lambda key: random.uniform(key, SHAPE, jnp.float16),
        lambda key: (normal(key) * 0.1).astype(jnp.bfloat16),
    ),
    "assignments": on_one_draw(
        lambda x, key: x.at[0].set(0),
        lambda x, key: x.at[-1].set(jnp.arange(6.0)).at[2, 1].add(3.0),
        lambda x, key: x.at[1:4].set(normal(key, (3, 6)) * 2),
        lambda x, key: x.at[:2, 3:].multiply(2.0),
        lambda x, key: x.at[:, 0].set(x[:, 5]),
        lambda x, key: x.at[jnp.array([0, 3, 3, ROWS + 5])].add(1.0),
        lambda x, key: x.at[ROWS + 5].set(1.0, mode="clip"),
        lambda x, key: x[:, 0].at[0].set(0),
    ),
    "positions": on_one_draw(
        lambda x, key: jnp.concatenate([jnp.zeros((1, 6)), normal(key, (ROWS - 3, 6)), jnp.ones((2, 6))]),
        lambda x, key: jnp.concatenate([x, jnp.zeros((ROWS, 1))], axis=1),
        lambda x, key: jnp.pad(x[3:], ((2, 1), (0, 1)), constant_values=4),
        lambda x, key: jnp.concatenate([x, -x])[4 : ROWS + 4, 1:],
        lambda x, key: jnp.where(jnp.arange(ROWS)[:, None] < 2, 0, x),
        lambda x, key: jnp.eye(*SHAPE),
        lambda x, key: jnp.arange(ROWS * 6).reshape(SHAPE),
        lambda x, key: x * np.linspace(0, 1, ROWS, dtype=np.float32)[:, None],
    ),
    "layouts": on_one_draw(
        lambda x, key: normal(key, (6, ROWS)).T,
        lambda x, key: normal(key, (ROWS * 6,)).reshape(ROWS, 2, 3),
        lambda x, key: jnp.stack([x, -x], axis=1),
        lambda x, key: jnp.tile(jnp.arange(6.0), (ROWS, 1)),
        lambda x, key: jax.vmap(lambda own: normal(own, (6,)))(random.split(key, ROWS)),
        lambda x, key: jax.vmap(lambda row: normal(random.fold_in(key, row), (6,)))(jnp.arange(ROWS)),
        lambda x, key: x / jnp.abs(x).max(axis=1, keepdims=True),
        lambda x, key: jnp.split(x, 2, axis=1)[1],
        lambda x, key: jnp.unstack(x, axis=1)[2],
    ),
    "linen": lambda key: nn.Sequential([nn.Embed(ROWS, 6), nn.Dense(ROWS)]).init(key, jnp.zeros(2, int)),
    "nnx": lambda key: (nnx := import_nnx()).state(nnx.Embed(ROWS, 6, rngs=nnx.Rngs(key))),
    "equinox": with_own_keys(
        lambda key: eqx.nn.Embedding(ROWS, 6, key=key), lambda key: eqx.nn.Linear(6, ROWS, key=key)
    ),
    "haiku's initializers": hk.transform(
        lambda: [
            hk.get_parameter(type(make).__name__, SHAPE, init=make)
            for make in (
                hk.initializers.RandomNormal(0.3, 0.2),
                hk.initializers.RandomUniform(-0.1, 0.3),
                hk.initializers.VarianceScaling(),
            )
        ]
    ).init,
    "haiku": lambda key: hk.transform(lambda ids: hk.Linear(ROWS)(hk.Embed(ROWS, 6)(ids))).init(
        key, jnp.zeros(2, int)
    ),
}


@pytest.mark.parametrize("name", INITS)
def test_rows_have_the_bits_of_the_whole(name):
    check_rows(INITS[name])


def test_float64():
    with jax.enable_x64():
        check_rows(lambda key: [normal(key).at[0].set(0) * 0.1, initializers.he_normal()(key, SHAPE)])


def test_optimizer_state_that_copies_params():
    optimizer = optax.chain(optax.adagrad(0.1), optax.contrib.schedule_free_adamw(0.1))
    split = split_optimizer(optimizer, take_apart([np.zeros(SHAPE, np.float32)])[1], None)
    check_rows(lambda key: [normal(key), *split.init([normal(key)])])


# In JAX 0.12, the last bits of `tanh` depend on the shape that XLA loops over, even in one plain `jit`.
squash = jnp.tanh if jax.__version_info__ < (0, 11) else lambda x: jnp.minimum(x, 0.5)
STEPS = [
    lambda x, key: x * 0.3,
    lambda x, key: x + random.uniform(key, x.shape, x.dtype),
    lambda x, key: x.astype(jnp.bfloat16).astype(x.dtype),
    lambda x, key: x.at[random.key_data(key)[0] % 6].set(1),
    lambda x, key: jnp.clip(x, -1, 1),
    lambda x, key: jnp.concatenate([x[5:], x[:5]]),
    lambda x, key: squash(x.T).T,
    lambda x, key: jax.lax.cond(random.key_data(key)[0] % 2, jnp.negative, jnp.abs, x),
]


@pytest.mark.parametrize("seed", range(3))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    shape, steps = (ROWS, *rng.integers(1, 9, rng.integers(3))), rng.integers(len(STEPS), size=5)

    def init(key):
        table = normal(key, shape)
        for position, step in enumerate(steps):
            table = STEPS[step](table, random.fold_in(key, position))
        return table

    check_rows(init, np.arange(seed, ROWS, 1 + seed, dtype=np.int32))


def test_more_than_two_to_the_32_elements():
    rows, width = 2_000_000_000, 37
    startup = split_startup(
        lambda key: [random.bits(key, (rows, width)), random.bits(key, (width, rows)).T], [0, 1]
    )
    numbers = np.array([0, 2**32 // width, 2**32 // width + 1, rows - 1], np.int32)
    row, column = np.meshgrid(numbers.astype(np.uint64), np.arange(width, dtype=np.uint64), indexing="ij")
    made = jax.jit(startup.rows([0, 1]))(KEY_DATA, numbers)
    for actual, position in zip(made, (row * width + column, column * rows + row), strict=True):
        halves = (position >> 32).astype(np.uint32), position.astype(np.uint32)
        first, second = threefry2x32_p.bind(*np.broadcast_arrays(*KEY_DATA, *halves))
        assert_same_bits(actual, first ^ second)


def test_memory_follows_the_rows_made():
    startup = split_startup(lambda key: [normal(key, (40_000_000, 32)).at[0].set(0)], [0])
    program = jax.jit(startup.rows([0])).lower(KEY_DATA, np.arange(1000, dtype=np.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * 1000 * 32 * 4


def a_key_for_each_row(key):
    rbg = random.key(random.bits(key), impl="rbg")
    return jax.vmap(lambda row: normal(random.fold_in(rbg, row), (6,)))(jnp.arange(ROWS))


@pytest.mark.parametrize(
    ("init", "reason"),
    [
        (lambda key: initializers.orthogonal()(key, SHAPE), r"all its rows at once \(qr\)"),
        (lambda key: normal(key) / normal(key).std(), "from a whole large array"),
        (lambda key: normal(key) / jnp.linalg.norm(normal(key), axis=1, keepdims=True), "rounding"),
        (lambda key: jnp.asarray(np.arange(ROWS * 6.0).reshape(SHAPE)), "already exists"),
        (lambda key: normal(random.key(random.bits(key), impl="rbg")), "generator"),
        (a_key_for_each_row, "generator"),
    ],
)
def test_costly_outputs_say_why_and_are_made_whole(init, reason):
    def start(key):
        return [init(key), normal(key)]

    startup = split_startup(start, [0, 1])
    assert list(startup.costly) == [0]
    with pytest.raises(ValueError, match=reason):
        startup.rows([0])
    assert_same_bits(jax.jit(startup.whole([0]))(KEY_DATA)[0], jax.jit(start)(KEY)[0])


def test_a_small_output_that_reads_a_whole_table_makes_it_costly():
    def start(key):
        read, unread = with_own_keys(normal, normal)(key)
        return [read, unread, jnp.linalg.norm(read), jnp.zeros_like(unread[0])]

    assert split_startup(start, [0, 1]).costly == {0: "another start value is computed from all of it"}


def test_the_older_threefry_is_costly():
    with jax.threefry_partitionable(False):
        startup = split_startup(lambda key: [normal(key)], [0])
        expected = jax.jit(normal)(KEY)
    assert "generator" in startup.costly[0]
    assert_same_bits(jax.jit(startup.whole([0]))(KEY_DATA)[0], expected)


def test_whole_computes_nothing_else_and_keeps_the_order_asked():
    traces = []

    def start(key):
        traces.append(key)
        return [normal(key, (10**9, 64)), jnp.ones(3), normal(key, (2,))]

    drawn, ones = split_startup(start, []).whole([2, 1])(KEY_DATA)
    assert_same_bits(drawn, normal(KEY, (2,)))
    assert_same_bits(ones, jnp.ones(3))
    assert len(traces) == 1


def test_an_init_that_writes_to_a_ref_is_run_as_it_is():
    def start(key):
        ref = jax.new_ref(normal(key))
        ref[0] = jnp.zeros(6)
        return [ref[...]]

    startup = split_startup(start, [0])
    assert "side effect" in startup.costly[0]
    assert_same_bits(jax.jit(startup.whole([0]))(KEY_DATA)[0], jax.jit(start)(KEY)[0])
