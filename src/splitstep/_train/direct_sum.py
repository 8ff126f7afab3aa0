"""Sums large gradients among a few CPU trainers by RPC, which moves them faster than Gloo.

The gradients, end to end, are cut into one share for each trainer. Every trainer calls every other with its
part of that one's share, and the reply is the share's sum. A roll call lies between two sums.
"""

from collections.abc import Mapping, Sequence

import jax

from splitstep._cluster import session
from splitstep._cluster.errors import late
from splitstep._cluster.monitor import Monitor
from splitstep._cluster.session import rpc_timeout
from splitstep._cluster.settings import trainer_name
from splitstep._server.rounds import Round
from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Partition
from splitstep._tables.gradients import add_up

_WHAT = "an all-reduce"
_MOST_TRAINERS = 8  # The calls grow with the square of their number.
_LEAST_BYTES = 1 << 20
Parts = Mapping[int, NDArray]  # By param: a stretch of its elements.


def suits(trainers: int, blocks: Sequence[Partition]) -> bool:
    """It does not depend on hosts, since a job that restarts on others must add in the same order."""
    large = sum(block.nbytes for block in blocks) >= _LEAST_BYTES
    return large and trainers <= _MOST_TRAINERS and jax.default_backend() == "cpu"


def sum_directly(
    own: Mapping[int, NDArray], scale: float, sums: Mapping[int, NDArray], timeout: float | None
) -> None:
    """Fills `sums` with the scaled gradients of all trainers, in their order. `own` may leave out zeros."""
    member = session()
    me, shares = member.settings.index, _shares(sums, member.settings.trainers)
    flat = {param: gradient.reshape(-1) for param, gradient in own.items()}
    parts = [{param: flat[param][span] for param, span in share.items() if param in flat} for share in shares]
    places = [{param: sums[param].reshape(-1)[span] for param, span in share.items()} for share in shares]
    replies = {}
    for other in (*range(me + 1, len(shares)), *range(me)):
        with member.calling(trainer_name(other), _WHAT, timeout):
            replies[other] = member.agent.rpc_async(
                trainer_name(other), _add, (me, scale, parts[other], timeout), timeout=rpc_timeout(timeout)
            )
    _share.add(me, scale, parts[me], timeout, places[me])
    for other, reply in replies.items():
        with member.calling(trainer_name(other), _WHAT, timeout):
            for param, values in reply.wait().items():
                places[other][param][...] = values


def _shares(arrays: Mapping[int, NDArray], count: int) -> list[dict[int, slice]]:
    shares: list[dict[int, slice]] = [{} for _ in range(count)]
    each, start = -(-sum(array.size for array in arrays.values()) // count), 0
    for param, array in arrays.items():
        for owner in range(start // each, -(-(start + array.size) // each)):
            shares[owner][param] = slice(max(0, owner * each - start), (owner + 1) * each - start)
        start += array.size
    return shares


class _Share:
    """This trainer's. Whoever brings the last part adds them up."""

    def __init__(self) -> None:
        self._monitor = Monitor()
        self._round: Round[tuple[float, Parts, Parts | None]] = Round()
        self._result: list[Parts] = []  # Filled when the open round closes.

    def add(
        self, trainer: int, scale: float, parts: Parts, timeout: float | None, out: Parts | None
    ) -> Parts:
        member = session()
        member.watch(self._monitor)
        with self._monitor:
            result = self._result
            if terms := self._round.add(trainer, range(member.settings.trainers), (scale, parts, out)):
                totals = terms[member.settings.index][2] or {}
                for param, total in totals.items():
                    add_up([(scale, given[param]) for scale, given, _ in terms if param in given], total)
                result.append(totals)
                self._result = []
                self._monitor.notify_all()
            self._monitor.until(
                lambda: result,
                timeout,
                lambda: late([trainer_name(i) for i in self._round.absent()], _WHAT, timeout),
            )
            return result[0]


_share = _Share()


def _add(trainer: int, scale: float, parts: Parts, timeout: float | None) -> Parts:
    return _share.add(trainer, scale, parts, timeout, None)
