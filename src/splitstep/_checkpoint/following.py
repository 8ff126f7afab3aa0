"""Keeps one checkpoint of a series open for reading, while a job saves and prunes."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, final

from splitstep._checkpoint import folders, series
from splitstep._checkpoint.chain import Chain
from splitstep._checkpoint.errors import DamagedError, MissingError, ReplacedError, storage_errors
from splitstep._checkpoint.reading import CheckpointReader
from splitstep._checkpoint.storage import Location
from splitstep._spec.warning import warn

T = TypeVar("T")
_MOST_ATTEMPTS = 20  # In each, a job must have saved and pruned between our listing and our reading.


@final
class Follower:
    """Moves, when asked, to the checkpoint that a job would resume from. Threads may share it.

    The first checkpoint is opened with a look at its files' sizes. Every later one is checked whole before it
    takes the place of one that works, but for the links that the two have in common.

    Attributes:
        current: The checkpoint to read. A thread that holds it is not disturbed by a move.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._damaged: CheckpointReader | None = None  # In which a read has found damage.
        self.current = self._newest(None, verify=False)

    def refresh(self) -> bool:
        """Moves to the newest checkpoint, and returns whether it moved. After an error it stays put."""
        with self._lock:
            before = self.current
            self.current = self._newest(None if before is self._damaged else before, verify=True)
            return self.current.contents.group != before.contents.group

    def read(self, work: Callable[[CheckpointReader], T]) -> T:
        """Returns `work(current)`. If that checkpoint has been pruned, it moves on and starts again."""
        for _ in range(_MOST_ATTEMPTS):
            saved = self.current
            try:
                return work(saved)
            except (MissingError, ReplacedError):
                with self._lock:
                    if self.current is saved:
                        self.current = self._newest(None, verify=False)
            except DamagedError:
                self._damaged = saved
                raise
        return work(self.current)

    def _newest(self, trusted: CheckpointReader | None, verify: bool) -> CheckpointReader:
        with storage_errors("read the checkpoint", self._root):
            for _ in range(_MOST_ATTEMPTS):
                with suppress(MissingError, ReplacedError):
                    return self._first_sound(trusted, verify)
                if not self._root.names():
                    break
            return self._first_sound(trusted, verify)

    def _first_sound(self, trusted: CheckpointReader | None, verify: bool) -> CheckpointReader:
        root, damage = self._root, list[DamagedError]()
        for folder in [root] if folders.was_committed(root) else series.newest_first(root):
            try:
                saved = _open(folder, trusted, verify)
            except DamagedError as error:
                damage.append(error)
                continue
            for found in damage:
                warn(f"{found}\nReading the checkpoint before it.")
            return saved
        if damage:
            raise damage[0]
        return _open(root, trusted, verify)  # It says why there is none.


def _open(folder: Location, trusted: CheckpointReader | None, verify: bool) -> CheckpointReader:
    known = {(link.folder, link.contents.group): link for link in (trusted.chain.links if trusted else ())}
    if trusted and (folder, folders.read_contents(folder).group) == (trusted.path, trusted.contents.group):
        return trusted
    # A link that is mapped already keeps its pages.
    chain = Chain(
        [known.get((link.folder, link.contents.group), link) for link in series.open_chain(folder).links]
    )
    chain.pin()
    chain.check_sizes()
    if verify:
        chain.verify(trusted={group for _, group in known})
    if trusted:
        chain.index_like(trusted.chain)
    return CheckpointReader(chain)
