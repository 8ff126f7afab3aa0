"""Joins a group, and admits others to it.

A newcomer sends a join request to the rendezvous server, gets the roster, and dials a link to each member
that came before it. In a fixed group rank 0 hosts the server, and answers when all have asked. In a dynamic
group the first to come hosts it, and the others compete for it when that one goes.
"""

import contextlib
import math
import time

from splitstep.rpc._errors import RpcTimeoutError
from splitstep.rpc._interrupts import Lock
from splitstep.rpc._threads import seconds_until
from splitstep.rpc._transport.channel import Channel
from splitstep.rpc._transport.network import Network

from .group import Group
from .peer import PeerInfo, receive_control, send_control
from .rendezvous import Rendezvous

_RETRY_SECONDS = 0.05
_SUCCESSION_SECONDS = 0.5  # How long the server must be silent before a newcomer founds a dynamic group.
_HANDOVER_SECONDS = 5.0  # How long an earlier holder of a name or rank may take to go.


class _TakenError(Exception):
    """A member has this name or rank. It may be one whose death the server has yet to notice."""


class RendezvousServer:
    """Admits newcomers while this agent hosts it, and otherwise asks the host to admit this agent."""

    def __init__(self, group: Group, network: Network, rendezvous: Rendezvous) -> None:
        self._group = group
        self._network = network
        self._rendezvous = rendezvous
        self._me = group.me.details
        self._lock = Lock()
        self._hosting = False
        self._joined = False
        self._closed = False

    def join(self, limit: float) -> None:
        """Return once this agent is a member and, in a fixed group, so are all the others."""
        group, deadline = self._group, time.monotonic() + limit
        if group.world_size is not None and self._me.info.id == 0:
            self._found(deadline)
        else:
            self._enter(limit, deadline)
        with group.changed:
            if not group.changed.wait_for(self._complete, seconds_until(deadline)):
                absent = [rank for rank in range(group.world_size or 0) if rank not in group.directory]
                problem = (
                    f"Ranks {absent} did not join at {self._rendezvous} within {limit:g} s (join_timeout)."
                )
                for peer in group.others():
                    peer.tell("refused", problem)
                raise RpcTimeoutError(problem)
            if group.world_size is not None and group.lost:
                raise group.lost[0]
            self._joined = True
            if self._hosting and group.world_size is not None:
                roster = sorted((peer.details for peer in group.others()), key=lambda member: member.info.id)
                for index, member in enumerate(roster):
                    group.members[member.uid].tell("roster", roster[:index])
        # A worker may end as soon as it returns, so none does while another still needs it to join.
        if group.world_size and len(group.exchange(0, True, deadline, "init_rpc()")) < group.world_size - 1:
            raise group.lost[0]

    def answer(self, channel: Channel, member: PeerInfo, world_size: int | None) -> None:
        """Admit or refuse a worker that has sent a join request."""
        group = self._group
        with self._lock, group.changed:
            clash = next(
                (
                    p.info
                    for p in group.members.values()
                    if p.info.name == member.info.name or p.info.id == member.info.id
                ),
                None,
            )
            if not self._hosting:
                verdict = ("later", "rank 0 has not arrived")
            elif (world_size is None) != (group.world_size is None):
                mixed = (
                    "RPC group mixes statically and dynamically initialized members which is not supported."
                )
                verdict = ("refused", f"{mixed} Give world_size to all workers or to none.")
            elif world_size is not None and self._joined:
                verdict = ("later", "an earlier group is still running there")
            elif world_size != group.world_size:
                verdict = (
                    "refused",
                    f"This worker has world_size {world_size}, but rank 0 has {group.world_size}.",
                )
            elif clash is not None:
                verdict = ("taken", f"Names and ranks must be unique, but {member.info} met {clash}.")
            else:
                send_control(channel, "admitted", self._me)
                if world_size is None:
                    send_control(channel, "roster", [peer.details for peer in group.others()])
                group.add(member, channel)
                return
        send_control(channel, *verdict)
        channel.close()

    def succeed(self) -> None:
        """Become the host of a dynamic group's server, if the host has gone."""
        for _ in range(3):  # A dying process closes its links and its port in no fixed order.
            with contextlib.suppress(OSError):
                if self._joined and not self._hosting:
                    self._claim()
                return
            time.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._closed, self._hosting = True, False
            self._rendezvous.release()

    def _all_came(self) -> bool:
        return all(rank in self._group.directory for rank in range(self._group.world_size or 0))

    def _complete(self) -> bool:
        group = self._group
        return group.world_size is None or self._all_came() or bool(group.lost)

    def _claim(self) -> None:
        if not self._rendezvous.may_host:
            raise PermissionError("another worker is to host the group")
        with self._lock:
            if not self._closed and not self._hosting:
                self._rendezvous.claim(self._me.address, self._network.accept_from)
                self._hosting = True

    def _found(self, deadline: float) -> None:
        deadline = min(deadline, time.monotonic() + _SUCCESSION_SECONDS)
        while True:
            try:
                return self._claim()
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise RuntimeError(f"Rank 0 cannot take {self._rendezvous}: {error}") from error
            time.sleep(_RETRY_SECONDS)

    def _enter(self, limit: float, deadline: float) -> None:
        start, busy_since = time.monotonic(), math.inf
        while True:
            try:
                roster = self._request_join(deadline)
                break
            except _TakenError as error:
                problem: Exception = error
                busy_since = min(busy_since, time.monotonic())
                if time.monotonic() - busy_since > _HANDOVER_SECONDS:
                    raise RuntimeError(str(error)) from None
            except OSError as error:
                problem = error
                if self._group.world_size is None and time.monotonic() - start > _SUCCESSION_SECONDS:
                    with contextlib.suppress(OSError):
                        return self._claim()
            if time.monotonic() >= deadline:
                raise RpcTimeoutError(
                    f"{self._me.info.name!r} could not join at {self._rendezvous} within {limit:g} s "
                    f"(join_timeout): {problem}"
                )
            time.sleep(_RETRY_SECONDS)
        for member in roster:
            self._link(member, deadline)

    def _request_join(self, deadline: float) -> list[PeerInfo]:
        address = self._rendezvous.find()
        if address is None:
            raise ConnectionError("rank 0 has not arrived")
        with contextlib.ExitStack() as on_failure:
            channel = self._network.dial(address, deadline, lambda _: None)
            on_failure.callback(channel.close)
            send_control(channel, "join", self._me, self._group.world_size)
            verdict, host = receive_control(channel, deadline)
            if verdict == "later":
                raise ConnectionError(host)
            if verdict != "admitted":
                raise (_TakenError if verdict == "taken" else RuntimeError)(host)
            self._group.watch_host(channel)
            try:
                verdict, roster = receive_control(channel, deadline)
            except TimeoutError:
                raise TimeoutError("rank 0 is there, but other workers are not") from None
            except OSError:
                verdict = "goodbye"
            if verdict == "refused":
                raise RpcTimeoutError(roster)
            if verdict != "roster":
                raise RuntimeError(
                    f"The group did not form: {host.info.name!r} gave up or died. See its error."
                )
            self._group.add(host, channel)
            on_failure.pop_all()
        return list(roster)

    def _link(self, member: PeerInfo, deadline: float) -> None:
        problem: OSError = TimeoutError("timed out")
        while time.monotonic() < deadline:
            try:
                with contextlib.ExitStack() as on_failure:
                    channel = self._network.dial(member.address, deadline, lambda _: None)
                    on_failure.callback(channel.close)
                    send_control(channel, "link", member.uid, self._me)
                    if receive_control(channel, deadline)[0] != "linked":
                        raise ConnectionRefusedError("it has gone")
                    self._group.add(member, channel)
                    on_failure.pop_all()
                    return
            except ConnectionRefusedError as error:
                if self._group.world_size is None:
                    return  # It left after the roster was made.
                problem = error
                break
            except OSError as error:
                problem = error
                time.sleep(_RETRY_SECONDS)
        raise RuntimeError(
            f"{self._me.info.name!r} cannot reach {member.info.name!r} at {member.address}: {problem}. "
            "If that address is on the wrong network, set SPLITSTEP_INTERFACE."
        )
