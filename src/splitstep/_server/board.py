"""Where shards meet between the stages of an update. One lives on server 0."""

from splitstep._cluster import session
from splitstep._cluster.errors import late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.settings import server_name
from splitstep._server.rounds import Partials, Reductions
from splitstep._spec.arrays import NDArray


class Board:
    def __init__(self, servers: int, timeout: float | None) -> None:
        self._servers = servers
        self._timeout = timeout
        self._reductions = Reductions()
        self._monitor = Monitor()
        session().watch(self._monitor)

    def set_timeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    def exchange(self, partials: Partials) -> list[NDArray]:
        def overdue() -> BaseException:
            absent = self._reductions.absent(partials)
            names = [server_name(shard) if shard < self._servers else "the trainers" for shard in absent]
            return late(names, "the optimizer's update", self._timeout)

        with self._monitor:
            self._reductions.post(partials)
            self._monitor.notify_all()
            self._monitor.until(lambda: not self._reductions.absent(partials), self._timeout, overdue)
            return self._reductions.totals(partials)

    def fail(self, error: BaseException) -> None:
        """A shard that cannot post passes its error on to those who wait for it."""
        self._monitor.fail(error)
