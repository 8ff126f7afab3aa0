"""Which shard holds which rows. It depends on the params and the optimizer, never on the loss.

A large param is mod-partitioned: partition j of k holds rows j, j + k, j + 2k and so on. That keeps traffic
even when ids are sorted by frequency. Servers are shards 0, 1, ...; the one inside each trainer comes last.
A keyed table is on every server, and `shard_of` says which has a key.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from splitstep._spec.arrays import ArraySpec
from splitstep._spec.keyed import SAMPLED_ROWS
from splitstep._spec.model import ModelSpec
from splitstep._spec.strategies import AllReduce, Geo, Hybrid, Strategy

SMALLEST_PARTITION = 8192  # elements


@dataclass(frozen=True)
class Partition:
    """Rows `index::count` of an array. Its own rows have the ids 0, 1, 2 and so on."""

    array: ArraySpec
    index: int = 0
    count: int = 1

    @cached_property
    def rows(self) -> int:
        return len(range(self.index, self.array.rows, self.count))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, *self.array.shape[1:]) if self.array.shape else ()

    @cached_property
    def row_size(self) -> int:
        return self.array.row_size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_size * self.array.dtype.itemsize

    @cached_property
    def selector(self) -> Any:
        """The index that selects this partition from the whole array."""
        return slice(self.index, None, self.count) if self.count > 1 else ...


@dataclass(frozen=True)
class KeyedPartition(Partition):
    """A shard's part of a keyed array, whose rows are slots. At first they hold the first declared rows."""

    stripe: int = 0  # It has the keys for which `shard_of(keys, stripes)` is this.
    stripes: int = 1
    slots: int = 0

    @cached_property
    def rows(self) -> int:
        return self.slots

    @cached_property
    def selector(self) -> Any:
        return slice(self.slots)


@dataclass(frozen=True, eq=False)
class Layout:
    """The placement of a model's arrays on shards."""

    model: ModelSpec
    servers: int
    places: tuple[tuple[int, ...], ...]  # For each param, the shard of each of its partitions.

    @cached_property
    def local(self) -> int:
        """The number of the shard inside each trainer."""
        return self.servers

    @cached_property
    def local_params(self) -> frozenset[int]:
        return frozenset(param for param, shards in enumerate(self.places) if shards == (self.local,))

    @cached_property
    def shards(self) -> range:
        return range(self.servers + bool(self.local_params))

    @cached_property
    def held(self) -> list[list[int]]:
        """For each shard, the trained params of which it has rows."""
        trained = self.model.trained
        return [[param for param in trained if shard in self.places[param]] for shard in self.shards]

    @cached_property
    def partitions(self) -> list[dict[int, Partition]]:
        """For each shard, its partitions by array number."""
        partitions: list[dict[int, Partition]] = [{} for _ in self.shards]
        for number, array in enumerate(self.model.arrays):
            if (param := self.model.owner(number)) is None:
                for held in partitions:
                    held[number] = Partition(array)
            elif param in self.model.keyed:
                sample = KeyedPartition(
                    array, stripes=len(self.places[param]), slots=min(array.rows, SAMPLED_ROWS)
                )
                for stripe, shard in enumerate(self.places[param]):
                    partitions[shard][number] = replace(sample, stripe=stripe)
            else:
                for index, shard in enumerate(self.places[param]):
                    partitions[shard][number] = Partition(array, index, len(self.places[param]))
        return partitions

    def sources(self, number: int) -> tuple[int, ...]:
        """The shards whose partitions make up an array once, in order."""
        param = self.model.owner(number)
        return (0,) if param is None else self.places[param]

    def with_local(self, params: Collection[int]) -> "Layout":
        """This layout, with `params` moved into the trainers."""
        places = tuple((self.local,) if p in params else shards for p, shards in enumerate(self.places))
        return replace(self, places=places)


def place(model: ModelSpec, strategy: Strategy, servers: int, dense: Collection[int] = ()) -> Layout:
    """The layout that a strategy asks for. `dense` are the params that the loss is known to use whole."""
    if model.keyed and isinstance(strategy, Geo):
        raise ValueError(
            f"params{model.params[min(model.keyed)].path} is keyed, and under Geo each trainer would admit "
            "and expire keys of its own. Use Servers, with staleness if trainers should not wait."
        )
    layout = lay_out(model, 0 if isinstance(strategy, AllReduce) else servers)
    return layout.with_local(set(dense) & set(model.trained)) if isinstance(strategy, Hybrid) else layout


def lay_out(model: ModelSpec, servers: int) -> Layout:
    """Balances bytes over servers, optimizer state included. A model too small for all uses the first."""
    params = model.params
    if not servers:
        return Layout(model, 0, ((0,),) * len(params))
    nbytes = [array.nbytes for array in params]
    for array, home in zip(model.opt_state, model.homes, strict=True):
        if home.param is not None:
            nbytes[home.param] += array.nbytes
    counts = [
        max(1, min(servers, array.rows // math.ceil(SMALLEST_PARTITION / array.row_size)))
        if param in model.divisible
        else 1
        for param, array in enumerate(params)
    ]
    counts = [servers if param in model.keyed else count for param, count in enumerate(counts)]
    loads = [0.0] * servers
    places: list[tuple[int, ...]] = [()] * len(params)
    for param in sorted(range(len(params)), key=lambda param: -nbytes[param] / counts[param]):
        places[param] = tuple(sorted(sorted(range(servers), key=loads.__getitem__)[: counts[param]]))
        for server in places[param]:
            loads[server] += nbytes[param] / counts[param]
    return Layout(model, 1 + max(map(max, places), default=-1), tuple(places))
