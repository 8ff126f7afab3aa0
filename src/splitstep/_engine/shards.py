"""Sends a trainer's pulls and pushes to the shards, local or remote."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from splitstep._cluster.client import CoordinatorClient
from splitstep._cluster.errors import JobError, ViewChanged
from splitstep._cluster.stubs import Stub
from splitstep._cluster.tracer import Tracer
from splitstep._shard.server import Server
from splitstep._shard.shard import Shard, ShardSpec
from splitstep._spec.arrays import Array, Gradient, NDArray, Rows, Scratch, aligned_zeros
from splitstep._spec.key_counts import total_counts
from splitstep._spec.keyed import KeyedRows, shard_of
from splitstep._spec.layout import Layout, Partition
from splitstep._spec.messages import Pull, Push
from splitstep._tables.ids import UniqueIds
from splitstep._tables.keyed import access
from splitstep._tables.rule import UpdateRule
from splitstep._tables.store import Store

A = TypeVar("A")
T = TypeVar("T")
PIECE_BYTES = 1 << 26


class _Routes(NamedTuple):
    every: list[tuple[int, Stub[Shard]]]  # Each copy of each remote shard.
    first: dict[int, Stub[Shard]]


class ShardGroup:
    """The shards of one layout, as one trainer sees them.

    What changes a shard goes to all its copies, and a read to the first. If a server is lost, reads go to the
    next copy.

    Attributes:
        version: The commits that a read must see.
        local: The shard inside this trainer, if the layout has one.
    """

    def __init__(
        self, client: CoordinatorClient, tracer: Tracer, layout: Layout, timeout: float | None, arrays: int
    ) -> None:
        """Makes the shard inside this trainer, if the layout has one.

        The model's first `arrays` are the user's: they are started, saved and restored.
        """
        assert client.model is not None
        self.layout = layout
        self.version = 0
        self._client = client
        self._number = client.model
        self._tracer = tracer
        self._timeout = timeout
        self._arrays = arrays
        self._receipts: list[Callable[[], None]] = []
        self._recovery = client.context.recovery
        self._routes: tuple[int, _Routes] = -1, _Routes([], {})  # With the epoch that they are for.
        self.local = self._make_local()

    def open(self) -> None:
        """Has the servers make their shards, anew if they had them. All trainers call it together."""

        def open_all() -> None:
            placements = self._recovery.view.placements(self.layout.servers)
            sends = [(self._server(address), self._spec(s)) for s, address in placements]
            timeout = self._client.timeout
            _wait_for_all(dict(enumerate(server.send(timeout, Server.open, spec) for server, spec in sends)))

        if self.layout.servers:
            self._client.one("start-up", open_all)

    @property
    def mine(self) -> range:
        """The shards that this trainer fills. Trainer 0 sees to the servers."""
        return self.layout.shards[self.layout.servers if self._client.rank else 0 :]

    def partitions(self, shard: int) -> dict[int, Partition]:
        """A shard's partitions of the user's arrays."""
        return {n: partition for n, partition in self.layout.partitions[shard].items() if n < self._arrays}

    def pull(self, ids: UniqueIds, whole: Collection[int], scratch: Scratch) -> dict[int, Array]:
        """Fetches, by param, a buffer that begins with a table's rows in `ids`, or a `whole` param.

        The values may lie in `scratch` or in the local shard, so they last only until either is next used.
        """
        layout, store = self.layout, self.local and self.local.store
        params = {p: scratch.rows(p, layout.model.params[p], rows) for p, rows in ids.capacities.items()}
        wanted: dict[int, dict[int, NDArray | None]] = defaultdict(dict)
        targets: dict[tuple[int, int], NDArray] = {}
        own = {}
        for param, shard, rows, span, _ in ids.parts:
            if shard == layout.local:
                own[param] = rows, params[param][span]
            elif len(rows):
                wanted[shard][param], targets[shard, param] = rows, params[param][span]
        for param in whole:
            holders = layout.places[param]
            if store and holders[0] == layout.local:
                params[param] = store.array(param)
                continue
            if len(holders) > 1:
                spec = layout.model.params[param]
                params[param] = scratch.rows(param, spec, spec.rows)
                targets |= {(s, param): params[param][i :: len(holders)] for i, s in enumerate(holders)}
            for shard in holders:
                wanted[shard][param] = None
        if store and own:
            access.gather(store, own)
        for shard, values in self._pull(wanted).items() if wanted else ():
            for param, array in values.items():
                if (shard, param) in targets:
                    targets[shard, param][...] = array
                else:
                    params[param] = array
        return params

    def split(self, arrays: Mapping[int, Array], ids: UniqueIds) -> dict[int, dict[int, Gradient]]:
        """Cuts arrays that are shaped as `pull` returns them into each shard's part."""
        layout = self.layout
        parts: dict[int, dict[int, Gradient]] = {shard: {} for shard in layout.shards}
        buffers = {param: np.asarray(arrays[param]) for param in ids.capacities if param in arrays}
        for param, shard, rows, span, bound in ids.parts:
            if param in buffers:
                counts = ids.occurrences[param][span] if param in ids.occurrences else None
                parts[shard][param] = Rows(rows, buffers[param][span], bound, counts)
        for param in arrays.keys() - buffers.keys():
            if param in layout.local_params:
                parts[layout.local][param] = arrays[param]  # It may stay on its device.
                continue
            for shard in layout.places[param]:
                parts[shard][param] = np.asarray(arrays[param])[layout.partitions[shard][param].selector]
        return parts

    def push(self, pushes: Sequence[Push]) -> None:
        """Sends each remote shard its push. `await_pushes` waits until they are staged."""
        # Nobody reads a second copy, so only this keeps it from falling behind.
        timeout, after = self._client.timeout, self.version if self._recovery.view.copies > 1 else 0
        with self._tracer.span("transfer", "push"):
            self._receipts += [
                stub.send(timeout, Shard.push, pushes[s], after) for s, stub in self._stubs.every
            ]

    def await_pushes(self) -> None:
        if self._receipts:
            receipts, self._receipts = self._receipts, []
            with self._client.fatal():
                _wait_for_all(dict(enumerate(receipts)))

    def install(self, key: str, rules: Sequence[UpdateRule]) -> None:
        """Gives each remote shard its rule."""
        timeout, shards = self._client.timeout, len(self.layout.shards)
        waits = [stub.send(timeout, Shard.install, key, rules[s], shards) for s, stub in self._stubs.every]
        _wait_for_all(dict(enumerate(waits)))

    def run(self, tasks: Mapping[int, Callable[[Store], T]]) -> dict[int, T]:
        """Runs a task on the store of every copy of each of these shards, at the same time."""
        return self._despite_losses(lambda: self._run(tasks, self._stubs.every))

    def query(self, tasks: Mapping[int, Callable[[Store], T]]) -> dict[int, T]:
        """Runs a task that changes nothing on one copy of each of these shards, at the same time."""
        return self._despite_losses(lambda: self._run(tasks, self._stubs.first.items()))

    def defer(self, tasks: Mapping[int, Callable[[Store], Callable[[A], T]]]) -> Callable[[A], dict[int, T]]:
        """Runs tasks that each leave a function on their shard. Returns what calls those functions, once.

        Any thread may make that call, and commits go on during it.
        """
        local, timeout, here = self.local, self._client.timeout, self.layout.local
        stubs = {s: self._stubs.first[s] for s in tasks if s != here}

        def on_all(method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
            waits = {s: stub.send(timeout, method, *arguments[s]) for s, stub in stubs.items()}
            own = {here: partial(method, local, *arguments[here])} if here in tasks else {}
            return _wait_for_all({**own, **waits})

        on_all(Shard.defer, {shard: (self.version, task) for shard, task in tasks.items()})
        return lambda argument: on_all(Shard.finish_deferred, dict.fromkeys(tasks, (argument,)))

    def flush(self) -> None:
        """Waits until the servers have applied every commit so far. Raises the error of one that failed."""
        self._pull({server: {} for server in range(self.layout.servers)})

    def read(self, numbers: Collection[int]) -> list[Any]:
        """Whole copies of these arrays. Those of a keyed table and of its optimizer state are `KeyedRows`."""
        specs, keyed_by = self.layout.model.arrays, self.layout.model.keyed_by
        arrays = {n: aligned_zeros(specs[n].shape, specs[n].dtype) for n in numbers if n not in keyed_by}
        for pieces in self._pieces({number: self.layout.sources(number) for number in arrays}):
            for shard, values in self._pull(pieces).items():
                for number, piece in values.items():
                    self._piece(arrays[number], shard, number, pieces[shard][number])[...] = piece
        keys = {param: self._stored_keys(param) for param in {keyed_by[n] for n in numbers if n in keyed_by}}
        return [arrays[n] if n in arrays else self._read_keys(n, keys[keyed_by[n]]) for n in numbers]

    def key_counts(self) -> dict[str, dict[str, int]]:
        """By keyed table's path: its rows, candidates, admissions and expiries, over all the shards."""
        shards = {shard for param in self.layout.model.keyed for shard in self.layout.places[param]}
        return total_counts(self.query(dict.fromkeys(shards, access.key_counts)).values())

    def write(self, arrays: Mapping[int, NDArray], shards: Collection[int]) -> None:
        """Sets the partitions on `shards` from whole arrays."""
        held = self.layout.partitions
        holders = {n: [s for s in shards if n in held[s]] for n in arrays if n < self._arrays}
        for pieces in self._pieces(holders):
            self.run(
                {
                    shard: partial(
                        _write, pieces={n: (r, self._piece(arrays[n], shard, n, r)) for n, r in rows.items()}
                    )
                    for shard, rows in pieces.items()
                }
            )

    def write_rows(self, number: int, start: int, values: NDArray) -> None:
        """Sets consecutive rows of an array, on the shards in `mine`."""
        tasks = {}
        for shard in self.mine:
            if partition := self.layout.partitions[shard].get(number):
                own = values[(partition.index - start) % partition.count :: partition.count]
                first = len(range(partition.index, start, partition.count))
                tasks[shard] = partial(_write, pieces={number: (slice(first, first + len(own)), own)})
        self.run(tasks)

    def fill(self, values: Mapping[int, NDArray]) -> None:
        """Sets every element of each of these arrays to a scalar, on the shards in `mine`."""
        held = self.layout.partitions
        pieces = {s: {n: (None, value) for n, value in values.items() if n in held[s]} for s in self.mine}
        self.run({shard: partial(_write, pieces=own) for shard, own in pieces.items() if own})

    def move(self, layout: Layout) -> None:
        """Brings into every trainer the params that `layout` puts there. All trainers call it together."""
        numbers = list(layout.partitions[layout.local]) if layout.local_params else []
        arrays = dict(zip(numbers, self.read(numbers), strict=True))
        self._client.stage("placement")
        self.layout = layout
        self.local = self._make_local()
        self.write(arrays, layout.shards[layout.servers :])
        self.run({shard: partial(Store.keep, numbers=list(layout.partitions[shard])) for shard in self.mine})

    def server_stats(self) -> list[dict[str, object]]:
        """The figures of each server that is not lost."""

        def ask() -> dict[int, dict[str, object]]:
            addresses = filter(None, self._recovery.view.servers[: self.layout.servers])
            waits = [self._server(address).send(self._client.timeout, Server.stats) for address in addresses]
            return _wait_for_all(dict(enumerate(waits)))

        return list(self._despite_losses(ask).values())

    @property
    def _stubs(self) -> _Routes:
        if (view := self._recovery.view).epoch != self._routes[0]:
            context, placements = self._client.context, view.placements(self.layout.servers)
            every = [(s, Stub[Shard](context, address, (self._number, s))) for s, address in placements]
            self._routes = view.epoch, _Routes(every, dict(every[: self.layout.servers]))
        return self._routes[1]

    def _server(self, address: str) -> Stub[Server]:
        return Stub(self._client.context, address, Server)

    def _despite_losses(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except ViewChanged as news:
                self._recovery.wait_out(news)

    def _run(
        self, tasks: Mapping[int, Callable[[Store], T]], stubs: Iterable[tuple[int, Stub[Shard]]]
    ) -> dict[int, T]:
        local, timeout = self.layout.local, self._client.timeout
        calls = [
            (s, stub.send(timeout, Shard.run, self.version, tasks[s])) for s, stub in stubs if s in tasks
        ]
        if self.local is not None and local in tasks:
            calls.insert(0, (local, partial(self.local.run, self.version, tasks[local])))
        results = _wait_for_all(dict(enumerate(wait for _, wait in calls)))
        return {shard: results[i] for i, (shard, _) in enumerate(calls)}

    def _stored_keys(self, param: int) -> NDArray:
        found = self.query(dict.fromkeys(self.layout.places[param], partial(access.stored_keys, param=param)))
        return np.sort(np.concatenate(list(found.values())), kind="stable")  # It merges the sorted runs.

    def _read_keys(self, number: int, keys: NDArray) -> KeyedRows:
        spec, holders = self.layout.model.arrays[number], self.layout.sources(number)
        values = np.empty((len(keys), *spec.shape[1:]), spec.dtype)
        step = max(1, PIECE_BYTES // (8 + spec.row_size * spec.dtype.itemsize))
        for start in range(0, len(keys), step):
            stripes = shard_of(keys[start : start + step], len(holders))
            places = {shard: start + np.flatnonzero(stripes == i) for i, shard in enumerate(holders)}
            for shard, found in self._pull({s: {number: keys[some]} for s, some in places.items()}).items():
                values[places[shard]] = found[number]
        return KeyedRows(keys, values)

    def _pull(
        self, wanted: Mapping[int, Mapping[int, NDArray | slice | None]]
    ) -> dict[int, dict[int, NDArray]]:
        return self._despite_losses(partial(self._pull_once, wanted))

    def _pull_once(
        self, wanted: Mapping[int, Mapping[int, NDArray | slice | None]]
    ) -> dict[int, dict[int, NDArray]]:
        local, timeout, stubs = self.layout.local, self._client.timeout, self._stubs.first
        with self._tracer.span("transfer", "pull") as span:
            pulls = {shard: Pull(self.version, rows) for shard, rows in wanted.items()}
            waits = {s: stubs[s].send(timeout, Shard.pull, pull) for s, pull in pulls.items() if s != local}
            values = {local: self.local.pull(pulls[local]).values} if self.local and local in pulls else {}
            started_at = time.perf_counter()
            # Only now, so that a pull is at the server when the commit that it needs ends.
            self.await_pushes()
            if answers := _wait_for_all(waits):
                served = max([answer.seconds for answer in answers.values()])
                span.attribute("waiting", "servers", min(served, time.perf_counter() - started_at))
        return values | {shard: answer.values for shard, answer in answers.items()}

    def _spec(self, shard: int) -> ShardSpec:
        layout = self.layout
        return ShardSpec(
            self._number, shard, layout.model, layout.partitions[shard], self._timeout, self.version
        )

    def _make_local(self) -> Shard | None:
        if not self.layout.local_params:
            return None
        return Shard(self._client.context, self._spec(self.layout.local), self._tracer)

    def _piece(self, array: NDArray, shard: int, number: int, rows: slice | None) -> NDArray:
        partition: NDArray = array[self.layout.partitions[shard][number].selector]
        return partition if rows is None else partition[rows]

    def _pieces(self, holders: Mapping[int, Sequence[int]]) -> Iterator[dict[int, dict[int, slice | None]]]:
        """Groups of row ranges, by shard and array, of about `PIECE_BYTES` in all."""
        group: dict[int, dict[int, slice | None]] = defaultdict(dict)
        nbytes = 0
        for number, shards in holders.items():
            for shard in shards:
                partition = self.layout.partitions[shard][number]
                step = max(1, partition.rows * PIECE_BYTES // max(partition.nbytes, 1))
                for start in range(0, partition.rows, step):
                    if nbytes >= PIECE_BYTES or number in group.get(shard, ()):
                        yield group
                        group, nbytes = defaultdict(dict), 0
                    group[shard][number] = slice(start, start + step) if partition.shape else None
                    nbytes += min(partition.nbytes, PIECE_BYTES)
        if group:
            yield group


def _write(store: Store, pieces: Mapping[int, tuple[slice | None, NDArray]]) -> None:
    for number, (rows, values) in pieces.items():
        store.writable(number)[... if rows is None else rows] = values


def _wait_for_all(waits: Mapping[int, Callable[[], T]]) -> dict[int, T]:
    """The results of some calls. Unless the job has failed, none still runs when an error is raised."""
    results: dict[int, T] = {}
    errors: list[BaseException] = []
    for key, wait in waits.items():
        try:
            results[key] = wait()
        except JobError:
            raise
        except BaseException as error:
            if errors and not isinstance(error, Exception):  # A second Ctrl-C does not wait.
                raise
            errors.append(error)
    if errors:
        raise errors[0]
    return results
