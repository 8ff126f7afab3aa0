"""The coordinator and its state machines, in any order of arrival."""

import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitstep._cluster.barrier import Barrier
from splitstep._cluster.commits import CommitPolicy, StartingPoint
from splitstep._cluster.coordinator import Coordinator, RequestId
from splitstep._cluster.errors import JobError
from splitstep._cluster.reductions import Reductions
from splitstep._cluster.settings import Settings
from splitstep._spec.messages import CollectiveOp, Partials, PushId, RuleWanted, StepReport, Update

seeded = settings(max_examples=100, deadline=None, derandomize=True, database=None)
STEP, JOIN, EXIT = CollectiveOp("step", 0), CollectiveOp("join"), CollectiveOp("exit")
SAVE = CollectiveOp("checkpoint", 0, urgent=True)


def coordinator_of(trainers, staleness=0):
    outbox = mock.Mock()
    coordinator = Coordinator(Settings(trainers=trainers, servers=1), outbox)
    coordinator.begin(0, CommitPolicy(1, staleness, False), StartingPoint(0, [np.zeros(3)], frozenset()))
    return coordinator, outbox


def report(coordinator, rank, step, installed=True):
    state, tables = {0: np.full(3, float(rank))}, frozenset([1])
    sent = StepReport(
        PushId(rank, step), 1.0, np.float32(rank), Update("u"), state, {}, tables, {}, None, installed
    )
    return coordinator.report(RequestId(0, rank, step), sent)


@seeded
@given(
    st.lists(st.lists(st.sampled_from([STEP, STEP, JOIN, SAVE]), max_size=8), min_size=1, max_size=5),
    st.randoms(),
)
def test_any_scripts_of_steps_joins_and_urgent_saves_finish(scripts, random):
    scripts = [[*script, EXIT] for script in scripts]
    barrier = Barrier(len(scripts))
    for _ in range(sum(map(len, scripts))):
        asked = [script[0] for script in scripts]
        order = random.sample(range(len(scripts)), len(scripts))
        *early, (chosen, values) = [barrier.arrive(rank, asked[rank], rank) for rank in order]
        barrier.open(chosen)
        assert not any(early)
        assert chosen == min(asked, key=[SAVE, STEP, JOIN, EXIT].index)
        assert values == [rank if op == chosen else None for rank, op in enumerate(asked)]
        scripts = [script[script[0] == chosen :] for script in scripts]
        if not any(scripts):
            return
    pytest.fail("The scripts did not finish.")


def test_trainers_in_different_ops_are_named():
    barrier = Barrier(3)
    barrier.arrive(0, JOIN, None)
    barrier.arrive(1, STEP, None)
    with pytest.raises(
        JobError, match=r"trainer-1 is in step \(Trainer 0\) and trainer-2 in step \(Trainer 1\)"
    ):
        barrier.arrive(2, CollectiveOp("step", 1), None)


def test_a_trainer_that_arrives_from_two_threads_is_named():
    barrier = Barrier(2)
    barrier.arrive(1, STEP, None)
    with pytest.raises(JobError, match=r"trainer-1 is in step \(Trainer 0\) and in all_gather at once"):
        barrier.arrive(1, CollectiveOp("all_gather"), None)


@seeded
@given(st.lists(st.permutations([0, 1, 2, 2, 1]), min_size=1, max_size=4))
def test_a_step_is_committed_once_in_trainer_order_however_its_reports_come(rounds):
    coordinator, outbox = coordinator_of(3)
    for step, ranks in enumerate(rounds):
        answers = [report(coordinator, rank, step) for rank in ranks]
        report(coordinator, ranks[0], 0)  # A repeat of the very first.
        assert {answer.result(0).value.version for answer in answers} == {step + 1}
    commits = [call.args[3] for call in outbox.commit.call_args_list]
    assert [[push for push, _ in commit.pushes] for commit in commits] == [
        [PushId(rank, step) for rank in range(3)] for step in range(len(rounds))
    ]


def test_a_repeat_from_a_trainer_that_has_dropped_the_model_is_ignored():
    coordinator, outbox = coordinator_of(1)
    report(coordinator, 0, 0)
    coordinator.release(0, 0)
    report(coordinator, 0, 0)
    assert (outbox.commit.call_count, outbox.drop.call_count) == (1, 1)


def test_one_trainer_is_asked_for_a_rule_that_the_servers_lack():
    coordinator, _ = coordinator_of(3)
    answers = [report(coordinator, rank, 0, installed=False) for rank in (2, 0, 1)]
    assert [answer.done() for answer in answers] == [False, True, False]
    assert answers[1].result() == RuleWanted()
    assert report(coordinator, 0, 1).done() and all(answer.done() for answer in answers)


def test_a_fast_trainer_is_held_until_the_slowest_steps_or_joins():
    coordinator, _ = coordinator_of(3, staleness=1)
    assert report(coordinator, 0, 0).done()
    held = report(coordinator, 0, 1)
    report(coordinator, 1, 0)
    assert not held.done()
    coordinator.collective(RequestId(None, 2, 0), JOIN, None)
    assert held.done()


def test_at_the_deadline_those_who_have_not_reported_are_named_to_all():
    coordinator, outbox = coordinator_of(3)
    answers = [report(coordinator, rank, 0) for rank in (0, 2)]
    coordinator.overdue(RequestId(0, 0, 0), 5)
    assert {str(answer.result(0)) for answer in answers} == {str(outbox.fail.call_args.args[1])}
    assert "after 5 s waiting for trainer-1 in step" in str(answers[0].result())


def test_a_reply_is_no_larger_among_1024_trainers_than_among_2():
    def reply_bytes(trainers):
        coordinator, _ = coordinator_of(trainers)
        answers = [report(coordinator, rank, 0) for rank in range(trainers)]
        return {len(pickle.dumps(answer.result(0))) for answer in answers}

    assert reply_bytes(1024) == reply_bytes(2)


@seeded
@given(st.permutations([0, 1, 2, 2]))
def test_partials_are_combined_once_each_and_in_shard_order(arrivals):
    values, reductions = np.float32([1e8, 1, -1e8]), Reductions(kept_versions=2)
    posts = [reductions.post(Partials(1, 0, s, 3, [values[s]] * 2, ("add", "maximum"))) for s in arrivals]
    assert [totals for _, totals in posts if totals is not None] == [[0, 1e8]]
    assert len({future for future, _ in posts}) == 1


@pytest.mark.parametrize(
    ("waits_in", "away", "steps"), [(None, {2}, 50), (SAVE, {2}, 50), (SAVE, (), 20), (JOIN, {2}, 5)]
)
def test_a_replacement_is_level_with_the_slowest_trainer_that_will_step_on(waits_in, away, steps):
    barrier = Barrier(3)
    for rank in [0] * 5 + [1] * 50 + [2] * 20:
        barrier.count_step(0, rank)
    if waits_in is not None:
        barrier.arrive(1, waits_in, None)
    barrier.level(0, away)
    assert barrier.stepping(0)[0] == steps
