"""The RRef protocol under any order of messages and any deaths, with no I/O."""

import weakref

from hypothesis import given, settings
from hypothesis import strategies as st

from splitstep.rpc._calls.ref_counter import DROP, RefCounter

WORKERS = range(5)
OWNER = 0
VALUE = (OWNER, 0)


class Value:
    pass


class Fork:
    def __init__(self, world, worker, fork_id):
        weakref.finalize(self, world.post, worker, [(OWNER, (DROP, fork_id))]).atexit = False


class World:
    """Workers that share one value. Each learns of a death in its own time."""

    def __init__(self):
        value = Value()
        self.value = weakref.ref(value)
        self.held = {worker: [] for worker in WORKERS} | {OWNER: [value]}
        self.counters = {worker: RefCounter(self.value_of, lambda: WORKERS) for worker in WORKERS}
        self.in_flight = []
        self.forks_made = 0

    def value_of(self, _):
        assert self.value() is not None, "the owner was asked for a value that it had freed"
        return self.value()

    def post(self, sender, mail):
        if sender in self.counters:
            self.in_flight += [(sender, to, note) for to, note in mail]

    def holders(self):
        return [worker for worker, held in self.held.items() if held]

    def send(self, sender, to):
        self.forks_made += 1
        fork_id = (sender, self.forks_made)
        self.post(sender, self.counters[sender].hold(fork_id, to, self.held[sender][-1]))
        self.post(sender, [(to, ("fork", fork_id))])

    def kill(self, worker):
        del self.counters[worker], self.held[worker]
        self.in_flight += [(worker, other, ("gone",)) for other in self.counters]

    def deliver(self, index):
        sender, to, note = self.in_flight.pop(index)
        counter = self.counters.get(to)
        if counter is None or sender in counter.dead:
            return
        if note[0] == "gone":
            self.post(to, counter.worker_gone(sender))
        elif note[0] != "fork":
            self.post(to, counter.receive(sender, note))
        elif to == OWNER:
            self.held[to].append(self.value_of(VALUE))
            self.post(to, [(sender, (DROP, note[1]))])
        else:
            self.held[to].append(Fork(self, to, note[1]))
            if sender != OWNER:
                self.post(to, counter.adopt(VALUE, note[1], OWNER, sender, self.held[to][-1]))
        counter.ended.clear()

    def check(self):
        assert self.value() is not None or not self.holders(), "freed while a live worker has a reference"


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_a_value_is_freed_with_its_last_reference_and_never_earlier(chance):
    world = World()
    slow = chance.choice(WORKERS)  # Its notes wait, which keeps the dangerous windows open.
    for _ in range(80):
        action = chance.choices(["send", "move", "drop", "kill", "deliver"], [1, 3, 0.3, 0.6, 10])[0]
        if action == "deliver" and world.in_flight:
            weights = [
                20 if note[0] in ("fork", "gone") else 0.1 if sender == slow else 3
                for sender, _, note in world.in_flight
            ]
            world.deliver(chance.choices(range(len(weights)), weights)[0])
        elif action == "kill" and len(world.counters) > 2:
            world.kill(chance.choice([worker for worker in world.counters if worker != OWNER]))
        elif action in ("send", "move", "drop") and world.holders():
            holder = chance.choice(world.holders())
            if action != "drop":
                world.send(holder, chance.choice(WORKERS))
            if action != "send":
                world.held[holder].pop()
        world.check()
    while world.in_flight or world.holders():
        if world.in_flight:
            world.deliver(chance.randrange(len(world.in_flight)))
        else:
            world.held[world.holders()[0]].pop()
        world.check()
    assert world.value() is None
    assert not any(counter.holds or counter.unconfirmed for counter in world.counters.values())


def test_a_reference_passed_on_by_a_worker_that_then_dies_keeps_the_value():
    world = World()
    for sender, to in ((0, 1), (1, 2), (2, 3)):
        world.send(sender, to)
        world.deliver(-1)
        world.held[sender].clear()
    late = [message for message in world.in_flight if message[0] == 3]
    world.in_flight.clear()  # The owner has heard of neither 2's reference nor 3's.
    world.kill(1)
    world.kill(2)
    while world.in_flight:
        world.deliver(0)
    assert world.value() is not None
    world.in_flight += late
    world.held[3].clear()
    while world.in_flight:
        world.deliver(0)
    assert world.value() is None
