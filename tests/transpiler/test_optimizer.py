"""What the analysis of an optimizer finds, what its programs cost, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from optax import contrib

from splitstep._jax.transpiler.leaves import struct_of
from splitstep._spec.model import Home
from tests.transpiler.optimizer_shards import (
    Cluster,
    analyse,
    assert_same,
    check_parity,
    plain_stepper,
    random_params,
    sparse_grads,
)

SHAPES = {"bias": (3,), "table": (7, 4)}
TABLE = 1
PARTITIONED = [[0, 1], [1, 0]]
BOTH = [{0, 1}, {0, 1}]


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def params(dtype=np.float64, shapes=SHAPES):
    return random_params(shapes, np.random.default_rng(0), dtype)


def clipped(optimizer):
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def on_matrices(change):
    return optax.stateless_with_tree_map(lambda g, p: change(g, p) if g.ndim == 2 else g)


def stages_of(split, held, shard=0, unpadded=()):
    return split.schedule(held).stages(shard, unpadded, {})


def parity(optimizer, **options):
    return check_parity(optimizer, params(), PARTITIONED, compiled=False, **options)


STAY_PUT = {
    "sgd with a schedule": optax.sgd(optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 5)),
    "adagrad": optax.adagrad(0.1),
    "clipped adagrad": clipped(optax.adagrad(0.1)),
    "clipped by element and block": optax.chain(
        optax.clip(0.5), optax.clip_by_block_rms(0.1), optax.sign_sgd(0.1)
    ),
    "injected": optax.inject_hyperparams(optax.adagrad)(optax.linear_schedule(0.1, 0.01, 3)),
    "guarded": optax.chain(optax.zero_nans(), optax.apply_if_finite(optax.adagrad(0.1), 2)),
    "frozen": optax.selective_transform(optax.adamw(0.1), freeze_mask={"bias": False, "table": True}),
    "decay of the rest": optax.add_decayed_weights(0.1, {"bias": True, "table": False}),
    "decay of zero": optax.add_decayed_weights(0.0),
    "largest magnitude": on_matrices(lambda g, p: g / jnp.abs(g).max()),
}
MOVE = {
    "momentum": (optax.sgd(0.1, 0.9), "opt_state[0].trace['table'] changes"),
    "adam": (optax.adam(0.1), "opt_state[0].mu['table'] changes"),
    "rmsprop": (optax.rmsprop(0.1), ".nu['table'] changes"),
    "accumulation": (optax.MultiSteps(optax.sgd(0.1), 2), ".acc_grads['table'] changes"),
    "decay": (optax.add_decayed_weights(0.1), "changes rows"),
    "projection": (optax.keep_params_nonnegative(), "changes rows"),
    "centring": (on_matrices(lambda g, p: g - g.mean(0)), "changes rows"),
    "rounding": (on_matrices(lambda g, p: p.astype(jnp.float16).astype(p.dtype) - p), "changes rows"),
    "0 / 0": (on_matrices(lambda g, p: g / jnp.abs(g)), "changes rows"),
    "trust ratio": (optax.scale_by_trust_ratio(), "takes a norm"),
    "clipped by unit": (optax.adaptive_grad_clip(0.1), "takes a norm"),
    "largest value": (on_matrices(lambda g, p: g * g.max()), "takes a norm"),
}


@pytest.mark.parametrize("name", STAY_PUT)
def test_touched_rows_suffice(name):
    model = parity(STAY_PUT[name], steps=3).model
    assert model.stays_put(TABLE) and model.lowered(TABLE)
    assert (TABLE in model.frozen) == (name == "frozen")
    parity(STAY_PUT[name], steps=2, lower=False)


@pytest.mark.parametrize("name", MOVE)
def test_untouched_rows_matter(name):
    optimizer, reason = MOVE[name]
    split = analyse(optimizer, params())
    assert reason in split.moves_untouched[TABLE]
    assert not split.whole


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda g, p: g @ g.T @ g, "whole matrix"),
        (lambda g, p: jnp.cumsum(g, 0), "all its rows at once (cumsum)"),
        (lambda g, p: g.reshape(4, 7).sum(1) * g, "all its rows at once (reshape)"),
        (lambda g, p: g * jnp.arange(7)[:, None], "positions"),
        (lambda g, p: g * np.linspace(1, 2, 7)[:, None], "constant"),
        (lambda g, p: g + jax.random.normal(jax.random.key(0), g.shape), "random numbers"),
        (lambda g, p: jax.lax.cond(g[0, 0] > 0, lambda: jnp.linalg.qr(g)[0], lambda: g), "at once"),
    ],
)
def test_what_needs_a_whole_param_keeps_it_whole(change, reason):
    split = parity(optax.chain(on_matrices(change), clipped(optax.adam(0.1))), steps=2).split
    assert list(split.whole) == [TABLE]
    assert reason in split.whole[TABLE]
    assert split.homes == (Home(None, False), *[Home(0, True), Home(TABLE, False)] * 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda g, p: g @ (g.T @ p),
        lambda g, p: jnp.cumsum(g, 1)[:, ::-1] / jnp.linalg.norm(p, axis=1, keepdims=True),
        lambda g, p: jnp.tanh(g.ravel()).reshape(7, 2, 2).reshape(7, 4) * jnp.vdot(g, p),
        lambda g, p: jnp.stack([g, p]).max(0) * jnp.arange(4.0) * (p > 0).sum() * p.min() * p.prod(),
        lambda g, p: jnp.concatenate(jnp.split(g, 2, axis=1)[::-1], axis=1) * p.std(0),
    ],
)
def test_what_keeps_rows_apart_is_cut(change):
    assert not parity(on_matrices(change), steps=1).split.whole


def test_params_that_the_optimizer_mixes_stay_whole_on_their_own_shards():
    swap = optax.stateless(lambda g, p: {"a": g["b"] * 0.1, "b": g["a"] * p["b"]})
    cluster = check_parity(swap, params(shapes={"a": (7, 4), "b": (7, 4)}), [[0], [1]])
    assert list(cluster.split.whole) == [0, 1]


@pytest.mark.parametrize(
    ("optimizer", "stages"),
    [
        (optax.adamw(optax.linear_schedule(0.1, 0.01, 3)), 1),
        (clipped(optax.adam(0.1)), 2),
        (optax.apply_if_finite(clipped(optax.adam(0.1)), 1), 2),
        (optax.MultiSteps(clipped(optax.sgd(0.1)), 2), 2),
        (optax.lamb(0.1), 3),  # optax.safe_norm takes each norm twice.
        (clipped(optax.lamb(0.1)), 4),
    ],
)
def test_exchanges_are_few_and_the_same_whichever_tables_are_lowered(optimizer, stages):
    split = analyse(optimizer, params())
    plain = stages_of(split, BOTH).stages
    assert len(plain) == stages
    assert len(stages_of(split, [{0, 1}]).stages) == 1
    lowered = split.schedule(BOTH).stages(0, (), {TABLE: split.lower(TABLE)}).stages
    assert [stage.totals for stage in lowered if stage.totals] == [stage.totals for stage in plain[:-1]]


def test_a_norm_of_one_shards_param_takes_no_stage():
    assert len(stages_of(analyse(optax.lamb(0.1), params()), [{0}, {1}]).stages) == 1


def test_a_global_norm_over_many_whole_params_is_one_small_array():
    shapes = {f"{number:02}": (5, 4) if number % 3 else () for number in range(18)}
    split = analyse(clipped(contrib.muon(0.1)), params(shapes=shapes))
    first, _ = stages_of(split, [range(0, 18, 2), range(1, 18, 2), ()], 2).stages
    assert (first.combine, first.totals[0].shape) == (("add",), (18,))


def test_a_nan_on_one_shard_skips_the_update_on_all():
    steps = iter(range(4))

    def grads(params, rng):
        found = sparse_grads(params, rng)
        found["table"][0, 0] = np.nan if next(steps) == 1 else 1.0
        return found

    assert parity(optax.apply_if_finite(optax.adam(0.1), 3), grads=grads).state.total_notfinite == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1),
        optax.lamb(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.chain(on_matrices(lambda g, p: g * g.max() / jnp.mean(g * g + 1)), optax.adam(0.1)),
    ],
)
def test_lazy_is_optax_on_the_touched_rows(optimizer):
    rng, touched = np.random.default_rng(0), np.array([0, 2, 3, 5, 6])
    start = params(shapes={"table": (7, 4)})
    cluster = Cluster(optimizer, start, [[0, 1]], lazy=True, compiled=False)
    small = {"table": start["table"][touched]}
    plain, state = jax.jit(plain_stepper(optimizer)), optimizer.init(small)
    for _ in range(3):
        grad = np.zeros((7, 4))
        grad[touched] = rng.normal(size=(5, 4))
        cluster.step({"table": grad})
        small, state = plain(small, state, {"table": grad[touched]}, None)
    start["table"][touched] = small["table"]
    assert_same(cluster.params, start)


@pytest.mark.parametrize("optimizer", [optax.sm3(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2)])
def test_a_lazy_round_that_touches_nothing_does_no_harm(optimizer):
    cluster = Cluster(optimizer, params(), PARTITIONED, lazy=True, compiled=False)
    cluster.step(jax.tree.map(np.zeros_like, params()))
    assert_same(cluster.params, params())
    cluster.step(params())
    assert all(np.isfinite(array).all() for array in cluster.arrays)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-6), (np.float16, 2**-9)])
def test_half_precision_keeps_its_dtype_and_is_summed_in_float32(dtype, tolerance):
    optimizer = clipped(optax.adagrad(optax.linear_schedule(0.1, 0.01, 3), eps=1e-3))
    with jax.enable_x64(False):
        cluster = check_parity(optimizer, params(dtype), PARTITIONED, tolerance=(tolerance, tolerance))
    assert not cluster.split.moves_untouched
    assert [total.dtype for total in cluster.totals] == [np.float32]


def test_complex_params():
    start = jax.tree.map(lambda p: p * (1 + 2j), params())
    optimizer = clipped(contrib.split_real_and_imaginary(optax.adam(0.1)))
    assert not check_parity(optimizer, start, PARTITIONED, compiled=False).split.whole


def test_state_has_the_dtype_that_updates_give_it():
    def update(grads, state, params):
        return grads, {"calls": state["calls"] + 1, "sum": state["sum"] + grads["bias"].sum()}

    counting = optax.GradientTransformation(lambda _: {"calls": 0, "sum": jnp.zeros((), jnp.float16)}, update)
    assert parity(counting).state["sum"].dtype == np.float64


def test_static_and_integer_leaves_are_not_trained():
    tree = {"ids": np.arange(5), "name": "relu", "table": np.ones((7, 4))}
    split = analyse(optax.adagrad(0.1), tree)
    assert split.homes == (Home(1, True),)
    assert stages_of(split, [{1}]).params == (1,)
    assert [array.shape for array in split.init([tree["ids"], tree["table"]])] == [(7, 4)]


def test_required_keywords_are_guessed_until_they_are_known():
    optimizer = optax.chain(optax.adam(0.1), contrib.reduce_on_plateau())
    guessed, known = analyse(optimizer, params()), analyse(optimizer, params(), {"value": np.float64(1)})
    assert (guessed.guessed_args, known.guessed_args) == (True, False)
    assert guessed.state.leaves == known.state.leaves
    assert not analyse(optax.adam(0.1), params()).guessed_args
    with pytest.raises(ValueError, match=r"needs value: pass step\(batch, optimizer_args="):
        analyse(optimizer, params(), {})


stateless_over_examples = optax.stateless_with_tree_map(lambda g, p: g.mean(0))


def first_step_differs(grads, last, params):
    return (grads if last is None else optax.tree.add(grads, last)), grads


def logged(g, p):
    io_callback(print, None, g)
    return g


@pytest.mark.parametrize(
    ("optimizer", "args", "reason"),
    [
        (optax.lbfgs(), None, r"takes a function \(value_fn\).*L-BFGS"),
        (optax.scale_by_backtracking_linesearch(3), {"value": 1.0, "value_fn": sum}, "value_fn"),
        (contrib.sophia(0.1), None, r"takes a function \(obj_fn\)"),
        (contrib.sam(optax.sgd(0.1), optax.sgd(0.1), opaque_mode=True), None, r"function \(grad_fn\)"),
        (contrib.dpsgd(0.1, 1.0, 0.1, 0), None, "batch dimension"),
        (stateless_over_examples, None, "over examples, as dpsgd does"),
        (optax.GradientTransformation(lambda _: None, first_step_differs), None, "final structure in init"),
        (optax.GradientTransformation(lambda _: (), lambda g, s, p: (g, (*s, 1))), None, "keep changing"),
        (optax.adam, None, "must have init and update"),
        (on_matrices(logged), None, r"side effect \(io_callback\)"),
        (on_matrices(lambda g, p: g[None]), None, r"changes the shape of params\['table'\]"),
    ],
)
def test_refusals_give_the_reason(optimizer, args, reason):
    with pytest.raises(ValueError, match=reason):
        analyse(optimizer, params(), args)


def test_a_sweep_of_unpadded_rows_takes_no_more_memory_than_optax():
    optimizer, table = clipped(optax.adam(0.1)), np.zeros((50_000, 32))
    split = analyse(optimizer, [table])
    (stage,) = stages_of(split, [{0}], unpadded=[0]).stages
    state = split.init([table])
    ours = jax.jit(stage.function, donate_argnums=(1, 2)).lower(
        [table], [table], state, np.int32([50_000]), [], [], []
    )
    plain = jax.jit(plain_stepper(optimizer), donate_argnums=(0, 1)).lower(
        [table], split.state.fill(state), [table], None
    )
    ours, plain = (program.compile().memory_analysis().temp_size_in_bytes for program in (ours, plain))
    assert ours < plain + table.nbytes / 10


def test_no_program_holds_an_array_as_large_as_the_table():
    table = np.broadcast_to(np.float32(0), (40_000_000, 32))
    split = analyse(optax.apply_if_finite(clipped(optax.adagrad(0.1)), 1), [table])
    rows = jax.ShapeDtypeStruct((100, 32), np.float32)
    (stage,) = stages_of(split, [{0}]).stages
    state = [
        rows if home.by_rows else struct_of(leaf)
        for home, leaf in zip(split.homes, split.state.leaves, strict=True)
    ]
    assert "40000000" not in str(
        jax.make_jaxpr(stage.function)([rows], [rows], state, np.int32([9]), [], [], [])
    )
