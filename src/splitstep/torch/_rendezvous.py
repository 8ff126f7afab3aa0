"""The rendezvous of a group whose address a process group, or torchrun, may be using too."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from urllib.parse import unquote, urlsplit

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from splitstep.rpc._membership.rendezvous import FileRendezvous, Rendezvous, TcpRendezvous, rendezvous_at
from splitstep.rpc._transport.network import Address, resolve

_KEY = "splitstep/rendezvous"
_PATIENCE = timedelta(seconds=10)


class StoreRendezvous(Rendezvous):
    """A rendezvous in PyTorch's `TCPStore`, which process groups at that port share.

    The store has no authentication, so it holds nothing else: workers still prove the secret to each other.
    """

    def __init__(self, master: Address, rank: int, world_size: int | None) -> None:
        self._master = master
        self._rank = rank
        self._store: TCPStore | None = None
        variable = os.environ.get
        self._under_torchrun = (  # Its agent serves the store.
            variable("TORCHELASTIC_USE_AGENT_STORE") == "True" and variable("MASTER_PORT") == str(master.port)
        )
        # torchrun names the master by its host's name even on one host, where loopback needs no set secret.
        one_host = variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE") == str(world_size)
        self.host = "127.0.0.1" if one_host else master.host

    def claim(self, address: Address, accept_from: Callable[[socket.socket], None]) -> None:
        if self._rank != 0:
            raise OSError("only rank 0 keeps the store")
        try:
            self._store = self._open(serve=not self._under_torchrun)
            self._store.set(_KEY, f"{address.host} {address.port}")
        except DistError as error:
            raise OSError(str(error).partition("\n")[0]) from error

    def find(self) -> Address | None:
        try:
            if self._store is None:
                # TCPStore would wait too, but with long pauses and pages of warnings.
                socket.create_connection((self._master.host, self._master.port), _PATIENCE.seconds).close()
                self._store = self._open(serve=False)
            if not self._store.check([_KEY]):
                return None
            host, port = self._store.get(_KEY).decode().split()
        except DistError:  # The store of an earlier group has closed.
            self._store = None
            return None
        return Address(host, int(port))

    def release(self) -> None:
        self._store = None

    def __str__(self) -> str:
        return f"tcp://{self._master}"

    def _open(self, serve: bool) -> TCPStore:
        return TCPStore(
            resolve(self._master.host)[1],
            self._master.port,
            is_master=serve,
            timeout=_PATIENCE,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )


class _BesideFileStore(FileRendezvous):
    """A rendezvous in files beside a path, since a process group's `FileStore` may have the path itself."""

    def __init__(self, path: str, fixed: bool) -> None:
        super().__init__(Path(f"{path}.splitstep"))
        self._fixed = fixed
        self._mark = Path(f"{path}.splitstep-fixed")  # It outlives a rank 0 that ends before its group.
        self._marked = False

    def claim(self, address: Address, accept_from: Callable[[socket.socket], None]) -> None:
        if not self._fixed and self._mark.exists():
            raise RuntimeError(
                "RPC group mixes statically and dynamically initialized members which is not supported. "
                f"Give world_size to all workers or to none. If {self._mark} is an ended job's, remove it."
            )
        super().claim(address, accept_from)
        if self._fixed:
            self._mark.touch()
            self._marked = True

    def release(self) -> None:
        if self._marked:
            self._marked = False
            self._mark.unlink(missing_ok=True)
        super().release()


def shared_rendezvous(init_method: str, rank: int, world_size: int | None) -> Rendezvous:
    """Return the rendezvous for an `init_method` that a process group may share."""
    plain = rendezvous_at(init_method)
    if isinstance(plain, TcpRendezvous):
        return StoreRendezvous(plain.find(), rank, world_size)
    return _BesideFileStore(unquote(urlsplit(init_method).path), world_size is not None)
