"""`ss.local` starts servers for the current process, for notebooks and tests."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator

from splitstep._cluster.context import running
from splitstep._cluster.errors import JobError
from splitstep._launch import one_host
from splitstep._launch.events import Exited, Output, Ready
from splitstep._launch.options import LaunchOptions
from splitstep._launch.processes import LocalWorkerGroup, require_linux
from splitstep._launch.root_cause import Diagnosis, RootCause

_START_SECONDS = 600.0
_NEWS_SECONDS = 1.0
_POLL_SECONDS = 0.05


@contextlib.contextmanager
def local(servers: int = 2) -> Iterator[None]:
    """Start server processes, and make this process their only trainer.

    Leaving the block closes the Trainers made in it and ends the servers, so take what you need first.

        with ss.local(servers=2), ss.Trainer(loss_fn, optax.adagrad(0.05), init) as trainer:
            trainer.fit(batches)
            params = trainer.params()
    """
    if not isinstance(servers, int) or isinstance(servers, bool):
        raise TypeError(f"servers must be an int, not {type(servers).__name__}")
    if not 0 <= servers < one_host.MOST_PROCESSES:
        raise ValueError(f"servers must be from 0 to {one_host.MOST_PROCESSES - 1}, not {servers}")
    require_linux()
    options = LaunchOptions(servers=servers)
    with (
        one_host.fresh_settings(options) as (ours, *theirs),
        contextlib.closing(LocalWorkerGroup(one_host.commands(options, theirs))) as workers,
        contextlib.closing(_Watch(workers)) as watch,
    ):
        watch.await_ready()
        try:
            with running(ours):
                yield
        except JobError as error:
            if (failure := watch.failure_of(error.culprit)) is not None:
                error.add_note(f"{failure.traceback}{failure.message}")
            raise


class _Watch:
    """A thread that passes on what the servers print, and learns why one ends."""

    def __init__(self, workers: LocalWorkerGroup) -> None:
        self._workers = workers
        self._root_cause = RootCause(len(workers.members), freeze_timeout=math.inf)
        self._ready: set[str] = set()
        self._exited: set[str] = set()
        self._news = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="splitstep-local", daemon=True)
        self._thread.start()

    def await_ready(self) -> None:
        """Wait until every server is about to join, so that one which cannot start is reported at once."""
        with self._news:
            if not self._news.wait_for(
                lambda: self._exited or len(self._ready) == len(self._workers.members), _START_SECONDS
            ):
                raise TimeoutError(f"the servers did not start within {_START_SECONDS:.0f} s")
            if (failure := self._root_cause.verdict(time.monotonic(), final=True)) is not None:
                raise RuntimeError(f"{failure.message}\n{failure.traceback}".rstrip())

    def failure_of(self, server: str | None) -> Diagnosis | None:
        with self._news:
            self._news.wait_for(lambda: server in self._exited, _NEWS_SECONDS)
            failure = self._root_cause.verdict(time.monotonic(), final=True)
        return failure if failure is not None and failure.worker == server else None

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.is_set():
            for event in self._workers.poll(_POLL_SECONDS):
                if isinstance(event, Output):
                    # In a notebook only the Python object leads to the cell. It may have been closed.
                    text = "".join(
                        f"[{event.worker}] {line.decode(errors='replace')}\n" for line in event.lines
                    )
                    with contextlib.suppress(OSError, ValueError):
                        print(text, end="", file=sys.stderr, flush=True)
                with self._news:
                    self._root_cause.observe(event, time.monotonic())
                    if isinstance(event, Ready | Exited):
                        (self._ready if isinstance(event, Ready) else self._exited).add(event.worker)
                        self._news.notify_all()
