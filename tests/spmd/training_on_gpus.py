"""The script of a job with a server. It prints where the loss ran, and whether a table came there."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import splitstep as ss
from splitstep._cluster.context import current_context

ROWS, WIDTH = 1 << 21, 64  # 512 MB: well above the scratch space that XLA takes while it compiles.


def init(key):
    return {"table": jax.random.normal(key, (ROWS, WIDTH)), "out": jnp.ones(WIDTH)}


def loss_fn(params, ids):
    on_gpu = jax.lax.platform_dependent(cpu=lambda: 0, default=lambda: 1)
    return ((params["table"][ids] @ params["out"]) ** 2).mean(), on_gpu


warnings.filterwarnings("ignore", "Every step updates all the rows")
by_rows, sweeping = optax.sgd(1e-3), optax.sgd(1e-3, momentum=0.9)
for strategy, optimizer in [
    (ss.AllReduce(), by_rows),
    (ss.AllReduce(), sweeping),
    (ss.Servers(), by_rows),
    (ss.Hybrid(), by_rows),
]:
    with ss.Trainer(loss_fn, optimizer, init, strategy=strategy, has_aux=True) as trainer:
        losses, on_gpu = zip(*[trainer.step(np.arange(8)) for _ in range(3)], strict=True)
        assert losses[2] < losses[1] < losses[0]
        assert {device.platform for device in trainer.params()["table"].devices()} == {"cpu"}
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    print("loss on a GPU:", all(on_gpu), "table on a GPU:", peak >= ROWS * WIDTH * 4)
print("server on:", current_context().transport.agent.rpc_sync("server-0", jax.default_backend))
