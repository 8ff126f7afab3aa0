"""Which checkpoints of a series stay, and where those of an abandoned run go."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from splitstep import _checkpoint as ck
from splitstep._checkpoint.storage import LocalPath
from tests.checkpoint.helpers import (
    assert_same_bits,
    damage,
    files_in,
    flip,
    params_at,
    save,
    stage,
    steps_in,
)

FORMAT_1 = Path(__file__).with_name("format-1")
ALL_ROWS = {"['w']": range(6)}


def add(root, step, params=None, base=None):
    options = {"base": base, "changed": ALL_ROWS} if base else {}
    return save(ck.step_path(root, step), params or params_at(step), step=step, **options)


def test_a_series_is_ordered_by_step_and_pruned_of_its_own_only(tmp_path):
    root = tmp_path / "run"
    assert steps_in(root) == []
    for step in (2, 5, 10, 999_999_999, 1_000_000_000):
        add(root, step)
    ck.begin(ck.step_path(root, 2_000_000_000))
    save(root / "best", params_at(0))
    save(tmp_path / "elsewhere", params_at(0))
    os.symlink(tmp_path / "elsewhere", ck.step_path(root, 1))
    os.mkdir(ck.step_path(root, 3))
    for step in (2, 3):
        (ck.step_path(root, step) / "notes.txt").write(b"mine")
    assert ck.open_checkpoint(root).manifest.step_count == 1_000_000_000

    ck.prune(root, keep=2)
    assert steps_in(root) == [1, 999_999_999, 1_000_000_000]
    assert len(os.listdir(root)) == 6
    assert [os.listdir(ck.step_path(root, step)) for step in (2, 3)] == [["notes.txt"]] * 2
    ck.open_checkpoint(root / "best").verify()
    ck.open_checkpoint(tmp_path / "elsewhere").verify()


def test_after_a_fall_back_later_checkpoints_do_not_push_out_new_ones(root):
    for step in (10, 30, 20):
        add(root, step)
    ck.prune(root, keep=1, upto=20)
    assert steps_in(root) == [20, 30]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "float8_e4m3fn"])
def test_the_newest_checkpoint_with_no_nan_stays(root, dtype):
    for step, value in enumerate([0, 1, np.nan, np.nan, np.nan, 1]):
        add(root, step, {"w": np.array([0, value], np.float32).astype(dtype), "mask": np.float32([-np.inf])})
        ck.prune(root, keep=2)
        assert steps_in(root) == [[0], [0, 1], [1, 2], [1, 2, 3], [1, 3, 4], [4, 5]][step]


def test_a_checkpoint_of_format_1_is_read_to_see_if_it_has_nan(tmp_path):
    for step in (1, 2):
        shutil.copytree(FORMAT_1, ck.step_path(tmp_path, step))
    add(tmp_path, 3, {"w": np.float32([np.nan])})
    ck.prune(tmp_path, keep=1)
    assert steps_in(tmp_path) == [2, 3]


@pytest.mark.parametrize("format_1", [False, True])
def test_arrays_that_lost_their_json_files_are_damage_and_not_remains(tmp_path, format_1):
    shutil.copytree(FORMAT_1, ck.step_path(tmp_path, 1)) if format_1 else add(tmp_path, 1)
    for file in list(tmp_path.rglob("*.json")):
        file.unlink()
    before = files_in(tmp_path)
    ck.prune(tmp_path, keep=1)
    assert files_in(tmp_path) == before
    with pytest.raises(ck.DamagedError, match=r"splitstep-manifest\.json is missing"):
        ck.open_checkpoint(tmp_path)


def revoke_under_a_writer(root, step, monkeypatch):
    """Removes a save of which one writer has begun, and makes its files only after the others are gone."""
    pending, kind = ck.begin(ck.step_path(root, step)), type(root)

    def groups():
        with monkeypatch.context() as patch:
            patch.setattr(kind, "remove_if_empty", lambda _: None)  # The first file comes just before that.
            ck.discard(pending)
        yield ck.RowGroup(0, {ck.Entry("params", "w", (6,), np.dtype("f4")): np.zeros(6, "f4")})

    ck.write(pending, groups())
    assert files_in(pending.group)
    return pending.path


def test_what_a_late_writer_leaves_is_remains_and_not_damage(root, monkeypatch):
    add(root, 1)
    late = revoke_under_a_writer(root, 2, monkeypatch)
    assert steps_in(root) == [1]
    assert ck.open_checkpoint(root).manifest.step_count == 1
    with pytest.raises(ck.MissingError, match="a save began there but did not finish"):
        ck.open_checkpoint(late)
    add(root, 3)
    ck.prune(root, keep=2)
    assert steps_in(root) == [1, 3] and len(root.names()) == 2


@pytest.mark.parametrize("name", [".nfs000000000001", ".DS_Store", "begun"])
def test_a_group_with_one_stray_file_is_remains(tmp_path, name):
    group = ck.begin(ck.step_path(tmp_path, 1)).group
    for file in files_in(group):
        file.remove()
    (group / name).touch()
    assert steps_in(tmp_path) == []
    ck.prune(tmp_path, keep=None)
    assert not os.listdir(tmp_path)


def test_arrays_stay_under_a_damaged_manifest_though_a_copy_left_out_empty_files(root):
    saved = add(root, 1)
    (saved.path / saved.contents.group / "begun").remove()
    flip(saved.path / ck.FILE_NAME, 200)
    ck.prune(root, keep=1)
    flip(saved.path / ck.FILE_NAME, 200)
    assert_same_bits(ck.open_checkpoint(root).read("params"), params_at(1))
    again = add(root, 1)
    assert set(again.path.names()) == {again.contents.group, ck.FILE_NAME}


@pytest.mark.parametrize("lost", ["splitstep-manifest", "rows"])
@pytest.mark.parametrize("values", [[0, 1, 2, 3], [0, 1, 2, np.nan, np.nan]])
def test_a_checkpoint_that_is_plainly_damaged_pushes_out_no_good_one(root, lost, values):
    for step, value in enumerate(values):
        add(root, step, {"w": np.float32([value])})
    (file,) = (file for file in files_in(ck.step_path(root, 2)) if file.name.startswith(lost))
    file.remove()
    ck.prune(root, keep=2)
    assert steps_in(root) == ([1, 3, 4] if np.isnan(values[-1]) else [1, 2, 3])


def no_room(path):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("format_1", [False, True])
def test_pruning_needs_no_room_for_a_file(tmp_path, monkeypatch, format_1):
    shutil.copytree(FORMAT_1, ck.step_path(tmp_path, 1)) if format_1 else add(tmp_path, 1)
    add(tmp_path, 2)
    monkeypatch.setattr(LocalPath, "touch", no_room)
    ck.prune(tmp_path, keep=1)
    assert os.listdir(tmp_path) == ["step-000000002"]


def test_a_kill_while_a_save_is_removed_from_a_full_disk_leaves_no_damage(tmp_path, monkeypatch):
    (pending, _), remove = stage(ck.step_path(tmp_path, 1), params_at(1)), LocalPath.remove

    def remove_and_die(path):
        remove(path)
        if path.name == "pending":
            raise SystemExit

    monkeypatch.setattr(LocalPath, "touch", no_room)
    monkeypatch.setattr(LocalPath, "remove", remove_and_die)
    with pytest.raises(SystemExit):
        ck.discard(pending)
    assert files_in(tmp_path) and steps_in(tmp_path) == []


@pytest.mark.parametrize(("keep", "expected"), [(1, [6, 7]), (2, [3, 6, 7]), (3, [3, 4, 5, 6, 7])])
def test_pruning_spares_what_a_kept_step_builds_on(root, keep, expected):
    saved = None
    for step in range(8):
        saved = add(root, step, base=saved if step % 3 else None)
        ck.prune(root, keep)
        for kept in steps_in(root):
            assert_same_bits(ck.open_checkpoint(ck.step_path(root, kept)).read("params"), params_at(kept))
    assert steps_in(root) == expected


def test_a_harmed_base_is_damage_to_all_that_build_on_it(root):
    last = add(root, 3, base=add(root, 2, base=add(root, 1)))
    damage(ck.step_path(root, 2), "['w']")
    with pytest.raises(ck.DamagedError, match=r"000003 is damaged: in params\['w'\], \.\./step-000000002/"):
        last.verify()
    ck.open_checkpoint(ck.step_path(root, 1)).verify()
    add(root, 2)
    with pytest.raises(
        ck.DamagedError, match="builds on step-000000002, which is missing, damaged or saved anew"
    ):
        ck.open_checkpoint(root)


def test_a_roll_back_sets_later_checkpoints_aside_whole(root):
    saved = None
    for step in range(1, 6):
        saved = add(root, step, base=saved)
    for run, (after, step) in enumerate([(2, 4), (0, 1)], start=1):
        staged = stage(ck.step_path(root, step), params_at(100 + step), step=step)
        roll_back = ck.RollBack(root, after, ck.step_path(root, step))
        roll_back.before_commit()
        assert ck.open_checkpoint(root).manifest.step_count > step
        ck.commit(*staged)
        assert roll_back.after_commit() == 3
        ck.prune(root, keep=1)
        assert roll_back.target == root / f"abandoned-{run}"
        assert_same_bits(ck.open_checkpoint(root).read("params"), params_at(100 + step))
        for old in (3, 4, 5):
            assert_same_bits(
                ck.open_checkpoint(ck.step_path(root / "abandoned-1", old)).read("params"), params_at(old)
            )
    assert (steps_in(root), steps_in(root / "abandoned-2")) == ([1], [1, 2, 4])
    for run in (1, 2):
        (root / f"abandoned-{run}").remove()
    ck.prune(root, keep=1)
    assert len(files_in(root)) == 3  # One checkpoint: its manifest, its volume and `begun`.
