"""Memory and messages: what calls cost, and that all of it is given back."""

import ctypes
import gc
import os
from pathlib import Path

import numpy as np
import pytest

from splitstep import rpc
from splitstep.rpc._threads import Threads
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
        rrefs = [rpc.remote(2, bytes, (2000,)) for _ in range(1000)]
        rrefs[-1].to_here()
    for size in range(count // 200):
        rpc.rpc_sync(2, np.ones, (100_000 + 1000 * size,))


def test_100_000_references_and_many_large_results_leave_nothing(tmp_path):
    with processes(tmp_path, 3):
        rpc.rpc_sync(1, churn, (2000,))
        wait_for_no_references("w1", "w2")
        before = {to: rpc.rpc_sync(to, usage) for to in (1, 2)}
        rpc.rpc_sync(1, churn, (100_000,), timeout=200)
        wait_for_no_references("w1", "w2")
        for to, start in before.items():
            wait_until(lambda: (rpc.rpc_sync(to, usage) - start <= [24 << 20, 0, 10_000]).all())  # noqa: B023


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


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="This build of Python has no shared memory.")
def test_idle_shared_memory_is_returned(monkeypatch):
    pool = memory.SharedPool()
    _, segment, descriptor = pool.take(1 << 20)
    try:
        segment.write([np.ones(1 << 20, np.uint8)], 1 << 20, Threads("test"))
        block = segment.lend()[: 1 << 20]
        monkeypatch.setattr(memory, "IDLE_SECONDS", 0)
        pool.trim()
        assert block.all()
        del block
        pool.trim()
        assert os.fstat(descriptor).st_blocks * 512 < 1 << 17
    finally:
        os.close(descriptor)


def watch_in_child(array):
    """Fork, and have the child say later whether its copy of the array is still all ones."""
    go_read, go_write = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(go_read, 1)
        os._exit(int((array != 1).any()))
    return pid, go_write


def test_a_forked_childs_array_never_changes(tmp_path):
    with processes(tmp_path, 2):
        pid, go = rpc.rpc_sync(1, watch_in_child, (np.ones(100_000),))
        for _ in range(5):
            rpc.rpc_sync(1, np.sum, (np.zeros(100_000),))
        assert rpc.rpc_sync(1, lambda: os.write(go, b"x") and os.waitpid(pid, 0)[1]) == 0


def test_calls_work_where_there_is_no_shared_memory(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError("not supported")

    monkeypatch.setattr(os, "memfd_create", refuse, raising=False)
    with agents(tmp_path, 2) as (first, _):
        assert np.array_equal(first.rpc_sync(1, work.echo, (np.arange(10**6),)), np.arange(10**6))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_an_array_over_2_gib(tmp_path, transport):
    array = np.zeros((1 << 31) + 4099, np.uint8)  # Untouched pages cost the sender nothing.
    marks = [0, (1 << 31) - 1, 1 << 31, array.size - 1]
    array[marks] = [1, 2, 3, 4]
    with processes(tmp_path, 2, transport=transport, rpc_timeout=200):
        found = rpc.rpc_sync(1, lambda same: (same.size, same[marks].tolist()), (array,))
    assert found == (array.size, [1, 2, 3, 4])
