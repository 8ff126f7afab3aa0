"""Rows that lag equal rows that make every step, and no way of reading, saving or splitting changes a bit."""

import numpy as np
import pytest

from splitstep._spec.arrays import Rows
from splitstep._spec.programs import GRADIENT, RowProgram, column, maximum, scalar, sqrt
from splitstep._tables import lag
from splitstep._tables.snapshots import LAST_STEPS
from splitstep._tables.untouched import zero_gradient_step
from splitstep._tables.updates import RowReduction, RowUpdate, Untouched
from tests.tables.reference import adagrad, adam, assert_same, dense, evaluate, momentum, store_of

ROWS, WIDTH = 120, 5
RULES = {
    "adam": adam(),
    "adamw": adam(decay=0.1),
    "nadam": adam(nesterov=True),
    "slow first moment": adam(b1=0.99),
    "no first moment": adam(b1=0.0),
    "fast second moment": adam(b2=0.95),
    "large eps": adam(eps=1e-3),
    "momentum": momentum(),
    "momentum with l2": momentum(l2=0.05),
}


@pytest.fixture
def short_period(monkeypatch):
    monkeypatch.setattr(lag, "PERIOD", 16)


def start(program):
    param = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)
    return [param, *(np.zeros_like(param) for _ in program.results[1:])]


def gradient(step):
    """Some rows are in most steps and some in almost none. Their sizes range from far below eps to 10."""
    rng = np.random.default_rng(step)
    ids = np.flatnonzero(rng.random(ROWS) < np.geomspace(0.9, 0.002, ROWS))
    sizes = np.logspace(-10, 1, WIDTH, dtype=np.float32)
    return Rows(ids, rng.standard_normal((len(ids), WIDTH), np.float32) * sizes)


def train(store, numbers, rule, steps, untouched=Untouched.CATCH_UP):
    for step in steps:
        store.update([RowUpdate(rule[0], numbers, rule[1](step), gradient(step), untouched)])


def lags(store):
    return [snapshot.lag for snapshot in store.snapshot()]


@pytest.mark.parametrize("period", [32, lag.PERIOD])
@pytest.mark.parametrize("name", RULES)
def test_it_is_as_near_float64_as_a_sweep_is(name, period, monkeypatch):
    monkeypatch.setattr(lag, "PERIOD", period)
    program, scalars = rule = RULES[name]
    store, lagging, swept = store_of(start(program), start(program))
    exact = start(program)
    for step in range(500):
        exact = evaluate(program, exact, scalars(step), dense(gradient(step), exact[0]), np.float64)
    train(store, lagging, rule, range(500))
    train(store, swept, rule, range(500), Untouched.SWEEP)
    history = lags(store)[0].history
    # With b2 = 0.95 the series cannot follow the early bias correction, and the history begins anew once.
    assert history.first + len(history.steps) > (400 if name == "fast second moment" else 499)
    assert len(history.steps) < 3 * period
    for ours, theirs, expected in zip(lagging, swept, exact, strict=True):
        error, allowed = (np.abs(store.read(number) - expected).max(axis=0) for number in (ours, theirs))
        assert (error <= 2 * allowed + 2e-7 * np.abs(expected).max(axis=0)).all()


@pytest.mark.parametrize("name", ["adamw", "momentum with l2"])
def test_reading_resuming_and_partitioning_change_no_bit(name, short_period):
    program, scalars = rule = RULES[name]
    plain, numbers = store_of(start(program))
    train(plain, numbers, rule, range(130))

    store, _ = store_of(start(program))
    for step in range(75):
        train(store, numbers, rule, [step])
        ids, out = gradient(step + 1).ids, np.empty_like(gradient(step + 1).values)
        store.gather({0: (ids, out)})
        assert_same(out, store.array(0)[ids])
        assert_same(store.read(1, slice(7, 30)), store.read(1)[7:30])
        (total,) = store.reduce([RowReduction(RowProgram.of(column(0)), (0,), [], None, all_rows=True)])
        assert total == pytest.approx(store.read(0).sum(dtype=np.float64), rel=1e-12)
    (saved,) = store.snapshot()
    raw, last_steps = [saved.read(number) for number in numbers], saved.read(LAST_STEPS)
    assert_same(lag.caught_up(saved.lag.history.replay(), raw, last_steps), store.read(0))

    for index, age in enumerate([0, 10_000_000, 2**32 - 96]):  # The last one's steps overflow 32 bits.
        part, _ = store_of([array[index::3] for array in raw])
        history = saved.lag.history._replace(first=saved.lag.history.first + age)
        part.restore_lags([(numbers, history, last_steps[index::3] + np.uint32(age))])
        for step in range(75, 130):
            whole = gradient(step)
            own = whole.ids % 3 == index
            part.update(
                [RowUpdate(program, numbers, scalars(step), Rows(whole.ids[own] // 3, whole.values[own]))]
            )
        for number in numbers:
            assert_same(part.read(number), plain.read(number)[index::3])


def test_tables_share_a_history_until_their_steps_differ(short_period):
    program, scalars = RULES["adam"]
    store, *tables = store_of(*[start(program)] * 3)
    alone = [store_of(start(program)) for _ in tables]
    for step in range(70):
        if step == 20:
            assert len({id(saved.history) for saved in lags(store)}) == 1
        own = [scalars(step), scalars(step + (step > 30)), None if step == 20 else scalars(step)]
        store.update(
            [RowUpdate(program, n, s, gradient(step)) for n, s in zip(tables, own, strict=True) if s]
        )
        for (other, numbers), given in zip(alone, own, strict=True):
            other.update([RowUpdate(program, numbers, given, gradient(step))] if given else [])
    for numbers, (other, _) in zip(tables, alone, strict=True):
        assert_same(store.read(numbers[0]), other.read(0))


def test_a_table_may_be_used_in_any_way_between_steps(short_period):
    store, *both = store_of(*[start(adam()[0])] * 2)
    rng, ones = np.random.default_rng(0), np.ones((ROWS, WIDTH), np.float32)
    for step in range(400):
        kind = rng.integers(40)
        program, scalars = adam(eps=1e-3 if kind == 0 else 1e-8, b2=0.5 if kind == 1 else 0.999)
        for numbers, way in zip(both, (Untouched.CATCH_UP, Untouched.SWEEP), strict=True):
            given = {2: ones, 3: None}.get(kind, gradient(step))
            store.update(
                [RowUpdate(program, numbers, scalars(step), given, Untouched.SKIP if kind == 4 else way)]
            )
            if kind == 5:
                store.writable(numbers[1])[::2] = 0
            elif kind == 6:
                store.replace(numbers[0], store.array(numbers[0]) / 2)
            elif kind == 7:
                store.scatter({numbers[0]: (np.array([100, 3]), ones[:2])})
        np.testing.assert_allclose(store.read(0), store.read(1), rtol=1e-5, atol=1e-5)


def test_rows_that_are_added_start_from_now(short_period):
    rule = RULES["adamw"]
    store, *both = store_of(*[start(rule[0])] * 2)
    memory = {number: np.ones((3 * ROWS, WIDTH), np.float32) for number in both[0] + both[1]}
    for number, array in memory.items():
        array[:ROWS] = store.read(number)
    for numbers in both:
        store.renew({number: memory[number][:ROWS] for number in numbers}, 3 * ROWS)
    for step in range(ROWS):
        for numbers, way in zip(both, (Untouched.CATCH_UP, Untouched.SWEEP), strict=True):
            store.extend({number: memory[number][: ROWS + 2 * step] for number in numbers})
            train(store, numbers, rule, [step], way)
    np.testing.assert_allclose(store.read(0), store.read(1), rtol=1e-5, atol=1e-5)


def test_a_step_that_is_not_finite_reaches_every_row():
    trace = 0.9 * column(1) + GRADIENT * scalar(0)  # As under clipping by a norm that is NaN.
    program = RowProgram.of(column(0) - trace, trace)
    store, numbers = store_of(start(program))
    for step, factor in enumerate([1.0, 1.0, np.nan]):
        store.update([RowUpdate(program, numbers, [factor], gradient(step))])
    assert np.isnan(store.read(0)).all()


def test_which_rules_can_be_caught_up():
    m, v = 0.9 * column(1) + GRADIENT, 0.99 * column(2) + GRADIENT * GRADIENT
    l2 = GRADIENT + 0.1 * column(0)
    swept = [
        RowProgram.of(column(0) - m / (sqrt(maximum(v, column(2))) + 1e-8), m, v),
        RowProgram.of(column(0) - m / sqrt(v), m, v),
        RowProgram.of(column(0) - l2 / (sqrt(column(1) + l2 * l2) + 1e-8), column(1) + l2 * l2),
        RowProgram.of(column(0) - GRADIENT + 1),
    ]

    def way(program, dtype="float32"):
        return zero_gradient_step(program, [dtype] * len(program.results)).untouched

    assert way(adagrad()[0]) is way(adagrad()[0], "float16") is Untouched.SKIP
    assert way(momentum()[0], "float64") is Untouched.CATCH_UP
    assert {*map(way, swept), way(adam()[0], "float16"), way(adam()[0], "float64")} == {Untouched.SWEEP}
