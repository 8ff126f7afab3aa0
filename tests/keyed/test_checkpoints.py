"""Keyed tables in checkpoints: resuming, reading, exporting and starting warm."""

import re

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import splitstep as ss
from splitstep._checkpoint import MismatchError, open_checkpoint
from splitstep._cli import app
from splitstep.testing import assert_close
from tests.cluster.memory import run_cluster
from tests.compiling import own_compiling
from tests.jobs import QUICK_COMPILING, run_job
from tests.keyed.jax_model import init, look_up, loss_fn, make_trainer
from tests.keyed.reference import KEYS, Dictionary, batches

AGING = {"admit": 3, "expire": 6, "padding": -1}
ADAM = optax.adamw(0.05)
BATCHES = batches(24, examples=3)


def values_of(trainer):
    return jax.device_get((trainer.params(), trainer.opt_state(), trainer.apply(look_up, KEYS)))


def assert_same_bits(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """An incremental checkpoint, its step, and the run's values at each step."""
    root, values = tmp_path_factory.mktemp("keyed"), {}
    checkpoint = ss.Checkpoint(root, every=2, keep=20, incremental=True)
    with own_compiling(), make_trainer(ADAM, AGING, checkpoint=checkpoint) as trainer:
        for batch in BATCHES:
            trainer.step(batch)
            values[trainer.step_count] = values_of(trainer)
    links = {step: len(open_checkpoint(root / f"step-{step:09}").chain.links) for step in range(10, 21, 2)}
    step = max(links, key=links.get)
    assert links[step] > 1
    return root / f"step-{step:09}", step, values


@pytest.mark.parametrize("servers", [0, 3])
@pytest.mark.optimized
def test_a_job_resumes_in_any_layout_with_the_same_bits(run, servers, tmp_path):
    path, step, values = run

    def script(path, stop):
        with make_trainer(ADAM, AGING, seed=5) as trainer:
            trainer.restore(path)
            trainer.fit(BATCHES[trainer.step_count : stop])
            trainer.save(tmp_path / str(stop))
            assert_same_bits(values_of(trainer), values[stop])

    run_cluster(lambda _: script(path, step + 2), 1, servers)
    run_cluster(lambda _: script(tmp_path / str(step + 2), 24), 1, 2)


def test_a_save_behind_the_training_holds_its_own_step(run, tmp_path):
    checkpoint = ss.Checkpoint(tmp_path, every=1, keep=30, background=True, incremental=True)
    with make_trainer(ADAM, AGING, checkpoint=checkpoint) as trainer:
        trainer.fit(BATCHES)
    folders = list(tmp_path.glob("step-*"))
    assert len(folders) > 1
    for folder in folders:
        assert_same_bits(ss.load(folder)["['table']"], run[2][int(folder.name[5:])][0]["table"])


def test_load_and_the_reader_give_what_the_trainer_had(run):
    path, step, values = run
    params, opt_state, rows = values[step]
    like = jax.eval_shape(init, jax.random.key(0))
    assert_same_bits(ss.load(path)["['table']"], params["table"])
    assert_same_bits(ss.load(path, like=like), params)
    assert_same_bits(ss.load(path, like=opt_state, part="opt_state"), opt_state)
    reader = ss.Reader(path, like=like)
    assert_same_bits(reader.rows("table", KEYS.view(np.uint64)), rows)
    assert_same_bits(reader.apply(lambda params, keys: (look_up(params, keys), keys), KEYS), (rows, KEYS))


def test_inspect_and_export_know_keys(run, tmp_path):
    path, step, values = run
    expected = Dictionary(**AGING)
    for batch in BATCHES[:step]:
        expected.train_on(batch["keys"])
    listing = CliRunner().invoke(app, ["inspect", str(path)]).output
    assert (
        "is keyed: {rows} rows, {candidates} candidates; admit=3, expire=6".format(**expected.figures)
        in listing
    )
    assert re.search(rf"float32\[keys, 3\] +{12 * len(expected.stored)} bytes", listing)
    assert "All checksums match" in listing
    assert CliRunner().invoke(app, ["export", str(path), str(tmp_path / "file")]).exit_code == 0
    tensors = load_file(tmp_path / "file")
    assert_same_bits(
        ss.KeyedRows(tensors["['table'].keys"], tensors["['table'].values"]), values[step][0]["table"]
    )


def test_a_table_with_no_keys_is_saved_and_read(tmp_path):
    trainer = make_trainer(ADAM)
    trainer.save(tmp_path / "empty")
    rows = trainer.apply(look_up, KEYS)
    trainer.step(BATCHES[0])
    trainer.restore(tmp_path / "empty")
    assert_same_bits(trainer.params()["table"], ss.load(tmp_path / "empty")["['table']"])
    assert_same_bits(ss.Reader(tmp_path / "empty").rows("table", KEYS), np.asarray(rows))
    assert CliRunner().invoke(app, ["export", str(tmp_path / "empty"), str(tmp_path / "file")]).exit_code == 0
    assert load_file(tmp_path / "file")["['table'].values"].shape == (0, 3)


def test_new_settings_apply_from_the_restore_on(run):
    path, step, values = run
    for expire, kept in (1, np.unique(BATCHES[step - 1]["keys"])), (None, KEYS):
        trainer = make_trainer(ADAM, {"expire": expire})
        trainer.restore(path)
        assert_same_bits(trainer.params()["table"].keys, np.intersect1d(values[step][0]["table"].keys, kept))


def test_a_warm_start_keeps_counts_and_ages(run):
    path, step, values = run

    def script(_):
        with make_trainer(ADAM, AGING, start_from=ss.WarmStart(path, opt_state=True)) as trainer:
            trainer.fit(BATCHES[step:])
            assert trainer.step_count == 24 - step
            ours, theirs = trainer.params()["table"], values[24][0]["table"]
        np.testing.assert_array_equal(ours.keys, theirs.keys)
        assert_close(ours.values, theirs.values)

    run_cluster(script, 1, 2)


def test_a_numbered_table_starts_a_keyed_one_but_not_the_reverse(run, tmp_path, capsys):
    numbered = ss.Trainer(loss_fn, ADAM, init, seed=3)
    numbered.save(tmp_path / "numbered")

    def script(_):
        with make_trainer(optax.adagrad(1), {"padding": 2}, start_from=tmp_path / "numbered") as trainer:
            return trainer.params()["table"], trainer.opt_state()[0].sum_of_squares["table"].values

    ((table, accumulators),) = run_cluster(script, 1, 2)
    assert_same_bits(
        table, ss.KeyedRows(np.delete(np.arange(8), 2), np.delete(numbered.params()["table"], 2, 0))
    )
    assert (accumulators == np.float32(0.1)).all() and "its 8 rows as keys from 0" in capsys.readouterr().out
    with pytest.raises(MismatchError, match=r"float32\[keys, 3\] in the checkpoint"):
        ss.Trainer(loss_fn, ADAM, init, start_from=run[0])
    with pytest.raises(MismatchError, match=r"float32\[keys, 3\] in the checkpoint"):
        numbered.restore(run[0])


FILLS_A_SERVER = """
import sys
import numpy as np, optax, splitstep as ss
from tests.keyed.limits import leave_200_mib

table = {"user": np.ones((2, 1024), np.float32)}
options = {"keyed": ["user"], "checkpoint": ss.Checkpoint(sys.argv[1], every=2, keep=1)}
with ss.Trainer(lambda params, keys: params["user"][keys].sum(), optax.sgd(1), table, **options) as trainer:
    for step in range(100):
        trainer.step((np.arange(4096) + 4096 * step) << 32)
        if step == 2:
            trainer._engine.shards.run({0: leave_200_mib})
"""


@pytest.mark.processes
def test_a_server_that_cannot_grow_ends_the_job_and_leaves_a_good_checkpoint(tmp_path):
    result = run_job(
        FILLS_A_SERVER, "--servers", 1, args=[tmp_path / "run"], check=False, env=QUICK_COMPILING
    )
    assert result.code and re.search(r"(?s)server-0.*\['user'\] cannot grow.*admit.*expire", result.output)
    keys, values = ss.load(tmp_path / "run")["['user']"]
    np.testing.assert_array_equal(keys, np.arange(4096 * ss.Reader(tmp_path / "run").step_count) << 32)
    assert len(keys) and not values.any()
