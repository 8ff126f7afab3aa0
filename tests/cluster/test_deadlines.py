"""Whom the coordinator gives up on at a deadline, where processes can be replaced."""

from itertools import count
from unittest import mock

import numpy as np

from splitstep._cluster.commits import CommitPolicy, StartingPoint
from splitstep._cluster.coordinator import Coordinator, RequestId
from splitstep._cluster.errors import ViewChanged
from splitstep._cluster.journal import Note
from splitstep._cluster.settings import Settings
from splitstep._spec.messages import CollectiveOp, StepReport, Update

SAVE = CollectiveOp("checkpoint", 0, urgent=True)
REPORT = StepReport(None, 1.0, np.float32(0), Update("u"), rule_installed=True)


class Job:
    """A coordinator of three trainers and two servers, and each trainer's last request."""

    def __init__(self, staleness):
        settings = Settings(trainers=3, servers=2, replaceable=True, copies=2)
        self.coordinator, self._sequence, self._requests = Coordinator(settings, mock.Mock()), count(), {}
        self.lost = self.coordinator.members.lost
        for address in ("server-0", "server-1", "trainer-0", "trainer-1", "trainer-2"):
            self.coordinator.enter(address)
        self.coordinator.begin(0, CommitPolicy(2, staleness, False), StartingPoint(0, [], frozenset()))

    def step(self, rank):
        return self.coordinator.report(self._request(rank), REPORT, Note())

    def save(self, rank):
        return self.coordinator.collective(self._request(rank), SAVE, None)

    def time_out(self, rank):
        return self.coordinator.overdue(self._requests[rank], 5)

    def _request(self, rank):
        self._requests[rank] = RequestId(0, rank, next(self._sequence), self.coordinator.peek().epoch)
        return self._requests[rank]


def test_a_frozen_trainer_is_lost_once_anothers_replacement_has_come():
    job = Job(staleness=0)
    job.coordinator.enter("trainer-1:1")
    job.step(0)
    assert isinstance(job.time_out(0).result(0), ViewChanged) and job.lost == {"trainer-1"}
    job.step(1)
    job.time_out(0)
    assert job.lost == {"trainer-1", "trainer-2"}


def test_the_slowest_trainer_is_lost_while_another_is_being_replaced():
    job = Job(staleness=1)
    job.coordinator.lose("trainer-1")
    held = [job.step(0), job.step(0)][1]
    job.time_out(0)
    assert held.done() and job.lost == {"trainer-1", "trainer-2"}


def test_the_time_that_a_server_takes_to_copy_is_not_held_against_the_slowest_trainers():
    job = Job(staleness=1)
    held = [job.step(0), job.step(0)][1]
    job.coordinator.enter("server-1:1")
    for _ in range(200):
        assert isinstance(job.time_out(0).result(0), ViewChanged)
    job.coordinator.copied("server-1:1")
    job.time_out(0)
    assert not held.done() and job.lost == {"server-1"}
    job.time_out(0)
    assert job.lost == {"server-1", "trainer-1", "trainer-2"}


def test_a_replacement_that_returns_to_a_save_holds_nobody_back_after_it():
    job = Job(staleness=2)
    job.coordinator.enter("trainer-1:1")
    assert all(job.step(rank).done() for _ in range(9) for rank in (0, 2))
    job.save(0), job.save(2)
    assert job.step(1).done() and job.save(1).done()
    assert job.step(0).done()
