"""Listens and dials. Only connections that have proved the secret leave this module."""

import contextlib
import errno
import fcntl
import ipaddress
import os
import secrets
import socket
import ssl
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from splitstep.rpc._errors import RefusedError
from splitstep.rpc._interrupts import Lock, WeakList
from splitstep.rpc._options import SocketBackendOptions
from splitstep.rpc._threads import ThreadPool, log

from . import handshake
from .channel import MAX_HEAD_BYTES, Channel, MessageStats
from .memory import PrivatePool
from .stream import Stream, abort, closed_on_fork

HANDSHAKE_SECONDS = 5.0
MAX_UNAUTHENTICATED = 256  # Connections that have yet to prove the secret. One more evicts the oldest.
_TLS_HANDSHAKE_BYTES = 1 << 15
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Address:
    """Where an agent listens."""

    host: str
    port: int
    local_name: str | None = None  # Of an abstract Unix socket, which only the same host can reach.

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """Return one address for a name, the same on every worker: IPv4 if it has both."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise RuntimeError(f"Cannot find an address for {host!r}: {error.strerror}.") from error
    return min((family, str(address[0])) for family, _, _, _, address in found)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)[1]).is_loopback


def listening_host(master: str, interface: str | None) -> str:
    """Return the address of the named interface, or else of the one that reaches the master."""
    if interface is not None:
        if interface not in (name for _, name in socket.if_nameindex()):
            return resolve(interface)[1]
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
            except OSError as error:
                raise RuntimeError(
                    f"Interface {interface!r} has no IPv4 address. Name an address."
                ) from error
        return socket.inet_ntoa(answer[20:24])
    family, address = resolve(master)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))  # This sends nothing: it only picks a route.
        except OSError as error:
            raise RuntimeError(f"No interface reaches the master at {master}: {error.strerror}.") from error
        return str(probe.getsockname()[0])


def listen(host: str, port: int) -> socket.socket:
    family, address = resolve(host)
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def keep_alive(sock: socket.socket, failure_timeout: float) -> None:
    """Have the kernel end the connection if the other host stops answering, whatever its process does."""
    if sock.family == socket.AF_UNIX:
        return
    interval = max(1, int(failure_timeout / 10))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": max(1, int(failure_timeout / interval) - 2),
        "TCP_USER_TIMEOUT": int(1000 * (failure_timeout - 1.5 * interval)),
    }
    for name, value in settings.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _tls_context(options: SocketBackendOptions, server_side: bool) -> ssl.SSLContext | None:
    if options.tls_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # The job's authority vouches for a worker, whatever its host.
    context.verify_mode = ssl.CERT_REQUIRED
    if server_side:
        context.num_tickets = 0
    try:
        context.load_cert_chain(options.tls_certificate, options.tls_key)
        context.load_verify_locations(options.tls_authority or options.tls_certificate)
    except OSError as error:
        raise RuntimeError(f"Cannot load tls_certificate, tls_key or tls_authority: {error}") from error
    return context


def _same_user(sock: socket.socket) -> bool:
    """Whether this user holds the other end. Abstract sockets have no permissions to ensure it."""
    _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())


class Network:
    """All the sockets of an agent, which it opens, authenticates and closes."""

    def __init__(self, options: SocketBackendOptions, master: str | None, threads: ThreadPool) -> None:
        transport = options.transport or os.environ.get("SPLITSTEP_TRANSPORT") or "auto"
        if transport not in ("auto", "tcp"):
            raise ValueError(
                f"transport (SPLITSTEP_TRANSPORT) must be 'auto' or 'tcp', but got {transport!r}."
            )
        interface = options.interface or os.environ.get("SPLITSTEP_INTERFACE") or None
        master = master or listening_host("127.0.0.1", interface)
        self._secret = handshake.find_secret(options.secret, is_loopback(master))
        self._host = listening_host(master, interface)
        self._local = transport == "auto" and sys.platform == "linux"
        self._tls = {side: _tls_context(options, side) for side in (False, True)}
        # Senders enforce the limit. This one is for corrupt frames, and leaves room for errors and notes.
        self._max_bytes = max(options.max_message_bytes, MAX_HEAD_BYTES)
        self._threads = threads
        self._pool = PrivatePool()
        self._lock = Lock()
        self._sockets: WeakList[socket.socket] = WeakList()
        self._channels: WeakList[Channel] = WeakList()
        self._unauthenticated: dict[socket.socket, None] = {}
        self._closed = False
        self.traffic = MessageStats()

    def open(self, on_connection: Callable[[Channel], None]) -> Address:
        """Start listening. `on_connection` runs on its own thread for each accepted channel, and owns it."""
        self._on_connection = on_connection
        try:
            listener = listen(self._host, 0)
        except OSError as error:
            raise RuntimeError(f"Cannot listen on {self._host}: {error.strerror}.") from error
        port = listener.getsockname()[1]
        self.accept_from(listener)
        if not self._local:
            return Address(self._host, port)
        name = f"\0splitstep-{secrets.token_hex(16)}"
        try:
            self.accept_from(socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN))
        except OSError:
            return Address(self._host, port)
        return Address(self._host, port, name)

    def accept_from(self, listener: socket.socket) -> None:
        self._track(listener)
        self._threads.run(self._accept, listener)

    def dial(self, address: Address, deadline: float, track: Callable[[socket.socket], None]) -> Channel:
        """Connect to an agent. `track` sees the socket first, so that another thread can abort the wait."""
        sock = self._dial_local(address)
        try:
            if sock is None:
                family, host = resolve(address.host)
                sock = socket.socket(family)
                # The port that this gets must not keep a master from listening there.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._track(sock)
            track(sock)
            if sock.family != socket.AF_UNIX:
                sock.settimeout(min(max(deadline - time.monotonic(), 0.001), HANDSHAKE_SECONDS))
                sock.connect((host, address.port))
            return self._authenticate(sock, False, deadline)
        except BaseException as error:
            if sock is not None:
                sock.close()
            if isinstance(error, RefusedError | ssl.SSLError):
                hint = "" if isinstance(error, RefusedError) else ". Give every worker the same TLS options"
                raise RefusedError(f"Cannot connect to {address}: {error}{hint}.") from None
            raise

    def trim(self) -> None:
        self._pool.trim()
        for channel in self._channels:
            channel.trim()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            sockets = list(self._sockets)
        for sock in sockets:
            abort(sock)
        self._pool.trim(0)

    def _dial_local(self, address: Address) -> socket.socket | None:
        if not self._local or address.local_name is None:
            return None
        sock = socket.socket(socket.AF_UNIX)
        sock.setblocking(False)
        if sock.connect_ex(address.local_name) == 0 and _same_user(sock):
            return sock
        sock.close()
        return None

    def _track(self, sock: socket.socket) -> None:
        closed_on_fork.add(sock)
        with self._lock:
            self._sockets.add(sock)
            if self._closed:
                sock.close()

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while not self._closed:
                try:
                    sock, origin = listener.accept()
                except OSError as error:
                    if error.errno in (errno.EINVAL, errno.EBADF):
                        return
                    log.warning("Cannot accept a connection: %s", error)
                    time.sleep(0.5)
                    continue
                self._track(sock)
                with self._lock:
                    if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
                        oldest = next(iter(self._unauthenticated))
                        del self._unauthenticated[oldest]
                        abort(oldest)
                    self._unauthenticated[sock] = None
                try:
                    self._threads.run(self._admit, sock, origin)
                except RuntimeError as error:  # The system has no thread to spare. A member dials again.
                    log.warning("Cannot accept a connection: %s", error)
                    sock.close()

    def _admit(self, sock: socket.socket, origin: object) -> None:
        try:
            channel = self._authenticate(sock, True, time.monotonic() + HANDSHAKE_SECONDS)
        except (OSError, RefusedError) as error:
            log.info("Refused a connection from %r: %s", origin, error)
            if isinstance(error, ssl.SSLError):  # So that a worker without TLS can tell what it met.
                with contextlib.suppress(OSError):
                    sock.send(bytes(handshake.GREETING.size), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            sock.close()
            return
        finally:
            self._forget_unauthenticated(sock)
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            on_failure.callback(channel.close)
            self._on_connection(channel)
            on_failure.pop_all()

    def _forget_unauthenticated(self, sock: socket.socket) -> None:
        with self._lock:
            self._unauthenticated.pop(sock, None)

    def _authenticate(self, sock: socket.socket, server_side: bool, deadline: float) -> Channel:
        stream = Stream(sock, self._threads)
        if not stream.local:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (context := self._tls[server_side]) is not None:
                stream.start_tls(context, server_side, deadline, _TLS_HANDSHAKE_BYTES)
        if server_side:  # A member dials again only if it is hung up on before the handshake ends.
            handshake.challenge(stream, self._secret, deadline, lambda: self._forget_unauthenticated(sock))
        else:
            handshake.greet(stream, self._secret, deadline)
        channel = Channel(stream, self._pool, self.traffic, self._max_bytes)
        self._channels.add(channel)
        return channel
