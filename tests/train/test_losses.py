"""What a Trainer makes of a loss's draws, state and batches, and of first-day mistakes in them."""

import collections
import inspect
import types
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pandas as pd
import pytest

import splitstep as ss
from splitstep._jax.forward_backward import ForwardBackward
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.libraries import import_nnx

IDS = np.arange(4)
PARAMS = {"table": np.ones((50, 4), np.float32), "w": np.ones(4, np.float32)}
SGD = optax.sgd(0.1)


def loss_fn(params, ids):
    return ((params["table"][ids] @ params["w"]) ** 2).mean()


def test_trainers_draw_their_own_dropout_masks_and_verify_agrees(capsys):
    nnx = import_nnx()
    model = nnx.Sequential(nnx.Embed(100, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def dropping(params, rest, ids):
        model = nnx.merge(graph, params, rest, copy=True)
        out = model(ids)
        return (out**2).mean(), (nnx.split(model, nnx.Param, ...)[2], out == 0)

    def script(job):
        with ss.Trainer(dropping, SGD, params, state=rest, has_aux=True) as trainer:
            return np.array([trainer.step(IDS + job.index)[1] for _ in range(2)])

    first, second = run_cluster(script, 2, verify=2)
    assert "after 2 steps" in capsys.readouterr().out
    assert 0.4 < np.mean(first == second) < 0.6 and 0.4 < np.mean(second[0] == second[1]) < 0.6
    np.testing.assert_array_equal(first[0], jax.jit(dropping)(params, rest, IDS)[1][1])


def test_state_that_never_changes_is_neither_sent_nor_copied(monkeypatch):
    state, finish, results = (
        {"frozen": np.ones((50_000, 4), np.float32), "step": 0},
        ForwardBackward.finish,
        [],
    )
    monkeypatch.setattr(ForwardBackward, "finish", lambda *args: results.append(finish(*args)) or results[-1])

    def frozen(w, state, ids):
        return (state["frozen"][ids] @ w).mean(), state | {"step": state["step"] + 1}

    with ss.Trainer(frozen, SGD, PARAMS["w"], state=state) as trainer:
        trainer.step(IDS)
        (resident,) = [array for array in jax.live_arrays() if array.shape == (50_000, 4)]
        trainer.step(IDS)
        assert [array is resident for array in jax.live_arrays() if array.shape == (50_000, 4)] == [True]
        assert_close(jax.device_get(trainer.state()), state | {"step": np.array(2, np.int32)})
    assert [list(result.state) for result, *_ in results] == [[1], [1]]


def normalised_rows(updates, params):
    return jax.tree.map(lambda g: -0.1 * g / jnp.linalg.norm(g, axis=-1, keepdims=True), updates)


@pytest.mark.parametrize("optimizer", [optax.adam(0.1, eps=0.0), optax.stateless(normalised_rows)])
def test_debug_nans_raises_only_for_the_users_own_nan(optimizer):
    def cosine(table, batch):
        rows = table[batch["ids"]]
        return (rows[:, 0] / jnp.linalg.norm(rows, axis=-1) / batch["scale"]).sum()

    batch = {"ids": np.array([3, 3, 3, 7]), "scale": np.ones(4, np.float32)}
    with jax.debug_nans(), ss.Trainer(cosine, optimizer, PARAMS["table"], lazy=True) as trainer:
        assert np.isfinite([trainer.step(batch) for _ in range(2)]).all()
        with pytest.raises(FloatingPointError):
            trainer.step(batch | {"scale": np.full(4, np.nan, np.float32)})
        assert np.isfinite(trainer.params()).all()


def test_the_default_generator_may_change_between_trainers():
    def init(key):
        return {"table": jax.random.normal(key, (50, 4)), "w": jnp.ones(4)}

    for generator in ("threefry2x32", "rbg", "threefry2x32"):
        with jax.default_prng_impl(generator), ss.Trainer(loss_fn, SGD, init, seed=3) as trainer:
            assert_close(trainer.params(), jax.jit(init)(jax.random.key(3)))
            assert trainer.key().dtype == jax.random.key(0).dtype


def test_a_loss_that_uses_no_param_warns_once():
    with pytest.warns(UserWarning, match="no gradient reaches any param") as caught:
        ss.Trainer(lambda _, ids: loss_fn(jax.tree.map(jnp.asarray, PARAMS), ids), SGD, PARAMS).fit(
            [IDS, IDS[:2]]
        )
    assert [warning.filename for warning in caught] == [__file__]


def test_a_static_value_in_the_state_may_not_change():
    trainer = ss.Trainer(lambda params, _, ids: (loss_fn(params, ids), ["hot"]), SGD, PARAMS, state=["warm"])
    with pytest.raises(TypeError, match=r"changed state\[0\] from 'warm' to 'hot'"):
        trainer.step(IDS)


def test_any_mapping_is_a_batch_and_a_data_frame_is_one_array():
    frame = pd.DataFrame({"ids": IDS, "other": IDS})
    with ss.Trainer(lambda params, batch: loss_fn(params, batch["ids"]), optax.sgd(0.0), PARAMS) as trainer:
        for batch in (collections.UserDict(ids=IDS), types.MappingProxyType({"ids": IDS}), dict(frame)):
            assert trainer.step(batch) == 16
        for bad in (frame, frame.assign(name="text")):
            with pytest.raises(TypeError, match=r"batch .*dict\(frame\)"):
                trainer.step(bad)
        np.testing.assert_array_equal(trainer.apply(lambda _, matrix: matrix[:, 0], frame), IDS)


def test_a_graph_is_a_batch_if_its_weight_is_known():
    def graph_loss(params, graph):
        graph = graph._replace(nodes=params["table"][graph.nodes])
        nodes = jraph.GraphConvolution(lambda nodes: nodes * params["w"])(graph).nodes
        return (nodes**2).sum()

    graph = jraph.GraphsTuple(
        IDS, None, np.array([1, 2, 3]), np.array([0, 0, 2]), None, np.array([4]), np.array([3])
    )
    gradients = jax.jit(jax.grad(graph_loss))(PARAMS, graph)
    for options in ({"combine": "sum"}, {"weight": lambda graph: len(graph.n_node)}):
        with ss.Trainer(graph_loss, SGD, PARAMS, tables=["table"], **options) as trainer:
            trainer.step(graph)
            assert_close(trainer.params(), jax.tree.map(lambda p, g: p - 0.1 * g, PARAMS, gradients))
    with pytest.raises(ValueError, match=r"batch.nodes has 4.*pass weight="):
        ss.Trainer(graph_loss, SGD, PARAMS).step(graph)
    with pytest.raises(ValueError, match="one leading size"):
        ss.job().shard(graph)


LARGE = nn.Embed(2**20, 4, embedding_init=nn.initializers.zeros)


def tied(params, ids):
    rows = LARGE.apply(params, ids)
    return LARGE.apply(params, rows, method="attend").mean()


TIED_AT = f"test_losses.py:{inspect.getsourcelines(tied)[1] + 2}"


def test_a_large_table_that_turns_dense_names_the_users_line():
    def plan(loss, **options):
        return ss.transpile(loss, SGD, lambda key: LARGE.init(key, IDS), IDS, **options)

    with pytest.warns(UserWarning, match=rf"\['embedding'\] \(16.8 MB\) is no table.*{TIED_AT}"):
        plan(tied)
    with pytest.raises(ValueError, match=rf"tables lists .*\['embedding'\], which is no table.*{TIED_AT}"):
        plan(tied, tables=["params/embedding"])
    with warnings.catch_warnings(action="error", category=UserWarning):
        plan(tied, tables=[])
        plan(lambda params, _: LARGE.apply(params, jnp.ones(4), method="attend").sum())  # Never looked up.
        plan(lambda params, ids: LARGE.apply(params, ids).sum(), tables=["*"])


def test_a_large_state_that_changes_warns():
    def counting(params, counts, ids):
        return loss_fn(params, ids), counts.at[ids].add(1)

    with pytest.warns(UserWarning, match=r"changes state \(16.8 MB\)"):
        ss.transpile(counting, SGD, PARAMS, IDS, state=np.zeros(2**22, np.int32))
