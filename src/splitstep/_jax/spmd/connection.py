"""Joins the trainers' JAX runtimes, so that one program can span their devices.

Only the rendezvous of `jax.distributed` is used. Watching over processes is left to the job's RPC,
which names the one at fault, where JAX would abort the survivors.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxlib import _jax

from splitstep._cluster import deadline
from splitstep._cluster.context import ProcessContext, current_context
from splitstep._cluster.transport import JOIN_SECONDS, own_host
from splitstep._jax.spmd.collectives import trainer_mesh
from splitstep._jax.spmd.devices import local_mesh, mesh_of
from splitstep._jax.spmd.relay import start_relay
from splitstep.rpc._transport.network import Address

_NEVER_SECONDS = 10**8


def connect() -> None:
    """Start JAX's backend across the trainers of a job, which must all call this together.

    The backend starts here and not at first use, because starting it waits for every trainer.
    """
    context = current_context()
    atexit.register(deadline.stop)
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM.
    jax.config.update("jax_check_proxy_envs", False)

    host = own_host(context.settings)

    def start() -> list[Any]:
        jax.distributed.initialize(
            start_relay(coordinator, JOIN_SECONDS),
            context.settings.trainers,
            context.settings.index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=str(Address(*coordinator)),
            initialization_timeout=_NEVER_SECONDS,
            heartbeat_timeout_seconds=_NEVER_SECONDS,
        )
        return jax.devices()

    with _jaxlib_adjusted(host), _reserved_port(host) as port:
        coordinator = context.gather("start-up", (host, port), JOIN_SECONDS)[0]
        devices = deadline.within(context, JOIN_SECONDS, "start-up", start)
    if devices[0].platform == "cpu":
        _connect_gloo(context, trainer_mesh())
        if len(devices) > context.settings.trainers:
            _connect_gloo(context, mesh_of(devices, "devices"))
            _connect_gloo(context, local_mesh())


@contextlib.contextmanager
def _jaxlib_adjusted(host: str) -> Iterator[None]:
    """Set, for the length of a block, what `jax.distributed.initialize` has no options for."""

    def until_exit(make: Callable[..., Any]) -> Callable[..., Any]:
        # Shutting down a client waits for all the others, and shutting down the service aborts them.
        def made(*args: Any, **kwargs: Any) -> Any:
            endpoint = make(*args, **kwargs)
            type(endpoint).shutdown = lambda _: None
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(endpoint))  # Its destructor would shut it down too.
            return endpoint

        return made

    adjusted = {
        "get_distributed_runtime_client": until_exit(_jax.get_distributed_runtime_client),
        "get_distributed_runtime_service": until_exit(_jax.get_distributed_runtime_service),
        # Left alone, Gloo listens on whatever the host's name resolves to.
        "make_gloo_tcp_collectives": functools.partial(_jax.make_gloo_tcp_collectives, hostname=host),
    }
    with _overlaid(vars(_jax), adjusted), _overlaid(os.environ, {"no_grpc_proxy": "127.0.0.1"}):
        yield


@contextlib.contextmanager
def _overlaid(mapping: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Set some keys for the length of a block. Other keys are never touched, since threads may read them."""
    before = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        mapping.update(before)
        for key in values.keys() - before.keys():
            mapping.pop(key, None)


@contextlib.contextmanager
def _reserved_port(host: str) -> Iterator[int]:
    """Yield a free port, held so that nobody takes it before gRPC, which shares ports, binds it too."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.bind((host, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield holder.getsockname()[1]


def _connect_gloo(context: ProcessContext, mesh: Mesh) -> None:
    """Run the mesh's first collective, for which Gloo prints a line and waits only 30 s."""
    whole = PartitionSpec()
    add = functools.partial(jax.lax.psum, axis_name=mesh.axis_names)
    zero = jax.make_array_from_callback((), NamedSharding(mesh, whole), lambda _: np.zeros((), np.float32))
    program = jax.jit(jax.shard_map(add, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False))
    compiled = program.lower(zero).compile()
    context.gather("start-up", None, JOIN_SECONDS)
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        deadline.within(context, JOIN_SECONDS, "start-up", lambda: compiled(zero).block_until_ready())
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(stdout, 1)
        os.close(stdout)
