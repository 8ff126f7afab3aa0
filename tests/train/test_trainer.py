"""A Trainer in one process."""

import dataclasses
import gc
import logging
import signal
import time
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import splitstep as ss
from splitstep._cluster.context import current_context
from splitstep._cluster.stubs import GRACE_SECONDS
from splitstep._jax.rule import OptaxRule
from splitstep.testing import assert_close, default_dtype
from tests.cluster.memory import run_cluster
from tests.jobs import HALF_WRITTEN
from tests.train.plain import ROWS, Plain, batch_of, init, lookup, loss_fn, predict, small, staircase


@pytest.fixture(scope="class", params=[0, pytest.param(2, marks=pytest.mark.processes)])
def shared_servers(request):
    with ss.local(servers=request.param):
        yield


@pytest.mark.usefixtures("shared_servers")
class TestWithAndWithoutServers:
    @pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
    def test_params_keep_their_dtype_and_follow_the_plain_loop(self, dtype):
        def start(key):
            return init(key, dtype)

        with default_dtype("float64" if dtype == "float64" else "float32"):
            plain = Plain(optax.adagrad(0.01, eps=1e-4), start=start)
            with ss.Trainer(loss_fn, optax.adagrad(0.01, eps=1e-4), start) as trainer:
                for step in range(3):
                    batch = batch_of(step)
                    batch["y"] = batch["y"].astype(jnp.dtype(dtype))
                    assert_close(trainer.step(batch), plain.step(batch))
                assert_close((trainer.params(), trainer.opt_state()), (plain.params, plain.opt_state))

    def test_a_server_reports_its_compiling_and_then_does_none(self):
        with ss.Trainer(loss_fn, optax.adam(0.1), init) as trainer:
            shares = []
            for step in range(4):
                trainer.params()  # It waits for the update.
                shares.append([server["compiling"] for server in trainer.stats()["servers"]])
                trainer.step(batch_of(step))
        assert all(shares[1]) and not any(shares[2] + shares[3])


def test_the_model_can_be_read_before_any_step_and_after_closing():
    plain, batch = Plain(staircase(), seed=7), batch_of(0)
    with ss.Trainer(loss_fn, staircase(), init, seed=7) as trainer:
        trainer.join()
        assert trainer.state() is None
        assert_close(trainer.apply(predict, batch), predict(plain.params, batch))
        trainer.step(batch)
    plain.step(batch)
    assert_close(trainer.params(), plain.params)
    with pytest.raises(RuntimeError, match=r"closed: call step\(\) before close"):
        trainer.step(batch)


def test_what_was_read_never_changes():
    with ss.Trainer(loss_fn, staircase(), init) as trainer:
        trainer.step(batch_of(0))
        read = [trainer.params(), trainer.opt_state(), trainer.apply(lambda params, _: params, batch_of(0))]
        copies = jax.tree.map(np.array, read)
        trainer.fit(map(batch_of, range(3)))
    assert_close(read, copies, rtol=0, atol=0)


def test_given_params_are_not_written_to():
    given = {"table": np.ones((10, 2), np.float32), "scale": jnp.ones(())}
    with ss.Trainer(lambda p, ids: lookup(p, ids) * p["scale"], optax.sgd(0.1), given) as trainer:
        trainer.fit([np.array([1])] * 2)
    assert_close(given, {"table": np.ones((10, 2), np.float32), "scale": np.float32(1)})


def test_numbers_are_traced_and_bools_strings_and_none_are_static():
    traces = []

    def loss(params, ids, scale, options):
        traces.append(options)
        return scale * lookup(params, ids) * (2 if options["double"] else 1)

    with small(optax.sgd(0.0), loss) as trainer:
        losses = [
            float(trainer.step(np.array([0]), scale, {"double": double, "name": "a", "none": None}))
            for scale, double in [(1.0, False), (3.0, False), (3.0, True)]
        ]
    assert losses == [2, 6, 12]
    assert traces == [{"double": double, "name": "a", "none": None} for double in (False, True)]


def test_few_programs_are_compiled_however_the_count_of_distinct_ids_varies(caplog):
    trainer = ss.Trainer(lookup, optax.adagrad(0.1), lambda key: {"table": jnp.ones((5000, 32))})
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for distinct in range(1, 4096, 41):
            trainer.step(np.arange(4096, dtype=np.int32) % distinct)
    compiled = [record.message for record in caplog.records if record.message.startswith("Compiling")]
    assert len(compiled) == 2  # The ids and the gradient.


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        (np.array([3, 10]), IndexError, r"id 10 is past the end of params\['table'\], which has 10 rows"),
        (np.array([2**32 + 3]), IndexError, r"id 4294967299 for params\['table'\] does not fit in 32 bits"),
        ((np.zeros(5), np.zeros(1)), ValueError, r"batch\[0\] has 5 and batch\[1\] has 1"),
        ({"ids": [1, 2]}, ValueError, r"batch\['ids'\]\[0\], of type int, has no leading axis"),
        (np.array(["a"]), TypeError, "batch has dtype <U1"),
        ({}, ValueError, "holds no array"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(batch, error, message):
    with small() as trainer:
        with pytest.raises(error, match=message):
            trainer.step(batch)
        assert trainer.step(np.array([3, -7])) == 4  # Both are row 3.
        assert trainer.step_count == 1
        assert trainer.params()["table"][:, 0].tolist() == [1, 1, 1, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"combine": "max"}, ValueError, "combine must be 'mean' or 'sum'"),
        ({"combine": "sum", "weight": len}, ValueError, "takes no weight"),
        ({"weight": 3}, TypeError, "weight must be a function"),
        ({"timeout": 0}, ValueError, "timeout must be a positive number"),
        ({"seed": 0.5}, TypeError, "seed must be an int"),
        ({"strategy": ss.Servers}, TypeError, "strategy must be"),
        ({"checkpoint": "folder"}, TypeError, "checkpoint must be a Checkpoint"),
        ({"lazy": ["tabel"]}, ValueError, "'tabel', which matches no param. The nearest are 'table'"),
        ({"lazy": "['table']"}, TypeError, "lazy must be True, False or a list"),
        ({"weight": lambda ids: -1}, ValueError, r"weight\(batch\) must be one finite number"),
        ({"weight": lambda ids: ids}, ValueError, r"weight\(batch\) must be one finite number"),
        ({"has_aux": True}, TypeError, r"must return \(loss, aux\)"),
        ({"loss": lambda params, ids: params["table"][ids]}, TypeError, "must return a scalar"),
        ({"loss": lambda p, state, ids: (lookup(p, ids), ids), "state": 0.0}, TypeError, r"had shape \(\)"),
        ({"loss": lambda p, ids: p["table"].sum(), "lazy": ["['table']"]}, ValueError, "which is no table"),
        ({"optimizer": optax.lbfgs()}, ValueError, "L-BFGS"),
        ({"optimizer": optax.contrib.reduce_on_plateau()}, ValueError, "needs value: pass step"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message), small(**options) as trainer:
        trainer.step(np.array([1, 2]))


def test_a_swept_table_warns_once_and_a_lazy_one_does_not():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", HALF_WRITTEN)
        for lazy in (False, True):
            with small(optax.lion(0.1), lazy=lazy) as trainer:
                trainer.step(np.array([1]))
                trainer.step(np.array([1, 2]))
    (warning,) = caught
    assert "lazy=True" in str(warning.message) and "params['table']" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("between", ["nothing", "a restore", "its trainer joining"])
def test_a_lazy_table_that_a_step_leaves_out_stays_put(between, tmp_path):
    def make():
        start = {"a": np.ones((4, 2)), "b": np.ones((4, 2))}
        return ss.Trainer(
            lambda params, ids, name: params[name][ids].sum(), optax.adam(0.1), start, lazy=True
        )

    def table_a(trainer):
        return trainer.params()["a"], trainer.opt_state()[0].mu["a"]

    def script(job):
        trainer = make()
        trainer.step(np.array([job.index]), "ab"[job.index])
        before = table_a(trainer)
        if between == "a restore":
            trainer.save(tmp_path / "saved")
            trainer = make()
            trainer.restore(tmp_path / "saved")
        job.all_gather(None)
        if job.index == job.trainers - 1:
            trainer.step(np.array([1]), "b")
        trainer.join()
        assert_close(table_a(trainer), before, rtol=0, atol=0)

    run_cluster(script, *[(1, 0), (2, 1)][between == "its trainer joining"])


def test_many_rows_of_several_tables_are_moved_in_shares():
    rng = np.random.default_rng(0)
    tables = [rng.normal(size=(rows, 2)).astype(np.float32) for rows in (9000, 5, 7000)]
    ids = rng.permutation(9000)[:8000]
    with ss.Trainer(lambda p, ids: sum(t[ids % len(t)].sum() for t in p), optax.sgd(1.0), tables) as trainer:
        trainer.step(ids)
        counts = [np.bincount(ids % len(table), minlength=len(table))[:, None] for table in tables]
        assert_close(
            trainer.params(), [(t - c).astype(np.float32) for t, c in zip(tables, counts, strict=True)]
        )


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_keys_depend_only_on_seed_step_and_trainer_and_their_draws_differ(generator):
    def draws(job, seed, size):
        found = []
        with jax.default_prng_impl(generator), small(seed=seed) as trainer:
            for _ in range(4):
                assert jax.random.key_impl(trainer.key()) == generator
                found.append(jax.random.bits(trainer.key(), (4,)).tobytes())
                trainer.step(np.arange(size) + job.index)
        return found

    runs = run_cluster(lambda job: [draws(job, 1, 1), draws(job, 1, 2), draws(job, 2, 1)], trainers=3)
    assert all(first == again for first, again, _ in runs)
    assert len({draw for first, _, other in runs for draw in first + other}) == 3 * 2 * 4


def test_the_first_loss_that_is_not_finite_is_warned_of():
    with small(loss=lambda params, x: (params["table"].sum() * x).mean()) as trainer:
        trainer.step(np.ones(1))
        with pytest.warns(UserWarning, match="The loss of step 2 is nan") as caught:
            trainer.fit([np.full(1, np.nan)] * 3)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("strategy", [ss.Servers(), ss.Servers(staleness=1), ss.Geo(every=1)], ids=str)
@pytest.mark.parametrize("sharded", [False, True])
def test_trainers_that_begin_with_the_same_batch_are_warned_once(strategy, sharded, recwarn):
    def script(job):
        with small(strategy=strategy) as trainer:
            trainer.fit([job.shard(np.arange(6)) if sharded else np.arange(6)] * 2)

    warnings.simplefilter("always")
    run_cluster(script, 3, 1)
    assert sum("began with the same batch" in str(warning.message) for warning in recwarn) == (not sharded)


@pytest.mark.parametrize("servers", [0, 1])
def test_params_given_as_init_are_freed_once_the_shards_have_them(servers):
    def script(job):
        table = np.ones((10, 2), np.float32)
        alive = weakref.ref(table)
        with ss.Trainer(lookup, optax.sgd(0.1), {"table": table}) as trainer:
            del table
            trainer.step(np.array([0]))
            gc.collect()
            return alive() is None

    assert run_cluster(script, 1, servers) == [True]


@pytest.mark.processes
def test_a_trainer_goes_on_while_another_local_block_is_open():
    with ss.local(servers=1), small() as outer:
        losses = [outer.step(np.array([0]))]
        with ss.local(servers=1), small() as inner:
            losses += [inner.step(np.array([0])), outer.step(np.array([0]))]
        assert [*losses, outer.step(np.array([0]))] == [2, 2, 0.5, 0.125]


def test_ctrl_c_in_an_update_lets_it_finish(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts ignoring it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    apply = OptaxRule.apply
    monkeypatch.setattr(OptaxRule, "apply", lambda *args: signal.raise_signal(signal.SIGINT) or apply(*args))
    with pytest.raises(KeyboardInterrupt), small() as trainer:
        trainer.step(np.array([0]))
    assert trainer.step_count == 1
    assert trainer.params()["table"][0, 0] == 0.5


def test_after_an_update_breaks_off_nothing_is_read_or_saved(monkeypatch, tmp_path):
    trainer = small()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(OptaxRule, "apply", lambda *args: 1 / 0)
        trainer.step(np.array([0]))
    for use in (trainer.params, lambda: trainer.save(tmp_path / "model")):
        with pytest.raises(RuntimeError, match="failed in the middle of an update, with ZeroDivisionError"):
            use()
    assert not list(tmp_path.iterdir())
    assert small().step(np.array([0])) == 2


def test_an_error_inside_a_dense_update_is_raised_by_the_next_call_at_the_latest(tmp_path):
    def refuse(_):
        raise ArithmeticError("in the optimizer")

    def update(grads, params):
        return {"table": jax.pure_callback(refuse, params["table"], grads["table"])}

    trainer = small(optax.stateless(update), lambda params, _: (params["table"] ** 2).sum())
    with pytest.raises(Exception, match="in the optimizer"):
        trainer.step(np.array([0]))
        trainer.step(np.array([0]))
    with pytest.raises(Exception, match="in the optimizer"):
        trainer.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_dropped_trainer_frees_its_tables_at_once():
    gc.disable()
    try:
        with small() as trainer:
            trainer.fit([np.array([0])] * 2)
            table = weakref.ref(trainer._engine.shards.local.store.array(0))
        del trainer
        assert table() is None
    finally:
        gc.enable()


@pytest.mark.processes
def test_stats_account_for_the_time_and_the_servers():
    with ss.local(servers=1), ss.Trainer(loss_fn, staircase(), init) as trainer:
        assert trainer.stats()["loss"] is None
        losses = trainer.fit(map(batch_of, range(3)))
        stats = trainer.stats()
    assert (stats["step"], stats["loss"]) == (3, losses[-1])
    assert stats["examples_per_second"] > 0
    assert set(stats["seconds"]) == {"compute", "waiting", "transfer", "compiling"}
    assert min(stats["seconds"].values()) > 0
    (server,) = stats["servers"]
    assert 0 <= server["busy"] <= 1 and server["memory_bytes"] > ROWS * 12 * 4
    with pytest.raises(RuntimeError, match=r"inside the `local\(\)` block"):
        trainer.params()


def set_timeout(trainer, seconds):
    """Shortens a Trainer's deadlines once it has compiled, which may take longer."""

    def on_server(shard):
        shard.spec = dataclasses.replace(shard.spec, timeout=seconds)

    trainer._engine.client.timeout = seconds
    for _, stub in trainer._engine.shards._stubs.every:
        stub.call(60, on_server)


def test_a_pause_between_steps_is_no_timeout():
    def script(job):
        with small() as trainer:
            trainer.fit([np.array([0])])
            set_timeout(trainer, 0.5)
            trainer.step(np.array([0]))
            time.sleep(0.5 + GRACE_SECONDS + 0.1)
            return trainer.step(np.array([0]))

    assert run_cluster(script, 1, 1) == [0.125]


@pytest.mark.processes
def test_a_late_server_is_named_and_not_the_one_that_waits_for_it():
    def stall():
        OptaxRule.apply = lambda *args: time.sleep(600)

    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1))
    with pytest.raises(TimeoutError, match="after 1 s waiting for server-1"), ss.local(servers=2):
        trainer = ss.Trainer(lookup, optimizer, {"table": np.ones((8192, 2), np.float32)})
        trainer.fit([np.arange(2)])
        set_timeout(trainer, 1)
        current_context().transport.agent.rpc_sync("server-1", stall)
        trainer.fit([np.arange(2)])


def test_large_arrays_are_read_and_written_in_pieces(monkeypatch):
    monkeypatch.setattr("splitstep._engine.shards.PIECE_BYTES", 5000)
    given = Plain(staircase()).params

    def script(job):
        with ss.Trainer(loss_fn, staircase(), given) as trainer:
            return trainer.params(), trainer.opt_state()

    assert_close(run_cluster(script, 1, 2), [(given, staircase().init(given))], rtol=0, atol=0)
