"""Serves calls. A function runs on the thread that read its request, which saves a hand-off.

On a pipeline, the connection that a peer's asynchronous calls share, more requests may wait behind it. If it
is still running a tick later, another thread takes over the reading, and gives each request a thread of its
own until the slow one ends.
"""

import contextlib
import functools
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

from splitstep.rpc._hooks import Hooks
from splitstep.rpc._membership.peer import Peer
from splitstep.rpc._serialization.failure import Relayed, RemoteFailure
from splitstep.rpc._serialization.flat import MARK, load_call
from splitstep.rpc._serialization.pickling import loads
from splitstep.rpc._threads import ThreadPool, log
from splitstep.rpc._transport.channel import ERROR, NOTES, RESULT, Channel, Frame

from .codec import Codec, called_in, describe
from .references import OwnedValue, References

ASYNC_MARK = "_wrapped_async_rpc_function"  # PyTorch's decorator sets the same, so either one works.
MAX_RUNNING = 10_000  # Requests from pipelines that each have a thread.
_CROWDED_BYTES = 1024  # With this much still to be served, small replies are sent in batches.
_TICK_SECONDS = 0.002
_NONE = pickle.dumps(None)


class Deferred:
    """Returned by a function whose result is that of a future."""

    def __init__(self, future: Any) -> None:
        if not hasattr(future, "add_done_callback"):
            raise RuntimeError(
                f"A function decorated with async_execution must return a Future, but got {type(future)}."
            )
        self.future = future


class _Serving(threading.local):
    agent: Any = None


serving = _Serving()  # The agent whose request this thread is running.


class _Pipeline:
    """The connection for a peer's asynchronous calls. It is `stalled` while a slow one has its reader."""

    def __init__(self, peer: Peer, channel: Channel) -> None:
        self.peer = peer
        self.channel = channel
        self.stalled = False


class Callee:
    """The server side of an agent: it runs requests and sends their replies."""

    def __init__(
        self, agent: Any, name: str, codec: Codec, references: References, hooks: Hooks, threads: ThreadPool
    ):
        self._agent = agent
        self._name = name
        self._codec = codec
        self._references = references
        self._hooks = hooks
        self._threads = threads
        # Requests running on a pipeline's reader. Whoever removes one goes on reading that pipeline.
        self._inline: dict[tuple[int, int], _Pipeline] = {}
        self._apart: set[tuple[int, int]] = set()
        self._watching = False
        self._started = 0
        self._wanted = threading.Event()
        self._closed = False

    def serve(self, peer: Peer, channel: Channel, shared: bool) -> None:
        """Answer a connection's requests until it closes. `shared` says that it is a pipeline."""
        peer.track(channel.stream.socket)
        if shared:
            self._read_pipeline(_Pipeline(peer, channel))
            return
        serving.agent = self._agent
        with contextlib.closing(channel), contextlib.suppress(OSError):
            while True:
                self.on_request(peer, channel, channel.receive(), False)

    def on_request(self, peer: Peer, channel: Channel, frame: Frame, batch: bool) -> None:
        """Run one request and reply to it. With `batch`, the reply may wait to share a system call."""
        kind, number, meta, body, buffers = frame
        if kind == NOTES:
            if isinstance(body, Exception):  # The sender posts the batch again.
                self._fail(channel, number, None, body)
                return
            self._references.receive(peer, *pickle.loads(body))
            self.respond(channel, (RESULT, number, b"", _NONE, ()), batch)
            return
        owned = context = function = None
        run = self._hooks.run
        try:
            if not meta:
                _, function, args, kwargs = self._read_call(body, buffers, ())
                value = run(None, function, args, kwargs)
            else:
                details = pickle.loads(meta)
                context = details[1]
                if details[2] is not None:
                    owned = self._references.start_creation(peer, *details[2])
                rrefs = self._codec.redeem(details, peer)
                with _NO_CONTEXT if context is None else self._hooks.serving(peer.info, context):
                    _, function, args, kwargs = self._read_call(body, buffers, rrefs)
                    value = run(context, function, args, kwargs)
            if type(value) is not Deferred and hasattr(function, ASYNC_MARK):
                value = Deferred(value)
            if type(value) is Deferred:
                resume = functools.partial(self._resume, peer, channel, number, function, context, owned)
                value.future.add_done_callback(resume)
                return
        except BaseException as error:
            self._fail(channel, number, owned, error)
        else:
            self._succeed(peer, channel, number, function, context, owned, value, batch)

    def respond(self, channel: Channel, frame: Frame, batch: bool) -> None:
        """Send a reply, or else the reason why it cannot be sent, or else hang up."""
        try:
            channel.send(frame, batch)
        except Exception as cause:
            self._codec.cancel(frame)
            if isinstance(cause, OSError) or frame[0] == ERROR:
                channel.abort()
            else:
                self._fail(channel, frame[1], None, RuntimeError(f"Cannot send the result: {cause!r}"))

    def watch(self) -> None:
        """Until closed, give a new reader to each pipeline whose reader is in a slow function."""
        while self._wanted.wait() and not self._closed:
            started, running = self._started, list(self._inline)
            time.sleep(_TICK_SECONDS)
            for key in running:
                if (pipeline := self._inline.get(key)) is not None:
                    self._take_over(key, pipeline)
            if started == self._started and not self._closed:
                self._wanted.clear()
                self._watching = False
                if self._inline or self._closed:
                    self._wanted.set()
            pipeline = None

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def _take_over(self, key: tuple[int, int], pipeline: _Pipeline) -> None:
        pipeline.stalled = True
        if self._inline.pop(key, None) is None:
            pipeline.stalled = False
            return
        while not self._closed:
            with contextlib.suppress(RuntimeError):  # With no thread to spare, wait for one to come free.
                return self._threads.run(self._read_pipeline, pipeline)
            time.sleep(_TICK_SECONDS)

    def _read_pipeline(self, pipeline: _Pipeline) -> None:
        peer, channel, inline = pipeline.peer, pipeline.channel, self._inline
        serving.agent = self._agent
        try:
            while True:
                frame = channel.receive()
                if pipeline.stalled:
                    self._hand_off(peer, channel, frame)
                    del frame
                    continue
                self._started += 1
                key = peer.uid, frame[1]
                inline[key] = pipeline
                if not self._watching:
                    self._watching = True
                    self._wanted.set()
                self.on_request(peer, channel, frame, channel.buffered > _CROWDED_BYTES)
                del frame
                if inline.pop(key, None) is None:
                    pipeline.stalled = False
                    return
        except Exception as error:
            if not isinstance(error, ConnectionResetError) and not peer.gone:
                log.warning("Dropped a connection from %s: %r", peer.info.name, error)
            channel.close()

    def _hand_off(self, peer: Peer, channel: Channel, frame: Frame) -> None:
        self._apart.add((peer.uid, frame[1]))
        try:
            if len(self._apart) > MAX_RUNNING:
                raise RuntimeError(
                    f"Worker {self._name!r} is running {MAX_RUNNING} calls at once, and refused this one. "
                    "Wait for some calls before making more, or use async_execution."
                )
            self._threads.run(self._run_apart, peer, channel, frame)
        except RuntimeError as error:  # Also when the system has no more threads. Only this call need fail.
            self._apart.discard((peer.uid, frame[1]))
            if frame[2]:
                self._codec.redeem(pickle.loads(frame[2]), peer)
            self._fail(channel, frame[1], None, error)

    def _run_apart(self, peer: Peer, channel: Channel, frame: Frame) -> None:
        serving.agent = self._agent
        try:
            self.on_request(peer, channel, frame, False)
        finally:
            self._apart.discard((peer.uid, frame[1]))

    def _resume(
        self,
        peer: Peer,
        channel: Channel,
        number: int,
        function: Any,
        context: Any,
        owned: OwnedValue | None,
        future: Any,
    ) -> None:
        try:
            value = future.wait() if hasattr(future, "wait") else future.result()
        except BaseException as error:
            self._fail(channel, number, owned, error)
        else:
            self._succeed(peer, channel, number, function, context, owned, value, False)

    def _succeed(
        self,
        peer: Peer,
        channel: Channel,
        number: int,
        function: Any,
        context: Any,
        owned: OwnedValue | None,
        value: Any,
        batch: bool,
    ) -> None:
        if owned is not None:
            owned._settle(value, None)
            self.respond(channel, (RESULT, number, b"", _NONE, ()), batch)
            return
        try:
            frame = self._codec.encode(RESULT, number, value, peer, context, [], True)
        except BaseException as cause:
            error = RuntimeError(f"Cannot send the result of {describe(function)}: {cause}")
            error.__cause__ = cause
            self._fail(channel, number, None, error)
            del error
        else:
            self.respond(channel, frame, batch)

    def _fail(self, channel: Channel, number: int, owned: OwnedValue | None, error: BaseException) -> None:
        try:
            failure = RemoteFailure.of(error, self._name)
            body = pickle.dumps(failure, 5)
        except Exception:  # As with no memory for the exception's fields.
            failure = RemoteFailure(self._name, type(error).__name__, "(The traceback is missing.)", None)
            body = pickle.dumps(failure, 5)
        if not isinstance(error, Relayed):
            with contextlib.suppress(Exception):  # The reply matters more.
                self._hooks.raised(failure)
        if owned is not None:
            owned.fail(failure)  # It is raised when the value is used.
            self.respond(channel, (RESULT, number, b"", _NONE, ()), False)
        else:
            self.respond(channel, (ERROR, number, b"", body, ()), False)

    def _read_call(self, body: Any, buffers: Any, rrefs: Sequence[Any]) -> Any:
        if isinstance(body, Exception):
            raise RuntimeError(f"Worker {self._name!r} cannot receive the call: {body}")
        try:
            return load_call(body, buffers) if body[-1] == MARK else loads(body, buffers, rrefs)
        except Exception as error:
            raise RuntimeError(
                f"Worker {self._name!r} cannot unpickle the call of {called_in(body)}: {error!r}. "
                "The RPC pickler does not serialize the code of named functions and classes, "
                "so the callee must define or be able to import them."
            ) from error


_NO_CONTEXT = contextlib.nullcontext()
