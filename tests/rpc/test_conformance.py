"""What every backend and transport must do, on three processes."""

import asyncio
import concurrent.futures
import importlib
import pickle
import random
import threading
import time
import uuid

import ml_dtypes
import numpy as np
import pytest

from splitstep import rpc
from tests.rpc import work
from tests.rpc.cluster import processes, self_signed, wait_for_no_references, wait_until

pytestmark = pytest.mark.processes

WORKERS = ("w0", "w1", "w2")
STYLES = {
    "sync": rpc.rpc_sync,
    "async": lambda *args, **kwargs: rpc.rpc_async(*args, **kwargs).wait(),
    "remote": lambda *args, **kwargs: rpc.remote(*args, **kwargs).to_here(),
}


@pytest.fixture(scope="module", params=["local", "tcp", "tls", "faulty"])
def group(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("group")
    settings = {
        "local": lambda: {"transport": "auto"},
        "tcp": lambda: {"transport": "tcp"},
        "tls": lambda: self_signed(directory),
        "faulty": lambda: {"seed": 1, "delay": 0.002},
    }[request.param]()
    with processes(directory, 3, **settings) as workers:
        yield
        rpc.shutdown()
        assert [worker.finish() for worker in workers.values()] == ["", ""]


@pytest.fixture(autouse=True)
def leaves_no_references(group):
    yield
    wait_for_no_references(*WORKERS)


@pytest.fixture
def key():
    return uuid.uuid4().hex


@pytest.fixture(params=STYLES)
def call(request):
    return STYLES[request.param]


def test_a_worker_is_named_in_three_ways(call):
    for to in ("w1", 1, np.int64(1), rpc.get_worker_info("w1")):
        assert call(to, work.name) == "w1"
    assert call("w0", work.name) == "w0"
    assert call("w2", work.add, [1], {"b": 2}) == 3


def test_bad_calls_are_refused_at_once():
    with pytest.raises(RuntimeError, match=r"could not find destination 'w9'.*w0, w1, w2"):
        rpc.rpc_async("w9", work.echo)
    with pytest.raises(ValueError, match=r"not 1\.5"):
        rpc.rpc_async(1.5, work.echo)
    with pytest.raises(TypeError, match="callable"):
        rpc.rpc_async(1, "echo")
    with pytest.raises(TypeError, match=r"args=\(x,\)"):
        rpc.rpc_async(1, work.echo, np.ones(3))
    for timeout in (-2, float("nan")):
        with pytest.raises(ValueError, match="timeout"):
            rpc.rpc_async(1, work.echo, timeout=timeout)


def test_lambdas_closures_and_local_classes_travel_by_value(call):
    class Scale:
        factor = 3

    offset = 4
    assert call(1, lambda x: x * Scale.factor + offset, (2,)) == 10


@pytest.mark.parametrize("style", STYLES)
def test_calls_nest_200_deep(style):
    assert work.nest(200, style) == 200


def test_blocked_handlers_hold_up_no_other(key):
    futures = [rpc.rpc_async(1, work.block, (key, number)) for number in range(100)]
    rpc.rpc_async(1, work.release, (key,)).wait()
    assert [future.wait() for future in futures] == list(range(100))


def test_each_call_runs_once_and_gets_its_own_reply():
    counter = rpc.remote(1, work.Counter)

    def burst(_):
        futures = [counter.rpc_async().add(1) for _ in range(100)]
        return [future.wait() for future in futures] + [counter.rpc_sync().add(1) for _ in range(10)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        totals = [total for totals in pool.map(burst, range(4)) for total in totals]
    assert sorted(totals) == list(range(1, 441))


def arrays():
    base = np.random.default_rng(0).normal(size=(150, 120)) * 100
    for dtype in (bool, np.int8, ">i4", np.float16, ml_dtypes.bfloat16, np.complex64, "U3"):
        whole = base.astype(dtype)
        yield from (whole, whole.T, whole[::-2, 1::3], whole[:0], whole[:2, :3], whole[0, 0, ...])
    yield np.broadcast_to(np.float32(2), (100, 100))
    yield np.arange(5000).astype("datetime64[s]")
    yield np.ones(5000, [("id", "i8"), ("score", "f2", (3,))])
    yield np.array([None, {"a": 1}], object)
    yield np.frombuffer(bytes(50_000), np.uint8)


def test_arrays_keep_dtype_shape_and_values(call):
    sent = list(arrays())
    for expected, actual in zip(sent, call(1, work.echo, (sent,)), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(actual, expected)
        assert actual.flags.writeable
        assert actual.nbytes < 1 << 14 or actual.ctypes.data % 64 == 0


def test_large_bytes_and_thousands_of_arrays(call):
    blob = random.Random(0).randbytes(3_000_001)
    many = [np.full(4097, number, np.int32) for number in range(1100)]
    same_blob, same_many = call(1, work.echo, ((blob, many),))
    assert same_blob == blob
    assert np.array_equal(same_many, many)


def test_arrays_of_random_sizes():
    chance = np.random.default_rng(0)
    for scale in (1e3, 1e5, 1e6, 4e6) * 2:
        sizes = chance.integers(0, scale, chance.integers(1, 6))
        sent = [np.frombuffer(chance.bytes(size), np.uint8) for size in sizes]
        for call in STYLES.values():
            assert all(map(np.array_equal, sent, call(1, work.echo, (sent,))))


def test_a_kept_array_never_changes(call):
    kept = [call(1, np.full, (50_000, number))[::7] for number in range(40)]
    for _ in range(5):
        call(1, work.echo, (np.full(50_000, -1),))
    assert [set(array.tolist()) for array in kept] == [{number} for number in range(40)]


def test_arguments_are_copied_when_rpc_async_returns():
    array, futures = np.zeros(500_000), []
    for number in range(20):
        array[:] = number
        futures.append(rpc.rpc_async(2, np.mean, (array,)))
    assert [future.wait() for future in futures] == list(range(20))


def test_an_exception_keeps_its_type_and_fields(call):
    with pytest.raises(work.QuotaError) as caught:
        call(1, work.throw, (work.QuotaError, "ann", 5))
    assert (str(caught.value), caught.value.user, caught.value.limit) == ("ann is over 5", "ann", 5)
    [note] = caught.value.__notes__
    assert "'w1'" in note
    assert "in throw" in note


def test_a_handler_cannot_end_either_process(call):
    with pytest.raises(RuntimeError, match="SystemExit: 3"):
        call(1, work.throw, (SystemExit, 3))
    assert call(1, work.name) == "w1"


def test_what_cannot_be_pickled_is_an_error_naming_the_function(call):
    with pytest.raises(RuntimeError, match=r"call of echo to 'w1'.*lock"):
        call(1, work.echo, (rpc.RRef(1), threading.Lock()))
    with pytest.raises(RuntimeError, match=rf"result of ({threading.Lock.__name__}|to_here).*lock"):
        call(1, threading.Lock)
    with pytest.raises(RuntimeError, match=r"cannot unpickle the call of echo.*cannot be loaded"):
        call(1, work.echo, (rpc.RRef(1), work.Unloadable()))
    with pytest.raises(RuntimeError, match=r"unpickle the result of (Unloadable|to_here).*be loaded"):
        call(1, work.Unloadable)
    assert call(1, work.name) == "w1"


def test_calls_wait_while_the_callee_imports_their_module(tmp_path, monkeypatch):
    name = f"slow_{uuid.uuid4().hex}"
    source = "import time\ndef read(): return LATE\ntime.sleep(0.2)\nLATE = 1\n"
    (tmp_path / f"{name}.py").write_text(source + "def gone(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text(source)
    rpc.rpc_sync(1, exec, (f"import sys; sys.path.append({str(tmp_path)!r})",))
    assert [future.wait() for future in [rpc.rpc_async(1, module.read) for _ in range(4)]] == [1] * 4
    with pytest.raises(RuntimeError, match=r"cannot unpickle the call of gone.*no attribute 'gone'"):
        rpc.rpc_sync(1, module.gone)


def test_a_call_times_out_and_its_late_result_is_freed(call, key):
    with pytest.raises(rpc.RpcTimeoutError, match=r"block on 'w1' timed out after 0\.1 s") as caught:
        call(1, work.block, (key, rpc.RRef(1)), timeout=0.1)
    assert isinstance(caught.value, TimeoutError)
    assert call(1, work.release, (key,), timeout=0) is None


def test_futures(key):
    future = rpc.rpc_async(1, work.block, (key, 2))
    seen = rpc.Future()
    future.add_done_callback(seen.set_result)
    chained = future.then(lambda done: rpc.rpc_async(1, work.add, (done.value(), 1)).wait())
    failed = chained.then(lambda done: 1 / 0)
    assert not future.done()
    with pytest.raises(RuntimeError, match="not done"):
        future.value()
    rpc.rpc_sync(1, work.release, (key,))
    assert (chained.wait(), future.done(), future.value(), seen.wait()) == (3, True, 2, future)
    with pytest.raises(ZeroDivisionError):
        failed.wait()
    with pytest.raises(RuntimeError, match="completed once"):
        future.set_result(1)


@pytest.mark.parametrize("kind", [SystemExit, asyncio.CancelledError])
def test_a_callback_that_exits_leaves_no_future_waiting(kind, key):
    future = rpc.rpc_async(1, work.block, (key, 2))
    future.add_done_callback(lambda _: work.throw(kind))
    failed, after = future.then(lambda _: work.throw(kind)), future.then(rpc.Future.value)
    rpc.rpc_sync(1, work.release, (key,))
    wait_until(after.done, timeout=10)
    with pytest.raises(kind):
        failed.value()


def test_futures_can_be_awaited():
    async def main():
        with pytest.raises(KeyError):
            await rpc.rpc_async(1, work.throw, (KeyError,))
        return await asyncio.gather(*(rpc.rpc_async(to, work.name) for to in WORKERS))

    assert asyncio.run(main()) == list(WORKERS)


def test_async_execution(call):
    @rpc.functions.async_execution
    def foreign():
        future = concurrent.futures.Future()
        threading.Timer(0.01, future.set_result, [7]).start()
        return future

    assert call(1, work.forward, ("w2", work.name)) == "w2"
    assert call(1, foreign) == 7
    with pytest.raises(KeyError):
        call(1, work.forward, ("w2", work.throw, KeyError))
    with pytest.raises(RuntimeError, match="must return a Future"):
        call(1, work.not_a_future)


def test_owner_and_user_references():
    value = [1]
    own, used = rpc.RRef(value), rpc.remote(1, work.add, (1, 2))
    assert own.local_value() is own.to_here() is value
    assert (own.is_owner(), own.owner(), own.confirmed_by_owner()) == (True, rpc.get_worker_info(), True)
    assert (used.is_owner(), used.owner_name(), used.to_here()) == (False, "w1", 3)
    wait_until(used.confirmed_by_owner)
    assert rpc.rpc_sync(1, rpc.RRef.local_value, (used,)) == 3
    assert rpc.rpc_sync(2, work.echo, (own,)).local_value() is value
    with pytest.raises(RuntimeError, match=r"Call it on owner WorkerInfo\(id=1, name=w1\)"):
        used.local_value()
    with pytest.raises(RuntimeError, match="Can not pickle rref"):
        pickle.dumps(used)


@pytest.mark.parametrize("owner", WORKERS[:2])
def test_method_proxies(owner):
    counter = rpc.remote(owner, work.Counter)
    assert counter.rpc_sync().add(1) == 1
    assert counter.rpc_async().add(amount=2).wait() == 3
    assert counter.remote().add(3).to_here() == 6
    assert counter.rpc_sync().add_on("w2", 4) == counter.remote().add_on("w2", 4).to_here() == 10
    with pytest.raises(AttributeError, match="missing"):
        counter.rpc_sync().missing()


def test_a_value_lives_until_its_last_reference_goes(key):
    rpc.rpc_sync(2, work.keep, (key, rpc.remote(1, work.Counter, (key,))))
    time.sleep(0.05)
    last = rpc.rpc_sync(2, work.take, (key,))
    time.sleep(0.05)
    assert last.rpc_sync().add(1) == 1
    assert not rpc.rpc_sync(1, work.has_ended, (key,))
    del last
    wait_until(lambda: rpc.rpc_sync(1, work.has_ended, (key,)))


def test_references_survive_random_journeys():
    chance = random.Random(0)
    held = {number: rpc.remote(chance.choice(WORKERS), work.echo, (number,)) for number in range(30)}
    for _ in range(6):
        futures = {
            number: rpc.rpc_async(
                chance.choice(WORKERS), work.forward, (chance.choice(WORKERS), work.echo, rref)
            )
            for number, rref in held.items()
        }
        held.clear()
        held = {number: future.wait() for number, future in futures.items()}
    assert [rpc.rpc_sync(chance.choice(WORKERS), work.fetch, (rref,)) for rref in held.values()] == list(held)


@pytest.mark.parametrize("owner", WORKERS[:2])
def test_a_creation_that_times_out_fails_every_use(owner, key):
    start = time.monotonic()
    rref = rpc.remote(owner, work.block, (key,), timeout=0.3)
    elsewhere = rpc.rpc_async(2, work.fetch, (rref,))
    for use in (rref.to_here, elsewhere.wait, rref.to_here, lambda: rref.rpc_sync().anything()):
        with pytest.raises(rpc.RpcTimeoutError, match=r"creation via remote\(\) timed out"):
            use()
    assert 0.3 <= time.monotonic() - start < 10
    rpc.rpc_sync(owner, work.release, (key,))
    with pytest.raises(rpc.RpcTimeoutError, match="creation"):
        rpc.rpc_sync(owner, work.fetch, (rref,))


@pytest.mark.parametrize("owner", WORKERS[:2])
def test_an_rref_stays_good_when_to_here_times_out(owner, key):
    rref = rpc.remote(owner, work.block, (key, 5))
    with pytest.raises(rpc.RpcTimeoutError, match="to_here"):
        rref.to_here(timeout=0.05)
    rpc.rpc_sync(owner, work.release, (key,))
    assert rref.to_here() == 5


def test_a_failed_creation_surfaces_wherever_it_is_used():
    rref = rpc.remote(1, work.throw, (KeyError, "gone"))
    for to in WORKERS:
        with pytest.raises(KeyError, match="gone"):
            rpc.rpc_sync(to, work.fetch, (rref,))
