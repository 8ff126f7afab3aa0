"""Nothing is unpickled for a peer that has not proved the secret, and no bytes confuse the parsers."""

import contextlib
import os
import pickle
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from splitstep import rpc
from splitstep.rpc._agent import start_agent
from splitstep.rpc._errors import RefusedError
from splitstep.rpc._threads import ThreadPool
from splitstep.rpc._transport import handshake, network
from splitstep.rpc._transport.channel import CALL, GROUP, HEADER, Channel, MessageStats
from splitstep.rpc._transport.memory import PrivatePool
from splitstep.rpc._transport.stream import Stream
from tests.rpc.cluster import SECRET, agents, free_port, self_signed


@pytest.fixture
def agent(tmp_path):
    with agents(tmp_path, 1) as (only,):
        yield only
        assert only.rpc_sync(0, abs, (-1,)) == 1


def connect(agent):
    address = agent.group.me.details.address
    return socket.create_connection((address.host, address.port), timeout=30)


def read_to_end(sock):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := sock.recv(4096):
            received += data
    return received


@contextlib.contextmanager
def stream_of(data):
    """A stream that yields `data` and then ends."""
    near, far = socket.socketpair()
    with near, far:
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        yield Stream(near, ThreadPool("test"))


def mutate(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(min(len(data), chance.choice([40, len(data)])) or 1)
        data[at : at + chance.choice([1, 1, 1, 0, 8, len(data)])] = chance.randbytes(
            chance.choice([1, 1, 0, 8])
        )
    return bytes(data)


def test_strangers_are_refused_before_anything_is_unpickled(agent, tmp_path):
    class Canary:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    body = pickle.dumps(Canary())
    frame = HEADER.pack(GROUP, 0, False, 0, 0, 0, len(body)) + body
    greeting = handshake.GREETING.pack(handshake.MAGIC, handshake.VERSION, bytes(32))
    for data in (b"GET / HTTP/1.1\r\n\r\n", frame, greeting + frame, greeting + bytes(32) + frame):
        with connect(agent) as sock:
            sock.sendall(data)
            assert len(read_to_end(sock)) <= len(greeting) + 32
    assert not (tmp_path / "unpickled").exists()


def test_silent_strangers_get_a_few_seconds_and_cannot_crowd_out_members(agent, monkeypatch):
    monkeypatch.setattr(network, "MAX_UNAUTHENTICATED", 4)
    monkeypatch.setattr(network, "HANDSHAKE_SECONDS", 0.5)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(connect(agent)) for _ in range(12)]
        assert agent.rpc_async(0, abs, (-2,)).wait() == 2
        assert [read_to_end(sock) for sock in silent] == [b""] * 12


def test_only_the_interface_that_reaches_the_master_is_listened_on(agent):
    listeners = [sock for sock in agent._network._sockets if sock.family == socket.AF_INET]
    assert {sock.getsockname()[0] for sock in listeners} == {"127.0.0.1"}


@pytest.mark.processes
@pytest.mark.parametrize("mistake", ["secret", "certificate", "no TLS"])
def test_a_misconfigured_worker_is_refused_and_the_job_goes_on(tmp_path, mistake):
    settings = {"init_method": f"tcp://127.0.0.1:{free_port()}", "secret": SECRET, "join_timeout": 60}
    plain = dict(settings)
    if mistake != "secret":
        settings |= self_signed(tmp_path)
    (tmp_path / "other").mkdir()
    wrong, problem = {
        "secret": (plain | {"secret": "another"}, "another secret"),
        "certificate": (plain | self_signed(tmp_path / "other"), "TLS"),
        "no TLS": (plain, "TLS"),
    }[mistake]
    with ThreadPoolExecutor() as pool:
        master = pool.submit(start_agent, "w0", 0, 2, **settings)
        try:
            with pytest.raises(RuntimeError, match=problem) as caught:
                start_agent("w1", 1, 2, **wrong | {"join_timeout": 10})
        finally:
            second = start_agent("w1", 1, 2, **settings)
        assert not isinstance(caught.value, TimeoutError)
        assert second.rpc_sync(0, abs, (-1,)) == 1
        second.shutdown(graceful=False)
        master.result().shutdown(graceful=False)


def test_a_proof_made_for_another_address_is_refused(agent):
    def forward(proxy):
        with proxy.accept()[0] as near, connect(agent) as far:
            for size in (handshake.GREETING.size, 32):
                far.sendall(near.recv(size, socket.MSG_WAITALL))
                near.sendall(far.recv(size, socket.MSG_WAITALL))

    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as pool:
        forwarding = pool.submit(forward, proxy)
        with (
            socket.create_connection(proxy.getsockname()) as sock,
            pytest.raises(RefusedError, match="proxy"),
        ):
            handshake.greet(Stream(sock, ThreadPool("test")), SECRET.encode(), time.monotonic() + 30)
        forwarding.result()


def test_the_listener_must_prove_itself_too():
    greeting = handshake.GREETING.pack(handshake.MAGIC, handshake.VERSION, bytes(32))
    with stream_of(greeting + b"x" * 32) as stream, pytest.raises(RefusedError, match="another secret"):
        handshake.greet(stream, b"secret", time.monotonic() + 30)


def test_another_protocol_version_is_named():
    greeting = handshake.GREETING.pack(handshake.MAGIC, 99, bytes(32))
    with stream_of(greeting) as stream, pytest.raises(RefusedError, match="version 99"):
        handshake.greet(stream, b"secret", time.monotonic() + 30)


def test_where_the_secret_comes_from(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("SPLITSTEP_SECRET", raising=False)
    with pytest.raises(RuntimeError, match="Set SPLITSTEP_SECRET"):
        handshake.find_secret(None, loopback=False)
    with ThreadPoolExecutor(8) as pool:
        [made] = set(pool.map(lambda _: handshake.find_secret(None, loopback=True), range(8)))
    assert handshake.find_secret(None, loopback=False) == made
    (tmp_path / "splitstep/secret").chmod(0o644)
    with pytest.raises(RuntimeError, match="chmod 600"):
        handshake.find_secret(None, loopback=True)
    monkeypatch.setenv("SPLITSTEP_SECRET", "variable")
    assert [handshake.find_secret(given, False) for given in (None, "option")] == [b"variable", b"option"]
    assert "hidden" not in repr(rpc.SocketBackendOptions(secret="hidden"))


@pytest.mark.parametrize("side", [handshake.greet, handshake.challenge])
def test_fuzzed_and_replayed_handshakes_are_refused(side):
    chance = random.Random(0)
    greeting = handshake._greeting()
    recorded = greeting + handshake._proof(b"secret", b"dialler", greeting, handshake._greeting())
    for data in [recorded, *(mutate(chance, recorded) for _ in range(1000))]:
        with stream_of(data) as stream, pytest.raises((RefusedError, ConnectionError)):
            side(stream, b"secret", time.monotonic() + 30)


def test_fuzzed_frames_are_parsed_or_refused(monkeypatch):
    monkeypatch.setattr("splitstep.rpc._transport.channel.MAX_HEAD_BYTES", 1 << 20)  # Less to allocate.

    def channel(stream):
        return Channel(stream, PrivatePool(), MessageStats(), 1 << 20)

    frames = [(CALL, 1, b"meta", b"body", [np.arange(70, dtype=np.uint8)] * 2), (CALL, 2, b"", b"small", [])]
    near, far = socket.socketpair()
    with near, far:
        sender = channel(Stream(near, ThreadPool("test")))
        for frame in frames:
            sender.send(frame)
        valid = far.recv(1 << 16)
    with stream_of(valid) as stream:
        receiver = channel(stream)
        np.testing.assert_equal([receiver.receive(), receiver.receive()], frames)

    chance = random.Random(0)
    for _ in range(2000):
        with stream_of(mutate(chance, valid)) as stream, pytest.raises(ConnectionError):
            receiver = channel(stream)
            for _ in valid:
                receiver.receive()
