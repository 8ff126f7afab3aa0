"""Joining, leaving, and the registry of backends."""

import dataclasses
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from splitstep import rpc
from splitstep.rpc import backend_registry
from splitstep.rpc._agent import Deferred, current_agent, start_agent
from splitstep.rpc._membership.group import Group
from tests.rpc import work
from tests.rpc.cluster import ROOT, SECRET, agents, free_port, join, processes, wait_until

SCRIPT = """
    import multiprocessing, os, sys, threading
    from splitstep import rpc

    seen = []

    class Point:
        pass

    def note(value):
        seen.append(value)
        return Point()

    def main(rank):
        descriptors, old = len(os.listdir("/proc/self/fd")), None
        for turn in range(4):
            rpc.init_rpc(f"w{rank}", rank=rank, world_size=2)
            assert type(rpc.rpc_sync(1 - rank, note, (turn,))) is Point
            for use in (lambda: old.to_here(), lambda: rpc.rpc_sync(0, print, (old,))) if old else ():
                try:
                    use()
                    sys.exit("an old RRef was used")
                except RuntimeError as error:
                    assert "deleted when RPC shut down" in str(error), error
            old = rpc.remote(1 - rank, abs, (-turn,))
            assert old.to_here() == turn
            rpc.shutdown()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(10)
        assert seen == [0, 1, 2, 3]
        assert (threading.active_count(), len(os.listdir("/proc/self/fd"))) == (1, descriptors)
        assert not {"jax", "torch"} & set(sys.modules)

    if __name__ == "__main__":
        child = multiprocessing.get_context(sys.argv[1]).Process(target=main, args=(1,), daemon=True)
        child.start()
        main(0)
        child.join()
        sys.exit(child.exitcode)
"""


@pytest.mark.processes
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_script_needs_no_set_up_and_can_start_again(tmp_path, start_method):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    environment = {name: value for name, value in os.environ.items() if name != "SPLITSTEP_SECRET"}
    environment |= {
        "XDG_CONFIG_HOME": str(tmp_path),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(free_port()),
    }
    command = [sys.executable, tmp_path / "script.py", start_method]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    assert (tmp_path / "splitstep/secret").stat().st_mode & 0o777 == 0o600


@pytest.mark.processes
def test_the_manuals_example(tmp_path):
    (tmp_path / "example.py").write_text(
        (ROOT / "docs/rpc.md").read_text().split("```")[1].removeprefix("python")
    )
    environment = os.environ | {
        "SPLITSTEP_SECRET": SECRET,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(free_port()),
    }
    command = [sys.executable, tmp_path / "example.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("3\n[0. 2. 4.]\n", "")


@pytest.mark.processes
def test_shutdown_waits_for_calls_that_other_calls_set_off(tmp_path):
    def hop(left):
        time.sleep(0.03)
        if left:
            future = rpc.rpc_async(left % 3, work.echo)
            future.add_done_callback(lambda _: time.sleep(0.02) or rpc.rpc_async(left % 3, hop, (left - 1,)))
        else:
            rpc.rpc_async(0, work.release, (str(tmp_path),))

    with processes(tmp_path, 3):
        rpc.rpc_async(1, hop, (8,))
        rpc.shutdown()
    assert work.event(str(tmp_path)).is_set()


def test_shutdown_outwaits_the_call_timeout_but_keeps_its_own(tmp_path):
    with agents(tmp_path, 3, rpc_timeout=0.05) as group, ThreadPoolExecutor() as pool:
        patient = pool.submit(group[0].shutdown)
        with pytest.raises(rpc.RpcTimeoutError, match=r"waiting for (w0, )?w2"):
            group[1].shutdown(timeout=0.5)
        assert group[2].rpc_sync(0, abs, (-1,), timeout=30) == 1
        assert not patient.done()
        group[2].shutdown()
        assert [error.worker for error in patient.result()] == ["w1"]


def test_a_local_shutdown_ends_the_calls_under_way(tmp_path):
    with agents(tmp_path, 2) as (first, _):
        future = first.rpc_async(1, work.block, (str(tmp_path),), timeout=0)
        first.shutdown(graceful=False)
        work.release(str(tmp_path))
        with pytest.raises(RuntimeError, match="RPC was shut down on 'w0'"):
            future.wait()


def test_workers_may_end_as_soon_as_they_have_joined(tmp_path):
    def join_and_end(rank):
        start_agent(f"w{rank}", rank, 6, init_method=f"file://{tmp_path}/meet", secret=SECRET).shutdown(False)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(join_and_end, range(6)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["file", "tcp"])
def test_workers_join_and_leave_at_will(tmp_path, scheme):
    method = f"file://{tmp_path}/meet" if scheme == "file" else f"tcp://127.0.0.1:{free_port()}"

    def enter(rank):
        return start_agent(f"w{rank}", rank, None, init_method=method, secret=SECRET)

    founder, second, third = enter(2), enter(0), enter(1)
    owned = second.remote("w2", work.echo, (1,))
    slow = third.rpc_async("w2", lambda: time.sleep(0.2) or "drained")
    assert founder.shutdown() == []
    assert slow.wait() == "drained"
    with pytest.raises(rpc.WorkerLostError, match="'w2'"):
        owned.to_here()
    wait_until(lambda: second._rendezvous_server._hosting or third._rendezvous_server._hosting)
    again = enter(2)
    assert [info.name for info in again.get_worker_infos()] == ["w0", "w1", "w2"]
    assert second.rpc_sync("w2", abs, (-1,)) == again.rpc_sync("w1", abs, (-1,)) == 1
    with pytest.raises(rpc.WorkerLostError, match="'w2'"):
        owned.to_here()  # The newcomer has the name, but not the value.
    with pytest.raises(RuntimeError, match="mixes statically and dynamically"):
        start_agent("fixed", 1, 2, init_method=method, secret=SECRET)
    third.shutdown(graceful=False)
    wait_until(lambda: len(second.get_worker_infos()) == len(again.get_worker_infos()) == 2)
    assert [[error.worker for error in agent.shutdown()] for agent in (second, again)] == [["w1"]] * 2


def served():
    service = current_agent().service
    return Deferred(service) if isinstance(service, Future) else service


def test_a_newcomer_takes_the_name_and_rank_of_a_lost_worker(tmp_path, monkeypatch):
    def add_late(group, member, link, add=Group.add):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.02)  # So that the newcomer has returned from joining by then.
        return add(group, member, link)

    def enter(rank, service):
        method = f"file://{tmp_path}/meet"
        return start_agent(f"w{rank}", rank, None, service=service, init_method=method, secret=SECRET)

    monkeypatch.setattr(Group, "add", add_late)
    later = Future()
    host, bystander, replaced = enter(0, later), enter(1, "bystander"), enter(2, 0)
    for incarnation in range(1, 4):
        assert host.rpc_sync("w2", served) == bystander.rpc_async(2, served).wait() == incarnation - 1
        replaced.shutdown(graceful=False)
        replaced = enter(2, incarnation)
        assert bystander.rpc_sync("w2", served) == incarnation
        assert replaced.rpc_sync("w1", served) == "bystander"
    answer = replaced.rpc_async("w0", served)
    later.set_result("host")
    assert answer.wait() == "host"
    assert [error.worker for error in host.group.lost] == ["w2"] * 3
    for agent in (replaced, bystander, host):
        agent.shutdown()
    with pytest.raises(RuntimeError, match="this thread runs none"):
        current_agent()


def test_a_join_that_cannot_succeed_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr("splitstep.rpc._membership.joining._HANDOVER_SECONDS", 0.05)
    settings = {"init_method": f"file://{tmp_path}/meet", "secret": SECRET}
    with pytest.raises(rpc.RpcTimeoutError, match=r"join_timeout.*rank 0 has not arrived"):
        start_agent("b", 1, 2, join_timeout=0.1, **settings)
    with pytest.raises(rpc.RpcTimeoutError, match=r"Ranks \[1, 2\] did not join"):
        start_agent("a", 0, 3, join_timeout=0.1, **settings)
    with ThreadPoolExecutor() as pool:
        master = pool.submit(start_agent, "a", 0, 2, join_timeout=60, **settings)
        with pytest.raises(RuntimeError, match="world_size 3, but rank 0 has 2"):
            start_agent("b", 1, 3, **settings)
        with pytest.raises(RuntimeError, match="must be unique"):
            start_agent("a", 1, 2, **settings)
        with pytest.raises(RuntimeError, match="Rank 0 cannot take"):
            start_agent("c", 0, 2, **settings)
        for agent in (start_agent("b", 1, 2, **settings), master.result()):
            agent.shutdown(graceful=False)


def test_a_rendezvous_file_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "data").write_bytes(b"\xff results")
    with pytest.raises(ValueError, match="holds something else"):
        join(0, 1, {"init_method": f"file://{tmp_path}/data"})
    assert (tmp_path / "data").read_bytes() == b"\xff results"


@pytest.mark.parametrize(
    ("rank", "settings", "problem"),
    [
        (0, {"init_method": "http://localhost:1"}, "init_method must be"),
        (0, {"init_method": "tcp://localhost"}, "init_method must be"),
        (0, {"init_method": "env://"}, "MASTER_ADDR"),
        (0, {"init_method": "file:///no/such/directory/meet"}, "does not exist"),
        (-1, {}, "rank parameter missing"),
        (1, {}, "below world_size"),
        (0, {"transport": "udp"}, "transport"),
        (0, {"failure_timeout": 0}, "failure_timeout"),
        (0, {"secret": ""}, "secret"),
        (0, {"seed": 0, "drop_calls": 2}, "chance"),
    ],
)
def test_bad_settings_are_named(tmp_path, monkeypatch, rank, settings, problem):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match=problem):
        join(rank, 1, {"init_method": f"file://{tmp_path}/meet", **settings})


def test_the_environment_gives_the_defaults(monkeypatch):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": 0, "WORLD_SIZE": 1}
    for name, value in {**variables, "SPLITSTEP_SECRET": SECRET, "SPLITSTEP_INTERFACE": "lo"}.items():
        monkeypatch.setenv(name, str(value))
    before = set(threading.enumerate())
    rpc.init_rpc("only")
    try:
        assert (rpc.get_worker_info(), rpc.get_rpc_timeout()) == (rpc.WorkerInfo("only", 0), 60)
        with pytest.raises(RuntimeError, match="already initialized"):
            rpc.init_rpc("only")
    finally:
        rpc.shutdown()
    wait_until(lambda: set(threading.enumerate()) <= before)
    with pytest.raises(RuntimeError, match="has not been initialized"):
        rpc.rpc_sync("only", abs, (1,))


def test_backends_are_registered_and_inferred(tmp_path, monkeypatch):
    @dataclasses.dataclass(kw_only=True)
    class Options(rpc.SocketBackendOptions):
        pass

    def start(**arguments):
        started.append(arguments["name"])
        return backend_registry.init_backend(rpc.BackendType.SOCKET, **arguments)

    started = []
    monkeypatch.setattr(rpc.BackendType, "__members__", dict(rpc.BackendType.__members__))
    monkeypatch.setattr(rpc.BackendType, "MINE", None, raising=False)
    assert not backend_registry.backend_registered("MINE")
    backend = backend_registry.register_backend("MINE", Options, start)
    assert backend is rpc.BackendType.MINE is rpc.BackendType["MINE"]
    with pytest.raises(RuntimeError, match="already registered"):
        backend_registry.register_backend("MINE", Options, start)
    options = backend_registry.construct_rpc_backend_options(
        backend, 5, f"file://{tmp_path}/meet", secret=SECRET
    )
    rpc.init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
    timeout = rpc.get_rpc_timeout()
    rpc.shutdown()
    assert (started, timeout) == (["only"], 5)


@pytest.mark.parametrize(
    ("backend", "options", "problem"),
    [
        ("SOCKET", None, "member of BackendType"),
        (None, {}, "instance of RpcBackendOptions"),
        (None, rpc.RpcBackendOptions(), "Could not infer"),
        (rpc.BackendType.FAULTY, rpc.SocketBackendOptions(), "must be a `FaultyBackendOptions`"),
        (rpc.BackendType.SOCKET, rpc.FaultyBackendOptions(), "must be a `SocketBackendOptions`"),
    ],
)
def test_backend_and_options_must_match(backend, options, problem):
    with pytest.raises(TypeError, match=problem):
        rpc.init_rpc("only", backend, 0, 1, options)
