"""What counts as a table, and that a loss on fetched rows is the loss on whole tables."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from splitstep._jax.transpiler.loss.tables import trace_lookups
from splitstep._spec.arrays import ArraySpec
from splitstep.testing import assert_close
from tests.transpiler.tables_support import Split, normal

IDS = np.array([[3, 9, 3], [0, -2, 7]], np.int32)


pytestmark = pytest.mark.usefixtures("float64")


def split(read, ids=IDS):
    """A loss that weighs each element of `read(table, ids)` differently."""

    def loss(params, ids):
        values = read(params["table"], ids).ravel()
        return jnp.sin(values * jnp.arange(1, values.size + 1) + params["shift"]).sum()

    return Split(loss, {"table": normal(20, 4), "shift": normal()}, ids)


def scanned(read, xs, **options):
    def turn(carry, x):
        carry = jnp.tanh(carry + read(x).sum())
        return carry, carry

    return lax.scan(turn, 0.0, xs, **options)[1]


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, grad: (-2 * grad,))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))

TABLES = {
    "indexing": (lambda t, i: t[i], 6),
    "take": (lambda t, i: jnp.take(t, i, axis=0), 6),
    "take_along_axis": (lambda t, i: jnp.take_along_axis(t, jnp.tile(i[:, :2], 2), axis=0), 8),
    "scalar index": (lambda t, i: t[i[1, 1]], 1),
    "one element": (lambda t, i: t[i[0, 0], 2], 1),
    "column range": (lambda t, i: t[i, 1:3], 6),
    "column per id": (lambda t, i: t[i, i % 4], 6),
    "column out of range": (lambda t, i: t[i, i], 6),
    "column first": (lambda t, i: t[:, 1][i], 6),
    "reshaped rows": (lambda t, i: t.reshape(20, 2, 2)[:, None][i], 6),
    "several": (lambda t, i: t[i[0]] * t[i[1]] + t[i[0, 1]], 7),
    "and fixed rows": (lambda t, i: t[i] * t[5] + t[2:5, 1:2], 10),
    "jit": (jax.jit(lambda t, i: jax.jit(lambda t: t[i])(t)), 6),
    "returned by jit": (lambda t, i: jax.jit(lambda t: t.astype(jnp.complex128))(t)[i].real, 6),
    "vmap": (lambda t, i: jax.vmap(jax.vmap(lambda i: t[i]))(i), 6),
    "remat": (jax.checkpoint(lambda t, i: jnp.tanh(t[i])), 6),
    "stop_gradient": (lambda t, i: lax.stop_gradient(t)[i[0]] * t[i[1]], 6),
    "scan": (lambda t, i: scanned(lambda x: t[x], i), 6),
    "reversed scan": (lambda t, i: scanned(lambda x: t[x], i.T, reverse=True, unroll=2), 6),
    "nested scans": (lambda t, i: scanned(lambda x: scanned(lambda y: t[y] * t[x[0]], x), i), 12),
    "empty scan": (lambda t, i: jnp.append(scanned(lambda x: t[x], i[:0]), 1.0), 0),
    "loop counter": (
        lambda t, i: lax.fori_loop(0, 3, lambda n, c: jnp.sin(c) + t[i[0, n] + n], t[i[0, 0]]),
        4,
    ),
    "carried unchanged": (lambda t, i: lax.scan(lambda t, x: (t, t[x]), t, i)[1], 6),
    "cond": (lambda t, i: lax.cond(i[0, 0] > 0, lambda: t[i[0]], lambda: 2 * t[i[1] + 100]), 6),
    "cond in scan": (lambda t, i: scanned(lambda x: lax.cond(x[0] > 0, lambda: t[x], lambda: -t[x]), i), 12),
    "hashed": (lambda t, i: t[(i.astype(jnp.uint32) * jnp.uint32(2654435761) >> 7) % 20], 6),
    "narrow ids": (lambda t, i: t[abs(i).astype(jnp.uint8)], 6),
    "ids from a constant": (lambda t, i: t[jnp.asarray(np.arange(20)[::-1])[i]], 6),
    "padded bag": (lambda t, i: jnp.where(i[..., None] >= 0, t[i], 0).sum(1), 6),
    "promised unique": (
        lambda t, i: t.at[jnp.sort(i[1] + 2)].get(unique_indices=True, indices_are_sorted=True),
        3,
    ),
    "custom_vjp on rows": (lambda t, i: reverse_gradient(t[i]), 6),
    "custom_jvp on rows": (jax.checkpoint(lambda t, i: straight_through(t[i])), 6),
    "constant in a custom_vjp": (lambda t, i: scaled_gradient(t[i], np.arange(4.0)), 6),
    "gradient penalty": (lambda t, i: jax.grad(lambda x: jnp.sin(t[i] @ x).sum())(jnp.ones(4)), 6),
    "dead whole use": (lambda t, i: jax.jit(lambda t: (t[i], t.sum()))(t)[0], 6),
}


@pytest.mark.parametrize("name", TABLES)
def test_table(name):
    read, count = TABLES[name]
    result = split(read).check()
    assert result.tables == ["['table']"]
    assert result.lookups.tables[0].count == count


def walk(t, i):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + t[i[0, c[0]]]), (0, jnp.zeros(4)))[
        1
    ]


def scaled_gradient(x, scale):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, grad: (scale * grad,))
    return identity(x)


def scaled_tangent(x, scale):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
    return identity(x)


DENSE = {
    "closure in a custom_vjp": (lambda t, i: scaled_gradient(t[i], i.sum() / 7), "closes over"),
    "closure in a custom_jvp": (lambda t, i: scaled_tangent(t[i], i.sum() / 7), "closes over"),
    "closure under remat": (
        lambda t, i: jax.checkpoint(partial(scaled_gradient, scale=i.sum() / 7))(t[i]),
        "closes over",
    ),
    "tied weights": (lambda t, i: t[i] @ t.T, "looked up, but also used whole by"),
    "L2 term": (lambda t, i: t[i] + (t**2).sum(), r"but also used whole by a power at test_tables.py:\d+$"),
    "scaled first": (lambda t, i: (t * 2)[i], "^used whole by mul$"),
    "columns": (lambda t, i: t[:, i % 4], "other than by single rows"),
    "window": (lambda t, i: lax.dynamic_slice_in_dim(t, i[0, 0], 2), "a range of rows"),
    "fixed rows alone": (lambda t, i: t[:3], "never looked up"),
    "flattened": (lambda t, i: t.ravel()[i], "reshape"),
    "scanned over": (lambda t, i: scanned(lambda row: row, t), "scanned over"),
    "while": (lambda t, i: walk(lax.stop_gradient(t), i), "length is not fixed"),
    "custom_vjp": (lambda t, i: reverse_gradient(t)[i], "custom derivative"),
    "custom_jvp": (lambda t, i: straight_through(t)[i], "custom derivative"),
    "chosen by cond": (
        lambda t, i: lax.cond(i[0, 0] > 0, lambda: t, lambda: jnp.ones((20, 4)))[i],
        "conditional",
    ),
    "ids from itself": (lambda t, i: t[t[i].argmax(-1)], r"ids depend on the parameter \['table'\]"),
    "ids from the carry": (
        lambda t, i: lax.scan(lambda c, _: (t[c].argmax(), t[c]), jnp.int64(1), length=3)[1],
        "ids depend on the parameter",
    ),
    "branch from itself": (
        lambda t, i: lax.cond(t[i].sum() > 0, lambda: t[i + 1], lambda: t[i + 2]),
        "ids depend on the parameter",
    ),
    "ids from an effect": (lambda t, i: t[io_callback(lambda i: i, jax.typeof(i), i)], "side effects"),
}


@pytest.mark.parametrize("name", DENSE)
def test_dense(name):
    read, why = DENSE[name]
    result = split(read).check()
    assert result.tables == []
    assert re.search(why, result.dense["['table']"])


def test_one_dimensional_unused_and_returned_leaves():
    params = {"bias": normal(20), "returned": normal(5), "unused": normal(3, 2)}
    result = Split(lambda p, i: p["bias"][i].sum() * p["bias"][i[0, 0]], params, IDS).check()
    assert (result.tables, result.dense) == (["['bias']"], {})
    assert Split(lambda p, i: p["returned"], params, IDS).check().dense == {"['returned']": "returned whole"}


def test_sampled_ids_and_their_sources():
    def loss(params, scale, ids, key):
        negatives = jax.random.randint(key, (5,), 0, 20)
        return scale * jnp.tanh(params["a"][ids] @ params["b"][negatives].T).sum()

    result = Split(
        loss, {"a": normal(20, 4), "b": normal(20, 4, seed=1)}, 0.5, IDS, jax.random.key(0)
    ).check()
    assert [table.sources for table in result.lookups.tables] == [(1,), (2,)]


def test_an_integer_leaf_is_a_table_unless_it_holds_ids():
    params = {"counts": np.arange(20), "remap": np.arange(20)[::-1] // 2, "table": normal(10, 4)}
    result = Split(
        lambda p, i: (p["table"][p["remap"][i]].sum(-1) * p["counts"][i]).sum(), params, IDS
    ).check()
    assert result.tables == ["['counts']", "['table']"]
    assert result.dense == {"['remap']": "holds ids for other look-ups"}
    assert result.lookups.id_leaves == (1,)


# On 20 rows, for the ids -1, -25, 4, 20 and 31.
EDGES = {
    "indexing": (lambda t, i: t[i], [19, 0, 4, 20, 31]),
    "scalars": (lambda t, i: jnp.stack([t[one] for one in i]), [19, 0, 4, 20, 31]),
    "vmap": (lambda t, i: jax.vmap(lambda one: t[one])(i), [19, 0, 4, 20, 31]),
    # JAX traces this exactly as it does `t[one]`.
    "scalar clip": (lambda t, i: jax.vmap(lambda one: t.at[one].get(mode="clip"))(i), [19, 0, 4, 20, 31]),
    "take": (lambda t, i: jnp.nan_to_num(jnp.take(t, i, axis=0), nan=7.0), [19, -1, 4, 20, 31]),
    "take clip": (lambda t, i: jnp.take(t, i, axis=0, mode="clip"), [0, 0, 4, 19, 19]),
    "take wrap": (lambda t, i: jnp.take(t, i, axis=0, mode="wrap"), [19, 15, 4, 0, 11]),
    "clip": (lambda t, i: t.at[i].get(mode="clip"), [19, 0, 4, 19, 19]),
    "clip a range": (lambda t, i: t.at[i, 1:3].get(mode="clip"), [19, 0, 4, 19, 19]),
    "clip under vmap": (
        lambda t, i: jax.vmap(lambda one: jnp.take(t, one, axis=0, mode="clip"))(i),
        [0, 0, 4, 19, 19],
    ),
    "fill": (lambda t, i: t.at[i].get(mode="fill", fill_value=0.5), [19, -1, 4, -1, -1]),
    "fill, no wrap": (
        lambda t, i: t.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False),
        [-1, -1, 4, -1, -1],
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_ids_out_of_range(name):
    read, expected = EDGES[name]
    ids = np.array([-1, -25, 4, 20, 31])
    assert split(read, ids).ids()[0].tolist() == expected
    split(read, ids[np.array(expected) < 20]).check()


def test_an_unsigned_id_past_the_signed_range_is_past_the_end():
    with jax.enable_x64(False):
        ids = np.array([[2**32 - 1]], np.uint32)
        dimensions = lax.GatherDimensionNumbers((1,), (0,), (0,))
        result = Split(
            lambda t, i: lax.gather(t, i, dimensions, (1, 4)), normal(20, 4, dtype=np.float32), ids
        )
        assert result.ids()[0][0] >= 20


@pytest.mark.parametrize(
    ("stored", "computed"), [("bfloat16", "bfloat16"), ("float16", "float16"), ("float32", "bfloat16")]
)
def test_repeated_ids_accumulate_in_float32(stored, computed):
    def loss(table, ids):
        table = table.astype(computed)
        return table[ids].sum(dtype=jnp.float32) + scanned(lambda i: 0 * table[i], ids[:2]).sum()

    # Adding ones stalls at 256 in bfloat16, and at 2,048 in float16.
    _, grads = Split(loss, np.ones((8, 2), stored), np.full(4096, 5)).on_rows()
    assert grads[0].dtype == stored
    assert grads[0][5].tolist() == [4096, 4096]


def test_effects_run_once_and_never_for_the_ids():
    seen = []

    @jax.jit
    def shifted(ids):
        jax.debug.callback(lambda ids: seen.append(ids.tolist()), ids, ordered=True)
        return ids + 1

    result = split(lambda t, i: scanned(lambda x: t[shifted(x)], shifted(i)))
    assert result.tables == ["['table']"]
    result.on_rows()
    jax.effects_barrier()
    assert seen == [IDS.tolist(), *(IDS + 1).tolist()]


def test_names_and_remat_survive_and_the_loss_is_traced_once():
    traces = []

    @jax.checkpoint
    def tower(table, ids):
        traces.append(1)
        with jax.named_scope("embed"):
            return jnp.take(table, ids, axis=0)

    result = split(jax.named_scope("model")(tower))
    params, positions, _ = result.fetch()
    traced = jax.jit(result.lookups.run).trace(params, positions, result.inputs)
    assert "remat" in str(traced.jaxpr)
    assert re.search(r"model/.*embed/jit\(_take\)/gather", traced.lower().compile().as_text())
    assert len(traces) == 1


def test_neither_program_holds_the_whole_table():
    def read(params, inputs):
        return [scanned(lambda x: params[0].astype(float)[x], inputs[0]).sum()]

    table = ArraySpec("", (1_000_003, 4), np.dtype("float32"))
    lookups = trace_lookups(read, [table], [jax.ShapeDtypeStruct(IDS.shape, IDS.dtype)])
    gradient = jax.grad(lambda rows, ids: lookups.run([rows], lookups.ids([ids]), [ids])[0])
    assert "[1000003" not in str(jax.make_jaxpr(gradient)(np.zeros((6, 4), table.dtype), IDS))


@pytest.mark.parametrize("name", ["indexing", "scalars", "vmap", "take", "clip a range"])
def test_an_id_that_jax_would_truncate_to_32_bits_is_reported_whole(name):
    large, last, negative = split(EDGES[name][0], np.array([2**32 + 3, -1, -(2**32)])).ids()[0]
    assert (large, last) == (2**32 + 3, 19)
    assert negative == -1 if name == "take" else negative < -(2**31)  # `take` keeps 64 bits, and fills.


def test_a_hash_may_truncate():
    assert split(lambda t, i: t[i.astype(jnp.int32) % 20], np.array([2**32 + 3])).ids()[0].tolist() == [3]


@pytest.mark.parametrize("name", ["several", "and fixed rows", "column range", "cond in scan", "vmap"])
def test_rows_may_come_gathered(name):
    result = split(TABLES[name][0])
    assert_close(result.on_gathered_rows(), result.on_whole())


def test_gathered_rows_follow_jax_out_of_range():
    reads = [EDGES[name][0] for name in ("indexing", "take", "clip", "fill")]
    result = split(lambda t, i: jnp.stack([read(t, i) for read in reads]), np.array([-1, -25, 4]))
    assert_close(result.on_gathered_rows(), result.on_whole())
