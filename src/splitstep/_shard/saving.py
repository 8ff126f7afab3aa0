"""A shard's part in a save or a restore: tasks that `Shard.run` runs on its store."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from splitstep._checkpoint import Draft, Entry, Receipt, Saved, visible, write_all
from splitstep._tables.store import Store


def save(store: Store, draft: Draft, entries: Mapping[int, Entry]) -> list[Receipt]:
    """Writes the partitions of these arrays."""
    return write_all(
        draft, [(e, store.partitions[n].index, np.asarray(store.array(n))) for n, e in entries.items()]
    )


def restore(store: Store, saved: Saved, entries: Mapping[int, Entry]) -> None:
    """Overwrites the partitions of these arrays."""
    saved.read_all(
        (entry.part, entry.path, store.partitions[n].index, store.partitions[n].count, store.writable(n))
        for n, entry in entries.items()
    )


def verify(_: Store, saved: Saved, share: int, shares: int) -> None:
    """Checks this shard's share of a checkpoint's bytes."""
    saved.verify(share, shares)


def sees(_: Store, file: Path) -> bool:
    """Whether this shard's host sees a file."""
    return visible(file)
