"""The entry point of a launched process: ``python -m splitstep._launch.worker REPORTS [SCRIPT ARG...]``.

An exception is reported, not printed: the launcher shows only the one that caused the others. It is
reported before this process leaves the job, and so before any peer can fail because of it.
"""

import builtins
import contextlib
import faulthandler
import os
import signal
import sys
import traceback
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader

from splitstep._cluster import report
from splitstep._cluster.context import running
from splitstep._cluster.errors import JobError
from splitstep._cluster.settings import Settings
from splitstep.rpc import WorkerLostError

_TEXT_PER_PACKET = 8000
_SUMMARY_CHARACTERS = 500


def main(reports: int, argv: list[str]) -> None:
    report.attach(reports)
    faulthandler.enable()
    settings = Settings.from_environ()
    with _reporting_failure():
        if settings.role == "trainer":
            _train(settings, argv)
            return
        # The others must outlast a SIGTERM sent to the whole job, since the trainers save through them.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if settings.role == "server":
            _serve(settings)
        else:
            _coordinate(settings)


def _coordinate(settings: Settings) -> None:
    with running(settings) as context:
        pass
    if context.failure is not None:
        raise context.failure


def _serve(settings: Settings) -> None:
    from splitstep._shard.server import serve

    report.send("ready", None)
    serve(settings)


def _train(settings: Settings, argv: list[str]) -> None:
    if settings.trainers == 1:
        # JAX is left for the script to import, so that it can still set JAX's variables.
        with running(settings), _reporting_failure():
            _run_script(argv)
        return
    from splitstep._jax.spmd import connect, disconnect

    with running(settings), _reporting_failure():
        connect()
        _run_script(argv)
    disconnect()


def _run_script(argv: list[str]) -> None:
    """Run a script as ``python`` would. Unlike under ``runpy``, it is still ``__main__`` afterwards."""
    path = os.path.abspath(argv[0])
    loader = SourceFileLoader("__main__", path)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = module
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        exec(compile(loader.get_data(path), path, "exec"), vars(module))
    except SystemExit as leaving:
        if leaving.code not in (0, None):
            raise


class _Reported(SystemExit):
    """Ends a process whose failure the launcher already knows."""


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except _Reported:
        raise
    except BaseException as error:
        raise _Reported(_report(error)) from error


def _report(error: BaseException) -> int:
    """Tell the launcher why this process is ending, and return its exit code."""
    code, summary = 1, f"failed with {type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            code, summary = error.code % 256 or 1, f"exited with code {error.code}"
        else:
            summary = f"exited: {error.code}"
            _report_text(str(error.code))
    elif isinstance(error, KeyboardInterrupt):
        code, summary = 128 + signal.SIGINT, "was interrupted"
    else:
        _report_traceback(error)
    lost = _job_error_behind(error)
    body = {
        "code": code,
        "summary": (summary if lost is None else str(lost)).partition("\n")[0][:_SUMMARY_CHARACTERS],
        "secondary": lost is not None,
        "culprit": None if lost is None else lost.culprit,
    }
    report.send("failed", body)
    return code


def _report_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, contextlib.__file__):
        frames = frames.tb_next
    if sys.excepthook is not sys.__excepthook__ and _job_error_behind(error) is None:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return
    _report_text("".join(traceback.format_exception(type(error), error, frames)))


def _report_text(text: str) -> None:
    for start in range(0, len(text), _TEXT_PER_PACKET):
        report.send("traceback", text[start : start + _TEXT_PER_PACKET])


def _job_error_behind(error: BaseException | None) -> JobError | None:
    """The JobError that this is, or that the script wrapped in it."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, JobError):
            return error
        if isinstance(error, WorkerLostError):
            return JobError(str(error), error.worker)
        seen.add(id(error))
        error = error.__cause__
    return None


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
