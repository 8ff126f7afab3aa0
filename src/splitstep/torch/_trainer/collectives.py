"""Sums dense gradients over the trainers: by NCCL on GPUs, by Gloo among many on CPUs, and else by RPC.

The process group is made directly from its backend's class, so `torch.distributed` has no record of it, and
the default group is the script's to make or destroy.
"""

import atexit
import contextlib
import os
import socket
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from splitstep._cluster import deadline
from splitstep._cluster.errors import JobError
from splitstep._cluster.transport import JOIN_SECONDS, own_host
from splitstep._engine.engine import Engine
from splitstep._engine.replicas import MOST_TRAINERS_BY_RPC, all_reduce
from splitstep.rpc._transport.network import listen, listening_host
from splitstep.torch._trainer.tensors import from_numpy, numpy_dtype, to_numpy

_WHAT = "an all-reduce"
_MARGIN_SECONDS = 60  # A backend's timeout comes after ours, which names the trainer at fault.
_NEVER_SECONDS = 10**8


class DenseSum:
    """The sums of one model. They choose their way at the first, since Lightning moves a model late."""

    def __init__(self) -> None:
        self._chosen = False
        self._group: TrainerGroup | None = None

    def __call__(
        self, engine: Engine, own: Mapping[int, Tensor], scale: float, params: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """For each of `params`, the sum of all trainers' `scale * own`, which may leave out zeros."""
        if not self._chosen:
            self._group, self._chosen = _choose_group(engine, params), True
        sums = self._group.sum(own, scale, params) if self._group else sum_by_rpc(engine, own, scale, params)
        return {number: total.to(params[number].device) for number, total in sums.items()}


def sum_by_rpc(
    engine: Engine, own: Mapping[int, Tensor], scale: float, params: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    given = {number: to_numpy(gradient) for number, gradient in own.items()}
    sums = {  # In the place of this trainer's own where it can be, since fresh memory is slow.
        n: given[n] if n in given and given[n].flags.carray else np.empty(p.shape, numpy_dtype(p.dtype))
        for n, p in params.items()
    }
    all_reduce(engine, given, scale, sums)
    return {number: from_numpy(total) for number, total in sums.items()}


class TrainerGroup:
    """A process group of all the trainers, which construct it together: NCCL's on a GPU, else Gloo's."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        client, host = engine.client, own_host(engine.context.settings)
        self._context, self._device, self._timeout = engine.context, device, client.timeout
        patience = timedelta(seconds=(client.timeout or _NEVER_SECONDS) + _MARGIN_SECONDS)
        open_store = partial(dist.TCPStore, timeout=timedelta(seconds=JOIN_SECONDS))  # type: ignore[attr-defined]
        served = None
        if client.rank == 0:  # Left alone, the store listens on every interface, whatever host it is given.
            listener = listen(host, 0)
            port = listener.getsockname()[1]
            served = open_store(host, port, is_master=True, master_listen_fd=listener.detach())
        address = _all_gather(engine, (host, served.port) if served else None)[0]

        def connect() -> Any:
            store = served or open_store(*address)
            if device.type == "cuda":
                _confine_nccl(host)
                backend: Any = dist.ProcessGroupNCCL
                options = backend.Options()
            else:  # Left alone, Gloo listens on whatever the host's name resolves to.
                backend = dist.ProcessGroupGloo
                options = backend._Options()
                options._devices = [backend.create_device(hostname=host)]
            options._timeout = patience
            return backend(store, client.rank, client.trainers, options)

        atexit.unregister(deadline.stop)
        atexit.register(deadline.stop)
        self._store = served
        self._backend = deadline.within(self._context, client.timeout, _WHAT, connect)

    def sum(self, own: Mapping[int, Tensor], scale: float, params: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The sums, as views of one new buffer for each dtype."""
        buffers, sums = [], {}
        for dtype in dict.fromkeys(param.dtype for param in params.values()):
            sizes = {number: param.numel() for number, param in params.items() if param.dtype == dtype}
            buffer = torch.empty(sum(sizes.values()), dtype=dtype, device=self._device)
            buffers.append(torch.view_as_real(buffer) if dtype.is_complex else buffer)
            for number, part in zip(sizes, buffer.split(list(sizes.values())), strict=True):
                total = sums[number] = part.view(params[number].shape).data  # With a version of its own.
                if number in own:
                    torch.mul(own[number].to_dense().to(self._device), scale, out=total)
                else:
                    total.zero_()
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        deadline.within(self._context, self._timeout, _WHAT, partial(self._all_reduce, buffers, stream))
        return sums

    def _all_reduce(self, buffers: list[Tensor], stream: torch.cuda.Stream | None) -> None:
        """Sums the buffers over the trainers.

        Runs on another thread, which has to be told the stream that fills the buffers.
        """
        try:
            with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
                for work in [self._backend.allreduce([buffer]) for buffer in buffers]:
                    work.wait()
            if stream is not None:  # NCCL's `wait` holds back only the stream.
                stream.synchronize()
        except RuntimeError as error:
            raise JobError(f"The sum of the dense gradients failed: {error}") from error


def _choose_group(engine: Engine, params: Mapping[int, Tensor]) -> TrainerGroup | None:
    trainers = engine.client.trainers
    if trainers == 1 or not dist.is_available():
        return None
    gpu = next((p.device for p in params.values() if p.is_cuda and dist.is_nccl_available()), None)
    gpus = _all_gather(engine, gpu and str(torch.cuda.get_device_properties(gpu).uuid))
    if gpu and len(set(gpus) - {None}) == trainers:  # NCCL refuses two trainers on one GPU.
        return TrainerGroup(engine, gpu)
    return TrainerGroup(engine, torch.device("cpu")) if trainers > MOST_TRAINERS_BY_RPC else None


def _all_gather(engine: Engine, value: Any) -> list[Any]:
    return engine.context.mailbox.exchange([value] * engine.client.trainers, _WHAT, engine.client.timeout)


def _confine_nccl(host: str) -> None:
    """Names the interface of `host` to NCCL, which has only a variable for it, unless the user has."""
    for _, name in socket.if_nameindex():
        with contextlib.suppress(RuntimeError):  # It has no IPv4 address.
            if listening_host(host, name) == host:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
