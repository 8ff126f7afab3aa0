"""A whole job in one process: a thread for each trainer, and a network that a seed makes unkind.

    losses = run_cluster(lambda job: train(job), trainers=3, servers=2, seed=7)

Every message is pickled, so the processes share no object.
"""

import concurrent.futures
import contextlib
import contextvars
import pickle
import queue
import random
import threading
import time
from collections import Counter
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from typing import NamedTuple

import cloudpickle

import splitstep as ss
from splitstep._cluster.context import ProcessContext, thread_context
from splitstep._cluster.coordinator import Coordinator
from splitstep._cluster.errors import JobError, ViewChanged
from splitstep._cluster.settings import COORDINATOR, Settings
from splitstep._cluster.transport import NoAnswerError
from splitstep._shard.copying import enter
from splitstep._shard.server import SERVICES, Server
from tests.jobs import DEADLINE

# The messages of a step and of the barrier, which must be harmless to repeat.
REPEATABLE = {"pull", "push", "report", "_commit", "reduce", "install", "collective", "poll"}


class Killed(BaseException):
    """Unwinds the thread of a process that is lost, at its next message."""


class Message(NamedTuple):
    """A call at one of the moments at which a fault can strike."""

    moment: str  # "send", or "reply": it has been carried out, and the caller does not know yet.
    sender: str
    receiver: str
    method: str
    op: str | None  # The kind of a collective.


class Network:
    """Delivers each message on a thread of its own. With a seed it delays, reorders and repeats them.

    Attributes:
        watch: Called with each `Message`, under a lock. It may lose or freeze processes.
        on_lost: Called with the address of each process that is lost.
    """

    def __init__(self, seed=None):
        self.delivered = Counter()
        self.watch = self.on_lost = lambda _: None
        self.lost = set()
        self.threads = _Threads()
        self._random = None if seed is None else random.Random(seed)
        self._endpoints, self._unanswered, self._frozen = {}, {}, {}
        self._lock = threading.RLock()

    def connect(self, settings, endpoint):
        with self._lock:
            self._endpoints[settings.address] = endpoint
        return _Transport(self, settings.address, endpoint)

    def post(self, sender, receiver, request):
        answer, data = Future(), _pickled(request)
        method = getattr(request.method, "__name__", "")
        message = Message(
            "send", sender, receiver, method, request.args[1].kind if method == "collective" else None
        )
        with self._lock:
            self.watch(message)
            if self.lost & {sender, receiver}:
                answer.set_result(None)
                return answer
            self._unanswered[answer] = {sender, receiver}
            delays = self._delays(method)
            self.delivered[method] += len(delays)
        for delay in delays:
            self.threads.later(delay, self._deliver, message, data, answer)
        return answer

    def lose(self, address):
        """Takes a process off the network, as when it is killed."""
        with self._lock:
            if address in self.lost:
                return
            self.lost.add(address)
            answers = [answer for answer, ends in self._unanswered.items() if address in ends]
            others = [endpoint for name, endpoint in self._endpoints.items() if name not in self.lost]
            self.thaw(address)

        def notice():
            for endpoint in others:
                endpoint.on_lost(address)
            for answer in answers:
                self._settle(answer, None)
            self.on_lost(address)

        self.threads.later(0, notice)

    def freeze(self, address):
        """Holds back all that a process sends or is sent."""
        self._frozen[address] = threading.Event()

    def thaw(self, address):
        self._frozen.pop(address, threading.Event()).set()

    def _delays(self, name):
        if self._random is None:
            return [0]
        copies = 1 + (name in REPEATABLE and self._random.random() < 0.3)
        # A repeat may come several steps late.
        return [self._random.choice([0, 0, 0.001, 0.004]) * (1 + 9 * copy) for copy in range(copies)]

    def _deliver(self, message, data, answer):
        def reply(result, failed=False):
            with self._lock:
                self.watch(message._replace(moment="reply"))
                delivered = not self.lost & {message.sender, message.receiver}
            self._settle(answer, _pickled((result, failed)) if delivered else None)

        for address in message.sender, message.receiver:
            if (thawed := self._frozen.get(address)) is not None:
                thawed.wait(DEADLINE)
        if message.receiver in self.lost:
            return None
        try:
            result = self._endpoints[message.receiver].serve(pickle.loads(data))
        except Exception as error:
            return reply(error, failed=True)
        except Killed:
            return None
        if isinstance(result, Future):
            return result.add_done_callback(lambda done: reply(done.result()))
        return reply(result)

    def _settle(self, answer, data):
        with self._lock:
            self._unanswered.pop(answer, None)
        with contextlib.suppress(InvalidStateError):
            answer.set_result(data)


def _pickled(value):
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)  # Several times as fast.
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(value)


class _Threads:
    """Gives each call a thread. Starting one costs more than most calls, so idle ones are reused."""

    def __init__(self):
        self._idle, self._closed = [], False
        self._lock = threading.Lock()

    def later(self, seconds, function, *args):
        with self._lock:
            calls = self._idle.pop() if self._idle else None
        if calls is None:
            calls = queue.SimpleQueue()
            threading.Thread(target=self._work, args=(calls,), daemon=True).start()
        calls.put((seconds, function, args))

    def close(self):
        """Ends the idle threads, and each other when its call returns."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _work(self, calls):
        while call := calls.get():
            seconds, function, args = call
            if seconds:
                time.sleep(seconds)
            function(*args)
            del call, function, args  # Tests check what is freed.
            with self._lock:
                if self._closed:
                    return
                self._idle.append(calls)


class _Transport:
    def __init__(self, network, address, endpoint):
        self._network, self._address, self._endpoint = network, address, endpoint

    def call(self, process, request, timeout):
        return self.send(process, request, timeout)()

    def send(self, process, request, timeout):
        answer = self._network.post(self._address, process, request)

        def wait():
            if not concurrent.futures.wait([answer], timeout).done:
                raise NoAnswerError
            if answer.result() is None:
                if self._address in self._network.lost and self._endpoint.settings.replaceable:
                    raise Killed if threading.current_thread().name != "splitstep-save" else ViewChanged()
                raise self._endpoint.on_lost(process)
            result, failed = pickle.loads(answer.result())
            if failed:
                raise result
            return result

        return wait

    def close(self, graceful):
        if not graceful:
            self._network.lose(self._address)


class _Cluster:
    """The launcher's part: it starts the processes, and replaces those that are lost."""

    def __init__(self, script, network, settings):
        self.results, self.errors = {}, []
        self._script, self._network, self._settings = script, network, settings
        self._threads = []
        self._all_connected = threading.Barrier(settings.trainers + settings.servers)
        self._coordinator = None

    def run(self):
        settings = self._settings
        with contextlib.ExitStack() as stack:
            stack.callback(self._network.threads.close)
            if settings.has_coordinator:
                context = self._coordinator = ProcessContext(replace(settings, role=COORDINATOR))
                stack.enter_context(context.joined(self._network.connect))
            if settings.replaceable:
                self._network.on_lost = self._replace
                context.services[Coordinator]._outbox.announce = self._hear
            for role, count in ("server", settings.servers), ("trainer", settings.trainers):
                for index in range(count):
                    self._start(replace(settings, role=role, index=index))
            for thread in self._threads:  # It grows meanwhile.
                thread.join(DEADLINE)
                assert not thread.is_alive(), f"{thread.name} still runs, with the errors {self.errors}"
            if settings.replaceable:
                context.services[Coordinator].await_end().result(DEADLINE)
                for thread in self._threads:
                    thread.join(DEADLINE)

    def _hear(self, news, address):
        if news == "lost":
            self._network.thaw(address)  # What it has sent meanwhile must not count.
            self._network.threads.later(0.01, self._network.lose, address)

    def _replace(self, address):
        name, _, incarnation = address.partition(":")
        role, _, index = name.partition("-")
        coordinator = self._coordinator.services[Coordinator]
        if not (
            self.errors
            or coordinator.await_end().done()
            or (coordinator.members.has_left(int(index)) and role == "trainer")
        ):
            self._start(
                replace(self._settings, role=role, index=int(index), incarnation=int(incarnation or 0) + 1)
            )

    def _start(self, settings):
        run = contextvars.Context().run
        thread = threading.Thread(target=run, args=(self._live, settings), name=settings.address, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _live(self, settings):
        context = ProcessContext(settings)
        thread_context.set(context)
        if settings.role == "server":
            context.services |= {key: make(context) for key, make in SERVICES.items()}

        def connect(*arguments):
            transport = self._network.connect(*arguments)
            if not settings.incarnation:
                self._all_connected.wait(DEADLINE)
            return transport

        def note(error):
            if settings.role == "trainer" and not (
                settings.replaceable and settings.address in self._given_up()
            ):
                self.errors.append(error)

        try:
            with context.joined(connect):
                if settings.role == "server":
                    return enter(context, context.services[Server].tracer) if settings.replaceable else None
                try:
                    result = self._script(ss.job())
                except BaseException as error:
                    note(error)  # Before leaving makes the others fail.
                    raise
                self.results[settings.index] = result
        except BaseException as error:
            note(error)

    def _given_up(self):
        return self._network.lost | self._coordinator.services[Coordinator].members.lost


def run_cluster(script, trainers=1, servers=0, *, seed=None, network=None, **settings):
    """What `script(job)` returns on each trainer. Raises the error that caused the others, if any."""
    cluster = _Cluster(
        script, network or Network(seed), Settings(trainers=trainers, servers=servers, **settings)
    )
    cluster.run()
    if cluster.errors:
        raise min(cluster.errors, key=lambda error: isinstance(error, JobError))
    return [cluster.results[index] for index in range(trainers)]
