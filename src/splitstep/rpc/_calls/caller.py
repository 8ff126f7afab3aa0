"""Makes calls: sends requests, matches replies, and ends the calls that get none.

A call that times out is over for its caller. Its reply is still read, since it may carry RRefs, and the
RRefs among its arguments are kept until then.
"""

import collections
import itertools
import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from splitstep.rpc._errors import RefusedError, RpcTimeoutError
from splitstep.rpc._future import Future
from splitstep.rpc._hooks import Hooks
from splitstep.rpc._interrupts import Condition, Event
from splitstep.rpc._membership.group import Group
from splitstep.rpc._membership.peer import Peer
from splitstep.rpc._serialization.flat import MARK, load_result
from splitstep.rpc._serialization.pickling import loads
from splitstep.rpc._threads import ThreadPool, seconds_until
from splitstep.rpc._transport.channel import CALL, ERROR, NOTES, Channel, Frame
from splitstep.rpc._transport.memory import IDLE_SECONDS
from splitstep.rpc._transport.network import Network

from .codec import Codec, describe

MAX_PENDING = 1_000_000
_CROWDED = 16  # With this many calls unanswered, small requests are sent in batches.
_VERDICT_SECONDS = 1.0  # How long a peer's link may take to explain why another connection broke.
_ALARM_SECONDS = 0.01

Request = tuple[Callable[..., Any], Any, Any]


class PendingCall(Future[Any]):
    """A request that is waiting for its reply."""

    def __init__(self, number: int, peer: Peer, function: Any, limit: float, kept: list[Any]) -> None:
        self.number = number
        self.peer = peer
        self.function = function
        self.limit = limit
        self.deadline = time.monotonic() + limit
        self.kept: list[Any] | None = kept


class Caller:
    """The client side of an agent: it sends requests and completes their futures."""

    def __init__(
        self, group: Group, network: Network, codec: Codec, hooks: Hooks, threads: ThreadPool
    ) -> None:
        self._group = group
        self._network = network
        self._codec = codec
        self._hooks = hooks
        self._threads = threads
        self._numbers = itertools.count()
        self._pending: dict[int, PendingCall] = {}
        self._active: dict[int, Peer] = {}  # Calls that are not over, or whose callbacks are running.
        self._made = 0
        self._draining = 0
        self._drained = Condition()
        self._alarm = math.inf
        self._alarm_moved = Event()
        self._stranded: list[tuple[Peer, list[Any]]] = []

    def call(self, peer: Peer, request: Request, limit: float, claim: Any = None) -> Any:
        """Call and wait, on a connection that is this thread's meanwhile. `claim` is kept until the reply."""
        deadline = time.monotonic() + limit
        number = next(self._numbers)
        kept: list[Any] = []
        self._made += 1
        self._active[number] = peer
        try:
            frame = self._encode(CALL, number, peer, request, kept, None)
            if claim is not None:
                kept.append(claim)
            channel, sent, waiting = None, False, False
            try:
                try:
                    channel = peer.idle.pop()
                except IndexError:
                    channel = peer.dial(self._network, self._group.me.uid, False, deadline)
                channel.send(frame, False, limit)
                sent = waiting = True
                if not channel.stream.wait(deadline):
                    raise TimeoutError
                waiting = False
                reply = channel.receive(deadline, True)
            except BaseException as error:
                if channel is None:
                    self._codec.cancel(frame)
                elif waiting:  # Timed out or interrupted.
                    self._threads.run(self._read_late, peer, channel, kept)
                else:
                    channel.close()
                    if isinstance(error, MemoryError) and not sent:
                        self._codec.cancel(frame)
                    elif kept:  # Nobody knows whether the request arrived.
                        self._stranded.append((peer, kept))
                if isinstance(error, OSError | RefusedError):
                    raise self._explain(error, peer, request[0], limit, deadline) from None
                if isinstance(error, MemoryError):
                    raise self._unsent(peer, request[0], error) from error
                raise
            channel.idle_since = deadline - limit if limit != math.inf else time.monotonic()
            peer.idle.append(channel)
            if peer.gone:
                peer.disconnect()
            return self._decode(reply, peer, request[0])
        finally:
            del self._active[number]  # Before any call, at which an interrupt could come.
            if self._draining:
                self._retire(number)

    def start(
        self,
        peer: Peer,
        request: Request,
        limit: float,
        kind: int = CALL,
        creates: Any = None,
        claim: Any = None,
    ) -> PendingCall:
        """Send a request on the pipeline. `claim` is kept until the reply."""
        if len(self._pending) >= MAX_PENDING:
            raise RuntimeError(f"{MAX_PENDING} calls are unanswered. Wait for some before making more.")
        number = next(self._numbers)
        kept: list[Any] = []
        call = PendingCall(number, peer, request[0], limit, kept)
        self._made += 1
        self._active[number] = peer
        try:
            frame = self._encode(kind, number, peer, request, kept, creates)
        except BaseException as error:
            if not peer.closed_to_calls:
                self._retire(number)
                raise
            self._finish(call, None, error)
            return call
        try:
            if claim is not None:
                kept.append(claim)
            self._pending[number] = call
            if call.deadline < self._alarm:
                self._alarm = call.deadline
                self._alarm_moved.set()
            self.transmit(peer, frame)
        except BaseException:  # Like a call that timed out, it may have been sent, but nothing waits for it.
            self._finish(call, None, RuntimeError(f"The call of {describe(request[0])} was interrupted."))
            raise
        return call

    def post_notes(self, peer: Peer, batch: Any) -> PendingCall:
        """Send a batch of reference-counting messages. The future fails if it must be sent again."""
        number = next(self._numbers)
        call = self._pending[number] = PendingCall(number, peer, None, math.inf, [])
        self.transmit(peer, (NOTES, number, b"", pickle.dumps(batch, 5), ()))
        return call

    def transmit(self, peer: Peer, frame: Frame) -> None:
        """Send a pending call's request on the pipeline, which is dialled on first use."""
        channel = peer.pipeline
        backlog = peer.unsent_bytes if channel is None else channel.stream.backlog_bytes
        if backlog > peer.max_message_bytes:
            problem = (
                f"Worker {peer.info.name!r} is not reading: over max_message_bytes wait to be sent to it."
            )
            self.reject(frame, RuntimeError(problem))
            return
        if channel is None:
            try:
                channel = self._queue(peer, frame)
            except (MemoryError, RuntimeError) as error:  # No memory for a copy, or no thread to dial.
                self._reject_unsent(peer, frame, error)
        if channel is not None:
            self._send(peer, channel, frame, len(self._pending) > _CROWDED)
        if peer.gone:
            self.reject(frame, self._lost(peer))

    def reject(self, frame: Frame, error: Exception) -> None:
        """End a call whose request will never arrive."""
        if (call := self._pending.pop(frame[1], None)) is not None:
            if not call.peer.gone:
                self._codec.cancel(frame)
            self._finish(call, None, error)
            call.kept = None

    def end_with(self, first: Future[Any], call: PendingCall) -> None:
        """Fail `call` with the error of the future `first`, if that has one."""
        if first._error is not None:
            self._finish(call, None, first._error)

    def on_reply(self, peer: Peer, frame: Frame) -> None:
        """Complete the pending call that a frame answers. A repeated reply is ignored."""
        call = self._pending.pop(frame[1], None)
        if call is None:
            return
        try:
            value = self._decode(frame, peer, call.function)
        except BaseException as error:
            self._finish(call, None, error.with_traceback(None))
        else:
            self._finish(call, value, None)
        call.kept = None

    def worker_gone(self, peer: Peer) -> None:
        """Fail every call that is waiting for a worker that has gone."""
        for number, call in self._pending.copy().items():
            if call.peer is peer and self._pending.pop(number, None) is not None:
                self._finish(call, None, self._lost(peer))
                call.kept = None
        self._stranded[:] = [entry for entry in self._stranded if entry[0] is not peer]
        self._alarm_moved.set()

    def drain(self, deadline: float, peer: Peer | None = None) -> int:
        """Wait until no call (to `peer`) is under way, and return how many have ever been made."""
        with self._drained:
            self._draining += 1
            try:
                while True:
                    made, busy = self._made, set(self._active.copy().values())
                    if (peer not in busy if peer else not busy) or self._group.closed:
                        return made
                    if not self._drained.wait(seconds_until(deadline)):
                        names = ", ".join(sorted(callee.info.name for callee in busy))
                        raise RpcTimeoutError(f"shutdown() timed out waiting for calls to {names}.")
            finally:
                self._draining -= 1

    def keep_time(self) -> None:
        """Until the group closes, end overdue calls and give back idle memory and connections."""
        trim_at = time.monotonic() + 1
        while not self._group.closed:
            self._alarm_moved.wait(max(min(self._alarm, trim_at) - time.monotonic(), _ALARM_SECONDS))
            self._alarm_moved.clear()
            now = time.monotonic()
            if now >= self._alarm:
                self._expire(now)
            if now >= trim_at:
                trim_at = now + 1
                self._trim(now)

    def _expire(self, now: float) -> None:
        self._alarm = math.inf
        for call in self._pending.copy().values():
            if call.deadline <= now:
                call.deadline = math.inf
                self._finish(call, None, self._timed_out(call.peer, call.function, call.limit))
            elif call.deadline < self._alarm:
                self._alarm = call.deadline

    def _trim(self, now: float) -> None:
        self._network.trim()
        for peer in list(self._group.members.values()):
            peer.close_idle(now - IDLE_SECONDS, keep=1)

    def _queue(self, peer: Peer, frame: Frame) -> Channel | None:
        """Keep a copy of a request until the pipeline is dialled. Return the pipeline if it just has been."""
        with peer.lock:
            if peer.pipeline is None and not peer.gone:
                if peer.dialler is None:
                    self._threads.run(self._run_pipeline, peer, dialler := object())
                    peer.dialler = dialler
                peer.unsent.append((*frame[:4], [buffer.copy() for buffer in frame[4]]))
                peer.unsent_bytes += len(frame[3]) + sum(buffer.size for buffer in frame[4])
            return peer.pipeline

    def _send(self, peer: Peer, channel: Channel, frame: Frame, batch: bool) -> None:
        try:
            channel.send(frame, batch)
        except OSError:
            channel.abort()  # The reader reports it.
        except MemoryError as error:
            self._reject_unsent(peer, frame, error)

    def _reject_unsent(self, peer: Peer, frame: Frame, cause: Exception) -> None:
        if (call := self._pending.get(frame[1])) is not None:
            self.reject(frame, self._unsent(peer, call.function, cause))

    def _encode(
        self, kind: int, number: int, peer: Peer, request: Request, kept: list[Any], creates: Any
    ) -> Frame:
        if peer.closed_to_calls and (peer.gone or peer is not self._group.me):
            raise self._lost(peer)
        context = self._hooks.context(peer.info)
        try:
            return self._codec.encode(kind, number, request, peer, context, kept, False, creates)
        except Exception as error:
            name = describe(request[0])
            raise RuntimeError(f"Cannot send the call of {name} to {peer.info.name!r}: {error}") from error

    def _decode(self, frame: Frame, peer: Peer, function: Any) -> Any:
        if isinstance(frame[3], Exception):
            if frame[2]:
                self._codec.redeem(pickle.loads(frame[2]), peer)
            raise RuntimeError(
                f"Cannot receive the result of {describe(function)} from {peer.info.name!r}: {frame[3]}"
            )
        if frame[0] == ERROR:
            raise self._hooks.error(pickle.loads(frame[3]))
        try:
            if frame[3][-1] == MARK:  # It has no RRefs.
                return load_result(frame[3], frame[4])
            if not frame[2]:
                return pickle.loads(frame[3], buffers=frame[4])
            return loads(frame[3], frame[4], self._codec.redeem(pickle.loads(frame[2]), peer))
        except Exception as error:
            if peer.gone:
                raise self._lost(peer) from None
            raise RuntimeError(
                f"Cannot unpickle the result of {describe(function)} from {peer.info.name!r}: {error!r}"
            ) from error

    def _finish(self, call: PendingCall, value: Any, error: BaseException | None) -> None:
        callbacks = call._settle(value, error)
        if callbacks:  # They may block, which this thread must not.
            try:
                self._threads.run(self._run_callbacks, call, callbacks)
            except RuntimeError:  # The system has no thread to spare, and to drop them would be worse.
                self._run_callbacks(call, callbacks)
        elif callbacks is not None:
            self._retire(call.number)

    def _run_callbacks(self, call: PendingCall, callbacks: Any) -> None:
        try:
            call._run(callbacks)
        finally:
            self._retire(call.number)

    def _retire(self, number: int) -> None:
        self._active.pop(number, None)
        if self._draining:
            with self._drained:
                self._drained.notify_all()

    def _run_pipeline(self, peer: Peer, dialler: object) -> None:
        with peer.lock:
            if peer.dialler is not dialler:  # The call that started this was interrupted.
                return
        try:
            channel = peer.dial(self._network, self._group.me.uid, True, math.inf)
        except Exception as error:  # It may be this worker's trouble, so later calls try again.
            with peer.lock:
                frames, peer.unsent = peer.unsent, collections.deque()
                peer.unsent_bytes, peer.dialler = 0, None
            problem = f"Cannot open a connection to {peer.info.name!r}: {error}"
            for frame in frames:
                self.reject(frame, self._lost(peer) if peer.gone else RuntimeError(problem))
            return
        try:
            with peer.lock:
                while peer.unsent:
                    self._send(peer, channel, peer.unsent.popleft(), True)
                peer.pipeline = channel
            while True:
                self.on_reply(peer, channel.receive())
        except Exception as error:
            if not peer.ended.wait(_VERDICT_SECONDS):
                self._group.remove(peer, f"a connection to it failed ({error})")
        finally:
            peer.unsent.clear()
            channel.close()

    def _read_late(self, peer: Peer, channel: Channel, kept: list[Any]) -> None:
        try:
            if meta := channel.receive()[2]:
                self._codec.redeem(pickle.loads(meta), peer)
        except (OSError, RuntimeError):
            pass  # The peer has gone, and its RRefs with it.
        finally:
            channel.close()

    def _explain(
        self, error: Exception, peer: Peer, function: Any, limit: float, deadline: float
    ) -> Exception:
        if not peer.gone and time.monotonic() >= deadline:
            return self._timed_out(peer, function, limit)
        if peer.ended.wait(_VERDICT_SECONDS):
            return self._lost(peer)
        return RuntimeError(
            f"The call of {describe(function)} on {peer.info.name!r} has no connection: {error}"
        )

    def _lost(self, peer: Peer) -> Exception:
        if self._group.closed:
            return RuntimeError(
                f"RPC was shut down on {self._group.me.info.name!r} before the call was answered."
            )
        return peer.lost()

    @staticmethod
    def _unsent(peer: Peer, function: Any, cause: Exception) -> RuntimeError:
        return RuntimeError(f"Cannot send the call of {describe(function)} to {peer.info.name!r}: {cause!r}")

    @staticmethod
    def _timed_out(peer: Peer, function: Any, limit: float) -> RpcTimeoutError:
        return RpcTimeoutError(
            f"The call of {describe(function)} on {peer.info.name!r} timed out after {limit:g} s."
        )
