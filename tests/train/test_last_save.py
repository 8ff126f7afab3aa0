"""A series holds a job's last steps after a clean end, and only then."""

import functools
import itertools
import sys

import numpy as np
import pytest

import splitstep as ss
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.jobs import start_command
from tests.train.plain import small


def saved_steps(path):
    return sorted(int(step.name.rpartition("-")[2]) for step in path.glob("step-*"))


@pytest.mark.parametrize("ending", ["close", "the script's end"])
@pytest.mark.parametrize("strategy", [ss.Servers(), ss.Servers(staleness=None), ss.Geo(every=100)], ids=str)
def test_the_last_steps_of_every_trainer_are_saved(strategy, ending, tmp_path):
    def script(job):
        trainers[job.index] = trainer = small(
            strategy=strategy, checkpoint=ss.Checkpoint(tmp_path, every=100)
        )
        for _ in range(1 + 2 * job.index):
            trainer.step(np.array([job.index]))
        if ending == "close":
            trainer.close()

    trainers = {}
    run_cluster(script, 2, 1)
    table = ss.load(tmp_path)["['table']"]
    assert len(saved_steps(tmp_path)) == 1 and table[1, 0] < table[0, 0] < table[2, 0] == 1


def test_nothing_is_saved_unless_a_step_has_followed_the_last_save_or_restore(tmp_path):
    for steps, expected in [(0, []), (5, [2, 4, 5]), (0, [2, 4, 5]), (1, [2, 4, 5, 6])]:
        written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("step-*")}
        with small(checkpoint=ss.Checkpoint(tmp_path, every=2, keep=None)) as trainer:
            trainer.fit([np.array([0])] * steps)
        assert saved_steps(tmp_path) == expected
        assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert_close(ss.load(tmp_path)["['table']"], trainer.params()["table"], rtol=0, atol=0)


@pytest.mark.parametrize("ending", ["close", "join", "fit", "the script's end"])
@pytest.mark.parametrize("trainers", [1, 2])
def test_a_batch_that_was_drawn_and_dropped_is_drawn_again(ending, trainers, tmp_path):
    def batches(extra, index):
        for number in range(extra.get("next", 0), 5):
            extra["next"] = number + 1
            yield np.array([5 * index + number])

    def script(job, stop):
        checkpoint = ss.Checkpoint(tmp_path, every=2)
        trainer = small(loss=lambda params, ids: params["table"][ids].sum(), checkpoint=checkpoint)
        kept.append(trainer)
        source = itertools.takewhile(lambda ids: ids[0] % 5 != stop, batches(trainer.extra, job.index))
        if ending == "fit":
            trainer.fit(source)
        for batch in source:
            trainer.step(batch)
        if ending == "join":
            trainer.join()
        if ending != "the script's end":
            trainer.close()

    kept = []
    for stop in (3, None):
        run_cluster(functools.partial(script, stop=stop), trainers, 1)
    assert ss.load(tmp_path)["['table']"][: 5 * trainers, 0].tolist() == [1 - 0.25 / trainers] * 5 * trainers


@pytest.mark.parametrize("joins_again", [False, True])
def test_what_is_recorded_after_the_last_join_is_saved(joins_again, tmp_path):
    for _ in range(2):
        with small(checkpoint=ss.Checkpoint(tmp_path)) as trainer:
            for epoch in range(trainer.extra.get("epoch", 0), 2):
                trainer.fit([np.array([0])] * 3)
                trainer.extra["epoch"] = epoch + 1
            if joins_again:
                trainer.join()
        assert (trainer.step_count, ss.Reader(tmp_path).extra) == (6, {"epoch": 2})


def test_anothers_save_has_no_batch_that_a_closed_trainer_dropped(tmp_path):
    def script(job):
        with small(checkpoint=ss.Checkpoint(tmp_path, every=4)) as trainer:
            for number in range(4):
                trainer.extra["next"] = number + 1
                if (job.index, number) == (0, 2):
                    break
                trainer.step(np.array([job.index]))

    run_cluster(script, 2, 1)
    assert saved_steps(tmp_path) == [4] and ss.Reader(tmp_path).extra == {"next": 2}


def test_an_exception_saves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), small(checkpoint=ss.Checkpoint(tmp_path)) as trainer:
        trainer.step(np.array([0]))
        raise ZeroDivisionError
    assert not saved_steps(tmp_path)


@pytest.mark.processes
@pytest.mark.parametrize(("last_line", "expected"), [("pass", [1]), ("1 / 0", [])])
def test_a_plain_script_that_never_closes_saves_if_it_ends_well(last_line, expected, tmp_path):
    script = (
        "import sys, numpy as np, splitstep as ss; from tests.train.plain import small; "
        f"trainer = small(checkpoint=ss.Checkpoint(sys.argv[1])); trainer.step(np.array([0])); {last_line}"
    )
    with start_command([sys.executable, "-c", script, tmp_path]) as running:
        result = running.finish()
    assert saved_steps(tmp_path) == expected, result.output
