"""Shows a job in a terminal: its output scrolls by, above a table of its figures."""

import re
import time
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from splitstep._cli.figures import PHASES, Figures, format_bytes, format_loss
from splitstep._launch.events import JobEvent, Output, ProgressReport

_ROWS_PER_ROLE = 8
_REDRAW_SECONDS = 0.25
_BAR_CELLS = 10
_UNLIMITED = 1000
_PHASE_COLOURS = dict(zip(PHASES, ("green", "yellow", "cyan", "magenta"), strict=True))
_NOT_COLOUR = re.compile(
    r"\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"  # window titles, links, the clipboard
    r"|\x1b\[[0-?]*[ -/]*[@-ln-~]"  # cursor movement and erasing
    r"|\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0b-\x1a\x1c-\x1f\x7f-\x9f]"
)


class LiveView:
    """Prints each process's lines, and redraws the table of figures below them."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._figures = Figures()
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._due = 0.0

    def show(self, event: JobEvent) -> None:
        match event:
            case Output():
                colour = "blue" if event.worker.startswith("trainer") else "magenta"
                prefix = Text(f"[{event.worker}] ", style=colour)
                lines = (
                    Text.assemble(prefix, _as_text(line.decode(errors="replace"))) for line in event.lines
                )
                self._console.print(Text("\n").join(lines), soft_wrap=True)
            case ProgressReport():
                self._figures.update(event.worker, event.stats)
                if self._figures.trainers and time.monotonic() >= self._due:
                    self._due = time.monotonic() + _REDRAW_SECONDS
                    self._live.update(render(self._figures, self._console))
                    self._live.start()
                    self._live.refresh()

    def say(self, message: str) -> None:
        # Such a message ends an attempt, whose last figures stay above it.
        self.close()
        self._figures = Figures()
        self._console.print(Text.assemble(("splitstep: ", "bold red"), _as_text(message)), soft_wrap=True)

    def close(self) -> None:
        if self._live.is_started:
            self._live.update(render(self._figures, self._console))
            self._live.stop()
            self._live = Live(
                console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )


def _as_text(text: str) -> Text:
    """Return a user's text with its colours, but with no other control sequence and no markup."""
    return Text.from_ansi(_NOT_COLOUR.sub("", text))


def render(figures: Figures, console: Console) -> RenderableType:
    trainers = _trainers(figures, with_progress=True)
    # Squeezed columns would show wrong numbers, so a narrow terminal loses those that the headline sums up.
    if console.measure(trainers, options=console.options.update_width(_UNLIMITED)).maximum > console.width:
        trainers = _trainers(figures, with_progress=False)
    parts: list[RenderableType] = [Text(), Text(figures.headline(), style="bold"), trainers]
    if figures.servers:
        servers = _table("busy", "", "compiling", "memory")
        for name in _first(figures.servers):
            stats = figures.servers[name]
            busy, compiling = (f"{stats.get(share, 0):.0%}" for share in ("busy", "compiling"))
            servers.add_row(name, busy, _bar(stats["busy"]), compiling, format_bytes(stats["memory_bytes"]))
        parts.append(servers)
    if keyed := figures.keyed_tables():
        tables = _table(*next(iter(keyed.values())))
        for path in sorted(keyed, key=lambda path: -keyed[path]["rows"])[:_ROWS_PER_ROLE]:
            tables.add_row(Text(path), *(f"{count:,}" for count in keyed[path].values()))
        parts.append(tables)
        if len(keyed) > _ROWS_PER_ROLE:
            parts.append(Text(f"and {len(keyed) - _ROWS_PER_ROLE} smaller keyed tables", style="dim"))
    hidden = sum(max(0, len(role) - _ROWS_PER_ROLE) for role in (figures.trainers, figures.servers))
    if hidden:
        parts.append(Text(f"and {hidden} more processes", style="dim"))
    return Group(*parts)


def _trainers(figures: Figures, *, with_progress: bool) -> Table:
    phases = [Text(phase, style=colour) for phase, colour in _PHASE_COLOURS.items()]
    table = _table("step", "loss", "examples/s", *phases) if with_progress else _table(*phases)
    for name in _first(figures.trainers):
        stats = figures.trainers[name][-1]
        progress = (f"{stats['step']:,}", format_loss(stats["loss"]), f"{stats['examples_per_second']:,.0f}")
        shares = (f"{share:.0%}" for share in figures.shares(name).values())
        table.add_row(name, *(progress if with_progress else ()), *shares)
    return table


def _table(*headers: str | Text) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(no_wrap=True, min_width=len("trainer-0"))
    for header in headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (len(name), name))[:_ROWS_PER_ROLE]


def _bar(share: float) -> Text:
    filled = round(min(1.0, share) * _BAR_CELLS)
    return Text.assemble(("━" * filled, "green"), ("─" * (_BAR_CELLS - filled), "dim"))
