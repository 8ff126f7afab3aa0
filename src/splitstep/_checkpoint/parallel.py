"""Runs reads and writes on a few threads, with bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from splitstep._cores import own_cores

T = TypeVar("T")

THREADS = min(8, 2 * own_cores())  # More would push each other's chunks out of the CPU's cache.
# Behind the training, each takes a core from it, and memory for its chunks that malloc keeps.
BACKGROUND_THREADS = min(4, max(1, own_cores() // 4))


def in_parallel(tasks: Iterable[Callable[[], T]], threads: int = THREADS) -> Generator[T, None, None]:
    """Yields the tasks' results in order. Few run ahead, and none is still running once this has ended."""
    if threads <= 1:
        yield from (task() for task in tasks)
        return
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(threads, "splitstep-checkpoint") as pool:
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
