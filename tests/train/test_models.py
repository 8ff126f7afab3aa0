"""Any model, through a Trainer, gives the plain loop's numbers: in one process, and on two servers."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import splitstep as ss
from splitstep.testing import assert_close
from tests.libraries import import_nnx
from tests.transpiler.tables_support import normal, random_term

ROWS = 4201  # With 4 columns, enough for a block on each server.


@pytest.fixture(
    scope="module", params=[0, pytest.param(2, marks=pytest.mark.processes)], ids=["alone", "servers"]
)
def servers(request):
    with ss.local(servers=request.param) if request.param else contextlib.nullcontext():
        yield request.param


@pytest.fixture(autouse=True, scope="module")
def quick_compiles():
    """These programs run three times, so compiling is all that they cost."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


pytestmark = pytest.mark.usefixtures("float64")


def make_batch(seed, size=6, distinct=ROWS):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, distinct, size)
    ids[-1] = ids[0]
    return {"id": ids, "y": rng.normal(size=size)}


BATCHES = [make_batch(0), make_batch(1), make_batch(0)]


@dataclass(frozen=True)
class Model:
    loss: Any
    init: Any
    tables: list[str]
    optimizer: Any = field(default_factory=lambda: optax.adagrad(0.1))
    state: Any = None
    steps: Any = tuple((batch,) for batch in BATCHES)  # Each step's batch and further arguments.

    def trainer(self):
        return ss.Trainer(self.loss, self.optimizer, self.init, state=self.state)

    @functools.cached_property
    def expected(self):
        """What the plain loop gives. Equinox's filters only keep non-arrays away from `jit` and `grad`."""

        def start(value):
            return eqx.filter_jit(value)(jax.random.key(0)) if callable(value) else value

        @eqx.filter_value_and_grad(has_aux=True)
        def gradient(params, state, *args):
            return (self.loss(params, *args), None) if state is None else self.loss(params, state, *args)

        @eqx.filter_jit
        def step(params, opt_state, state, *args):
            (loss, state), grads = gradient(params, state, *args)
            trained = eqx.filter(params, eqx.is_inexact_array)
            updates, opt_state = self.optimizer.update(grads, opt_state, trained)
            return loss, eqx.apply_updates(params, updates), opt_state, state

        params, state, losses = start(self.init), start(self.state), []
        opt_state = eqx.filter_jit(self.optimizer.init)(eqx.filter(params, eqx.is_inexact_array))
        for args in self.steps:
            loss, params, opt_state, state = step(params, opt_state, state, *args)
            losses.append(loss)
        return {"losses": losses, "params": params, "opt_state": opt_state, "state": state}

    def check(self, trainer, losses):
        found = {"params": trainer.params(), "opt_state": trainer.opt_state(), "state": trainer.state()}
        found, expected = (
            eqx.partition(jax.tree.map(key_as_data, tree), eqx.is_array)
            for tree in (found | {"losses": losses}, self.expected)
        )
        assert_close(found[0], expected[0])
        assert eqx.tree_equal(found[1], expected[1])

    def train(self):
        with self.trainer() as trainer:
            self.check(trainer, [trainer.step(*args) for args in self.steps])
            assert trainer.plan.tables == self.tables
            return str(trainer.plan)


def key_as_data(leaf):
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def error(predictions, batch):
    return jnp.mean((predictions.reshape(len(batch["y"]), -1).sum(1) - batch["y"]) ** 2)


def linear(params, batch):
    return error(params["table"][batch["id"]] @ params["w"], batch)


LINEAR = Model(linear, {"table": normal(ROWS, 4), "w": normal(4)}, ["['table']"])


def transformed():
    def loss(params, batch):
        table, ids = params["table"], batch["id"]
        rows = jax.jit(jax.vmap(lambda one: table[one]))(ids)
        rows += jax.checkpoint(lambda table: jnp.tanh(table.astype(complex)[ids // 2].real))(table)
        rows, _ = lax.scan(
            lambda rows, shift: (jnp.sin(rows) + table[ids - shift], None), rows, jnp.arange(3)
        )
        return error(rows @ params["w"] + params["bias"][ids * 4], batch)

    return Model(loss, LINEAR.init | {"bias": normal(4 * ROWS)}, ["['bias']", "['table']"])


def hashed_and_sampled():
    def loss(params, batch, key):
        hashed = (batch["id"].astype(jnp.uint32) * jnp.uint32(2654435761) >> 7) % ROWS
        negatives = jax.random.randint(key, (3,), 0, ROWS)
        return error(params["in"][hashed] @ params["out"][negatives].T, batch)

    steps = [(make_batch(step, distinct=2**31), jax.random.key(step)) for step in range(3)]
    params = {"in": normal(ROWS, 4), "out": normal(ROWS, 4, seed=1)}
    return Model(loss, params, ["['in']", "['out']"], steps=steps)


def padded_bags():
    def loss(params, ids):
        masked = jnp.where(ids[..., None] >= 0, params["masked"][ids], 0)
        filled = params["filled"].at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jnp.sin(masked.sum(1) * filled.sum(1) + filled.sum(1)).mean()

    bags = [[[5, 4200, -1], [5, 5, 8]], [[-1, -1, -1], [-1, -1, -1]], [[0, -1, -1], [-1, -1, -1]]]
    params = {"filled": normal(ROWS, 4), "masked": normal(ROWS, 4, seed=1)}
    return Model(loss, params, ["['filled']", "['masked']"], steps=[(np.array(bag),) for bag in bags])


def ids_at_the_edges():
    def loss(table, ids):
        clipped = jnp.take(table, ids * 2, axis=0, mode="clip")
        filled = table.at[ids + 2].get(mode="fill", fill_value=0.5)
        return jnp.sin(table[ids] + 2 * clipped + 3 * filled).sum()

    ids = [[-1, -ROWS, -ROWS - 9, ROWS - 1, 0], [-ROWS - 1, -2, 3000, 3000, 7]]
    return Model(loss, normal(ROWS, 4), [""], steps=[(np.array(step),) for step in ids])


def static_integer_and_frozen_leaves():
    def init(key):
        table = jnp.sin(jnp.arange(ROWS * 4.0)).reshape(ROWS, 4)
        static = {"activation": jnp.tanh, "name": "tower", "depth": 2, "absent": None}
        integer = {"remap": jnp.arange(ROWS) // 3, "known": jnp.arange(ROWS) % 3 > 0, "key": key}
        odd = {"empty": jnp.zeros((0, 3)), "scale": jnp.ones(()), "unused": jnp.ones((5, 2))}
        return {"table": table, "frozen": table**2, **static, **integer, **odd}

    def loss(params, batch):
        ids = batch["id"]
        rows = params["table"][params["remap"][ids]] * params["known"][ids, None] + params["frozen"][ids]
        scale = params["scale"] * params["depth"] + jax.random.key_data(params["key"])[0] % 2
        return error(params["activation"](rows) * scale, batch) + params["empty"].sum()

    optimizer = optax.partition(
        {True: optax.set_to_zero(), False: optax.sgd(0.1)},
        lambda params: jax.tree.map_with_path(lambda path, _: path[0].key == "frozen", params),
    )
    return Model(loss, init, ["['frozen']", "['known']", "['table']"], optimizer)


def ids_from_the_state():
    def loss(params, previous, batch):
        return error(params["table"][previous] * params["table"][batch["id"]], batch), batch["id"]

    return Model(loss, LINEAR.init, LINEAR.tables, state=np.arange(6))


def gradient_reversal():
    def loss(params, batch, strength):
        reverse = jax.custom_vjp(lambda rows: rows)
        reverse.defvjp(lambda rows: (rows, None), lambda _, grad: (-strength * grad,))
        return error(reverse(params["table"][batch["id"]]) @ params["w"], batch)

    return Model(loss, LINEAR.init, [], steps=list(zip(BATCHES, [0.1, 0.2, 0.3], strict=True)))


def linen():
    start = {"param_dtype": float, "kernel_init": nn.initializers.uniform(1.0)}
    embed = nn.Embed(ROWS, 4, param_dtype=float, embedding_init=nn.initializers.uniform(1.0))
    model = nn.Sequential([embed, nn.gelu, nn.Dense(2, **start)])
    return Model(
        lambda params, batch: error(model.apply(params, batch["id"]), batch),
        lambda key: model.init(key, BATCHES[0]["id"]),
        ["['params']['layers_0']['embedding']"],
    )


def nnx_with_dropout():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    embed = nnx.Embed(ROWS, 4, param_dtype=float, embedding_init=lambda *_: normal(ROWS, 4), rngs=rngs)
    graph, params, rest = nnx.split(nnx.Sequential(embed, nnx.Dropout(0.5, rngs=rngs)), nnx.Param, ...)

    def loss(params, rest, batch):
        model = nnx.merge(graph, params, rest, copy=True)
        return error(model(batch["id"]), batch), nnx.split(model, nnx.Param, ...)[2]

    return Model(loss, params, ["['layers'][0]['embedding'].value"], state=rest)


def equinox():
    def init(key):
        layers = [eqx.nn.Embedding(weight=jax.random.uniform(key, (ROWS, 4))), eqx.nn.Lambda(jax.nn.relu)]
        return eqx.nn.Sequential([*layers, eqx.nn.Dropout(0.1, inference=True), eqx.nn.Linear(4, 1, key=key)])

    return Model(lambda model, batch: error(jax.vmap(model)(batch["id"]), batch), init, [".layers[0].weight"])


def haiku_with_batch_norm():
    @hk.transform_with_state
    def model(ids):
        rows = hk.Embed(ROWS, 4, w_init=lambda shape, _: jax.random.uniform(hk.next_rng_key(), shape))(ids)
        return hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.9)(rows, is_training=True)

    def loss(params, state, batch):
        rows, state = model.apply(params, state, None, batch["id"])
        return error(jnp.sin(rows), batch), state

    def start(part):
        return lambda key: model.init(key, BATCHES[0]["id"])[part]

    return Model(loss, start(0), ["['embed']['embeddings']"], state=start(1))


MODELS = [
    transformed,
    hashed_and_sampled,
    padded_bags,
    ids_at_the_edges,
    static_integer_and_frozen_leaves,
    ids_from_the_state,
    gradient_reversal,
    linen,
    nnx_with_dropout,
    equinox,
    haiku_with_batch_norm,
]


@functools.cache
def built(make, *args):
    """Both layouts share one run of the plain loop."""
    return make(*args)


@pytest.mark.parametrize("make", MODELS)
def test_model(servers, make):
    plan = built(make).train()
    assert ("2 on servers 0, 1" in plan) == bool(servers)


def random_model(seed):
    rng = np.random.default_rng(seed)
    looked_up, used_whole = set(), set()
    term = random_term(rng, 1 + seed % 2, looked_up, used_whole)
    params = [normal(rng.choice([9, 5 * ROWS]), *shape, seed=seed) for shape in [(), (3,), (2, 2)]]
    optimizer = [optax.adagrad(0.1), optax.sgd(0.1, momentum=0.5), optax.adamw(0.1, eps=0.1)][seed % 3]
    steps = [(ids,) for ids in rng.integers(-6, 6, (3, rng.integers(2, 12)))]
    return Model(
        term, params, [f"[{table}]" for table in sorted(looked_up - used_whole)], optimizer, None, steps
    )


@pytest.mark.filterwarnings("ignore:Every step updates all the rows")
@pytest.mark.parametrize("seed", range(20, 23))
def test_random_model(servers, seed):
    built(random_model, seed).train()


def sometimes_penalised():
    def loss(params, batch, penalise):
        return linear(params, batch) + (1e-3 * jnp.sum(params["table"] ** 2) if penalise else 0)

    steps = [(BATCHES[0], False), (BATCHES[1], True), (BATCHES[0], False), (make_batch(2, size=3), False)]
    return Model(loss, LINEAR.init, LINEAR.tables, steps=steps)


def test_a_later_trace_may_use_a_table_whole_or_have_another_shape(servers):
    model, losses, tables = built(sometimes_penalised), [], []
    with model.trainer() as trainer:
        for args in model.steps:
            losses.append(trainer.step(*args))
            tables.append(bool(trainer.plan.tables))
        model.check(trainer, losses)
        scores = trainer.apply(lambda params, ids: params["table"][ids] @ params["table"].T, np.array([4, 9]))
    assert tables == [True, False, True, True]
    table = np.asarray(model.expected["params"]["table"])
    assert_close(scores, table[[4, 9]] @ table.T)


def test_jax_arrays_and_torch_tensors_are_batches(servers):
    import torch

    first, second, third = BATCHES
    strided = torch.tensor(np.repeat(second["id"], 2))[::2]
    batches = [
        jax.tree.map(jnp.asarray, first),
        {"id": strided, "y": torch.tensor(second["y"], requires_grad=True)},
        jax.tree.map(torch.tensor, third),
    ]
    with LINEAR.trainer() as trainer:
        LINEAR.check(trainer, [trainer.step(batches[0]), *trainer.fit(batches[1:])])


def test_a_bad_id_is_named_and_changes_nothing(servers):
    messages = {
        ROWS: "id 4201 is past",
        2**32 + 3: "id 4294967299 is past",
        -(2**32): r"-4.29e\+09 .* 32 bits",
    }
    with LINEAR.trainer() as trainer:
        losses = []
        for batch, (bad, message) in zip(BATCHES, messages.items(), strict=True):
            with pytest.raises(IndexError, match=message) as raised:
                trainer.step(batch | {"id": np.append(batch["id"][1:], bad)})
            assert "params['table']" in str(raised.value)
            losses.append(trainer.step(batch))
        LINEAR.check(trainer, losses)


def test_aux_and_results_keep_their_values_while_training_goes_on(servers):
    def loss(params, batch, key):
        return linear(params, batch), {"w": params["w"], "key": key, "note": "text"}

    with ss.Trainer(loss, LINEAR.optimizer, LINEAR.init, has_aux=True) as trainer:
        start = trainer.apply(lambda params, _: params, BATCHES[0])
        losses, auxes = zip(*(trainer.step(batch, trainer.key()) for batch in BATCHES), strict=True)
        LINEAR.check(trainer, list(losses))
    assert_close((start, auxes[0]["w"]), (LINEAR.init, LINEAR.init["w"]))
    assert auxes[0]["note"] == "text"
    assert len({tuple(jax.random.key_data(aux["key"]).tolist()) for aux in auxes}) == len(BATCHES)


@pytest.mark.parametrize("servers", [0], indirect=True, ids=["alone"])
class TestInOneProcess:
    def test_compilations_are_few_however_many_ids_are_distinct(self, servers):
        compiled = []

        def listen(event, _, **__):
            compiled.append(event.endswith("backend_compile_duration"))

        with LINEAR.trainer() as trainer:
            jax.monitoring.register_event_duration_secs_listener(listen)
            try:
                for distinct in range(1, ROWS, 40):
                    trainer.step(make_batch(distinct, 2048, distinct))
            finally:
                jax.monitoring.unregister_event_duration_listener(listen)
        assert 2 <= sum(compiled) <= 10

    def test_implicit_promotion_may_be_forbidden(self, servers):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            LINEAR.train()


def test_a_tracing_error_names_the_users_function_and_arguments():
    def my_loss(params, batch, mode, epoch):
        return 0.0 if params["w"][0] + batch["y"][0] > epoch else 1.0

    with pytest.raises(jax.errors.TracerBoolConversionError) as raised:
        ss.transpile(my_loss, LINEAR.optimizer, LINEAR.init, BATCHES[0], "train", 3)
    for name in ("function my_loss at", "params['w']", "batch['y']", "args[1]"):
        assert name in str(raised.value)


def test_a_python_float_among_the_params_is_warned_of_unless_it_is_a_modules_setting():
    params = LINEAR.init | {"bias": 0.0, "dropout": eqx.nn.Dropout(0.5)}
    with pytest.warns(UserWarning, match=r"not trained: params\['bias'\]\. "):
        ss.transpile(linear, LINEAR.optimizer, params, BATCHES[0])
