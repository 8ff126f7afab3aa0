"""The manual's recipe for Keras gives the numbers of Keras's own training."""

import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.jobs import ROOT
from tests.test_docs import code_of


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("KERAS_BACKEND", "jax")
        exec(code_of(ROOT / "docs/keras.md"), names := {})
    return names


def test_the_recipe_equals_train_on_batch(recipe):
    model, batch, start = recipe["model"], recipe["batch"], recipe["params"] | recipe["state"]
    assert recipe["trainer"].plan.tables == ["['model/item/embeddings']"]
    for variable in model.variables:
        variable.assign(np.array(start[variable.path]))
    model.compile(recipe["keras"].optimizers.SGD(0.1), "mse")
    variables = recipe["trainable"] + recipe["others"]
    for _ in range(5):
        model.train_on_batch(batch["ids"], batch["label"][:, None])
    assert_close(recipe["trained"], {variable.path: variable.value for variable in variables})


def test_trainers_draw_their_own_masks_from_a_seed_state(recipe):
    layer = recipe["keras"].layers.Dropout(0.5, seed=1)
    layer.build((None,))

    def loss_fn(params, seeds, ones):
        out, seeds = layer.stateless_call([], seeds, ones * params, training=True)
        return out.mean(), (seeds, out == 0)

    def script(job):
        seeds = [variable.value for variable in layer.non_trainable_variables]
        with ss.Trainer(loss_fn, optax.sgd(0.1), np.float32(1), state=seeds, has_aux=True) as trainer:
            return np.asarray(trainer.step(np.full(1000, 1 + job.index, np.float32))[1])

    first, second = run_cluster(script, 2)
    assert 0.4 < np.mean(first == second) < 0.6


def test_an_embedding_takes_64_bit_keys(recipe):
    keys, path = np.array([[-(2**63), 2**32, 2**33], [2**33, 0, -1]]), "model/item/embeddings"
    options = {"state": recipe["state"], "keyed": [path]}
    with ss.Trainer(recipe["loss_fn"], optax.sgd(0.1), recipe["params"], **options) as trainer:
        trainer.step({"ids": keys, "label": np.ones(2)})
        assert trainer.params()[path].keys.tolist() == np.unique(keys).tolist()


def test_a_model_as_init_is_pointed_to_the_recipe(recipe):
    with pytest.raises(TypeError, match=r"Keras model.*docs/keras\.md"):
        ss.Trainer(recipe["loss_fn"], optax.sgd(0.1), recipe["model"])
