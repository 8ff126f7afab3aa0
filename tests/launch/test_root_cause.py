"""Whatever order the news comes in, the cause is named."""

import random
import signal

import pytest

from splitstep._launch.events import Exited, Failed, Frozen
from splitstep._launch.root_cause import RootCause

CAUSES = {
    "killed": ([Exited("server-1", -signal.SIGKILL)], 137),
    "raised": ([Failed("server-1", 1, "failed with MemoryError"), Exited("server-1", 1)], 1),
    "exited": ([Exited("server-1", 9)], 9),
    "lost": ([Exited("server-1", 1, lost="its node died")], 1),
    "frozen": ([Frozen("server-1", True)], 1),
}


def gave_up(worker, culprit):
    return Failed(worker, 1, f"{culprit} was lost", "Traceback", secondary=True, culprit=culprit)


@pytest.mark.parametrize("name", CAUSES)
def test_survivors_never_hide_the_cause(name):
    events, code = CAUSES[name]
    for seed in range(200):
        pick = random.Random(seed)
        streams = [list(events), [Exited("trainer-2", -signal.SIGABRT)]]
        for survivor in ("trainer-0", "trainer-1", "server-0"):
            streams.append([gave_up(survivor, pick.choice(["server-1", "trainer-2"])), Exited(survivor, 1)])
        cause, now, failure = RootCause(5, freeze_timeout=60), 0.0, None
        while failure is None:
            if waiting := [stream for stream in streams if stream]:
                cause.observe(pick.choice(waiting).pop(0), now)
            now += 0.02
            failure = cause.verdict(now)
        assert (failure.worker, failure.code) == ("server-1", code)
        assert failure.message.startswith("server-1")


def test_a_survivors_word_is_taken_when_nothing_better_comes():
    cause = RootCause(2, freeze_timeout=60)
    cause.observe(gave_up("trainer-0", "trainer-1"), 100)
    assert cause.verdict(101) is None
    failure = cause.verdict(104)
    assert (failure.worker, failure.message) == ("trainer-1", "trainer-0 gave up: trainer-1 was lost")


def test_a_freeze_that_no_one_waits_on_fails_the_job_in_the_end():
    cause = RootCause(2, freeze_timeout=60)
    cause.observe(Frozen("trainer-1", True), 0)
    cause.observe(Frozen("trainer-1", False), 59)
    cause.observe(Frozen("trainer-1", True), 70)
    assert cause.verdict(129) is None
    assert cause.verdict(130).message == "trainer-1 was frozen: a signal stopped it 60 s ago"


@pytest.mark.parametrize("order", [1, -1])
def test_the_one_who_gave_up_first_is_heard_before_those_who_saw_it_leave(order):
    cause = RootCause(2, freeze_timeout=60)
    first = Failed("trainer-0", 1, "The trainers are out of step", secondary=True)
    for event in [first, gave_up("trainer-1", "trainer-0")][::order]:
        cause.observe(event, 0)
    assert cause.verdict(0).message == "trainer-0 gave up: The trainers are out of step"


def test_a_trainer_that_obeyed_a_signal_before_the_launcher_saw_it_is_forgiven():
    cause = RootCause(2, freeze_timeout=60)
    cause.observe(Failed("trainer-1", 143, "exited with code 143"), 0)
    cause.forgive(143)
    assert cause.verdict(10, final=True) is None
