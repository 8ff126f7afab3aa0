"""One trainer of the dense workload, in splitstep, plain JAX or PyTorch.

All start from the same parameters and read the same batches from host memory.
"""

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client
from typing import Any

import numpy as np

from benchmarks.revisions import check_import

WIDTHS = (784, 1024, 1024, 10)
BATCH = 512
LEARNING_RATE = 1e-3
System = tuple[Callable[[Any], Any], Callable[[], object]]  # Takes a step; waits for all its work.


def start_values() -> list[tuple[Any, Any]]:
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5, np.zeros(outputs, np.float32))
        for inputs, outputs in itertools.pairwise(WIDTHS)
    ]


def batches(trainers: int, index: int) -> Iterator[tuple[Any, Any]]:
    rng = np.random.default_rng(1)
    images = rng.standard_normal((32, trainers, BATCH // trainers, WIDTHS[0]), np.float32)[:, index]
    labels = (images @ rng.standard_normal((WIDTHS[0], WIDTHS[-1]), np.float32)).argmax(-1)
    return itertools.cycle(zip(images, labels.astype(np.int32), strict=True))


def loss_fn(params: Any, batch: Any) -> Any:
    import jax
    import optax

    x, labels = batch
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = params[-1]
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights + bias, labels).mean()


@contextlib.contextmanager
def with_splitstep() -> Iterator[System]:
    import optax

    import splitstep as ss

    def last_bias(params: Any, _: Any) -> Any:
        return params[-1][1]

    with ss.Trainer(loss_fn, optax.adam(LEARNING_RATE), start_values()) as trainer:
        # A step may return before its update has ended. Reading a param waits for that.
        yield trainer.step, lambda: trainer.apply(last_bias, np.zeros(1))


@contextlib.contextmanager
def with_jax(port: int, trainers: int, index: int) -> Iterator[System]:
    """One program for the whole step, with donation and asynchronous dispatch."""
    import jax
    import optax
    from jaxlib import _jax

    optimizer = optax.adam(LEARNING_RATE)

    def update(params: Any, state: Any, batch: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        if trainers > 1:
            loss, grads = jax.lax.pmean((loss, grads), "trainers")
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    if trainers > 1:
        address = f"127.0.0.1:{port}"
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
        jax.distributed.initialize(
            address, trainers, index, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        mesh, whole, divided = jax.sharding.Mesh(jax.devices(), "trainers"), jax.P(), jax.P("trainers")
        update = jax.shard_map(
            update, mesh=mesh, in_specs=(whole, whole, divided), out_specs=whole, check_vma=False
        )
        place = functools.partial(jax.make_array_from_process_local_data, jax.NamedSharding(mesh, divided))
        params = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, whole), start_values())
    else:
        params = jax.device_put(start_values())
    state, jitted = jax.jit(optimizer.init)(params), jax.jit(update, donate_argnums=(0, 1))

    def step(batch: Any) -> Any:
        nonlocal params, state
        params, state, loss = jitted(params, state, place(batch) if trainers > 1 else batch)
        return loss

    yield step, lambda: None


@contextlib.contextmanager
def with_torch(folder: str, trainers: int, index: int, tuned: bool, ours: bool = False) -> Iterator[System]:
    """The cores are shared out. Tuned, it has fused Adam, small buckets, and denormals flushed as in XLA."""
    import torch

    torch.set_flush_denormal(tuned)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // trainers))
    layers: list[torch.nn.Module] = []
    for weights, bias in start_values():
        linear = torch.nn.Linear(*weights.shape)
        linear.load_state_dict({"weight": torch.from_numpy(weights.T), "bias": torch.from_numpy(bias)})
        layers += [linear, torch.nn.ReLU(inplace=True)]
    model: torch.nn.Module = torch.nn.Sequential(*layers[:-1])
    if trainers > 1 and not ours:
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", world_size=trainers, rank=index
        )
        # Buckets of one layer let its all-reduce overlap the backward pass of the next.
        options = {"gradient_as_bucket_view": True, "bucket_cap_mb": 4} if tuned else {}
        model = torch.nn.parallel.DistributedDataParallel(model, **options)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=tuned or None)
    if ours:
        import splitstep as ss

        ss.torch.Trainer(model, optimizer)

    def step(batch: Any) -> Any:
        images, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels.long())
        loss.backward()
        optimizer.step()
        return loss.detach()

    yield step, lambda: None
    if trainers > 1 and not ours:
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def with_only_the_sum(folder: str, trainers: int, index: int, ours: bool) -> Iterator[System]:
    """A step is the mean over the trainers of arrays like the MLP's gradients, in place."""
    import torch
    from torch import distributed as dist

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // trainers))
    values = itertools.chain.from_iterable(start_values())
    arrays = {number: torch.from_numpy(array + index) for number, array in enumerate(values)}
    if ours:
        import splitstep as ss
        from splitstep.torch._trainer.collectives import sum_by_rpc

        engine = ss.torch.Trainer(torch.nn.Linear(1, 1))._engine
    else:
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=trainers, rank=index)

    def step(_: Any) -> float:
        if ours:
            sum_by_rpc(engine, arrays, 1 / trainers, arrays)
        else:
            for work in [dist.all_reduce(x.mul_(1 / trainers), async_op=True) for x in arrays.values()]:
                work.wait()
        return float(arrays[0][0, 0]) ** 2  # Squared, so that its mean shows trainers that differ.

    yield step, lambda: None
    if not ours:
        dist.destroy_process_group()


def main(mode: str, folder: str, port: int, trainers: int, index: int) -> None:
    if ours := mode.startswith("splitstep"):
        import splitstep as ss

        index = ss.job().index
    check_import()
    if mode.endswith("sum"):
        system = with_only_the_sum(folder, trainers, index, ours)
    elif mode == "splitstep":
        system = with_splitstep()
    elif mode == "jax":
        system = with_jax(port, trainers, index)
    else:
        system = with_torch(folder, trainers, index, tuned=mode != "torch", ours=ours)
    data = batches(trainers, index)
    with Client(f"{folder}/control") as control, system as (step, finish), contextlib.suppress(EOFError):
        float(step(next(data)))
        while steps := control.recv():
            start = time.perf_counter()
            losses = [step(next(data)) for _ in range(steps)]
            finish()
            mean = sum(map(float, losses)) / steps
            control.send((time.perf_counter() - start, mean))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
