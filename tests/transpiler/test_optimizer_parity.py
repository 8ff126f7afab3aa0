"""Every optimizer and wrapper that optax exports gives plain optax's numbers on partitioned shards."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from tests.transpiler.optimizer_shards import check_parity, random_params, sparse_grads

pytestmark = pytest.mark.usefixtures("x64")

SHAPES = {"bias": (3,), "table": (7, 4)}
MASK = {"bias": False, "table": True}
LABELS = {"bias": "rest", "table": "tables"}


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def adam():
    return optax.adam(0.1)


def on_even_steps(step, **_):
    return step % 2 == 0


def by_norm(updates, **_):
    return optax.tree.norm(updates)


def lookahead():
    """It takes the gradient of the fast params alone."""
    inner = optax.lookahead(adam(), 2, 0.5)
    return optax.GradientTransformation(inner.init, lambda g, state, p: inner.update(g.fast, state, p))


# What cannot be built from a 0.1 for each required argument, or would then leave its main path idle.
BUILT = {
    "MultiSteps": lambda: optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), adam()), 2),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.5, dtype_momentum=float),
    "add_decayed_weights": lambda: optax.add_decayed_weights(0.1, MASK),
    "add_noise": lambda: optax.add_noise(0.1, 0.5, key=0),
    "apply_if_finite": lambda: optax.apply_if_finite(adam(), 2),
    "chain": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(0.1), optax.ema(0.5)),
    "conditionally_mask": lambda: optax.conditionally_mask(adam(), on_even_steps),
    "conditionally_transform": lambda: optax.conditionally_transform(optax.lars(0.1), on_even_steps),
    "flatten": lambda: optax.flatten(optax.lamb(0.1)),
    "freeze": lambda: optax.freeze(MASK),
    "galore": lambda: contrib.galore(0.1, rank=2, update_proj_gap=2),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.01, 3)),
    "lookahead": lookahead,
    "masked": lambda: optax.masked(adam(), MASK),
    "measure_with_ema": lambda: optax.monitor({"norm": optax.measure_with_ema(by_norm, 0.5)}),
    "mechanize": lambda: contrib.mechanize(adam()),
    "monitor": lambda: optax.chain(adam(), optax.monitor({"norm": by_norm})),
    "named_chain": lambda: optax.named_chain(("clip", optax.clip_by_global_norm(1.0)), ("adam", adam())),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "partition": lambda: optax.partition({"tables": optax.adagrad(0.1), "rest": adam()}, LABELS),
    "reduce_on_plateau": lambda: optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(patience=1)),
    "sam": lambda: contrib.sam(adam(), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "scale_by_factored_rms": lambda: optax.scale_by_factored_rms(min_dim_size_to_factor=2),
    "scale_by_schedule": lambda: optax.scale_by_schedule(
        optax.exponential_decay(1.0, 2, 0.5, staircase=True)
    ),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(0.1), 0.1),
    "selective_transform": lambda: optax.selective_transform(adam(), freeze_mask=MASK),
    "snapshot": lambda: optax.snapshot("norm", by_norm),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(adam()),
    "stateless": lambda: optax.stateless(lambda g, p: jax.tree.map(jnp.multiply, g, p)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda g, p: g * jnp.tanh(p)),
    "with_extra_args_support": lambda: optax.with_extra_args_support(optax.scale(0.1)),
}
NEED_THE_LOSS = {"polyak_sgd", "scale_by_polyak", "momo", "momo_adam", "reduce_on_plateau"}
LEFT_OUT = {
    # They call the loss, and are refused.
    *("lbfgs", "scale_by_backtracking_linesearch", "scale_by_zoom_linesearch", "sophia"),
    "hutchinson_estimator_diag_hessian",
    # They need a gradient for each example, and are refused.
    *("dpsgd", "differentially_private_aggregate"),
    # Older names.
    *("multi_transform", "inject_stateful_hyperparams"),
}


def makes_a_transformation(member):
    """Some have no annotation, so their source is what tells."""
    function = member.func if isinstance(member, functools.partial) else member
    return inspect.isfunction(function) and (
        "GradientTransformation" in str(inspect.signature(function).return_annotation)
        or bool(re.search(r"return \w+\.(chain|GradientTransformation)", inspect.getsource(function)))
    )


EXPORTED = {
    name: function
    for module in (contrib, optax)
    for name, function in inspect.getmembers(module, makes_a_transformation)
    if not name.startswith("_") and name not in LEFT_OUT
}
# `adam` is `scale_by_adam` and a learning rate, and so on.
INSIDE_OTHERS = {f"scale_by_{name}" for name in EXPORTED}


def build(name):
    if name in BUILT:
        return BUILT[name]()
    parameters = inspect.signature(EXPORTED[name]).parameters.values()
    return EXPORTED[name](*(0.1 for parameter in parameters if parameter.default is parameter.empty))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted({*EXPORTED, *BUILT} - INSIDE_OTHERS))
def test_exported_optimizer(name):
    params = random_params(SHAPES, np.random.default_rng(1))
    places = [[0, 1], [1, 0]]
    if name == "lookahead":
        params, places = optax.LookaheadParams.init_synced(params), [[0], [1], [1], [0]]
    args = (lambda step: {"value": 2.0 + step % 2}) if name in NEED_THE_LOSS else None
    check_parity(build(name), params, places, args=args, compiled=False)


@pytest.mark.parametrize("name", ["adafactor", "MultiSteps", "prodigy"])
def test_exported_with_symbolic_rows(name):
    params = random_params({"cube": (5, 2, 3), "scalar": (), "table": (7, 4)}, np.random.default_rng(2))
    check_parity(build(name), params, [[0, 1], [0], [1, 0]], steps=3, lower=name == "prodigy", export=True)


LINKS = [
    lambda: optax.clip_by_global_norm(1.0),
    lambda: optax.clip_by_block_rms(0.3),
    lambda: optax.adaptive_grad_clip(0.2),
    lambda: optax.add_decayed_weights(0.1, lambda params: jax.tree.map(lambda p: p.ndim > 1, params)),
    lambda: optax.scale_by_factored_rms(min_dim_size_to_factor=2),
    lambda: optax.scale_by_schedule(optax.piecewise_constant_schedule(1.0, {2: 0.5})),
    lambda: optax.add_noise(0.1, 0.5, key=1),
    lambda: optax.trace(0.5),
    optax.scale_by_adam,
    optax.scale_by_novograd,
    optax.scale_by_rss,
    optax.scale_by_trust_ratio,
    optax.zero_nans,
]
WRAPPERS = [
    lambda inner, rng: inner,
    lambda inner, rng: optax.MultiSteps(inner, 2),
    lambda inner, rng: optax.apply_if_finite(inner, 1),
    lambda inner, rng: optax.masked(inner, {name: bool(rng.integers(3)) for name in "abc"}),
    lambda inner, rng: optax.partition(
        {0: inner, 1: optax.set_to_zero(), 2: contrib.muon(0.1)},
        {name: int(rng.choice([0, 0, 1, 2])) for name in "abc"},
    ),
]


def random_places(shapes, rng):
    shards = rng.integers(1, 4)
    counts = [rng.integers(1, min([shards, *shape[:1]]) + 1) for shape in shapes.values()]
    places = [rng.permutation(shards)[:count].tolist() for count in counts]
    used = sorted({shard for some in places for shard in some})
    return [[used.index(shard) for shard in some] for some in places]


@pytest.mark.parametrize("seed", range(8))
def test_random_chain_on_random_layout(seed):
    rng = np.random.default_rng(seed)
    shapes = {name: tuple(rng.integers(1, 7, rng.choice([0, 1, 2, 2, 2, 3]))) for name in "abc"}
    optimizer = optax.scale(-0.1)
    for _ in range(2):
        chain = optax.chain(LINKS[rng.integers(len(LINKS))](), optimizer)
        optimizer = WRAPPERS[rng.integers(len(WRAPPERS))](chain, rng)
    check_parity(
        optimizer,
        random_params(shapes, rng),
        random_places(shapes, rng),
        lower=seed % 4 > 0,
        seed=seed,
        grads=lambda params, rng: sparse_grads(params, rng, share=rng.random()),
    )


# Each takes two square matrices, so that rows and columns can be mistaken for one another.
OPERATIONS = [
    lambda x, y: x * y,
    lambda x, y: x - jnp.tanh(y),
    lambda x, y: x.T,
    lambda x, y: x @ (x.T @ y) / 16,
    lambda x, y: x * y.mean(0),
    lambda x, y: x * y.mean(1),
    lambda x, y: x * y.sum(1, keepdims=True),
    lambda x, y: x * y.max(),
    lambda x, y: x * jnp.abs(y).max(0),
    lambda x, y: x / (1 + jnp.vdot(y, y)),
    lambda x, y: jnp.where(x != 0, y, x),
    lambda x, y: jnp.where((y > 1).any(), x, jnp.ones_like(x)),
    lambda x, y: x * (y != 0).sum() / jnp.ones_like(y).sum(),
    lambda x, y: jnp.cumsum(x, 1),
    lambda x, y: jnp.roll(x, 1, axis=1),
    lambda x, y: (x.ravel() * y.ravel()).reshape(x.shape),
    lambda x, y: (x.reshape(8, 2) * y.reshape(8, 2).sum(1, keepdims=True)).reshape(x.shape),
    lambda x, y: x * y.reshape(2, 8).sum(0)[:4],
    lambda x, y: jnp.broadcast_to(y.min(0), x.shape),
    lambda x, y: jax.lax.cond(y.sum() > 0, lambda: x, lambda: x * y),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_update_rule_on_random_layout(seed):
    rng = np.random.default_rng(seed)
    program = [(rng.choice(OPERATIONS), *rng.integers(3 + made, size=2)) for made in range(3)]
    keeps_state = rng.random() < 0.5

    def update(grads, state, params):
        values = [params["table"], state, grads["table"]]
        for operation, x, y in program:
            values.append(operation(values[-1 - x // 2], values[y]))
        updates = {"bias": grads["bias"] * values[-2].mean(), "table": 0.1 * values[-1]}
        return updates, state if keeps_state else jnp.tanh(values[-2])

    optimizer = optax.GradientTransformation(lambda params: jnp.ones_like(params["table"]), update)
    params = random_params({"bias": (4,), "table": (4, 4)}, rng)
    check_parity(
        optimizer,
        params,
        random_places({"bias": (4,), "table": (4, 4)}, rng),
        steps=3,
        seed=seed,
        compiled=False,
    )
