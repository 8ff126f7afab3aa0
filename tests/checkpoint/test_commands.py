"""`splitstep inspect` and `splitstep export`."""

import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import typer
from typer.testing import CliRunner

from splitstep import _checkpoint as ck
from splitstep._checkpoint import columns, contents, export
from splitstep._cli import checkpoints
from tests.checkpoint.helpers import assert_same_bits, damage, params_at, random_array, save


def splitstep(*args):
    app = typer.Typer()
    app.command()(checkpoints.inspect)
    app.command()(checkpoints.export)
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def test_inspect_lists_the_newest_of_a_series(tmp_path):
    for step in (5, 20):
        saved = save(ck.step_path(tmp_path, step), params_at(step), step=step, extra=({"epoch": 2},))
    result = splitstep("inspect", tmp_path)
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        f"{saved.path}: step 20, seed 7",
        'extra of trainer 0: {"epoch": 2}',
        "",
        "params: 100 bytes",
        "  float32[6, 4]   96 bytes  ['w']",
        "  float32[]        4 bytes  ['b']",
        "",
        "All checksums match.",
    ]


def test_users_text_stays_text(tmp_path):
    save(tmp_path, {"[red]é\x1b[2J\n": np.ones(1)}, extra=({"a": "\x9b"},))
    output = splitstep("inspect", tmp_path).stdout
    assert r"[red]é\x1b[2J\n" in output
    assert r"\x9b" in output


def test_damage_fails_both_commands_and_spares_an_older_export(tmp_path):
    save(tmp_path / "c", params_at(0))
    damage(tmp_path / "c", "['w']")
    (tmp_path / "out").write_text("older")
    for args in (["inspect", tmp_path / "c"], ["export", tmp_path / "c", tmp_path / "out"]):
        result = splitstep(*args)
        assert result.exit_code == 1
        assert "is damaged: in params['w']" in result.stderr
    assert (tmp_path / "out").read_text() == "older"
    assert sorted(os.listdir(tmp_path)) == ["c", "out"]


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("nothing", "out", "no such folder"),
        ("c", "c", "not a regular file"),
        ("c", "no/out", "there is no folder"),
        ("c", "c/splitstep-manifest.json", "part of a checkpoint"),
        ("wide", "out", "Cannot export params.z: safetensors has no complex128"),
    ],
)
def test_a_bad_export_gets_one_line(tmp_path, source, target, words):
    save(tmp_path / "c", params_at(0))
    save(tmp_path / "wide", {".z": np.ones(1, np.complex128)})
    result = splitstep("export", tmp_path / source, tmp_path / target)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1
    assert words in line


def test_the_safetensors_library_reads_an_export(tmp_path, small_chunks):
    shapes = [(), (0, 2), (2, 0), (7,), (9, 2, 2), (2, 50)]
    params = {f"['é'][{shape}]": random_array(shape) for shape in shapes} | {"": random_array((3,), "int8")}
    save(tmp_path / "c", params, stripes=3)
    assert splitstep("export", tmp_path / "c", tmp_path / "out").exit_code == 0
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "out"), params)


def test_every_dtype_has_the_name_that_the_library_gives_it(tmp_path):
    params = {name: random_array((3,), name) for name in export._DTYPES}
    save(tmp_path / "c", params)
    splitstep("export", tmp_path / "c", tmp_path / "out")
    specs = {
        name: safetensors.TensorSpec(dtype=name, shape=[3], data_ptr=array.ctypes.data, data_len=array.nbytes)
        for name, array in params.items()
    }
    expected = dict(safetensors.deserialize(safetensors.serialize(specs)))
    assert dict(safetensors.deserialize((tmp_path / "out").read_bytes())) == expected


@pytest.mark.parametrize("shape", [(2**23,), (1, 2**23)])
def test_export_holds_only_pieces(tmp_path, shape):
    saved = save(tmp_path / "c", {"w": np.ones(shape, np.float32)})
    tracemalloc.start()
    try:
        export.export(saved, export.exported_entries(saved, False), tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "out").stat().st_size / 3


def test_inspect_names_the_params_with_nan(tmp_path):
    save(tmp_path / "new", {"['a']": np.float32([1, np.inf]), "['b']": np.float16([1, np.nan])}, stripes=2)
    assert splitstep("inspect", tmp_path / "new").stdout.endswith("match.\nparams['b'] has NaN.\n")

    old = ck.open_checkpoint(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))
    assert "NaN" not in splitstep("inspect", old.path).stdout
    number = old.manifest.entries.index(old.entry("params", "['shift']"))
    chunk, manifest = Path(old.path, old.contents.group, str(number), "c.0.0.0"), Path(old.path, ck.FILE_NAME)
    nan = np.float32([np.nan]).view(np.uint8)
    rest = manifest.read_bytes().partition(b"\n")[2]
    rest = rest.replace(chunk.read_bytes()[4:].hex().encode(), columns.crc32c(nan).hex().encode())
    chunk.write_bytes(nan.tobytes() + columns.crc32c(nan))
    manifest.write_bytes(contents._first_line(rest) + rest)
    assert splitstep("inspect", old.path).stdout.endswith("match.\nparams['shift'] has NaN.\n")


def test_export_writes_the_state_if_asked_and_else_says_so(tmp_path):
    def exported(manifest, *flags):
        pending = ck.begin(tmp_path / "c")
        result = ck.write(pending, [ck.RowGroup(0, {entry: np.ones(2)}) for entry in manifest.entries])
        ck.commit(pending, ck.prepare(pending, manifest, [result]))
        said = splitstep("export", tmp_path / "c", tmp_path / "out", *flags).stderr
        return sorted(safetensors.numpy.load_file(tmp_path / "out")), said

    jax = ck.Manifest(0, 0, tuple(ck.Entry(part, "['a']", (2,), float) for part in ck.PARTS))
    assert exported(jax) == (
        ["['a']"],
        "The model's state, 1 array, was left out. Add --state to write it too.\n",
    )
    assert exported(jax, "--state") == (["['a']", "state['a']"], "")
    names = [("params", "a.weight"), ("state", "norm.mean"), ("state", "mask")]
    torch = ck.Manifest(
        0,
        0,
        tuple(ck.Entry(*name, (2,), float) for name in names),
        aliases={"b.weight": "a.weight"},
        frontend={"framework": "torch", "non_persistent": ["mask"]},
    )
    assert exported(torch) == (["a.weight", "b.weight", "norm.mean"], "")
