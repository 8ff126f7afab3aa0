import collections
import contextlib
import functools
import gc
import io
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import splitstep as ss
from splitstep.testing import assert_close, default_dtype
from tests.spmd.samples import Pair, Record, Unregistered, normal, result_types

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("four_devices")]


def test_replicas():
    assert (ss.replicas().local, ss.replicas().total) == (4, 4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_collectives_equal_vmap(dtype):
    def collectives(x):
        return [
            *(reduce(x, "i") for reduce in (lax.psum, lax.pmean, lax.pmax, lax.pmin, lax.all_gather)),
            lax.ppermute(x, "i", [(i, (i + 1) % 4) for i in range(4)]),
            lax.psum_scatter(x, "i"),
            lax.all_to_all(x, "i", 0, 0),
            lax.axis_index("i") + lax.axis_size("i"),
        ]

    with default_dtype("float64" if dtype == "float64" else "float32"):
        x = np.abs(normal(4, 4, dtype=dtype))
        assert_close(ss.pmap(collectives, "i")(x), jax.vmap(collectives, axis_name="i")(x))


def test_mean_of_gradients_is_the_whole_batch_gradient():
    def loss(w, x):
        return jnp.mean(jnp.tanh(x @ w))

    w, x = normal(3), normal(4, 2, 3)
    step = ss.pmap(lambda w, x: lax.pmean(jax.grad(loss)(w, x), "i"), "i", in_axes=(None, 0), out_axes=None)
    assert_close(step(w, x), jax.grad(loss)(w, x))


def test_transformations_from_outside():
    def fn(w, x):
        return jnp.sin(w * x) * lax.psum(x, "i")

    mapped, reference = ss.pmap(fn, "i", in_axes=(None, 0)), jax.vmap(fn, (None, 0), axis_name="i")
    w, x = normal(3), normal(4, 3)
    for transform in (
        jax.jit,
        lambda f: jax.grad(lambda w, x: f(w, x).sum(), (0, 1)),
        lambda f: lambda w, x: jax.vmap(f, (0, None))(w, x),
    ):
        assert_close(transform(mapped)(w, x), transform(reference)(w, x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_summed_in_float32(dtype):
    def total(x):
        return lax.scan(lambda _, row: (None, jax.jit(lambda v: lax.psum(v, "i"))(row)), None, x)[1]

    # Added to the large value one at a time, the ones would be rounded away.
    large = 2 / float(jnp.finfo(dtype).eps)
    x = (1 + (large - 1) * np.eye(4)).astype(dtype)
    mapped = ss.pmap(total, "i", out_axes=None)
    assert_close(mapped(x), np.full(4, large + 3).astype(dtype), rtol=0, atol=0)
    assert result_types(mapped.lower(x), "all-reduce") == {"f32[]"}


@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_host_and_device_arguments_equals_vmap(seed):
    rng = np.random.default_rng(seed)
    args, in_axes = [], []
    for _ in range(70):
        shape = list(rng.choice([0, 1, 2, 3], rng.integers(3), p=[0.04, 0.32, 0.32, 0.32]))
        axis = None if rng.random() < 0.4 else int(rng.integers(len(shape) + 1))
        if axis is not None:
            shape.insert(axis, 4)
            axis -= len(shape) * int(rng.integers(2))
        value = np.asarray(rng.normal(size=shape[::-1]) * 9).astype(rng.choice(["f4", "f8", "i8", "?"])).T
        args.append(jax.device_put(value, jax.devices()[seed]) if rng.random() < 0.1 else value)
        in_axes.append(axis)
    out_axes = tuple(int(rng.choice([0, -1])) for _ in args)
    mapped = ss.pmap(lambda *xs: xs, in_axes=in_axes, out_axes=out_axes)
    expected = jax.jit(jax.vmap(lambda *xs: xs, in_axes, out_axes))(*args)
    assert_close(mapped(*args), expected, rtol=0, atol=0)
    assert len(jax.tree.leaves(mapped.lower(*args).args_info)) < len(args)


def test_only_small_host_arrays_are_packed():
    def inputs(arrays):
        return len(jax.tree.leaves(ss.pmap(sum).lower(arrays).args_info))

    assert inputs([normal(4, 2)] * 50) == 1
    assert inputs([jnp.ones((4, 2))] * 50) == 50
    assert inputs([normal(4, 1 << 15)] * 50) == 50


def test_ordered_prints_with_packed_arguments():
    def chatty(*xs):
        for number in (0, 60, 119):
            jax.debug.print("{} {}", lax.axis_index("i"), xs[number], ordered=True)
        return xs[0]

    args = [np.arange(4, dtype=np.int32) + 10 * number for number in range(120)]
    mapped = ss.pmap(chatty, "i")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        mapped(*args)
        jax.effects_barrier()
    lines = [line.split() for line in printed.getvalue().splitlines()]
    for replica in range(4):
        assert [int(value) for who, value in lines if int(who) == replica] == [
            replica + n for n in (0, 600, 1190)
        ]
    assert len(mapped.lower(*args).args_info[0]) == 1


def test_callbacks_keep_their_order_through_control_flow_and_calls():
    seen = collections.defaultdict(list)

    def record(label, replica, value):
        seen[int(replica)].append(label)
        return value

    def fn(x):
        def note(label, value=0.0):
            jax.debug.callback(functools.partial(record, label), lax.axis_index("i"), value, ordered=True)

        # The first is ready long after the others, so without a token it would come last.
        note("slow", lax.fori_loop(0, 30, lambda _, m: jnp.tanh(m @ m), x).sum())
        lax.scan(lambda *_: (note("scan"), None), None, length=2)
        lax.while_loop(lambda n: n < 1, lambda n: (note("while"), n + 1)[1], 0)
        lax.cond(lax.axis_index("i") % 2, lambda: note("odd"), lambda: note("even"))
        jax.jit(lambda: note("jit"))()
        jax.grad(lambda v: (note("grad"), v)[1])(1.0)

    def with_results(x):
        slow = lax.fori_loop(0, 30, lambda _, m: jnp.tanh(m @ m), x).sum()
        for label, value in (("first", slow), ("second", x[0, 0])):
            value = io_callback(
                functools.partial(record, label), value, lax.axis_index("i"), value, ordered=True
            )
        return value

    x = normal(4, 100, 100)
    for _ in range(2):
        ss.pmap(fn, "i")(x)
    assert_close(ss.pmap(with_results, "i")(x), x[:, 0, 0])
    jax.effects_barrier()
    for replica in range(4):
        once = ["slow", "scan", "scan", "while", ["even", "odd"][replica % 2], "jit", "grad"]
        assert seen[replica] == [*once, *once, "first", "second"]


def test_ordered_effects_refuse_outer_derivatives():
    mapped = ss.pmap(lambda x: (jax.debug.callback(id, x, ordered=True), x)[1])
    with pytest.raises(NotImplementedError, match="ordered effects"):
        jax.grad(lambda x: mapped(x).sum())(normal(4))


def test_programs_are_cached_by_function_and_types():
    traces = []

    def fn(x, scale, mode):
        traces.append(mode)
        return x * scale

    def call(x, scale=2, mode=("a", 1)):
        return ss.pmap(fn, in_axes=(0, None, None), static_broadcasted_argnums=2)(x, scale, mode)

    call(normal(4))
    assert_close(call(normal(4, seed=1), 3), normal(4, seed=1) * 3)
    assert traces == [("a", 1)]
    call(normal(4, 2))
    call(normal(4), mode=1)
    call(normal(4), mode=True)
    assert traces == [("a", 1), ("a", 1), 1, True]
    with default_dtype("float64"):
        assert call(np.ones(4)).dtype == np.float64
    assert call(np.ones(4)).dtype == np.float32


def test_the_cache_does_not_keep_a_function_alive():
    def fn(x):
        return x

    ss.pmap(fn)(normal(4))
    reference = weakref.ref(fn)
    del fn
    gc.collect()
    assert reference() is None


def test_containers_scalars_keys_and_keywords_survive():
    def fn(tree, keys, *, mode, count, scale, extra):
        return tree, mode, jax.vmap(jax.random.normal)(jax.random.split(keys, count)), extra * scale, 7

    x, keys = normal(4, 2, dtype=jnp.bfloat16), jax.random.split(jax.random.key(0), 4)
    tree = Pair(Record(x, "label"), {"none": None, "empty": (), "flag": "on"})
    draws = jax.vmap(lambda key: jax.vmap(jax.random.normal)(jax.random.split(key, 3)))(keys)
    result = ss.pmap(fn)(tree, keys, mode="train", count=3, scale=0.5, extra=x)
    assert_close(result, (tree, "train", draws, jnp.asarray(x) * 0.5, np.full(4, 7, np.int32)))


def test_donation_and_devices():
    double = ss.pmap(lambda x, y: x * 2 + y, donate_argnums=0, devices=jax.devices()[:1:-1])
    first = double(np.ones(2, np.float32), np.zeros(2, np.float32))
    other = double(np.ones(2, np.float32), np.zeros(2, np.float32))
    assert_close(double(first, other), np.full(2, 6, np.float32))
    assert first.is_deleted() and not other.is_deleted()
    assert [shard.device for shard in other.addressable_shards] == jax.devices()[:1:-1]


def test_the_function_name_is_in_the_program():
    def my_step(x, scale):
        return jnp.sin(x) * scale

    lowered = ss.pmap(functools.partial(my_step, scale=2)).lower(jax.ShapeDtypeStruct((4, 2), np.float32))
    assert "module @jit_my_step" in lowered.as_text()
    assert 'op_name="jit(my_step)/' in lowered.compile().as_text()
    assert ss.pmap(my_step).__name__ == "my_step"


def test_nesting_is_refused_by_name():
    def inner(x):
        return x

    with pytest.raises(NotImplementedError, match=r"Nested pmap.*pmap\(inner\).*'outer'"):
        ss.pmap(ss.pmap(inner), "outer")(normal(4, 4))


def test_bad_calls_are_named():
    def fn(x, y=None):
        return x

    x = normal(4)
    for options, args, error, message in [
        ({}, (normal(5), {"b": normal(1)}), ValueError, r"x has 5 and y\['b'\] has 1"),
        ({}, (normal(8),), ValueError, "x has 8.*local replica count is 4 and the total is 4"),
        ({}, (1.0,), ValueError, "axis to map over"),
        ({}, (x, [{1}]), TypeError, r"y\[0\] is static, so must be hashable"),
        ({}, (x, np.array(["a"] * 4)), TypeError, "y cannot be a JAX array"),
        ({"in_axes": 1}, (x,), ValueError, r"x has shape \(4,\), and so no axis 1"),
        ({"in_axes": (0, 0, 0)}, (x, x), ValueError, "in_axes .* not a prefix"),
        ({"in_axes": "0"}, (x,), TypeError, "in_axes must be"),
        ({"out_axes": 2}, (x,), ValueError, "out_axes is 2 for result"),
        ({"static_broadcasted_argnums": 1}, (x,), ValueError, "passed by position"),
        ({"static_broadcasted_argnums": 1}, (x, x), TypeError, "y is static"),
        ({"devices": []}, (x,), ValueError, "at least one device"),
    ]:
        with pytest.raises(error, match=message):
            ss.pmap(fn, **options)(*args)
    with pytest.raises(TypeError, match=r"result\['out'\] is a Unregistered"):
        ss.pmap(lambda x: {"out": Unregistered(x)})(x)
