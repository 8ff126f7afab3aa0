"""Runs a loss as the trainer does, on fetched rows, and compares it with the loss on whole tables.

`random_term` makes random losses.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from splitstep._jax.transpiler.leaves import take_apart
from splitstep._jax.transpiler.loss.tables import trace_lookups
from splitstep.testing import assert_close

# These programs run once, so compiling is all that they cost.
_QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Later versions no longer have the emitters that compile faster.
    _QUICK["xla_cpu_use_fusion_emitters"] = False
quick_jit = partial(jax.jit, compiler_options=_QUICK)


class Split:
    def __init__(self, loss, params, *inputs):
        self.arrays, skeleton = take_apart(params)
        self.leaves = skeleton.leaves
        self.inputs = list(inputs)
        self.fn = lambda arrays, inputs: [loss(skeleton.fill(arrays), *inputs)]
        self.trained = [number for number, leaf in enumerate(self.leaves) if leaf.inexact]
        fixed = set(range(len(self.leaves))) - set(self.trained)
        structs = jax.eval_shape(lambda inputs: inputs, self.inputs)
        self.lookups = trace_lookups(self.fn, self.leaves, structs, fixed)
        self.tables = [self.leaves[table.leaf].path for table in self.lookups.tables]
        self.dense = {self.leaves[leaf].path: why for leaf, why in self.lookups.dense.items()}

    def ids(self):
        fixed = {leaf: self.arrays[leaf] for leaf in self.lookups.id_leaves}
        return [np.asarray(ids) for ids in quick_jit(self.lookups.ids)(self.inputs, fixed)]

    def fetch(self):
        """Params with buffers for tables, positions, and each table's rows. Spare rows hold NaN."""
        params = [array if leaf in self.lookups.dense else None for leaf, array in enumerate(self.arrays)]
        positions, fetched = [], {}
        for table, ids in zip(self.lookups.tables, self.ids(), strict=True):
            whole = np.asarray(self.arrays[table.leaf])
            assert ids.shape == (table.count,)
            assert ((ids >= -1) & (ids < len(whole))).all()
            # Descending, so that a position is not its row's number even when every row is read.
            rows = np.unique(ids[ids >= 0])[::-1]
            spare = np.nan if self.leaves[table.leaf].inexact else 0
            buffer = np.full((min(table.count, len(whole)), *whole.shape[1:]), spare, whole.dtype)
            buffer[: len(rows)] = whole[rows]
            places = np.full(len(whole) + 1, len(buffer) - 1, np.int32)
            places[rows] = np.arange(len(rows))
            params[table.leaf], fetched[table.leaf] = buffer, rows
            positions.append(places[ids])
        return params, positions, fetched

    def on_rows(self):
        """The loss and whole gradients, by way of the fetched rows."""
        params, positions, fetched = self.fetch()
        loss, grads = self._value_and_grad(lambda p, rest: self.lookups.run(p, *rest), params, positions)
        whole = {leaf: np.zeros_like(self.arrays[leaf]) for leaf in self.trained}
        for leaf, grad in grads.items():
            if leaf in fetched:
                whole[leaf][fetched[leaf]] = grad[: len(fetched[leaf])]
                assert not grad[len(fetched[leaf]) :].any()
            else:
                whole[leaf] = grad
        return loss, whole

    def on_gathered_rows(self):
        """The loss and whole gradients, from buffers that have one row for each id."""
        params, ids = (
            self.fetch()[0],
            {t.leaf: i for t, i in zip(self.lookups.tables, self.ids(), strict=True)},
        )
        params = [self.arrays[leaf][ids[leaf]] if leaf in ids else array for leaf, array in enumerate(params)]
        loss, grads = self._value_and_grad(
            lambda p, rest: self.lookups.run(p, *rest), params, [None] * len(ids)
        )
        whole = {leaf: np.zeros_like(self.arrays[leaf]) for leaf in self.trained}
        for leaf, grad in grads.items():
            np.add.at(whole[leaf], ids.get(leaf, ...), grad)
        return loss, whole

    def on_whole(self):
        return self._value_and_grad(lambda params, rest: self.fn(params, rest[1]), self.arrays, None)

    def _value_and_grad(self, fn, params, positions):
        def loss(trained, params, rest):
            return jnp.sum(fn([trained.get(leaf, array) for leaf, array in enumerate(params)], rest)[0])

        trained = {leaf: params[leaf] for leaf in self.trained if params[leaf] is not None}
        return jax.device_get(quick_jit(jax.value_and_grad(loss))(trained, params, (positions, self.inputs)))

    def check(self):
        assert_close(self.on_rows(), self.on_whole())
        return self


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


# Each takes a table and a vector of ids, which may be negative, and gives a row for each id.
READS = [
    lambda t, i: t[i],
    lambda t, i: t[i - 7],
    lambda t, i: jnp.take(t, i % len(t), axis=0),
    lambda t, i: jnp.take(t, i * 3, axis=0, mode="clip"),
    lambda t, i: t.at[i * 3].get(mode="fill", fill_value=0.25),
    lambda t, i: jax.vmap(lambda one: t[one - 7])(i),
    lambda t, i: lax.map(lambda one: t[one], i),
    lambda t, i: lax.stop_gradient(t)[i] * t[i[::-1]],
    lambda t, i: t[..., None][i, ..., 0],
    lambda t, i: t[i] * t[1],
]


def mapped(f):
    return lambda t, i: jax.vmap(lambda i: f(t, i))(jnp.stack([i, i[::-1]])).prod()


def scanned(f):
    return lambda t, i: lax.scan(lambda c, i: (jnp.sin(c) + f(t, i), None), 0.0, jnp.stack([i, i // 2]))[0]


def carried(f):
    return lambda t, i: lax.scan(lambda i, _: (i // 2, f(t, i)), i, length=3, reverse=True)[1][1:].prod()


def branched(f):
    return lambda t, i: lax.cond(i[0] % 2 == 0, f, lambda t, i: t[0][i].sum(), t, i)


def random_term(
    rng, depth, looked_up, used_whole, wrappers=(jax.jit, jax.checkpoint, mapped, scanned, carried, branched)
):
    """A function of (tables, ids) that gives a scalar. It notes how it uses each table."""
    if depth == 0:
        number, read = int(rng.integers(3)), READS[rng.integers(len(READS))]
        looked_up.add(number)
        if rng.random() < 0.15:
            used_whole.add(number)
            return lambda t, i: jnp.sin(read(t[number], i)).sum() * t[number].mean()
        return lambda t, i: (jnp.sin(read(t[number], i)).T * jnp.arange(len(i))).mean()
    wrap = wrappers[rng.integers(len(wrappers))]
    if wrap is branched:
        looked_up.add(0)
    if wrap is mapped:  # vmap turns a conditional into a select, which copies the table for each example.
        wrappers = [other for other in wrappers if other is not branched]
    terms = [random_term(rng, depth - 1, looked_up, used_whole, wrappers) for _ in range(rng.integers(1, 3))]
    return wrap(lambda t, i: sum(jnp.cos(term(t, i)) for term in terms))
