"""Checkpoints in jobs of several trainers and servers, in memory and as real processes."""

import contextlib
from functools import partial
from pathlib import Path

import pytest

import splitstep as ss
from splitstep.testing import default_dtype
from tests.checkpoint import scenarios
from tests.cluster.memory import run_cluster
from tests.jobs import start_job
from tests.launch.networks import network

pytestmark = [
    pytest.mark.filterwarnings("ignore:Every step updates all the rows", "ignore:Every trainer began"),
]
SCRIPT = Path(scenarios.__file__)


def run(trainers, servers, folder, scenario):
    with default_dtype("float64"):
        run_cluster(partial(scenario, folder=folder), trainers, servers)


@pytest.mark.long
def test_any_layout_and_strategy_goes_on_from_any_other(tmp_path):
    run(3, 2, tmp_path, scenarios.save_under_each_strategy)
    run(2, 3, tmp_path, scenarios.go_on_from_each_under_each)
    with default_dtype("float64"):
        scenarios.go_on_from_each_under_each(ss.job(), tmp_path)


def test_a_joined_trainer_serves_saves_and_restores(tmp_path):
    run(2, 2, tmp_path, scenarios.a_joined_trainer_serves_saves_and_restores)


def test_failures_reach_every_trainer_and_lose_nothing(tmp_path):
    with pytest.warns(UserWarning, match="step-000000006 is damaged") as caught:
        run(2, 2, tmp_path, scenarios.failures_reach_every_trainer_and_lose_nothing)
    assert sum("is damaged" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("behind", [False, True])
def test_trainers_out_of_step_save_one_consistent_state(tmp_path, behind):
    run(2, 2, tmp_path, partial(scenarios.trainers_out_of_step_save_one_consistent_state, behind=behind))


@pytest.mark.processes
def test_hosts_that_do_not_share_the_folder(tmp_path):
    own_folder = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', tmp_path]
    args = [tmp_path, scenarios.a_host_that_cannot_see_the_folder_is_named.__name__]
    with network() as here, contextlib.ExitStack() as stack:
        jobs = []
        for rank in map(str, range(3)):
            env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
            env["SPLITSTEP_SECRET"] = "known to all ranks"
            under = [*here.prefix, *(own_folder if rank != "0" else [])]
            jobs.append(
                stack.enter_context(start_job(SCRIPT, "--servers", 1, args=args, env=env, under=under))
            )
        for result in [job.finish() for job in jobs]:
            assert result.code == 0, result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "series"]
