"""Sends a job's spans to its timeline, and all else to the view that suits where our output goes."""

import io
import sys
from typing import Protocol

from splitstep._cli.plain_view import PlainView
from splitstep._cli.streams import Streams
from splitstep._launch.events import JobEvent, Spans
from splitstep._launch.trace import Timeline

_LAST_WORDS_SECONDS = 2.0


class _View(Protocol):
    def show(self, event: JobEvent) -> None: ...

    def say(self, message: str) -> None: ...

    def close(self) -> None: ...


class Display:
    """The supervisor's `Observer` on the command line. A trace or log that cannot be written ends no job."""

    def __init__(self, timeline: Timeline | None, *, owns_terminal: bool) -> None:
        self._timeline = timeline
        self._streams = streams = Streams()
        self._told_of_loss = False
        self._view: _View = PlainView(streams)
        # Output piped to `tee` reaches the terminal behind our back, and would tear a live view.
        if owns_terminal and streams.stdout.isatty() and streams.stderr.isatty():
            from rich.console import Console

            from splitstep._cli.live_view import LiveView

            screen = io.TextIOWrapper(streams.stdout, sys.stdout.encoding, "replace", write_through=True)
            if (console := Console(file=screen)).is_interactive:
                self._view = LiveView(console)

    @property
    def reader_gone(self) -> bool:
        return self._streams.reader_gone

    def show(self, event: JobEvent) -> None:
        if not isinstance(event, Spans):
            self._view.show(event)
        elif self._timeline is not None:
            try:
                self._timeline.add(event)
            except OSError as error:
                self._timeline = None
                self.say(f"the job goes on, but its trace ends here: {error}")

    def say(self, message: str) -> None:
        self._view.say(message)

    def drain(self, timeout: float) -> bool:
        drained = self._streams.drain(timeout)
        if self._streams.problem is not None and not self._told_of_loss:
            self._told_of_loss = True
            self.say(f"some of the job's output is lost: {self._streams.problem}")
            return self._streams.drain(timeout)
        return drained

    def close(self) -> None:
        self._view.close()
        self.drain(_LAST_WORDS_SECONDS)
