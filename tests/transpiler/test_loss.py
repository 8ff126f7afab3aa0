"""What the trace of a loss tells: which gradients exist, what the state does, and whose draws are whose."""

import sys

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from jax import lax

from splitstep._jax.transpiler.calls import flatten_call
from splitstep._jax.transpiler.leaves import take_apart
from splitstep._jax.transpiler.loss.programs import trace_loss
from splitstep._jax.transpiler.model import trace_model
from tests.libraries import import_nnx
from tests.transpiler.tables_support import quick_jit

IDS = np.arange(4)
PARAMS = {"table": np.ones((50, 4), np.float32), "w": np.ones(4, np.float32)}
MODEL = trace_model(abs, optax.sgd(0.1), PARAMS, False)


def traced(loss, state=None, *args, rank=0, has_aux=False, model=MODEL):
    """The program of a loss, and its inputs."""
    arrays, spec = ([], None) if state is None else take_apart(state)
    call = flatten_call(IDS, args)
    return trace_loss(loss, has_aux, model, spec, call.signature, rank), [*arrays, *call.arrays]


def through_a_ref(rows):
    ref = jax.new_ref(jnp.zeros(4))
    ref[...] += rows[0]
    return ref[...]


@pytest.mark.parametrize(
    ("read", "trained"),
    [
        (lambda t, i: lax.stop_gradient(t)[i], False),
        (jax.jit(lambda t, i: lax.stop_gradient(jnp.tanh(t[i]))), False),
        (lambda t, i: t[i].argmax(0), False),
        (lambda t, i: lax.stop_gradient(t)[i] + t[i], True),
        (lambda t, i: lax.scan(lambda c, j: ((c[1], t[j]), None), (jnp.ones(4),) * 2, i)[0][0], True),
        (lambda t, i: lax.cond(i[0] > 0, lambda: t[i], lambda: lax.stop_gradient(t[i])), True),
        (lambda t, i: through_a_ref(t[i]), True),
    ],
)
def test_a_table_that_no_gradient_reaches_is_not_differentiated(read, trained):
    program, _ = traced(lambda params, ids: (read(params["table"], ids) * params["w"]).sum())
    assert program.differentiated == ((0, 1) if trained else (1,))
    assert [table.leaf for table in program.lookups.tables] == [0]


def test_a_table_that_the_optimizer_freezes_is_not_differentiated():
    optimizer = optax.partition({0: optax.set_to_zero(), 1: optax.sgd(0.1)}, {"table": 0, "w": 1})
    model = trace_model(abs, optimizer, PARAMS, False)
    assert traced(lambda p, i: (p["table"][i] @ p["w"]).sum(), model=model)[0].differentiated == (1,)


@pytest.mark.parametrize(
    ("advance", "changed"),
    [
        (lambda s: s, ()),
        (jax.jit(lambda s: jax.tree.map(jnp.array, s)), ()),
        (lambda s: lax.scan(lambda s, _: ([s[0] + 1, *s[1:]], None), s, length=2)[0], (0,)),
        (lambda s: [s[1], s[0], s[2]], (0, 1)),
        (lambda s: [s[0].astype(jnp.bfloat16), jnp.ones(3), jax.random.split(s[2])[0]], (0, 1, 2)),
        (lambda s: [lax.cond(True, lambda: s[0], lambda: jnp.zeros(3)), *s[1:]], (0,)),
    ],
)
def test_state_that_is_returned_as_it_was_is_known(advance, changed):
    state = [np.ones(3, np.float32), np.zeros(3, np.float32), jax.random.key(0)]
    assert traced(lambda p, s, _: (p["w"].sum(), advance(s)), state)[0].changed_state == changed


@struct.dataclass
class Phase:
    count: int
    name: str = struct.field(pytree_node=False)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"mode": "warm"}, {"mode": "hot"}, r"changed state\['mode'\] from 'warm' to 'hot'"),
        ({"mode": None}, {"mode": "hot"}, r"changed state\['mode'\] from None to 'hot'"),
        ([jnp.tanh], [jnp.sin], r"changed state\[0\]"),
        ([Phase(IDS, "warm")], [Phase(IDS, "hot")], r"static fields of a Phase .*'warm'.*'hot'"),
    ],
)
def test_a_static_value_in_the_state_may_not_change(before, after, message):
    traced(lambda params, state, _: (params["w"].sum(), state), before)
    with pytest.raises(TypeError, match=message):
        traced(lambda params, state, _: (params["w"].sum(), after), before)


def split_stream(draw, key):
    def advance(key, ones):
        key, used = jax.random.split(key)
        return draw(used, ones), key

    return advance, key


def nnx_stream():
    nnx = import_nnx()
    graph, state = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def advance(state, ones):
        model = nnx.merge(graph, state, copy=True)
        return nnx.jit(lambda model: model(ones))(model), nnx.state(model)

    return advance, state


def in_a_scan(key, ones):
    return lax.scan(lambda key, one: (jax.random.fold_in(key, 1), one * jax.random.normal(key)), key, ones)[
        ::-1
    ]


@jax.custom_vjp
def noisy(key, ones):
    return ones * jax.random.normal(key, ones.shape)


noisy.defvjp(lambda key, ones: (noisy(key, ones), key), lambda key, grad: (None, noisy(key, grad)))
haiku_dropout = hk.transform(lambda ones: hk.dropout(hk.next_rng_key(), 0.5, ones))

STREAMS = {
    "nnx": nnx_stream,
    "linen, raw key": lambda: split_stream(
        lambda key, ones: nn.Dropout(0.5, deterministic=False).apply({}, ones, rngs={"dropout": key}),
        jax.random.PRNGKey(0),
    ),
    "haiku": lambda: split_stream(lambda key, ones: haiku_dropout.apply({}, key, ones), jax.random.key(0)),
    "equinox, remat, rbg": lambda: split_stream(
        jax.checkpoint(lambda key, ones: eqx.nn.Dropout()(ones, key=key)), jax.random.key(0, impl="rbg")
    ),
    "counter": lambda: (
        lambda step, ones: (noisy(jax.random.fold_in(jax.random.key(0), step), ones), step + 1),
        np.int32(0),
    ),
    "scan": lambda: (in_a_scan, jax.random.key(0)),
}


@pytest.mark.parametrize("name", STREAMS)
def test_trainers_draw_differently_from_one_state(name):
    advance, state = STREAMS[name]()

    def loss(params, state, _):
        drawn, state = advance(state, params["wide"])
        return drawn.sum(), (state, drawn)

    ones = np.ones(200, np.float32)
    model, results = trace_model(abs, optax.sgd(0.1), {"wide": ones}, False), []
    for rank in (0, 1):
        program, inputs = traced(loss, state, rank=rank, has_aux=True, model=model)
        (_, *new_state, drawn), (gradient,) = quick_jit(program.run)([ones], [], inputs)
        np.testing.assert_array_equal(gradient, drawn)  # The backward pass draws the same.
        results.append((new_state, drawn))
    np.testing.assert_equal(*jax.device_get([new_state for new_state, _ in results]))
    np.testing.assert_allclose(results[0][1], quick_jit(lambda s: advance(s, ones)[0])(state), rtol=1e-5)
    assert np.mean(results[0][1] == results[1][1]) < 0.7
    assert not np.isin(results[1][1], results[0][1][results[0][1] % 1 != 0]).any()


def test_sampled_ids_follow_the_trainer_and_other_keys_are_used_as_given():
    def loss(params, state, _, key):
        keys = [jax.random.fold_in(key, state["step"]) for key in (state["key"], key)] + [state["key"]]
        own, given, constant = (jax.random.randint(key, (8,), 0, 50) for key in keys)
        return params["table"][own].sum(), (state | {"step": state["step"] + 1}, (own, given, constant))

    def draws(rank):
        state = {"key": jax.random.key(1), "step": np.int32(0)}
        program, inputs = traced(loss, state, jax.random.PRNGKey(2), rank=rank, has_aux=True)
        (ids,) = quick_jit(program.ids)(inputs, {})
        outputs, _ = quick_jit(program.run)([np.ones((8, 4), np.float32), None], [np.arange(8)], inputs)
        assert ids.tolist() == outputs[-3].tolist()
        return [output.tolist() for output in outputs[-3:]]

    first, second = draws(0), draws(1)
    assert first[0] != second[0] and first[1:] == second[1:]


def test_analysis_is_linear_in_the_count_of_tables():
    def calls(count):
        params = [np.ones((9, 2), np.float32)] * count
        model, made = trace_model(abs, optax.identity(), params, False), [0]

        def note(frame, event, _):
            made[0] += 1

        sys.setprofile(note)
        try:
            traced(lambda tables, ids: sum(table[ids] for table in tables).sum(), model=model)
        finally:
            sys.setprofile(None)
        return made[0]

    calls(2)
    assert calls(32) < 4.3 * calls(8)
