"""`ss.local`, in this very process."""

import contextlib
import io
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._cluster.context import current_context
from tests.jobs import start_command, wait_until


def holdings():
    """This process's descriptors, and its children."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[stat.parent.name] = int(stat.read_text().rpartition(")")[2].split()[1])
    return set(os.listdir("/proc/self/fd")), {pid for pid in parents if parents[pid] == os.getpid()}


def small_trainer():
    params = {"table": np.ones((8, 2), np.float32)}
    return ss.Trainer(lambda params, ids: params["table"][ids].sum(), optax.sgd(0.5), params)


@pytest.mark.processes
def test_it_trains_reports_a_dead_server_and_leaves_nothing_behind():
    notebook = io.StringIO()  # Like a notebook's streams, it has no descriptor.
    with contextlib.redirect_stdout(notebook), contextlib.redirect_stderr(notebook), ss.local(servers=1):
        assert (ss.job().trainers, ss.job().servers) == (1, 1)
        trainer = small_trainer()
        trainer.step(np.array([3]))
        assert trainer.params()["table"][:, 0].tolist() == [1, 1, 1, 0.5, 1, 1, 1, 1]
        current_context().transport.agent.rpc_sync("server-0", print, ("a word from the server",))
        wait_until(lambda: "[server-0] a word from the server\n" in notebook.getvalue())
    assert ss.job().servers == 0

    descriptors, children = holdings()
    threads = set(threading.enumerate())
    with pytest.raises(RuntimeError, match="server-0 was killed by SIGKILL"), ss.local(servers=1):
        os.kill(current_context().transport.agent.rpc_sync("server-0", os.getpid), signal.SIGKILL)
        small_trainer().step(np.array([3]))
    assert holdings()[1] <= children
    wait_until(lambda: len(holdings()[0]) <= len(descriptors) and set(threading.enumerate()) <= threads, 30)


@pytest.mark.processes
def test_a_server_that_cannot_start_is_reported_at_once(monkeypatch, tmp_path):
    (tmp_path / "cloudpickle.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(RuntimeError, match="server-0 failed with ImportError: a broken install"), ss.local(1):
        pytest.fail("the block ran")


@pytest.mark.processes
def test_servers_end_with_a_killed_notebook_even_if_it_has_forked():
    script = (
        "import os, time, splitstep as ss\n"
        "with ss.local(servers=1):\n"
        "    if os.fork(): print('ready', flush=True)\n"
        "    time.sleep(600)\n"
    )
    with start_command([sys.executable, "-c", script]) as notebook:
        notebook.wait_for("ready")
        assert list(notebook.workers()) == ["server-0"]
        notebook.process.kill()
        wait_until(lambda: len(notebook.descendants()) == 1, 30)
        assert not notebook.workers()


@pytest.mark.parametrize(("servers", "error"), [(-1, ValueError), (10**4, ValueError), (1.5, TypeError)])
def test_a_bad_count_is_refused(servers, error):
    with pytest.raises(error, match="servers must be"), ss.local(servers):
        pytest.fail("the block ran")
