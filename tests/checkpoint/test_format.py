"""What is saved comes back bit for bit, in any layout."""

import json
import pickle
import signal

import numpy as np
import pytest

from splitstep import _checkpoint as ck
from splitstep._checkpoint import chain, manifest, reading
from splitstep._spec.keyed import shard_of
from tests.checkpoint.helpers import (
    assert_same_bits,
    manifest_of,
    params_at,
    random_array,
    save,
    write_params,
)
from tests.jobs import ROOT
from tests.test_docs import code_of

NARROW = (
    "int2 int4 uint2 uint4 float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3fn float8_e4m3fnuz "
    "float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)


def test_the_manuals_own_readers_read_both_formats(tmp_path):
    manual = {}
    exec(code_of(ROOT / "docs/checkpoint-format.md"), manual)
    params = params_at(0, 300)
    saved = save(ck.step_path(tmp_path, 0), params, stripes=3)
    for step, changed in enumerate([range(0, 300, 2), [3, 299]], start=1):
        params["['w']"][list(changed)] = step
        saved = save(ck.step_path(tmp_path, step), params, base=saved, changed={"['w']": changed}, stripes=3)
    assert_same_bits({path: manual["read_format_2"](saved.path, "params", path) for path in params}, params)
    old = ck.open_checkpoint(ROOT / "tests/checkpoint/format-1-series")
    found = {e.path: manual["read_format_1"](old.path, n) for n, e in enumerate(old.manifest.entries[:2])}
    assert_same_bits(found, old.read("params"))


def test_every_dtype(tmp_path):
    params = {name: random_array((5, 3), name) for name in [*manifest.DTYPES, *NARROW.split()]}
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


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_reads_any_other(root, small_chunks, monkeypatch, seed):
    monkeypatch.setattr(reading, "_MOST_PIECE_BYTES", 100)
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(1, 30)), *rng.integers(1, 7, rng.integers(3)))
    array = random_array(shape, rng.choice(["uint8", "bfloat16", "float32", "float64"]), seed)
    stripes = int(rng.integers(1, 7))
    saved = save(ck.step_path(root, 0), {"w": array}, stripes=stripes)
    for step in range(1, seed % 4 + 1):
        ids = rng.integers(len(array), size=rng.integers(8))
        array[ids] = random_array(array[ids].shape, array.dtype, step)
        saved = save(ck.step_path(root, step), {"w": array}, stripes=stripes, base=saved, changed={"w": ids})
    saved.verify()
    entry, ids = saved.entry("params", "w"), rng.integers(len(array), size=9)
    assert saved.chain.take([entry], ids)[1][0].tobytes() == array[ids].tobytes()
    for stripes in range(1, 7):
        expected = {stripe: array[stripe::stripes] for stripe in range(stripes)}
        found = {j: np.zeros(rows.shape, rows.dtype, rng.choice(["C", "F"])) for j, rows in expected.items()}
        saved.read_into([(entry, entry.stripe(stripe, stripes), out) for stripe, out in found.items()])
        assert_same_bits(found, expected)
    pieces = list(saved.pieces(saved.manifest.entries[0]))
    assert b"".join(piece.tobytes() for piece in pieces) == array.tobytes()
    assert max(piece.nbytes for piece in pieces) <= 100


@pytest.mark.parametrize(("pinned", "room"), [(False, 10**6), (True, 10**6), (True, 1300), (True, 0)])
def test_single_rows_are_found_through_a_chain_of_many_pages(root, monkeypatch, pinned, room):
    monkeypatch.setattr(chain, "_MOST_INDEXED_IDS", room)
    rng, array = np.random.default_rng(0), random_array((5000, 8))
    saved = save(ck.step_path(root, 0), {"w": array}, stripes=2)
    for step, count in enumerate([2000, 0, 1, 700], start=1):
        ids = rng.integers(len(array), size=count)
        array[ids] = random_array((count, 8), seed=step)
        saved = save(ck.step_path(root, step), {"w": array}, stripes=2, base=saved, changed={"w": ids})
    if pinned:
        saved.chain.pin()
    ids = rng.permutation(len(array))[:900]
    assert saved.chain.take([saved.entry("params", "w")], ids)[1][0].tobytes() == array[ids].tobytes()
    assert all(index.held <= room for _, index in saved.chain._indexes.values())
    assert_same_bits(saved.read("params"), {"w": array})


@pytest.mark.parametrize(("stripes", "room"), [(1, 0), (1, 1000), (3, 110)])
def test_rows_with_keys_are_found_and_scanned_in_any_layout(root, small_chunks, monkeypatch, stripes, room):
    monkeypatch.setattr(chain, "_MOST_INDEXED_IDS", room)
    rng, table, saved = np.random.default_rng(0), {}, None
    entry = ck.Entry("params", "t", (0, 2), "float32", stripes, keyed=True)
    pool = np.append(rng.integers(-(2**63), 2**63, 400), [0, -1, 2**63 - 1, -(2**63)])
    for step, count in enumerate([300, 0, 150]):
        keys, values = np.sort(rng.permutation(pool)[:count]), random_array((count, 2), seed=step)
        table |= {key: row.tobytes() for key, row in zip(keys.tolist(), values, strict=True)}
        pending, owners = ck.begin(ck.step_path(root, step)), shard_of(keys, stripes)
        groups = [
            ck.RowGroup(j, {entry: values[owners == j]}, keys[owners == j], step > 0) for j in range(stripes)
        ]
        ck.commit(pending, ck.prepare(pending, ck.Manifest(step, 0, ()), [ck.write(pending, groups)], saved))
        saved = ck.open_checkpoint(root)
    saved.verify()
    saved.chain.pin()
    assert saved.chain.keys(entry).tolist() == sorted(table)
    found, (values,) = saved.chain.take([entry], pool)
    assert dict(zip(pool[found].tolist(), map(bytes, values[found]), strict=True)) == table
    for shards in (1, 2, 3):
        scanned = {}
        for shard in range(shards):
            for keys, (values,) in saved.chain.scan([entry], shard, shards):
                assert (shard_of(keys, shards) == shard).all()
                scanned.update(zip(keys.tolist(), map(bytes, values), strict=True))
        assert scanned == table


def test_paths_never_become_file_names(tmp_path):
    names = ["", "../../x", "/a/b", "a" * 5000, "é\n\0\udc80", "A", "a"]
    params = {name: random_array((2,), seed=seed) for seed, name in enumerate(names)}
    folder = tmp_path / "a b\\c%20#?é\n\udc80.__lock"
    assert_same_bits(save(folder, params).read("params"), params)
    assert list(tmp_path.iterdir()) == [folder]


def test_the_manifest_comes_back_and_everything_pickles(root):
    def sent(value):
        return pickle.loads(pickle.dumps(value))

    extra = ({"best": float("inf"), "at": [1, {"é": None}], "big": 2**80}, {})
    fields = {"frontend": {"a": [1]}, "trainer_data": ({"b": "c"}, {}), "aliases": {"d": "['w']"}}
    expected = manifest_of(params_at(0), step=12, extra=extra, **fields)
    pending = sent(ck.begin(root))
    ck.commit(pending, ck.prepare(pending, expected, sent(write_params(pending, expected, params_at(0)))))
    saved = ck.open_checkpoint(root)
    saved.chain.pin()
    sent(saved).verify()
    assert sent(saved).manifest == expected


def test_extra_is_copied_as_json_would_bring_it_back():
    extra = {"a": (1, [2.5, None]), "b": {"c": np.float64(0.5), "d": signal.SIGTERM}, "e": "é"}
    copy = ck.copy_extra(extra, 0)
    assert repr(copy) == repr(json.loads(json.dumps(extra)))
    assert copy["b"] is not extra["b"] and copy["a"][1] is not extra["a"][1]


def test_extra_that_json_would_change_is_refused_by_its_key():
    loop = []
    loop.append(loop)
    for extra, words in [
        ({"a": 1, "best": np.float32(1)}, "extra['best'] is of type float32. Store its `.tolist()`."),
        ({"a": [0, {"seen": {1}}]}, "extra['a'][1]['seen'] is of type set."),
        ({"a": [{1: 2}]}, "extra['a'][0] has the key 1, which is not a string."),
        ({"a": loop}, "extra['a'][0][0][0][0][0][0][0] holds itself, or is nested over 200 deep."),
        ([1], "extra is of type list."),
    ]:
        with pytest.raises(TypeError) as caught:
            ck.copy_extra(extra, 1)
        assert str(caught.value) == f"The `extra` of trainer 1 must be a JSON dict, but {words}"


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
    pending, manifest = ck.begin(tmp_path), manifest_of(params_at(0), stripes=2)
    with pytest.raises(ValueError, match=r"is float32\[3, 4\], not float64\[3, 4\]"):
        ck.write(pending, [ck.RowGroup(0, {manifest.entries[0]: np.zeros((3, 4))})])
    with pytest.raises(ck.CheckpointError, match=r"stripe 0 of params\['w'\] was not written"):
        ck.prepare(pending, manifest, write_params(pending, manifest, params_at(0))[1:])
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
    assert next(saved.pieces(saved.manifest.entries[0])).tobytes() == params["w"][: 2**20].tobytes()


@pytest.mark.parametrize("tables", [None, (), ("['w']",)])
def test_the_list_of_tables_is_optional(tmp_path, tables):
    assert save(tmp_path, {}, tables=tables).manifest.tables == tables
