"""Cuts a process's output into lines, so that those of different processes never mix."""

_LINE_BYTES = 1 << 20
_PATIENCE_SECONDS = 2.0


class Lines:
    """Cuts one stream into lines. An unfinished one, such as a prompt, is let out after a while."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._since = 0.0
        self._cut_short = False

    def feed(self, data: bytes, now: float) -> list[bytes]:
        *lines, unfinished = (self._unfinished + data).split(b"\n")
        if lines or not self._unfinished:
            self._since = now
        self._unfinished = unfinished
        if lines and self._cut_short:
            # What was let out early has had its line end.
            lines, self._cut_short = lines if lines[0] else lines[1:], False
        shown = [_last_drawn(line) for line in lines]
        return shown + self.flush() if len(unfinished) >= _LINE_BYTES else shown

    def overdue(self, now: float) -> list[bytes]:
        return self.flush() if now - self._since >= _PATIENCE_SECONDS else []

    def flush(self) -> list[bytes]:
        line, self._unfinished = _last_drawn(self._unfinished), b""
        self._cut_short |= bool(line)
        return [line] if line else []


def _last_drawn(line: bytes) -> bytes:
    """Return what a terminal would be left showing of a line redrawn with carriage returns."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]
