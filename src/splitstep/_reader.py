"""`splitstep.Reader`, which needs JAX only for `apply`."""

import copy
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, final

import numpy as np

from splitstep._checkpoint import CheckpointReader, Entry, locate
from splitstep._checkpoint.following import Follower
from splitstep._spec.arrays import NDArray
from splitstep._spec.paths import PathIndex

if TYPE_CHECKING:
    from splitstep._jax.serving import SavedModel


@final
class Reader:
    """Reads rows from a checkpoint or a series on demand, with no job running.

    It checks what it reads, and never loads a table whole. Threads may share it, and each call sees one step.

    Args:
        path: A checkpoint, or a series that a job may still be saving to.
        like: For `apply`, the tree of the params, or the pair `(params, state)`. Its leaves may be
            `jax.ShapeDtypeStruct`s.

    Example:
        >>> reader = splitstep.Reader("run", like=jax.eval_shape(init, jax.random.key(0)))
        >>> reader.rows("embed/item", [3, 1415])
        >>> reader.refresh()
        >>> reader.apply(predict, batch)
    """

    def __init__(self, path: str | os.PathLike[str], like: Any = None) -> None:
        self._follower = Follower(locate(path))
        self._like = like
        self._found: weakref.WeakKeyDictionary[CheckpointReader, dict[str, Entry]] = (
            weakref.WeakKeyDictionary()
        )
        self._model: SavedModel | None = None
        self._lock = threading.Lock()

    @property
    def step_count(self) -> int:
        """The step of the checkpoint that is being read."""
        return self._follower.current.manifest.step_count

    @property
    def extra(self) -> dict[str, Any]:
        """A copy of trainer 0's `extra` at that step."""
        return copy.deepcopy(next(iter(self._follower.current.manifest.extra), {}))

    def refresh(self) -> bool:
        """Moves to the save that a job would resume from, and returns whether it moved."""
        return self._follower.refresh()

    def rows(self, path: str, ids: Any) -> NDArray:
        """Returns `table[ids]` for the param, or else the leaf of `state`, that `path` names."""
        return self._follower.read(partial(self._rows, path, np.asarray(ids)))

    def apply(self, fn: Callable[..., Any], batch: Any, *args: Any) -> Any:
        """Returns what `Trainer.apply` did at that step, having read only the rows that `fn` looks up."""
        with self._lock:
            if self._model is None:
                if self._follower.current.manifest.frontend.get("framework") == "torch":
                    raise TypeError("apply runs JAX models. For a PyTorch model's tables, use rows().")
                from splitstep._jax.serving import SavedModel

                self._model = SavedModel(self._like)
        return self._follower.read(partial(self._model.apply, fn, batch, args))

    def _rows(self, path: str, ids: NDArray, saved: CheckpointReader) -> NDArray:
        found = self._found.get(saved) or self._found.setdefault(saved, {})
        if not isinstance(path, str) or (entry := found.get(path)) is None:
            entry = found[path] = _find(saved, path)
        return saved.take(entry, _row_numbers(entry, ids.reshape(-1))).reshape(ids.shape + entry.shape[1:])


def _find(saved: CheckpointReader, path: str) -> Entry:
    entries = {entry.path: entry for part in ("state", "params") for entry in saved.entries(part)}
    entries |= {alias: entries[tied] for alias, tied in saved.manifest.aliases.items() if tied in entries}
    entry = list(entries.values())[PathIndex(entries, "saved leaf").find(path, "rows()")]
    if not entry.shape:
        raise ValueError(f"{entry.name} is {entry.type}, which has no rows.")
    return entry


def _row_numbers(entry: Entry, ids: NDArray) -> NDArray:
    """Returns ids as `int64` keys or row numbers. As in NumPy, negative numbers count from the end."""
    if not ids.size:
        return np.empty(0, np.int64)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"The ids for {entry.name} must be integers of up to 64 bits, not {ids.dtype}.")
    numbers = ids.astype(np.int64, copy=False)
    if entry.keyed or numbers.view(np.uint64).max() < entry.rows:
        return numbers
    if (outside := (ids >= entry.rows) | (ids < -entry.rows)).any():
        raise IndexError(f"The id {ids[outside][0]} is outside {entry.name}, which has {entry.rows} rows.")
    return numbers % entry.rows
