"""What the trainers do together between steps: pooling an evaluation's results, and `fit`'s callback.

Both begin at a barrier if the trainers' views of the model may differ, so that all then see one model.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from splitstep._cluster.errors import JobError
from splitstep._cluster.journal import CallbackPosition, Mark
from splitstep._cluster.settings import trainer_name
from splitstep._spec.arrays import NDArray, is_inexact
from splitstep._spec.messages import CollectiveOp
from splitstep._spec.strategies import require_count

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine

_CALLBACK_ENDS = CollectiveOp("the end of fit's callback", reduce=any)


class Results(NamedTuple):
    """The arrays that the function given to `evaluate` returned for some batches."""

    tree: bytes  # What the front end needs to put the arrays in their tree again.
    paths: list[str]
    arrays: Sequence[NDArray]


def evaluate(engine: "Engine", results: Iterable[Results], sums: bool) -> Results | None:
    """Return the results of all the trainers' batches as one, or `None` if there were no batches.

    `results` is lazy, and is drawn once the trainers have synchronized. An error in it is raised on all.
    """
    if not engine.synchronous:
        engine.hand_over()
        with engine.tracer.span("waiting", "evaluate"):
            engine.client.meet(CollectiveOp("evaluate", reduce=any), None, engine.client.timeout)
        engine.catch_up()
    failure = None
    own: Results | str | None
    try:
        own = _added(results) if sums else _concatenated(results)
    except JobError:
        raise
    except Exception as error:
        failure, own = error, f"evaluate failed on {trainer_name(engine.client.rank)}, with {error!r}."
    if engine.client.trainers > 1:
        op = CollectiveOp(
            "evaluate, with sums" if sums else "evaluate", reduce=_pool_sums if sums else _pool_rows
        )
        with engine.tracer.span("waiting", "evaluate"):
            own = engine.client.meet(op, own, None)  # No limit: the others may have far more batches.
    if isinstance(own, str):
        raise failure or RuntimeError(own)
    return own


class Callback:
    """Runs a function on all the trainers together, whenever the step count passes a multiple of `every`.

    A trainer that sees it pass waits. The others see it too at their next step, or are idle and attend.
    """

    def __init__(self, engine: "Engine", every: int, function: Callable[[], object]) -> None:
        require_count("every", every, 1)
        self._engine = engine
        self._every = every
        self._function = function
        self._op = CollectiveOp("callback", engine.number, reduce=any)
        self.position = CallbackPosition(engine.context.recovery.site(), engine.step_count, None)

    def is_due(self, steps_ahead: int = 0) -> bool:
        return (self._engine.step_count + steps_ahead) // self._every > self.position.last_step // self._every

    def run(self) -> bool:
        """Wait for the other trainers, call the function, and return whether any of them asks to stop."""
        engine = self._engine
        engine.hand_over()
        with engine.tracer.span("waiting", "callback"):
            engine.client.together(
                self._op, None, lambda _: engine.catch_up(), partial(self._mark, "running")
            )
        return self._call()

    def attend(self) -> None:
        """Call the function on a trainer whose batches have run out."""
        if self._engine.client.take_part(self._op, self._engine.catch_up, partial(self._mark, "running")):
            self._call()

    def resume(self) -> bool:
        """In a replacement, make the call that the lost trainer was in or owed. Returns whether to stop."""
        engine, recovery = self._engine, self._engine.context.recovery
        before = recovery.past.positions.get(engine.number)
        if before is None or before.callback is None or before.callback.site != self.position.site:
            return False
        recovery.past.positions[engine.number] = before._replace(callback=None)
        self.position = before.callback._replace(phase=None)
        if before.callback.phase == "running":
            return self._call()
        if before.callback.phase == "ended" and self._end(False):
            return True
        return self.is_due() and self.run()

    def _call(self) -> bool:
        stop = bool(self._function())
        self.position = self.position._replace(last_step=self._engine.step_count)
        return self._end(stop)

    def _end(self, stop: bool) -> bool:
        client = self._engine.client
        with self._engine.tracer.span("waiting", "callback"):
            return bool(client.meet(_CALLBACK_ENDS, stop, client.timeout, partial(self._mark, "ended")))

    def _mark(self, phase: Literal["running", "ended"]) -> Mark:
        engine = self._engine
        position = engine.position(engine.checkpoints.copy_extra())
        position = position._replace(callback=self.position._replace(phase=phase))
        return Mark(engine.number, position, is_step=True, upcoming=engine.upcoming)


def _concatenated(results: Iterable[Results]) -> Results | None:
    parts: list[Results] = []
    for part in results:
        _require_alike(parts[0] if parts else part, part, first_axis=1)
        parts.append(part)
    columns = zip(*(part.arrays for part in parts), strict=True)
    return parts[0]._replace(arrays=list(map(np.concatenate, columns))) if parts else None


def _added(results: Iterable[Results]) -> Results | None:
    """Add in 64 bits, in which neither a long evaluation's counts nor its small terms are lost."""
    total = None
    for part in results:
        _require_alike(total or part, part, first_axis=0)
        arrays = [array.astype(_wide(array.dtype)) for array in part.arrays]
        total = part._replace(arrays=list(map(np.add, total.arrays, arrays)) if total else arrays)
    return total


def _wide(dtype: np.dtype[Any]) -> type[np.generic]:
    return np.complex128 if dtype.kind == "c" else np.float64 if is_inexact(dtype) else np.int64


def _require_alike(first: Results, other: Results, first_axis: int) -> None:
    """Require one tree, and the same shapes from `first_axis` on."""
    if first.paths != other.paths:
        raise ValueError(
            f"evaluate got the leaves {first.paths} for one batch and {other.paths} for another."
        )
    for path, one, two in zip(first.paths, first.arrays, other.arrays, strict=True):
        if two.ndim < first_axis:
            raise ValueError(
                f"evaluate joins results on axis 0, but result{path} is a scalar. Return one value for each "
                'example, or return sums and pass reduce="sum".'
            )
        if one.shape[first_axis:] != two.shape[first_axis:]:
            raise ValueError(
                f"evaluate cannot {'join' if first_axis else 'add'} result{path}, which has the shape "
                f"{one.shape} for one batch and {two.shape} for another."
            )


def _pool(
    values: Sequence[Results | str | None], combine: Callable[[list[Results]], Results | None]
) -> Results | str | None:
    """In the coordinator: return the trainers' results as one, or the message of the first error."""
    try:
        return next((value for value in values if isinstance(value, str)), None) or combine(
            [value for value in values if isinstance(value, Results)]
        )
    except (TypeError, ValueError) as error:
        return str(error)


def _pool_rows(values: Sequence[Results | str | None]) -> Results | str | None:
    return _pool(values, _concatenated)


def _pool_sums(values: Sequence[Results | str | None]) -> Results | str | None:
    return _pool(values, _added)
