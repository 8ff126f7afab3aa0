"""The commands `inspect` and `export`. They import the format only when they run, and never JAX."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from splitstep._checkpoint import CheckpointReader

_MOST_EXTRA_CHARACTERS = 200

CheckpointPath = Annotated[
    str, typer.Argument(metavar="PATH", help="A checkpoint, or a folder of them to take the newest from.")
]


def inspect(path: CheckpointPath) -> None:
    """List what a checkpoint holds, check every byte of it, and report NaN in its params."""
    with _opened(path) as saved:
        for line in _listing(saved):
            _say(line)
        saved.verify()
        _say("\nAll checksums match.")
        for entry in saved.params_with_nan():
            _say(f"{_one_line(entry.name)} has NaN.")


def export(
    path: CheckpointPath,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The safetensors file to write.")],
    state: Annotated[
        bool, typer.Option("--state", help="Also write `state`, such as BatchNorm's statistics.")
    ] = False,
) -> None:
    """Write a checkpoint's params as safetensors, named by their paths."""
    from splitstep._checkpoint import export

    with _opened(path) as saved:
        tensors = export.exported_entries(saved, state)
        export.export(saved, tensors, file)
        with_state = any(entry.part == "state" for entry in tensors.values())
        _say(f"Wrote the params{' and state' * with_state} of step {saved.manifest.step_count} to {file}.")
        if left_out := len(export.exported_entries(saved, True)) - len(tensors):
            arrays = "1 array" if left_out == 1 else f"{left_out} arrays"
            _say(f"The model's state, {arrays}, was left out. Add --state to write it too.", to_stderr=True)


@contextmanager
def _opened(path: str) -> Iterator["CheckpointReader"]:
    from splitstep._checkpoint import CheckpointError, open_checkpoint

    try:
        yield open_checkpoint(path)
    except (CheckpointError, ValueError) as error:
        _say(f"splitstep: {error}", to_stderr=True)
        raise typer.Exit(1) from error


def _listing(saved: "CheckpointReader") -> Iterator[str]:
    from rich.filesize import decimal

    from splitstep._checkpoint import PARTS

    manifest = saved.manifest
    yield f"{saved.path}: step {manifest.step_count}, seed {manifest.seed}"
    if bases := saved.contents.bases:
        yield f"incremental: it needs {', '.join(base.folder for base in bases)}"
    for trainer, extra in enumerate(manifest.extra):
        if extra:
            text = json.dumps(extra, ensure_ascii=False)
            cut = "..." if len(text) > _MOST_EXTRA_CHARACTERS else ""
            yield f"extra of trainer {trainer}: {text[:_MOST_EXTRA_CHARACTERS]}{cut}"
    type_width = max((len(entry.type) for entry in manifest.entries), default=0)
    for part in PARTS:
        if entries := saved.entries(part):
            sizes = {entry: math.prod(saved.shape(entry)) * entry.dtype.itemsize for entry in entries}
            yield f"\n{part}: {decimal(sum(sizes.values()))}"
            for entry, size in sizes.items():
                yield f"  {entry.type:<{type_width}}  {decimal(size):>9}  {_one_line(entry.path)}"
    for entry in saved.entries("params"):
        if entry.keyed:
            yield f"\n{_one_line(entry.name)} is keyed: {saved.keyed_table(entry).describe()}"


def _one_line(path: str) -> str:
    return path.replace("\n", r"\n")


def _say(text: str, to_stderr: bool = False) -> None:
    """Prints paths and extras as text, with no markup and no control character for a terminal to obey."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    typer.echo(shown, err=to_stderr)
