"""Jobs on a real Ray cluster of two nodes."""

import contextlib
import importlib.util
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from splitstep._launch.events import LaunchError
from splitstep._launch.options import Script
from splitstep._launch.resources import parse_resources
from tests.jobs import QUICK_COMPILING, run_job, start_command, start_job, wait_until
from tests.launch.faults import SCRIPT
from tests.launch.networks import network

needs_ray = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")


@contextlib.contextmanager
def ray_cluster():
    nodes = [sys.executable, Path(__file__).with_name("ray_nodes.py")]
    with network() as here, start_command([*here.prefix, *nodes], stdin=subprocess.PIPE) as cluster:
        with cluster.process.stdin:
            cluster.wait_for("address ")
            yield here, cluster, re.search(r"address (\S+)", cluster.so_far().stdout)[1]
        cluster.process.wait(60)


def order(cluster, line):
    before = cluster.so_far().output.count(f"did {line}")
    cluster.process.stdin.write(f"{line}\n".encode())
    cluster.process.stdin.flush()
    cluster.wait_for(f"did {line}", count=before + 1)


@needs_ray
@pytest.mark.processes
def test_ray(tmp_path):
    """One test, so that one cluster serves it even when tests run in several processes."""
    with ray_cluster() as (here, cluster, address):
        check_shipping_and_a_killed_launcher(here, cluster, address, tmp_path)
        check_a_submitted_module_with_spread_servers(here, cluster, address, tmp_path / "submitted")
        check_training_survives_a_lost_node(here, cluster, address, tmp_path)
        check_a_lost_nodes_processes_are_replaced(here, cluster, address, tmp_path / "gate")


def check_shipping_and_a_killed_launcher(here, cluster, address, tmp_path):
    (tmp_path / "beside.py").write_text("")
    (tmp_path / "train.py").write_text(
        "import os, subprocess, sys, time, beside\n"
        "subprocess.Popen(['sleep', '601'], start_new_session=True)\n"
        "print(beside.__file__, os.getcwd(), os.environ['JAX_ENABLE_X64'], *sys.argv[1:], sep='\\n')\n"
        "print(os.environ['SPLITSTEP_SECRET'], file=open('secret', 'w'))\n"
        "print('asleep')\n"
        "time.sleep(600)\n"
    )
    flags = ("--ray", address, "--trainer-resources", "cpu=1,big=1,memory=100MB")
    options = {"args": ["a b"], "under": here.prefix, "env": {"JAX_ENABLE_X64": "1"}}
    with start_job(tmp_path / "train.py", *flags, **options) as job:
        job.wait_for("asleep")
        module, *rest = job.so_far().lines()
        assert Path(module).parent != tmp_path
        assert rest == [str(here.home), "1", "a b", "asleep"]
        secret = (here.home / "secret").read_text().strip()
        assert not any(secret in " ".join(argv) for argv, _ in cluster.descendants().values())

        def sleepers():
            return [argv for argv, _ in cluster.descendants().values() if argv[:2] == ["sleep", "601"]]

        assert sleepers()
        job.process.kill()
        wait_until(lambda: not cluster.workers() and not sleepers())


def check_a_submitted_module_with_spread_servers(here, cluster, address, folder):
    """The job is started with the variable through which `ray job submit` hands over its environment."""
    (folder / "package").mkdir(parents=True)
    (folder / "package/train.py").write_text(
        "import os, time, splitstep as ss\n"
        "print(ss.job().all_gather(os.environ['JAX_PLATFORMS']), 'working_dir_files' in __file__)\n"
        "time.sleep(600)\n"
    )
    submitted = {"working_dir": str(folder), "env_vars": {"JAX_PLATFORMS": "cpu"}}
    env = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": submitted}), "JAX_PLATFORMS": "cpu"}
    flags = ("--ray", address, "--trainers", 2, "--servers", 2, "-m")
    flags += ("--trainer-resources", "cpu=0.1,gpu=0", "--server-resources", "cpu=0.1")
    under = [*here.prefix, "env", f"--chdir={folder}"]
    with start_job(Path("package.train"), *flags, env=env, under=under) as job:
        job.wait_for("['cpu', 'cpu'] True", count=2)
        processes = cluster.descendants()
        nodes = {name: processes[pid][1]["RAY_RAYLET_PID"] for name, pid in cluster.workers().items()}
        job.process.terminate()
        result = job.finish()
    assert "coordinator" in nodes and nodes["server-0"] != nodes["server-1"]
    assert nodes["trainer-0"] == nodes["trainer-1"]
    assert (result.code, result.messages) == (143, ["stopped by SIGTERM"]), result.output


def check_training_survives_a_lost_node(here, cluster, address, tmp_path):
    flags = ("--ray", address, "--servers", 1, "--server-resources", "big=1", "--max-restarts", 1)
    args = ["--steps", 10, "--every", 4, "--checkpoint", tmp_path / "saves", "--until", tmp_path / "go on"]
    with start_job(SCRIPT, *flags, args=args, env=QUICK_COMPILING, under=here.prefix) as job:
        job.wait_for("step 10 ")
        order(cluster, "kill")
        job.wait_for("restarting")
        (tmp_path / "go on").touch()
        order(cluster, "add")
        result = job.finish()
    assert result.code == 0, result.output
    assert "the cluster has no GPU now" in result.messages[0]
    (restart,) = [message for message in result.messages if "restarting" in message]
    assert "server-0" in restart
    *before, resumed, ninth, tenth, _ = result.lines()
    assert (resumed, [ninth, tenth]) == ("from 8", before[-2:])
    assert not cluster.workers()


def check_a_lost_nodes_processes_are_replaced(here, cluster, address, gate):
    """The node has the trainer and one of the two servers."""
    flags = ("--ray", address, "--servers", 2, "--server-copies", 2, "--max-replacements", 2)
    flags += ("--trainer-resources", "cpu=0.1,gpu=0,big=1", "--server-resources", "cpu=0.1")
    gate.write_bytes(bytes(5))
    script, args = SCRIPT.with_name("exactly_once.py"), ["--steps", 10, "--gate", gate]
    with start_job(script, *flags, args=args, env=QUICK_COMPILING, under=here.prefix) as job:
        job.wait_for("step 5 ")
        order(cluster, "kill")
        job.wait_for("; replacing it", count=2)
        order(cluster, "add")
        gate.write_bytes(bytes(10))
        job.wait_for("the job goes on with a new", count=2)
        gate.write_bytes(bytes(11))
        result = job.finish()
    assert (result.code, result.lines()[-1]) == (0, "final [1.0] 10 10 10"), result.output
    assert "from 5" in result.lines() and not cluster.workers()


@needs_ray
@pytest.mark.processes
def test_a_cluster_that_is_not_there_gets_one_line():
    with network() as here:
        result = run_job("", "--ray", "127.0.0.1:6379", under=here.prefix, check=False)
    (line,) = result.output.splitlines()
    assert result.code == 2 and "cannot use the Ray cluster at '127.0.0.1:6379'" in line


@needs_ray
def test_what_is_shipped(monkeypatch, tmp_path):
    from splitstep._launch.ray_cluster import runtime_environment

    def shipped(script):
        environment, path = runtime_environment(script)
        return environment.get("working_dir"), path

    copy = tmp_path.resolve() / "working_dir_files/_ray_pkg_1"
    (copy / "src/package").mkdir(parents=True)
    monkeypatch.chdir(here := copy / "src")
    assert shipped(Script("../train.py")) == (str(copy), "train.py")
    assert shipped(Script(".", module="package.train")) == (str(here), ".")
    assert shipped(Script(".", module="json.tool")) == (None, str(here))
    monkeypatch.setenv(
        "RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"working_dir": "gcs://a.zip"}})
    )
    assert shipped(Script("train.py")) == (None, "src/train.py")
    assert shipped(Script("/opt/train.py")) == (None, "/opt/train.py")


@needs_ray
def test_neighbouring_servers_get_different_nodes_whenever_they_can():
    from splitstep._launch.ray_placement import neighbours_apart

    for count in range(8):
        for nodes in itertools.product("abc", repeat=count):
            order = neighbours_apart(nodes)
            apart = all(nodes[order[number]] != nodes[order[number - 1]] for number in range(count))
            assert sorted(order) == list(range(count))
            assert apart == all(2 * nodes.count(node) <= count for node in nodes), nodes


def test_resources_are_read_with_units():
    assert parse_resources("cpu=0.5, GPU=2,memory=1.5GiB,ssd=1") == {
        "CPU": 0.5,
        "GPU": 2,
        "memory": 3 << 29,
        "ssd": 1,
    }
    assert parse_resources("memory=16GB") == {"memory": 16e9}


@pytest.mark.parametrize("text", ["cpu", "cpu=-1", "cpu=2GB", "=1", "memory=lots", "gpu=nan"])
def test_unreadable_resources_are_refused(text):
    with pytest.raises(LaunchError, match="cannot read the resource"):
        parse_resources(text)
