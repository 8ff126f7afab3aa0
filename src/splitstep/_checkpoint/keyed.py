"""Reads a keyed table from a checkpoint.

An incremental checkpoint does not list the keys that have been forgotten. Their last step says so.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from splitstep._checkpoint.errors import damaged
from splitstep._checkpoint.manifest import Entry
from splitstep._spec.arrays import NDArray
from splitstep._spec.keyed import KeyedRows, KeyedSpec
from splitstep._tables.keyed.start import start_values

if TYPE_CHECKING:
    from splitstep._checkpoint.reading import CheckpointReader

_PIECE_BYTES = 32 * 2**20


def key_entries(table: Entry, candidates: bool = False) -> tuple[Entry, Entry]:
    """Returns the arrays with the last step and the count of each key with a row, or each candidate."""
    prefix = "candidate_" * candidates
    return (
        Entry(f"{prefix}last_seen", table.path, (0,), np.dtype(np.int32), table.stripes, keyed=True),
        Entry(f"{prefix}count", table.path, (0,), np.dtype(np.uint32), table.stripes, keyed=True),
    )


class KeyBatch(NamedTuple):
    """Some distinct keys, and their rows of several arrays as they were saved."""

    keys: NDArray
    last_seen: NDArray
    counts: NDArray
    rows: dict[Entry, NDArray]


class SavedKeyedTable:
    """The keys of one keyed table, with their rows in the table and in its optimizer state."""

    def __init__(self, saved: "CheckpointReader", path: str) -> None:
        self._saved = saved
        self._table = saved.entry("params", path)
        try:
            self.spec = KeyedSpec(**saved.manifest.keyed[path])
        except TypeError as error:
            raise damaged(
                saved.path, f"the settings of {self._table.name} are not valid ({error})"
            ) from error

    @cached_property
    def keys(self) -> NDArray:
        """The keys that have a row, sorted."""
        return self._live_keys(candidates=False)

    def describe(self) -> str:
        """Returns its counts of keys and its settings, in a line."""
        waiting = np.setdiff1d(self._live_keys(candidates=True), self.keys, assume_unique=True)
        names = ("admit", "expire", "padding", "mean", "std")
        settings = [(name, value) for name in names if (value := getattr(self.spec, name)) is not None]
        shown = (
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in settings
        )
        return f"{len(self.keys):,} rows, {len(waiting):,} candidates; {', '.join(shown)}"

    def take(self, entry: Entry, keys: NDArray) -> NDArray:
        """Returns what `int64` keys read. Those with no row, which only the table may be asked for, start."""
        entries = [key_entries(self._table)[0], *self._saved.stored_with(entry)]
        found, (last_seen, *stored) = self._saved.chain.take(entries, keys)
        if (found := found & self._alive(last_seen)).all():
            return self._saved.present(entry, stored)
        values = entry.empty(len(keys))
        values[found] = self._saved.present(entry, [rows[found] for rows in stored])
        values[~found] = start_values(self.spec, keys[~found], entry.shape[1:], entry.dtype)
        return values

    def read(self, entry: Entry) -> KeyedRows:
        """Returns all the rows."""
        values, start = entry.empty(len(self.keys)), 0
        for piece in self.pieces(entry):
            values[start : (start := start + len(piece))] = piece
        return KeyedRows(self.keys, values)

    def pieces(self, entry: Entry) -> Iterator[NDArray]:
        """Yields the rows of `keys`, in pieces of bounded size."""
        step = max(1, _PIECE_BYTES // (8 + entry.row_bytes))
        for start in range(0, len(self.keys), step):
            yield self.take(entry, self.keys[start : start + step])

    def scan(
        self, entries: Sequence[Entry], stripe: int, stripes: int, candidates: bool = False
    ) -> Iterator[KeyBatch]:
        """Yields the keys of shard `stripe` of `stripes`. If one comes again, that replaces what came before.

        Among the candidates may be keys that have got a row since.
        """
        wanted = [*key_entries(self._table, candidates), *entries]
        for keys, (last_seen, counts, *rows) in self._saved.chain.scan(wanted, stripe, stripes):
            kept = slice(None) if (alive := self._alive(last_seen)).all() else alive
            own = {entry: values[kept] for entry, values in zip(entries, rows, strict=True)}
            yield KeyBatch(keys[kept], last_seen[kept], counts[kept], own)

    def _live_keys(self, candidates: bool) -> NDArray:
        chain, (last_seen, _) = self._saved.chain, key_entries(self._table, candidates)
        keys = chain.keys(last_seen)
        if self.spec.expire is None or not self._saved.contents.bases:
            return keys
        return keys[self._alive(chain.take([last_seen], keys)[1][0])]

    def _alive(self, last_seen: NDArray) -> NDArray:
        if self.spec.expire is None:
            return np.ones(len(last_seen), bool)
        return last_seen > self._saved.manifest.step_count - self.spec.expire
