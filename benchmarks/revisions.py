"""Another git revision of splitstep, built so that a benchmark can run it beside this one.

Its processes are started with `environment`, and call `check_import` before they are timed.
"""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE = "06c2314"  # The latest release.
RELEASED = f"splitstep at {RELEASE}"  # Its name in the tables.
_FOLDER_VARIABLE = "BENCHMARK_REVISION_FOLDER"
_WAIT_SECONDS = 300


def environment(revision: str = RELEASE) -> dict[str, str]:
    """The variables under which Python imports splitstep at that revision. pip builds it once."""
    git = ["git", "-C", str(ROOT), "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    commit = subprocess.run(git, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    folder = str(ROOT / "build/revisions" / commit)
    if not os.path.exists(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, f"git+{ROOT.as_uri()}@{commit}"], check=True)
    path = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    return {"PYTHONPATH": path, _FOLDER_VARIABLE: folder}


def check_import() -> None:
    """In a process started with `environment`, raises unless splitstep has been imported from there."""
    if folder := os.getenv(_FOLDER_VARIABLE):
        file = getattr(sys.modules.get("splitstep"), "__file__", None)
        if file is None or not Path(file).is_relative_to(folder):
            raise RuntimeError(f"splitstep should come from {folder}, but came from {file or 'nowhere'}.")


@contextlib.contextmanager
def turns_at_release(module: str, *args: object) -> Iterator[Callable[[str], float]]:
    """Enters `module.turns(*args)`, which yields timers by name, in a process that has the release.

    Yields a function that runs one of them there. That process is idle at all other times.
    """
    here, there = Pipe()
    command = [sys.executable, "-m", __name__, str(there.fileno())]
    with there:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment(), pass_fds=[there.fileno()]
        )

    def ask(request: object) -> float:
        here.send(request)
        if not here.poll(_WAIT_SECONDS):
            raise TimeoutError(f"{RELEASED} was silent for {_WAIT_SECONDS} s.")
        return here.recv()

    try:
        with here:
            ask((module, args))
            yield ask
        process.wait(_WAIT_SECONDS)
    finally:
        process.terminate()
        process.wait()


def _take_turns(connection: Connection) -> None:
    module, args = connection.recv()
    with importlib.import_module(module).turns(*args) as timers, contextlib.suppress(EOFError):
        check_import()
        connection.send(0.0)
        while True:
            connection.send(timers[connection.recv()]())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that its files are deleted.
    _take_turns(Connection(int(sys.argv[1])))
