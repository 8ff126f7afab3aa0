"""Writes the spans of all processes as one timeline, in the Trace Event format that Perfetto opens.

The file is whole JSON after every batch, so it opens during the job and after a kill. Batches are
added under a lock, because under srun and its like each rank's launcher writes to the same file.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any

from splitstep._launch.events import LaunchError, Spans

_END = b"\n]\n"


class Timeline:
    """A trace file that grows by batches of spans."""

    def __init__(self, path: Path, *, is_first: bool) -> None:
        """Empty the file if this is rank 0's launcher. No process has spans before that rank has joined."""
        self._path = path
        self._named: set[str] = set()
        try:
            if is_first:
                path.write_bytes(b"[" + _END)
        except OSError as error:
            raise LaunchError(f"cannot write the trace to {str(path)!r}: {error.strerror}") from error

    def add(self, event: Spans) -> None:
        pid = _number(event.worker)
        records: list[dict[str, Any]] = []
        if event.worker not in self._named:
            self._named.add(event.worker)
            records.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": event.worker}})
        for name, category, start, seconds, thread in event.spans:
            # Both ends are rounded, not the length, so that nested spans stay nested.
            begin, end = round(start * 1e6), round((start + seconds) * 1e6)
            tid = _number(f"{event.worker}/{thread}")
            records.append(
                {
                    "ph": "X",
                    "pid": pid,
                    "tid": tid,
                    "name": name,
                    "cat": category,
                    "ts": begin,
                    "dur": end - begin,
                }
            )
        text = ",\n".join(json.dumps(record, separators=(",", ":")) for record in records).encode()
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            os.lockf(file.fileno(), os.F_LOCK, 0)
            is_empty = file.seek(0, os.SEEK_END) <= len(b"[" + _END)
            file.seek(0 if is_empty else file.tell() - len(_END))
            file.write((b"[\n" if is_empty else b",\n") + text + _END)


def _number(name: str) -> int:
    """Return an id for a name. Perfetto wants 32 bits, and takes equal thread ids for one thread."""
    return zlib.crc32(name.encode()) >> 1
