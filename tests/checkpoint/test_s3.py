"""Checkpoints on a real S3 server. Most other tests here also run on an object store in memory."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep._checkpoint import object_store
from tests.checkpoint import model, s3, saver
from tests.checkpoint.helpers import assert_same_bits, files_in, params_at, save, stage, steps_in
from tests.checkpoint.test_commands import splitstep
from tests.cluster.memory import run_cluster
from tests.jobs import ROOT

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def server():
    with s3.server() as found:
        yield found


@pytest.fixture
def url(server, monkeypatch):
    for name, value in s3.environment(server[1]).items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3.BUCKET}/{uuid.uuid4().hex}"


@contextlib.contextmanager
def frozen(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def test_every_call_takes_a_url(url, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "OBJECT_BYTES", 100_000)
    url, expected = f"{url}/a b+é%20?#&", model.history("adam")

    def script(job, until):
        checkpoint = ss.Checkpoint(f"{url}/run", 3, keep=1, background=True, incremental=True)
        with model.make("adam", checkpoint=checkpoint) as trainer:
            first = trainer.step_count
            model.train(trainer, until)
        return first

    assert run_cluster(lambda job: script(job, 4), 1, 2) == [0]
    reader = ss.Reader(f"{url}/run")
    assert (script(ss.job(), 6), steps_in(f"{url}/run")) == (4, [6])
    model.assert_holds(f"{url}/run", expected[6])
    assert np.array_equal(
        reader.rows("table", [3999, 1]), expected[6]["params"]["table"][np.array([3999, 1])]
    )
    with model.make(start_from=f"{url}/run") as trainer:
        trainer.save(f"{url}/model")
        trainer.restore(f"{url}/model")
    model.assert_holds(f"{url}/model", {"params": expected[6]["params"]})
    assert splitstep("inspect", f"{url}/model").stdout.endswith("All checksums match.\n")
    assert splitstep("export", f"{url}/model", tmp_path / "out").exit_code == 0
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        ss.load(f"{url}/mode")


def test_an_object_that_is_lost_or_has_another_size_is_damage(url):
    saved = save(url, params_at(0, 2000))
    (rows,) = (file for file in files_in(url) if file.name.startswith("rows"))
    data = rows.read(2**20)
    for changed, words in [(data[:-1], "cut short"), (data + b"x", "longer than"), (None, "is missing")]:
        rows.write(changed) if changed else rows.remove()
        with pytest.raises(ck.DamagedError, match=words):
            saved.verify()


def test_kills_during_a_save(url):
    folder, rng = ck.locate(url), random.Random(0)
    saver.save_step(folder, 0)
    command = [sys.executable, "-m", "tests.checkpoint.saver", "forever", url]
    for _ in range(2):
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
            try:
                reported = process.stdout.readline()
                time.sleep(rng.uniform(0, 0.5))
            finally:
                process.kill()
            last = int((reported + process.stdout.read()).split()[-1])
        assert set(saver.check(folder)) <= {last, last + 1}
    saver.save_step(folder, 10**6)
    assert saver.check(folder) == (10**6, 10**6)
    assert len({file.parent for file in files_in(folder)}) == 4


def test_a_store_that_is_slow_holds_up_no_step_and_one_that_is_silent_is_an_error(url, server, monkeypatch):
    with model.make(checkpoint=ss.Checkpoint(url, 2, background=True)) as trainer:
        with frozen(server[0]):
            model.train(trainer, 7)
        trainer.save(f"{url}-model")
        with frozen(server[0]), monkeypatch.context() as patch:
            patch.setattr(object_store, "TIMEOUT", 0.2)
            with pytest.raises(OSError, match=r"Cannot save .*did not answer within 0\.2 s"):
                trainer.save(f"{url}-model")
    assert steps_in(url) == [2, 7]
    for path, step in (ck.step_path(url, 2), 2), (url, 7), (f"{url}-model", 7):
        model.assert_holds(path, model.history()[step])


def test_a_store_that_goes_away_is_neither_damage_nor_an_empty_series(url, monkeypatch):
    save(ck.step_path(url, 1), params_at(1))
    reader, staged = ss.Reader(url), stage(ck.step_path(url, 2), params_at(2))
    with monkeypatch.context() as patch, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        patch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        patch.setitem(object_store.RETRIES, "max_retries", 1)
        for call in (
            lambda: ck.commit(*staged),
            lambda: reader.rows("w", [0]),
            reader.refresh,
            lambda: model.make(checkpoint=ss.Checkpoint(url)),
        ):
            with pytest.raises(ck.errors.StorageError, match=r"Cannot .* s3://models/"):
                call()
    assert (steps_in(url), reader.refresh()) == ([1], False)
    assert np.array_equal(reader.rows("w", [0]), params_at(1)["['w']"][:1])
    with pytest.raises(OSError, match="s3://no-such-bucket"):
        save("s3://no-such-bucket/run", params_at(0))


def test_two_writers_leave_one_whole_checkpoint_and_the_loser_is_told(url):
    first, second = stage(url, params_at(1), step=1), stage(url, params_at(2), step=2)
    with pytest.raises(ck.CheckpointError, match="another job is saving"):
        ck.commit(*first)
    ck.commit(*second)
    together = threading.Barrier(2)

    def attempt(step, delay):
        together.wait(60)
        time.sleep(delay)
        try:
            ck.commit(*stage(url, params_at(step), step=step))
        except ck.CheckpointError as error:
            assert "another job is saving" in str(error)
            return None
        return step

    last = 2
    with ThreadPoolExecutor(2) as pool:
        for step, delay in zip(range(3, 99, 2), [0, 0.03, 0.08, 0.15], strict=False):
            won = set(pool.map(attempt, (step, step + 1), (0, delay))) - {None}
            saved = ck.open_checkpoint(url)
            assert saved.manifest.step_count in (won or {last})
            last = saved.manifest.step_count
            assert_same_bits(saved.read("params"), params_at(last))
