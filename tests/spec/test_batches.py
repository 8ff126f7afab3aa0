"""Splitting a batch between trainers."""

import collections
import dataclasses
import types

import jax
import numpy as np
import pytest

from splitstep._cluster.batches import leading_size, split_batch

IDS = np.arange(7) + 2**40
Pair = collections.namedtuple("Pair", ["x", "y"])


@dataclasses.dataclass(frozen=True)
class Plain:
    x: np.ndarray
    y: None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    x: np.ndarray
    name: str = dataclasses.field(default="static", metadata={"static": True})


@pytest.mark.parametrize(
    ("batch", "get", "kind"),
    [
        (IDS, lambda part: part, np.ndarray),
        ({"b": [IDS, None], 1: (IDS,)}, lambda part: part["b"][0], dict),
        (Pair(IDS, IDS), lambda part: part.y, Pair),
        (collections.UserDict(x=IDS), lambda part: part["x"], collections.UserDict),
        (types.MappingProxyType({"x": IDS}), lambda part: part["x"], dict),
        (Plain(IDS), lambda part: part.x, Plain),
        (Registered(IDS), lambda part: part.x, Registered),
    ],
)
def test_the_parts_make_the_whole(batch, get, kind):
    for count in (1, 3, 9):
        parts = [split_batch(batch, index, count) for index in range(count)]
        sizes = [leading_size(part) for part in parts]
        assert {type(part) for part in parts} == {kind} and max(sizes) - min(sizes) <= 1
        np.testing.assert_array_equal(np.concatenate([get(part) for part in parts]), IDS, strict=True)
    assert get(batch) is IDS


def test_errors_name_the_leaf():
    with pytest.raises(ValueError, match=r"batch\['a'\].x has 7 and batch\['b'\].x has 2"):
        leading_size({"a": Plain(IDS), "b": Registered(IDS[:2])})
    with pytest.raises(ValueError, match=r"batch.y, of type str, has no leading axis"):
        leading_size(Pair(IDS, "text"))
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        leading_size(loop)
