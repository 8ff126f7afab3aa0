"""The script of a job with two trainers of two devices. It prints what each check returns."""

import json
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from jax import lax

import splitstep as ss
from splitstep._cluster.context import current_context
from splitstep._jax.spmd import all_reduce
from splitstep.testing import assert_close, default_dtype
from tests.spmd.samples import normal

index = ss.job().index
own = ss.job().shard
total = ss.pmap(lambda x: lax.psum(x, "i"), "i")


def check(function):
    try:
        outcome = function()
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    print(json.dumps([function.__name__, outcome]))


@check
def local_work_needs_no_peer():
    if index == 0:  # Trainer 1 has not touched JAX yet, and will not until this one has answered.
        assert_close(ss.data_parallel(jnp.sum)(np.ones(5, np.float32)), 5.0)
        alone = ss.pmap(lambda x: lax.psum(x, "i"), "i", devices=jax.local_devices())
        assert_close(alone(np.ones(2, np.float32)), np.full(2, 2, np.float32))
    ss.job().all_gather(None)


@check
def counts():
    return [ss.replicas().local, ss.replicas().total]


@check
def collectives():
    def fn(x, key, scale, small):
        ring = lax.ppermute(x, "i", [(i, (i + 1) % 4) for i in range(4)])
        drawn = lax.pmean(jax.random.normal(key), "i")
        half = x.astype(jnp.bfloat16) * scale
        return [ring, lax.all_gather(x, "i"), lax.axis_index("i"), drawn, half, lax.psum(sum(small), "i")]

    x, keys = normal(4, 3), jax.random.split(jax.random.key(0), 4)
    small = [normal(4, 2, seed=seed) for seed in range(20)]
    axes = (0, 0, None, 0)
    expected = jax.vmap(fn, axes, axis_name="i")(x, keys, 2.0, small)
    assert_close(ss.pmap(fn, "i", in_axes=axes)(own(x), own(keys), 2.0, own(small)), own(expected))


@check
def axes_and_donation():
    def fn(x):
        return x + 1, lax.pmax(x, "i")

    x = normal(4, 3)
    step = ss.pmap(fn, "i", in_axes=1, out_axes=(1, None), donate_argnums=0)
    first, _ = step(own(x).T)
    assert_close(step(first), (own(x).T + 2, x.max(0) + 1))
    assert first.is_deleted()
    assert "all_reduce" in step.lower(own(x).T).as_text()


@check
def one_device_each():
    devices = [jax.local_devices(process)[1] for process in range(2)]
    return ss.pmap(lambda x: lax.psum(x, "i"), "i", devices=devices)(np.array([index + 1])).tolist()


@check
def groups():
    pairs = ss.pmap(lambda x: lax.psum(x, "i", axis_index_groups=[[0, 2], [1, 3]]), "i")
    return pairs(own(np.arange(4))).tolist()


@check
def ordered_effects():
    seen = []

    def fn(x):
        for step in range(3):
            jax.debug.callback(lambda *pair: seen.append(list(map(int, pair))), x, step, ordered=True)

    ss.pmap(fn)(own(np.arange(4)))
    jax.effects_barrier()
    return sorted(seen, key=lambda pair: pair[0])


@check
@default_dtype(np.float64)
def sixty_four_bits():
    assert_close(total(np.full(2, 1 + 1e-9)), np.full(2, 4 + 4e-9), rtol=1e-15)


@check
def sized_by_total():
    total(np.ones(4))


@check
def different_shapes():
    total(np.ones((2, 3)))
    total(np.ones((2, 3 + index)))  # Trainer 0 has run this program before.


@check
def different_dtypes():
    total(np.ones(2, ["float32", "int32"][index]))


@check
def different_closures():
    ss.pmap(lambda x: lax.psum(x * jnp.ones(2 + index), "i"), "i")(np.ones(2))


@check
def under_jit():
    jax.jit(total)(np.ones(2))


@check
def sums():
    def arrays(seed):
        shapes = [(300, 100), (3,), (), (0, 2)]
        dtypes = [jnp.bfloat16, np.float16, np.float32, np.float64]
        return [normal(*shape, dtype=dtype, seed=seed) for shape in shapes for dtype in dtypes]

    mine = arrays(index)
    expected = [
        (a.astype(float) * 0.25 + b.astype(float) * 0.75).astype(a.dtype)
        for a, b in zip(arrays(0), arrays(1), strict=True)
    ]
    result = all_reduce(current_context(), "test", mine, 60, scale=[0.25, 0.75][index])
    assert_close(result, expected)
    assert_close(mine, arrays(index), rtol=0, atol=0)
    assert all(array.devices() == {jax.local_devices()[0]} for array in result)
    assert_close(*ss.job().all_gather([np.asarray(array) for array in result]), rtol=0, atol=0)
    dropped = all_reduce(
        current_context(), "test", [jnp.array([[1.0, np.nan][index]]), np.array(2**40)], 60, scale=1 - index
    )
    assert_close(dropped, [np.ones(1, np.float32), np.int64(2**41)])


@check
def inside_a_local_block():
    """What was made before the block keeps to its own job."""
    x = np.full(2, 1 + index, np.float32)
    total(x)
    trainer = ss.Trainer(lambda w, x: w * x.sum(), optax.sgd(1.0), np.float32(0))
    with trainer, mock.patch("splitstep._jax.frontend.MOST_TRAINERS_BY_RPC", 1), ss.local(servers=0):
        trainer.step(x)
        return [trainer.params().item(), total(x).tolist()]


@check
def listening_on():
    listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    return sorted({each.laddr.ip.removeprefix("::ffff:") for each in listening})


@check
def sigterm_is_not_caught():
    with open("/proc/self/status") as status:
        caught = next(int(line.split()[1], 16) for line in status if line.startswith("SigCgt"))
    return not caught >> (signal.SIGTERM - 1) & 1


if index == 0:

    @check
    def after_a_trainer_has_finished():
        total(np.ones(2))
