"""Tables in the models of Flax, Equinox and Haiku, and in random ones."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.libraries import import_nnx
from tests.transpiler.tables_support import Split, normal, random_term

IDS = np.array([[3, 9, 3], [0, -2, 7]], np.int32)
KEY = jax.random.key(0)


pytestmark = pytest.mark.usefixtures("float64")


def filled(init):
    """Random float64 params with the shapes that `init` gives, at no cost in compiling."""
    return jax.tree.map(lambda leaf: normal(*leaf.shape), jax.eval_shape(init))


class Tagger(nn.Module):
    tied: bool = False

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(20, 4, name="embed")
        hidden = nn.Dense(4)(embed(ids))
        return embed.attend(hidden) if self.tied else hidden


class Cell(nn.Module):
    @nn.compact
    def __call__(self, carry, ids):
        return jnp.tanh(carry + Tagger()(ids)), None


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, ids):
        cell = nn.scan(nn.remat(Cell), variable_broadcast="params", split_rngs={"params": False})
        return cell()(jnp.zeros((3, 4), jnp.float64), ids)[0]


@pytest.mark.parametrize("model", [Tagger(), nn.jit(Tagger)(), Recurrent()], ids=["plain", "jit", "scan"])
def test_linen(model):
    params = filled(lambda: model.init(KEY, IDS))
    (table,) = Split(lambda params, ids: jnp.sin(model.apply(params, ids)), params, IDS).check().tables
    assert table.endswith("['embed']['embedding']")


def test_linen_with_tied_weights():
    model = Tagger(tied=True)
    result = Split(model.apply, filled(lambda: model.init(KEY, IDS)), IDS).check()
    assert result.dense["['params']['embed']['embedding']"].startswith("looked up, but also used whole")


@pytest.mark.parametrize("transform", ["plain", "jit", "remat"])
def test_nnx(transform):
    nnx = import_nnx()
    transform = {"plain": lambda fn: fn, "jit": nnx.jit, "remat": nnx.remat}[transform]

    def build():
        return nnx.Sequential(nnx.Embed(20, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(1)))

    graph, _ = nnx.split(nnx.eval_shape(build))
    forward = transform(lambda model, ids: jnp.sin(model(ids)))
    params = filled(lambda: nnx.state(build()))
    (table,) = Split(lambda params, ids: forward(nnx.merge(graph, params), ids), params, IDS).check().tables
    assert "embedding" in table


def test_equinox():
    layers = [eqx.nn.Embedding(weight=jnp.asarray(normal(20, 4))), eqx.nn.Lambda(jax.nn.gelu)]
    loss = eqx.filter_jit(lambda model, ids: jax.vmap(jax.vmap(model))(ids))
    assert Split(loss, eqx.nn.Sequential(layers), IDS).check().tables == [".layers[0].weight"]
    past_the_end = Split(loss, eqx.nn.Sequential(layers), IDS + 20)
    assert past_the_end.ids()[0].max() == 29


@pytest.mark.parametrize(("style", "tables"), [("ARRAY_INDEX", ["['embed']['embeddings']"]), ("ONE_HOT", [])])
def test_haiku(style, tables):
    model = hk.transform(lambda ids: jnp.sin(hk.Linear(2)(hk.Embed(20, 4, lookup_style=style)(ids))))
    params = filled(lambda: model.init(KEY, IDS))
    assert Split(lambda params, ids: model.apply(params, None, ids), params, IDS).check().tables == tables


@pytest.mark.parametrize("seed", range(10))
def test_random_models(seed):
    rng = np.random.default_rng(seed)
    looked_up, used_whole = set(), set()
    loss = random_term(rng, 2, looked_up, used_whole)
    params = [normal(rng.integers(6, 40), *shape, seed=seed) for shape in [(), (3,), (2, 2)]]
    result = Split(loss, params, rng.integers(-6, 6, rng.integers(2, 7))).check()
    assert {table.leaf for table in result.lookups.tables} == looked_up - used_whole
    assert set(result.lookups.dense) == used_whole
