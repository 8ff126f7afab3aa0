"""The examples, run as a user runs them. Runs with the same layout share one job."""

import re
import sys

import pytest

import splitstep as ss
from tests.jobs import ROOT, run_job, start_command

pytestmark = pytest.mark.processes

# Runs each example in turn, as its own main script.
DRIVER = """
import runpy, sys
for name, (script, *flags) in {runs!r}.items():
    print("===", name)
    sys.argv = [script, *flags]
    runpy.run_path({examples!r} + "/" + script, run_name="__main__")
"""
ASYNCHRONOUS = ["bounded", "unbounded", "compensated"]


def run_examples(runs, *layout):
    """What each run printed, by name. With no layout, they run under plain `python`."""
    runs = {name: [str(word) for word in command] for name, command in runs.items()}
    driver = DRIVER.format(runs=runs, examples=str(ROOT / "examples"))
    if layout:
        result = run_job(driver, *layout, timeout=280)
        assert all(line.startswith("===") for line in result.lines("trainer-1"))
        printed = "\n".join(result.lines())
    else:
        with start_command([sys.executable, "-c", driver]) as running:
            result = running.finish(280)
        assert result.code == 0, result.output
        printed = result.stdout
    return dict(part.split("\n", 1) for part in printed.split("=== ")[1:])


def figure(label, printed):
    (found,) = re.findall(rf"^{label} (\d+\.\d{{4}})$", printed, re.MULTILINE)
    return float(found)


@pytest.mark.timeout(600)
def test_movielens(tmp_path):
    movielens = ["movielens.py", "--checkpoint", tmp_path / "movielens"]
    alone = run_examples({"whole": ["movielens.py"], "start": [*movielens, "--epochs", 9]})
    geo = ["movielens.py", "--mode", "geo", "--checkpoint", tmp_path / "geo"]
    modes = {mode: ["movielens.py", "--mode", mode, "--epochs", 4] for mode in ASYNCHRONOUS}
    modes |= {"geo start": [*geo, "--epochs", 2], "geo": geo}
    job = run_examples(
        {"whole": ["movielens.py"], "resumed": movielens, **modes}, "--trainers", 2, "--servers", 2
    )

    rmse = figure("test RMSE", alone["whole"])
    assert rmse <= 0.87
    assert "resuming after batch 810\n" in job["resumed"]
    # The checkpoint is taken when the faster trainer gets there.
    assert 0 < int(re.search(r"resuming after batch (\d+)", job["geo"])[1]) <= 180
    for run in ("whole", "resumed"):
        assert figure("test RMSE", job[run]) == pytest.approx(rmse, abs=1.5e-4)  # The last printed digit.
    for mode in [*ASYNCHRONOUS, "geo"]:
        assert figure("test RMSE", job[mode]) <= 0.88, mode
    for leaf in ("user", "movie", "user_bias", "movie_bias"):
        assert re.search(rf"\['{leaf}'\].* table", job["whole"])
    runs = (alone["whole"], job["whole"], job["resumed"])
    titles = [re.findall(r"^  \d\.\d\d  (.+)$", run, re.MULTILINE) for run in runs]
    assert len(titles[0]) == 5
    assert titles[0] == titles[1] == titles[2]


@pytest.mark.long
def test_word_vectors(tmp_path):
    words = ["word_vectors.py", "--words", "female", "three", "--checkpoint", tmp_path / "words"]
    printed = run_examples({"start": [*words, "--steps", 200], "resumed": [*words, "--steps", 500]})

    assert re.findall(r"step (\d+)", printed["resumed"]) == ["300", "400", "500"]
    assert figure("step 500: loss", printed["resumed"]) < figure("step 100: loss", printed["start"])
    assert re.search(r"^female:.* male\b", printed["resumed"], re.MULTILINE)
    assert re.search(r"^three:.* (two|four)\b", printed["resumed"], re.MULTILINE)


@pytest.mark.timeout(600)
@pytest.mark.long
def test_digits(tmp_path):
    digits = ["digits.py", "--checkpoint", tmp_path / "digits"]
    one = run_examples({"start": [*digits, "--epochs", 1]})["start"]
    four = run_examples({"start": ["digits.py", "--epochs", 1]}, "--devices", 4)["start"]
    trainers = run_examples({"resumed": [*digits, "--epochs", 5]}, "--trainers", 2)["resumed"]

    assert figure("epoch 1: loss", four) == pytest.approx(figure("epoch 1: loss", one), abs=1.5e-4)
    assert figure("test accuracy", four) == figure("test accuracy", one)
    assert re.findall(r"epoch (\d+)", trainers) == ["2", "3", "4", "5"]
    assert figure("test accuracy", trainers) >= 0.95


def test_two_days(tmp_path):
    printed = run_examples({"both": ["two_days.py", "--folder", tmp_path, "--epochs", 1]}, "--servers", 1)[
        "both"
    ]

    assert "kept: params['user'] (the first 547 of 671 rows)" in printed
    before, after = (figure(f"Tuesday, step {step}: RMSE", printed) for step in (0, 90))
    assert after < min(0.9, before - 0.1)
    assert re.search(rf"^serving step 90: RMSE {after:.4f}; .* may like \w", printed, re.MULTILINE)


def test_deepfm_and_clicks(tmp_path):
    deepfm = ["deepfm.py", "--features", 3, "--best", tmp_path / "best"]
    runs = {"deepfm": deepfm, "clicks": ["clicks.py", "--steps", 200]}
    printed = run_examples(runs, "--trainers", 2, "--servers", 1)

    aucs = {
        int(step): float(auc)
        for step, auc in re.findall(r"^step (\d+): AUC (\S+) on 8,075 examples$", printed["deepfm"], re.M)
    }
    best = ss.Reader(tmp_path / "best").step_count
    assert list(aucs) == list(range(20, best + 41, 20))
    assert figure(f"best: step {best}, AUC", printed["deepfm"]) == max(aucs.values()) >= 0.75
    assert ss.hash_keys("1") in ss.load(tmp_path / "best")["['params']['table_c1']['embedding']"].keys

    assert figure("step 200: loss", printed["clicks"]) <= 0.56  # One rate for all would give 0.62.
    counts = re.search(r"\['ad'\] is keyed.*: (\d+) rows, .* (\d+) expiries", printed["clicks"])
    assert 500 <= int(counts[1]) <= 600 and int(counts[2]) >= 290
