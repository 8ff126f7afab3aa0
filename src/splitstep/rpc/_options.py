"""A worker's name and rank, and the options of each backend."""

import math
import numbers
import re
from dataclasses import dataclass, field

DEFAULT_TIMEOUT = 60.0
UNSET_TIMEOUT = -1.0
_LONGEST_WAIT = 1e9  # Seconds. Locks refuse timeouts near the range of their clock.


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name and rank."""

    name: str
    id: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[A-Za-z0-9_:-]{1,127}", self.name):
            raise RuntimeError(
                "Worker name must match [A-Za-z0-9_:-]+, must be non-empty and shorter than 128 characters, "
                f"but got {self.name!r}."
            )

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


def limit_of(timeout: float, name: str = "timeout") -> float:
    """Check a user's timeout, and return it in seconds, with infinity for 0."""
    if not isinstance(timeout, float | int | numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, but got {timeout!r}.")
    if not timeout >= 0:
        raise ValueError(f"{name} must be positive, or 0 for no limit, but got {timeout!r}.")
    return float(timeout) if 0 < timeout < _LONGEST_WAIT else math.inf


@dataclass
class RpcBackendOptions:
    """What every backend's options have: the default timeout of a call, and where workers meet."""

    rpc_timeout: float = DEFAULT_TIMEOUT
    init_method: str = "env://"

    def __post_init__(self) -> None:
        limit_of(self.rpc_timeout, "rpc_timeout")


@dataclass(kw_only=True)
class SocketBackendOptions(RpcBackendOptions):
    """Options of the default backend, described in docs/rpc.md."""

    secret: str | None = field(default=None, repr=False)
    join_timeout: float = 600.0
    failure_timeout: float = 30.0
    max_message_bytes: int = 16 << 30
    transport: str | None = None
    interface: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    tls_authority: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limit_of(self.join_timeout, "join_timeout")
        if not 3 <= self.failure_timeout <= 86400:
            raise ValueError(f"failure_timeout must be 3 to 86400 seconds, but got {self.failure_timeout!r}.")
        if self.max_message_bytes < 1 << 20:
            raise ValueError(f"max_message_bytes must be at least 1 MiB, but got {self.max_message_bytes!r}.")
        if self.tls_certificate is None and (self.tls_key or self.tls_authority):
            raise ValueError("tls_key and tls_authority need a tls_certificate.")


@dataclass(kw_only=True)
class FaultyBackendOptions(SocketBackendOptions):
    """Options of the backend for tests: chances per message, and the longest delay in seconds."""

    seed: int = 0
    delay: float = 0.005
    drop: float = 0.2
    duplicate: float = 0.2
    drop_calls: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        limit_of(self.delay, "delay")
        for name in ("drop", "duplicate", "drop_calls"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be a chance from 0 to 1, but got {getattr(self, name)!r}.")
