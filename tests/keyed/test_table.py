"""A shard's keys, against a dictionary. No framework."""

import numpy as np
import pytest

from splitstep._spec.arrays import ArraySpec, Rows, Scratch
from splitstep._spec.keyed import Keyed, KeyedSpec, shard_of
from splitstep._spec.layout import lay_out
from splitstep._spec.model import ModelSpec
from splitstep._tables.gradients import weighted_sum
from splitstep._tables.ids import IdPartitioner
from splitstep._tables.keyed import memory
from splitstep._tables.keyed.memory import GrowthBudget
from splitstep._tables.keyed.start import start_values
from splitstep._tables.keyed.table import KeyedTable
from tests.keyed.reference import KEYS, Dictionary

ARRAY = ArraySpec("['t']", (10, 2), np.dtype(np.float32))
SPEC = KeyedSpec(1, None, None, 0, "['t']", 0.0, 1.0)
COUNT = np.arange(1_000_000)


def make_table(**settings):
    return KeyedTable(SPEC.with_settings(Keyed(**settings)), {0: ARRAY}, 0, GrowthBudget(1))


def train_on(table, keys):
    distinct, counts = np.unique(keys, return_counts=True)
    if table.step % 3:  # Its slots serve as guesses, right or wrong.
        table.find(distinct if table.step % 2 else distinct[::-1])
    table.touch(distinct, counts.astype(np.uint32))
    table.advance(table.step + 1)


def as_dictionary(*snapshots):
    records = np.concatenate([snapshot.read() for snapshot in snapshots])
    return {key: (count, last_seen) for key, last_seen, count, _ in records.tolist()}


@pytest.mark.parametrize("seed", range(12))
def test_admission_and_expiry_follow_the_dictionary(seed):
    rng = np.random.default_rng([1, seed])
    settings = {"admit": 1 + seed % 3, "expire": [None, 1, 3, 17][seed % 4], "padding": -1}
    table, expected = make_table(**settings), Dictionary(**settings)
    keys = np.concatenate([KEYS, rng.integers(-(2**63), 2**63, 9000)])
    taken = []
    for step in range(40):
        batch = keys[(len(keys) * rng.random(rng.integers(1500)) ** 2).astype(int)]
        train_on(table, batch)
        expected.train_on(batch)
        assert table.counts._asdict() == expected.figures
        if step % 13 == 0:
            taken.append((table.snapshot(), table.snapshot(candidates=True), dict(expected.known)))
    slots, missing = table.find(keys)
    assert sorted(np.delete(keys, missing).tolist()) == expected.stored
    assert len(set(np.delete(slots, missing).tolist())) == len(expected.stored)
    for rows, candidates, then in taken:
        assert as_dictionary(rows, candidates) == then


@pytest.mark.parametrize(
    "keys", [COUNT, COUNT << 32, COUNT << 43 | 12345], ids=["consecutive", "high", "top"]
)
def test_regular_keys_each_get_a_slot_within_the_stated_memory(keys):
    table = make_table()
    train_on(table, keys)
    slots, missing = table.find(keys)
    assert not len(missing) and np.bincount(slots).max() == 1
    assert len(table.find(~keys)[1]) == len(keys)
    assert table.nbytes / len(keys) - 8 <= memory.KEY_BYTES - 5  # The store adds a last step and a mark.


def test_an_endless_stream_with_expire_reuses_its_slots():
    table, sizes = make_table(expire=20), []
    for step in range(600):
        train_on(table, np.arange(500) + 500 * step)
        sizes.append(table.slots)
    assert table.counts.rows == 10_000
    assert sizes[-1] == sizes[300] <= 12_000


def test_a_snapshot_of_changes_has_the_keys_looked_up_and_the_slots_named():
    table = make_table()
    train_on(table, [10, 11, 12])
    train_on(table, [12, 13])
    assert table.snapshot().read(since=2, changed=table.find(np.array([10]))[0])["key"].tolist() == [
        10,
        12,
        13,
    ]


@pytest.mark.parametrize("servers", [0, 1, 3])
def test_keys_are_partitioned_and_counted_beside_numbered_ids(servers):
    model = ModelSpec("m", (ARRAY, ARRAY), (), (), frozenset({0, 1}), keyed={1: Keyed()})
    layout, rng = lay_out(model, servers), np.random.default_rng(0)
    keys, unread = rng.choice(KEYS, 200), rng.random(203) < 0.2
    ids = IdPartitioner(layout, [(0, 3), (1, 200)]).partition(np.array([4, -1, 2, *keys]), unread)
    parts = [part for part in ids.parts if part.param == 1]
    buffer = np.concatenate([part.ids for part in parts])
    counts = ids.occurrences[1][: len(buffer)]
    read = keys[~unread[3:]]
    assert ids.capacities == {0: 3, 1: 200} and ids.parts[0].ids.tolist() == [2, 4]
    np.testing.assert_array_equal(buffer[ids.positions[3:][~unread[3:]]], read)
    assert sorted(zip(buffer, counts, strict=True)) == list(
        zip(*np.unique(read, return_counts=True), strict=True)
    )
    assert all((shard_of(part.ids, len(parts)) == part.shard).all() for part in parts)


def test_sums_of_gradients_add_up_rows_and_counts_by_key():
    model = ModelSpec("m", (ARRAY,), (), (), frozenset({0}), keyed={0: Keyed()})

    def gradient(keys, counts):
        return {0: Rows(np.array(keys), np.ones((len(keys), 2), np.float32), 20, np.array(counts, np.uint32))}

    terms = [(0.5, gradient([-1, 2**40], [1, 2])), (2.0, gradient([0, -1], [4, 8]))]
    total = weighted_sum(terms, lay_out(model, 0).partitions[0], Scratch())[0]
    found = zip(total.ids.tolist(), total.values[:, 1].tolist(), total.counts.tolist(), strict=True)
    assert sorted(found) == [(-1, 2.5, 9), (0, 2.0, 4), (2**40, 0.5, 2)]


def test_start_values_never_change():
    values = start_values(SPEC, np.array([0, -1]), (3,), np.float32)
    assert values.view(np.uint32).tolist() == [
        [3188993102, 1046473622, 1060376757],
        [1059391073, 3208115245, 3207716190],
    ]


def test_start_values_are_independent_normal_draws():
    spec = KeyedSpec(1, None, 3, 7, "['t']", 2.0, 0.5)
    values = start_values(spec, COUNT[:50_000] << 32, (5,), np.float64)
    standard = (values - 2) / 0.5
    np.testing.assert_allclose(
        [standard.mean(), standard.std(), (standard**4).mean() / 3], [0, 1, 1], atol=0.02
    )
    shifted = np.hstack([standard[1:], standard[:-1]])
    np.testing.assert_allclose(np.corrcoef(shifted.T), np.eye(10), atol=0.02)
    np.testing.assert_array_equal(
        start_values(spec, np.array([3, 9 << 32]), (5,), np.float64), [[0] * 5, values[9]]
    )


def test_the_memory_left_respects_a_control_group(tmp_path, monkeypatch):
    for folder, names, cache in [
        (tmp_path, ("max", "current"), ""),
        (tmp_path / "memory", ("limit_in_bytes", "usage_in_bytes"), "total_"),
    ]:
        folder.mkdir(exist_ok=True)
        for name, text in zip(
            (*names, "stat"), (900, 700, f"{cache}inactive_file 30\n{cache}active_file 4"), strict=True
        ):
            (folder / f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_bytes() == 234
