"""Tables whose rows lag are saved raw, with their history, and read caught up."""

import numpy as np
import pytest
import safetensors.numpy

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep._checkpoint import columns, export, writing
from splitstep._shard import saving
from splitstep._spec.arrays import ArraySpec, Rows
from splitstep._spec.layout import Partition
from splitstep._spec.model import Home, ModelSpec
from splitstep._spec.programs import GRADIENT, RowProgram, column, scalar, sqrt
from splitstep._tables import lag
from splitstep._tables.store import Store
from splitstep._tables.updates import RowUpdate
from tests.checkpoint.helpers import assert_same_bits

SHAPE = (301, 3)
NAMES = {0: ("params", "t"), 1: ("opt_state", "m"), 2: ("opt_state", "v")}
SPECS = [ArraySpec(path, SHAPE, np.dtype(np.float32)) for _, path in NAMES.values()]
MODEL = ModelSpec("adam", tuple(SPECS[:1]), tuple(SPECS[1:]), (Home(0, True),) * 2, frozenset([0]))
M, V = 0.9 * column(1) + 0.1 * GRADIENT, 0.99 * column(2) + 0.01 * GRADIENT * GRADIENT
ADAMW = RowProgram.of(0.999 * column(0) - scalar(0) * M / (sqrt(V) + 1e-8), M, V)


class Shards:
    """One table under AdamW, on some stores."""

    def __init__(self, count, saved=None, lag=True):
        self.stores = [Store(MODEL, {n: Partition(SPECS[n], j, count) for n in NAMES}) for j in range(count)]
        for store in self.stores if saved else ():
            saving.restore(store, saved, NAMES, lag)

    def train(self, steps):
        for step in steps:
            rng, count = np.random.default_rng(step), len(self.stores)
            ids, values = rng.permutation(SHAPE[0])[:4], rng.normal(size=(4, SHAPE[1])).astype(np.float32)
            for index, store in enumerate(self.stores):
                own = ids % count == index
                gradient = Rows((ids[own] // count).astype(np.int32), values[own])
                store.update([RowUpdate(ADAMW, (0, 1, 2), [0.1 / (1 + step)], gradient)])
        return self

    def values(self):
        arrays = {path: np.empty(SHAPE, np.float32) for _, path in NAMES.values()}
        for index, store in enumerate(self.stores):
            for number, array in enumerate(arrays.values()):
                array[index :: len(self.stores)] = store.read(number)
        return arrays

    def save(self, root, step, base=None, meanwhile=()):
        entries = {n: ck.Entry(*name, SHAPE, np.float32, len(self.stores)) for n, name in NAMES.items()}
        held = [saving.HeldRows(store, entries, track=True) for store in self.stores]
        self.train(meanwhile)
        pending = ck.begin(ck.step_path(root, step))
        results = [rows(saving.WriteOrder(pending, base is not None)) for rows in held]
        ck.commit(pending, ck.prepare(pending, ck.Manifest(step, 0, tuple(entries.values())), results, base))
        return ck.open_checkpoint(pending.path)


@pytest.mark.parametrize("period", [4, lag.PERIOD])
def test_every_save_goes_on_with_the_bits_of_an_unbroken_run(tmp_path, monkeypatch, period):
    monkeypatch.setattr(lag, "PERIOD", period)
    shards, saved, last = Shards(2).train(range(3)), None, Shards(1).train(range(30)).values()
    for step in range(3, 21, 3):
        expected = shards.values()
        saved = shards.save(tmp_path, step, saved, meanwhile=range(step, step + 3))
        assert saved.manifest.lagged
        assert_same_bits(saved.read("params") | saved.read("opt_state"), expected)
        assert_same_bits(Shards(1 + step % 4, saved).train(range(step, 30)).values(), last)
    assert len(saved.contents.bases) == 5 or period == 4


def test_every_way_of_reading_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "CHUNK_BYTES", 500)
    monkeypatch.setattr(writing, "SMALLEST_CHECKED_BYTES", 1)
    shards = Shards(2).train(range(20))
    saved, expected = shards.save(tmp_path, 20), shards.values()
    entry = saved.entry("params", "t")
    saved.chain.read([(entry, range(SHAPE[0]), raw := entry.empty(SHAPE[0]))])
    assert not np.allclose(raw, expected["t"])

    assert_same_bits(ss.load(tmp_path), {"t": expected["t"]})
    assert np.array_equal(ss.Reader(tmp_path).rows("t", range(300, -1, -1)), expected["t"][::-1])
    export.export(saved, export.exported_entries(saved, False), tmp_path / "out")
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "out"), {"t": expected["t"]})
    assert_same_bits(Shards(3, saved, lag=False).values(), expected)
    warm = Shards(3)
    for store in warm.stores:
        saving.overlay(store, saved, {n: saved.entry(*name) for n, name in NAMES.items()})
    assert_same_bits(warm.values(), expected)


def test_shards_that_differ_in_their_history_are_not_saved(tmp_path):
    shards = Shards(2).train(range(3))
    shards.stores[1] = Shards(2).train(range(4)).stores[1]
    with pytest.raises(ck.CheckpointError, match="the shards differ"):
        shards.save(tmp_path, 3)
