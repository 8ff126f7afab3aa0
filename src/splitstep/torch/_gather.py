"""An all-gather of Python objects over RPC, which libraries use as their barrier."""

import collections
from collections.abc import Iterable
from typing import Any

from splitstep.rpc import Future
from splitstep.rpc._agent import Agent, Deferred, current_agent
from splitstep.rpc._interrupts import Lock
from splitstep.rpc._options import UNSET_TIMEOUT
from splitstep.rpc._rref import DefaultAgent

Key = tuple[tuple[str, ...], int]  # Who takes part, and how many gathers they have made before.

_lock = Lock()


class _Gathers:
    """The gathers that one worker has joined, and the open ones that it leads."""

    def __init__(self, agent: Agent) -> None:
        self.joined: collections.Counter[tuple[str, ...]] = collections.Counter()
        self._open: dict[Key, tuple[dict[str, Any], Future[dict[str, Any]]]] = {}
        self._directory = agent.group.directory
        agent.on_worker_lost(lambda _: self._settle())

    def add(self, key: Key, name: str, obj: Any) -> Future[dict[str, Any]]:
        with _lock:
            objects, gathered = self._open.setdefault(key, ({}, Future()))
            objects[name] = obj
        self._settle()
        return gathered

    def _settle(self) -> None:
        """End each gather that is complete, or that waits for a worker who has gone."""
        with _lock:
            open_now = list(self._open.items())
        for key, (objects, gathered) in open_now:
            with _lock:
                absent = [self._directory.get(name) for name in key[0] if name not in objects]
                gone = [peer for peer in absent if peer is not None and peer.gone]
                if (absent and not gone) or self._open.pop(key, None) is None:
                    continue
            if gone:
                gathered.set_exception(gone[0].lost())
            else:
                gathered.set_result({name: objects[name] for name in key[0]})


def all_gather(
    obj: Any, worker_names: Iterable[str] | None = None, timeout: float = UNSET_TIMEOUT
) -> dict[str, Any]:
    """Return each worker's `obj` by its name, once all of `worker_names`, or of the group, have called this.

    With no `timeout` it waits, as PyTorch's does, for as long as those workers live.
    """
    agent = DefaultAgent.get()
    names = tuple(sorted(set(worker_names or [info.name for info in _everyone(agent)])))
    for name in names:
        agent.get_worker_info(name)  # A misspelt name raises, and is not waited for.
    if agent.info.name not in names:
        raise ValueError(f"{agent.info.name!r} cannot join a gather of {list(names)}.")
    with _lock:
        joined = _gathers_of(agent).joined
        joined[names] += 1
        request = (names, joined[names] - 1), agent.info.name, obj
    gathered: dict[str, Any] = agent.rpc_sync(
        names[0], _gather, request, None, 0 if timeout == UNSET_TIMEOUT else timeout
    )
    return gathered


def _everyone(agent: Agent) -> list[Any]:
    """Return the group's workers. A fixed group's include the lost, so that all agree on the list."""
    if agent.group.world_size is None:
        return agent.get_worker_infos()
    return [agent.get_worker_info(rank) for rank in range(agent.group.world_size)]


def _gathers_of(agent: Agent) -> _Gathers:
    with _lock:
        if agent.service is None:
            agent.service = _Gathers(agent)
        gathers: _Gathers = agent.service
    return gathers


def _gather(key: Key, name: str, obj: Any) -> Deferred:
    return Deferred(_gathers_of(current_agent()).add(key, name, obj))
