"""Tables' updates as row programs: which lower, exact catch-up, and work that does not grow with tables."""

import contextlib
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._jax.initializer import JaxInitializer
from splitstep._jax.padded_rows import Demand, capacities
from splitstep._jax.rule import make_rule
from splitstep._jax.transpiler.init import programs as start_programs
from splitstep._jax.transpiler.model import SMALLEST_CAUGHT_UP
from splitstep._jax.transpiler.optimizer.programs import emit_update
from splitstep._spec.arrays import Rows
from splitstep._spec.layout import lay_out
from splitstep._tables.store import Store
from splitstep._tables.updates import Untouched
from tests.transpiler.optimizer_shards import Cluster, check_parity, jit, model_of, plain_stepper

ROWS, WIDTH = SMALLEST_CAUGHT_UP // 8, 8
TABLE = 1
RATE = optax.warmup_cosine_decay_schedule(0.0, 0.02, 10, 150, 0.002)


def start(dtype=np.float32):
    rng = np.random.default_rng(0)
    return {"bias": rng.normal(size=3).astype(dtype), "table": rng.normal(size=(ROWS, WIDTH)).astype(dtype)}


def clipped(optimizer):
    return optax.chain(optax.clip_by_global_norm(2.0), optimizer)


CAUGHT_UP = {
    "clipped adamw with a schedule and a mask": clipped(
        optax.adamw(RATE, weight_decay=0.1, mask={"bias": False, "table": True})
    ),
    "nesterov momentum with decay": optax.chain(optax.add_decayed_weights(0.01), optax.sgd(RATE, 0.9, True)),
    "injected and guarded adam": optax.apply_if_finite(optax.inject_hyperparams(optax.adam)(RATE), 3),
    "nadam beside rmsprop": optax.partition(
        {"tables": optax.nadam(0.01), "rest": optax.rmsprop(0.01)}, {"bias": "rest", "table": "tables"}
    ),
}


@pytest.mark.parametrize("name", CAUGHT_UP)
@pytest.mark.optimized
def test_caught_up_rows_are_as_near_to_float64_as_optax_is(name):
    optimizer, rng = CAUGHT_UP[name], np.random.default_rng(1)
    cluster = Cluster(optimizer, start(), [[0], [1, 0]])
    assert cluster.model.untouched(TABLE) is Untouched.CATCH_UP
    assert not cluster.model.swept_tables([TABLE])
    # Rows are seen at every step, now and then, once, and never; gradients span six orders of magnitude.
    seen = rng.random((120, 64, 1)) < np.geomspace(1, 0.003, 64)[:, None]
    rows = (seen * rng.normal(size=(120, 64, WIDTH)) * 10 ** rng.uniform(-6, 0, (64, 1))).astype(np.float32)
    grads = {"bias": rng.normal(size=(120, 3)).astype(np.float32), "table": rows}
    for step in range(120):
        cluster.step({"bias": grads["bias"][step], "table": np.pad(rows[step], [(0, ROWS - 64), (0, 0)])})

    def plain(dtype):
        params, given = jax.tree.map(lambda x: x[:64].astype(dtype), start()), grads
        state, step = optimizer.init(params), jit(plain_stepper(optimizer))
        for number in range(120):
            params, state = step(params, state, {k: g[number].astype(dtype) for k, g in given.items()}, None)
        return np.asarray(params["table"])

    with jax.enable_x64():
        exact = plain(np.float64)
    assert np.abs(exact - start()["table"][:64]).max() > 0.1
    assert np.abs(cluster.params["table"][:64] - exact).max() <= 2 * np.abs(plain(np.float32) - exact).max()


def test_a_hyperparameter_that_starts_at_zero_may_be_given_another_value():
    optimizer = optax.inject_hyperparams(optax.adam)(0.1)
    cluster, params = Cluster(optimizer, start(), [[0], [0]], compiled=False), start()
    state = optimizer.init(params)
    state.hyperparams["eps_root"] = jnp.float32(0.5)
    (number,) = (n for n, leaf in enumerate(cluster.model.leaves) if "eps_root" in leaf.path)
    cluster.stores[0].writable(number)[...] = 0.5
    for rows in (2, 1):
        grads = jax.tree.map(np.ones_like, start())
        grads["table"][rows:] = 0
        cluster.step(grads)
        params, state = plain_stepper(optimizer)(params, state, grads, None)
    np.testing.assert_allclose(cluster.params["table"], params["table"], rtol=0, atol=1e-6)


def on_matrices(change):
    return optax.stateless_with_tree_map(lambda g, p: change(g, p) if g.ndim == 2 else g)


@pytest.mark.optimized
def test_every_operation_and_reduction_that_lowers():
    def change(g, p):
        x = jnp.where((g > 0) & ~(p <= -1) | (g == p) | (p >= 1), -g, jnp.sign(p)) + (g != 0) * abs(p) ** 0.5
        x += jax.lax.clamp(-0.5, p, 0.5) ** 3 + jnp.square(g) * (1 + p * p) ** -2 + jnp.minimum(g, p)
        x += jax.lax.rsqrt(1 + jnp.maximum(g, 0)).astype(np.float32) * jnp.isfinite(g) * g.astype(bool)
        x += jax.lax.switch(jnp.int32(g.sum() > 0) * 2, [lambda: g, lambda: p, lambda: g * p])
        return 0.1 * x.ravel().reshape(g.shape) + g.min() * jnp.vdot(g, p) / 9 + (g < 0).any() - (p < 9).all()

    params = {"bias": np.ones(3), "table": np.random.default_rng(0).normal(size=(7, 4))}
    with jax.enable_x64():
        options = {"steps": 1, "tolerance": (1e-7, 1e-7), "compiled": False}
        assert check_parity(on_matrices(change), params, [[0], [0, 1]], **options).model.lowered(TABLE)


@pytest.mark.parametrize(
    ("optimizer", "options", "fact"),
    [
        (optax.adagrad(0.1), {}, "an update costs the rows touched"),
        (optax.adamw(0.1), {}, "an update costs the rows touched: the others are caught up when next used"),
        (optax.adam(0.1), {"lazy": True}, "lazy: only the rows touched are updated"),
        (optax.adam(0.1), {"strategy": ss.Geo(5), "servers": 1}, "changes in rows that have no gradient"),
        (optax.lion(0.1), {}, "all its rows, since a zero gradient changes a row by `sign` of its values"),
        (optax.lamb(0.1), {}, "or another statistic that rows with no gradient count in"),
        (on_matrices(lambda g, p: jnp.tanh(g)), {}, "in XLA, since the optimizer applies `tanh` to its rows"),
        (optax.sm3(0.1), {}, "and the optimizer keeps state of another shape for it"),
        (optax.chain(optax.adam(0.1), optax.freeze({"bias": False, "table": True})), {}, "when next used"),
        (
            optax.selective_transform(optax.adam(0.1), freeze_mask={"bias": False, "table": True}),
            {},
            "frozen",
        ),
    ],
)
def test_the_plan_says_how_a_table_is_updated(optimizer, options, fact):
    plan = ss.transpile(
        lambda p, ids: p["table"][ids].sum() * p["bias"].sum(),
        optimizer,
        start(),
        jax.ShapeDtypeStruct((3,), np.int32),
        **options,
    )
    assert next(line for line in str(plan).splitlines() if line.startswith("['table']")).endswith(fact)


def test_only_a_table_that_is_swept_against_its_will_is_warned_of():
    params = {"large": start()["table"], "small": np.ones((9, 4), np.float32)}
    adam, lion = (model_of(optimizer, params) for optimizer in (optax.adam(0.1), optax.lion(0.1)))
    assert (adam.untouched(0), adam.untouched(1)) == (Untouched.CATCH_UP, Untouched.SWEEP)
    assert (adam.swept_tables([0, 1]), replace(adam, catch_up=False).swept_tables([0, 1])) == ([], [0])
    assert lion.swept_tables([0, 1]) == [0, 1]
    assert model_of(optax.lion(0.1), params, lazy=True).swept_tables([0, 1]) == []


def test_a_frozen_param_is_in_no_program_unless_a_norm_counts_its_gradient():
    frozen = optax.selective_transform(optax.adam(0.1), freeze_mask={"bias": True, "table": True})
    model = model_of(frozen, start())
    update = emit_update(model, lay_out(model.spec, 0), 0, dense={0})
    assert (model.frozen, update.params, update.tables) == ({0, 1}, (), ())
    half = optax.selective_transform(optax.adam(0.1), freeze_mask={"bias": False, "table": True})
    assert not model_of(clipped(half), start()).frozen


@contextlib.contextmanager
def counting_compilations():
    events = []

    def listener(event, *_, **__):
        events.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def test_a_server_compiles_once_however_many_rows_each_table_gets():
    model = model_of(clipped(optax.adam(0.1)), [np.ones((5000, 16), np.float32)] * 6)
    layout, rng = lay_out(model.spec, 1), np.random.default_rng(0)
    rule, store = make_rule(model, layout, 0, frozenset(), []), Store(model.spec, layout.partitions[0])
    with counting_compilations() as events:
        for _ in range(10):
            counts = rng.integers(0, 3000, 6)
            gradients = {
                p: Rows(np.arange(n), np.ones((n, 16), np.float32), 128) for p, n in enumerate(counts)
            }
            rule.apply(store, gradients, [], None)
    assert len(events) == 1


def test_tables_that_xla_updates_are_padded_to_few_shapes():
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(200):
        demands = {
            t: Demand(int(rng.binomial(256 << t % 2 * 4, 0.5)), 128 << t % 2 * 4, 16) for t in range(26)
        }
        room = capacities(demands)
        assert all(room[table] >= demand.rows for table, demand in demands.items())
        shapes.add(tuple(sorted(room.items())))
    assert len(shapes) <= 4


def python_steps(function):
    """How many calls and lines of Python `function` runs in splitstep, and how many calls elsewhere."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if "splitstep" in frame.f_code.co_filename else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def test_the_work_before_the_first_step_is_linear_in_the_count_of_params(monkeypatch):
    monkeypatch.setattr(start_programs, "PIECE_SIZE", 5000)

    def prepare(count):
        def init(key):
            tables = []
            for number in range(count):  # A chain of keys, as Haiku makes; and no two sizes alike.
                key, own = jax.random.split(key)
                tables.append(jax.random.bits(own, (1000 + number, 8)).astype(np.float32))
            return tables

        model = model_of(clipped(optax.adagrad(0.1)), init)
        layout = lay_out(model.spec, 1)
        make_rule(model, layout, 0, frozenset(), [])
        startup = start_programs.trace_startup(model)
        assert len(start_programs.emit_startup(model, startup, layout.partitions[0])) == 1

    prepare(2)
    few, many = (python_steps(lambda count=count: prepare(count)) for count in (6, 24))
    assert many < 4 * few


@pytest.mark.optimized
def test_tables_of_like_sizes_are_made_by_one_program_with_their_own_bits(monkeypatch):
    monkeypatch.setattr(start_programs, "PIECE_SIZE", 5000)

    def init(key):
        values = jax.random.uniform(key, (4,))
        return [values * jnp.arange(rows)[:, None] for rows in (4201, 4999, 4500, 4097)]

    model, key = model_of(optax.sgd(0.1), init), jax.random.key(0)
    partitions = lay_out(model.spec, 2).partitions[1]
    programs = start_programs.emit_startup(model, start_programs.trace_startup(model), partitions)
    store = Store(model.spec, partitions)
    JaxInitializer(programs, np.asarray(jax.random.key_data(key)), x64=False).fill(store)
    assert len(programs) == 1
    for number, expected in enumerate(jax.jit(init)(key)):
        np.testing.assert_array_equal(store.read(number), expected[1::2])
