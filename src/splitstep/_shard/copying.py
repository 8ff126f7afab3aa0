"""How a server that replaces a lost one gets its shards: it copies each from the server with the other copy.

The coordinator commits nothing meanwhile, so the copy needs no log of later changes.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from splitstep._cluster.context import ProcessContext
from splitstep._cluster.coordinator import Coordinator
from splitstep._cluster.errors import ViewChanged
from splitstep._cluster.stubs import Stub
from splitstep._cluster.tracer import Tracer
from splitstep._cluster.transport import JOIN_SECONDS
from splitstep._shard.shard import Shard, ShardSpec
from splitstep._tables import copying
from splitstep._tables.rule import UpdateRule

Rules = dict[str, tuple[UpdateRule, int]]


class CopySource:
    """The service from which another server copies this one's shards."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        self._copies: dict[tuple[int, int], tuple[int, Iterator[Any]]] = {}  # With the copy's epoch.

    def rules(self) -> list[Rules]:
        return [
            dict(shard.rules) for shard in list(self._context.services.values()) if isinstance(shard, Shard)
        ]

    def begin(self, model: int, index: int, version: int, epoch: int) -> tuple[ShardSpec, Rules] | None:
        """Returns what a copy of a shard is made from, or `None` if the job has dropped the model."""
        self._context.fence(epoch)  # An op that was broken off may not go on to write here.
        if (shard := self._context.services.get((model, index))) is None:
            return None
        self._copies[model, index] = epoch, shard.run(version, copying.pieces)
        return replace(shard.spec, version=version), dict(shard.rules)

    def next_piece(self, model: int, index: int, epoch: int) -> Any:
        """Returns the next piece of a shard that is being copied, or `None` after the last."""
        current, pieces = self._copies.get((model, index), (None, iter(())))
        if current != epoch:
            raise ViewChanged(epoch)
        if (piece := next(pieces, None)) is None:
            del self._copies[model, index]
        return piece


def enter(context: ProcessContext, tracer: Tracer) -> None:
    """Takes a server's place in a job whose processes can be replaced."""
    settings, coordinator = context.settings, context.coordinator
    if settings.incarnation:
        _load_frameworks(context)
    view, _, to_copy = context.recovery.enter()
    if to_copy is None:
        return
    try:
        with tracer.span("transfer", "copy shards"):
            for model, version in to_copy.items():
                for index in view.shards_of(settings.index):
                    source = Stub[CopySource](context, view.holders(index)[0], CopySource)
                    _copy(context, tracer, source, model, index, version, view.epoch)
    except ViewChanged as news:  # The other copy is lost too, or else the job has given up on this server.
        coordinator.call(JOIN_SECONDS, Coordinator.lose, news.lost or settings.address)
    else:
        coordinator.call(JOIN_SECONDS, Coordinator.copied, settings.address)


def _load_frameworks(context: ProcessContext) -> None:
    """Unpickles a neighbour's rules, so that what they import is loaded before the job has to wait."""
    view = context.coordinator.call(JOIN_SECONDS, Coordinator.peek)
    for address in view.holders(context.settings.index)[-1:]:
        with contextlib.suppress(ViewChanged):
            Stub[CopySource](context, address, CopySource).call(JOIN_SECONDS, CopySource.rules)


def _copy(
    context: ProcessContext,
    tracer: Tracer,
    source: Stub[CopySource],
    model: int,
    index: int,
    version: int,
    epoch: int,
) -> None:
    if (begun := source.call(JOIN_SECONDS, CopySource.begin, model, index, version, epoch)) is None:
        return
    spec, rules = begun

    def pieces() -> Iterator[Any]:
        wait = source.send(spec.timeout, CopySource.next_piece, model, index, epoch)
        while (piece := wait()) is not None:
            wait = source.send(spec.timeout, CopySource.next_piece, model, index, epoch)
            yield piece

    shard = Shard(context, spec, tracer)
    shard.rules.update(rules)
    copying.absorb(shard.store, pieces())
    context.services[model, index] = shard
