"""What `splitstep run` makes of its words and its environment, with no process started."""

import enum
import sys

import numpy as np
import pytest

import splitstep as ss
from splitstep import _cli
from splitstep._launch.worker import describe_exit
from tests.launch.test_ranks import SRUN

POD = {"JOB_COMPLETION_INDEX": "3"}


@pytest.fixture
def launch(monkeypatch, tmp_path, capfd):
    """Runs the command up to where it would start the job, and returns its code and what it said."""
    (tmp_path / "train.py").write_text(
        "parser.add_argument('--devices')  # splitstep run --servers 2 train.py"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["splitstep._cli.run"], "supervise", lambda *_, **__: 0)

    def run(words, environ=()):
        monkeypatch.setattr(sys, "argv", ["splitstep", "run", *words.split()])
        for name in environ:
            monkeypatch.setenv(name, environ[name])
        with pytest.raises(SystemExit) as leaving:
            _cli.main()
        return leaving.value.code, "".join(capfd.readouterr()).splitlines()

    return run


@pytest.mark.parametrize(
    ("words", "environ", "complaint"),
    [
        ("missing.py", {}, "'missing.py' does not exist"),
        (".", {}, "'.' is not a file"),
        ("", {}, "SCRIPT"),
        ("-m no_such_package.train", {}, "no module named 'no_such_package'"),
        ("-m train.py", {}, "-m takes a module's name"),
        ("-m .train", {}, "-m takes a module's name"),
        ("--trainers 0 train.py", {}, "--trainers"),
        ("--servers two train.py", {}, "--servers"),
        ("--trainer 2 train.py", {}, "No such option"),
        ("--servers 2000 train.py", {}, "at most 256"),
        ("--trace no/folder/trace.json train.py", {}, "cannot write the trace"),
        ("--trace train.py train.py", {}, "would overwrite the script"),
        ("--server-resources cpu=1 train.py", {}, "need --ray"),
        ("--master localhost train.py", {}, "--master is for"),
        ("--servers 6 train.py", SRUN, "leaves none to train"),
        ("--trainers 2 --servers 2 train.py", SRUN, "srun started 6 ranks"),
        ("--max-restarts 1 train.py", SRUN, "drop --max-restarts"),
        ("--max-replacements 1 --servers 2 train.py", SRUN, "not under srun"),
        ("--max-replacements 1 train.py", {}, "needs --servers 1 or more"),
        ("--max-replacements 1 --servers 1 --verify 1 train.py", {}, "--verify cannot go with"),
        ("--max-replacements 1 --servers 1 --server-copies 2 train.py", {}, "needs --servers 2 or more"),
        ("--servers 2 --server-copies 2 train.py", {}, "only with --max-replacements"),
        ("--max-replacements 1 --servers 3 --server-copies 3 train.py", {}, "--server-copies"),
        ("--master job-0.job train.py", POD, "give --trainers too"),
        ("--master job-0.job --trainers 2 --servers 1 train.py", POD, "add up to 3"),
    ],
)
def test_a_mistake_gets_one_line(words, environ, complaint, launch):
    code, (line,) = launch(words, environ)
    assert code == 2 and line.startswith("splitstep: ") and complaint in line


@pytest.mark.parametrize(
    ("words", "environ", "warning"),
    [
        ("train.py --trainers 2", {}, "--trainers after train.py goes to the script"),
        ("train.py --servers=2 --trace x", {}, "--servers, --trace after train.py"),
        ("-m train --max-restarts 1", {}, "--max-restarts after train goes"),
        ("--trainers 2 train.py", POD, "pod 3 of this indexed Job trains a whole job of its own"),
        ("--trainers 2 train.py --trainers 2", {}, None),
        ("train.py --devices 2 --epochs 3 -m", {}, None),
        ("train.py --trainers 2", SRUN, None),  # Rank 0 says it.
        ("--master job-0.job --trainers 3 --servers 1 train.py", POD, None),
    ],
)
def test_what_may_be_meant_gets_a_warning(words, environ, warning, launch):
    code, lines = launch(words, environ)
    assert code == 0 and [warning in line for line in lines] == ([True] if warning else [])


def test_other_systems_are_refused_in_one_line(launch, monkeypatch):
    local = ss.local
    monkeypatch.setattr(sys, "platform", "darwin")
    code, (line,) = launch("train.py")
    assert code == 2 and "needs Linux, and this is darwin" in line
    with pytest.raises(RuntimeError, match="needs Linux"), local(1):
        pytest.fail("the block ran")


@pytest.mark.parametrize(
    ("value", "code", "words"),
    [
        (True, 1, "by sys.exit(True); only 0, False and None mean success"),
        (7, 7, "exited with code 7"),
        (-1, 255, "exited with code -1"),
        (256, 1, "exited with code 256"),
        (enum.IntEnum("Status", "BAD WORSE").WORSE, 2, "exited with code 2"),
        ("\nno data", 1, "exited: no data"),
        (OSError("no disk"), 1, "exited: no disk"),
        ("", 1, "no int but the str ''"),
        (np.int64(0), 1, "no int but the numpy.int64 '0'"),
        (np.zeros(2), 1, "no int but the numpy.ndarray '[0. 0.]'"),
    ],
)
def test_the_value_of_sys_exit_is_explained(value, code, words):
    found, summary = describe_exit(value)
    assert found == code and summary.endswith(words)
