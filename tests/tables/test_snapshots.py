"""A snapshot holds exactly one step, whatever the store does next."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from splitstep._tables import lag
from splitstep._tables.snapshots import LAST_STEPS
from splitstep._tables.updates import Untouched
from tests.tables.reference import adagrad, adam, assert_same, store_of
from tests.tables.test_catch_up import ROWS, WIDTH, gradient, start, train


def contents(snapshot):
    return [snapshot.read(number) for number in (*snapshot.numbers, *[LAST_STEPS] * bool(snapshot.lag))]


@pytest.mark.parametrize("rule", [adam(), adagrad()])
def test_snapshots_and_their_changes_under_any_writes(rule, monkeypatch):
    monkeypatch.setattr(lag, "PERIOD", 4)
    store, numbers = store_of(start(rule[0]))
    rng, taken, partial = np.random.default_rng(0), [], 0
    for step in range(300):
        kind = rng.integers(50)
        train(store, numbers, rule, [step], Untouched.SWEEP if kind == 0 else Untouched.CATCH_UP)
        if kind == 1:
            store.writable(0)[...] += 1
        elif kind == 2:
            store.replace(0, store.array(0) + 1)
        elif kind == 3:
            store.scatter({1: (np.array([ROWS - 1]), np.ones((1, WIDTH), np.float32))})
        elif kind < 8:
            assert store.snapshot()[0].changed() is None
        elif kind < 20:
            (snapshot,) = store.snapshot(track=True)
            now = contents(snapshot)
            if (changed := snapshot.changed()) is not None:
                partial += len(changed) < ROWS
                for number, before, after in zip((*numbers, LAST_STEPS), taken[-1][1], now, strict=False):
                    patched = before.copy()
                    patched[changed] = snapshot.read(number, changed)
                    assert_same(patched, after)
            taken.append((snapshot, now))
    assert partial > 20
    for snapshot, expected in taken:
        for found, values in zip(contents(snapshot), expected, strict=True):
            assert_same(found, values)
        assert_same(snapshot.read(0, slice(5, 50)), expected[0][5:50])
        assert_same(snapshot.read(0, np.array([90, 2])), expected[0][[90, 2]])


def test_threads_read_while_the_store_trains():
    rule = adam()
    store, numbers = store_of(start(rule[0]))
    with ThreadPoolExecutor(2) as threads:
        for first in range(0, 200, 20):
            (snapshot,) = store.snapshot()
            expected = snapshot.read(0)
            reads = [threads.submit(snapshot.read, 0) for _ in range(100)]
            train(store, numbers, rule, range(first, first + 19))
            train(store, numbers, rule, [first + 19], Untouched.SWEEP)
            assert all(np.array_equal(read.result(), expected) for read in reads)


def test_only_rows_that_change_are_copied_and_only_while_it_is_open():
    store, numbers = store_of(start(adagrad()[0]))
    (snapshot,) = store.snapshot()
    train(store, numbers, adagrad(), range(3))
    assert snapshot._copied == len({row for step in range(3) for row in gradient(step).ids})
    snapshot.close()
    store.snapshot()
    train(store, numbers, adagrad(), [3])
    assert not store._tables[0].snapshots


def test_an_array_that_jax_updates_in_place():
    import jax

    store, _ = store_of([np.zeros((), np.float32)])
    increment = jax.jit(lambda x: x + 1, donate_argnums=0)
    snapshots = []
    for _ in range(3):
        store.replace(0, increment(store.array(0)))
        snapshots += store.snapshot()
    assert [snapshot.read(0).tolist() for snapshot in snapshots] == [[1], [2], [3]]
