"""A checkpoint opened for reading, as its users see it: arrays by part and path, with every row caught up."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from splitstep._checkpoint import folders, series
from splitstep._checkpoint.chain import Chain
from splitstep._checkpoint.contents import Contents
from splitstep._checkpoint.errors import MismatchError, damaged, listed, storage_errors
from splitstep._checkpoint.keyed import SavedKeyedTable
from splitstep._checkpoint.manifest import PARTS, Entry, LaggedTable, Manifest, describe, full_name
from splitstep._checkpoint.storage import Location
from splitstep._checkpoint.writing import has_nan
from splitstep._spec.arrays import NDArray
from splitstep._tables import _native
from splitstep._tables.lag import SavedHistory, caught_up

_MOST_PIECE_BYTES = 64 * 2**20


def open_checkpoint(path: folders.AnyPath) -> "CheckpointReader":
    """Opens the checkpoint at `path`, or the newest of the series there. Reads only manifests."""
    folder = folders.locate(path)
    with storage_errors("read the checkpoint", folder):
        if not folders.was_committed(folder):
            folder = next(series.newest_first(folder), folder)
        return CheckpointReader(series.open_chain(folder))


class CheckpointReader:
    """Reads the arrays of one checkpoint. Threads may share it, and it travels by pickle.

    Attributes:
        chain: Reads rows just as they were saved.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._histories: dict[str, SavedHistory] = {}
        self._replayed: dict[str, _native.History] = {}

    def __reduce__(self) -> tuple[type["CheckpointReader"], tuple[Chain]]:
        return CheckpointReader, (self.chain,)

    @property
    def path(self) -> Location:
        return self.chain.path

    @property
    def contents(self) -> Contents:
        return self.chain.links[0].contents

    @property
    def manifest(self) -> Manifest:
        return self.contents.manifest

    def entries(self, part: str) -> list[Entry]:
        if part not in PARTS:
            raise ValueError(f"part must be one of {PARTS}, not {part!r}.")
        return [entry for entry in self.manifest.entries if entry.part == part]

    def entry(self, part: str, path: str) -> Entry:
        if (entry := self.manifest.by_name.get((part, path))) is None:
            raise MismatchError(f"The checkpoint {self.path} has no {full_name(part, path)}.")
        return entry

    def require(
        self, part: str, leaves: Iterable[tuple[str, Sequence[object], Any]], advice: str = ""
    ) -> None:
        """Raises unless the part holds just these (path, shape, dtype), in any order.

        The shape of a keyed array starts with "keys".
        """
        saved = {entry.path: entry.type for entry in self.entries(part)}
        wanted = {path: describe(tuple(shape), dtype) for path, shape, dtype in leaves}
        differences = [
            f"{full_name(part, path)} is {saved.get(path, 'absent')} in the checkpoint "
            f"and {wanted.get(path, 'absent')} in the model"
            for path in wanted | saved
            if saved.get(path) != wanted.get(path)
        ]
        if differences:
            message = f"The checkpoint {self.path} does not match the model:{listed(differences)}"
            raise MismatchError(f"{message}\n{advice}" if advice else message)

    def read(self, part: str) -> dict[str, Any]:
        """Returns a whole part, by path: arrays, and `KeyedRows` for the keyed ones."""
        arrays = {
            entry: np.empty(entry.shape, entry.dtype) for entry in self.entries(part) if not entry.keyed
        }
        self.read_into((entry, range(entry.rows), out) for entry, out in arrays.items())
        return {e.path: self.keyed_table(e).read(e) if e.keyed else arrays[e] for e in self.entries(part)}

    def keyed_table(self, entry: Entry) -> SavedKeyedTable:
        """Returns the keyed table that `entry` is, or is optimizer state of."""
        for path, settings in self.manifest.keyed.items():
            if entry.path == path if entry.part == "params" else entry.path in settings.get("opt_state", ()):
                return SavedKeyedTable(self, path)
        raise damaged(self.path, f"{entry.name} belongs to no keyed table")

    def shape(self, entry: Entry) -> tuple[int, ...]:
        """Returns an array's shape. For a keyed one, it reads the keys to count them."""
        return (len(self.keyed_table(entry).keys), *entry.shape[1:]) if entry.keyed else entry.shape

    def read_into(self, requests: Iterable[tuple[Entry, range, NDArray]]) -> None:
        """For each (entry, row numbers, out), fills `out`, whose dtype may be another.

        After an error it is partly overwritten.
        """
        direct = []
        for entry, rows, out in requests:
            if out.dtype == entry.dtype and entry not in self._lagging:
                direct.append((entry, rows, out))
                continue
            step = self._piece_rows(entry)
            for top in range(0, len(rows), step):
                np.atleast_1d(out)[top : top + step] = self._read_range(entry, rows[top : top + step])
        self.chain.read(direct)

    def take(self, entry: Entry, ids: NDArray) -> NDArray:
        """Returns the rows with these `int64` numbers, which must be in range, or with these keys."""
        if entry.keyed:
            return self.keyed_table(entry).take(entry, ids)
        return self.present(entry, self.chain.take(self.stored_with(entry), ids)[1])

    def stored_with(self, entry: Entry) -> Sequence[Entry]:
        """Returns the arrays whose saved rows `present` needs for those of `entry`."""
        return self._lagging[entry][1] if entry in self._lagging else (entry,)

    def present(self, entry: Entry, stored: Sequence[NDArray]) -> NDArray:
        """Returns the values of some rows of `entry`, from the same rows of `stored_with(entry)`."""
        if entry not in self._lagging:
            return stored[0]
        table, entries = self._lagging[entry]
        try:
            if table.history not in self._replayed:
                self._replayed[table.history] = self.history(table).replay()
            return caught_up(self._replayed[table.history], stored[:-1], stored[-1], entries.index(entry))
        except (ValueError, IndexError) as error:
            raise damaged(self.path, f"{entry.name} cannot be caught up ({error})") from error

    def history(self, table: LaggedTable) -> SavedHistory:
        """Returns the steps that a table's rows may have missed. Tables that share them get one object."""
        if table.history not in self._histories:
            entry = self.entry("history", table.history)
            self.chain.read([(entry, range(entry.rows), steps := entry.empty(entry.rows))])
            self._histories[table.history] = SavedHistory(table.quotient, table.first, steps)
        return self._histories[table.history]

    def pieces(self, entry: Entry) -> Iterator[NDArray]:
        """Yields an array's values in row-major order, in pieces of bounded size."""
        if entry.keyed:
            yield from self.keyed_table(entry).pieces(entry)
            return
        if entry in self._lagging:
            step = self._piece_rows(entry)
            for top in range(0, entry.rows, step):
                yield self._read_range(entry, range(entry.rows)[top : top + step])
            return
        height, width = self.chain.chunk(entry)
        step = (
            1 if width < entry.row_bytes else max(1, min(height * entry.stripes, _MOST_PIECE_BYTES // width))
        )
        for top in range(0, entry.rows if entry.row_bytes else 0, step):
            rows = range(entry.rows)[top : top + step]
            for left in range(0, entry.row_bytes, width):
                piece = np.empty((len(rows), min(width, entry.row_bytes - left)), np.uint8)
                self.chain.read_bytes([(entry, rows, left, piece)])
                yield piece.view(entry.dtype)

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Checks every byte, and names all the damage that it finds. Processes may each take a share."""
        self.chain.verify(share, shares)

    def params_with_nan(self) -> Iterator[Entry]:
        """Yields the params that have a NaN, having read them unless the manifest says that none has."""
        for entry in self.entries("params") if self.contents.nan is not False else ():
            if any(map(has_nan, self.pieces(entry))):
                yield entry

    @cached_property
    def _lagging(self) -> dict[Entry, tuple[LaggedTable, tuple[Entry, ...]]]:
        """For each array whose rows lag: its table, and that table's columns and then its last steps."""
        found: dict[Entry, tuple[LaggedTable, tuple[Entry, ...]]] = {}
        for table in self.manifest.lagged:
            columns = [self.entry(*name) for name in table.columns]
            found |= dict.fromkeys(columns, (table, (*columns, self.entry("last_step", table.path))))
        return found

    def _piece_rows(self, entry: Entry) -> int:
        """Returns a count of rows that ends at the edge of a chunk, so that few chunks are read twice."""
        height = self.chain.chunk(entry)[0] * entry.stripes
        return max(1, min(height, _MOST_PIECE_BYTES // max(1, entry.row_bytes)))

    def _read_range(self, entry: Entry, rows: range) -> NDArray:
        requests = [(stored, rows, stored.empty(len(rows))) for stored in self.stored_with(entry)]
        self.chain.read(requests)
        return self.present(entry, [values for _, _, values in requests])
