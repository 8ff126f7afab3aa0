"""Saves that go on behind the training, and saves that hold only what changed."""

import errno
import gc
import shutil
import threading
from functools import partial

import numpy as np
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep._engine import signals
from splitstep._engine.series import MOST_LINKS
from splitstep._shard import saving
from splitstep.testing import assert_close
from tests.checkpoint.helpers import damage, files_in, steps_in
from tests.checkpoint.model import WIDTH, assert_holds, everything, history, ids_of, make, train
from tests.cluster.memory import run_cluster
from tests.jobs import DEADLINE


class Gate:
    """Holds the shards' writing up until it is opened, and then fails it if there is an `error`."""

    def __init__(self, monkeypatch):
        self.error, self.opened, self._write = None, threading.Event(), saving.write
        monkeypatch.setattr(saving, "write", self._held)

    def finish(self):
        """Lets the save that is under way end, and closes again."""
        self.opened.set()
        for thread in threading.enumerate():
            if thread.name == "splitstep-save":
                thread.join(DEADLINE)
        self.opened.clear()
        self.error = None

    def _held(self, *args):
        assert self.opened.wait(DEADLINE)
        if self.error:
            raise OSError(self.error, "No space left")
        return self._write(*args)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.finish()


def on_first(function):
    ss.job().all_gather(None)
    if ss.job().index == 0:
        function()
    ss.job().all_gather(None)


def bases_of(root, step):
    return len(ck.open_checkpoint(ck.step_path(root, step)).contents.bases)


@pytest.mark.parametrize(
    ("trainers", "servers", "optimizer", "strategy"),
    [
        (1, 0, "adam", None),
        (2, 0, "adagrad", None),
        (2, 2, "adam", ss.Servers()),
        (2, 2, "adagrad", ss.Hybrid()),
    ],
)
def test_a_background_save_holds_one_step_and_none_piles_up(
    root, gate, trainers, servers, optimizer, strategy
):
    def script(job):
        checkpoint = ss.Checkpoint(str(root), 2, keep=None, background=True, incremental=True)
        with make(optimizer, strategy=strategy, checkpoint=checkpoint) as trainer:
            seen = {}
            for step in range(1, 14):
                train(trainer, step)
                seen[step] = everything(trainer)
                if step in (6, 8, 11):
                    on_first(gate.finish)
            on_first(gate.opened.set)
        return seen

    seen = run_cluster(script, trainers, servers, seed=1)[0]
    # A save that fell due during another is made at the first step after that one's end.
    assert steps_in(root) == [2, 7, 9, 12, 13]
    for bases, step in enumerate(steps_in(root)):
        assert_holds(ck.step_path(root, step), seen[step])
        assert ck.open_checkpoint(ck.step_path(root, step)).manifest.extra == ({"next": step},) * trainers
        assert optimizer == "adam" or bases_of(root, step) == bases


@pytest.mark.parametrize("call", ["step", "save", "restore", "close"])
def test_a_later_call_raises_a_background_failure_on_every_trainer(tmp_path, gate, call):
    root, other = tmp_path / "run", tmp_path / "other"

    def script(job):
        with make(checkpoint=ss.Checkpoint(root, 2, background=True, incremental=True)) as trainer:
            train(trainer, 2)
            on_first(gate.finish)
            train(trainer, 4)
            on_first(lambda: (setattr(gate, "error", errno.ENOSPC), gate.finish(), gate.opened.set()))
            with pytest.raises(OSError, match=r"(?s)No space left.*the background save of step 4"):
                {
                    "step": partial(train, trainer, 6),
                    "save": partial(trainer.save, other),
                    "restore": partial(trainer.restore, root),
                    "close": trainer.close,
                }[call]()
            return everything(trainer), trainer.step_count

    expected, step = run_cluster(script, 2, 1)[0]
    assert step == (6 if call == "step" else 4)
    assert steps_in(root) == [2, step] == [int(name[5:]) for name in sorted(ck.locate(root).names())]
    assert_holds(root, expected)
    if call == "save":
        assert_holds(other, expected)


def test_a_failure_that_no_call_can_raise_is_a_warning(tmp_path, gate):
    gate.error = errno.ENOSPC
    gate.opened.set()
    with (
        pytest.warns(UserWarning, match="A background save failed.*No space left"),
        pytest.raises(KeyError),
        make(checkpoint=ss.Checkpoint(tmp_path, 2, background=True)) as trainer,
    ):
        train(trainer, 2)
        raise KeyError


def test_a_trainer_that_is_dropped_finishes_its_save(tmp_path, gate):
    train(make(checkpoint=ss.Checkpoint(tmp_path, 2, background=True)), 3)
    gc.collect()
    gate.finish()
    assert_holds(tmp_path, history()[2])


@pytest.mark.parametrize("last", [4, 5])
def test_sigterm_waits_for_the_background_save_and_makes_its_own(tmp_path, last):
    checkpoint = ss.Checkpoint(tmp_path, 4, background=True, incremental=True)
    with pytest.raises(SystemExit), make(checkpoint=checkpoint) as trainer:
        train(trainer, last - 1)
        signals.received.append((15, None))
        train(trainer, 9)
    assert steps_in(tmp_path) == sorted({4, last})
    for step in steps_in(tmp_path):
        assert_holds(ck.step_path(tmp_path, step), history()[step])


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
@pytest.mark.optimized
def test_every_step_of_an_incremental_series_resumes_to_the_same_bits_in_any_layout(tmp_path, optimizer):
    root, expected = tmp_path / "run", history(optimizer)
    with make(optimizer, checkpoint=ss.Checkpoint(root, 1, keep=None, incremental=True)) as trainer:
        train(trainer, 4)
        trainer.save(tmp_path / "alone")
        train(trainer, 18)
    assert not ck.open_checkpoint(tmp_path / "alone").contents.bases
    if optimizer == "adagrad":
        assert [bases_of(root, step + 1) for step in range(18)] == [step % MOST_LINKS for step in range(18)]
    for step in range(1, 19):
        assert_holds(ck.step_path(root, step), expected[step])

    def script(job, source, values, target):
        with make(optimizer, checkpoint=ss.Checkpoint(target, 1, keep=1, incremental=True)) as trainer:
            trainer.restore(source)
            assert_close(everything(trainer), values, rtol=0, atol=0)
            train(trainer, trainer.step_count + 3)
            return target, everything(trainer)

    source, values = str(ck.step_path(root, 14)), expected[14]
    for servers in 0, 3, 2:
        job = partial(script, source=source, values=values, target=tmp_path / str(servers))
        source, values = run_cluster(job, 1, servers)[0]
        assert_holds(source, values)
    assert_holds(tmp_path / "0", expected[17])


def test_an_incremental_save_is_about_the_size_of_what_changed(tmp_path):
    with make(checkpoint=ss.Checkpoint(tmp_path, 10, incremental=True)) as trainer:
        train(trainer, 20)
    changed = len(np.unique([ids_of(step) for step in range(10, 20)]))
    written = sum(len(file.read(2**30)) for file in files_in(ck.step_path(tmp_path, 20)))
    assert written < 1.3 * changed * WIDTH * 4 * 2


def test_damage_to_a_link_falls_back_to_the_newest_step_that_is_whole(tmp_path):
    checkpoint = ss.Checkpoint(tmp_path, 1, incremental=True)
    with make(checkpoint=checkpoint) as trainer:
        train(trainer, 5)
    damage(ck.step_path(tmp_path, 4), "['table']")
    with pytest.warns(UserWarning, match="step-00000000[45] is damaged"):
        trainer = make(checkpoint=checkpoint)
    with trainer:
        assert_close(everything(trainer), history()[3], rtol=0, atol=0)
        train(trainer, 6)
    assert_holds(tmp_path, history()[6])


@pytest.mark.parametrize("lost", ["", "*/arrays-*/rows-*"])
def test_no_save_builds_on_one_that_has_lost_files(tmp_path, lost):
    with make(checkpoint=ss.Checkpoint(tmp_path, 1, incremental=True)) as trainer:
        train(trainer, 2)
        min(tmp_path.glob(lost)).unlink() if lost else shutil.rmtree(ck.step_path(tmp_path, 1))
        train(trainer, 4)
    assert (bases_of(tmp_path, 3), bases_of(tmp_path, 4)) == (0, 1)
    assert_holds(tmp_path, history()[4])
