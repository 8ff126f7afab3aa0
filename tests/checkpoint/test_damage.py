"""Damage of every kind is found and named, and nothing else is called damage."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from splitstep import _checkpoint as ck
from splitstep._checkpoint import contents, object_store
from tests.checkpoint.helpers import damage, files_in, flip, params_at, save, stage

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def saved(tmp_path, small_chunks):
    return save(tmp_path / "c", params_at(0, rows=16), stripes=2)


def data_files(saved):
    return [file for file in files_in(saved.path / saved.contents.group) if file.name != "begun"]


def read_rows(saved):
    return saved.chain.take([saved.entry("params", "['w']")], np.arange(16))[1][0]


def test_a_change_to_any_byte_is_found_and_never_read(root, small_chunks):
    params = {"['w']": params_at(0, rows=16)["['w']"]}
    base = save(ck.step_path(root, 1), params)
    params["['w']"][[3, 9]] += 1
    last = save(ck.step_path(root, 2), params, base=base, changed={"['w']": [3, 9]})
    for file in data_files(base) + data_files(last):
        for offset in range(0, len(file.read(2**20)), 23):
            flip(file, offset)
            with pytest.raises(
                ck.DamagedError, match=rf"(?s)in params\['w'\], .*{file.name} .*not match its checksum"
            ):
                last.verify()
            for read in (read_rows, lambda saved: saved.read("params")["['w']"]):
                with suppress(ck.DamagedError):
                    assert read(ck.open_checkpoint(root)).tobytes() == params["['w']"].tobytes()
            flip(file, offset)
    last.verify()


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda file, data: file.remove(), "is missing"),
        (lambda file, data: file.write(b""), "is cut short"),
        (lambda file, data: file.write(data[:-9]), "is cut short"),
        (lambda file, data: file.write(bytes(len(data))), "does not match its checksum"),
        (lambda file, data: file.write(data[16:32] + data[:16] + data[32:]), "does not match its checksum"),
    ],
)
def test_a_harmed_file(root, small_chunks, monkeypatch, harm, words):
    monkeypatch.setattr(object_store, "OBJECT_BYTES", 88)
    saved = save(root, {"['w']": params_at(0, rows=16)["['w']"]}, stripes=2)
    for file in data_files(saved):
        sound = file.read(2**20)
        harm(file, sound)
        for use in (saved.verify, lambda: read_rows(saved)):
            with pytest.raises(ck.DamagedError, match=rf"in params\['w'\], .*{words}"):
                use()
        file.write(sound)
    saved.verify()


def test_a_file_that_has_grown(root):
    (file,) = data_files(saved := save(root, params_at(0)))
    file.write(file.read(2**20) + b"0")
    with pytest.raises(ck.DamagedError, match="is longer than it was written"):
        saved.verify()


def test_files_of_another_save_are_not_taken_for_ours(saved, tmp_path):
    other = save(tmp_path / "other", params_at(1, rows=16), stripes=2)
    for ours, theirs in zip(
        *(sorted(data_files(s), key=os.path.getsize) for s in (saved, other)), strict=True
    ):
        shutil.copyfile(theirs, ours)
    with pytest.raises(ck.DamagedError):
        read_rows(saved)


def test_a_mapped_file_that_changes_or_shrinks(saved):
    saved.chain.pin()
    damage(saved.path, "['w']")
    with pytest.raises(ck.DamagedError, match="from byte 0 does not match its checksum"):
        read_rows(saved)
    for file in data_files(saved):
        os.truncate(file, 0)
    with pytest.raises(ck.DamagedError, match="is cut short"):
        read_rows(saved)


@pytest.mark.parametrize(
    ("name", "harm", "words"),
    [
        ("c.0.1.0", lambda file, data: file.remove(), "is missing"),
        ("c.0.1.0", lambda file, data: file.write(data[:-9]), "has 16,411 bytes instead of 16,420"),
        ("c.0.1.0", lambda file, data: flip(file, 40), "does not match its checksum"),
        (
            "c.0.1.0",
            lambda file, data: shutil.copy(file.parent / "c.0.0.0", file),
            "does not have the checksum",
        ),
        ("zarr.json", lambda file, data: flip(file, 16), "does not match the manifest"),
        ("zarr.json", lambda file, data: file.remove(), "is missing"),
    ],
)
def test_a_harmed_file_of_format_1(tmp_path, name, harm, words):
    saved = ck.open_checkpoint(shutil.copytree(FORMAT_1, tmp_path / "c"))
    number = saved.manifest.entries.index(saved.entry("params", "['table']"))
    file = saved.path / saved.contents.group / str(number) / name
    harm(file, file.read(2**20))
    with pytest.raises(ck.DamagedError, match=rf"in params\['table'\], \S+/{name} {words}"):
        saved.verify()


def test_all_arrays_gone(saved):
    shutil.rmtree(saved.path / saved.contents.group)
    with pytest.raises(ck.DamagedError, match="is missing"):
        saved.read("params")


def test_any_change_to_the_manifest(saved):
    file = Path(saved.path, ck.FILE_NAME)
    data = file.read_bytes()
    for at in range(len(data)):
        for harmed in (data[:at], data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :]):
            with pytest.raises(ck.DamagedError, match="does not match its checksum"):
                contents.decode(harmed, saved.path)
    file.unlink()
    with pytest.raises(ck.DamagedError, match=r"splitstep-manifest\.json is missing"):
        ck.open_checkpoint(saved.path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"arrays-', b'"../arrays-'),
        (b'"rows-', b'"../rows-'),
        (b'"offset": 0', b'"offset": 999'),
        (b"float32", b"object"),
        (b'"seed"', b'"s"'),
        (b"16,", b"99,"),
    ],
)
def test_a_malformed_manifest_with_a_right_checksum(saved, old, new):
    rest = contents.encode(saved.contents).partition(b"\n")[2].replace(old, new)
    with pytest.raises(ck.DamagedError, match="malformed"):
        contents.decode(contents._first_line(rest) + rest, saved.path)


def test_a_newer_format_is_not_damage_and_is_left_alone(tmp_path, monkeypatch):
    newer = ck.step_path(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(contents, "FORMAT", 3)
        ck.commit(*stage(newer, params_at(1)))
    save(ck.step_path(tmp_path, 2), params_at(2))
    ck.prune(tmp_path, keep=1)
    for use in (lambda: ck.open_checkpoint(newer), lambda: save(newer, {})):
        with pytest.raises(ck.CheckpointError, match=r"has format 3.*Upgrade") as caught:
            use()
        assert not isinstance(caught.value, ck.DamagedError)


def test_being_replaced_or_removed_under_a_reader_is_not_damage(saved):
    save(saved.path, params_at(1))
    with pytest.raises(ck.CheckpointError, match="replaced while it was being read"):
        saved.read("params")
    shutil.rmtree(saved.path)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        saved.read("params")
