"""How a Trainer is getting on: its figures, the launcher's copy of them, and the bar that `fit` shows."""

import contextlib
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from splitstep._cluster import report
from splitstep._cluster.tracer import Tracer
from splitstep._spec.messages import StepSummary
from splitstep._spec.warning import warn

_REPORT_SECONDS = 0.5
_MARKS_KEPT = 5  # The rate is taken over about this many reports.


class TrainingProgress:
    """Counts one trainer's steps and examples."""

    def __init__(self, tracer: Tracer) -> None:
        self.keyed: Callable[[], dict[str, Any]] = (
            dict  # The figures of the keyed tables inside this trainer.
        )
        self._tracer = tracer
        self._step = self._examples = 0
        self._loss: float | None = None
        self._stepped_at = 0.0
        self._diverged = False
        self._marks: deque[tuple[float, int]] = deque(maxlen=_MARKS_KEPT)

    def count(self, step: int, loss: float | None, examples: int, started_at: float) -> None:
        """Takes note of a step that began at `started_at`, by `time.perf_counter`."""
        if loss is not None and not math.isfinite(loss) and not self._diverged:
            self._diverged = True
            warn(
                f"The loss of step {step} is {loss}, and the params may no longer be finite. Look for NaN or "
                "infinity in the batch, or lower the learning rate."
            )
        self._marks = self._marks or deque([(started_at, 0)], _MARKS_KEPT)
        self._step, self._loss, self._stepped_at = step, loss, time.perf_counter()
        self._examples += examples
        if self._stepped_at - self._marks[-1][0] >= _REPORT_SECONDS:
            self._marks.append((self._stepped_at, self._examples))
            self.report()

    def figures(self) -> dict[str, Any]:
        since, before = self._marks[0] if self._marks else (-1.0, 0)
        return {
            **({"keyed": keyed} if (keyed := self.keyed()) else {}),
            "step": self._step,
            "loss": self._loss,
            "examples_per_second": (self._examples - before) / (self._stepped_at - since),
            "seconds": dict(self._tracer.seconds),
        }

    def report(self) -> None:
        if self._marks:
            report.progress(self.figures())
        self._tracer.flush()

    @contextlib.contextmanager
    def bar(self, name: str, total: int | None) -> Iterator[Callable[[], None]]:
        """Yields what to call after each step. Under the launcher, its own view takes the bar's place."""
        if report.watched():
            yield lambda: None
            return
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}"),
            progress.TimeElapsedColumn(),
            console=console,
            refresh_per_second=4,
            redirect_stdout=sys.stdout.isatty(),  # Else what the user prints would land on stderr.
            disable=not (console.is_terminal or console.is_jupyter),
        ) as view:
            task = view.add_task(name, total=total, note="")

            def advance() -> None:
                note = "loss {loss:.5g}  {examples_per_second:,.0f} examples/s".format(**self.figures())
                view.update(task, advance=1, note=note)

            yield advance


def warn_of_findings(summary: StepSummary, rank: int, synchronous: bool, state_paths: Sequence[str]) -> None:
    """Warns, on one trainer, of what the coordinator has noticed in comparing the trainers' reports."""
    if summary.same_batches and not (synchronous and rank):
        warn(
            "Every trainer began with the same batch, so they may all be training on the same examples. "
            "Give each its own part, as with splitstep.job().shard(batch)."
        )
    if summary.unequal_state is not None and not rank:
        warn(
            f"state{state_paths[summary.unequal_state]} differs between trainers, and only "
            'the first one\'s value is kept. Give it a rule in combine_state, such as "sum" or "max".'
        )
