"""The backends that `init_rpc` can start."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ._agent import Agent
from ._calls.faults import inject_faults
from ._options import DEFAULT_TIMEOUT, FaultyBackendOptions, SocketBackendOptions

__all__ = [
    "BackendType",
    "BackendValue",
    "backend_registered",
    "construct_rpc_backend_options",
    "init_backend",
    "register_backend",
]


class BackendValue(NamedTuple):
    """The two functions of a backend: one makes its options, and the other starts it."""

    construct_rpc_backend_options_handler: Callable[..., Any]
    init_backend_handler: Callable[..., Any]


class _Backends(type):
    """The metaclass that lets `BackendType` be indexed and iterated as an enum is."""

    __members__: dict[str, "BackendType"]

    def __getitem__(cls, name: str) -> "BackendType":
        return cls.__members__[name]

    def __iter__(cls) -> Any:
        return iter(cls.__members__.values())


class BackendType(metaclass=_Backends):
    """An RPC backend. `SOCKET` is the default, `FAULTY` is for tests, and `register_backend` adds more."""

    SOCKET: "BackendType"
    FAULTY: "BackendType"

    def __init__(self, name: str, value: BackendValue) -> None:
        self.name = name
        self.value = value

    def __repr__(self) -> str:
        return f"BackendType.{self.name}"


BackendType.__members__ = {}


def backend_registered(backend_name: str) -> bool:
    """Whether a backend has this name."""
    return backend_name in BackendType.__members__


def register_backend(
    backend_name: str,
    construct_rpc_backend_options_handler: Callable[..., Any],
    init_backend_handler: Callable[..., Any],
) -> BackendType:
    """Add a backend.

    The first handler takes `rpc_timeout`, `init_method` and any keywords of its own, and returns options.
    The second takes the keywords `store` (None), `name`, `rank`, `world_size` and `rpc_backend_options`, and
    returns an agent, usually by way of `init_backend` on another backend.
    """
    if backend_registered(backend_name):
        raise RuntimeError(f"RPC backend {backend_name}: already registered")
    backend = BackendType(
        backend_name, BackendValue(construct_rpc_backend_options_handler, init_backend_handler)
    )
    BackendType.__members__[backend_name] = backend
    setattr(BackendType, backend_name, backend)
    return backend


def construct_rpc_backend_options(
    backend: BackendType, rpc_timeout: float = DEFAULT_TIMEOUT, init_method: str = "env://", **kwargs: Any
) -> Any:
    """Return a backend's options, with its defaults for those not given."""
    handler = backend.value.construct_rpc_backend_options_handler
    return handler(rpc_timeout=rpc_timeout, init_method=init_method, **kwargs)


def init_backend(backend: BackendType, *args: Any, **kwargs: Any) -> Any:
    """Join a group, and return the agent."""
    return backend.value.init_backend_handler(*args, **kwargs)


def _require(options: Any, kind: type) -> None:
    faulty = isinstance(options, FaultyBackendOptions)
    if not isinstance(options, kind) or faulty != (kind is FaultyBackendOptions):
        raise TypeError(
            f"`rpc_backend_options` must be a `{kind.__name__}`, but got a `{type(options).__name__}`."
        )


def _init_socket(store: Any, name: str, rank: int, world_size: int | None, rpc_backend_options: Any) -> Agent:
    _require(rpc_backend_options, SocketBackendOptions)
    return Agent(name, rank, world_size, rpc_backend_options)


def _init_faulty(store: Any, name: str, rank: int, world_size: int | None, rpc_backend_options: Any) -> Agent:
    _require(rpc_backend_options, FaultyBackendOptions)
    agent = Agent(name, rank, world_size, rpc_backend_options)
    inject_faults(agent, rpc_backend_options)
    return agent


register_backend("SOCKET", SocketBackendOptions, _init_socket)
register_backend("FAULTY", FaultyBackendOptions, _init_faulty)
