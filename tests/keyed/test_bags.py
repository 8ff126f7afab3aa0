"""Bags of keys equal `torch.nn.EmbeddingBag` on the same start values, and their padding is never counted."""

import numpy as np
import optax
import pytest
import torch

import splitstep as ss
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.keyed.jax_model import init, look_up
from tests.keyed.reference import KEYS, Dictionary


def random_bags(seed, longest, weighted):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(longest, size=8)
    weights = rng.normal(size=lengths.sum()).astype(np.float32) if weighted else None
    return ss.Ragged(rng.choice(KEYS, lengths.sum()), lengths, weights)


def compare_with_embedding_bag(mode, weighted, folder=None):
    def pooled(params, bags):
        return bags.pool(look_up(params, bags.values), mode)

    def loss_fn(params, bags):
        return ((pooled(params, bags) - 1) ** 2).mean()

    def in_pytorch(bags):
        parts = np.searchsorted(KEYS, bags.values), bags.lengths.cumsum() - bags.lengths, bags.weights
        return layer(*(None if part is None else torch.tensor(part) for part in parts))

    dictionary = Dictionary(admit=2)
    with ss.Trainer(loss_fn, optax.sgd(0.5), init, keyed={"table": ss.Keyed(admit=2)}) as trainer:
        start = torch.tensor(np.asarray(trainer.apply(look_up, KEYS)))
        layer = torch.nn.EmbeddingBag.from_pretrained(start, freeze=False, mode=mode)
        optimizer = torch.optim.SGD(layer.parameters(), 0.5)
        for seed, longest in enumerate([6, 3, 1, 6]):  # One batch has no key at all.
            bags = random_bags(seed, longest, weighted)
            dictionary.train_on(bags.values)
            optimizer.zero_grad()
            (loss := ((in_pytorch(bags) - 1) ** 2).mean()).backward()
            layer.weight.grad[dictionary.lacks()] = 0
            optimizer.step()
            assert_close(trainer.step(ss.job().shard(bags)), loss.detach().numpy())
        expected = in_pytorch(bags).detach().numpy()
        assert_close(trainer.evaluate(pooled, [ss.job().shard(bags)]), expected)
        assert trainer.params()["table"].keys.tolist() == dictionary.stored
        assert trainer.stats()["keyed"] == {"['table']": dictionary.figures}
        if folder:
            trainer.save(folder)
            assert_close(np.asarray(ss.Reader(folder, like=trainer.params()).apply(pooled, bags)), expected)


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_in_one_process(mode, tmp_path):
    compare_with_embedding_bag(mode, False, tmp_path / "saved")


def test_with_weights_on_trainers_and_servers():
    run_cluster(lambda _: compare_with_embedding_bag("sum", True), 2, 2, seed=0)
