"""Workers that die, freeze or are cut off, and what the others then see."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from splitstep import rpc
from splitstep.rpc._rref import DefaultAgent
from splitstep.rpc._transport.channel import CALL, RESULT, Channel
from splitstep.rpc._transport.memory import Segment
from tests.rpc import work
from tests.rpc.cluster import ROOT, agents, processes, self_signed, wait_for_no_references, wait_until


@pytest.mark.processes
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_killed_callee_is_named_and_the_others_finish(tmp_path, transport):
    with processes(tmp_path, 3, transport=transport) as workers:
        told = rpc.Future()
        DefaultAgent.get().on_worker_lost(told.set_result)
        future, rref = rpc.rpc_async(1, work.block, ("a",), timeout=0), rpc.remote(1, work.block, ("a",))
        orphan = rpc.rpc_sync(1, work.fork_sleeper)  # It must not keep its parent's connections open.
        start = time.monotonic()
        try:
            uses = (lambda: rpc.rpc_sync(1, signal.raise_signal, (signal.SIGKILL,), timeout=0), future.wait)
            for use in (*uses, rref.to_here, lambda: rpc.rpc_async(1, work.echo).wait()):
                with pytest.raises(rpc.WorkerLostError, match="'w1'") as caught:
                    use()
                assert caught.value.worker == "w1"
            assert time.monotonic() - start < 10
        finally:
            os.kill(orphan, signal.SIGKILL)
        assert told.wait().worker == "w1"
        assert rpc.rpc_sync(2, work.name) == "w2"
        with pytest.raises(rpc.WorkerLostError, match="'w1'"):
            rpc.shutdown()
        assert "'w1' was lost" in workers["w2"].finish()


@pytest.mark.processes
def test_shutdown_does_not_need_rank_0(tmp_path):
    with processes(tmp_path, 3) as workers:
        rpc.shutdown(graceful=False)
        for worker in workers.values():
            assert "'w0' was lost" in worker.finish()


def is_stopped(worker):
    threads = psutil.Process(worker.pid).threads()
    return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads)


@pytest.mark.processes
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_frozen_callee_times_out_and_is_not_lost(tmp_path, transport):
    with processes(tmp_path, 3, transport=transport, failure_timeout=3) as workers:
        rpc.rpc_sync(1, work.echo)
        rpc.rpc_async(1, work.echo).wait()
        for worker in workers.values():  # The first has connections open already, and the second none.
            os.kill(worker.pid, signal.SIGSTOP)
        wait_until(lambda: all(map(is_stopped, workers.values())))
        large = np.ones(4_000_000)
        patient = [rpc.rpc_async(to, np.sum, (large,), timeout=0) for to in workers]
        large[:] = 0
        for to in workers:
            for call in (
                lambda to: rpc.rpc_sync(to, np.sum, (large,), timeout=0.2),
                lambda to: rpc.rpc_async(to, work.echo, timeout=0.2).wait(),
                lambda to: rpc.remote(to, work.echo, timeout=0.2).to_here(),
            ):
                with pytest.raises(rpc.RpcTimeoutError, match=to):
                    call(to)
        time.sleep(2.5 if transport == "tcp" else 0)  # Past failure_timeout.
        for worker in workers.values():
            os.kill(worker.pid, signal.SIGCONT)
        assert [future.wait() for future in patient] == [4_000_000] * 2
        assert rpc.rpc_sync(1, work.name) == "w1"
        wait_for_no_references("w0", "w1", "w2")
        rpc.shutdown()


@pytest.mark.processes
def test_a_callee_that_holds_the_gil_is_not_lost(tmp_path):
    with processes(tmp_path, 2, transport="tcp", failure_timeout=3):
        busy = rpc.rpc_async(1, work.hold_gil, (4,))
        with pytest.raises(rpc.RpcTimeoutError, match="w1"):
            while not busy.done():
                rpc.rpc_sync(1, work.echo, timeout=0.2)
        assert rpc.rpc_sync(1, work.name) == "w1"
        busy.wait()
        rpc.shutdown()


@pytest.mark.processes
def test_a_host_that_is_cut_off_is_lost():
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs network namespaces and iproute2")
    command = [*isolated, sys.executable, "-m", "tests.rpc.cut_off"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert "'w1' was lost: its host stopped answering" in report.stdout, report.stderr


@pytest.mark.processes
@pytest.mark.parametrize("settings", [{}, {"seed": 2, "delay": 0.02}], ids=["socket", "faulty"])
def test_a_dead_holders_references_end_but_not_those_it_passed_on(tmp_path, settings):
    with processes(tmp_path, 3, **settings) as workers:
        rpc.rpc_sync(1, work.keep, ("alone", rpc.RRef(work.Counter(f"alone {tmp_path}"))))
        passed = rpc.RRef(work.Counter(f"passed {tmp_path}"))
        rpc.rpc_sync(1, rpc.rpc_sync, ("w2", work.keep, ("passed", passed)))
        workers["w1"].kill()
        del passed
        wait_until(lambda: work.has_ended(f"alone {tmp_path}"))
        assert rpc.rpc_sync(2, lambda: work.take("passed").rpc_sync().add(1)) == 1
        wait_until(lambda: work.has_ended(f"passed {tmp_path}"))
        wait_for_no_references("w0", "w2")


@pytest.mark.processes
def test_an_injected_failure_of_a_creating_call_surfaces_on_use(tmp_path):
    with processes(tmp_path, 2, seed=0):
        DefaultAgent.get().options.drop_calls = 1
        rref = rpc.remote(1, work.echo, (rpc.RRef(1),))
        DefaultAgent.get().options.drop_calls = 0
        for use in (rref.to_here, lambda: rpc.rpc_sync(1, work.fetch, (rref,))):
            with pytest.raises(RuntimeError, match="dropped a message to 'w1'"):
                use()
        rref = use = None
        wait_for_no_references("w0", "w1")


@pytest.mark.processes
def test_an_interrupted_call_leaves_the_group_usable(tmp_path):
    def interrupt_the_wait():
        rpc.rpc_async(1, work.block, ("a began",)).wait()
        main = threading.main_thread().ident
        wait_until(lambda: sys._current_frames()[main].f_code.co_name == "wait")
        signal.pthread_kill(main, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, interrupted)
    try:
        with processes(tmp_path, 2):
            threading.Thread(target=interrupt_the_wait).start()
            with pytest.raises(KeyboardInterrupt):
                rpc.rpc_sync(1, work.block, ("a", rpc.RRef("stale")))
            assert rpc.rpc_sync(1, work.release, ("a",)) is None
            wait_for_no_references("w0", "w1")
            rpc.shutdown()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def interrupted(*_):
    raise KeyboardInterrupt


@pytest.mark.processes
def test_a_request_interrupted_before_it_leaves_does_not_hold_up_shutdown(tmp_path, monkeypatch):
    with processes(tmp_path, 2):
        rpc.rpc_async(1, work.echo).wait()
        monkeypatch.setattr(Segment, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rpc.rpc_async(1, work.echo, (np.ones(1 << 20),), timeout=0)
        assert rpc.rpc_async(1, work.echo, (3,)).wait() == 3
        rpc.shutdown(timeout=30)


@pytest.mark.processes
def test_interrupted_encryption_ends_the_connection_at_once(tmp_path, monkeypatch):
    with processes(tmp_path, 2, **self_signed(tmp_path)):
        rpc.rpc_async(1, work.echo).wait()
        earlier = rpc.rpc_async(1, work.block, ("a",), timeout=30)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(DefaultAgent.get().group.find(1).pipeline.stream, "_seal", interrupted)
            rpc.rpc_async(1, work.echo, timeout=0)
        with pytest.raises(rpc.WorkerLostError, match="w1"):
            earlier.wait()


def test_a_connection_that_cannot_be_opened_fails_only_its_calls(tmp_path, monkeypatch):
    def exhausted(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    with agents(tmp_path, 2) as (first, _):
        with monkeypatch.context() as patch:
            patch.setattr(first._network, "dial", exhausted)
            for call in (first.rpc_sync, lambda *args: first.rpc_async(*args).wait()):
                with pytest.raises(RuntimeError, match=r"'w1'.*Too many open files"):
                    call(1, work.echo)
        assert first.rpc_async(1, abs, (-1,)).wait() == 1


@pytest.mark.parametrize("kind", [CALL, RESULT])
def test_a_message_that_there_is_no_memory_to_send_fails_only_its_call(tmp_path, monkeypatch, kind):
    def send(channel, frame, *args):
        if frame[0] == kind and frame[4]:
            raise MemoryError
        real(channel, frame, *args)

    real = Channel.send
    monkeypatch.setattr(Channel, "send", send)
    with agents(tmp_path, 2) as (first, second):
        for call in (first.rpc_sync, lambda *args: first.rpc_async(*args).wait()) * 2:
            with pytest.raises(RuntimeError, match=r"Cannot send the (call|result).*MemoryError"):
                call(1, work.echo, ([first.remote(0, abs, (1,)), np.ones(10_000)],))
            assert call(1, abs, (-1,)) == 1
        wait_until(lambda: not first.references.counts()["holds"] + second.references.counts()["holds"])


def test_with_no_thread_to_spare_calls_fail_or_finish_and_none_hangs(tmp_path, monkeypatch):
    key = str(tmp_path)
    with agents(tmp_path, 2) as (first, _):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="can't start new thread"):
            patch.setattr(first.threads, "run", work.no_thread)
            first.rpc_async(1, abs, (-1,)).wait()
        assert first.rpc_async(1, abs, (-1,)).wait() == 1
        chained = first.rpc_async(1, work.block, (key, 2)).then(rpc.Future.value)
        monkeypatch.setattr(first.threads, "run", work.no_thread)
        work.release(key)
        assert chained.wait() == 2
        monkeypatch.undo()


def test_calls_past_the_limits_are_refused_and_the_rest_finish(tmp_path, monkeypatch):
    monkeypatch.setattr("splitstep.rpc._calls.callee.MAX_RUNNING", 3)
    key = str(tmp_path)
    with agents(tmp_path, 2) as (first, _):
        futures = [first.rpc_async(1, work.block, (key, number)) for number in range(5)]
        with pytest.raises(RuntimeError, match="'w1' is running 3 calls at once"):
            futures.pop().wait()
        monkeypatch.setattr("splitstep.rpc._calls.caller.MAX_PENDING", 4)
        with pytest.raises(RuntimeError, match="4 calls are unanswered"):
            first.rpc_async(1, work.echo)
        work.release(key)
        assert [future.wait() for future in futures] == [0, 1, 2, 3]


def test_a_message_past_the_limit_is_refused(tmp_path):
    with agents(tmp_path, 2, max_message_bytes=1 << 20) as (first, _):
        with pytest.raises(RuntimeError, match=r"call of echo.*limit of 1048576 \(max_message_bytes\)"):
            first.rpc_sync(1, work.echo, (np.zeros(1 << 18),))
        with pytest.raises(RuntimeError, match=r"result of zeros.*max_message_bytes"):
            first.rpc_sync(1, np.zeros, (1 << 18,))
        assert first.rpc_sync(1, np.zeros, (1 << 16,)).size == 1 << 16
