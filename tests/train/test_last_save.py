"""A series holds a job's last steps after a clean end, and only then."""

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
