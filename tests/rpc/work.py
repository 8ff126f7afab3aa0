"""What the tests call on other workers."""

import ctypes
import os
import threading
import time

from splitstep import rpc

events = {}
kept = {}
ended = []


def echo(value=None):
    return value


def add(a, b=0):
    return a + b


def name():
    return rpc.get_worker_info().name


def event(key):
    return events.setdefault(key, threading.Event())


def block(key, value=None):
    event(f"{key} began").set()
    assert event(key).wait(60)
    return value


def release(key):
    event(key).set()


def keep(key, value):
    kept[key] = value


def take(key):
    return kept.pop(key)


def fetch(rref):
    return rref.to_here()


def nest(depth, style):
    if depth == 0:
        return 0
    to = (rpc.get_worker_info().id + 1) % 3
    if style == "sync":
        return 1 + rpc.rpc_sync(to, nest, (depth - 1, style))
    if style == "async":
        return 1 + rpc.rpc_async(to, nest, (depth - 1, style)).wait()
    return 1 + rpc.remote(to, nest, (depth - 1, style)).to_here()


def throw(kind, *args):
    raise kind(*args)


def no_thread(*_):
    raise RuntimeError("can't start new thread")


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def fork_sleeper():
    """Leave a child that outlives this process."""
    if (pid := os.fork()) == 0:
        time.sleep(30)
        os._exit(0)
    return pid


@rpc.functions.async_execution
def forward(to, function, *args):
    return rpc.rpc_async(to, function, args).then(lambda future: future.wait())


@rpc.functions.async_execution
def not_a_future():
    return 1


class QuotaError(Exception):
    def __init__(self, user, limit):
        super().__init__(f"{user} is over {limit}")
        self.user, self.limit = user, limit


class Unloadable:
    def __reduce__(self):
        return throw, (ValueError, "cannot be loaded")


class Counter:
    def __init__(self, label="", total=0):
        self.label, self.total = label, total

    def add(self, amount):
        self.total += amount
        return self.total

    @rpc.functions.async_execution
    def add_on(self, to, amount):
        return rpc.rpc_async(to, add, (self.total, amount))

    def __del__(self):
        ended.append(self.label)


def has_ended(label):
    return label in ended
