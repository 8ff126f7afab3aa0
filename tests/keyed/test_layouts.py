"""Keyed tables on several trainers and servers."""

import io

import numpy as np
import optax
import pytest
from rich.console import Console

import splitstep as ss
from splitstep._cli.figures import Figures
from splitstep._cli.live_view import render
from splitstep._spec.keyed import shard_of
from tests.cluster.memory import run_cluster
from tests.keyed.jax_model import compare, look_up, make_trainer
from tests.keyed.reference import KEYS, Dictionary, batches

AGING = {"admit": 3, "expire": 4, "padding": -1}
ADAM = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.05))


@pytest.mark.parametrize(("strategy", "servers"), [(ss.AllReduce(), 0), (ss.Servers(), 3), (ss.Hybrid(), 2)])
def test_every_layout_follows_the_plain_loop(strategy, servers):
    run_cluster(lambda _: compare(ADAM, AGING, batches(20), strategy=strategy), 2, servers, seed=servers)


def test_stale_pushes_are_counted_and_evaluate_keeps_keys():
    expected = Dictionary(admit=4)
    for batch in batches(10):
        expected.train_on(batch["keys"])

    def script(job):
        strategy = ss.Servers(staleness=2, delay_compensation=0.1)
        with make_trainer(optax.sgd(0.1), {"admit": 4}, strategy=strategy) as trainer:
            trainer.fit(map(job.shard, batches(10)))
            keys, rows = trainer.evaluate(
                lambda params, keys: (keys, look_up(params, keys)), [job.shard(KEYS)]
            )
            stored, stats = trainer.params()["table"], trainer.stats()
        np.testing.assert_array_equal(keys, KEYS, strict=True)
        np.testing.assert_array_equal(rows[~expected.lacks()], stored.values)
        assert stored.keys.tolist() == expected.stored and stats["keyed"] == {"['table']": expected.figures}
        held = [server["keyed"]["['table']"]["rows"] for server in stats["servers"]]
        assert held == np.bincount(shard_of(stored.keys, 2)).tolist()

    run_cluster(script, 2, 2, seed=1)


def test_the_live_view_adds_up_servers_and_counts_replicas_once():
    figures, counts = Figures(), {"rows": 1500, "candidates": 0, "admissions": 1507, "expiries": 7}
    for index in range(2):
        progress = {"step": 1, "loss": 0.5, "examples_per_second": 1, "keyed": {"[bold]\x1b": counts}}
        figures.update(f"trainer-{index}", progress)
        figures.update(f"server-{index}", {"busy": 0.5, "memory_bytes": 1, "keyed": {"['user']": counts}})
    console = Console(file=io.StringIO(), width=100)
    console.print(render(figures, console))
    assert [line.split() for line in console.file.getvalue().splitlines()[-2:]] == [
        ["['user']", "3,000", "0", "3,014", "14"],
        [r"'[bold]\x1b'", "1,500", "0", "1,507", "7"],
    ]
    assert figures.line().endswith("keyed tables: 4,500 rows, 0 candidates, 4,521 admissions, 21 expiries")
