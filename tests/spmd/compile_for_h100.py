"""Compiles the programs that a Trainer gives a GPU for H100s, with no device: `make h100`.

It trains on a CPU that stands in for a GPU, records what is jitted, and hands that to JAX's CUDA compiler. It
fails if a program does not compile, or adds floats by atomics under XLA's deterministic flag.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import topologies
from jax.sharding import NamedSharding, PartitionSpec

import splitstep as ss
from splitstep._jax.compiled import _placed, _value_program
from splitstep._jax.spmd import collectives
from splitstep._jax.spmd.devices import local_mesh, mesh_of
from splitstep._jax.spmd.partitioning import partitionable
from tests.spmd.models import pretended_gpu

H100 = """
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
}
"""
CASES = {
    "adagrad": (optax.adagrad(0.1), {}),
    "clipped adamw": (optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)), {}),
    "lazy lamb": (optax.lamb(1e-3), {"lazy": True}),
    "lazy adafactor": (optax.adafactor(1e-3), {"lazy": True}),
    "keyed adam": (optax.adam(1e-3), {"keyed": ["item"]}),
}


def init(key):
    item = 0.1 * jax.random.normal(key, (100_000, 16))
    return {"item": item, "small": jnp.ones((50, 16)), "dense": jnp.ones((16, 64))}


def loss_fn(params, batch):
    rows = params["item"][batch["item"]] * params["small"][batch["item"]]
    return ((jnp.tanh(rows @ params["dense"]).sum(1) - batch["label"]) ** 2).mean()


def types_of(arrays):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)


def record(optimizer, options):
    """Makes a step. Returns the loss's `Compiled` and each jitted function, with their arguments' types."""
    jit, calls = jax.jit, []

    def recording(function, **settings):
        jitted = jit(function, **settings)

        def call(*arguments):
            calls.append((function, types_of(arguments)))
            return jitted(*arguments)

        is_ours = getattr(function, "__name__", "").startswith("loss_fn_")
        return mock.Mock(side_effect=call, trace=jitted.trace) if is_ours else jitted

    ids = np.arange(256) % 50
    with pretended_gpu(), ss.Trainer(loss_fn, optimizer, init, **options) as trainer:
        with (
            mock.patch("jax.jit", recording),
            mock.patch(f"{_placed.__module__}._placed", wraps=_placed) as placed,
        ):
            trainer.step({"item": ids, "label": ids % 2})
        return trainer._forward_backward._latest[0], types_of(placed.call_args.args[1]), calls


def float_atomics(function, types, mesh, deterministic):
    """Compiles a function for a mesh, and counts the atomic additions of floats in its kernels."""
    whole = NamedSharding(mesh, PartitionSpec())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), types)
    with tempfile.TemporaryDirectory() as dump:
        options = {"xla_dump_to": dump, "xla_gpu_exclude_nondeterministic_ops": deterministic}
        jax.jit(function, out_shardings=whole).lower(*types).compile(options)
        kernels = list(Path(dump).glob("*ir-no-opt*.ll"))
        assert kernels, f"XLA dumped no kernels of {function.__name__}."
        return sum(file.read_text().count("atomicrmw fadd") for file in kernels)


def programs(gpus):
    """Yields each program's label, function, arguments' types and mesh."""
    one, eight = local_mesh(gpus[:1]), local_mesh(gpus)
    for case, (optimizer, options) in CASES.items():
        compiled, arguments, calls = record(optimizer, options)
        assert {f.__name__ for f, _ in calls} == {"loss_fn_ids", "loss_fn_gradient", "loss_fn_update"}
        for function, types in calls:
            yield f"{case}: {function.__name__}", function, types, one
            if function.__name__ == "loss_fn_gradient":
                divided = partitionable(_value_program(compiled.program, compiled._batch, eight))
                yield f"{case}: {function.__name__} on 8", divided, arguments, eight
    mesh, whole = mesh_of(gpus, collectives._AXIS), PartitionSpec()
    summed = jax.shard_map(collectives._sum, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    arrays = np.zeros(16, np.float32), np.zeros((512, 512), jnp.bfloat16), np.zeros((), np.float64)
    with jax.enable_x64(True):
        yield "all-reduce on 8", summed, arrays, mesh


def main(cuda):
    os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={Path(cuda).resolve()}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()  # It loads the plugin.
    gpus = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x8").devices
    failed = []
    for label, *program in programs(gpus):
        usual, deterministic = (float_atomics(*program, flag) for flag in (False, True))
        print(
            f"{label:<44} compiles. Float atomics: {usual}, and {deterministic} under the flag.", flush=True
        )
        failed += [label] * bool(deterministic)
    if failed:
        sys.exit(f"Not deterministic under the flag: {', '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
