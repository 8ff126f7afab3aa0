"""The ``splitstep`` command. It imports no framework, so that it starts fast and claims no device.

| Module | Its job |
|---|---|
| `run` | `splitstep run`: reads the flags, and chooses where the job starts |
| `checkpoints` | `splitstep inspect` and `splitstep export` |
| `display` | Sends a job's events to its trace and to one of the two views |
| `live_view`, `plain_view` | Show a job in a terminal, and in a pipe or log |
| `figures` | Sums up the processes' progress reports |
| `streams` | Writes standard output and error without ever blocking |
"""

import sys

import typer

from splitstep._cli.checkpoints import export, inspect
from splitstep._cli.run import run
from splitstep._launch.events import LaunchError

# Typer does not export the class of all mistakes on the command line.
(_UsageError,) = typer.BadParameter.__bases__

app = typer.Typer(
    help="Train JAX and PyTorch models across devices, hosts and parameter servers.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(inspect)
app.command()(export)


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="splitstep", standalone_mode=False))
    except LaunchError as error:
        message = str(error)
    except Exception as error:
        if not isinstance(error, _UsageError):
            raise
        message = error.format_message()  # type: ignore[attr-defined]
    print(f"splitstep: {message}", file=sys.stderr)
    sys.exit(2)
