"""A job as plain lines, for pipes and logs. Users' output passes through byte for byte."""

import sys
import time

from splitstep._cli.figures import Figures
from splitstep._launch.events import Event, Output, ProgressReport

_PROGRESS_SECONDS = 5.0


class PlainView:
    def __init__(self) -> None:
        self._figures = Figures()
        self._due = 0.0

    def show(self, event: Event) -> None:
        match event:
            case Output():
                stream = sys.stderr if event.is_stderr else sys.stdout
                prefix = f"[{event.worker}] ".encode()
                stream.buffer.write(b"".join(prefix + line + b"\n" for line in event.lines))
                stream.buffer.flush()
            case ProgressReport():
                self._figures.update(event.worker, event.stats)
                if event.worker == "trainer-0" and "step" in event.stats and time.monotonic() >= self._due:
                    self._due = time.monotonic() + _PROGRESS_SECONDS
                    self.say(self._figures.line())

    def say(self, message: str) -> None:
        print(f"splitstep: {message}", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Nothing is held back."""
