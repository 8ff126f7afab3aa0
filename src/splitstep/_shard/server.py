"""The parameter server: a process that holds a shard of each of the job's models, or copies of two."""

import resource
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from splitstep._cluster import report
from splitstep._cluster.context import ProcessContext, running
from splitstep._cluster.settings import Settings
from splitstep._cluster.tracer import Tracer
from splitstep._shard.copying import CopySource, enter
from splitstep._shard.shard import Shard, ShardSpec
from splitstep._spec.key_counts import total_counts
from splitstep._tables.keyed.access import key_counts

_REPORT_SECONDS = 0.5


class Server:
    """The service that makes shards, and says how the process is doing."""

    def __init__(self, context: ProcessContext) -> None:
        self.tracer = Tracer(context.settings.trace)
        self._context = context
        self._stats = ServerStats(context, self.tracer)

    def open(self, spec: ShardSpec) -> None:
        """Makes a shard, which is a service until the coordinator drops its model."""
        self._context.services[spec.model_number, spec.index] = Shard(self._context, spec, self.tracer)

    def stats(self) -> dict[str, Any]:
        return self._stats.read()


class ServerStats:
    """A server's memory, and the shares of time that it was busy and compiling since they were last read."""

    def __init__(self, context: ProcessContext, tracer: Tracer) -> None:
        self._context = context
        self._tracer = tracer
        self._read_at, self._before = time.perf_counter(), dict(tracer.seconds)

    def read(self) -> dict[str, Any]:
        now, seconds = time.perf_counter(), dict(self._tracer.seconds)
        shares = {name: (seconds[name] - self._before[name]) / (now - self._read_at) for name in seconds}
        self._read_at, self._before = now, seconds
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        shards = [service for service in list(self._context.services.values()) if isinstance(service, Shard)]
        index = self._context.settings.index  # A second copy is counted by the server of the first.
        keyed = total_counts(key_counts(shard.store) for shard in shards if shard.spec.index == index)
        return {
            **({"keyed": keyed} if keyed else {}),
            "busy": min(1.0, shares["compute"] + shares["compiling"]),
            "compiling": min(1.0, shares["compiling"]),
            "memory_bytes": pages * resource.getpagesize(),
        }


SERVICES: dict[Hashable, Callable[[ProcessContext], Any]] = {Server: Server, CopySource: CopySource}


def serve(settings: Settings) -> None:
    """Serves until the trainers have gone, and meanwhile keeps the launcher informed."""
    done = threading.Event()

    def keep_reporting(tracer: Tracer) -> None:
        stats = ServerStats(context, tracer)
        while not done.wait(_REPORT_SECONDS):
            report.progress(stats.read())
            tracer.flush()
        tracer.flush()

    reporter = None
    try:
        with running(settings, SERVICES) as context:
            tracer = context.services[Server].tracer
            reporter = threading.Thread(target=keep_reporting, args=(tracer,), name="splitstep-report")
            reporter.start()
            if settings.replaceable:
                enter(context, tracer)
    finally:
        done.set()
        if reporter is not None:
            reporter.join()
    if context.failure is not None:  # Under srun and its like, nothing else would say so on this host.
        raise context.failure
