"""The state machines behind rounds, in any order of arrival."""

import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitstep._cluster import JobError, Session
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.roll_call import Act, RollCall
from splitstep._cluster.settings import Settings
from splitstep._server.rounds import Partials, Reductions, Round

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)
STEP, JOIN, EXIT, SAVE = Act("step", 0), Act("join"), Act("exit"), Act("checkpoint", 0, urgent=True)


@seeded
@given(
    st.lists(st.lists(st.sampled_from([STEP, STEP, JOIN, SAVE]), max_size=8), min_size=1, max_size=5),
    st.randoms(),
)
def test_any_scripts_of_steps_joins_and_urgent_saves_finish(scripts, random):
    scripts = [[*script, EXIT] for script in scripts]
    roll_call = RollCall(len(scripts))
    for _ in range(sum(map(len, scripts))):
        asked = [script[0] for script in scripts]
        order = random.sample(range(len(scripts)), len(scripts))
        *early, outcome = [roll_call.answer(trainer, asked[trainer], trainer) for trainer in order]
        assert not any(early)
        assert outcome.act == min(asked, key=[SAVE, STEP, JOIN, EXIT].index)
        assert outcome.tally == [trainer if act == outcome.act else None for trainer, act in enumerate(asked)]
        scripts = [script[script[0] == outcome.act :] for script in scripts]
        if not any(scripts):
            return
    pytest.fail("The scripts did not finish.")


def test_trainers_in_different_acts_are_named():
    roll_call = RollCall(3)
    roll_call.answer(0, JOIN, None)
    roll_call.answer(1, STEP, None)
    with pytest.raises(
        JobError, match=r"trainer-1 is in step \(Trainer 0\) and trainer-2 in step \(Trainer 1\)"
    ):
        roll_call.answer(2, Act("step", 1), None)


def test_a_trainer_that_has_joined_holds_nobody_back():
    roll_call = RollCall(3)
    for trainer in (0, 0, 0, 1):
        roll_call.count_step(trainer, 0)
    assert [roll_call.too_far_behind(0, 0, bound) for bound in (1, 2, 3)] == [[1, 2], [2], []]
    roll_call.answer(2, JOIN, None)
    assert roll_call.too_far_behind(0, 0, 1) == [1]


def test_a_trainer_that_answers_from_two_threads_is_named():
    roll_call = RollCall(2)
    roll_call.answer(1, STEP, None)
    with pytest.raises(JobError, match=r"trainer-1 is in step \(Trainer 0\) and in all_gather at once"):
        roll_call.answer(1, Act("all_gather"), None)


def test_a_failure_reaches_the_board_while_shards_wait_at_it_under_their_locks():
    member, board = Session(Settings()), Monitor()
    shards = [Monitor(outer=True) for _ in range(20)]
    for monitor in [*shards, board]:
        member.watch(monitor)
    failing = threading.Thread(target=member.fail, args=(JobError("lost"),))
    with contextlib.ExitStack() as held:
        for monitor in [*shards, board]:
            held.enter_context(monitor)
        failing.start()
        woken = board.wait_for(lambda: board.failure, 30)
    failing.join()
    assert woken and all(shard.failure for shard in shards)


@seeded
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, unique=True), max_size=4))
def test_a_round_closes_with_its_last_member_and_orders_the_pushes(rounds):
    collected = Round()
    for members in rounds:
        *early, pushes = [collected.add(trainer, members, f"push {trainer}") for trainer in members]
        assert not any(early) and pushes == [f"push {trainer}" for trainer in sorted(members)]


@seeded
@given(st.permutations([0, 1, 2, 2]))
def test_partials_are_combined_once_each_and_in_shard_order(arrivals):
    values, reductions = np.float32([1e8, 1, -1e8]), Reductions()
    for shard in arrivals:
        partials = Partials(0, 0, shard, 3, [values[shard]] * 2, ("add", "maximum"))
        reductions.post(partials)
    assert not reductions.absent(partials) and reductions.totals(partials) == [0, 1e8]
