"""Tracks a group's members, notices their loss, and holds the barrier at shutdown.

Every two members share a link, each end of which has a thread. A member that closes its link without saying
goodbye is lost, and nothing more is accepted from it.
"""

import math
import operator
import time
from collections.abc import Callable
from typing import Any

from splitstep.rpc._errors import RpcTimeoutError, WorkerLostError
from splitstep.rpc._interrupts import Condition
from splitstep.rpc._options import WorkerInfo
from splitstep.rpc._threads import ThreadPool, seconds_until
from splitstep.rpc._transport.channel import Channel
from splitstep.rpc._transport.network import keep_alive

from .peer import Peer, PeerInfo, receive_control

_LEFT = "it has shut down"
_DROPPED_OUT = "it shut down without waiting for the others"


class Group:
    """One agent's view of the members of its group.

    `on_gone(peer)` is called once for each member that goes, and `on_leaving(peer)` may block.
    """

    on_gone: Callable[[Peer], None]
    on_leaving: Callable[[Peer], object]

    def __init__(
        self, member: PeerInfo, world_size: int | None, failure_timeout: float, threads: ThreadPool
    ) -> None:
        self.me = Peer(member, None)
        self.world_size = world_size
        self.changed = Condition()
        self.members = {member.uid: self.me}
        # Those who have gone stay here until replaced, so that a call to one says what happened.
        self.directory: dict[str | int, Peer] = {member.info.name: self.me, member.info.id: self.me}
        self.ever = {member.uid}
        self.lost: list[WorkerLostError] = []
        self.closed = False
        self._failure_timeout = failure_timeout
        self._threads = threads
        self._watchers: list[Callable[[WorkerLostError], object]] = []
        self._reports: dict[tuple[int, int], bool] = {}  # (wave, uid) -> whether it made new calls.
        self._released: set[int] = set()  # Members that have no more calls to this worker, which is leaving.

    def find(self, to: Any) -> Peer:
        """Return the member, present or past, with a name, rank or `WorkerInfo`."""
        key = to.name if isinstance(to, WorkerInfo) else to
        if not isinstance(key, str):
            try:
                key = operator.index(to)
            except TypeError:
                raise ValueError(
                    f"A worker is named by a string, a rank or a WorkerInfo, not {to!r}."
                ) from None
        with self.changed:  # A newcomer is told that it is in, and then added, under this lock.
            peer = self.directory.get(key)
        if peer is None:
            names = sorted(member.info.name for member in list(self.members.values()))
            known = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise RuntimeError(f"RPC could not find destination {to!r}. The workers are: {known}.")
        return peer

    def others(self) -> list[Peer]:
        with self.changed:
            return [peer for peer in self.members.values() if peer is not self.me]

    def watch_host(self, link: Channel) -> None:
        """Have the kernel end a link whose other host is silent for `failure_timeout`."""
        keep_alive(link.stream.socket, self._failure_timeout)

    def add(self, member: PeerInfo, link: Channel) -> Peer:
        self.watch_host(link)
        peer = Peer(member, link)
        with self.changed:
            if self.closed:
                raise ConnectionResetError(_LEFT)
            self.members[member.uid] = self.directory[member.info.name] = self.directory[member.info.id] = (
                peer
            )
            self.changed.notify_all()
            self.ever.add(member.uid)
            if self.me.closed_to_calls:
                peer.tell("leaving")
        self._threads.run(self._listen, peer, link)
        return peer

    def watch(self, callback: Callable[[WorkerLostError], object]) -> None:
        """Call back for each member that is or has been lost."""
        with self.changed:
            self._watchers.append(callback)
            for error in self.lost:
                self._threads.run(callback, error)

    def remove(self, peer: Peer, reason: str) -> None:
        with self.changed:
            if peer.gone:
                return
            peer.gone = peer.closed_to_calls = reason
            del self.members[peer.uid]
            if reason != _LEFT and not self.closed:
                self.lost.append(WorkerLostError(peer.info.name, reason))
                for callback in self._watchers:
                    self._threads.run(callback, self.lost[-1])
            self.changed.notify_all()
        peer.disconnect()
        self.on_gone(peer)

    def exchange(self, wave: int, report: bool, deadline: float, what: str) -> list[bool]:
        """Send a flag to every member, and return the flags of the live ones once all have come."""
        for peer in self.others():
            peer.tell("wave", wave, report)
        self._wait_for_all(lambda uid: (wave, uid) in self._reports, deadline, what)
        with self.changed:
            return [theirs for (at, _), theirs in self._reports.items() if at == wave]

    def wait_for_quiet(self, drain: Callable[[float], int], deadline: float) -> None:
        """Return once every live member is here, and no call is under way anywhere.

        In each wave a member drains its own calls, then tells all whether it has made any since its last
        report. A call can set off calls elsewhere, so only a wave in which nobody has is the end.
        """
        wave, calls_before = 1, -1
        while True:
            calls = drain(deadline)
            reports = self.exchange(wave, calls != calls_before, deadline, "shutdown()")
            if calls == calls_before and not any(reports):
                return
            wave, calls_before = wave + 1, calls

    def withdraw(self, deadline: float) -> None:
        """Return once no member has a call to this worker, or will make one."""
        with self.changed:
            self.me.closed_to_calls = "it is leaving the group"
            others = self.others()
        for peer in others:
            peer.tell("leaving")
        self._wait_for_all(self._released.__contains__, deadline, "shutdown()")

    def close(self, graceful: bool) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        deadline = time.monotonic() + 1
        others = self.others()
        for peer in others:
            peer.tell("goodbye", graceful)
        for peer in [*others, self.me]:
            if peer.link is not None:
                peer.link.stream.flush(deadline)
            self.remove(peer, f"{self.me.info.name!r} has shut down")

    def _wait_for_all(self, arrived: Callable[[int], bool], deadline: float, what: str) -> None:
        def absent() -> list[str]:
            return [peer.info.name for peer in self.others() if not arrived(peer.uid)]

        with self.changed:
            if not self.changed.wait_for(lambda: self.closed or not absent(), seconds_until(deadline)):
                raise RpcTimeoutError(f"{what} timed out waiting for {', '.join(absent())}.")

    def _listen(self, peer: Peer, link: Channel) -> None:
        reason = "its connection closed"
        try:
            while (words := receive_control(link, math.inf))[0] != "goodbye":
                with self.changed:
                    if words[0] == "wave":
                        self._reports[words[1], peer.uid] = words[2]
                    elif words[0] == "released":
                        self._released.add(peer.uid)
                    elif words[0] == "leaving":
                        peer.closed_to_calls = "it is leaving the group"
                        self._threads.run(self._release, peer)
                    self.changed.notify_all()
            reason = _LEFT if words[1] else _DROPPED_OUT
        except ConnectionError:
            reason = "its process ended, or its connection closed"
        except OSError:
            reason = f"its host stopped answering (failure_timeout is {self._failure_timeout:g} s)"
        finally:
            self.remove(peer, reason)
            link.close()

    def _release(self, peer: Peer) -> None:
        self.on_leaving(peer)
        peer.tell("released")
