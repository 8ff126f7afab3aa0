"""Every release opens `format-1` and `format-1-series`. If these fail, fix the reader, not the folders."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep.testing import assert_close
from tests.checkpoint import format_1, released
from tests.checkpoint.format_1 import ROWS, SEED, STEPS, WIDTH
from tests.checkpoint.helpers import assert_same_bits, steps_in
from tests.cluster.memory import run_cluster

FOLDER = Path(__file__).with_name("format-1")
SERIES = FOLDER.with_name("format-1-series")
DIGESTS = json.loads((SERIES / "digests.json").read_text())
EXTRA = {"file": "données", "best": [0.5, None]}


def expected():
    total = np.zeros((ROWS, WIDTH))
    total[:STEPS], total[-1] = 1, STEPS
    table = np.arange(ROWS * WIDTH).reshape(ROWS, WIDTH) % 61 - total
    return {
        "params": {
            "['table']": table.astype(jnp.bfloat16),
            "['shift']": np.float32(0.5 - 2 * STEPS),
            "['sizes']": np.int32([0, 1, 2]),
        },
        "state": {
            "['seen']": np.int32(STEPS),
            "['mean']": np.float32([0.25 * STEPS] * 2),
            "['key']": np.uint32([0, 5]),
        },
        "opt_state": {"['count']": np.int32(STEPS), "['total']": total.astype(jnp.bfloat16)},
    }


def test_all_of_it_is_read():
    saved = ck.open_checkpoint(FOLDER)
    saved.verify()
    manifest = saved.manifest
    assert (manifest.step_count, manifest.seed, manifest.trainer_steps) == (STEPS, SEED, (STEPS, STEPS))
    assert manifest.extra == (EXTRA | {"trainer": 0}, EXTRA | {"trainer": 1})
    assert {entry.stripes for entry in manifest.entries} == {1, 2}
    for part, arrays in expected().items():
        assert_same_bits(ss.load(FOLDER, part=part), arrays)


@pytest.mark.filterwarnings("ignore:Every step updates all the rows")
def test_a_trainer_goes_on_from_it():
    with format_1.make_trainer() as trainer:
        trainer.restore(FOLDER)
        assert (trainer.step_count, trainer.extra) == (STEPS, EXTRA | {"trainer": 0})
        assert trainer.state()["key"] == jax.random.key(5, impl="threefry2x32")
        params = expected()["params"]
        loss = params["['table']"][-1].astype(np.float32).sum() + params["['shift']"]
        assert trainer.step(np.array([ROWS - 1])) == loss
        assert trainer.opt_state()["count"] == trainer.state()["seen"] == STEPS + 1


def test_its_key_is_loaded_as_a_key():
    state = format_1.first_state(None)
    for like in (state, jax.eval_shape(format_1.first_state, None)):
        assert ss.load(FOLDER, like=like, part="state")["key"] == state["key"]


def test_the_series_of_the_release_is_read_whole():
    ck.open_checkpoint(SERIES).verify()
    for part, digests in DIGESTS.items():
        assert {path: released.digest(array) for path, array in ss.load(SERIES, part=part).items()} == digests
    rows = ss.Reader(SERIES).rows("table", np.arange(released.ROWS))
    assert released.digest(rows) == DIGESTS["params"]["['table']"]
    with released.make_trainer(start_from=SERIES) as trainer:
        assert released.digests(trainer)["params"] == DIGESTS["params"]


@pytest.mark.parametrize("servers", [0, 3])
def test_a_job_that_the_release_began_goes_on_in_the_same_series(tmp_path, servers):
    root, last = shutil.copytree(SERIES, tmp_path / "run"), released.STEPS + 3

    def script(job):
        checkpoint = ss.Checkpoint(root, 1, keep=1, incremental=True)
        with released.make_trainer(checkpoint=checkpoint) as trainer:
            assert (trainer.step_count, trainer.extra) == (released.STEPS, {"next": released.STEPS})
            assert released.digests(trainer) == DIGESTS
            first = trainer.params(), trainer.opt_state()
            trainer.fit(map(released.ids_of, range(released.STEPS, last)))
        return first

    ((params, opt_state),) = run_cluster(script, 1, servers)
    gradient = jax.jit(jax.grad(lambda params, ids: released.loss_fn(params, 0, ids)[0]))
    for ids in map(released.ids_of, range(released.STEPS, last)):
        updates, opt_state = jax.jit(released.OPTIMIZER.update)(gradient(params, ids), opt_state)
        params = optax.apply_updates(params, updates)
    assert_close(ss.load(root, like=params), params)
    assert steps_in(root) == list(range(released.STEPS + 1, last + 1))
