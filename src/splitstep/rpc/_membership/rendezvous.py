"""Tells newcomers the address of the member that admits them: the rendezvous server."""

import abc
import fcntl
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import IO
from urllib.parse import parse_qs, unquote, urlsplit

from splitstep.rpc._transport.network import Address, is_loopback, listen
from splitstep.rpc._transport.stream import abort, closed_on_fork

_MARK = "splitstep-rendezvous"


class Rendezvous(abc.ABC):
    """A place where one worker publishes the rendezvous server's address, and others read it.

    `host` picks the interface to listen on, and decides whether a secret may be made on first use.
    """

    host: str | None = None  # None: loopback, unless the user names an interface.
    may_host = True

    @abc.abstractmethod
    def claim(self, address: Address, accept_from: Callable[[socket.socket], None]) -> None:
        """Become the one that `find` leads to, or raise OSError if that is or must be another worker."""

    @abc.abstractmethod
    def find(self) -> Address | None:
        """Return the server's address, if known. It may be stale: ask again when nobody answers."""

    @abc.abstractmethod
    def release(self) -> None:
        """Give up the claim, if this worker has it."""


class TcpRendezvous(Rendezvous):
    """A rendezvous at a host and port that every worker knows."""

    host: str

    def __init__(self, host: str, port: int) -> None:
        self.host = host
        self._port = port
        self._listeners: list[socket.socket] = []

    def claim(self, address: Address, accept_from: Callable[[socket.socket], None]) -> None:
        self._listeners = [listen(self.host, self._port)]
        # A host's own name often means loopback to itself, while the others come to the interface.
        if is_loopback(self.host) and not is_loopback(address.host):
            self._listeners.append(listen(address.host, self._port))
        for listener in self._listeners:
            accept_from(listener)

    def find(self) -> Address:
        return Address(self.host, self._port)

    def release(self) -> None:
        while self._listeners:
            abort(self._listeners.pop())

    def __str__(self) -> str:
        return f"tcp://{self.find()}"


class FileRendezvous(Rendezvous):
    """A rendezvous in a file, which the server's host locks until it leaves or dies."""

    def __init__(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise ValueError(f"The directory of init_method's file does not exist: {path.parent}")
        self._path = path
        self._file: IO[str] | None = None

    def claim(self, address: Address, accept_from: Callable[[socket.socket], None]) -> None:
        file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                raise FileNotFoundError("its last user has just removed it")
            if (start := file.buffer.read(len(_MARK))) and start != _MARK.encode():
                raise ValueError(f"{self._path} holds something else. Give init_method a file of its own.")
            file.seek(0)
            file.truncate()
            file.write(f"{_MARK} {address.host} {address.port}\n")
            file.flush()
            os.fsync(file)
        except BaseException:
            file.close()
            raise
        closed_on_fork.add(file)
        self._file = file

    def find(self) -> Address | None:
        try:
            _, host, port = self._path.read_text().split()
            return Address(host, int(port))
        except (FileNotFoundError, ValueError):
            return None

    def release(self) -> None:
        if self._file is not None:
            self._path.unlink(missing_ok=True)
            self._file.close()
            self._file = None

    def __str__(self) -> str:
        return f"file://{self._path}"


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise ValueError(f"init_method 'env://': environment variable {name} expected, but not set.")
    return os.environ[name]


def _integer(text: str, name: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, but got {text!r}.")
    return int(text)


def place_in_group(init_method: str, rank: int, world_size: int | None) -> tuple[int, int | None]:
    """Fill in what is not given (-1 or None) from the URL's query, or for env:// from the environment."""
    url = urlsplit(init_method)
    given = {key: values[-1] for key, values in parse_qs(url.query).items()}
    if rank == -1:
        if "rank" not in given and url.scheme != "env":
            raise ValueError(f"init_method {init_method!r}: rank parameter missing. Pass rank= to init_rpc.")
        rank = _integer(given.get("rank") or _variable("RANK"), "The rank")
    if world_size in (None, -1):
        text = given.get("world_size") or (os.environ.get("WORLD_SIZE") if url.scheme == "env" else None)
        world_size = _integer(text, "The world size") if text else None
    return rank, world_size


def rendezvous_at(init_method: str) -> Rendezvous:
    """Return the rendezvous that an `init_method` names."""
    url = urlsplit(init_method)
    if url.scheme == "file" and url.path:
        return FileRendezvous(Path(unquote(url.path)))
    if url.scheme == "env":
        host, port = _variable("MASTER_ADDR"), _integer(_variable("MASTER_PORT"), "MASTER_PORT")
    elif url.scheme == "tcp" and url.hostname and url.port is not None:
        host, port = url.hostname, url.port
    else:
        raise ValueError(
            f"init_method must be env://, tcp://HOST:PORT or file:///PATH, but got {init_method!r}."
        )
    if not 0 < port < 65536:
        raise ValueError(f"The master's port must be from 1 to 65535, but got {port}.")
    return TcpRendezvous(host, port)
