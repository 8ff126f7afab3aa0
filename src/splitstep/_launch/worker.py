"""The entry point of a launched process: ``python -m splitstep._launch.worker REPORTS``.

A trainer's further arguments are its `Script`'s module, path and arguments.

An exception is reported, not printed: the launcher shows only the one that caused the others. It is
reported before this process leaves the job, and so before any peer can fail because of it.
"""

import contextlib
import faulthandler
import importlib
import signal
import sys
import traceback
from collections.abc import Iterator

from splitstep._cluster import report
from splitstep._cluster.context import running
from splitstep._cluster.errors import JobError
from splitstep._cluster.settings import Settings
from splitstep._launch.jax_import import connecting_jax
from splitstep._launch.options import Script
from splitstep._launch.script import run_script

_TEXT_PER_PACKET = 8000
_SUMMARY_CHARACTERS = 500
_OUR_FILES = (__file__, run_script.__code__.co_filename, contextlib.__file__)


def main(reports: int, argv: list[str]) -> None:
    report.attach(reports)
    faulthandler.enable()
    settings = Settings.from_environ()
    with _reporting_failure():
        if settings.role == "trainer":
            module, path, *args = argv
            _train(settings, Script(path, args, module))
            return
        # The others must outlast a SIGTERM sent to the whole job, since the trainers save through them.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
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

    importlib.import_module("splitstep.rpc")  # Once it is ready, its trainer waits long for it to join.
    report.send("ready", None)
    serve(settings)


def _train(settings: Settings, script: Script) -> None:
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # A hang-up sent to the whole job saves it too.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with running(settings) as context, _reporting_failure(), connecting_jax(context):
        run_script(script)


class _Reported(SystemExit):
    """The exit of a process whose failure the launcher already knows."""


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
    if isinstance(error, SystemExit):
        code, summary = describe_exit(error.code)
        if not isinstance(error.code, int):
            _report_text(_text_of(error.code))
    elif isinstance(error, KeyboardInterrupt):
        code, summary = 128 + signal.SIGINT, "was interrupted"
    else:
        code, summary = 1, f"failed with {type(error).__name__}: {_text_of(error)}".removesuffix(": ")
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


def describe_exit(value: object) -> tuple[int, str]:
    """Return the exit code and the words for a `sys.exit(value)` that Python takes for a failure."""
    if isinstance(value, bool):
        return 1, "exited with code 1, by sys.exit(True); only 0, False and None mean success"
    if isinstance(value, int):
        return value % 256 or 1, f"exited with code {int(value)}"
    text = _text_of(value)
    if isinstance(value, str | BaseException) and text:
        return 1, f"exited: {text}"
    kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
    return 1, f"exited with code 1, since sys.exit got no int but the {kind} {text!r}"


def _text_of(value: object) -> str:
    try:
        return str(value).strip()
    except Exception:  # The report must still reach the launcher.
        return "<str() failed>"


def _report_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in _OUR_FILES:
        frames = frames.tb_next
    if sys.excepthook is not sys.__excepthook__ and _job_error_behind(error) is None:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return
    _report_text("".join(traceback.format_exception(type(error), error, frames)))


def _report_text(text: str) -> None:
    for start in range(0, len(text), _TEXT_PER_PACKET):
        report.send("traceback", text[start : start + _TEXT_PER_PACKET])


def _job_error_behind(error: BaseException | None) -> JobError | None:
    """Return the JobError that `error` is, or that the script wrapped in it."""
    rpc = sys.modules.get("splitstep.rpc")  # It may be unused, or be what failed to load.
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, JobError):
            return error
        if rpc is not None and isinstance(error, rpc.WorkerLostError):
            return JobError(str(error), error.worker)
        seen.add(id(error))
        error = error.__cause__
    return None


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
