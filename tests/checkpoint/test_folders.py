"""Saving touches nothing but checkpoints, and loses none."""

import errno
import os
import stat
from pathlib import Path

import pytest

from splitstep import _checkpoint as ck
from splitstep._checkpoint import object_store
from tests.checkpoint.helpers import assert_same_bits, files_in, params_at, save, stage


def test_what_is_not_a_checkpoint_is_never_overwritten(tmp_path):
    thesis = tmp_path / "thesis.txt"
    thesis.write_text("mine")
    with pytest.raises(ck.CheckpointError, match=r"not a checkpoint, and holds 'thesis\.txt'"):
        save(tmp_path, params_at(0))
    with pytest.raises(ck.CheckpointError, match="it is a file"):
        save(thesis, params_at(0))
    with pytest.raises(OSError, match="Cannot save the checkpoint"):
        save(thesis / "below", params_at(0))
    assert list(tmp_path.iterdir()) == [thesis]
    assert thesis.read_text() == "mine"


@pytest.mark.parametrize("path", ["", "s3://", "gs://bucket/../a", Path("http://host/model")])
def test_a_path_that_names_no_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="must name a folder, or be like s3://bucket/name"):
        ck.begin(path)


@pytest.mark.parametrize("harm", [lambda file: None, os.unlink, lambda file: file.write_text("{")])
def test_saving_again_replaces_the_checkpoint_and_keeps_files_beside_it(tmp_path, harm):
    save(tmp_path, params_at(0))
    (tmp_path / "notes.txt").write_text("mine")
    harm(tmp_path / "splitstep-manifest.json")
    saved = save(tmp_path, params_at(1))
    assert_same_bits(saved.read("params"), params_at(1))
    assert set(os.listdir(tmp_path)) == {saved.contents.group, "notes.txt", "splitstep-manifest.json"}


def test_of_two_saves_at_once_the_later_wins_and_the_other_is_told(root):
    first = stage(root, params_at(1))
    saved = save(root, params_at(2))
    with pytest.raises(ck.CheckpointError, match="another job is saving"):
        ck.commit(*first)
    assert_same_bits(ck.open_checkpoint(root).read("params"), params_at(2))
    assert set(root.names()) == {saved.contents.group, ck.FILE_NAME}


@pytest.mark.parametrize("earlier", [False, True])
def test_a_commit_to_an_object_store_is_undone_if_it_was_revoked_meanwhile(bucket, monkeypatch, earlier):
    if earlier:
        save(bucket, params_at(0))
    first, is_file, later = stage(bucket, params_at(1)), type(bucket).is_file, []

    def overtaken(path):
        found = is_file(path)
        if path == first[0].group / "pending" and not later:
            later.append(None)
            later[0] = stage(bucket, params_at(2))
        return found

    monkeypatch.setattr(type(bucket), "is_file", overtaken)
    with pytest.raises(ck.CheckpointError, match="another job is saving"):
        ck.commit(*first)
    if earlier:
        assert_same_bits(ck.open_checkpoint(bucket).read("params"), params_at(0))
    else:
        with pytest.raises(ck.MissingError):
            ck.open_checkpoint(bucket)
    ck.commit(*later[0])
    assert_same_bits(ck.open_checkpoint(bucket).read("params"), params_at(2))


def test_a_commit_that_is_undone_brings_back_a_whole_checkpoint(bucket, monkeypatch):
    path = save(ck.step_path(bucket, 1), params_at(0)).path
    late, is_file = stage(path, params_at(1)), type(bucket).is_file
    other_job = [lambda: ck.prune(bucket, keep=None), lambda: ck.begin(path)]

    def overtaken(file):  # The commit looks for `pending` before and after it writes the manifest.
        found = is_file(file)
        if file == late[0].group / "pending":
            other_job.pop(0)()
        return found

    monkeypatch.setattr(type(bucket), "is_file", overtaken)
    with pytest.raises(ck.CheckpointError, match="another job is saving"):
        ck.commit(*late)
    assert not other_job
    assert_same_bits(ck.open_checkpoint(path).read("params"), params_at(0))


def test_a_refusal_to_read_names_the_file_plainly(tmp_path):
    with pytest.raises(FileNotFoundError) as refusal:
        ck.locate(tmp_path / "absent").read(1)
    assert refusal.value.filename == str(tmp_path / "absent")


def test_a_path_is_refused_before_anything_is_written_or_else_works(tmp_path):
    deep = tmp_path.joinpath(*["a" * 100] * ((3900 - len(str(tmp_path))) // 101))
    longest = deep / ("b" * (4096 - 128 - len(str(deep)) - 1))
    with pytest.raises(ck.CheckpointError, match="its path is over 3,968 bytes"):
        ck.mark(f"{longest}b")
    with pytest.raises(OSError, match="File name too long"):
        save(tmp_path / ("c" * 300), params_at(0))
    assert not os.listdir(tmp_path)
    ck.unmark(ck.mark(longest))
    assert_same_bits(save(ck.step_path(longest, 1), params_at(1)).read("params"), params_at(1))


@pytest.mark.parametrize(("code", "works"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_folder_that_cannot_be_synced(tmp_path, monkeypatch, code, works):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if works:
        save(tmp_path / "c", params_at(0)).verify()
    else:
        with pytest.raises(OSError):
            save(tmp_path / "c", params_at(0))


def test_a_series_and_a_single_checkpoint_do_not_share_a_folder(tmp_path):
    single = ck.step_path(tmp_path, 1)
    save(single, params_at(1))
    with pytest.raises(ck.CheckpointError, match="not a checkpoint"):
        save(tmp_path, params_at(1))
    with pytest.raises(ck.CheckpointError, match="is a single checkpoint"):
        ck.list_series(single)


def test_a_mark_is_visible_until_removed_and_is_in_nobodys_way(tmp_path):
    token = ck.mark(tmp_path / "a" / "b")
    assert ck.visible(token)
    before = save(tmp_path / "a" / "b", {}).path
    ck.unmark(token)
    assert not ck.visible(token)
    assert token not in files_in(before)


def test_a_store_that_refuses_the_condition_of_absence(bucket, monkeypatch):
    store = object_store.open_bucket()

    class Refusing:
        def __getattr__(self, name):
            return getattr(store, name)

        def __add__(self, prefix):
            return store + prefix

        def write(self, key, value, if_equal=None):
            if if_equal and store.read(key).result().state == "missing":
                if_equal = store.write("other", b"").result().generation
            return store.write(key, value, if_equal=if_equal)

    monkeypatch.setattr(object_store, "open_bucket", lambda *_: Refusing())
    for step in (1, 2):
        assert save(bucket, params_at(step), step=step).manifest.step_count == step
