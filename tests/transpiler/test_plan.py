"""`transpile`, the layout and the plan."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import splitstep as ss
from splitstep._jax.transpiler.model import trace_model
from splitstep._spec.layout import SMALLEST_PARTITION, lay_out
from splitstep._tables.ids import IdPartitioner
from tests.train.plain import batch_of, init, loss_fn

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
shapes = st.lists(st.tuples(st.integers(1, 30_000), st.integers(1, 40)), min_size=1, max_size=5)


def layout_of(shapes, servers):
    return lay_out(
        trace_model(loss_fn, optax.sgd(1), lambda key: list(map(jnp.zeros, shapes)), False).spec, servers
    )


@seeded
@given(shapes, st.integers(1, 6))
def test_blocks_cover_each_row_once_and_none_is_too_small(shapes, servers):
    layout = layout_of(shapes, servers)
    for param, shape in enumerate(shapes):
        blocks = [layout.partitions[shard][param] for shard in layout.places[param]]
        rows = np.concatenate([np.arange(shape[0])[block.selector] for block in blocks])
        assert np.array_equal(np.sort(rows), np.arange(shape[0]))
        assert len(blocks) == 1 or min(np.prod(block.shape) for block in blocks) >= SMALLEST_PARTITION


@seeded
@given(shapes, st.integers(0, 4), st.integers(0, 2**32))
def test_every_id_finds_its_row_among_the_distinct_ones_selected(shapes, servers, seed):
    rng, layout = np.random.default_rng(seed), layout_of(shapes, servers)
    ids = [rng.integers(-1, rng.integers(rows) + 1, rng.integers(60)) for rows, _ in shapes]
    tables = [(param, len(some)) for param, some in enumerate(ids)]
    selection = IdPartitioner(layout, tables).partition(np.concatenate(ids))
    positions = np.split(selection.positions, np.cumsum([len(some) for some in ids])[:-1])
    for param, (some, places) in enumerate(zip(ids, positions, strict=True)):
        buffer = np.full(selection.counts[param], -5)
        for part in selection.parts:
            if part.param == param:
                buffer[part.span] = np.arange(shapes[param][0])[
                    layout.partitions[part.shard][param].selector
                ][part.ids]
        assert np.array_equal(np.sort(buffer), np.unique(some[some >= 0]))
        assert np.array_equal(buffer[places[some >= 0]], some[some >= 0])


def test_bytes_and_traffic_are_even_when_one_matrix_dwarfs_the_rest_and_ids_are_sorted_by_frequency():
    layout = layout_of([(1_000_000, 32), (300, 50), (50, 1), (9000, 4)], 4)
    ids = np.random.default_rng(0).zipf(1.1, 20_000) % 1_000_000
    rows = [len(part.ids) for part in IdPartitioner(layout, [(0, len(ids))]).partition(ids).parts]
    for shares in (rows, [sum(block.nbytes for block in blocks.values()) for blocks in layout.partitions]):
        assert len(shares) == 4 and max(shares) < 1.2 * min(shares)


def test_the_plan_says_what_is_where_and_why():
    plan = ss.transpile(loss_fn, optax.adam(0.1), init, batch_of(0), trainers=4, servers=2)
    lines = {line.split()[0]: line for line in str(plan).splitlines()}
    assert plan.tables == ["['bias']", "['table']"]
    for fact in (
        "float32[3001, 12]",
        " table ",
        "2 on servers 0, 1",
        "39 ids",
        "an update costs all its rows",
    ):
        assert fact in lines["['table']"]
    assert " dense " in lines["['hidden']"] and "1 on server" in lines["['shift']"]
    assert "server 1 holds" in lines["server"] and "4 calls to servers" in lines["traffic"]
    assert "3001" not in plan.trainer_program().partition("_gradient")[2].partition("let")[0]
    assert "loss_fn_update" in plan.server_program(1) and "sqrt" in plan.server_program(1)
    assert "init_start" in plan.startup_program(0)
    with pytest.raises(IndexError, match="no server 2"):
        plan.server_program(2)


def test_a_terabyte_is_planned_without_being_made():
    def start(key):
        return jax.random.normal(key, (2_000_000_000, 128))

    ids = jax.ShapeDtypeStruct((1024, 26), np.int32)
    plan = ss.transpile(
        lambda table, ids: table[ids].sum(), optax.sgd(0.1), start, ids, trainers=256, servers=16
    )
    assert "server 15 holds 64 GB" in str(plan) and "at most" in str(plan)
    assert "rows at a time" in plan.startup_program(15)


def test_a_table_of_too_many_rows_is_refused():
    with (
        pytest.raises(ValueError, match=r"params\[0\] has 2,147,483,648 rows, and the limit is"),
        jax.enable_x64(),
    ):
        ss.transpile(loss_fn, optax.sgd(0.1), lambda key: [jnp.zeros((2**31, 4))], batch_of(0))


@pytest.mark.parametrize(
    ("strategy", "fact"),
    [
        (ss.AllReduce(), "of rows to every trainer"),
        (ss.Hybrid(), "all-reduced"),
        (ss.Geo(5), "every 5 steps"),
    ],
)
def test_each_strategy_states_its_traffic(strategy, fact):
    plan = ss.transpile(loss_fn, optax.sgd(0.1), init, batch_of(0), trainers=2, servers=1, strategy=strategy)
    assert fact in str(plan)


def test_a_strategy_that_needs_servers_says_so():
    with pytest.raises(ValueError, match="needs servers, and this job has none"):
        ss.transpile(loss_fn, optax.sgd(0.1), init, batch_of(0), trainers=2, strategy=ss.Hybrid())


def test_users_names_stay_text():
    def loss(params, batch):
        return sum(array.sum() for array in params.values())

    loss.__name__ = "<b>\x1b[31m"
    plan = ss.transpile(loss, optax.sgd(0.1), {"<script>": np.ones(2)}, np.ones(1))
    assert "&lt;script&gt;" in plan._repr_html_() and "<script>" not in plan._repr_html_()
    assert "<b>" not in plan._repr_html_() and "\x1b" not in str(plan)
