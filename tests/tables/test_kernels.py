"""The C++ module against NumPy, and what it does with wrong arguments."""

import numpy as np
import pytest

from splitstep._spec.arrays import ArraySpec, Rows, Scratch
from splitstep._spec.layout import Partition
from splitstep._tables import _native
from splitstep._tables.gradients import weighted_sum
from splitstep._tables.updates import RowUpdate
from tests.tables import fuzz
from tests.tables.reference import adam, store_of


@pytest.mark.parametrize("check", fuzz.CHECKS)
def test_random_cases(check):
    for seed in range(400 if check is fuzz.wrong_arguments else 80):
        fuzz.run(check, seed)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_narrow_float_and_every_tie_rounds_as_in_numpy(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = every.astype(np.float32)
    normal = np.isfinite(wide) & (np.abs(wide) >= 2.0**-125)
    out = np.empty_like(wide)
    _native.sum_wholes((([(1.0, every)], out),))
    np.testing.assert_array_equal(out[normal], wide[normal])
    ordered = np.sort(wide[normal])
    ties = ordered[1:] / 2 + ordered[:-1] / 2
    values = np.concatenate([ordered, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    out = np.empty(len(values), dtype)
    _native.sum_wholes((([(1.0, values)], out),))
    np.testing.assert_array_equal(out.view(np.uint16), values.astype(dtype).view(np.uint16))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float64", "complex64"])
def test_weighted_sums_of_any_inexact_dtype(dtype):
    shapes = [(4, 2), (4, 2), ()]
    partitions = {p: Partition(ArraySpec(str(p), shape, np.dtype(dtype))) for p, shape in enumerate(shapes)}
    one = 1 + 2j if dtype == "complex64" else 1
    first, second = (Rows(np.array(ids), np.full((2, 2), one, dtype)) for ids in ([3, 0], [0, 1]))
    terms = [
        (0.5, {0: first, 1: first, 2: np.array(one, dtype)}),
        (2.0, {0: second, 1: np.full((4, 2), one, dtype)}),
    ]
    summed = weighted_sum(terms, partitions, Scratch())
    assert summed[0].ids.tolist() == [0, 1, 3]
    for found, expected in zip(
        (summed[0].values[:, 1], summed[1][:, 1], summed[2]),
        ([2.5, 2, 0.5], [2.5, 2, 2, 2.5], 0.5),
        strict=True,
    ):
        np.testing.assert_array_equal(found, np.multiply(expected, one).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("ids", "shape", "scalars", "error", "message"),
    [
        ([0, 9], (2, 4), 3, IndexError, "The id 9 is not one of 9 rows"),
        ([-1, 0], (2, 4), 3, IndexError, "The id -1 is not one of 9 rows"),
        ([3, 3], (2, 4), 3, ValueError, "The id 3 is given twice"),
        ([0.0, 1.0], (2, 4), 3, TypeError, "Ids must be int32 or int64"),
        ([0, 1], (3, 4), 3, ValueError, "one row for each id"),
        ([0, 1], (2, 5), 3, ValueError, "not as wide"),
        ([0, 1], (2, 4), 2, ValueError, "needs more scalars"),
    ],
)
def test_one_wrong_update_stops_them_all(ids, shape, scalars, error, message):
    store, first, second = store_of(*[np.ones((3, 9, 4), np.float32)] * 2)
    program, good = adam()[0], Rows(np.array([2]), np.ones((1, 4), np.float32))
    bad = Rows(np.array(ids), np.ones(shape, np.float32))
    with pytest.raises(error, match=message):
        store.update(
            [RowUpdate(program, first, [0.5] * 3, good), RowUpdate(program, second, [0.5] * scalars, bad)]
        )
    assert all((store.read(number) == 1).all() for number in first + second)


@pytest.mark.parametrize("index", [np.s_[:, 1:3, 2:5], np.s_[::-2, :, ::2], np.s_[:0], np.s_[1, :, :1]])
def test_segment_sums_read_rows_that_lie_apart(index):
    values = np.arange(120.0).reshape(5, 4, 6)[index]
    rows = values.reshape(-1, values.shape[-1])
    segments, (found, expected) = np.arange(len(rows)) % 3, np.zeros((2, 3, rows.shape[1]))
    _native.sum_segments(((values, segments, found),))
    np.add.at(expected, segments, rows)
    np.testing.assert_array_equal(found, expected)
