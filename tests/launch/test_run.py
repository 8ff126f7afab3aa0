"""`splitstep run` on one host: scripts, their output, and what is left afterwards."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from splitstep._cores import own_cores
from tests.jobs import run_job, start_job

pytestmark = pytest.mark.processes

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


@pytest.mark.parametrize("target", [["my code/train.py"], ["-m", "package"]], ids=["file", "module"])
def test_a_script_runs_as_under_python(target, tmp_path):
    folder = tmp_path / ("package" if "-m" in target else "my code")
    folder.mkdir()
    (folder / "beside.py").write_text("def double(x): return 2 * x")
    (folder / "__init__.py").write_text("import sys; print(sys.argv)")
    if "-m" not in target:
        (tmp_path / "splitstep.py").write_text("raise SystemExit('the current folder is on the path')")
    (folder / ("__main__.py" if "-m" in target else "train.py")).write_text(
        "import atexit, multiprocessing, os, sys\n"
        "if __package__: from .beside import double\n"
        "else:\n"
        "    import beside\n"
        "    def double(x): return 2 * x\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool: print(pool.apply(double, [4]))\n"
        "    print(sys.argv, __file__, __spec__ and __spec__.name, sys.path[0], os.getcwd(), input())\n"
        "    atexit.register(lambda: print(sys.modules['__main__'].double is double))\n"
        "    sys.exit(False)\n"
    )
    words = [*target, "--trainers", "x", "--help", "-m", "--", "", "$HOME *"]

    def run(*command):
        options = {"input": "typed\n", "text": True, "capture_output": True, "timeout": 60}
        return subprocess.run([*command, *words], cwd=tmp_path, check=True, **options)

    launched, plain = run(sys.executable, "-P", "-m", "splitstep", "run"), run(sys.executable)
    assert launched.stdout.splitlines() == [f"[trainer-0] {line}" for line in plain.stdout.splitlines()]
    assert launched.stderr.startswith(f"splitstep: --trainers after {target[-1]} goes to the script")


def test_roles_devices_threads_and_the_secret():
    script = """
        import json, sys, splitstep as ss

        job = ss.job()
        print(json.dumps([job.all_gather(job.index), job.servers]))
        print("ready", file=sys.stderr)
        job.all_gather(job.index or input())
    """
    flags = ("--trainers", 2, "--servers", 1, "--devices", 3, "--verify", 7)
    environ = {"MKL_NUM_THREADS": "5", "JAX_PLATFORMS": "cpu"}
    with start_job(script, *flags, stdin=subprocess.PIPE, env=environ) as job:
        job.wait_for("ready", count=2)
        processes, workers = job.descendants(), job.workers()
        loaded = {pid: Path(f"/proc/{pid}/maps").read_text() for pid in processes}
        job.process.communicate(b"\n")
        result = job.finish()

    assert result.code == 0 and sorted(workers) == ["coordinator", "server-0", "trainer-0", "trainer-1"]
    assert sorted(result.stdout.splitlines()) == [f"[trainer-{i}] {json.dumps([[0, 1], 1])}" for i in (0, 1)]
    assert sorted(result.stderr.splitlines()) == ["[trainer-0] ready", "[trainer-1] ready"]
    assert not [pid for pid, libraries in loaded.items() if "jaxlib" in libraries or "libtorch" in libraries]
    assert "numpy" not in loaded[job.process.pid]
    trainer, server, coordinator = (
        processes[workers[n]][1] for n in ("trainer-1", "server-0", "coordinator")
    )
    threads = [environ["PJRT_NPROC"] for environ in (trainer, server, coordinator)]
    assert threads == [str(max(1, own_cores() // 2)), str(own_cores()), "1"]
    assert [trainer[name] for name in ("MKL_NUM_THREADS", "JAX_NUM_CPU_DEVICES", "SPLITSTEP_VERIFY")] == list(
        "537"
    )
    assert server["CUDA_VISIBLE_DEVICES"] == coordinator["CUDA_VISIBLE_DEVICES"] == ""
    secret = server["SPLITSTEP_SECRET"]
    assert len(secret) >= 32 and not any(secret in " ".join(argv) for argv, _ in processes.values())


def test_xla_takes_the_thread_count_that_it_is_given():
    script = """
        import os, jax
        jax.devices()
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
