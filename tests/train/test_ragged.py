"""Bags equal `torch.nn.EmbeddingBag`, and their padding changes nothing and takes few shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pytest
import torch

import splitstep as ss
from splitstep._cluster.batches import split_batch
from splitstep._jax.transpiler.calls import flatten_call
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.transpiler.tables_support import quick_jit

LISTS = [[3, 1, 3], [], [7], [], [0, 2], []]
TABLE = np.random.default_rng(0).integers(3, size=(20, 4)).astype(np.float32)  # With ties for "max".


def as_lists(bags):
    return [part.tolist() for part in np.split(bags.values, np.cumsum(bags.lengths))[:-1]]


def random_bags(rng, count, longest=6, weighted=False):
    lengths = rng.integers(longest, size=count)
    weights = rng.normal(size=lengths.sum()).astype(np.float32) if weighted else None
    return ss.Ragged(rng.integers(len(TABLE), size=lengths.sum()), lengths, weights)


@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
def test_training_equals_embedding_bag(mode, weighted):
    rng = np.random.default_rng(1)
    batches = [random_bags(rng, 8, longest, weighted) for longest in (6, 3, 1, 6)]  # One has no value at all.
    layer = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(TABLE), freeze=False, mode=mode)
    optimizer, expected = torch.optim.SGD(layer.parameters(), 0.5), []
    for bags in batches:
        optimizer.zero_grad()
        offsets, weights = bags.lengths.cumsum() - bags.lengths, bags.weights
        pooled = layer(
            torch.tensor(bags.values), torch.tensor(offsets), torch.tensor(weights) if weighted else None
        )
        (loss := ((pooled - 1) ** 2).mean()).backward()
        optimizer.step()
        expected.append(loss.item())

    def loss_fn(table, bags):
        return ((bags.pool(table[bags.values], mode) - 1) ** 2).mean()

    def train(job):
        with ss.Trainer(loss_fn, optax.sgd(0.5), TABLE, tables=["*"]) as trainer:
            return trainer.fit(map(job.shard, batches)), trainer.params()

    losses, table = run_cluster(train, *((2, 1) if weighted else (1, 0)))[0]
    assert_close((losses, np.asarray(table)), (np.float32(expected), layer.weight.detach().numpy()))


def test_padding_touches_no_row():
    def loss_fn(table, bags):
        return bags.pool(table[bags.values + 1]).sum()

    with ss.Trainer(loss_fn, optax.sgd(1.0, momentum=0.5), np.zeros(20, np.float32), lazy=True) as trainer:
        trainer.fit(map(ss.Ragged.from_lists, [[[-1, 0]], [[5]], [[]]]))
        assert np.asarray(trainer.params()).tolist() == [-1, -1, 0, 0, 0, 0, -1] + [0] * 13


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: table[ids],
        lambda table, ids: jnp.take(table, ids * 7 % 20, axis=0),
        lambda table, ids: (2 * table)[jnp.arange(20)[::-1][ids], 1:3],
        lambda table, ids: jax.vmap(lambda one: table[one])(ids),
        lambda table, ids: jax.lax.map(jax.checkpoint(lambda one: table[one]), ids),
        lambda table, ids: table.T[:, ids],
    ],
)
def test_look_ups_read_zeros_for_padding(look_up):
    def penalty(table, bags):
        return (look_up(table, bags.values) ** 2).sum()

    bags = ss.Ragged.from_lists(LISTS)
    loss, gradient = quick_jit(jax.value_and_grad(penalty))(TABLE, bags)
    with ss.Trainer(penalty, optax.sgd(1.0), TABLE) as trainer:
        assert trainer.step(bags) == loss
        assert_close(trainer.params(), TABLE - gradient)


def test_verify_finds_a_mean_that_counts_the_padding():
    def verify(penalty):
        def loss_fn(table, bags):
            return bags.pool(rows := table[bags.values]).mean() + penalty(rows**2)

        bags = ss.Ragged.from_lists(LISTS)
        run_cluster(lambda _: ss.Trainer(loss_fn, optax.sgd(1.0), TABLE).step(bags), verify=1)

    verify(jnp.sum)
    with pytest.raises(RuntimeError, match="differs from the plain loop"):
        verify(jnp.mean)


def test_evaluate_joins_bags_without_their_padding():
    trainer = ss.Trainer(lambda table, _: table.sum(), optax.sgd(1.0), TABLE)
    batches = map(ss.Ragged.from_lists, [LISTS[:3], LISTS[3:]])
    assert as_lists(trainer.evaluate(lambda _, bags: {"bags": bags}, batches)["bags"]) == LISTS


def test_a_thousand_batches_take_a_handful_of_shapes():
    rng, one, many = np.random.default_rng(2), set(), set()
    for _ in range(1000):
        one.add(flatten_call(random_bags(rng, 64, rng.integers(2, 100)), ()).signature)
        many.add(
            flatten_call([random_bags(rng, 256, longest) for longest in (2, 3, 5, 9, 17, 33)], ()).signature
        )
    assert len(one) <= 5 and len(many) <= 8


def test_bags_are_split_between_bags():
    bags = ss.Ragged.from_lists(LISTS, [[value / 2 for value in bag] for bag in LISTS])
    for count in (1, 4, 9):
        parts = [
            split_batch({"bags": bags, "y": np.arange(6)}, index, count)["bags"] for index in range(count)
        ]
        assert [bag for part in parts for bag in as_lists(part)] == LISTS
        assert all((part.weights == part.values / 2).all() for part in parts)
    assert as_lists(bags[np.array([4, 0, -1])]) == [[0, 2], [3, 1, 3], []]


@pytest.mark.parametrize(
    ("array", "lists"),
    [
        (pa.array(LISTS), LISTS),
        (pa.array(LISTS, pa.large_list(pa.uint8()))[2:], LISTS[2:]),
        (pa.chunked_array([LISTS[:1], [None, [4]]]), [LISTS[0], [], [4]]),
        (pa.array([[1, 2], None], pa.list_(pa.int32(), 2)), [[1, 2], []]),
        (pa.array([[], []]), [[], []]),
    ],
)
def test_from_arrow(array, lists):
    bags = ss.Ragged.from_arrow(array)
    assert as_lists(bags) == lists and bags.values.dtype.kind in "iu"


def test_from_lists_keeps_every_bit():
    assert as_lists(ss.Ragged.from_lists([[1, 2**63 + 1], None])) == [[1, 2**63 + 1], []]
    assert ss.Ragged.from_lists([[], []]).values.dtype == np.int64


def test_pool_hides_no_nan_and_adds_in_float32():
    bags = ss.Ragged(np.zeros(1002, int), [2, 1000])
    assert np.isnan(jax.jit(lambda rows: bags.pool(rows, "max"))(np.r_[1, np.nan, np.ones(1000)])[0])
    assert jax.jit(bags.pool)(jnp.ones(1002, jnp.bfloat16)).tolist() == [2, 1000]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ss.Ragged([1, 2, 3], [0, 1, 3]), "add up to 4.*offsets"),
        (lambda: ss.Ragged([1], [2, -1]), "at least 0"),
        (lambda: ss.Ragged([1], [1], [1.0, 2.0]), r"weights must have the shape \(1,\)"),
        (lambda: ss.Ragged.from_lists([[1], []], [[], [1.0]]), "as long as its bag"),
        (lambda: ss.Ragged.from_lists([[1], np.nan]), "bag 1 is nan"),
        (lambda: ss.Ragged.from_arrow(pa.array([1])), "lists, not int64"),
        (lambda: ss.Ragged.from_arrow(pa.array([[1, None]])), "1 of the values .* null"),
        (lambda: ss.Ragged([1], [1], [1.0]).pool(TABLE[:1], "mean"), 'pooled by "sum"'),
        (lambda: ss.Ragged([1], [1]).pool(TABLE), "a row for each of the 1 values"),
        (lambda: ss.Ragged([1], [1]).pool(TABLE[:1], "min"), "not 'min'"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
