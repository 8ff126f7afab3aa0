"""Other libraries' arrays, awkward exceptions, and the hooks for layers above."""

import contextlib
import dataclasses
import gc
import json
import subprocess
import threading

import numpy as np
import pytest

from splitstep import rpc
from splitstep.rpc._agent import Agent
from splitstep.rpc._hooks import Hooks
from splitstep.rpc._serialization import pickling
from tests.rpc import work
from tests.rpc.cluster import SECRET, agents, wait_until


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with agents(tmp_path_factory.mktemp("group"), 2) as (first, _):
        yield first


class Outer:
    @staticmethod
    def arguments(*args):
        return args


@pytest.mark.parametrize("dtype", ["?", "b", "q", "e", "f", "D", ">i4", "M8[s]", "U2", "i2,f4"])
def test_an_array_arrives_alike_by_itself_and_in_a_container(agent, dtype):
    whole = (np.arange(60_000) % 7).astype(dtype).reshape(300, 200)
    for array in (whole, whole.T, whole[::2, 1::3], whole[:2, :3], whole[:0], whole[1, 1, ...]):
        array.flags.writeable = False
        (packed,) = agent.rpc_sync(1, work.echo, ([array],))
        text, among, _ = agent.rpc_sync(1, Outer.arguments, ("x" * 70_000, array, whole))
        assert text == "x" * 70_000
        for actual in (packed, among, agent.rpc_sync(1, work.echo, (array,))):
            np.testing.assert_array_equal(actual, array, strict=True)
            assert actual.flags.writeable


def test_an_array_passed_twice_arrives_as_one(agent):
    first, second = agent.rpc_sync(1, Outer.arguments, (np.ones(3),) * 2)
    assert first is second


def test_jax_arrays(agent):
    import jax
    import jax.numpy as jnp

    large = jnp.asarray(np.arange(60_000, dtype=jnp.bfloat16).reshape(300, 200))
    sent = [large, large[:0], large[0, :3], jnp.asarray(1.0)]
    for expected, actual in zip(sent, agent.rpc_sync(1, work.echo, (sent,)), strict=True):
        assert isinstance(actual, jax.Array)
        assert jax.typeof(actual) == jax.typeof(expected)
        assert np.array_equal(actual, expected)
    assert agent.rpc_sync(1, work.echo, (jax.random.key(3),)) == jax.random.key(3)


def test_torch_tensors(agent):
    torch = pytest.importorskip("torch")
    base = torch.arange(60_000.0).reshape(300, 200)
    sent = [torch.nn.Parameter(base), base.clone().requires_grad_(), (base * 1j).conj()]
    for whole in (base, base.bfloat16(), base.long(), base > 5):
        sent += [whole, whole.T, whole[::2, 1::3], whole[:0], whole[1, 1], whole[:1, 3].expand(7)]
    for expected, packed in zip(sent, agent.rpc_sync(1, work.echo, (sent,)), strict=True):
        for actual in (packed, agent.rpc_sync(1, work.echo, (expected,))):
            assert (type(actual), actual.requires_grad) == (type(expected), expected.requires_grad)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert base.resize_(100_000).numel() == 100_000  # Having been sent leaves no mark on a tensor.


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class SlottedError(Exception):
    __slots__ = ("code",)

    def __init__(self, *, code):
        self.code = code


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda: FileNotFoundError(2, "No such file", "a.txt"), ["errno", "filename"]),
        (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["start", "reason"]),
        (lambda: json.JSONDecodeError("bad", "{", 1), ["pos", "doc"]),
        (lambda: subprocess.CalledProcessError(3, "ls"), ["returncode", "cmd"]),
        (lambda: ImportError("no", name="x"), ["name"]),
        (lambda: ExceptionGroup("two", [KeyError(1), ValueError()]), ["message"]),
        (lambda: StopIteration(4), ["value"]),
        (lambda: rpc.WorkerLostError("w7", "it fell"), ["worker"]),
        (lambda: rpc.RpcTimeoutError("late"), ["args"]),
        (lambda: FrozenError(4), ["code"]),
        (lambda: SlottedError(code=4), ["code"]),
    ],
)
def test_exceptions_of_all_kinds(agent, make, fields):
    def fail():
        raise make()

    expected = make()
    future = agent.rpc_async(1, fail)
    try:
        future.wait()
    except Exception as error:
        actual = error
    assert (type(actual), str(actual)) == (type(expected), str(expected))
    assert [getattr(actual, field) for field in fields] == [getattr(expected, field) for field in fields]


def test_an_exception_that_cannot_be_pickled_arrives_as_far_as_it_can(agent):
    def bad_field():
        error = work.QuotaError("ann", 5)
        error.lock = threading.Lock()
        raise error

    with pytest.raises(work.QuotaError, match="ann is over 5"):
        agent.rpc_sync(1, bad_field)
    with pytest.raises(RuntimeError, match="Original exception on remote side was KeyError"):
        agent.rpc_sync(1, lambda: work.throw(KeyError, threading.Lock()))


def test_the_collector_never_sees_freed_objects_in_a_pickler():
    class Temporary:
        def __reduce__(self):
            return int, ()

        def __del__(self):
            seen.append(any(type(obj) is Temporary for obj in gc.get_referents(pickler)))

    class Maker:
        def __reduce__(self):
            return abs, (Temporary(),)

    seen, pickler = [], pickling._Pickler()
    pickling._spare_picklers.append(pickler)
    pickling.dumps(Maker())
    assert seen == [False]


def test_an_exception_larger_than_the_message_limit_does_not_end_the_worker(tmp_path):
    with agents(tmp_path, 2, max_message_bytes=1 << 20) as (first, _):
        with pytest.raises(KeyError):
            first.rpc_async(1, lambda: work.throw(KeyError, np.zeros(1 << 18))).wait()
        with pytest.raises(RuntimeError, match="Original exception on remote side was KeyError"):
            first.rpc_async(1, lambda: work.throw(KeyError, np.zeros(9 << 20))).wait()
        assert first.rpc_async(1, abs, (-1,)).wait() == 1


def test_hooks_see_both_messages_and_surround_the_function(tmp_path):
    log = []

    class Reference(rpc.RRef):
        pass

    class Tracing(Hooks):
        rref_type = Reference

        def context(self, to):
            return "context"

        def sending(self, to, context, reply):
            def reduce(obj):
                if isinstance(obj, range):
                    log.append((context, obj.start, reply))
                return NotImplemented

            return reduce

        @contextlib.contextmanager
        def serving(self, caller, context):
            log.append("enter")
            yield
            log.append("exit")

        def raised(self, failure):
            log.append(failure.summary)

    options = rpc.SocketBackendOptions(init_method=f"file://{tmp_path}/meet", secret=SECRET)
    agent = Agent("only", 0, 1, options, hooks=Tracing())
    agent.serve()
    try:
        assert agent.rpc_sync(0, lambda a: [a, a[1:]], (range(3),)) == [range(3), range(1, 3)]
        assert log == [("context", 0, False), "enter", "exit", ("context", 0, True), ("context", 1, True)]
        assert type(agent.remote(0, abs, (1,))) is Reference
        with pytest.raises(KeyError):
            agent.remote(0, work.throw, (KeyError, 1)).to_here()
        wait_until(lambda: log.count("KeyError: 1") == 1)
    finally:
        agent.shutdown()
