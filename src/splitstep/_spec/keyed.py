"""What users say about keyed tables, and what the engine knows of one.

A keyed table stores its rows by 64-bit key, not by row number. Inside splitstep every key is an `int64`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, NamedTuple, final

import numpy as np

from splitstep._spec.arrays import ArraySpec, NDArray
from splitstep._spec.paths import PathIndex
from splitstep._spec.strategies import require_count

MOST_COUNTED = 2**31 - 1  # Occurrences and steps are held in 32 bits.
KEY_BYTES = 48  # The most that a key takes beyond its row and its optimizer state.
SAMPLED_ROWS = 1024  # Of the declared table, for the mean and deviation of start values.


@final
@dataclass(frozen=True, kw_only=True)
class Keyed:
    """The settings of a table whose rows are stored by 64-bit key.

    Args:
        admit: A key gets a row when it has occurred this often in training.
        expire: A key that no training step has looked up in this many steps is forgotten.
        padding: A key that reads zeros and is never stored.
        std: The deviation of start values. By default, that of the declared table's first 1,024 rows.

    Example:
        >>> splitstep.Trainer(loss_fn, optimizer, init, keyed={"user": splitstep.Keyed(admit=3)})
    """

    admit: int = 1
    expire: int | None = None
    padding: int | None = None
    std: float | None = None

    def __post_init__(self) -> None:
        counts = {"admit": self.admit} | ({} if self.expire is None else {"expire": self.expire})
        for name, count in counts.items():
            require_count(name, count, 1)
            if count > MOST_COUNTED:
                raise ValueError(f"{name} must be at most {MOST_COUNTED:,}, not {count:,}.")
        padding, std = self.padding, self.std
        if padding is not None and not (_is_number(padding, Integral) and -(2**63) <= padding < 2**64):
            raise ValueError(f"padding must be an integer of at most 64 bits, not {padding!r}.")
        if std is not None and not (_is_number(std, Real) and 0 <= std < math.inf):
            raise ValueError(f"std must be a finite number of at least 0, not {std!r}.")


@final
class KeyedRows(NamedTuple):
    """The stored rows of a keyed table: `values[i]` belongs to `keys[i]`, and the `int64` keys ascend."""

    keys: NDArray
    values: NDArray


KeyedOption = Iterable[str] | Mapping[str, Keyed] | None


@dataclass(frozen=True)
class KeyedSpec:
    """All that decides what a keyed table does with a key. Checkpoints record it."""

    admit: int
    expire: int | None
    padding: int | None  # As an `int64`.
    seed: int
    path: str  # With `seed` and the key, it decides a start value.
    mean: float
    std: float
    # By path, the number that each of its optimizer's arrays starts as, or `None` for a copy of the row.
    opt_state: Mapping[str, float | None] = field(default_factory=dict)

    @staticmethod
    def of(settings: Keyed, path: str, seed: int, declared: NDArray) -> "KeyedSpec":
        """Completes a user's settings from the first rows of the `declared` table."""
        sample = declared[:SAMPLED_ROWS].astype(np.float64)
        if not np.isfinite(sample).all():
            raise ValueError(f"The keyed table {path} is declared with values that are not finite.")
        mean, std = (float(np.float32(value)) for value in (sample.mean(), sample.std()))
        return KeyedSpec(1, None, None, seed, path, mean, std).with_settings(settings)

    def with_settings(self, settings: Keyed) -> "KeyedSpec":
        """Returns this table under a user's settings, as when a job resumes with others than it saved."""
        return replace(
            self,
            admit=int(settings.admit),
            expire=None if settings.expire is None else int(settings.expire),
            padding=None if settings.padding is None else (int(settings.padding) + 2**63) % 2**64 - 2**63,
            std=self.std if settings.std is None else float(np.float32(settings.std)),
        )


def choose_keyed(keyed: KeyedOption, params: Sequence[ArraySpec]) -> dict[int, Keyed]:
    """Returns the settings of each param that a user's `keyed` argument names."""
    if keyed is None:
        return {}
    index = PathIndex(param.path for param in params)
    if isinstance(keyed, Mapping):
        for name, settings in keyed.items():
            if not isinstance(settings, Keyed):
                raise TypeError(f"keyed[{name!r}] must be a splitstep.Keyed(...), not {settings!r}.")
        chosen = index.assign(keyed, "keyed")
    else:
        chosen = dict.fromkeys(sorted(index.select(keyed, "keyed")), Keyed())
    for param in map(params.__getitem__, chosen):
        if not (param.shape and param.size and param.inexact) or param.dtype.kind == "c":
            raise ValueError(f"keyed lists {param.path}, which is {param}. A keyed table has rows of floats.")
    return chosen


def shard_of(keys: NDArray, shards: int) -> NDArray:
    """Returns which of `shards` partitions holds each `int64` key. Checkpoints depend on it for good."""
    bits = keys.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)  # One round of SplitMix64.
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(32)) * np.uint64(shards) >> np.uint64(32)).astype(np.int32)


def hash_keys(values: Any) -> NDArray:
    """Turns strings or bytes into `int64` keys, the same on every machine and in every release.

    A key is the 64-bit XXH3 hash of the bytes, or of a string's UTF-8. The result has the shape of `values`.

    Example:
        >>> splitstep.hash_keys(["alice", "bob"])
    """
    from xxhash import xxh3_64_intdigest as digest

    # NumPy's own string types would drop trailing NULs.
    items = np.asarray(values, dtype=object)
    keys = []
    for position, item in enumerate(items.flat):
        if not isinstance(item, str | bytes):
            where = "".join(f"[{index}]" for index in np.unravel_index(position, items.shape))
            raise TypeError(f"hash_keys takes strings or bytes, but values{where} is {item!r}.")
        keys.append(digest(item.encode() if isinstance(item, str) else item))
    return np.array(keys, np.uint64).view(np.int64).reshape(items.shape)


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
