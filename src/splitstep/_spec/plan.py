"""How a plan is shown, whichever framework's model it is of."""

import html
from collections.abc import Sequence

from splitstep._spec.layout import Layout
from splitstep._spec.strategies import AllReduce, Strategy

_HEADINGS = ("parameter", "shape", "kind", "blocks", "why")


class PlanView:
    """A title, a row for each param and some notes, as text and as HTML."""

    _layout: Layout
    _strategy: Strategy
    _trainers: int

    def __repr__(self) -> str:
        rows = [_HEADINGS, *([_printable(cell) for cell in row] for row in self._rows())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([_printable(self._title()), *table, *map(_printable, self._notes())])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in cells)

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in self._rows())
        return (
            f"<table><caption>{html.escape(self._title())}</caption><tr>{line('th', _HEADINGS)}</tr>{body}"
            f"</table><ul>{line('li', self._notes())}</ul>"
        )

    def _rows(self) -> list[tuple[str, ...]]:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        raise NotImplementedError

    def _title(self) -> str:
        job = f"{counted(self._trainers, 'trainer')}, {counted(self._layout.servers, 'server')}"
        alone = self._trainers == 1 and isinstance(self._strategy, AllReduce)
        return f"Plan for {self._layout.model.name}: {job}" + ("" if alone else f", {self._strategy}")

    def _where(self, param: int) -> str:
        if param >= len(self._layout.places) or param in self._layout.local_params:
            return "1 in each trainer"
        shards = self._layout.places[param]
        return f"{len(shards)} on server{'s' * (len(shards) > 1)} {', '.join(map(str, shards))}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sized(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
