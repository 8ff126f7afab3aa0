"""Random calls of the kernels, each compared with NumPy. `python -m tests.tables.fuzz SECONDS` goes on."""

import contextlib
import itertools
import sys
import time

import numpy as np

from splitstep._spec import programs
from splitstep._spec.arrays import Rows
from splitstep._tables import _native
from splitstep._tables.updates import RowReduction, RowUpdate, Untouched
from tests.tables.reference import FLOATS, adam, assert_same, dense, evaluate, narrowed, store_of


def pick(rng, options):
    return options[rng.integers(len(options))]


def some_shape(rng):
    """Widths fall on both sides of a vector's, a tile's and a span's end. A few need several threads."""
    row = pick(rng, [(), (0,), (1,), (3,), (15,), (16,), (17,), (32,), (2, 33), (511,), (513,), (1030,)])
    most = pick(rng, [2, 50, 2000, 2000, 2000, 2000, 2000, 200_000]) // max(1, np.prod(row, dtype=int)) + 3
    return int(rng.integers(1, min(most, 20_000))), *row


def some_floats(rng, shape, dtype):
    values = rng.standard_normal(shape, np.float32)
    if values.size and rng.random() < 0.3:
        values.flat[rng.integers(values.size, size=6)] = 0.0, -0.0, np.inf, -np.inf, np.nan, 1e-6
    return values.astype(dtype)


def some_ids(rng, rows, distinct=True):
    ids = rng.choice(rows, rng.integers(rows + 1), replace=not distinct)
    return (np.sort(ids) if rng.random() < 0.5 else ids).astype(pick(rng, [np.int32, np.int64]))


def some_program(rng, columns, results):
    pool = [programs.GRADIENT, *map(programs.column, range(columns)), *map(programs.scalar, range(2))]
    pool += map(programs.constant, (0, 1, rng.normal()))
    for _ in range(rng.integers(20)):
        op, operands = pick(rng, list(programs.OPERATIONS.items()))
        pool.append(programs.apply(op, *(pick(rng, pool) for _ in range(operands))))
    return programs.RowProgram.of(*(pick(rng, pool[-6:] + pool[:3]) for _ in range(results)))


def row_programs(rng):
    shape, count = some_shape(rng), int(rng.integers(1, 4))
    dtypes = (
        [pick(rng, FLOATS) for _ in range(count + 1)] if rng.random() < 0.5 else [FLOATS[2]] * (count + 1)
    )
    columns = [some_floats(rng, shape, dtype) for dtype in dtypes[1:]]
    store, numbers = store_of(columns)
    ids, scalars, sweeps = some_ids(rng, shape[0]), rng.normal(size=2).tolist(), bool(rng.integers(2))
    rows = Rows(ids, some_floats(rng, (len(ids), *shape[1:]), dtypes[0]))
    gradient = pick(rng, [rows, rows, None, some_floats(rng, shape, dtypes[0])])
    if gradient is None:
        ids, dtypes[0] = ids[:0], dtypes[1]
    chosen = slice(None) if sweeps or isinstance(gradient, np.ndarray) else ids

    def expected(program, used):
        wide = np.float64 if np.float64 in dtypes[: 1 + used] else np.float32
        return evaluate(program, columns, scalars, dense(gradient, columns[0]), wide)

    program, op = some_program(rng, count, 1), pick(rng, ["sum", "max"])
    (total,) = store.reduce([RowReduction(program, numbers, scalars, gradient, op, sweeps)])
    values = expected(program, count)[0][chosen].astype(np.float64)
    with np.errstate(all="ignore"):
        error = 1e-12 * np.abs(values[np.isfinite(values)]).sum()
        np.testing.assert_allclose(
            total, values.sum() if op == "sum" else values.max(initial=-np.inf), 0, error
        )

    program = some_program(rng, count, count)
    store.update(
        [RowUpdate(program, numbers, scalars, gradient, Untouched.SWEEP if sweeps else Untouched.SKIP)]
    )
    for number, old, new in zip(numbers, columns, expected(program, count), strict=True):
        wanted = old.copy()
        wanted[chosen] = narrowed(new, old.dtype)[chosen]
        assert_same(store.read(number), wanted)
    return [np.array(total), *map(store.read, numbers)]


def catch_up(rng):
    shape = some_shape(rng)
    program, scalars = adam(pick(rng, [0, 0.5, 0.9]), decay=pick(rng, [0, 0.1]))
    columns = [rng.standard_normal(shape, np.float32), *np.zeros((2, *shape), np.float32)]
    store, lagging, swept = store_of(columns, columns)
    for step in range(rng.integers(1, 8)):
        ids = some_ids(rng, shape[0])
        rows = Rows(ids, rng.standard_normal((len(ids), *shape[1:]), np.float32))
        ways = (lagging, Untouched.CATCH_UP), (swept, Untouched.SWEEP)
        store.update([RowUpdate(program, numbers, scalars(step), rows, way) for numbers, way in ways])
    ids = some_ids(rng, shape[0], distinct=False)
    found = {number: (ids, np.empty((len(ids), *shape[1:]), np.float32)) for number in lagging}
    store.gather(found)
    for number, other in zip(lagging, swept, strict=True):
        assert_same(found[number][1], store.read(number)[ids])
        np.testing.assert_allclose(store.read(number), store.read(other), rtol=2e-6, atol=1e-7)
    return list(map(store.read, lagging))


def moves(rng):
    shape, dtype = some_shape(rng), pick(rng, [*FLOATS, np.bool_, np.int8, np.int64, np.complex64])
    array, ids = rng.integers(100, size=shape).astype(dtype), some_ids(rng, shape[0], distinct=False)
    out = np.empty_like(array[ids])
    _native.gather(((array, ids, out),))
    np.testing.assert_array_equal(out, array[ids])
    ids, expected = some_ids(rng, shape[0]), array.copy()
    expected[ids] = values = array[::-1][: len(ids)].copy()[::-1]
    _native.scatter(((array, ids, values),))
    np.testing.assert_array_equal(array, expected)
    return []


def sums(rng):
    shape, dtype, out_dtype = some_shape(rng), pick(rng, FLOATS), pick(rng, FLOATS)
    wide = np.float64 if dtype == np.float64 else np.float32
    terms = []
    for scale in rng.normal(size=rng.integers(1, 4)).tolist():
        ids = some_ids(rng, shape[0], distinct=False)
        terms.append((scale, ids, some_floats(rng, (len(ids), *shape[1:]), dtype)))
    outs, merged_ids = np.ones((3, *shape), out_dtype), np.empty(shape[0], np.int64)
    expected = np.zeros((3, *shape), wide)
    wholes = [(scale, some_floats(rng, shape, dtype)) for scale, _, _ in terms]
    with np.errstate(all="ignore"):
        np.add.at(expected[0], terms[0][1], terms[0][2].astype(wide))
        for (scale, ids, values), (_, whole) in zip(terms, wholes, strict=True):
            np.add.at(expected[1], ids, values.astype(wide) * wide(scale))
            expected[2] += whole.astype(wide) * wide(scale)
    _native.sum_segments(((terms[0][2], terms[0][1], outs[0]),))
    (count,) = _native.merge_rows(((terms, shape[0], merged_ids, outs[1]),))
    _native.sum_wholes(((wholes, outs[2]),))
    np.testing.assert_array_equal(merged_ids[:count], np.unique(np.concatenate([ids for _, ids, _ in terms])))
    expected = narrowed(expected, out_dtype)
    assert_same(outs[::2], expected[::2])
    assert_same(outs[1, :count], expected[1, merged_ids[:count]])
    return []


def distinct_ids(rng):
    tables = [
        (pick(rng, [0, 1, 60, 700, 9000]), pick(rng, [1, 7, 5000, 2**31 - 1, 2**40]), pick(rng, [1, 2, 5]))
        for _ in range(rng.integers(1, 4))
    ]
    each = [rng.integers(-1, min(rows, pick(rng, [9, rows])), count) for count, rows, _ in tables]
    ids = np.concatenate(each).astype(np.int64 if max(rows for _, rows, _ in tables) > 2**31 else np.int32)
    distinct, positions = np.empty_like(ids), np.empty(len(ids), np.int32)
    outside, ends = _native.partition_ids(ids, np.array(tables), distinct, positions)
    assert outside == -1
    first = 0
    for own, (count, _, partitions) in zip(each, tables, strict=True):
        unique = np.unique(own[own >= 0])
        unique = unique[np.argsort(unique % partitions, kind="stable")]
        assert ends[:partitions] == np.bincount(unique % partitions, minlength=partitions).cumsum().tolist()
        np.testing.assert_array_equal(distinct[first : first + len(unique)], unique // partitions)
        places = positions[first : first + count]
        np.testing.assert_array_equal(unique[places[own >= 0]], own[own >= 0])
        assert not places[own < 0].any()
        first, ends = first + count, ends[partitions:]
    return []


def wrong_arguments(rng):
    """A valid call with one argument spoiled may raise, but must stay within its arrays."""
    table, rows, ids = np.ones((9, 4), np.float32), np.ones((3, 4), np.float32), np.array([5, 0, 8])
    rule, history = adam()[0], _native.History(3, (1, 2), 4, 0)
    history.append([1, 0, 0, 0, 0.9, 0, 0, 0, 0.999, -0.1, 1e-8])
    program, instructions = (
        _native.Program(rule.instructions, rule.results),
        tuple(map(tuple, rule.instructions)),
    )
    lagging = ((table, table.copy(), table.copy()), history, np.zeros(9, np.uint32))
    function, *arguments = pick(
        rng,
        [
            (_native.gather, ((table, ids, rows),)),
            (_native.scatter, ((table, ids, rows),)),
            (_native.sum_segments, ((rows, ids, table),)),
            (_native.sum_wholes, ((((0.5, table), (2.0, table)), table.copy()),)),
            (_native.merge_rows, ((((0.5, ids, rows),), 9, ids.copy(), rows.copy()),)),
            (_native.partition_ids, ids, np.array([[3, 9, 2]]), ids.copy(), ids.astype(np.int32)),
            (_native.run_programs, (("update", lagging, program, (1.0, 1.0, 1.0), ids, rows, False),)),
            (_native.read_caught_up, ((lagging, 1, ids, rows),)),
            (_native.catch_up, lagging, ids, 1),
            (_native.Program, instructions, rule.results),
            (_native.History, 3, (1, 2), 4, 0),
            (history.replay, np.frombuffer(history.steps()).reshape(1, -1)),
        ],
    )
    with contextlib.suppress(TypeError, ValueError, IndexError), np.errstate(all="ignore"):
        function(*spoiled(rng, tuple(arguments)))
    return []


def spoiled(rng, value):
    if isinstance(value, tuple) and value and rng.random() < 0.9:
        at = rng.integers(len(value))
        return *value[:at], spoiled(rng, value[at]), *value[at + 1 :]
    if isinstance(value, tuple):
        return pick(rng, [value[:-1], value + value, ()])
    if isinstance(value, np.ndarray) and rng.random() < 0.9:
        shapes = [value[:-1].copy(), value[..., :-1].copy(), value.T, value[None], value[::-1], value[:0]]
        dtypes = [value.astype(dtype) for dtype in (np.int8, np.float16, np.float64, ">f4", object)]
        return pick(
            rng, [*shapes, *dtypes, value + 7, -value, value * 2**30, np.broadcast_to(value, value.shape)]
        )
    return pick(rng, [None, -1, 0, 17, 2**31 - 1, 2**63 - 1, np.nan, "sum", "column", np.zeros(())])


CHECKS = [row_programs, catch_up, moves, sums, distinct_ids, wrong_arguments]


def run(check, seed):
    """Runs one case with one thread and the plainest instructions, and again with others of each."""
    threads, levels = _native.threads(), _native.instruction_sets()
    results = []
    try:
        for count, level in (1, 0), (2 + seed % 3, levels - 1 - seed % max(1, levels - 1)):
            _native.set_threads(count)
            _native.set_instruction_set(level)
            results.append(check(np.random.default_rng(seed)))
        for first, second in zip(*results, strict=True):
            assert_same(first, second)
    except BaseException as error:
        error.add_note(f"In {check.__name__} with the seed {seed}.")
        raise
    finally:
        _native.set_threads(threads)
        _native.set_instruction_set(levels - 1)


if __name__ == "__main__":
    first_seed, deadline = time.time_ns() % 10**9, time.monotonic() + float(sys.argv[1])
    print(f"Fuzzing {_native.__file__} from the seed {first_seed}.", flush=True)
    for cases in itertools.count(1):
        for check in CHECKS:
            run(check, first_seed + cases)
        if time.monotonic() > deadline:
            break
    print(f"{cases * len(CHECKS):,} cases passed.")
