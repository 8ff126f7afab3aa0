"""``splitstep run``: reads the flags, and chooses where the job starts."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Annotated, Any

import typer

from splitstep._cli.display import Display
from splitstep._launch import one_host, ranks
from splitstep._launch.events import LaunchError
from splitstep._launch.options import LaunchOptions, Script
from splitstep._launch.places import Place, find_place, place_in_indexed_job
from splitstep._launch.processes import require_linux
from splitstep._launch.resources import parse_resources
from splitstep._launch.supervisor import Tolerance, supervise
from splitstep._launch.trace import Timeline

_MOST_PROCESSES = 16384
_MOST_DEVICES = 1024


def _flag(metavar: str, help: str, panel: str = "Options", **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel, **more)


def _count(least: int, most: int | None, help: str, panel: str = "Options") -> Any:
    return _flag("N", help, panel, min=least, max=most)


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The script that every trainer runs.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed to the script.")] = None,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in `python -m`.")] = False,
    trainers: Annotated[
        int | None, _count(1, _MOST_PROCESSES, "Trainers: 1, or under srun and its like all other ranks.")
    ] = None,
    servers: Annotated[int, _count(0, _MOST_PROCESSES, "Parameter servers.")] = 0,
    devices: Annotated[
        int | None, _count(1, _MOST_DEVICES, "Devices for each trainer: GPUs, or else virtual CPU devices.")
    ] = None,
    verify: Annotated[int, _count(0, None, "Check the first N steps against the plain loop.")] = 0,
    trace: Annotated[Path | None, _flag("FILE", "Write one timeline of all processes for Perfetto.")] = None,
    max_restarts: Annotated[int, _count(0, None, "Restart a failed job up to N times.", "Failures")] = 0,
    max_replacements: Annotated[
        int, _count(0, None, "Replace up to N lost processes while the others live on.", "Failures")
    ] = 0,
    server_copies: Annotated[
        int, _count(1, 2, "Servers that hold each shard. With 2, a server can be replaced.", "Failures")
    ] = 1,
    freeze_timeout: Annotated[
        float, _flag("SECONDS", "Give up on a process that stays stopped this long.", "Failures", min=0)
    ] = 1800,
    ray: Annotated[str | None, _flag("ADDRESS", "Run on this Ray cluster.", "Clusters")] = None,
    trainer_resources: Annotated[
        str | None, _flag("LIST", "What a trainer asks of Ray, as in cpu=8,gpu=1,memory=16GB.", "Clusters")
    ] = None,
    server_resources: Annotated[str | None, _flag("LIST", "What a server asks of Ray.", "Clusters")] = None,
    master: Annotated[
        str | None,
        _flag("HOST[:PORT]", "Where rank 0 is, under srun, mpirun, torchrun or Kubernetes.", "Clusters"),
    ] = None,
) -> None:
    """Run a training script as a job of trainers and servers. Flags after SCRIPT are the script's."""
    require_linux()
    code_to_run = _module(script, args or []) if module else _file(script, args or [])
    if trace is not None and os.path.exists(trace) and not module and trace.samefile(script):
        raise LaunchError("--trace would overwrite the script")
    if ray is None and (trainer_resources or server_resources):
        raise LaunchError("--trainer-resources and --server-resources need --ray")
    if ray is not None and importlib.util.find_spec("ray") is None:
        raise LaunchError("--ray needs Ray: pip install 'splitstep[ray]'")
    trainer_request, server_request = (
        parse_resources(t or "") for t in (trainer_resources, server_resources)
    )
    place = find_place(os.environ) if ray is None else None
    pod = os.environ.get("JOB_COMPLETION_INDEX") if ray is None and place is None else None
    if pod is not None and master is not None:
        place = place_in_indexed_job(pod, trainers, servers)
    if place is not None:
        trainers = _trainers_among(place, trainers, servers, max_restarts)
    elif master is not None:
        raise LaunchError("--master is for a job of several ranks under srun, mpirun, torchrun or Kubernetes")
    elif ray is None and (trainers or 1) + servers > one_host.MOST_PROCESSES:
        raise LaunchError(f"one host runs at most {one_host.MOST_PROCESSES} trainers and servers")
    options = LaunchOptions(
        code_to_run,
        trainers or 1,
        servers,
        devices,
        verify,
        trace is not None,
        max_replacements > 0,
        server_copies,
    )
    _check_replacing(options, place)
    is_first = place is None or place.rank == 0
    timeline = None if trace is None else Timeline(trace, is_first=is_first)

    with contextlib.ExitStack() as stack:
        display = stack.enter_context(contextlib.closing(Display(timeline, owns_terminal=place is None)))
        if is_first and (flags := ", ".join(_misplaced_flags(context, code_to_run))):
            display.say(f"{flags} after {script} goes to the script; to give it to splitstep, put it before")
        if pod is not None and place is None:
            display.say(
                f"pod {pod} of this indexed Job trains a whole job of its own; to make one job of all the "
                "pods, name pod 0 with --master"
            )
        if ray is not None:
            from splitstep._launch import ray_cluster, ray_placement

            shipped = stack.enter_context(ray_cluster.connected(ray, code_to_run))
            bundles = ray_placement.bundles(options, trainer_request, server_request, display.say)
            start = functools.partial(ray_cluster.start, options, bundles, shipped, display.say)
        elif place is not None:
            start = functools.partial(ranks.start, options, place, master, display.say)
        else:
            start = functools.partial(one_host.start, options)
        code = supervise(start, display, Tolerance(max_restarts, max_replacements, freeze_timeout))
    raise typer.Exit(code)


def _file(path: str, args: list[str]) -> Script:
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise LaunchError(f"the script {path!r} {problem}")
    return Script(path, args)


def _module(name: str, args: list[str]) -> Script:
    """Check only a module's top package, since finding more would run the user's code in the launcher."""
    top = name.partition(".")[0]
    if "/" in name or not all(name.split(".")) or (name.endswith(".py") and os.path.isfile(name)):
        raise LaunchError(f"-m takes a module's name, such as package.train, not {name!r}")
    if top == "__main__" or not (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)):
        raise LaunchError(f"no module named {top!r} is installed or in the current folder")
    return Script(os.curdir, args, name)


def _misplaced_flags(context: typer.Context, script: Script) -> Iterator[str]:
    """Yield our flags that stand only after the script, unless it has flags of those names itself."""
    after = {arg.partition("=")[0] for arg in script.args}
    for parameter in context.command.params:
        origin = context.get_parameter_source(str(parameter.name))
        for flag in after.intersection(parameter.opts):
            if flag.startswith("--") and origin is not None and origin.name == "DEFAULT":
                source = b"" if script.module else Path(script.path).read_bytes()
                if f'"{flag}"'.encode() not in source.replace(b"'", b'"'):
                    yield flag


def _check_replacing(options: LaunchOptions, place: Place | None) -> None:
    if options.copies > 1 and not options.replaceable:
        raise LaunchError("--server-copies 2 is of use only with --max-replacements")
    if not options.replaceable:
        return
    if place is not None:
        raise LaunchError(f"--max-replacements works on one host and with --ray, not under {place.launcher}")
    if options.servers < options.copies:
        flag = "--server-copies 2" if options.copies > 1 else "--max-replacements"
        raise LaunchError(f"{flag} needs --servers {options.copies} or more, to hold the model meanwhile")
    if options.verify:
        raise LaunchError("--verify cannot go with --max-replacements: its plain loop dies with a trainer")


def _trainers_among(place: Place, trainers: int | None, servers: int, max_restarts: int) -> int:
    started = f"{place.launcher} started {place.size} ranks"
    if servers >= place.size:
        raise LaunchError(f"{started}, so --servers {servers} leaves none to train")
    if trainers not in (None, place.size - servers):
        raise LaunchError(
            f"{started}, but --trainers {trainers} and --servers {servers} add up to another count"
        )
    if max_restarts:
        raise LaunchError(
            f"under {place.launcher}, restarts are not ours to make: drop --max-restarts, and use "
            "that system's own restarts or run the command again; it resumes from its Checkpoint"
        )
    return place.size - servers
