"""Distributed reference counting, as a state machine with no I/O: events in, notes out.

Each copy of an RRef on a worker other than the owner is a *fork*. A *hold* keeps an object alive on behalf of
a fork on another worker, and Python's own counts do the rest.

1. The owner has a hold on the value for every fork that it knows of.
2. A user that passes on an RRef has a hold on its own fork, until the owner knows of the new one.
3. A fork is kept until the owner knows of it, so its DROP never overtakes its ADD.
4. A dead worker may have passed on forks that the owner has yet to hear of. So holds for it end only when
   every live worker has said that it has no such fork left.

*Notes* are the protocol's messages. They may arrive in any order, but each exactly once, and none from a
worker after `worker_gone`.
"""

from collections.abc import Callable, Iterable
from typing import Any

Id = tuple[int, int]  # The uid of the worker that made it, and a serial number.
Note = tuple[Any, ...]
Mail = list[tuple[int, Note]]  # Notes, each with the uid of the worker that it goes to.

ADD, ADDED, DROP, ASK, CLEAR = range(5)


class RefCounter:
    """One worker's state in the protocol. Each method takes an event, and returns the notes to send.

    `value_of(id)` is the object that keeps an owned value alive. `members()` are all workers so far.
    """

    def __init__(self, value_of: Callable[[Id], object], members: Callable[[], Iterable[int]]) -> None:
        self._value_of = value_of
        self._members = members
        self.holds: dict[Id, tuple[int, object]] = {}  # Fork -> its worker, and what is kept for it.
        self.unconfirmed: dict[Id, tuple[int, int, object]] = {}  # Fork -> its owner, its sender, itself.
        self.dead: set[int] = set()
        self.ended: list[object] = []  # What is no longer kept. The caller clears it, outside its lock.
        self._sweep = 0
        self._awaited: set[int] = set()
        self._questions: dict[int, tuple[int, frozenset[int]]] = {}

    def hold(self, fork: Id, worker: int, kept: object) -> Mail:
        """Keep an object for a fork that is on its way to `worker`, or that it has registered."""
        self.holds[fork] = (worker, kept)
        return self._start_sweep() if worker in self.dead else []

    def release(self, fork: Id) -> None:
        if (hold := self.holds.pop(fork, None)) is not None:
            self.ended.append(hold)

    def adopt(self, value: Id, fork: Id, owner: int, sender: int, handle: object) -> Mail:
        """Register with its owner a fork that has arrived from another user."""
        if owner in self.dead:
            return [(sender, (DROP, fork))]
        self.unconfirmed[fork] = (owner, sender, handle)
        return [(owner, (ADD, value, fork))]

    def receive(self, sender: int, note: Note) -> Mail:
        kind = note[0]
        if kind == DROP:
            self.release(note[1])
        elif kind == ADD:
            self.holds[note[2]] = (sender, self._value_of(note[1]))
            return [(sender, (ADDED, note[2]))]
        elif kind == ADDED:
            return self._confirm(note[1]) + self._answer()
        elif kind == ASK:
            self._questions[sender] = max(self._questions.get(sender, note[1:]), note[1:])
            return self._answer()
        elif kind == CLEAR and note[1] == self._sweep:
            self._awaited.discard(sender)
            if not self._awaited:
                for fork in self._orphans():
                    self.release(fork)
        return []

    def worker_gone(self, worker: int) -> Mail:
        self.dead.add(worker)
        self._questions.pop(worker, None)
        mail = self._start_sweep()
        for fork in [fork for fork, (owner, _, _) in self.unconfirmed.items() if owner == worker]:
            mail += self._confirm(fork)
        return mail + self._answer()

    def _confirm(self, fork: Id) -> Mail:
        entry = self.unconfirmed.pop(fork)
        self.ended.append(entry)
        return [(entry[1], (DROP, fork))]

    def _orphans(self) -> list[Id]:
        return [fork for fork, (worker, _) in self.holds.items() if worker in self.dead]

    def _start_sweep(self) -> Mail:
        self._sweep += 1
        self._awaited = set(self._members()) - self.dead if self._orphans() else set()
        return [(worker, (ASK, self._sweep, frozenset(self.dead))) for worker in sorted(self._awaited)]

    def _answer(self) -> Mail:
        if not self._questions:
            return []
        unsettled = (set(self._members()) - self.dead) | {
            sender for _, sender, _ in self.unconfirmed.values()
        }
        clear = [worker for worker, (_, dead) in self._questions.items() if not dead & unsettled]
        return [(worker, (CLEAR, self._questions.pop(worker)[0])) for worker in clear]
