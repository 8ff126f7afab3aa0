"""The fault injection of `BackendType.FAULTY`: seeded delays, drops and duplicates.

Each message is delayed at random, which also reorders them. Bookkeeping is dropped and duplicated, and must
come out right regardless. A user's call is never repeated, so dropping one makes it fail.
"""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

from splitstep.rpc._agent import Agent
from splitstep.rpc._membership.peer import Peer
from splitstep.rpc._options import FaultyBackendOptions
from splitstep.rpc._transport.channel import NOTES, Frame

from .caller import Request


class _Faults:
    """Takes the place of a caller's methods, to delay, drop and duplicate its messages."""

    def __init__(self, agent: Agent, options: FaultyBackendOptions) -> None:
        self._agent = agent
        self._options = options
        self._random = random.Random(f"{options.seed}/{agent.info.id}")
        self._transmit, self._on_reply = agent.caller.transmit, agent.caller.on_reply
        self._unanswered: set[int] = set()  # Notes whose reply is to be dropped.

    def call(self, peer: Peer, request: Request, limit: float, claim: Any = None) -> Any:
        return self._agent.caller.start(peer, request, limit, claim=claim).wait()

    def transmit(self, peer: Peer, frame: Frame) -> None:
        notes = frame[0] == NOTES
        frame = (*frame[:4], [buffer.copy() for buffer in frame[4]])
        if self._happens(self._options.drop if notes else self._options.drop_calls):
            if not notes or self._happens(0.5):
                self._later(self._agent.caller.reject, frame, _dropped(peer))
                return
            self._unanswered.add(frame[1])
        self._later(self._transmit, peer, frame)
        if notes and self._happens(self._options.duplicate):
            self._later(self._transmit, peer, frame)

    def on_reply(self, peer: Peer, frame: Frame) -> None:
        if frame[1] in self._unanswered:
            self._unanswered.discard(frame[1])
            self._agent.caller.reject(frame, _dropped(peer))
            return
        for _ in range(1 + self._happens(self._options.duplicate)):
            self._later(self._on_reply, peer, frame)

    def _happens(self, chance: float) -> bool:
        return self._random.random() < chance

    def _later(self, function: Callable[..., None], *args: Any) -> None:
        delay = self._random.uniform(0, self._options.delay)
        self._agent.threads.run(_after, delay, functools.partial(function, *args))


def _after(delay: float, action: Callable[[], None]) -> None:
    time.sleep(delay)
    action()


def _dropped(peer: Peer) -> RuntimeError:
    return RuntimeError(f"The faulty backend dropped a message to {peer.info.name!r}.")


def inject_faults(agent: Agent, options: FaultyBackendOptions) -> None:
    """Route all of an agent's calls through the faults. Call it before `serve`."""
    faults = _Faults(agent, options)
    vars(agent.caller).update(call=faults.call, transmit=faults.transmit, on_reply=faults.on_reply)
