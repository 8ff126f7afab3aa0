"""Another worker, and the connections to it.

A link carries a few words about membership and no bulk data, so its end means the peer's end. A blocking call
borrows a connection of its own and reads its own reply. All other calls share one pipeline.
"""

import collections
import contextlib
import errno
import pickle
import socket
import time
from dataclasses import dataclass
from typing import Any

from splitstep.rpc._errors import WorkerLostError
from splitstep.rpc._interrupts import Event, Lock, WeakList
from splitstep.rpc._options import WorkerInfo
from splitstep.rpc._transport.channel import GROUP, Channel, Frame, MessageStats
from splitstep.rpc._transport.network import Address, Network
from splitstep.rpc._transport.stream import abort

_RETRY_SECONDS = 0.1
_MAX_REFUSALS = 600


@dataclass(frozen=True)
class PeerInfo:
    """How a worker introduces itself. A dynamic group may reuse names and ranks, but never a uid."""

    info: WorkerInfo
    uid: int
    address: Address
    max_message_bytes: int


def send_control(channel: Channel, *words: Any) -> None:
    """Send a message about membership."""
    channel.send((GROUP, 0, b"", pickle.dumps(words), ()))


def receive_control(channel: Channel, deadline: float) -> Any:
    """Wait for a message about membership, and return its words."""
    body = channel.receive(deadline)[3]
    if isinstance(body, Exception):
        raise ConnectionError(f"a message from it could not be received: {body}")
    return pickle.loads(body)


class Peer:
    """A member of the group as this agent sees it, with the connections to it."""

    def __init__(self, member: PeerInfo, link: Channel | None) -> None:
        self.details = member
        self.info = member.info
        self.uid = member.uid
        self.max_message_bytes = member.max_message_bytes
        self.link = link
        self.gone: str | None = None  # Why it is no longer a member.
        self.closed_to_calls: str | None = None  # Set when it is gone, and before that when it is leaving.
        self.ended = Event()
        self.lock = Lock()
        self.idle: list[Channel] = []
        self.pipeline: Channel | None = None
        self.dialler: object = None  # Stands for the task that dials the pipeline, and then reads it.
        self.unsent: collections.deque[Frame] = collections.deque()  # While the pipeline is being dialled.
        self.unsent_bytes = 0
        self._sockets: WeakList[socket.socket] = WeakList()
        if link is not None:
            link.traffic = MessageStats()
            self.track(link.stream.socket)

    def lost(self) -> Exception:
        return WorkerLostError(self.info.name, self.closed_to_calls or "its connection closed")

    def tell(self, *words: Any) -> None:
        """Send the peer a message about membership, unless its link has closed."""
        if self.link is not None:
            with contextlib.suppress(OSError):  # The link's reader reports it.
                send_control(self.link, *words)

    def track(self, sock: socket.socket) -> None:
        """Abort this socket when the peer goes."""
        self._sockets.add(sock)
        if self.gone:
            abort(sock)

    def dial(self, network: Network, me: int, shared: bool, deadline: float) -> Channel:
        """Open a connection for calls: the pipeline if `shared`, and else one for blocking calls.

        It tries again, since a live peer hangs up on a handshake that stalls, and whether a peer is alive is
        for its link to say.
        """
        refusals = 0
        while not self.gone:
            try:
                channel = network.dial(self.details.address, deadline, self.track)
            except OSError as error:
                refusals += not isinstance(error, ConnectionResetError | TimeoutError)
                if refusals > _MAX_REFUSALS or error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                if time.monotonic() >= deadline:
                    raise TimeoutError("timed out") from None
                self.ended.wait(_RETRY_SECONDS)
            else:
                channel.traffic = MessageStats()
                send_control(channel, "calls", self.uid, me, shared)
                channel.traffic = network.traffic
                return channel
        raise ConnectionResetError(self.gone)

    def close_idle(self, idle_before: float, keep: int) -> None:
        with contextlib.suppress(IndexError):  # Callers take from the list without a lock.
            while len(self.idle) > keep and self.idle[0].idle_since <= idle_before:
                self.idle.pop(0).close()

    def disconnect(self) -> None:
        for sock in self._sockets:
            abort(sock)
        self.close_idle(float("inf"), 0)
        self.ended.set()
