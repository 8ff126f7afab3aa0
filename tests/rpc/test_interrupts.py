"""Ctrl-C reaches the program wherever it comes, and leaves no lock held."""

import signal
import sys
import threading

import numpy as np
import pytest

from splitstep import rpc
from splitstep.rpc._interrupts import Condition, Lock
from splitstep.rpc._threads import ThreadPool
from tests.rpc import work
from tests.rpc.cluster import agents, wait_until


def test_an_interrupt_cannot_take_an_idle_thread_without_giving_it_the_task():
    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code is ThreadPool.run.__code__:
            raise KeyboardInterrupt

    threads, ran = ThreadPool("test"), threading.Event()
    threads.run(int)
    wait_until(lambda: threads._idle)
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.run(ran.set)
    finally:
        sys.setprofile(None)
    assert ran.wait(10)
    threads.close(10)


@pytest.mark.parametrize("kind", [Lock, Condition])
def test_a_signal_never_leaves_a_lock_held(kind):
    def interrupt(*_):
        raise KeyboardInterrupt

    def spin():
        while True:
            with lock:
                pass

    lock, previous = kind(), signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(25):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                spin()
            assert not lock._is_owned()
    finally:
        signal.signal(signal.SIGVTALRM, previous)


CALLS = {
    "sync": lambda agent, value: agent.rpc_sync(0, work.echo, (value,)),
    "async": lambda agent, value: agent.rpc_async(0, work.echo, (value,)).wait(),
    "remote": lambda agent, value: agent.remote(0, work.echo, (value,)).to_here(),
}


@pytest.mark.parametrize("style", CALLS)
def test_an_interrupt_anywhere_in_a_first_call_leaves_the_agent_able_to_call_and_shut_down(tmp_path, style):
    """Python runs signal handlers as a function starts and as a built-in one returns. This tries each."""

    def interrupt(frame, event, _):
        caller = frame.f_back if event == "call" else frame
        place = caller.f_code.co_qualname, caller.f_lineno, caller.f_lasti, event
        watched = caller.f_globals["__name__"].startswith(("splitstep.", "threading"))
        if watched and event in ("call", "c_return") and place not in tried:
            tried.append(place)
            raise KeyboardInterrupt

    array, tried = np.ones(10_000), []
    while True:
        count = len(tried)
        with agents(tmp_path, 1, rpc_timeout=20) as (agent,):
            sys.setprofile(interrupt)
            try:
                CALLS[style](agent, array)
                assert len(tried) == count, f"swallowed at {tried[-1]}"
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            print("interrupted at", tried[-1])
            assert CALLS[style](agent, array).sum() == array.size
            agent.shutdown(timeout=20)
    assert count > 30


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_freeing_what_calls_return_runs_no_code_that_could_swallow_an_interrupt(tmp_path, transport):
    with agents(tmp_path, 2, transport=transport) as (first, second):
        held = [first.rpc_sync(1, np.ones, (100_000,)), first.rpc_sync(1, rpc.RRef, (1,))]
        held += [first.rpc_sync(1, np.ones, (100_000,)), first.remote(0, abs, (1,))]
        wait_until(held[-1]._creation.done)
        second.shutdown(graceful=False)
        first.shutdown(graceful=False)  # Now these are the last users of their memory and values.
        entered = []
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_qualname))
        held.clear()
        sys.setprofile(None)
    assert entered == []
