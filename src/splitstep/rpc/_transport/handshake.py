"""The job's secret, and the proof of it that opens every connection.

Each side sends a greeting with a fresh nonce, then an HMAC of its role and both greetings. The dialler proves
itself first, so a stranger who connects learns nothing to guess the secret from. Nothing here is unpickled.
A proof holds for one listening address, so whoever gets a worker to dial them cannot pass its proof on.
"""

import contextlib
import hmac
import os
import secrets
import stat
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

from splitstep.rpc._errors import RefusedError

from .stream import Stream

VERSION = 3
MAGIC = b"splitstp"
GREETING = struct.Struct("<8sH32s")
_PROOF_BYTES = 32


def find_secret(given: str | None, loopback: bool) -> bytes:
    """Return the secret: as given, from the environment, or from a file that is made if `loopback`."""
    secret = os.environ.get("SPLITSTEP_SECRET") or None if given is None else given
    if secret is None:
        path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "splitstep", "secret")
        if not path.exists():
            if not loopback:
                raise RuntimeError(
                    "The workers meet at an address other than loopback, so they need a secret. "
                    "Set SPLITSTEP_SECRET to one long random string on all of them, "
                    f"or put it in {path} (mode 0600)."
                )
            _make_secret(path)
        status = path.stat()
        if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise RuntimeError(f"The secret in {path} must belong to you alone. Run: chmod 600 {path}")
        secret = path.read_text().strip()
    if not isinstance(secret, str) or not secret:
        raise ValueError("The secret must be a string that is not empty.")
    return secret.encode()


def _make_secret(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(32))
        draft.flush()
        with contextlib.suppress(FileExistsError):  # Workers that start together all take the first one's.
            os.link(draft.name, path)


def greet(stream: Stream, secret: bytes, deadline: float) -> None:
    """Prove the secret to the listener on a dialled connection, and check the listener's proof."""
    secret = _secret_at(secret, stream.socket.getpeername())
    mine = _greeting()
    _write(stream, mine)
    theirs = stream.read(GREETING.size, deadline)
    if theirs == mine:
        raise ConnectionError("it connected to itself")  # TCP can, when a closed local port is dialled.
    _check_greeting(theirs)
    _write(stream, _proof(secret, b"dialler", mine, theirs))
    if not hmac.compare_digest(
        stream.read(_PROOF_BYTES, deadline), _proof(secret, b"listener", mine, theirs)
    ):
        raise RefusedError(
            "it has another secret, or is behind a proxy or NAT. Give every worker the same SPLITSTEP_SECRET"
        )


def challenge(
    stream: Stream, secret: bytes, deadline: float, proven: Callable[[], None] = lambda: None
) -> None:
    """Check a dialler's proof of the secret, call `proven`, and only then prove the secret in return."""
    secret = _secret_at(secret, stream.socket.getsockname())
    mine = _greeting()
    theirs = stream.read(len(MAGIC), deadline)
    if theirs == MAGIC:
        theirs += stream.read(GREETING.size - len(MAGIC), deadline)
    _write(stream, mine)  # Also to a stranger or another version, which can then say what it met.
    _check_greeting(theirs)
    if not hmac.compare_digest(stream.read(_PROOF_BYTES, deadline), _proof(secret, b"dialler", theirs, mine)):
        _write(stream, bytes(_PROOF_BYTES))
        raise RefusedError("it has another secret")
    proven()
    _write(stream, _proof(secret, b"listener", theirs, mine))


def _secret_at(secret: bytes, listener: object) -> bytes:
    address = listener[:2] if isinstance(listener, tuple) else listener  # IPv6's scope differs by host.
    return hmac.digest(secret, repr(address).encode(), "sha256")


def _greeting() -> bytes:
    return GREETING.pack(MAGIC, VERSION, secrets.token_bytes(32))


def _check_greeting(greeting: bytes) -> None:
    if not greeting.startswith(MAGIC):
        raise RefusedError("it does not speak splitstep's protocol, or only one side uses TLS")
    version = GREETING.unpack(greeting)[1]
    if version != VERSION:
        raise RefusedError(f"it speaks protocol version {version}, and this worker {VERSION}")


def _proof(secret: bytes, role: bytes, dialler: bytes, listener: bytes) -> bytes:
    return hmac.digest(secret, role + dialler + listener, "sha256")


def _write(stream: Stream, data: bytes) -> None:
    with stream.lock:
        stream.write([data], 1.0)
