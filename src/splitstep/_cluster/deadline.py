"""Puts a deadline on work that needs other trainers.

A thread inside Gloo or NCCL cannot be interrupted. So the work runs on a thread of its own, and the
caller waits for whichever comes first: the result, the deadline, or the job's failure. Work that was
given up on fails the job, so nothing is ever queued behind it.
"""

import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from splitstep._cluster.context import ProcessContext
from splitstep._cluster.errors import JobError, late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.settings import trainer_name
from splitstep._cluster.transport import NoAnswerError, Request

T = TypeVar("T")
_ANSWER_SECONDS = 1.0  # For a live trainer to answer a question, and for RPC to notice a dead one.


class _CollectiveThread:
    """The thread that runs this process's collectives, one at a time."""

    def __init__(self, context: ProcessContext) -> None:
        self.entered = 0
        self.busy = False
        self._monitor = Monitor()
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="splitstep-collectives", daemon=True)
        self._thread.start()
        context.watch(self._monitor)

    def run(self, context: ProcessContext, work: Callable[[], T], what: str, timeout: float | None) -> T:
        context.check()
        outcome: Future[T] = Future()
        self.entered += 1
        self.busy = True
        self._tasks.put((work, outcome))
        try:
            with self._monitor:
                self._monitor.wait_for(lambda: outcome.done() or self._monitor.failure, timeout)
                if outcome.done() and outcome.exception() is None:
                    return outcome.result()
                if outcome.done():  # Gloo only says that a connection closed. RPC will say whose.
                    self._monitor.wait_for(lambda: self._monitor.failure, _ANSWER_SECONDS)
            context.check()
            if not outcome.done():
                raise self._overdue(context, what, timeout)
            return outcome.result()
        except BaseException as error:
            context.fail(error)
            raise

    def stop(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while task := self._tasks.get():
            self._perform(*task)
            del task  # It holds the arrays.
            with self._monitor:
                self._monitor.notify_all()

    def _perform(self, work: Callable[[], Any], outcome: Future[Any]) -> None:
        try:
            result = work()
        except BaseException as error:
            self.busy = False
            outcome.set_exception(error)
        else:
            self.busy = False
            outcome.set_result(result)

    def _overdue(self, context: ProcessContext, what: str, timeout: float | None) -> JobError:
        """Name the trainers that do not answer or have not come; failing that, all the others."""
        others = [trainer_name(i) for i in range(context.settings.trainers) if i != context.settings.index]
        answers = [context.transport.send(name, _QUESTION, _ANSWER_SECONDS) for name in others]
        absent = []
        for name, answer in zip(others, answers, strict=True):
            try:
                if answer() < self.entered:
                    absent.append(name)
            except NoAnswerError:
                absent.append(name)
            except RuntimeError:  # It has gone, probably because it reached this deadline first.
                continue
        return late(absent or others, what, timeout)


_runner: _CollectiveThread | None = None


def within(context: ProcessContext, timeout: float | None, what: str, work: Callable[[], T]) -> T:
    """Return `work()`, which every trainer runs now, or raise a JobError that names who did not."""
    global _runner
    _runner = _runner or _CollectiveThread(context)
    return _runner.run(context, work, what, timeout)


def stop() -> None:
    """End the thread at exit. If it is stuck, end the process: the framework would wait for it for ever."""
    if _runner is None:
        return
    if not _runner.busy:
        _runner.stop()
        return
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _entered(_: ProcessContext) -> int:
    return 0 if _runner is None else _runner.entered


_QUESTION = Request(ProcessContext, _entered, ())
