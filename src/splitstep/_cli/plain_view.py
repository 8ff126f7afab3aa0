"""Shows a job as plain lines, for pipes and logs. Users' output passes through byte for byte."""

import time

from splitstep._cli.figures import Figures
from splitstep._cli.streams import Streams
from splitstep._launch.events import JobEvent, Output, ProgressReport

_PROGRESS_SECONDS = 5.0


class PlainView:
    """Writes each process's lines behind its name, and the job's figures as one line now and then."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._figures = Figures()
        self._due = 0.0

    def show(self, event: JobEvent) -> None:
        match event:
            case Output():
                stream = self._streams.stderr if event.is_stderr else self._streams.stdout
                prefix = f"[{event.worker}] ".encode()
                stream.write(b"".join(prefix + line + b"\n" for line in event.lines))
            case ProgressReport():
                self._figures.update(event.worker, event.stats)
                if event.worker == "trainer-0" and "step" in event.stats and time.monotonic() >= self._due:
                    self._due = time.monotonic() + _PROGRESS_SECONDS
                    self.say(self._figures.line())

    def say(self, message: str) -> None:
        self._streams.stderr.write(f"splitstep: {message}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        """This view holds nothing back, so closing it does nothing."""
