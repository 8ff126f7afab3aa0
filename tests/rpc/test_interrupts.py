"""Ctrl-C reaches the program wherever it comes, and leaves no lock held."""

import signal
import sys
import threading

import pytest

from splitstep.rpc._interrupts import Lock
from splitstep.rpc._threads import Threads
from tests.rpc.cluster import wait_until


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
