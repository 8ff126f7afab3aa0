"""What the supervisor does about lost processes. The processes here are scripts of events."""

import contextlib
import itertools
import signal
import types

import pytest

from splitstep._launch import supervisor
from splitstep._launch.events import Exited, Failed, Finished, Frozen, Recovered, Spans, Unreachable
from splitstep._launch.options import LaunchOptions

KILLED = -signal.SIGKILL
THE_END = [Finished("trainer-0"), Finished("trainer-1"), Exited("trainer-0", 0), Exited("trainer-1", 0)]
OUT_OF_MEMORY = "was killed by SIGKILL (if no one killed it, the host ran out of memory)"


class Stage:
    """Both the processes and the view. A script holds events, signals to the launcher, and pauses."""

    reader_gone = False

    def __init__(self, script, copies, catches_sigterm):
        options = LaunchOptions(trainers=2, servers=2, replaceable=True, copies=copies)
        self.members, self.script = options.members("", ""), list(script)
        self.now, self.said, self.did, self.spans, self._deaths = 0.0, [], [], [], []
        self._alive, self._catches_sigterm = {member.name for member in self.members}, catches_sigterm

    def poll(self, timeout):
        self.now += timeout
        item = (self._deaths or self.script or [0.0]).pop(0)
        if isinstance(item, signal.Signals):
            signal.raise_signal(item)
        elif isinstance(item, float):
            self.now += item
        else:
            self._alive -= {item.worker} if isinstance(item, Exited) else set()
            return [item]
        return []

    def signal(self, worker, number):
        if worker in self._alive:
            self.did.append(f"{signal.Signals(number).name} {worker}")
            if number != signal.SIGTERM or worker not in self._catches_sigterm:
                self._alive.remove(worker)
                self._deaths.append(Exited(worker, -number))

    def replace(self, worker):
        assert worker not in self._alive
        self._alive.add(worker)
        self.did.append(f"replace {worker}")

    def drain(self, timeout):
        return True

    def show(self, event):
        if isinstance(event, Spans):
            self.spans += [(event.worker, span[0]) for span in event.spans]

    def say(self, message):
        self.said.append(message)


@pytest.fixture
def play(monkeypatch):
    def run(script, limit=2, copies=2, catches_sigterm=()):
        stage = Stage(script, copies, catches_sigterm)
        clock = types.SimpleNamespace(monotonic=lambda: stage.now, time=lambda: stage.now)
        monkeypatch.setattr(supervisor, "time", clock)
        tolerance = supervisor.Tolerance(max_restarts=0, max_replacements=limit, freeze_timeout=60)
        stage.code = supervisor.supervise(lambda: contextlib.nullcontext(stage), stage, tolerance)
        stage.replaced = [order.removeprefix("replace ") for order in stage.did if "replace" in order]
        return stage

    return run


@pytest.mark.parametrize("victim", ["trainer-0", "server-1"])
@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda name: [Exited(name, KILLED)], OUT_OF_MEMORY),
        (lambda name: [Exited(name, KILLED), Unreachable(name, 0)], OUT_OF_MEMORY),
        (lambda name: [Unreachable(name, 0), Exited(name, KILLED), 5.0], OUT_OF_MEMORY),
        (lambda name: [Exited(name, 1, lost="its node died")], "was lost: its node died"),
        (lambda name: [Unreachable(name, 0), 1.0], "was lost: the coordinator lost touch with it"),
        (lambda name: [Frozen(name, True), 60.0, 100.0], "was lost: a signal stopped it 60 s ago"),
    ],
    ids=["killed", "late news", "early news", "node", "cut off", "frozen"],
)
def test_a_loss_is_replaced_once_and_told(victim, loss, words, play):
    stage = play([*loss(victim), Recovered(victim, 1), *THE_END])
    lost, resumed = stage.said
    assert (stage.code, stage.replaced) == (0, [victim])
    assert lost == f"{victim} {words}; replacing it (1 of 2)"
    assert resumed.startswith(f"the job goes on with a new {victim}, ")
    assert stage.spans == [(victim, "lost"), (victim, "replaced")]


def test_the_time_of_a_lost_replacement_counts_from_the_first_loss(play):
    killed = Exited("trainer-1", KILLED)
    stage = play([killed, 5.0, killed, Recovered("trainer-1", 1), 5.0, Recovered("trainer-1", 2), *THE_END])
    assert stage.said[2:] == ["the job goes on with a new trainer-1, 10.5 s after the loss"]


@pytest.mark.parametrize(
    ("script", "copies", "code", "message"),
    [
        ([Exited("coordinator", KILLED)], 2, 137, "; the coordinator cannot be replaced"),
        ([Exited("server-0", KILLED)], 1, 137, "; a server can be replaced only with --server-copies 2"),
        ([Unreachable("server-0", 0)], 1, 1, "lost touch with it; a server can be replaced only with"),
        ([Frozen("server-0", True), 60.0], 1, 1, "was frozen: a signal stopped it 60 s ago; a server can"),
        ([Exited("trainer-1", 3)], 2, 3, "trainer-1 exited with code 3"),
        ([Exited("trainer-1", 0)], 2, 1, "trainer-1 was lost: it exited before the job's end"),
        ([Failed("trainer-1", 1, "raised"), Unreachable("trainer-1", 0)], 2, 1, "trainer-1 raised"),
        ([Failed("trainer-1", 1, "raised"), Exited("trainer-1", KILLED)], 2, 1, "trainer-1 raised"),
        ([Failed("trainer-1", 1, "raised"), Exited("trainer-0", -signal.SIGABRT)], 2, 1, "trainer-1 raised"),
    ],
)
def test_what_is_not_replaced_fails_the_job_and_says_why(script, copies, code, message, play):
    stage = play(script, copies=copies)
    (said,) = stage.said
    assert (stage.code, stage.replaced) == (code, []) and message in said


def test_replacements_run_out(play):
    stage = play([Exited(name, KILLED) for name in ("trainer-0", "server-0", "trainer-0")])
    assert (stage.code, stage.replaced) == (137, ["trainer-0", "server-0"])
    assert stage.said[-1] == f"trainer-0 {OUT_OF_MEMORY}; --max-replacements 2 is used up"


def test_no_loss_matters_once_the_trainers_have_finished(play):
    losses = [
        [Exited("trainer-0", KILLED)],
        [Frozen("trainer-1", True), 60.0],
        [Exited("coordinator", KILLED)],
    ]
    for order in itertools.permutations([*losses, [Failed("server-0", 1, "gave up", secondary=True)]]):
        stage = play([*THE_END[:2], *itertools.chain(*order)])
        assert (stage.code, stage.replaced, stage.said) == (0, [], [])


def test_sigterm_reaches_a_replacement_only_when_it_can_save(play):
    saved = [Failed(f"trainer-{i}", 143, "") for i in range(2)] + [
        Exited(f"trainer-{i}", 143) for i in range(2)
    ]
    script = [Exited("trainer-1", KILLED), signal.SIGTERM, 9.0, Recovered("trainer-1", 1), *saved]
    stage = play(script, catches_sigterm=["trainer-0", "trainer-1"])
    assert stage.did[:3] == ["replace trainer-1", "SIGTERM trainer-0", "SIGTERM trainer-1"]
    assert (stage.code, stage.said[-1], stage.script) == (143, "stopped by SIGTERM", [])


def test_no_trainer_waits_for_one_that_sigterm_has_ended(play):
    stage = play([signal.SIGTERM], catches_sigterm=["trainer-0"])
    assert (stage.code, stage.said, stage.replaced) == (143, ["stopped by SIGTERM"], []) and stage.now < 10
