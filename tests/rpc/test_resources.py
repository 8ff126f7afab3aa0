"""Memory and messages: what calls cost, and that all of it is given back."""

import ctypes
import gc
import os
import resource
from pathlib import Path

import numpy as np
import pytest

from splitstep import rpc
from splitstep.rpc._threads import ThreadPool
from splitstep.rpc._transport import memory
from tests.rpc import work
from tests.rpc.cluster import agents, processes, wait_for_no_references, wait_until


def usage():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed memory in an arena for each thread that ran.
    memory.IDLE_SECONDS = 0.1
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array(
        [pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/fd")), len(gc.get_objects())]
    )


def churn(count):
    for _ in range(count // 1000):
        rrefs = [rpc.remote(2, bytes, (10_000,)) for _ in range(1000)]
        rrefs[-1].to_here()
    for size in range(count // 100):
        rpc.rpc_sync(2, np.ones, (100_000 + 1000 * size,))


@pytest.mark.processes
def test_20_000_references_and_many_large_results_leave_nothing(tmp_path):
    with processes(tmp_path, 3):
        rpc.rpc_sync(1, churn, (2000,))
        wait_for_no_references("w1", "w2")
        before = {to: rpc.rpc_sync(to, usage) for to in (1, 2)}
        rpc.rpc_sync(1, churn, (20_000,), timeout=200)
        wait_for_no_references("w1", "w2")
        for to, start in before.items():
            wait_until(lambda: (rpc.rpc_sync(to, usage) - start <= [24 << 20, 0, 2000]).all())  # noqa: B023


def test_an_rref_goes_to_its_owner_in_no_extra_message(tmp_path):
    with agents(tmp_path, 2) as (first, second):
        counter = first.remote(1, work.Counter)
        counter.to_here()
        wait_until(counter.confirmed_by_owner)  # That reply may come second.
        before = first.traffic().messages_sent, second.traffic().messages_sent
        for _ in range(50):
            counter.rpc_sync().add(1)
            counter.rpc_async().add(1).wait()
        assert (first.traffic().messages_sent, second.traffic().messages_sent) == (
            before[0] + 100,
            before[1] + 100,
        )


def test_idle_shared_memory_is_returned(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    pool = memory.SharedPool()
    _, segment, descriptor = pool.take(1 << 20)
    try:
        segment.write([np.ones(1 << 20, np.uint8)], 1 << 20, ThreadPool("test"))
        block = memory.ReceivedSegment(descriptor).lend()[: 1 << 20]
        monkeypatch.setattr(memory, "IDLE_SECONDS", 0)
        pool.trim()
        assert block.all()
        del block
        pool.trim()
        assert os.fstat(descriptor).st_blocks * 512 < 1 << 17
    finally:
        os.close(descriptor)


def write_on_both_sides_of_a_fork(array):
    """Fork, and write to the array in both processes. The child later says whether it saw only its own."""
    (go_read, go_write), (wrote_read, wrote_write) = os.pipe(), os.pipe()
    array[2] = 4
    if (pid := os.fork()) == 0:
        array[0] = 2
        os.write(wrote_write, b"x")
        os.read(go_read, 1)
        os._exit(int(array[:3].tolist() != [2, 1, 4] or (array[3:] != 1).any()))
    os.read(wrote_read, 1)
    array[1] = 3
    return pid, go_write, array[:3].tolist()


@pytest.mark.processes
def test_after_a_fork_parent_and_child_each_have_their_own_array(tmp_path):
    with processes(tmp_path, 2):
        for _ in range(2):
            pid, go, seen = rpc.rpc_sync(1, write_on_both_sides_of_a_fork, (np.ones(100_000),))
            assert seen == [1, 3, 4]
            for number in range(5):  # Nor do later messages show through, or come out wrong.
                assert rpc.rpc_sync(1, np.ptp, (np.full(100_000, float(number)),)) == 0
            assert rpc.rpc_sync(1, os.write, (go, b"x")) and rpc.rpc_sync(1, os.waitpid, (pid, 0))[1] == 0


def test_calls_work_where_there_is_no_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory._libc, "memfd_create", lambda *_: -1)
    with agents(tmp_path, 2) as (first, _):
        assert np.array_equal(first.rpc_sync(1, work.echo, (np.arange(10**6),)), np.arange(10**6))


def use_one_arena():
    """Set glibc's M_ARENA_MAX, since each arena takes 64 MiB of address space."""
    ctypes.CDLL(None).mallopt(-8, 1)


def limit_memory(spare):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * os.sysconf("SC_PAGE_SIZE") + spare, -1))


def exchange_with_little_memory(size):
    """On the worker that is short: ask for too much, then for little."""
    for call in STYLES:
        with pytest.raises(RuntimeError, match=r"Cannot receive the result of .* from 'w0'.*memory"):
            call(0, lambda: (rpc.RRef(1), np.zeros(size, np.uint8)))
        assert call(0, abs, (-1,)) == 1


STYLES = [rpc.rpc_sync, lambda *call: rpc.rpc_async(*call).wait()]


@pytest.mark.processes
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_message_that_there_is_no_memory_for_fails_only_its_call(tmp_path, transport):
    size = 80 << 20
    with processes(tmp_path, 2, use_one_arena, transport=transport):
        rpc.rpc_sync(1, limit_memory, (size * 3 // 4,))
        rpc.rpc_sync(1, exchange_with_little_memory, (size,))
        for call in STYLES:
            with pytest.raises(RuntimeError, match=r"'w1' cannot receive the call.*memory"):
                call(1, work.echo, ([rpc.RRef(1), np.zeros(size, np.uint8)],))
            assert call(1, np.sum, (np.ones(100_000),)) == 100_000
        if transport == "auto":
            rpc.rpc_sync(1, resource.setrlimit, (resource.RLIMIT_NOFILE, (3, 1024)))
            with pytest.raises(RuntimeError, match="Too many open files"):
                rpc.rpc_async(1, np.sum, (np.ones(1_000_000),)).wait()
            rpc.rpc_sync(1, resource.setrlimit, (resource.RLIMIT_NOFILE, (1024, 1024)))
            assert rpc.rpc_async(1, np.sum, (np.ones(1_000_000),)).wait() == 1_000_000
        wait_for_no_references("w0", "w1")
        rpc.shutdown()


@pytest.mark.processes
@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.long
def test_an_array_over_2_gib(tmp_path, transport):
    array = np.zeros((1 << 31) + 4099, np.uint8)  # Untouched pages cost the sender nothing.
    marks = [0, (1 << 31) - 1, 1 << 31, array.size - 1]
    array[marks] = [1, 2, 3, 4]
    with processes(tmp_path, 2, transport=transport, rpc_timeout=200):
        found = rpc.rpc_sync(1, lambda same: (same.size, same[marks].tolist()), (array,))
    assert found == (array.size, [1, 2, 3, 4])
