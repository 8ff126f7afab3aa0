"""What is saved comes back bit for bit, in any layout."""

import json
import pickle

import numpy as np
import pytest
import tensorstore as ts

from splitstep import _checkpoint as ck
from splitstep._checkpoint import manifest, reading
from tests.checkpoint.helpers import assert_same_bits, draft_of, params_at, random_array, save, write_params

NARROW = (
    "int2 int4 uint2 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn float8_e4m3fnuz "
    "float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)


def test_every_dtype(tmp_path):
    params = {name: random_array((5, 3), name) for name in [*manifest.ZARR_DTYPES, *NARROW.split()]}
    saved = save(tmp_path, params, stripes=2)
    saved.verify()
    assert_same_bits(saved.read("params"), params)


@pytest.mark.parametrize("stripes", [1, 3])
def test_scalars_empty_arrays_and_zeros(tmp_path, stripes):
    shapes = [(), (0,), (0, 3), (3, 0), (2, 0, 2), (1,), (1,) * 40]
    params = {str(shape): random_array(shape) for shape in shapes}
    params |= {"zeros": np.zeros((4, 2)), "negative zeros": -np.zeros(4)}
    saved = save(tmp_path, params, stripes=stripes)
    saved.verify()
    assert_same_bits(saved.read("params"), params)


@pytest.mark.parametrize("seed", range(25))
def test_any_layout_reads_any_other(tmp_path, small_chunks, monkeypatch, seed):
    monkeypatch.setattr(reading, "_MOST_PIECE_BYTES", 100)
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(1, 30)), *rng.integers(1, 7, rng.integers(3)))
    array = random_array(shape, rng.choice(["uint8", "bfloat16", "float32", "float64"]), seed)
    saved = save(tmp_path, {"w": array}, stripes=int(rng.integers(1, 7)))
    for stripes in range(1, 7):
        expected = {stripe: array[stripe::stripes] for stripe in range(stripes)}
        found = {j: np.zeros(rows.shape, rows.dtype, rng.choice(["C", "F"])) for j, rows in expected.items()}
        saved.read_all([("params", "w", stripe, stripes, out) for stripe, out in found.items()])
        assert_same_bits(found, expected)
    pieces = list(saved.pieces(saved.manifest.entries[0]))
    assert b"".join(piece.tobytes() for piece in pieces) == array.tobytes()
    assert max(piece.nbytes for piece in pieces) <= 100


def test_zarr_alone_reads_a_leaf_as_the_docs_say(tmp_path, small_chunks):
    array = random_array((11, 2, 3))
    save(tmp_path, {"w": array}, stripes=3)
    fields = json.loads((tmp_path / "splitstep-manifest.json").read_text())
    store = ts.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/{fields['group']}/0/"}).result()
    assert store.read().result().reshape(-1, 2, 3)[:11].tobytes() == array.tobytes()


def test_paths_never_become_file_names(tmp_path):
    names = ["", "../../x", "/a/b", "a" * 5000, "é\n\0\udc80", "A", "a"]
    params = {name: random_array((2,), seed=seed) for seed, name in enumerate(names)}
    folder = tmp_path / "a b%20#?é"
    assert_same_bits(save(folder, params).read("params"), params)
    assert list(tmp_path.iterdir()) == [folder]


def test_the_manifest_comes_back_and_everything_pickles(tmp_path):
    extra = ({"best": float("inf"), "at": [1, {"é": None}], "big": 2**80}, {})
    draft = pickle.loads(pickle.dumps(draft_of(tmp_path, params_at(0), step=12, extra=extra)))
    ck.commit(draft, pickle.loads(pickle.dumps(write_params(draft, params_at(0)))))
    saved = ck.open_checkpoint(tmp_path)
    saved.verify()
    assert pickle.loads(pickle.dumps(saved)).manifest == ck.Manifest(
        12, 7, draft.manifest.entries, extra, (12, 12)
    )


@pytest.mark.parametrize("extra", [{"a": np.float32(1)}, {"a": [{1: 2}]}, [1]])
def test_extra_that_json_would_change_is_refused_before_anything_is_written(tmp_path, extra):
    with pytest.raises(TypeError, match="`extra` of trainer 1 must be a JSON dict"):
        draft_of(tmp_path / "c", {}, extra=({}, extra))
    assert not list(tmp_path.iterdir())


def test_another_model_is_refused_by_path(tmp_path):
    saved = save(tmp_path, params_at(0))
    saved.require("params", [("['b']", (), "float32"), ("['w']", (6, 4), np.float32)])
    with pytest.raises(ck.MismatchError) as caught:
        saved.require("params", [("['w']", (6, 4), "float16"), ("['c']", (1,), "int32")])
    assert str(caught.value).splitlines()[1:] == [
        "  params['w'] is float32[6, 4] in the checkpoint and float16[6, 4] in the model",
        "  params['c'] is absent in the checkpoint and int32[1] in the model",
        "  params['b'] is float32[] in the checkpoint and absent in the model",
    ]


def test_a_wrong_or_missing_stripe_is_refused(tmp_path):
    draft = draft_of(tmp_path, params_at(0), stripes=2)
    with pytest.raises(ValueError, match=r"is float32\[3, 4\], not float64\[3, 4\]"):
        ck.write_all(draft, [(draft.manifest.entries[0], 0, np.zeros((3, 4)))])
    with pytest.raises(ck.CheckpointError, match=r"stripe 0 of params\['w'\] was not written"):
        ck.commit(draft, write_params(draft, params_at(0))[1:])
    with pytest.raises(ck.MissingError, match="did not finish"):
        ck.open_checkpoint(tmp_path)


def test_leaves_that_cannot_be_held_are_named():
    with pytest.raises(ValueError, match=r"params\['s'\] has dtype object"):
        ck.Entry("params", "['s']", (1,), object)
    with pytest.raises(ValueError, match=r"2 leaves have the path state\.x"):
        ck.Manifest(0, 0, (ck.Entry("state", ".x", (), int),) * 2)


def test_chunks_of_several_pieces(tmp_path):
    params = {"w": random_array((1_300_001, 1))}
    saved = save(tmp_path, params)
    saved.verify()
    assert_same_bits(saved.read("params"), params)
    assert next(saved.pieces(saved.manifest.entries[0])).tobytes() == params["w"][:650_001].tobytes()


@pytest.mark.parametrize("tables", [None, (), ("['w']",)])
def test_the_list_of_tables_is_optional(tmp_path, tables):
    ck.commit(ck.begin(tmp_path, ck.Manifest(0, 0, (), tables=tables)), [])
    assert ck.open_checkpoint(tmp_path).manifest.tables == tables
