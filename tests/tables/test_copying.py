"""A copy of a store gives the same bits as the store, from then on."""

import dataclasses
import pickle

import numpy as np
import pytest

from splitstep._spec.arrays import ArraySpec, Rows
from splitstep._spec.keyed import Keyed, KeyedSpec
from splitstep._spec.layout import KeyedPartition
from splitstep._spec.model import Home, ModelSpec
from splitstep._tables import copying, lag
from splitstep._tables.keyed import access
from splitstep._tables.snapshots import LAST_STEPS
from splitstep._tables.store import Store
from splitstep._tables.updates import RowUpdate, Untouched
from tests.tables.reference import FLOATS, adagrad, adam, assert_same, momentum, store_of
from tests.tables.test_catch_up import ROWS, WIDTH, gradient, start

KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 300)


def copy_of(pieces, model, partitions):
    store = Store(model, partitions)
    for piece in pieces:
        pickled = pickle.dumps(piece)
        assert len(pickled) < copying.PIECE_BYTES + 1500 or piece.func is copying._begin
        copying.absorb(store, [pickle.loads(pickled)])
    return store


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(lag, "PERIOD", 8)
    monkeypatch.setattr(copying, "PIECE_BYTES", 700)


@pytest.mark.parametrize("copied_at", [0, 5, 19, 43])
def test_numbered_tables_and_dense_params(copied_at):
    rules = [adam(decay=0.1), adam(decay=0.1), momentum(), adagrad()]
    wide = np.random.default_rng(0).standard_normal((3, 2, 1000)).astype(FLOATS[0])
    others = [wide], [np.array(7, np.int32)], [np.zeros((0, 3), np.float32)]
    store, *numbers = store_of(*(start(program) for program, _ in rules), *others)

    def train(store, steps):
        for step in steps:
            updates = zip(rules, numbers, strict=False)
            store.update([RowUpdate(rule[0], own, rule[1](step), gradient(step)) for rule, own in updates])

    train(store, range(copied_at))
    store.snapshot(track=True)
    pieces = copying.pieces(store)
    train(store, range(copied_at, copied_at + 2))
    assert store.snapshot(track=True)[3].changed() is not None
    train(store, range(copied_at + 2, 70))
    copy = copy_of(pieces, store.model, store.partitions)
    assert all(snapshot.changed() is None for snapshot in copy.snapshot(track=True))
    train(copy, range(copied_at, 70))
    for number in store.partitions:
        assert_same(copy.read(number), store.read(number))
    ours, theirs = copy.snapshot(), store.snapshot()
    assert ours[0].lag.history is ours[1].lag.history
    for snapshot, expected in zip(ours[:3], theirs, strict=False):
        assert_same(snapshot.lag.history.steps, expected.lag.history.steps)
        for number in (*snapshot.numbers, LAST_STEPS):
            assert_same(snapshot.read(number), expected.read(number))


@pytest.mark.parametrize("copied_at", [0, 6, 21, 45])
@pytest.mark.parametrize("untouched", [Untouched.CATCH_UP, Untouched.SKIP])
@pytest.mark.parametrize("settings", [Keyed(), Keyed(admit=3, expire=30, padding=int(KEYS[0]))])
def test_keyed_tables(settings, untouched, copied_at):
    program, scalars = adam()
    table, *state = (ArraySpec(name, (ROWS, WIDTH), FLOATS[2]) for name in "tmv")
    model = ModelSpec("test", (table,), tuple(state), (Home(0, True),) * 2, frozenset())
    model = dataclasses.replace(model, keyed={0: settings})
    partitions = {number: KeyedPartition(array) for number, array in enumerate(model.arrays)}
    store, spec = Store(model, partitions), KeyedSpec(1, None, None, 0, "t", 0.0, 1.0, {"m": 0.0, "v": 0.0})
    access.clear(store, 0, spec.with_settings(settings), 0)

    def train(store, steps):
        for step in steps:
            rng = np.random.default_rng(step)
            keys, counts = np.unique(KEYS[(len(KEYS) * rng.random(30) ** 3).astype(int)], return_counts=True)
            values = rng.standard_normal((len(keys), WIDTH), np.float32)
            rows = access.admit(store, {0: Rows(keys, values, len(keys), counts.astype(np.uint32))})[0]
            store.update([RowUpdate(program, (0, 1, 2), scalars(step), rows, untouched)])
            access.end_step(store)

    def contents(store):
        rows = {number: (KEYS, np.empty((len(KEYS), WIDTH), np.float32)) for number in range(3)}
        access.gather(store, rows)
        keys = [store.keyed[0].snapshot(kind).read()[["key", "last_seen", "count"]] for kind in (False, True)]
        return [out.tobytes() for _, out in rows.values()], [k.tolist() for k in keys], store.keyed[0].counts

    train(store, range(copied_at))
    pieces, then = copying.pieces(store), contents(store)
    train(store, range(copied_at, 80))
    copy = copy_of(pieces, model, partitions)
    assert contents(copy) == then
    train(copy, range(copied_at, 80))
    assert contents(copy) == contents(store) != then
