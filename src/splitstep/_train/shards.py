"""A Trainer's shards, wherever they are: on servers, in this process, or both."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from splitstep._cluster.settings import server_name
from splitstep._server.board import Board
from splitstep._server.remote import Remote, Reply, wait_all
from splitstep._server.shard import Shard
from splitstep._spec.arrays import NDArray, aligned_zeros
from splitstep._spec.layout import Layout, Partition
from splitstep._train.seat import Seat

PIECE_BYTES = 1 << 26
Requests = Mapping[int, tuple[Any, ...]]  # For each shard that is called, the arguments.


class Shards:
    """Every trainer makes one at the same time. With `params_only`, the optimizer's state is left out."""

    def __init__(self, seat: Seat, layout: Layout, params_only: bool = False) -> None:
        self.layout = layout
        self.version = 0  # How many updates a reader must see.
        self._seat = seat
        self._pushes: dict[int, Reply] = {}
        self._limit = len(layout.places if params_only else layout.model.arrays)
        self._board, self.remotes = seat.one("start-up", self._create) if layout.servers else (None, [])
        self.local = self._local_shard()

    @property
    def mine(self) -> range:
        """The shards that this trainer fills. Trainer 0 sees to the servers."""
        return self.layout.shards[self.layout.servers if self._seat.index else 0 :]

    def blocks(self, shard: int) -> dict[int, Partition]:
        return {
            number: block for number, block in self.layout.partitions[shard].items() if number < self._limit
        }

    def set_timeout(self, timeout: float | None) -> None:
        self.ask("set_timeout", dict.fromkeys(self.mine, (timeout,)))
        self.remotes = [dataclasses.replace(remote, timeout=timeout) for remote in self.remotes]

    def ask(self, method: str, requests: Requests) -> dict[int, Any]:
        """Calls the shards at the same time."""
        local, results = self.layout.local, {}
        replies = self._send(method, {shard: args for shard, args in requests.items() if shard != local})
        self.settle()  # Only now, so that a pull is at the server when the update that it waits for ends.
        try:
            if local in requests:
                with self._seat.meter.timing("compute", method):
                    results[local] = getattr(self.local, method)(*requests[local])
        finally:
            results |= self._wait(method, replies)
        return results

    def push(self, requests: Requests) -> None:
        """Does not wait: the servers update while the trainer gets its next batch ready."""
        self.settle()
        self._pushes = self._send("push", requests)

    def settle(self) -> None:
        """Waits for the last push, and raises its error."""
        if self._pushes:
            with self._seat.changing():
                pushes, self._pushes = self._pushes, {}
                self._wait("push", pushes)

    def replace_carried(self, state: Sequence[NDArray]) -> int:
        """Gives server 0 the carried state. Returns its version."""
        version: int = self.ask("carried", {0: ((), state)})[0][0]
        return version

    def read(self, numbers: Collection[int]) -> list[NDArray]:
        """Whole copies of these arrays."""
        leaves = self.layout.model.arrays
        arrays = {number: aligned_zeros(leaves[number].shape, leaves[number].dtype) for number in numbers}
        for pieces in self._pieces({number: self.layout.sources(number) for number in numbers}):
            answers = self.ask("pull", {shard: (self.version, wanted) for shard, wanted in pieces.items()})
            for shard, answer in answers.items():
                for number, values in answer.items():
                    self._piece(arrays[number], shard, number, pieces[shard][number])[...] = values
        return list(arrays.values())

    def write(self, arrays: Mapping[int, NDArray], shards: Collection[int]) -> None:
        """Sets the blocks on `shards` from whole arrays."""
        holders = {
            n: [s for s in shards if n in self.layout.partitions[s]] for n in arrays if n < self._limit
        }
        for pieces in self._pieces(holders):
            requests = {
                shard: ({n: (rows, self._piece(arrays[n], shard, n, rows)) for n, rows in wanted.items()},)
                for shard, wanted in pieces.items()
            }
            self.ask("write", requests)

    def move(self, layout: Layout) -> None:
        """Brings into every trainer the params that `layout` puts there. No update has run yet."""
        numbers = list(layout.partitions[layout.local]) if layout.local_params else []
        arrays = dict(zip(numbers, self.read(numbers), strict=True))
        self._seat.follow_up("placement")
        self.layout = layout
        self.local = self._local_shard()
        self.write(arrays, layout.shards[layout.servers :])
        self.ask("keep", {shard: (list(self.blocks(shard)),) for shard in self.mine})

    def _send(self, method: str, requests: Requests) -> dict[int, Reply]:
        if not requests:
            return {}
        with self._seat.meter.timing("transfer", method):
            return {shard: self.remotes[shard].send(method, *args) for shard, args in requests.items()}

    def _wait(self, method: str, replies: Mapping[int, Reply]) -> dict[int, Any]:
        if not replies:
            return {}
        with self._seat.meter.timing("transfer", method) as span:
            start = time.perf_counter()
            results = wait_all(replies)
            served = max(reply.seconds for reply in replies.values())
            span.attribute("waiting", "servers", min(served, time.perf_counter() - start))
        return results

    def _create(self) -> tuple[Remote | None, list[Remote]]:
        seat, servers = self._seat, self.layout.servers
        board = Remote.create(server_name(0), seat.timeout, Board, servers, seat.timeout)
        return board, [
            Remote.create(
                server_name(shard),
                seat.timeout,
                Shard,
                shard,
                self.layout.model,
                self.blocks(shard),
                board,
                seat.timeout,
            )
            for shard in range(servers)
        ]

    def _local_shard(self) -> Shard | None:
        if not self.layout.local_params:
            return None
        return Shard(
            self.layout.local,
            self.layout.model,
            self.blocks(self.layout.local),
            self._board,
            self._seat.timeout,
        )

    def _piece(self, array: NDArray, shard: int, number: int, rows: slice | None) -> NDArray:
        block: NDArray = array[self.layout.partitions[shard][number].selector]
        return block if rows is None else block[rows]

    def _pieces(self, holders: Mapping[int, Sequence[int]]) -> Iterator[dict[int, dict[int, slice | None]]]:
        """Groups of row ranges, by shard and array, of about `PIECE_BYTES` in all."""
        group: dict[int, dict[int, slice | None]] = defaultdict(dict)
        nbytes = 0
        for number, shards in holders.items():
            for shard in shards:
                block = self.layout.partitions[shard][number]
                step = max(1, block.rows * PIECE_BYTES // max(block.nbytes, 1))
                for start in range(0, block.rows, step):
                    if nbytes >= PIECE_BYTES or number in group.get(shard, ()):
                        yield group
                        group, nbytes = defaultdict(dict), 0
                    group[shard][number] = slice(start, start + step) if block.shape else None
                    nbytes += min(block.nbytes, PIECE_BYTES)
        if group:
            yield group
