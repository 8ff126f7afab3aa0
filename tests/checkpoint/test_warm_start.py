"""`start_from`: a new model that begins with another's values."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep import _checkpoint as ck
from splitstep._checkpoint.matching import match
from splitstep._spec.arrays import ArraySpec
from splitstep.testing import assert_close
from tests.checkpoint import model
from tests.checkpoint.model import ROWS, WIDTH, ids_of
from tests.cluster.memory import run_cluster

STEPS, MORE = 5, 401
ADAM = optax.chain(optax.clip_by_global_norm(1.0), model.OPTIMIZERS["adam"])
STATE = {"mean": jnp.zeros(()), "seen": jnp.zeros((), int)}
RENAME = {"table": "embed/user"}


def init(key):
    user, tag = jax.random.normal(key, (ROWS + MORE, WIDTH)), jax.random.uniform(key, (10, WIDTH))
    return {"embed": {"user": user, "tag": tag}, "w": jnp.full(WIDTH, 2.0)}


def loss_fn(params, state, ids):
    rows = params["embed"]["user"][ids] + params["embed"]["tag"][ids % 10]
    return ((rows @ params["w"] + state["mean"]) ** 2).mean(), state


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    """An incremental series, saved by two servers, and its values."""
    root = tmp_path_factory.mktemp("monday")

    def script(job):
        with model.make("adam", checkpoint=ss.Checkpoint(root, 2, incremental=True)) as trainer:
            model.train(trainer, STEPS)
            return model.everything(trainer)

    return root, run_cluster(script, 1, 2)[0]


def overlaid(new, old):
    user = new["embed"]["user"].at[:ROWS].set(old["table"])
    return {"embed": new["embed"] | {"user": user}, "w": old["w"]}


def start_params(saved):
    return overlaid(jax.jit(init)(jax.random.key(1)), saved["params"])


def plain_step(optimizer, params, opt_state, state):
    @jax.jit
    def step(params, opt_state):
        gradients = jax.grad(lambda params: loss_fn(params, state, ids_of(0))[0])(params)
        return optax.apply_updates(params, optimizer.update(gradients, opt_state, params)[0])

    return step(params, opt_state)


@pytest.mark.parametrize(
    ("trainers", "servers", "strategy"), [(1, 0, None), (2, 3, ss.Hybrid()), (1, 2, ss.Geo(every=1))]
)
def test_more_rows_a_new_table_and_a_new_name(monday, capsys, trainers, servers, strategy):
    root, saved = monday
    params, state = start_params(saved), STATE | saved["state"]
    fresh, old = ADAM.init(params), saved["opt_state"][0]
    kept = optax.tree.set(fresh, mu=overlaid(fresh[1][0].mu, old.mu), nu=overlaid(fresh[1][0].nu, old.nu))
    kept = kept[0], (kept[1][0]._replace(count=old.count), *kept[1][1:])

    def script(job):
        for keep, opt_state in (False, fresh), (True, kept):
            source = ss.WarmStart(root, RENAME, opt_state=keep)
            with ss.Trainer(
                loss_fn, ADAM, init, state=STATE, seed=1, strategy=strategy, start_from=source
            ) as trainer:
                assert (trainer.step_count, trainer.extra) == (0, {})
                found = trainer.params(), trainer.opt_state(), trainer.state()
                assert_close(found, (params, opt_state, state), rtol=0, atol=0)
                trainer.step(job.shard(ids_of(0)))
                assert_close(trainer.params(), plain_step(ADAM, params, opt_state, state))

    run_cluster(script, trainers, servers)
    assert capsys.readouterr().out.splitlines()[5:] == [
        f"Starting from step 5 of {root}/step-000000005",
        "  kept: params['w'], state['mean']",
        "  kept: params['embed']['user'] (was params['table'], the first 4,000 of 4,401 rows)",
        "  new: params['embed']['tag'], state['seen']",
        "  optimizer state: kept 5 of 8 arrays",
    ]


def test_an_optimizer_that_starts_from_the_params_gets_the_warm_ones(monday):
    root, saved = monday
    optimizer = optax.contrib.schedule_free_sgd(0.1)

    def script(job):
        source = ss.WarmStart(root, RENAME)
        with ss.Trainer(loss_fn, optimizer, init, state=STATE, seed=1, start_from=source) as trainer:
            assert_close(trainer.opt_state().z, start_params(saved), rtol=0, atol=0)

    run_cluster(script, 1, 2)


def test_resuming_comes_first_and_a_failed_restore_keeps_the_warm_values(monday, tmp_path, capsys):
    root, saved = monday
    with model.make(checkpoint=ss.Checkpoint(tmp_path), start_from=root) as trainer:
        with pytest.raises(ValueError, match="start_from=PATH"):
            trainer.restore(root)
        assert_close(trainer.params(), saved["params"], rtol=0, atol=0)
        model.train(trainer, 1)
    assert "kept: params['table'], params['w'], state['mean']" in capsys.readouterr().out
    with model.make(checkpoint=ss.Checkpoint(tmp_path), start_from=tmp_path / "gone") as resumed:
        assert_close(model.everything(resumed), model.everything(trainer), rtol=0, atol=0)
    assert (resumed.step_count, capsys.readouterr().out) == (1, "")


def test_floats_are_converted_and_skipped_leaves_start_anew(monday):
    root, saved = monday
    start = {"table": np.zeros((ROWS, WIDTH), jnp.bfloat16), "w": np.zeros(3, np.float32)}
    source = ss.WarmStart(root, skip=["w*"])
    with ss.Trainer(lambda p, ids: p["w"].sum(), optax.sgd(1), start, start_from=source) as trainer:
        expected = start | {"table": saved["params"]["table"].astype(jnp.bfloat16)}
        assert_close(trainer.params(), jax.tree.map(jnp.asarray, expected), rtol=0, atol=0)
    assert not start["table"].any()


def specs(shapes, part="params", dtype="float32"):
    return {(part, path): ArraySpec(path, shape, np.dtype(dtype)) for path, shape in shapes.items()}


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        (
            specs({"['table']": (ROWS - 1, WIDTH)}),
            {},
            r"is float32\[4000, 20\] .* float32\[3999, 20\] in the model",
        ),
        (specs({"['table']": (ROWS, 9)}), {}, "may only gain rows.*skip="),
        (specs({"['w']": (WIDTH, 1)}), {}, "may only gain rows"),
        (specs({"['w']": (WIDTH,)}, dtype="int32"), {}, r"and int32\[20\] in the model"),
        (specs({"['v']": (WIDTH,)}), {}, r"Nothing .* It has params\['table'\], .* has params\['v'\]"),
        (specs({"['w']": (WIDTH,)}), {"skip": ["*"]}, "Nothing in the checkpoint"),
        (specs({"['w']": (WIDTH,)}), {"skip": ["v"]}, "skip lists 'v', which matches no leaf of the model"),
        (specs({"['v']": (WIDTH,)}), {"rename": {"*": "v"}}, "matches no saved leaf"),
        (specs({"['v']": (WIDTH,)}), {"rename": {"w": "u"}}, "matches no leaf of the model"),
        (specs({"['v']": (WIDTH,)}), {"rename": {"w": "v", "table": "v"}}, "to two saved leaves"),
    ],
)
def test_what_does_not_fit_is_named(monday, arrays, options, words):
    with pytest.raises(ValueError, match=words):
        match(ck.open_checkpoint(monday[0]), arrays, ss.WarmStart(monday[0], **options))


def test_a_leaf_that_was_renamed_is_not_also_read_under_its_old_name(monday):
    arrays = specs({"['w']": (WIDTH,)}) | specs({"['v']": (WIDTH,)}, "state")
    found = match(ck.open_checkpoint(monday[0]), arrays, ss.WarmStart(monday[0], {"w": "v"}))
    assert {name: entry.name for name, entry in found.sources.items()} == {("state", "['v']"): "params['w']"}


def test_bad_arguments_are_named(tmp_path):
    for option in {"skip": "head"}, {"rename": ["a"]}, {"opt_state": "yes"}:
        with pytest.raises(TypeError, match=f"{next(iter(option))} must be"):
            ss.WarmStart(tmp_path, **option)
    with pytest.raises(TypeError, match="start_from must be a path or a WarmStart"):
        model.make(start_from=ss.Checkpoint(tmp_path))
    with pytest.raises(FileNotFoundError, match="There is no checkpoint"):
        model.make(start_from=tmp_path)
