"""Who is in a job, and which servers hold each shard: a state machine with no I/O.

A process is known by its *address*, which is its name and its incarnation, so nothing meant for a lost
process reaches its replacement. The *epoch* counts the changes. Each one breaks off whatever has not been
committed, and the trainers do that again under the new view.
"""

from dataclasses import dataclass, replace

from splitstep._cluster.settings import Settings, name_at, server_name, trainer_name


@dataclass(frozen=True)
class ClusterView:
    """The servers of one epoch. Shard i is on server i, and its second copy on the next one."""

    epoch: int
    servers: tuple[str | None, ...]  # Their addresses; `None` for one that does not hold its shards.
    copies: int

    def holders(self, shard: int) -> list[str]:
        """The addresses of the servers that hold a shard. Reads go to the first."""
        places = [self.servers[(shard + copy) % len(self.servers)] for copy in range(self.copies)]
        return [address for address in places if address is not None]

    def placements(self, shards: int) -> list[tuple[int, str]]:
        """Returns the shard and the server's address for each copy of each shard.

        Those that are read come first, since trainers wait for them. A small model has fewer shards than the
        job has servers.
        """
        holders = list(map(self.holders, range(shards)))
        return [
            (s, some[copy]) for copy in range(self.copies) for s, some in enumerate(holders) if some[copy:]
        ]

    def shards_of(self, server: int) -> list[int]:
        return [(server - copy) % len(self.servers) for copy in range(self.copies)]


def first_view(settings: Settings) -> ClusterView:
    """The view of a job in which nothing has been lost."""
    return ClusterView(0, tuple(map(server_name, range(settings.servers))), settings.copies)


class Membership:
    """The coordinator's record of a job's processes. If none can be replaced, it never changes.

    Attributes:
        lost: The addresses whose messages no longer count.
        returning: The ranks of the trainers that have been lost, and are not yet in step again.
    """

    def __init__(self, settings: Settings) -> None:
        names = [*map(trainer_name, range(settings.trainers)), *map(server_name, range(settings.servers))]
        self.view = first_view(settings)
        self.addresses = {} if settings.replaceable else {name: name for name in names}
        self.lost: set[str] = set()
        self.returning: set[int] = set()
        self._trainers = {name: rank for rank, name in enumerate(names[: settings.trainers])}
        self._servers = {name: index for index, name in enumerate(names[settings.trainers :])}
        self._copying: set[str] = set()
        self._left: set[str] = set()
        self._started = not settings.replaceable  # Whether every server has come.
        if settings.replaceable:
            self.view = replace(self.view, servers=(None,) * settings.servers)

    @property
    def settled(self) -> bool:
        """Whether the trainers may use the view. While a server is copying, nothing may be committed."""
        return self._started and not self._copying

    @property
    def over(self) -> bool:
        """Whether every trainer has left."""
        return len(self._left) == len(self._trainers)

    def rank_at(self, address: str) -> int | None:
        """The rank of the trainer with this address, or `None` for a server."""
        return self._trainers.get(name_at(address))

    def enter(self, address: str) -> bool:
        """Admits a process whose predecessor is lost. Returns whether it must copy shards."""
        name = name_at(address)
        self.addresses[name] = address
        if name not in self._servers:
            if address != name:
                self.returning.add(self._trainers[name])
            return False
        if not self._started:
            self._seat(name, address)
            self._started = None not in self.view.servers
            return False
        self._copying.add(address)
        self._next_epoch()
        return True

    def copied(self, address: str) -> None:
        self._copying.discard(address)
        self._seat(name_at(address), address)

    def lose(self, address: str) -> bool:
        """Shuts a process out for good. Returns whether that is news."""
        name = name_at(address)
        if address in self.lost or name in self._left or self.over:
            return False
        self.lost.add(address)
        if self.addresses.get(name) == address:
            del self.addresses[name]
            self._copying.discard(address)
            if name in self._servers:
                self._seat(name, None)
            else:
                self._next_epoch()
        if name in self._trainers and name not in self.addresses:
            self.returning.add(self._trainers[name])
        return True

    def leave(self, rank: int) -> None:
        self._left.add(trainer_name(rank))

    def has_left(self, rank: int) -> bool:
        return trainer_name(rank) in self._left

    def orphan(self) -> int | None:
        """A shard of which no copy is left."""
        shards = range(len(self.view.servers) * self._started)
        return next((shard for shard in shards if not self.view.holders(shard)), None)

    def _seat(self, name: str, address: str | None) -> None:
        servers = list(self.view.servers)
        servers[self._servers[name]] = address
        self.view = ClusterView(self.view.epoch + 1, tuple(servers), self.view.copies)

    def _next_epoch(self) -> None:
        self.view = replace(self.view, epoch=self.view.epoch + 1)
