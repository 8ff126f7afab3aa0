"""An installed splitstep, away from the checkout, trains a user's script."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.jobs import ROOT, start_command
from tests.launch.faults import SCRIPT
from tests.launch.networks import require


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def built_wheel(source):
    """Builds an sdist, and a wheel from that."""
    call(sys.executable, "-m", "build", "--no-isolation", source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def git_url(source):
    require("git")
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_installed_from(package, tmp_path, monkeypatch):
    # A git hook that runs the tests sets these, and they would point git at the real repository.
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "PYTHONPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # Optimizing takes most of a build's time.
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for file in [
        ROOT / "pyproject.toml",
        ROOT / "CMakeLists.txt",
        ROOT / "README.md",
        *ROOT.glob("LICENSE*"),
    ]:
        shutil.copy(file, source)

    # The dependencies are borrowed from our own environment, so that nothing is downloaded.
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin/python"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed")
    call(python, "-m", "pip", "install", *offline, package(source))
    shutil.rmtree(source)
    installed = Path(call(python, "-c", "import splitstep; print(*splitstep.__path__)", cwd=tmp_path))
    assert installed == packages / "splitstep" and (installed / "py.typed").exists()

    shutil.copy(SCRIPT, tmp_path / "train.py")
    command = [environment / "bin/splitstep", "run", "--servers", 1, "train.py", "--steps", 2]
    with start_command(command, cwd=tmp_path, env={"PYTHONPATH": ""}) as job:
        result = job.finish()
    assert result.code == 0, result.output
    assert [line.split()[0] for line in result.lines()] == ["from", "step", "step", "final"]
