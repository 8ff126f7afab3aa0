"""A shard of the params and their optimizer state, and the process that serves shards."""

import threading

from splitstep._cluster import report, running, session
from splitstep._cluster.settings import Settings
from splitstep._server.load import Load
from splitstep._server.meter import SERVER_METER
from splitstep._server.shard import Shard

__all__ = ["Shard", "serve"]

_REPORT_SECONDS = 0.5


def serve(settings: Settings) -> None:
    """Serves until the trainers have gone. They make the shards, by RPC."""
    done, load = threading.Event(), Load()

    def keep_reporting() -> None:
        while not done.wait(_REPORT_SECONDS):
            report.progress(load.read())
            SERVER_METER.flush()

    reporter = threading.Thread(target=keep_reporting, name="splitstep-report")
    reporter.start()
    try:
        with running(settings):
            member = session()
        if member.failure is not None:  # Under srun and its like, nothing else would say so on this host.
            raise member.failure
    finally:
        done.set()
        reporter.join()
        SERVER_METER.flush()
