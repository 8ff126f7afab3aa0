"""Runs reads and writes on a few threads, with bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from splitstep._cores import own_cores

T = TypeVar("T")

THREADS = min(8, 2 * own_cores())  # More would push each other's chunks out of the CPU's cache.
# Behind the training, each takes a core from it, and memory for its chunks that malloc keeps.
BACKGROUND_THREADS = min(4, max(1, own_cores() // 4))
_LONGEST_RUN = 32


def in_runs(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Runs tasks on threads, each taking consecutive ones so that its reads are sequential.

    Returns the results in order. Once an error or an interrupt reaches the caller, no further task begins.
    """
    length, ending = max(1, min(_LONGEST_RUN, len(tasks) // THREADS)), threading.Event()

    def run(start: int) -> list[T]:
        return [task() for task in tasks[start : start + length] if not ending.is_set()]

    runs = (partial(run, start) for start in range(0, len(tasks), length))
    return [each for results in in_parallel(runs, min(THREADS, len(tasks)), ending.set) for each in results]


def in_parallel(
    tasks: Iterable[Callable[[], T]], threads: int, hurry: Callable[[], None] = lambda: None
) -> Generator[T, None, None]:
    """Yields the tasks' results in order. Few run ahead, and none is still running once this has ended.

    However it ends, it calls `hurry` before it waits for its threads, so that long tasks can stop early.
    """
    if threads <= 1:
        yield from (task() for task in tasks)
        return
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "splitstep-checkpoint") as pool, ExitStack() as first:
        first.callback(hurry)
        for task in tasks:
            if len(running) == 2 * threads:
                yield running.popleft().result()
            try:
                running.append(pool.submit(task))
            except RuntimeError:  # The interpreter is exiting, which is when a last save may come.
                running.append(Future())
                running[-1].set_result(task())
        while running:
            yield running.popleft().result()
