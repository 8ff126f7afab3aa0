"""Jobs whose processes another launcher places."""

import contextlib
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitstep._launch import ranks
from splitstep._launch.events import LaunchError
from splitstep._launch.options import Options
from tests.jobs import ROOT, run_job, start_command, start_job
from tests.launch.faults import SCRIPT
from tests.launch.networks import cut_off, network, require, two_hosts

# The variables and their forms are those of srun(1), "Output environment variables".
SRUN = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "6",
    "SLURM_STEP_NODELIST": "gpu[07-08],mem3",
    "SLURM_PROCID": "4",
    "SLURM_GTIDS": "1,4",
}
LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "-m", "splitstep"],
    "mpirun": [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        3,
        sys.executable,
        "-m",
        "splitstep",
    ],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_movielens_trains_under(launcher, tmp_path):
    require(LAUNCHERS[launcher][0])
    trace = tmp_path / "trace.json"
    script = [ROOT / "examples/movielens.py", "--epochs", 2]
    command = [*LAUNCHERS[launcher], "run", "--servers", 1, "--trace", trace, *script]
    with network() as here, start_command([*here.prefix, *command]) as job:
        result = job.finish()
    assert result.code == 0, result.output
    # The mean rating alone scores 1.058.
    assert float(re.search(r"\[trainer-0\] test RMSE (\S+)", result.stdout)[1]) <= 0.91
    named = {event["args"]["name"] for event in json.loads(trace.read_text()) if event["ph"] == "M"}
    assert named == {"trainer-0", "trainer-1", "server-0"}


def test_a_job_trains_across_hosts_and_a_partition_ends_it():
    require("nft")
    with two_hosts() as (first, second), contextlib.ExitStack() as stack:
        jobs = []
        for rank, host in enumerate([first, second, second]):
            env = SRUN | {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "10.77.0.[1-2]"}
            env |= {"SLURM_PROCID": str(rank), "SLURM_GTIDS": "1,2" if rank else "0"}
            env |= {"SPLITSTEP_SECRET": "known to both hosts"}
            args = ["--steps", 10**6, "--strategy", "hybrid", "--pause", 0.05]
            jobs.append(
                stack.enter_context(start_job(SCRIPT, "--servers", 1, args=args, env=env, under=host.prefix))
            )
        for job in jobs[:2]:
            job.wait_for("step 11 ")
        cut_off(second)
        results = [job.finish(timeout=90) for job in jobs]

    assert results[0].lines("trainer-0")[:11] == results[1].lines("trainer-1")[:11]
    for result, beyond_the_cut in zip(
        results, ["trainer-1|server-0", "trainer-0", "trainer-[01]"], strict=True
    ):
        (message,) = result.messages
        assert result.code == 1 and re.search(f"gave up: .*({beyond_the_cut})", message), result.output


def test_slurm_gives_the_last_ranks_to_servers(monkeypatch):
    monkeypatch.setenv("SPLITSTEP_SECRET", "key")
    options = Options(["train.py"], trainers=4, servers=2)
    every = [
        ranks.commands(options, ranks.find_place(SRUN | {"SLURM_PROCID": rank}), None)[0].settings
        for rank in "14"
    ]
    assert [settings.name for settings in every] == ["trainer-1", "server-0"]
    assert every[0].master == every[1].master and every[0].master.startswith("gpu07:")
    assert every[0].secret == every[1].secret
    next_step = ranks.commands(options, ranks.find_place(SRUN | {"SLURM_STEP_ID": "1"}), None)[0].settings
    assert next_step.secret != every[0].secret and next_step.master != every[0].master


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a-1,b", "a-1"),
        ("n[09-12]", "n09"),
        ("n[3,5-7],m[1-2]", "n3"),
        ("r[2-3]n[4,6].ib", "r2n4.ib"),
    ],
)
def test_first_host(nodes, first):
    assert ranks.first_host(nodes) == first


def test_a_batch_script_or_a_single_task_starts_its_own_processes():
    assert ranks.find_place({"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None
    assert (
        ranks.find_place(SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_GTIDS": "0"})
        is None
    )


def test_the_innermost_launcher_counts():
    place = ranks.find_place(SRUN | {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "head"})
    assert (place.launcher, place.rank, place.size, place.first_host) == ("torchrun", 9, 16, "head")


def test_mpi_across_hosts_needs_a_master():
    place = ranks.find_place(
        {"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}
    )
    with pytest.raises(LaunchError, match="--master HOST"):
        ranks.master_address(place, None)
    assert ranks.master_address(place, "[::1]:1234") == "[::1]:1234"
    assert re.fullmatch(r"head:2\d{4}", ranks.master_address(place, "head"))
    for bad in ("head:port", "head:70000", ""):
        with pytest.raises(LaunchError, match="HOST:PORT"):
            ranks.master_address(place, bad)


def test_ranks_that_race_agree_on_one_private_key(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SPLITSTEP_SECRET", raising=False)
    place = ranks.find_place(SRUN)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ranks.job_secret, [place] * 8))) == 1
    (key,) = (tmp_path / "splitstep").iterdir()
    key.chmod(0o644)
    with pytest.raises(LaunchError, match="chmod 600"):
        ranks.job_secret(place)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--servers", 6], "leaves none to train"),
        (["--trainers", 2, "--servers", 2], "srun started 6 ranks"),
        (["--max-restarts", 1], "drop --max-restarts"),
    ],
)
def test_flags_that_do_not_fit_the_ranks(flags, complaint):
    result = run_job("", *flags, env=SRUN, check=False)
    (line,) = result.output.splitlines()
    assert result.code == 2 and complaint in line
