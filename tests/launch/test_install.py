"""An installed splitstep, away from the checkout, trains a user's script."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.jobs import QUICK_COMPILING, ROOT, start_command
from tests.launch.faults import SCRIPT
from tests.launch.networks import require


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def built_wheel(source):
    """Builds an sdist from a clone, and a wheel from that. So each must hold all that is needed."""
    require("git")
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test", cwd=source)
    call("git", "clone", ".", "clone", cwd=source)
    call(sys.executable, "-m", "build", "--no-isolation", source / "clone")
    (wheel,) = source.glob("clone/dist/*.whl")
    return wheel


@pytest.mark.processes
@pytest.mark.long
def test_a_wheel_built_from_a_clone_trains(tmp_path, monkeypatch):
    # A git hook that runs the tests sets these, and they would point git at the real repository.
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # Optimizing takes most of a build's time.
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", ".gitignore", *ROOT.glob("LICENSE*")):
        shutil.copy(ROOT / name, source)

    # The dependencies are borrowed from our own environment, so that nothing is downloaded.
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin/python"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed")
    call(python, "-m", "pip", "install", *offline, built_wheel(source))
    shutil.rmtree(source)
    installed = Path(call(python, "-c", "import splitstep; print(*splitstep.__path__)", cwd=tmp_path))
    assert installed == packages / "splitstep" and (installed / "py.typed").exists()

    shutil.copy(SCRIPT, tmp_path / "train.py")
    command = [environment / "bin/splitstep", "run", "--servers", 1, "train.py", "--steps", 2]
    with start_command(command, cwd=tmp_path, env={**QUICK_COMPILING, "PYTHONPATH": ""}) as job:
        result = job.finish()
    assert result.code == 0, result.output
    assert [line.split()[0] for line in result.lines()] == ["from", "step", "step", "final"]
