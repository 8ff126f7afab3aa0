"""`splitstep.Reader`."""

import shutil
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep.testing import assert_close
from tests.checkpoint import model
from tests.checkpoint.helpers import damage, random_array, save
from tests.jobs import start_command

LIKE = jax.eval_shape(model.init, jax.random.key(0))


def add(root, step, base=None, rows=3000):
    """Every value of the table is the step, or in an incremental save those of its first 10 rows."""
    changes = {"base": base, "changed": {"t": range(10)}} if base else {}
    table = {"t": np.full((rows, 4), step, np.float32)}
    return save(ck.step_path(root, step), table, step=step, stripes=2, extra=({"at": [step]},), **changes)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_rows_and_apply_are_the_trainers_at_each_step(root, optimizer):
    ids, reader = np.append(model.ids_of(1), model.ids_of(2)), None
    with model.make(optimizer, checkpoint=ss.Checkpoint(str(root), 2, incremental=True)) as trainer:
        for step in (2, 4, 6):
            model.train(trainer, step)
            assert reader is None or (reader.step_count == step - 2 and reader.refresh())
            reader = reader or ss.Reader(str(root), LIKE)
            assert (reader.refresh(), reader.step_count, reader.extra) == (False, step, {"next": step})
            assert np.array_equal(reader.rows("table", ids), trainer.params()["table"][ids])
            assert np.array_equal(reader.apply(model.predict, ids), trainer.apply(model.predict, ids))
    with pytest.raises(IndexError, match="The id 4000 is past the end"):
        reader.apply(model.predict, np.array([model.ROWS]))


class Moments(NamedTuple):
    mean: jax.Array


def test_apply_takes_its_trees_from_like(tmp_path):
    def start(key):
        return {"t": jax.random.normal(key, (9, 2)), "map": jnp.arange(9)[::-1], "name": "static"}

    def predict(params, state, ids, scale):
        return {"y": scale * params["t"][params["map"][ids]] + state.mean}

    state, ids = Moments(jnp.ones(2)), np.array([0, 8, 0])
    with ss.Trainer(lambda p, s, ids: (p["t"][ids].sum(), s), optax.sgd(1), start, state=state) as trainer:
        trainer.save(tmp_path)
        expected, like = trainer.apply(predict, ids, 2.0), trainer.params()
    assert_close(ss.Reader(tmp_path, (like, state)).apply(predict, ids, 2.0), expected, rtol=0, atol=0)
    for wrong, words in [
        (None, "apply needs the tree of the params"),
        (like, r"like=\(params, state\)"),
        ((like | {"t": np.ones((9, 3))}, state), r"params\['t'\] is float32\[9, 2\] in the checkpoint"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            ss.Reader(tmp_path, wrong).apply(predict, ids, 2.0)


def test_apply_warns_if_it_must_load_a_large_table_whole(tmp_path):
    params = {"t": np.ones((2**16, 64), np.float32)}
    save(tmp_path, {"['t']": params["t"]}, tables=("['t']",))
    reader = ss.Reader(tmp_path, params)
    assert reader.apply(lambda params, ids: params["t"][ids].sum(), np.arange(2)) == 128
    with pytest.warns(UserWarning, match=r"uses all of params\['t'\] \(16.8 MB\)"):
        assert reader.apply(lambda params, ids: params["t"].max(), np.arange(2)) == 1


def test_rows_indexes_as_numpy_does(tmp_path):
    table, bias = random_array((300, 2, 3), "bfloat16"), random_array((300,))
    save(
        tmp_path, {"a.weight": table, "bias": bias, "one": np.ones(())}, stripes=3, aliases={"b": "a.weight"}
    )
    reader = ss.Reader(tmp_path)
    for ids in (5, [], [[1, 299], [1, -300]], np.uint8([255]), np.int8([-1]), np.uint64([7]), range(3)):
        for name, array in ("a.weight", table), ("a/weight", table), ("b", table), ("bias", bias):
            found, expected = reader.rows(name, ids), array[np.array(ids, int)]
            assert (found.shape, found.dtype, found.tobytes()) == (
                expected.shape,
                array.dtype,
                expected.tobytes(),
            )
    for name, ids, error, words in [
        ("bias", [300], IndexError, "The id 300 is outside params.bias, which has 300 rows"),
        ("bias", [-301], IndexError, "The id -301"),
        ("bias", np.uint64([2**64 - 1]), IndexError, "The id 18446744073709551615"),
        ("bias", [1.0], TypeError, "must be integers"),
        ("bias", [True], TypeError, "must be integers"),
        ("bais", [0], ValueError, "The nearest are 'bias'"),
        (["bias"], [0], TypeError, "takes paths"),
        ("one", [0], ValueError, "has no rows"),
    ]:
        with pytest.raises(error, match=words):
            reader.rows(name, ids)
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        ss.Reader(tmp_path / "nothing")


def test_format_1_is_read():
    folder = Path(__file__).with_name("format-1")
    assert np.array_equal(ss.Reader(folder).rows("table", [2050, 1]), ss.load(folder)["['table']"][[2050, 1]])


def test_a_few_rows_take_little_memory(root):
    add(root, 1, rows=100_000 if root.has_folders else 20_000)
    ss.Reader(str(root)).rows("t", [1])  # The first loads modules.
    tracemalloc.start()
    try:
        assert (ss.Reader(str(root)).rows("t", [0, 19_999]) == 1).all()
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_refresh_moves_to_what_a_job_would_resume_from(root):
    first = add(root, 1)
    reader = ss.Reader(str(root))
    add(root, 3, add(root, 2, first))
    damage(ck.step_path(root, 3), "t")
    with pytest.warns(UserWarning, match="step-000000003 is damaged"):
        assert (reader.refresh(), reader.step_count) == (True, 2)
    assert reader.rows("t", [9, 10])[:, 0].tolist() == [2, 1]
    reader.extra["at"].clear()
    assert reader.extra == {"at": [2]}

    ck.RollBack(root, 1, ck.step_path(root, 9)).after_commit()
    assert (reader.refresh(), reader.step_count) == (True, 1)
    save(first.path, {"t": np.zeros((5, 4), np.float32)}, step=1)
    assert (reader.refresh(), reader.rows("t", 0).tolist()) == (True, [0] * 4)
    root.remove()
    with pytest.raises(FileNotFoundError):
        reader.refresh()
    assert reader.step_count == 1


def test_a_damaged_row_is_never_returned_and_refresh_then_falls_back(root):
    for step in (1, 2):
        add(root, step)
    damage(ck.step_path(root, 2), "t", stripe=1)
    reader = ss.Reader(str(root))
    assert (reader.rows("t", [0, 3]) == 2).all()
    with pytest.raises(ck.DamagedError, match=r"in params\.t.*does not match its checksum"):
        reader.rows("t", [0, 1])
    with pytest.warns(UserWarning, match="is damaged"):
        assert reader.refresh()
    assert (reader.rows("t", [0, 1]) == 1).all()


def test_a_file_that_is_cut_short_under_the_reader_is_an_error(tmp_path):
    add(tmp_path, 1)
    reader = ss.Reader(tmp_path)
    for file in tmp_path.rglob("rows-*"):
        file.write_bytes(b"")
    with pytest.raises(ck.DamagedError, match="is cut short"):
        reader.rows("t", [2999])


def test_a_checkpoint_that_is_pruned_is_still_read_or_else_left_for_the_newest(root):
    add(root, 1)
    reader = ss.Reader(str(root))
    is_mapped = bool(reader._follower.current.chain.links[0].files._maps)
    add(root, 2)
    ck.prune(root, keep=1)
    assert reader.rows("t", 0)[0] == reader.step_count == (1 if is_mapped else 2)


def test_threads_see_one_step_in_each_call_while_a_job_saves_and_prunes(root):
    add(root, 1, rows=1100)
    reader, done = ss.Reader(str(root)), threading.Event()

    def read(refreshes):
        seen = [1]
        while not done.wait(0.001):
            if refreshes:
                reader.refresh()
            (step,) = np.unique(reader.rows("t", [0, 1, 1098, 1099]))
            seen.append(step)
        return seen

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, refreshes) for refreshes in (True, True, False)]
        try:
            for step in range(2, 16):
                add(root, step, rows=1100)
                ck.prune(root, keep=1)
        finally:
            done.set()
    assert all(seen == sorted(seen) for seen in (future.result() for future in readers))
    reader.refresh()
    assert reader.step_count == 15


@pytest.mark.processes
def test_rows_loads_no_framework(tmp_path):
    with model.make("adam") as trainer:
        model.train(trainer, 3)
        trainer.save(tmp_path / "saved")
    shutil.move(tmp_path / "saved", tmp_path / "moved")
    script = f"""if True:
        import sys, splitstep
        print(splitstep.Reader({str(tmp_path / "moved")!r}).rows("table", range(100)).tolist())
        assert not {{"jax", "torch", "tensorstore"}} & set(sys.modules)
    """
    with start_command([sys.executable, "-c", script]) as job:
        result = job.finish()
    assert (result.code, result.stdout.strip()) == (0, str(trainer.params()["table"][:100].tolist()))
