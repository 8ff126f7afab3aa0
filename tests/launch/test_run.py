"""`splitstep run` on one host: scripts, their output, and what is left afterwards."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import SPLITSTEP, run_job, start_command, start_job

# Leaves a child, a daemon that ignores SIGTERM in a session of its own, and named shared memory.
UNTIDY = """
    import subprocess, sys, time
    from multiprocessing.shared_memory import SharedMemory

    subprocess.Popen(["sleep", "600"])
    subprocess.run("trap '' TERM; sleep 600 &", shell=True, start_new_session=True)
    memory = SharedMemory(create=True, size=64)
    print(memory.name)
    try:
        print("ready")
        eval(sys.argv[1])
    finally:
        print("finally")
"""


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/beside.py").write_text("")
    (tmp_path / "splitstep.py").write_text("raise SystemExit('the current folder is on the path')")
    (tmp_path / "my code/train.py").write_text(
        "import atexit, multiprocessing, os, sys, beside\n"
        "def double(x): return 2 * x\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool: print(pool.apply(double, [4]))\n"
        "    print(sys.argv, __file__, sys.path[0], os.getcwd(), input())\n"
        "    atexit.register(lambda: print(sys.modules['__main__'].double is double))\n"
        "    sys.exit(0)\n"
    )
    words = ["my code/train.py", "--trainers", "x", "--help", "--", "", "$HOME *"]

    def output(*command):
        options = {"input": "typed\n", "text": True, "capture_output": True, "timeout": 60}
        return subprocess.run([*command, *words], cwd=tmp_path, check=True, **options).stdout.splitlines()

    launched = output(sys.executable, "-P", "-m", "splitstep", "run")
    assert launched == [f"[trainer-0] {line}" for line in output(sys.executable)]


def test_roles_devices_threads_and_the_secret():
    script = """
        import json, os, sys, time, jax, splitstep as ss
        from splitstep._cluster.context import current_context

        job = ss.job()
        facts = [job.all_gather(job.index), job.servers, jax.local_device_count(), jax.device_count()]
        print(json.dumps([*facts, current_context().settings.verify]))
        print("ready", file=sys.stderr)
        job.all_gather(job.index or input())
    """
    flags = ("--trainers", 2, "--servers", 1, "--devices", 3, "--verify", 7)
    with start_job(script, *flags, stdin=subprocess.PIPE, env={"MKL_NUM_THREADS": "5"}) as job:
        job.wait_for("ready", count=2)
        processes = job.descendants()
        trainer, server = (processes[job.workers()[name]][1] for name in ("trainer-1", "server-0"))
        assert "jaxlib" not in Path(f"/proc/{job.process.pid}/maps").read_text()
        job.process.communicate(b"\n")
        result = job.finish()

    assert result.code == 0
    assert sorted(result.stdout.splitlines()) == [
        f"[trainer-{i}] {json.dumps([[0, 1], 1, 3, 6, 7])}" for i in (0, 1)
    ]
    assert sorted(result.stderr.splitlines()) == ["[trainer-0] ready", "[trainer-1] ready"]
    cores = len(os.sched_getaffinity(0))
    assert (trainer["PJRT_NPROC"], server["PJRT_NPROC"]) == (str(max(1, cores // 2)), str(cores))
    assert trainer["MKL_NUM_THREADS"] == "5"
    assert (server["JAX_PLATFORMS"], server["CUDA_VISIBLE_DEVICES"]) == ("cpu", "")
    secret = server["SPLITSTEP_SECRET"]
    assert len(secret) >= 32 and not any(secret in " ".join(argv) for argv, _ in processes.values())


def test_xla_takes_the_thread_count_that_it_is_given():
    script = """
        import os, jax
        jax.numpy.ones(3).block_until_ready()
        names = [open(f"/proc/self/task/{thread}/comm").read() for thread in os.listdir("/proc/self/task")]
        print(sum("XLAEigen" in name for name in names))
    """
    assert run_job(script, env={"PJRT_NPROC": "7", "JAX_PLATFORMS": "cpu"}).lines() == ["7"]


def test_output_passes_whole_and_unchanged():
    script = r"""
        import os, sys
        for number in range(20000):
            print("line", number)
        os.write(1, b"[bold]x[/] \x1b[31m\xff\n" + b"y" * 300000 + b"\n10%\r100%\n\nno end")
    """
    expected = [f"line {number}" for number in range(20000)]
    expected += ["[bold]x[/] \x1b[31m\ufffd", "y" * 300000, "100%", "", "no end"]
    assert run_job(script).lines() == expected


def test_a_closed_pipe_ends_the_job_quietly():
    result = run_job("while True: print('more')", under=["sh", "-c", '"$@" | head -1', "sh"])
    assert result.output == "[trainer-0] more\n"


@pytest.mark.parametrize(
    ("ending", "number", "code"),
    [
        ("None", None, 0),
        ("1 / 0", None, 1),
        ("time.sleep(600)", signal.SIGINT, 130),
        ("time.sleep(600)", signal.SIGTERM, 143),
        ("time.sleep(600)", signal.SIGKILL, -9),
    ],
    ids=["success", "failure", "Ctrl-C", "SIGTERM", "kill -9"],
)
def test_nothing_is_left(ending, number, code):
    with start_job(UNTIDY, args=[ending]) as job:
        job.wait_for("ready")
        if number:
            job.process.send_signal(number)
        result = job.finish(linger=30 if number == signal.SIGKILL else 0)
    assert result.code == code, result.output
    assert not Path("/dev/shm", result.lines()[0]).exists()
    if number == signal.SIGINT:
        assert result.lines()[-1] == "finally" and "Traceback" not in result.output
        assert result.messages == ["stopped by SIGINT"]


def test_nothing_is_left_of_a_frozen_job_whose_launcher_is_killed():
    with start_job("import time; print('ready'); time.sleep(600)", "--servers", 1) as job:
        job.wait_for("ready")
        for pid in job.workers().values():
            os.kill(pid, signal.SIGSTOP)
        job.process.kill()
        assert job.finish(linger=30).code == -9


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["missing.py"], "'missing.py' does not exist"),
        (["."], "'.' is not a file"),
        ([], "SCRIPT"),
        (["--trainers", "0", "train.py"], "--trainers"),
        (["--servers", "two", "train.py"], "--servers"),
        (["--trainer", "2", "train.py"], "No such option"),
        (["--servers", "2000", "train.py"], "at most 256"),
        (["--trace", "no/folder/trace.json", "train.py"], "cannot write the trace"),
        (["--trace", "train.py", "train.py"], "would overwrite the script"),
        (["--server-resources", "cpu=1", "train.py"], "need --ray"),
        (["--master", "localhost", "train.py"], "--master is for"),
    ],
)
def test_a_mistake_gets_one_line(words, complaint, tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    with start_command([*SPLITSTEP, "run", *words], cwd=tmp_path) as job:
        result = job.finish()
    (line,) = result.output.splitlines()
    assert result.code == 2 and line.startswith("splitstep: ") and complaint in line
