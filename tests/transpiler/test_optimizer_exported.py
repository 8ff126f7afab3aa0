"""Programs run in a process that has imported only JAX, on any count of rows."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

from splitstep._jax.transpiler.init.programs import emit_startup, trace_startup
from splitstep._jax.transpiler.model import trace_model
from splitstep._jax.transpiler.optimizer.programs import emit_update, export_update
from splitstep._spec.layout import lay_out
from tests.transpiler.optimizer_shards import assert_same, padded, plain_stepper

RUN = """
import pickle, sys, jax
calls = pickle.load(sys.stdin.buffer)
results = [jax.jit(jax.export.deserialize(bytearray(program)).call)(*args) for program, args in calls]
assert not {"optax", "splitstep"} & set(sys.modules)
pickle.dump(jax.device_get(results), sys.stdout.buffer)
"""


def init(key):
    return {"kernel": jax.nn.initializers.orthogonal()(key, (4, 5)), "table": jnp.ones((9, 4))}


@pytest.mark.processes
def test_programs_that_call_lapack():
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(
            {"svd": contrib.galore(0.1, rank=2), "rows": optax.adagrad(0.1)},
            {"kernel": "svd", "table": "rows"},
        ),
    )
    key, rng = jax.random.key(3), np.random.default_rng(0)
    params = jax.device_get(jax.jit(init)(key))
    state = jax.device_get(optimizer.init(params))
    grads = jax.tree.map(lambda p: rng.normal(size=p.shape).astype(p.dtype), params)
    grads["table"][3:] = 0

    model = trace_model(lambda params, batch: 0.0, optimizer, init, lazy=False)
    layout = lay_out(model.spec, 1)
    (start,) = emit_startup(model, trace_startup(model), layout.partitions[0])
    model.split.lower = lambda param: "this tests the tables that XLA updates"
    update = export_update(emit_update(model, layout, 0), model, layout.partitions[0], [])
    (stage,) = (stage.function for stage in update.stages)
    assert all(b"lapack" in program.serialized for program in (start.exported().function, stage))

    def touched(arrays, capacity):
        return [padded(array[:3], capacity) if array.shape == (9, 4) else array for array in arrays]

    calls = [(start.exported().function.serialized, [np.asarray(jax.random.key_data(key))])]
    for capacity in (3, 16):
        arrays = [touched(jax.tree.leaves(tree), capacity) for tree in (grads, params, state)]
        calls.append((stage.serialized, [*arrays, np.int32([4, 3]), [], [], []]))
    ran = subprocess.run(
        [sys.executable, "-c", RUN],
        input=pickle.dumps(calls),
        stdout=subprocess.PIPE,
        check=True,
        timeout=200,
    )
    started, *updated = pickle.loads(ran.stdout)

    assert_same(started, jax.tree.leaves((params, state)), rtol=0, atol=0)
    expected = jax.tree.leaves(jax.jit(plain_stepper(optimizer))(params, state, grads, None))
    for _, arrays in updated:
        for actual, whole in zip(arrays, expected, strict=True):
            rows = slice(3) if whole.shape == (9, 4) else ...
            assert_same(actual[rows], whole[rows], rtol=1e-5, atol=1e-6)
