"""Settings, string hashes, and the spread of keys over shards."""

import numpy as np
import pytest

from splitstep._spec.arrays import ArraySpec
from splitstep._spec.keyed import Keyed, KeyedSpec, choose_keyed, hash_keys, shard_of

COUNT = np.arange(2_000_000)


def test_string_hashes_never_change():
    # The first two are among xxHash's own test vectors for XXH3.
    assert hash_keys(["", "a"]).view(np.uint64).tolist() == [0x2D06800538D394C2, 0xE6C632B61E964E1F]
    assert hash_keys(["user-17", "naïve ☃", "x" * 300]).tolist() == [
        9048858901848095873,
        -3244735364764559723,
        -6498214460798782124,
    ]


def test_strings_hash_as_their_utf8_in_any_container():
    words = [["a", "é"], ["", "long" * 9]]
    keys = hash_keys(words)
    assert keys.dtype == np.int64 and keys.shape == (2, 2)
    for same in np.array(words), np.array(words, "T"), [[word.encode() for word in row] for row in words]:
        np.testing.assert_array_equal(hash_keys(same), keys)
    assert hash_keys("é") == keys[0, 1]
    assert hash_keys([]).shape == (0,)
    assert len(set(hash_keys([b"a", b"a\0", "a\0\0"]).tolist())) == 3


@pytest.mark.parametrize("item", [None, float("nan"), 7])
def test_only_strings_and_bytes_are_hashed(item):
    with pytest.raises(TypeError, match=rf"values\[1\] is {item}"):
        hash_keys(["a", item])


def test_the_shard_of_a_key_never_changes():
    # SplitMix64 from the seed 0 begins with 0xE220A839...
    assert shard_of(np.array([0]), 2**16).tolist() == [0xE220]
    assert shard_of(np.array([1, -1, 2**32, 2**63 - 1, -(2**63)]), 1000).tolist() == [566, 893, 766, 165, 281]


@pytest.mark.parametrize("shift", [0, 8, 32, 42])
def test_regular_keys_spread_evenly(shift):
    for shards in 2, 7:
        shares = np.bincount(shard_of(COUNT << shift, shards)) * shards / len(COUNT)
        np.testing.assert_allclose(shares, np.ones(shards), atol=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"admit": 0},
        {"admit": 1.5},
        {"admit": 2**31},
        {"expire": 0},
        {"expire": True},
        {"padding": 2**64},
        {"padding": 0.0},
        {"std": -1},
        {"std": float("nan")},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} must be"):
        Keyed(**settings)


def test_settings_are_completed_from_the_first_rows():
    declared = np.concatenate([np.tile([[1.0, 5.0]], (1024, 1)), [[1e6, 1e6]]])
    spec = KeyedSpec.of(Keyed(padding=2**64 - 1), "t", 0, declared)
    assert (spec.mean, spec.std, spec.padding) == (3, 2, -1)
    assert KeyedSpec.of(Keyed(std=0.5), "t", 0, declared).std == 0.5


def test_only_rows_of_floats_can_be_keyed():
    shapes = {"t": ((4, 2), "f4"), "scalar": ((), "f4"), "ints": ((4,), "i4"), "waves": ((4,), "c8")}
    params = [ArraySpec(f"['{name}']", shape, np.dtype(dtype)) for name, (shape, dtype) in shapes.items()]
    assert choose_keyed(["t"], params) == {0: Keyed()}
    assert choose_keyed({"t": Keyed(admit=2)}, params) == {0: Keyed(admit=2)}
    for name in "scalar", "ints", "waves":
        with pytest.raises(ValueError, match="rows of floats"):
            choose_keyed([name], params)
    with pytest.raises(TypeError, match=r"must be a splitstep\.Keyed"):
        choose_keyed({"t": 3}, params)
