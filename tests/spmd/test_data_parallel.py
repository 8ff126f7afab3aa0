import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import splitstep as ss
from splitstep._jax.spmd.devices import divide, local_mesh
from splitstep._jax.spmd.partitioning import partitionable
from splitstep.testing import assert_close, default_dtype
from tests.spmd.samples import Pair, Record, Unregistered, normal, result_types

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("four_devices")]


def mixing(w, x, key):
    """Examples affect each other and draw random numbers, so padding or per-device keys would show."""
    hidden = jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.8, (len(x), 1))
    return (
        hidden - hidden.mean(0),
        jax.nn.logsumexp(hidden @ hidden.T),
        jnp.cumsum(x, 0),
        jnp.argsort(x[:, 0]),
    )


@pytest.mark.parametrize(("examples", "devices"), [(9, 4), (1, 2), (3, 4), (8, 4), (7, 3), (5, 1)])
def test_any_batch_gives_what_one_device_gives(examples, devices):
    args = normal(3, 5), normal(examples, 3, seed=1), jax.random.key(0)
    divided = ss.data_parallel(mixing, in_axes=(None, 0, None), devices=jax.devices()[:devices])
    assert_close(divided(*args), jax.jit(mixing)(*args))


def test_an_empty_batch_and_another_axis():
    assert_close(ss.data_parallel(jnp.sin)(normal(0, 2)), normal(0, 2))
    x = normal(2, 7)
    assert_close(ss.data_parallel(jnp.matmul, in_axes=(-1, 0))(x, x.T), x @ x.T)


def biased(params, x, ids):
    return jnp.sum((x @ params["w"] + params["b"] + params["table"][ids]).astype(float) ** 2)


def biased_arguments(dtype):
    params = {"w": normal(3, 5), "b": normal(5), "table": normal(6, 5)}
    return *jax.tree.map(lambda x: np.abs(x).astype(dtype), (params, normal(9, 3))), np.arange(9) % 6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_values_and_gradients_in_every_dtype(dtype):
    with default_dtype("float64" if dtype == "float64" else "float32"):
        args = biased_arguments(dtype)
        divided = ss.data_parallel(biased, in_axes=(None, 0, 0))
        assert_close(jax.grad(divided, (0, 1))(*args), jax.jit(jax.grad(biased, (0, 1)))(*args))
        assert_close(divided(*args).astype(dtype), jax.jit(biased)(*args).astype(dtype))


def test_half_precision_gradients_are_summed_in_float32():
    def step(params, x, ids):
        return jax.grad(biased)(params, divide(x, local_mesh()), divide(ids, local_mesh()))

    for gradient in (jax.grad(ss.data_parallel(biased, in_axes=(None, 0, 0))), partitionable(step)):
        types = result_types(jax.jit(gradient).lower(*biased_arguments("float16")), "all-reduce")
        assert {kind.partition("[")[0] for kind in types} == {"f32"}


@default_dtype(np.float64)
def test_first_and_second_derivatives():
    divided = ss.data_parallel(lambda w, x: jnp.tanh(x @ w - x.mean()), in_axes=(None, 0))
    check_grads(divided, (normal(3, 2, dtype=float), normal(5, 3, dtype=float)), order=2)


@pytest.mark.parametrize(("examples", "each"), [(8, 2), (9, 3)])
def test_the_work_is_divided(examples, each):
    def my_model(w, x):
        return jnp.tanh(x @ w) @ w

    divided, args = ss.data_parallel(my_model, in_axes=(None, 0)), (normal(16, 16), normal(examples, 16))
    assert result_types(divided.lower(*args), "dot") == {f"f32[{each},16]"}
    backward = jax.jit(jax.grad(lambda *args: divided(*args).sum(), 1)).lower(*args)
    assert result_types(backward, "dot") == {f"f32[{each},16]"}
    assert "module @jit_my_model" in divided.lower(*args).as_text()
    assert 'op_name="jit(my_model)/' in divided.lower(*args).compile().as_text()


def test_containers_scalars_and_keywords_survive():
    def fn(tree, *, mode, count, rate, extra):
        top = jax.lax.top_k(extra, count)[0] * (2 if rate > 0 else 1)
        return tree, Pair(mode, [count, rate, None, {}]), top, tree.left.values.sum(), np.arange(2)

    tree = Pair(Record(normal(5, 2), "label"), {"empty": (), "scalar": np.float32(2), "flag": True})
    keywords = {"mode": "train", "count": 2, "rate": 0.5, "extra": normal(5, 3)}
    result = ss.data_parallel(fn)(tree, **keywords)
    assert_close(result, fn(tree, **keywords))
    assert list(map(type, result[1].right[:2])) == [int, float]


def test_a_new_float_compiles_nothing():
    traces = []

    def scaled(x, scale):
        traces.append(scale)
        return x * scale

    x = jnp.asarray(normal(5, dtype=jnp.bfloat16))
    for scale in (0.5, 2.0):
        assert_close(ss.data_parallel(scaled)(x, scale), x * scale)
    assert len(traces) == 1


def test_arrays_from_anywhere():
    x = normal(4, 2)
    divided = ss.data_parallel(jnp.add, devices=jax.devices()[:2])
    assert_close(divided(jax.device_put(x, jax.devices()[3]), ss.pmap(jnp.negative)(x)), x * 0)
    assert_close(ss.pmap(ss.data_parallel(jnp.negative))(x), -x)
    assert_close(ss.data_parallel(ss.data_parallel(jnp.negative))(x), -x)
    assert_close(jax.vmap(divided)(x, x), 2 * x)
    assert_close(jax.grad(lambda s: ss.data_parallel(lambda x: x * s)(x).sum())(1.0), x.sum())


def test_methods():
    class Model:
        @ss.data_parallel
        def predict(self, x):
            return -x

    assert_close(Model().predict(normal(5)), -normal(5))


def test_the_exception_keeps_its_type():
    class Refusal(Exception):
        def __init__(self, first, second):
            self.fields = first, second

    def fn(x):
        raise Refusal(1, 2)

    for wrap in (ss.data_parallel, ss.pmap):
        with pytest.raises(Refusal) as caught:
            wrap(fn)(normal(4))
        assert caught.value.fields == (1, 2)


def test_no_reference_cycles():
    def fn(x):
        return x * 2

    gc.collect()
    gc.disable()
    try:
        divided, x = ss.data_parallel(fn), jnp.ones(5)
        y = divided(x)
        references = [weakref.ref(item) for item in (fn, divided, x, y)]
        divided(x)
        gc.collect()  # Tracing leaves cycles within JAX; a later call must leave none.
        divided(x)
        assert gc.collect() == 0
        fresh = jnp.ones(6)
        references += [weakref.ref(fresh), weakref.ref(divided(fresh))]
        del fn, divided, x, y, fresh
        assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()


def test_bad_calls_are_named():
    def fn(batch, **options):
        return [Unregistered(batch)]

    with pytest.raises(ValueError, match=r"batch\['a'\] has 5 and batch\['b'\] has 1"):
        ss.data_parallel(fn)({"a": normal(5), "b": normal(1)})
    with pytest.raises(TypeError, match=r"odd\.left is static, so must be hashable"):
        ss.data_parallel(fn)(normal(5), odd=Pair({1}, 2))
    with pytest.raises(TypeError, match=r"result\[0\] is a Unregistered"):
        ss.data_parallel(fn)(normal(5))
    with pytest.raises(TypeError, match="Expected a function"):
        ss.data_parallel(3)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64"])
def test_indices_of_any_dtype_in_a_batch_that_does_not_divide(dtype):
    gather = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    scatter = jax.lax.ScatterDimensionNumbers((), (0,), (0,))

    def fn(table, ids):
        rows = jax.lax.gather(table, ids, gather, (1,), mode="fill", fill_value=0)
        return (jax.lax.scatter_add(table, ids, rows**2, scatter, mode="clip") ** 2).sum()

    past_the_end = 2**32 + 1 if dtype == "int64" else np.iinfo(dtype).max
    table, ids = normal(4, dtype=float), np.array([[0], [3], [past_the_end], [3], [2]], dtype)
    with default_dtype(np.float64):
        expected = jax.jit(jax.value_and_grad(fn))(table, np.minimum(ids, 4).astype(np.int32))
        assert_close(jax.value_and_grad(ss.data_parallel(fn, in_axes=(None, 0)))(table, ids), expected)
