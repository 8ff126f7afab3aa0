"""Jobs whose processes another launcher places."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitstep._launch import places, ranks
from splitstep._launch.events import LaunchError
from splitstep._launch.options import LaunchOptions
from tests.jobs import QUICK_COMPILING, start_command, start_job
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


MEETING = """
import time, splitstep as ss
from splitstep._cluster import report

report.spans([("work", "compute", time.time(), 0.1, 1)])
print(ss.job().all_gather(ss.job().index), ss.job().servers)
"""


@pytest.mark.processes
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_make_one_job_with_one_trace_under(launcher, tmp_path):
    require(LAUNCHERS[launcher][0])
    trace, script = tmp_path / "trace.json", tmp_path / "train.py"
    script.write_text(MEETING)
    command = [*LAUNCHERS[launcher], "run", "--servers", 1, "--trace", trace, script]
    with network() as here, start_command([*here.prefix, *command]) as job:
        result = job.finish()
    assert result.code == 0, result.output
    assert result.lines("trainer-0") == result.lines("trainer-1") == ["[0, 1] 1"]
    named = {event["args"]["name"] for event in json.loads(trace.read_text()) if event["ph"] == "M"}
    assert named >= {"trainer-0", "trainer-1"}


@pytest.mark.processes
def test_pods_of_an_indexed_job_wait_for_the_first_ones_name_and_need_one_secret():
    with network() as here:
        (hosts := here.home / "hosts").write_text("127.0.0.1 localhost\n")
        here.run("mount --bind hosts /etc/hosts")

        def pod(index, secret="shared"):
            env = {"JOB_COMPLETION_INDEX": str(index), "SPLITSTEP_SECRET": secret}
            return start_job(MEETING, "--trainers", 2, "--master", "job-0.job", env=env, under=here.prefix)

        with pod(1) as second:
            second.wait_for("'job-0.job' has no address")
            second.process.send_signal(signal.SIGSTOP)
            hosts.write_text("127.0.0.1 localhost job-0.job\n")
            with pod(0) as first:
                with pod(1, secret="its own") as stranger:
                    refused = stranger.finish()
                second.process.send_signal(signal.SIGCONT)
                results = [first.finish(), second.finish()]
    assert refused.code == 1 and "the same SPLITSTEP_SECRET" in refused.messages[-1], refused.output
    for index, result in enumerate(results):
        assert (result.code, result.lines(f"trainer-{index}")) == (0, ["[0, 1] 0"]), result.output


@pytest.mark.processes
@pytest.mark.long
def test_a_job_trains_across_hosts_and_a_partition_ends_it():
    require("nft")
    with two_hosts() as (first, second), contextlib.ExitStack() as stack:
        jobs = []
        for rank, host in enumerate([first, second, second]):
            env = SRUN | {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "10.77.0.[1-2]"}
            env |= {"SLURM_PROCID": str(rank), "SLURM_GTIDS": "1,2" if rank else "0"}
            env |= {"SPLITSTEP_SECRET": "known to both hosts", **QUICK_COMPILING}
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
        results, ["trainer-1|server-0", "trainer-0|coordinator", "trainer-[01]|coordinator"], strict=True
    ):
        (message,) = result.messages
        assert result.code == 1 and re.search(f"gave up: .*({beyond_the_cut})", message), result.output


def test_slurm_gives_the_last_ranks_to_servers(monkeypatch):
    monkeypatch.setenv("SPLITSTEP_SECRET", "key")
    options = LaunchOptions(trainers=4, servers=2)
    every = [
        ranks.commands(options, places.find_place(SRUN | {"SLURM_PROCID": rank}), None)[0].settings
        for rank in "14"
    ]
    assert [settings.name for settings in every] == ["trainer-1", "server-0"]
    assert every[0].master == every[1].master and every[0].master.startswith("gpu07:")
    assert every[0].secret == every[1].secret
    first = ranks.commands(options, places.find_place(SRUN | {"SLURM_PROCID": "0", "SLURM_GTIDS": "0"}), None)
    assert [(each.settings.name, each.settings.rank) for each in first] == [
        ("trainer-0", 0),
        ("coordinator", 6),
    ]
    next_step = ranks.commands(options, places.find_place(SRUN | {"SLURM_STEP_ID": "1"}), None)[0].settings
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
    assert places.first_host(nodes) == first


def test_a_batch_script_or_a_single_task_starts_its_own_processes():
    assert places.find_place({"SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None
    assert (
        places.find_place(SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_GTIDS": "0"})
        is None
    )


def test_the_innermost_launcher_counts():
    place = places.find_place(SRUN | {"RANK": "9", "WORLD_SIZE": "16", "MASTER_ADDR": "head"})
    assert (place.launcher, place.rank, place.size, place.first_host) == ("torchrun", 9, 16, "head")


@pytest.mark.parametrize(
    ("policies", "dealt"),
    [
        ({"mapping": "node"}, True),
        ({"mapping": "core"}, False),
        ({"mapping": "node", "ranking": "slot"}, False),
        ({"mapping": "ppr:3:node", "ranking": "node"}, True),
    ],
)
def test_open_mpi_deals_ranks_out_or_fills_each_host(policies, dealt):
    hosts = [[0, 3, 6], [1, 4, 7], [2, 5]] if dealt else [[0, 1, 2], [3, 4, 5], [6, 7]]
    for ranks_here in hosts:
        for index, rank in enumerate(ranks_here):
            own = {"RANK": rank, "SIZE": 8, "LOCAL_RANK": index, "LOCAL_SIZE": len(ranks_here)}
            environ = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in own.items()}
            environ |= {f"OMPI_MCA_rmaps_base_{name}_policy": value for name, value in policies.items()}
            environ["OMPI_MCA_orte_num_nodes"] = "3"
            assert list(places.find_place(environ).local_ranks) == ranks_here


def test_mpi_across_hosts_needs_a_master():
    place = places.find_place(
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
    for name in ("SPLITSTEP_SECRET", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    place = places.find_place(SRUN)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ranks.job_secret, [place] * 8))) == 1
    (key,) = (tmp_path / "splitstep").iterdir()
    key.chmod(0o644)
    with pytest.raises(LaunchError, match="chmod 600"):
        ranks.job_secret(place)


@pytest.mark.parametrize("pod", [{"KUBERNETES_SERVICE_HOST": "api"}, {}])
def test_pods_are_told_to_set_a_secret(pod, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"XDG_CONFIG_HOME": str(tmp_path), **pod})
    place = places.find_place(SRUN) if pod else places.place_in_indexed_job("1", 2, 0)
    with pytest.raises(LaunchError, match="set SPLITSTEP_SECRET"):
        ranks.job_secret(place)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rank", "local_ranks", "crowded"),
    [(4, "3,4,5", True), (5, "3,4,5", False), (4, "0,2,4", False), (4, "0,1,2,3,4,5", False)],
    ids=["last host", "said once", "cyclic", "one host"],
)
def test_servers_on_one_of_several_hosts_are_noticed(rank, local_ranks, crowded):
    place = places.find_place(SRUN | {"SLURM_PROCID": str(rank), "SLURM_GTIDS": local_ranks})
    assert ranks.servers_crowd_one_host(LaunchOptions(trainers=4, servers=2), place) == crowded


def test_a_name_that_never_comes_is_reported(monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(LaunchError, match=r"'job-0.job' has no address \(not known\) after 0 s"):
        ranks.await_name("job-0.job", print, timeout=0)
