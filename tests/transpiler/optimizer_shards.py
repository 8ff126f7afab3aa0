"""Runs an optimizer's rules on the stores of several shards, in one process, beside plain optax."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax

from splitstep._jax.rule import OptaxRule, make_rule
from splitstep._jax.transpiler.leaves import take_apart
from splitstep._jax.transpiler.model import trace_model
from splitstep._jax.transpiler.optimizer.programs import emit_update, with_optimizer_args
from splitstep._jax.transpiler.optimizer.split import split_optimizer
from splitstep._spec.arrays import Rows
from splitstep._spec.layout import Layout
from splitstep._tables.store import Store

# Tests are bound by compiling, and run each program only a few times.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def analyse(optimizer, params, args=None):
    return split_optimizer(optimizer, take_apart(params)[1], args)


def model_of(optimizer, params, lazy=False):
    return trace_model(lambda params, batch: 0.0, optimizer, params, lazy)


def layout_of(model, places):
    """`places` has the shards of each param's partitions. One that must stay whole takes the first."""
    places = tuple(tuple(shards[: None if model.divisible(p) else 1]) for p, shards in enumerate(places))
    return Layout(model.spec, 1 + max(map(max, places)), places)


def padded(rows, size):
    return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), np.nan, rows.dtype)])


class Cluster:
    """Shards that get a matrix's gradient as its rows that are not zero, and any other's whole.

    Without `lower` XLA updates every table. Without `compiled` it runs operation by operation, which is
    quicker when many tests share shapes.
    """

    def __init__(
        self, optimizer, params, places, *, args=None, lazy=False, lower=True, export=False, compiled=True
    ):
        model = model_of(optimizer, params, lazy)
        model = self.model = with_optimizer_args(model, args) if args else model
        self.split, self.compiled = model.split, compiled or export
        if not lower:
            model.split.lower = lambda param: "the test says so"
        self.layout = layout = layout_of(model, places)
        self.dense = frozenset(p for p in model.trained if len(model.leaves[p].shape) < 2)
        self.rules = [
            make_rule(model, layout, shard, self.dense, self._arguments(args))
            if export
            else OptaxRule([emit_update(model, layout, shard, self.dense)], jax.enable_x64.value)
            for shard in layout.shards
        ]
        arrays = take_apart(params)[0]
        arrays += (jit(model.split.init) if compiled else model.split.init)(arrays)
        self.stores = [Store(model.spec, partitions) for partitions in layout.partitions]
        for store in self.stores:
            for number, partition in store.partitions.items():
                store.writable(number)[...] = np.asarray(arrays[number])[partition.selector]
        self.totals = []

    @property
    def params(self):
        return self.model.params.fill(self.arrays[: len(self.model.params.leaves)])

    @property
    def state(self):
        return self.split.state.fill(self.arrays[len(self.model.params.leaves) :])

    @property
    def arrays(self):
        arrays = [np.zeros(leaf.shape, leaf.dtype) for leaf in self.model.leaves]
        for shard, store in enumerate(self.stores):
            for number, partition in store.partitions.items():
                values = store.read(number)
                assert (values.dtype, values.shape) == (partition.array.dtype, partition.shape)
                if shard and self.model.spec.owner(number) is None:
                    np.testing.assert_array_equal(arrays[number], values)
                arrays[number][partition.selector] = values
        return arrays

    def step(self, grads, args=None):
        grads = dict(zip(self.model.trained, map(np.asarray, jax.tree.leaves(grads)), strict=True))
        parts, self.totals = {}, []

        def combine():
            for name, *arrays in zip(parts[0][1], *(parts[s][0] for s in self.layout.shards), strict=True):
                assert len({(array.shape, array.dtype) for array in arrays}) == 1
                self.totals.append(functools.reduce(getattr(np, name), arrays))

        barrier = threading.Barrier(len(self.stores), combine, timeout=120)

        def run(shard):
            def reduce(values, names):
                parts[shard] = values, names
                barrier.wait()
                return self.totals[-len(values) :]

            store, rule = self.stores[shard], self.rules[shard]
            try:
                with jax.disable_jit(not self.compiled):
                    rule.apply(store, self._gradients(store, grads), self._arguments(args), reduce)
            except threading.BrokenBarrierError:
                return  # Another shard's error is the one to see.
            except BaseException:
                barrier.abort()
                raise
            for buffer in rule._runners[0]._padded._scratch._buffers.values():
                buffer.fill(np.nan if jax.numpy.issubdtype(buffer.dtype, np.inexact) else 77)

        with ThreadPoolExecutor(len(self.stores)) as pool:
            list(pool.map(run, self.layout.shards))
        assert not barrier.broken

    def _gradients(self, store, grads):
        gradients = {}
        for param in grads.keys() & store.partitions.keys() - self.model.frozen:
            gradient = gradients[param] = np.array(grads[param][store.partitions[param].selector])
            if param not in self.dense:
                ids = np.flatnonzero((gradient != 0).reshape(len(gradient), -1).any(axis=1))
                gradients[param] = Rows(ids, gradient[ids], len(gradient) + 1)
        return gradients

    @staticmethod
    def _arguments(args):
        return [np.asarray(value) for value in jax.tree.leaves(args)]


def plain_stepper(optimizer):
    def step(params, state, grads, args):
        updates, state = optimizer.update(grads, state, params, **(args or {}))
        return optax.apply_updates(params, updates), state

    return step


def random_params(shapes, rng, dtype=np.float64):
    return {name: np.asarray(rng.normal(size=shape)).astype(dtype) for name, shape in shapes.items()}


def sparse_grads(params, rng, share=0.5):
    """Random gradients in about `share` of the rows, and always in row 0."""

    def grad(param):
        values = np.asarray(rng.normal(size=param.shape)).astype(param.dtype)
        if param.ndim:
            values[1:][rng.random(len(param[1:])) > share] = 0
        return values

    return jax.tree.map(grad, params)


def assert_same(actual, expected, rtol=1e-9, atol=1e-11):
    (got, found), (wanted, skeleton) = take_apart(actual), take_apart(expected)
    assert found.treedef == skeleton.treedef
    for leaf, x, y in zip(skeleton.leaves, got, wanted, strict=True):
        assert x.dtype == y.dtype, leaf.path
        x, y = np.asarray(x).astype(complex), np.asarray(y).astype(complex)
        np.testing.assert_allclose(x, y, rtol=rtol, atol=atol, equal_nan=False, err_msg=leaf.path)


def check_parity(
    optimizer, params, places, *, steps=4, seed=0, args=None, grads=sparse_grads, tolerance=(), **options
):
    """Steps a cluster and plain optax alike, compares them, and returns the cluster."""
    rng = np.random.default_rng(seed)
    cluster = Cluster(optimizer, params, places, args=args and args(0), **options)
    plain = plain_stepper(optimizer)
    if cluster.compiled:
        plain, state = jit(plain), jit(optimizer.init)(params)
    else:
        params = jax.tree.map(jax.numpy.asarray, params)
        state = jax.tree.map(jax.numpy.asarray, optimizer.init(params))
    for step in range(steps):
        given = grads(params, rng), args and args(step)
        cluster.step(*given)
        params, state = plain(params, state, *given)
    assert_same((cluster.params, cluster.state), (params, state), *tolerance)
    return cluster
