"""The job as users see it."""

import pickle
from typing import Any, TypeVar, final

from splitstep._cluster.session import Session, session

T = TypeVar("T")
GATHER_SECONDS = 1800.0


@final
class Job:
    """The processes that train together. `splitstep.job()` returns the current one."""

    def __init__(self, member: Session) -> None:
        self._session = member

    @property
    def index(self) -> int:
        """This trainer's number, from 0."""
        return self._session.settings.index

    @property
    def trainers(self) -> int:
        return self._session.settings.trainers

    @property
    def servers(self) -> int:
        return self._session.settings.servers

    def shard(self, batch: T) -> T:
        """This trainer's contiguous part of a global batch. The parts' sizes differ by at most one."""
        import jax

        each, spare = divmod(leading_size(batch), self.trainers)
        start = self.index * each + min(self.index, spare)
        stop = start + each + (self.index < spare)
        part: T = jax.tree.map(lambda leaf: leaf[start:stop], batch)
        return part

    def all_gather(self, value: T) -> list[T | None]:
        """Every trainer's `value`, in order; `None` for one that is in `join` or has left."""
        if self.trainers == 1:
            return [value]
        # Pickled here, so that a value which cannot travel fails on its own trainer alone.
        values = self._session.gather("all_gather", pickle.dumps(value), GATHER_SECONDS)
        return [None if data is None else pickle.loads(data) for data in values]

    def __repr__(self) -> str:
        return f"Job(index={self.index}, trainers={self.trainers}, servers={self.servers})"


def job() -> Job:
    """The current job. Under plain `python` it has one trainer and no servers."""
    return Job(session())


def leading_size(batch: Any) -> int:
    """The one leading size of a batch's arrays."""
    import jax

    sizes = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) == 1 and (only := sizes.pop()):
        return int(only[0])
    found: dict[int, str] = {}
    for path, leaf in jax.tree_util.tree_leaves_with_path(batch):
        name = f"batch{jax.tree_util.keystr(path)}"
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name}, of type {type(leaf).__name__}, has no leading axis. A batch holds only arrays with "
                "one row per example; pass anything else after it, as a further argument."
            )
        found.setdefault(leaf.shape[0], name)
    if not found:
        raise ValueError("The batch holds no array.")
    described = " and ".join(f"{name} has {size}" for size, name in found.items())
    raise ValueError(f"The arrays of a batch must have one leading size, but {described}.")
