"""Runs an `OptimizerSplit` the way shards do, in one process, beside plain optax."""

import functools

import jax
import numpy as np
import optax

from splitstep._jax.transpiler.leaves import take_apart
from splitstep._jax.transpiler.optimizer.split import split_optimizer

# Tests are bound by compiling, and run each program only a few times.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def analyse(optimizer, params, args=None):
    return split_optimizer(optimizer, take_apart(params)[1], args)


def random_layout(split, leaves, shards, rng):
    """Per trained param, the shards of its stripes."""
    return {
        number: rng.permutation(shards)[
            : 1 if number in split.whole else rng.integers(1, shards + 1)
        ].tolist()
        for number, leaf in enumerate(leaves)
        if leaf.inexact
    }


def padded(rows, size):
    garbage = np.nan if jax.numpy.issubdtype(rows.dtype, jax.numpy.inexact) else 77
    return np.concatenate([rows, np.full((size - len(rows), *rows.shape[1:]), garbage, rows.dtype)])


class Cluster:
    """Striped shards that are handed only the touched rows wherever that is exact, or `lazy`.

    Without `compiled` they run operation by operation, which is quicker when many tests share shapes.
    """

    def __init__(
        self,
        optimizer,
        params,
        shards,
        *,
        layout=None,
        seed=0,
        args=None,
        lazy=False,
        export=False,
        compiled=True,
    ):
        arrays, self.skeleton = take_apart(params)
        self.split = split_optimizer(optimizer, self.skeleton, args)
        self.layout = layout or random_layout(
            self.split, self.skeleton.leaves, shards, np.random.default_rng(seed)
        )
        self.layout = {
            p: stripes[: 1 if p in self.split.whole else None] for p, stripes in self.layout.items()
        }
        self.held = [{p for p, stripes in self.layout.items() if shard in stripes} for shard in range(shards)]
        # Shards take turns, so that both kinds of program are run. One with no rows gets padding.
        swept = set() if lazy else set(self.split.moves_untouched)
        self.unpadded = [
            {p for p in swept if self.skeleton.leaves[p].rows >= shards and shard % 2}
            for shard in range(shards)
        ]
        self.programs = [self.split.program(self.held, s, self.unpadded[s]) for s in range(shards)]
        self.lazy, self.export, self.compiled = lazy, export, compiled
        self.arrays = [np.array(array) for array in arrays]
        self.state_arrays = [
            np.array(array) for array in (jit(self.split.init) if compiled else self.split.init)(arrays)
        ]
        self.functions = {}
        self.totals = []

    @property
    def params(self):
        return self.skeleton.fill(self.arrays)

    @property
    def state(self):
        return self.split.state.fill(self.state_arrays)

    def step(self, grads, args=None):
        grads = dict(zip(self.layout, map(np.asarray, jax.tree.leaves(grads)), strict=True))
        rows = [self._rows(shard, grads) for shard in range(len(self.programs))]
        inputs = [self._inputs(shard, rows[shard], grads, args) for shard in range(len(rows))]
        self.totals = []
        first = self.programs[0]
        for stage, (names, types) in enumerate(zip(first.combine, first.totals, strict=True)):
            parts = [self._call(shard, stage, each) for shard, each in enumerate(inputs)]
            for name, struct, *arrays in zip(names, types, *parts, strict=True):
                assert {(array.shape, array.dtype) for array in arrays} == {(struct.shape, struct.dtype)}
                self.totals.append(functools.reduce(getattr(np, name), map(np.asarray, arrays)))
        results = [self._call(shard, len(first.combine), each) for shard, each in enumerate(inputs)]
        copies = {}
        for program, taken, (params, state) in zip(self.programs, rows, results, strict=True):
            for number, array in zip(program.params, params, strict=True):
                self._store(self.arrays[number], taken[number], array)
            for index, array in zip(program.state, state, strict=True):
                home = self.split.homes[index]
                self._store(self.state_arrays[index], taken[home.param] if home.by_rows else None, array)
                if home.param is None:
                    np.testing.assert_array_equal(copies.setdefault(index, array), array)

    def _rows(self, shard, grads):
        rows = {}
        for number in self.programs[shard].params:
            stripes, grad = self.layout[number], grads[number]
            rows[number] = None
            if number not in self.split.whole:
                rows[number] = np.arange(stripes.index(shard), len(grad), len(stripes))
                if self.lazy or number not in self.split.moves_untouched:
                    touched = (grad != 0).reshape(len(grad), -1).any(axis=1)
                    rows[number] = rows[number][touched[rows[number]]]
        return rows

    def _inputs(self, shard, rows, grads, args):
        program, homes = self.programs[shard], self.split.homes

        def take(array, number):
            if number is None or rows[number] is None:
                return array.copy()
            if number in self.unpadded[shard]:
                return array[rows[number]]
            return padded(array[rows[number]], len(array) // len(self.layout[number]) + 2)

        return (
            [take(grads[number], number) for number in program.params],
            [take(self.arrays[number], number) for number in program.params],
            [take(self.state_arrays[i], homes[i].param if homes[i].by_rows else None) for i in program.state],
            np.array([1 if taken is None else len(taken) for taken in rows.values()], np.int32),
            [np.asarray(value) for value in jax.tree.leaves(args)],
        )

    @staticmethod
    def _store(target, rows, array):
        assert array.dtype == target.dtype
        if rows is None:
            assert array.shape == target.shape
            target[...] = array
        else:
            target[rows] = np.asarray(array)[: len(rows)]

    def _call(self, shard, stage, inputs):
        if (shard, stage) not in self.functions:
            function = self.programs[shard].stages[stage]
            if self.export:
                exported = jax.export.export(jax.jit(function))(*self._symbolic(shard, inputs))
                function = jax.export.deserialize(exported.serialize()).call
            self.functions[shard, stage] = jit(function) if self.export or self.compiled else function
        return self.functions[shard, stage](*inputs, list(self.totals))

    def _symbolic(self, shard, inputs):
        program, scope = self.programs[shard], jax.export.SymbolicScope()

        def struct(array, number):
            if number is None or number in self.split.whole:
                return array
            (rows,) = jax.export.symbolic_shape(f"n{number}", scope=scope)
            return jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype)

        grads, params, state, counts, args = inputs
        return (
            list(map(struct, grads, program.params)),
            list(map(struct, params, program.params)),
            list(map(struct, state, [self.split.homes[index].param for index in program.state])),
            counts,
            args,
            list(self.totals),
        )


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
    optimizer, params, shards=2, *, steps=4, seed=0, args=None, grads=sparse_grads, tolerance=(), **options
):
    """Steps a cluster and plain optax alike, compares them, and returns the cluster."""
    rng = np.random.default_rng(seed)
    cluster = Cluster(optimizer, params, shards, seed=seed, args=args and args(0), **options)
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
