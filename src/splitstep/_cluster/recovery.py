"""A process's side of replacements: entering the job, waiting out a loss, and replaying calls."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from splitstep._cluster import report
from splitstep._cluster.coordinator import Coordinator, Welcome
from splitstep._cluster.errors import ViewChanged, out_of_step
from splitstep._cluster.journal import FinishedCall, Journal, Mark, Note, call_site
from splitstep._cluster.membership import first_view
from splitstep._cluster.transport import JOIN_SECONDS
from splitstep._spec.messages import CollectiveOp

if TYPE_CHECKING:
    from splitstep._cluster.context import ProcessContext

COPY_SECONDS = 7200.0  # For a new server to copy its shards, which may be as large as its memory.


class _OpScope(threading.local):
    in_op = False


class Recovery:
    """What one process knows of the others' comings and goings. Without replacements it never changes.

    Attributes:
        past: The journal of this trainer's predecessors, until it has made a step of its own.
    """

    def __init__(self, context: "ProcessContext") -> None:
        self.view = first_view(context.settings)
        self.enabled = context.settings.replaceable
        self.past = Journal()
        self._context = context
        self._replay: deque[FinishedCall] = deque()
        self._later: deque[list[FinishedCall]] = deque()  # What is replayed after each skipped commit.
        self._thread = _OpScope()

    def enter(self) -> Welcome:
        """Takes this process's place in the job. A trainer waits until the servers are ready."""
        context = self._context
        welcome = context.coordinator.ask(COPY_SECONDS, None, Coordinator.enter, context.settings.address)
        self.view, self.past = welcome.view, welcome.journal
        self._later = deque([*self.past.repeated, self.past.recent])
        self._replay = deque(self.past.prologue + self._later.popleft())
        if context.settings.role == "trainer":
            self.wait_out(ViewChanged())
        return welcome

    def leave(self) -> None:
        """Ends a trainer's part, or has any other process wait until all the trainers have."""
        context = self._context
        if context.settings.role == "trainer":
            if not context.stopped:
                report.send("finished", None)  # First, since no replacement could get in afterwards.
            context.coordinator.call(JOIN_SECONDS, Coordinator.leave, context.settings.index)
        else:
            context.coordinator.ask(None, None, Coordinator.await_end)  # The launcher bounds that.

    def wait_out(self, news: ViewChanged) -> None:
        """Returns once there is a view to try again under. Within `op`, it raises instead."""
        if self._thread.in_op:
            raise news
        view = self._context.coordinator.ask(
            COPY_SECONDS, None, Coordinator.await_view, news.epoch, news.lost
        )
        if view.epoch > self.view.epoch:
            self.view = view

    @contextlib.contextmanager
    def op(self) -> Iterator[None]:
        """Keeps one view for a block that all the trainers run together."""
        outer, self._thread.in_op = self._thread.in_op, True
        try:
            yield
        finally:
            self._thread.in_op = outer

    def site(self) -> int | None:
        """What the journal knows the present call by, if there is a journal."""
        return call_site() if self.enabled else None

    def replayed(self, site: int | None, op: CollectiveOp) -> FinishedCall | None:
        """The entry for a call that this trainer's predecessor has finished. Earlier ones are passed over."""
        if op.kind == "join" and site in self.past.joins and self.past.upcoming == "step":
            return FinishedCall(site, op, False)
        while self._replay:
            if (entry := self._replay.popleft())[:2] == (site, op):
                return entry
        return None

    def skip_commit(self) -> None:
        """Moves the replay past a commit that the script has come to again. No join is in doubt then."""
        self._replay, self.past.joins = deque(self._later.popleft()), set()

    def note_call(self, site: int | None, op: CollectiveOp) -> Note:
        """The note for a call that is really made."""
        if op.kind != "join":
            return Note(site)
        doubtful, self.past.upcoming = site in self.past.joins and self.past.upcoming != "join", None
        return Note(site, doubtful=doubtful)

    def note_step(self, mark: Mark, in_company: bool) -> Note:
        """The note for a step, which ends the replay.

        `in_company` says that it is a synchronous step of several trainers. One in `join` adds nothing to
        such a step, so a join that is skipped or repeated would change the numbers with no other sign.
        """
        upcoming = self.past.upcoming if in_company else None
        if self.past.positions:
            self.past = Journal()
            self._replay.clear()
        if upcoming == "join":
            raise out_of_step(self._context.settings.name, "it skips the join that it was lost in.")
        return Note(mark=mark, doubtful=upcoming == "either")
