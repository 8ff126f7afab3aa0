"""Ctrl-C reaches the program wherever it comes, and leaves no lock held."""

import signal
import sys
import threading

import numpy as np
import pytest

from splitstep import rpc
from splitstep.rpc._interrupts import Lock
from splitstep.rpc._threads import Threads
from tests.rpc.cluster import agents, wait_until


def test_an_interrupt_cannot_take_an_idle_thread_without_giving_it_the_task():
    def interrupt(frame, event, _):
        if event == "c_return" and frame.f_code is Threads.run.__code__:
            raise KeyboardInterrupt

    threads, ran = Threads("test"), threading.Event()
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


def test_a_signal_never_leaves_a_lock_held():
    def interrupt(*_):
        raise KeyboardInterrupt

    def spin():
        while True:
            with lock:
                pass

    lock, previous = Lock(), signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(25):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                spin()
            assert not lock._is_owned()
    finally:
        signal.signal(signal.SIGVTALRM, previous)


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
