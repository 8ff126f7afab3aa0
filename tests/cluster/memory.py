"""A whole job in one process: a thread for each trainer, and a network that a seed makes unkind.

    losses = run_cluster(lambda job: train(job), trainers=3, servers=2, seed=7)

Every message is pickled, so the processes share no object.
"""

import concurrent.futures
import contextlib
import contextvars
import pickle
import random
import threading
from collections import Counter
from concurrent.futures import Future, InvalidStateError

import cloudpickle

import splitstep as ss
from splitstep._cluster.context import ProcessContext, thread_context
from splitstep._cluster.errors import JobError, lost
from splitstep._cluster.settings import COORDINATOR, Settings
from splitstep._cluster.transport import NoAnswerError
from splitstep._shard.server import Server
from tests.jobs import DEADLINE

# The messages of a step and of the barrier, which must be harmless to repeat.
REPEATABLE = {"pull", "push", "report", "_commit", "reduce", "install", "collective", "poll"}


class Network:
    """Delivers each message on a thread of its own. With a seed it delays, reorders and repeats them."""

    def __init__(self, seed=None):
        self.delivered = Counter()
        self._random = None if seed is None else random.Random(seed)
        self._endpoints, self._unanswered, self._lost = {}, {}, set()
        self._lock = threading.Lock()

    def connect(self, settings, endpoint):
        self._endpoints[settings.name] = endpoint
        return _Transport(self, settings.name, endpoint)

    def post(self, process, request):
        answer, data = Future(), cloudpickle.dumps(request)
        with self._lock:
            if process in self._lost:
                answer.set_result(None)
                return answer
            self._unanswered[answer] = process
            name = getattr(request.method, "__name__", "")
            delays = self._delays(name)
            self.delivered[name] += len(delays)
        for delay in delays:
            timer = threading.Timer(delay, self._deliver, (process, data, answer))
            timer.daemon = True
            timer.start()
        return answer

    def lose(self, process):
        """Takes a process off the network, as when it is killed."""
        with self._lock:
            self._lost.add(process)
            answers = [answer for answer, name in self._unanswered.items() if name == process]
        for name, endpoint in self._endpoints.items():
            if name != process:
                endpoint.on_lost(lost(process))
        for answer in answers:
            self._settle(answer, None)

    def _delays(self, name):
        if self._random is None:
            return [0]
        copies = 1 + (name in REPEATABLE and self._random.random() < 0.3)
        # A repeat may come several steps late.
        return [self._random.choice([0, 0, 0.001, 0.004]) * (1 + 9 * copy) for copy in range(copies)]

    def _deliver(self, process, data, answer):
        def reply(result, failed=False):
            self._settle(answer, cloudpickle.dumps((result, failed)))

        try:
            result = self._endpoints[process].serve(pickle.loads(data))
        except Exception as error:
            return reply(error, failed=True)
        if isinstance(result, Future):
            return result.add_done_callback(lambda done: reply(done.result()))
        return reply(result)

    def _settle(self, answer, data):
        with self._lock:
            self._unanswered.pop(answer, None)
        with contextlib.suppress(InvalidStateError):
            answer.set_result(data)


class _Transport:
    def __init__(self, network, name, endpoint):
        self._network, self._name, self._endpoint = network, name, endpoint

    def call(self, process, request, timeout):
        return self.send(process, request, timeout)()

    def send(self, process, request, timeout):
        answer = self._network.post(process, request)

        def wait():
            if not concurrent.futures.wait([answer], timeout).done:
                raise NoAnswerError
            if answer.result() is None:
                raise self._endpoint.on_lost(lost(process))
            result, failed = pickle.loads(answer.result())
            if failed:
                raise result
            return result

        return wait

    def close(self, graceful):
        if not graceful:
            self._network.lose(self._name)


def run_cluster(script, trainers=1, servers=0, *, seed=None, network=None, **settings):
    """What `script(job)` returns on each trainer. Raises the error that caused the others, if any."""
    network = network or Network(seed)
    places = [("server", index) for index in range(servers)] + [(COORDINATOR, 0)] * (trainers > 1)
    results, errors = [None] * trainers, []
    everyone_joined = threading.Barrier(trainers)

    def context_of(role, index):
        return ProcessContext(Settings(role, index, trainers, servers, **settings))

    def train(index):
        context = context_of("trainer", index)
        thread_context.set(context)
        try:
            with context.joined(network.connect):
                everyone_joined.wait()
                try:
                    results[index] = script(ss.job())
                except BaseException as error:
                    errors.append(error)  # Before leaving makes the others fail.
                    raise
        except BaseException as error:
            errors.append(error)

    with contextlib.ExitStack() as stack:
        for role, index in places:
            context = context_of(role, index)
            if role == "server":
                context.services[Server] = Server(context)
            stack.enter_context(context.joined(network.connect))
        threads = [
            threading.Thread(target=contextvars.Context().run, args=(train, index), daemon=True)
            for index in range(trainers)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(DEADLINE)
            assert not thread.is_alive(), f"still running after {DEADLINE} s, with the errors {errors}"
    if errors:
        raise min(errors, key=lambda error: isinstance(error, JobError))
    return results
