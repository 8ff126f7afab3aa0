"""Checkpoints through a `Trainer` in one process."""

import errno
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep._checkpoint import columns, storage
from splitstep.testing import assert_close
from tests.checkpoint.helpers import damage, files_in
from tests.compiling import own_compiling
from tests.jobs import HALF_WRITTEN, start_command

ADAM = optax.adam(optax.linear_schedule(0.1, 0.01, 8))


def init(key, width=3):
    return {"table": jax.random.normal(key, (50, width)), "bias": jnp.zeros(())}


def loss_fn(params, ids):
    return ((params["table"][ids] + params["bias"] - 1) ** 2).mean()


def noisy_loss(params, state, ids, key):
    loss = loss_fn(params, ids) * jax.random.uniform(key) * state["scale"]
    return loss, {"scale": 0.9 * state["scale"] + loss, "steps": state["steps"] + 1}


def ids_of(step):
    return np.random.default_rng(step).integers(50, size=7)


def make(path=None, every=2, keep=3):
    return ss.Trainer(loss_fn, ADAM, init, checkpoint=path and ss.Checkpoint(path, every=every, keep=keep))


def train(trainer, until):
    for step in range(trainer.step_count, until):
        trainer.step(ids_of(step))


@jax.jit
def plain_step(params, state, ids):
    updates, state = ADAM.update(jax.grad(loss_fn)(params, ids), state)
    return optax.apply_updates(params, updates), state


def plain(steps):
    params = jax.jit(init)(jax.random.key(0))
    state = ADAM.init(params)
    for step in range(steps):
        params, state = plain_step(params, state, ids_of(step))
    return params, state


def everything(trainer):
    return trainer.params(), trainer.opt_state(), trainer.state(), trainer.step_count


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def steps_in(root):
    return [int(name.removeprefix("step-")) for name in sorted(os.listdir(root))]


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with make() as trainer:
        train(trainer, 4)
        trainer.save(folder)
    return folder


@pytest.mark.optimized
def test_a_resumed_run_has_the_bits_of_an_unbroken_one_with_state_seed_and_extra(tmp_path):
    def run(folder, until, seed):
        checkpoint = ss.Checkpoint(tmp_path / folder, every=2, keep=2)
        state = {"scale": jnp.ones(()), "steps": jnp.zeros((), int)}
        with ss.Trainer(noisy_loss, ADAM, init, state=state, seed=seed, checkpoint=checkpoint) as trainer:
            first = trainer.step_count
            for step in range(first, until):
                trainer.extra.setdefault("seen", []).append(step)
                trainer.step(ids_of(step), trainer.key())
        return first, trainer.extra, everything(trainer)

    with own_compiling():
        *_, unbroken = run("unbroken", 9, seed=3)
    run("broken", 7, seed=3)
    assert steps_in(tmp_path / "broken") == [6, 7]
    first, extra, resumed = run("broken", 9, seed=4)
    assert (first, extra) == (7, {"seen": list(range(9))})
    assert_same(resumed, unbroken)


def test_extra_belongs_to_the_saved_step_though_fit_has_drawn_the_next_batch(tmp_path):
    def batches(extra):
        for step in range(5):
            extra["next"] = step + 1
            yield ids_of(step)

    checkpoint = ss.Checkpoint(tmp_path, every=1, keep=None)
    with ss.Trainer(loss_fn, ADAM, init, checkpoint=checkpoint) as trainer:
        trainer.fit(batches(trainer.extra))
        for step, folder in enumerate(sorted(tmp_path.iterdir()), start=1):
            trainer.restore(folder)
            assert trainer.step_count == trainer.extra["next"] == step
    assert step == 5


def test_resuming_falls_back_past_damage_but_never_to_the_start(tmp_path):
    with make(tmp_path) as trainer:
        train(trainer, 4)
    damage(tmp_path / "step-000000004", "['table']")
    with pytest.warns(UserWarning, match=r"step-000000004 is damaged: in params\['table'\]") as caught:
        trainer = make(tmp_path)
    with trainer:
        (warning,) = (found for found in caught if HALF_WRITTEN not in str(found.message))
        assert (trainer.step_count, warning.filename) == (2, __file__)
        train(trainer, 5)
    assert_close(everything(trainer)[:2], plain(5))
    assert_close(ss.load(tmp_path / "step-000000004", like=trainer.params()), plain(4)[0])

    for folder in tmp_path.iterdir():
        damage(folder, "['bias']")
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(RuntimeError, match="Remove the folder"):
        make(tmp_path)
    assert steps_in(tmp_path) == [2, 4, 5]


def test_another_model_or_optimizer_is_refused_by_path(four_steps):
    wider = r"params\['table'\] is float32\[50, 3\] in the checkpoint and float32\[50, 4\] in the model"
    for optimizer, start, state, message in [
        (ADAM, lambda key: init(key, 4), None, wider),
        (
            optax.sgd(0.1),
            init,
            None,
            r"opt_state\[0\]\.mu\['bias'\] is float32\[\] in the checkpoint and absent",
        ),
        (ADAM, init, {"mean": jnp.ones(2)}, r"state\['mean'\] is absent in the checkpoint"),
    ]:
        with ss.Trainer(loss_fn, optimizer, start, state=state) as trainer:
            before = everything(trainer)
            with pytest.raises(ValueError, match=f"(?s){message}.*start_from=PATH"):
                trainer.restore(four_steps)
            assert_same(everything(trainer), before)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("fault", ["damage", PermissionError, KeyboardInterrupt])
def test_a_restore_that_fails_loses_nothing(four_steps, monkeypatch, steps, fault):
    read = columns.Column.read_chunk

    def failing(column, *args):
        if column.rows > 1:
            return read(column, *args)
        raise columns.BadFileError("it does not match its checksum") if fault == "damage" else fault

    with make() as trainer:
        train(trainer, steps)
        before = everything(trainer)
        with monkeypatch.context() as patch:
            patch.setattr(columns.Column, "read_chunk", failing)
            with pytest.raises(RuntimeError if fault is not KeyboardInterrupt else fault):
                trainer.restore(four_steps)
        assert_same(everything(trainer), before)
        trainer.restore(four_steps)
        assert_close(everything(trainer), (*plain(4), None, 4))


def test_a_save_that_fails_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with make(tmp_path) as trainer:
        train(trainer, 3)
        with monkeypatch.context() as patch:
            patch.setattr(storage._FileStream, "write", full)
            with pytest.raises(OSError, match=r"step-000000004.*No space left"):
                train(trainer, 4)
        assert (trainer.step_count, steps_in(tmp_path)) == (4, [2])
        trainer.extra["loss"] = np.float32(1)
        with pytest.raises(TypeError, match=r"`extra` of trainer 0 must be a JSON dict, but extra\['loss'\]"):
            train(trainer, 5)
        trainer.extra.clear()
        train(trainer, 6)
    assert steps_in(tmp_path) == [2, 6]
    assert_close(ss.load(tmp_path, like=trainer.params()), plain(6)[0])


def test_a_clean_close_saves_if_a_step_has_followed_the_last_save_or_restore(tmp_path, four_steps):
    with make(tmp_path, every=None):
        pass
    with pytest.raises(KeyError), make(tmp_path, every=None) as trainer:
        train(trainer, 1)
        raise KeyError
    with make(tmp_path, every=None) as trainer:
        train(trainer, 1)
        trainer.restore(four_steps)
    assert steps_in(tmp_path) == []
    with make(tmp_path, every=100) as trainer:
        train(trainer, 3)
    before = files_in(tmp_path)
    with make(tmp_path, every=100):
        pass
    assert (steps_in(tmp_path), files_in(tmp_path)) == ([3], before)


def test_saves_fall_due_by_time(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr("splitstep._engine.checkpoints.monotonic", lambda: now)
    checkpoint = ss.Checkpoint(tmp_path, every=5, seconds=30, keep=None)
    with ss.Trainer(loss_fn, ADAM, init, checkpoint=checkpoint) as trainer:
        for step in range(1, 10):
            now += 10
            train(trainer, step)
    assert steps_in(tmp_path) == [3, 5, 8, 9]


@pytest.mark.parametrize(
    "option",
    [{"seconds": 0}, {"seconds": True}, {"seconds": np.nan}, {"background": 1}, {"incremental": "no"}],
)
def test_bad_options_are_named(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        ss.Checkpoint("run", **option)


@pytest.mark.parametrize("ways", [{}, {"background": True, "incremental": True}])
def test_a_run_that_went_to_nan_is_rolled_back_for_good(tmp_path, ways):
    def scaled(params, ids, scale):
        return scale * loss_fn(params, ids)

    def open_trainer():
        return ss.Trainer(scaled, ADAM, init, checkpoint=ss.Checkpoint(tmp_path, 2, keep=1, **ways))

    def run(trainer, until, scale=1.0):
        for step in range(trainer.step_count, until):
            trainer.step(ids_of(step), scale)

    with open_trainer() as trainer:
        run(trainer, 2)
    with open_trainer() as trainer, pytest.warns(UserWarning, match="The loss of step 3 is nan"):
        run(trainer, 7, np.nan)
    bad = steps_in(tmp_path)
    assert (bad[0], bad[-1]) == (2, 7)
    with pytest.warns(UserWarning, match="NaN in its params. The newest checkpoint with none is .*0002"):
        trainer = open_trainer()
    with trainer:
        trainer.restore(ck.step_path(tmp_path, 2).text)
        assert steps_in(tmp_path) == bad
        run(trainer, 5)
    with open_trainer() as trainer:
        assert_close(everything(trainer), (*plain(5), None, 5))
    assert steps_in(tmp_path / "abandoned-1") == bad[1:]
    assert np.isnan(ss.load(tmp_path / "abandoned-1")["['bias']"])


def test_remains_are_removed_before_the_next_save_needs_their_room(tmp_path, monkeypatch):
    killed = ck.begin(ck.step_path(tmp_path, 25))
    (killed.group / "rows").write(b"many")
    present, write = [], storage._FileStream.write

    def noting(stream, data):
        present.append(os.path.exists(killed.path))
        write(stream, data)

    monkeypatch.setattr(storage._FileStream, "write", noting)
    with make(tmp_path) as trainer:
        train(trainer, 2)
    assert present and not any(present)


def test_what_a_failed_saves_writer_adds_during_the_next_is_removed(tmp_path, monkeypatch):
    failed, write = ck.begin(ck.step_path(tmp_path, 25)), storage._FileStream.write

    def late(stream, data):
        failed.group.make_folder()
        (failed.group / "rows").write(b"many")
        write(stream, data)

    monkeypatch.setattr(storage._FileStream, "write", late)
    with ss.Trainer(loss_fn, ADAM, init, checkpoint=ss.Checkpoint(tmp_path, keep=None)) as trainer:
        train(trainer, 2)
    assert steps_in(tmp_path) == [2]


def test_a_series_that_lost_its_json_files_is_not_started_anew(tmp_path):
    root = tmp_path / "a\\b"
    with make(root) as trainer:
        train(trainer, 2)
    assert list(tmp_path.iterdir()) == [root]
    next(root.rglob("*.json")).unlink()
    before = files_in(root)
    with pytest.raises(RuntimeError, match=r"splitstep-manifest\.json is missing"):
        make(root)
    assert files_in(root) == before


def test_folders_that_are_not_checkpoints_are_left_alone(tmp_path):
    (tmp_path / "step-000000000").mkdir()
    (notes := tmp_path / "step-000000000/notes").write_text("mine")
    with make(tmp_path, every=1, keep=1) as trainer:
        train(trainer, 3)
        with pytest.raises(RuntimeError, match="it is not a checkpoint, and holds 'notes'"):
            trainer.save(notes.parent)
        with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
            trainer.restore(notes.parent)
    assert (steps_in(tmp_path), notes.read_text()) == ([0, 3], "mine")


def test_load_gives_a_flat_dict_or_the_tree_of_like(four_steps):
    params, state = plain(4)
    assert_close(ss.load(four_steps), {f"['{name}']": np.asarray(array) for name, array in params.items()})
    like = jax.eval_shape(init, jax.random.key(0))
    loaded = ss.load(four_steps, like=like | {"name": "static"})
    assert loaded.pop("name") == "static" and isinstance(loaded["table"], jax.Array)
    assert_close(loaded, params)
    assert_close(ss.load(four_steps, like=jax.eval_shape(ADAM.init, like), part="opt_state"), state)
    assert ss.load(four_steps, part="state") == {}
    with pytest.raises(ValueError, match=r"params\['bias'\] is float32\[\] in the checkpoint and absent"):
        ss.load(four_steps, like={"table": like["table"]})
    with pytest.raises(ValueError, match="part must be one of"):
        ss.load(four_steps, part="weights")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.processes
def test_a_forked_child_still_ends_on_sigterm(tmp_path):
    """As the workers of a `multiprocessing.Pool` must, or leaving its block hangs."""
    with make(tmp_path):
        if (child := os.fork()) == 0:
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


@pytest.mark.processes
def test_sigterm_saves_under_plain_python(tmp_path):
    script = f"""if True:
        import signal
        from tests.checkpoint.test_trainer import make, train
        with make({str(tmp_path)!r}, every=100) as trainer:
            train(trainer, 2)
            signal.raise_signal(signal.SIGTERM)
            train(trainer, 50)
    """
    with start_command([sys.executable, "-c", script]) as job:
        result = job.finish()
    assert (result.code, steps_in(tmp_path)) == (128 + signal.SIGTERM, [3]), result.output
    assert_close(ss.load(tmp_path, like=plain(3)[0]), plain(3)[0])
