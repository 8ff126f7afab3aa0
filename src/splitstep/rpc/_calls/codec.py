"""Packs a call or a result into a frame, with its RRefs and its context."""

import pickle
import pickletools
from collections.abc import Callable, Sequence
from typing import Any

from splitstep.rpc._hooks import Hooks
from splitstep.rpc._membership.peer import Peer
from splitstep.rpc._options import WorkerInfo
from splitstep.rpc._serialization.flat import dump_call, dump_result
from splitstep.rpc._serialization.pickling import dumps
from splitstep.rpc._transport.channel import MAX_HEAD_BYTES, Frame

from .ref_counter import Id
from .references import Fork, ForkData, OwnedValue, References

# The meta of a frame: forks, context, and the value and fork that a CREATE makes.
Meta = tuple[Sequence[ForkData], Any, tuple[Id, Id | None] | None]

_NAME_BYTES = 1 << 16


def describe(function: Any) -> str:
    """Return a function's name, for error messages."""
    name = getattr(function, "__qualname__", None)
    return name[:200] if type(name) is str else type(function).__qualname__


def called_in(body: Any) -> str:
    """Return the function's name from a request that cannot be unpickled. It comes first for this."""
    return next(text for _, text, _ in pickletools.genops(bytes(body[:_NAME_BYTES])) if isinstance(text, str))


class Codec:
    """Encodes an agent's frames, and accounts for the RRefs that they carry."""

    def __init__(
        self,
        references: References,
        hooks: Hooks,
        max_bytes: int,
        rref_of: Callable[[OwnedValue | Fork, WorkerInfo], Any],
    ) -> None:
        self._references = references
        self._hooks = hooks
        self._reducers = hooks.reducers
        self._max_bytes = max_bytes
        self._rref_of = rref_of

    def encode(
        self,
        kind: int,
        number: int,
        value: Any,
        to: Peer,
        context: Any,
        rrefs: list[Any],
        reply: bool,
        creates: tuple[Id, Id | None] | None = None,
    ) -> Frame:
        """Return a frame that views the value's arrays, and append the value's RRefs to `rrefs`.

        The value of a request is its function, args and kwargs.
        """
        first = None if context is None else self._hooks.sending(to.info, context, reply)
        if reply:
            flat = dump_result(value, first is None)
        else:
            value = (describe(value[0]), *value)
            flat = dump_call(value, first is None)
        body, buffers = flat or dumps(
            value, self._reducers if first is None else (first, *self._reducers), rrefs
        )
        size = len(body) + sum(map(len, buffers)) if buffers else len(body)
        if size > self._max_bytes or size > to.max_message_bytes:
            limit = min(self._max_bytes, to.max_message_bytes)
            raise ValueError(f"its {size} bytes are past the limit of {limit} (max_message_bytes)")
        if not rrefs and context is None and creates is None:
            return kind, number, b"", body, buffers
        for rref in rrefs:
            rref._check_sendable(self._references)
        forks = self._references.export(rrefs, to, not reply) if rrefs else ()
        meta = pickle.dumps((forks, context, creates), 5)
        frame = kind, number, meta, body, buffers
        if len(meta) > MAX_HEAD_BYTES // 2:
            self.cancel(frame)
            raise ValueError(f"its {len(rrefs)} RRefs take more than {MAX_HEAD_BYTES // 2} bytes")
        return frame

    def cancel(self, frame: Frame) -> None:
        """Undo `encode` for a frame that will never arrive."""
        if frame[2]:
            self._references.cancel(pickle.loads(frame[2])[0])

    def redeem(self, meta: Meta, sender: Peer) -> list[Any]:
        """Return the RRefs of a frame. Every frame that arrives must pass here once, wanted or not."""
        if not meta[0]:
            return []
        return [self._rref_of(claim, owner) for claim, owner in self._references.redeem(meta[0], sender)]
