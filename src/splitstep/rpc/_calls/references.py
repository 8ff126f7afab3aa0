"""Runs the reference-counting protocol of `ref_counter` for one agent, and sends its messages (notes).

Notes go to each peer in numbered batches, one batch at a time, so a lost or repeated message does no harm.
"""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from splitstep.rpc._future import Future
from splitstep.rpc._interrupts import Condition, Finalized, WeakValues
from splitstep.rpc._membership.group import Group
from splitstep.rpc._membership.peer import Peer
from splitstep.rpc._options import WorkerInfo
from splitstep.rpc._serialization.failure import RemoteFailure

from .ref_counter import DROP, Id, Mail, Note, RefCounter

ForkData = tuple[Id, Id | None, int, str, int]  # A value, its new fork, and its owner's uid, name and rank.

_FAILED = -1  # A note beside the counter's: the call that was to make this value has failed.
_BATCH_SECONDS = 0.005
_BATCH_NOTES = 10_000


class OwnedValue(Future[Any]):
    """A value on its owner, or the failure to make it. It lives while an RRef or a hold refers to it."""

    started = False

    def __init__(self, value_id: Id) -> None:
        self.id = value_id

    def fail(self, failure: RemoteFailure) -> None:
        if not self._done:
            self._settle(failure, None)


class Fork(Finalized):
    """One worker's reference to a value that another owns. The owner is told when it is freed."""

    def __init__(self, value_id: Id, fork_id: Id, owner: int, mailbox: SimpleQueue[Mail | None]) -> None:
        self.id = value_id
        self.fork_id = fork_id
        self.owner = owner
        # SimpleQueue is safe in a finalizer.
        self.finalize = functools.partial(mailbox.put, [(owner, (DROP, fork_id))])


class References:
    """The values that an agent owns, and its forks of other workers' values."""

    def __init__(self, group: Group, post: Callable[[Peer, Any], Future[Any]]) -> None:
        self._group = group
        self._me = group.me.uid
        self._post = post
        self._confirmed = Condition()
        self._lock = self._confirmed.lock
        self._serials = itertools.count()
        self._owned_values: WeakValues[Id, OwnedValue] = WeakValues()
        self._counter = RefCounter(self._owned, self._members)
        self._mailbox: SimpleQueue[Mail | None] = SimpleQueue()
        self._batches_seen: dict[int, int] = {}
        self.closed = False

    def new_id(self) -> Id:
        return self._me, next(self._serials)

    def new_owned(self) -> OwnedValue:
        owned = OwnedValue(self.new_id())
        owned.started = True
        with self._lock:
            self._owned_values.add(owned.id, owned)
        return owned

    def find_owned(self, value_id: Id) -> OwnedValue:
        with self._lock:
            return self._owned(value_id)

    def new_fork(self, owner: Peer) -> Fork:
        return Fork(self.new_id(), self.new_id(), owner.uid, self._mailbox)

    def start_creation(self, creator: Peer, value_id: Id, fork_id: Id | None) -> OwnedValue:
        with self._lock:
            if creator.gone:
                raise creator.lost()
            owned = self._owned(value_id)
            owned.started = True
            if fork_id is not None:
                self._counter.hold(fork_id, creator.uid, owned)
        return owned

    def report_failed(self, fork: Fork, failure: RemoteFailure) -> None:
        """Tell the owner that the call to make its value failed. The fork's DROP follows, in order."""
        self._mailbox.put([(fork.owner, (_FAILED, fork.id, fork.fork_id, failure))])

    def export(self, rrefs: Sequence[Any], to: Peer, request: bool) -> list[ForkData]:
        """Describe RRefs that are about to be sent. The caller of a request keeps them until its reply."""
        forks: list[ForkData] = []
        for rref in rrefs:
            claim, owner = rref._claim, rref._owner
            owner_uid = self._me if type(claim) is OwnedValue else claim.owner
            fork_id = None
            if not (request and owner_uid == to.uid):
                fork_id = self.new_id()
                with self._lock:
                    self._send(self._counter.hold(fork_id, to.uid, claim))
            forks.append((claim.id, fork_id, owner_uid, owner.name, owner.id))
        return forks

    def cancel(self, forks: Sequence[ForkData]) -> None:
        """Undo `export` for a message that was never delivered."""
        self._send([(self._me, (DROP, fork[1])) for fork in forks if fork[1] is not None])

    def redeem(self, forks: Sequence[ForkData], sender: Peer) -> list[tuple[OwnedValue | Fork, WorkerInfo]]:
        """Return the value or the new fork, and its owner, for each RRef in a message that has arrived."""
        claims: list[tuple[OwnedValue | Fork, WorkerInfo]] = []
        with self._lock:
            if sender.gone:
                raise sender.lost()
            for value_id, fork_id, owner, name, rank in forks:
                if owner == self._me or fork_id is None:
                    claims.append((self._owned(value_id), self._group.me.info))
                    if fork_id is not None:
                        self._send([(sender.uid, (DROP, fork_id))])
                    continue
                fork = Fork(value_id, fork_id, owner, self._mailbox)
                if owner not in self._group.members:
                    self._send([(sender.uid, (DROP, fork_id))])
                elif owner != sender.uid:
                    self._send(self._counter.adopt(value_id, fork_id, owner, sender.uid, fork))
                claims.append((fork, WorkerInfo(name, rank)))
        return claims

    def is_confirmed(self, fork: Fork, patience: float) -> bool:
        with self._confirmed:
            return self._confirmed.wait_for(lambda: fork.fork_id not in self._counter.unconfirmed, patience)

    def receive(self, sender: Peer, batch: int, notes: Sequence[Note]) -> None:
        with self._lock:
            if sender.gone or batch <= self._batches_seen.get(sender.uid, -1):
                return
            self._batches_seen[sender.uid] = batch
            for note in notes:
                if note[0] == _FAILED:
                    self.start_creation(sender, note[1], note[2]).fail(note[3])
                else:
                    self._send(self._counter.receive(sender.uid, note))
            ended = self._take_ended()
        del ended  # Users' finalizers run here, outside the lock.

    def worker_gone(self, peer: Peer) -> None:
        with self._lock:
            self._send(self._counter.worker_gone(peer.uid))
            self._batches_seen.pop(peer.uid, None)
            owned_values = self._owned_values.values()
            ended = self._take_ended()
        for owned in owned_values:
            if owned.id[0] == peer.uid and not owned.started:
                owned.fail(RemoteFailure.of(peer.lost(), self._group.me.info.name))
        del ended

    def counts(self) -> dict[str, int]:
        with self._lock:
            counter = self._counter
            return {
                "owned": len(self._owned_values.values()),
                "holds": len(counter.holds),
                "unconfirmed": len(counter.unconfirmed),
            }

    def close(self) -> None:
        with self._lock:
            self.closed = True
            counter, self._counter = self._counter, RefCounter(self._owned, self._members)
            owned_values = self._owned_values.values()
        for owned in owned_values:
            if not owned.done():
                error = RuntimeError("RPC was shut down before this RRef's value was made.")
                owned.fail(RemoteFailure.of(error, self._group.me.info.name))
        del counter
        self._mailbox.put(None)

    def deliver(self) -> None:
        """Until closed, send notes to their workers in batches, and send failed batches again."""
        waiting: dict[int, list[Note]] = {}
        in_flight: dict[int, tuple[Any, Future[Any]]] = {}
        batches = itertools.count()
        wake = functools.partial(self._mailbox.put, [])
        while (mail := self._mailbox.get()) is not None:
            time.sleep(_BATCH_SECONDS)
            while mail is not None:
                for uid, note in mail:
                    waiting.setdefault(uid, []).append(note)
                if self._mailbox.empty():
                    break
                mail = self._mailbox.get()
            else:
                return
            for uid in waiting.keys() | in_flight.keys():
                peer = self._group.members.get(uid)
                batch, future = in_flight.get(uid, (None, None))
                if peer is None:
                    waiting.pop(uid, None)
                    in_flight.pop(uid, None)
                    continue
                if future is not None and not future.done():
                    continue
                if future is None or future._error is None:
                    in_flight.pop(uid, None)
                    if not (notes := waiting.pop(uid, None)):
                        continue
                    batch, waiting[uid] = (next(batches), notes[:_BATCH_NOTES]), notes[_BATCH_NOTES:]
                in_flight[uid] = batch, self._post(peer, batch)
                in_flight[uid][1]._when_done(wake)

    def _members(self) -> list[int]:
        """Return all workers so far. The counter keeps its own, later, list of those who have gone."""
        return list(self._group.ever)

    def _owned(self, value_id: Id) -> OwnedValue:
        """Find or make an owned value: a user's note or call can overtake the call that creates it."""
        owned = self._owned_values.get(value_id)
        if owned is None:
            self._owned_values.add(value_id, owned := OwnedValue(value_id))
            if value_id[0] not in self._group.members:
                error = RuntimeError("The worker that called remote() was lost before its call arrived.")
                owned.fail(RemoteFailure.of(error, self._group.me.info.name))
        return owned

    def _send(self, mail: Mail) -> None:
        if mail:
            self._mailbox.put(mail)

    def _take_ended(self) -> list[object]:
        ended, self._counter.ended = self._counter.ended, []
        self._confirmed.notify_all()
        return ended
