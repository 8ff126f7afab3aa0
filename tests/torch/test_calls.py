"""What travels in calls, futures, and what is refused."""

import copy
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from splitstep.torch import RemoteModule, _futures, autograd, rpc
from tests.rpc.cluster import wait_until
from tests.torch.workers import NAMES, identity, is_freed

pytestmark = [
    pytest.mark.processes,
    pytest.mark.usefixtures("group"),
    pytest.mark.filterwarnings("ignore:Sparse"),
]
released = threading.Event()


class Tagged(torch.Tensor):
    pass


def echo(value):
    return rpc.rpc_sync("w1", identity, (value,))


def fail(*_):
    raise KeyError("no such key")


DTYPES = "bool uint8 uint16 int32 int64 float8_e4m3fn float16 bfloat16 float32 float64 complex64"
VIEWS = {
    "whole": lambda x: x,
    "scalar": lambda x: x[0, 0, 0],
    "empty": lambda x: x[:0],
    "transposed": lambda x: x.permute(2, 0, 1),
    "strided": lambda x: x[1:, ::2, 1],
    "expanded": lambda x: x[:, :1].expand(-1, 7, -1),
    "one column": lambda x: x[:, :1, 2],
}


@pytest.mark.parametrize("rows", [4, 3000])
@pytest.mark.parametrize("dtype", DTYPES.split())
def test_dense_tensors(dtype, rows):
    whole = (torch.rand(rows, 5, 3, generator=torch.Generator().manual_seed(0)) * 9).to(getattr(torch, dtype))
    sent = {name: view(whole) for name, view in VIEWS.items()}
    arrived = echo(sent)
    assert_close(arrived, sent, rtol=0, atol=0)
    assert_close({name: echo(view) for name, view in sent.items()}, sent, rtol=0, atol=0)
    for name in ("whole", "transposed", "expanded"):
        assert arrived[name].stride() == sent[name].stride()


@pytest.mark.parametrize("form", ["to_sparse", "to_sparse_csr", "to_sparse_csc"])
def test_sparse_tensors(form):
    sent = getattr(torch.eye(4) * 3, form)().requires_grad_()
    arrived = echo(sent)
    assert_close(arrived, sent)
    assert arrived.requires_grad


def test_unusual_tensors():
    repeated = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    assert echo(repeated)._values().tolist() == [2, 3]
    conjugate = torch.tensor([1 + 2j]).conj()
    assert echo(conjugate).item() == 1 - 2j
    assert echo(conjugate.imag).item() == -2
    assert echo(torch.empty(5, device="meta")).is_meta
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.tag = "kept"
    assert (type(echo(tagged)), echo(tagged).tag) == (Tagged, "kept")
    assert echo(torch.ones(2)).resize_(10).shape == (10,)


def test_outside_a_context_tensors_arrive_as_leaves():
    arrived = echo(torch.ones(2, requires_grad=True) * 2)
    assert arrived.requires_grad and arrived.is_leaf


def test_modules_keep_their_ties_and_buffers():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.LazyLinear(2))
    module[2].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    arrived = echo(module)
    assert arrived[2].weight is arrived[0].weight
    assert type(arrived[0].weight) is nn.Parameter and not arrived[0].bias.requires_grad
    assert_close(arrived[:3].state_dict(), module[:3].state_dict())
    assert arrived(torch.ones(4, 3)).shape == (4, 2)


def test_futures_work_with_pytorchs_functions():
    futures = [rpc.rpc_async(name, torch.mul, (torch.tensor(2), 3)) for name in ("w0", "w1", "w2")]
    futures.append(futures[0].then(lambda done: rpc.rpc_sync("w2", torch.neg, (done.value(),))))
    assert all(isinstance(future, torch.Future) for future in futures)
    assert torch.futures.wait_all(futures) == [6, 6, 6, -6]
    assert [done.value() for done in torch.futures.collect_all(futures).wait()] == [6, 6, 6, -6]
    with pytest.raises(KeyError, match="no such key"):
        torch.futures.wait_all([*futures, rpc.rpc_async("w1", fail)])


def test_wait_all_raises_before_the_slowest_call_ends():
    slow = rpc.rpc_async("w1", block)
    with pytest.raises(KeyError):
        _futures.wait_all([slow, rpc.rpc_async("w2", fail)])
    assert not slow.done()
    rpc.rpc_sync("w1", unblock)
    assert _futures.wait_all([slow]) == [True]


def block():
    return released.wait(60)


def unblock():
    released.set()


def test_a_failed_future_does_not_keep_its_waiters_frame():
    def wait_for_failure():
        local, future = torch.ones(1), rpc.rpc_async("w1", fail)
        with pytest.raises(KeyError) as caught:
            _futures.wait_all([future])
        assert "Raised on worker 'w1'" in caught.value.__notes__[0]
        with pytest.raises(KeyError):
            future.wait()
        return weakref.ref(local), weakref.ref(future)

    references = wait_for_failure()
    wait_until(lambda: all(map(is_freed, references)), 5)


@rpc.functions.async_execution
def doubled_on(name, value):
    return rpc.rpc_async(name, torch.mul, (value, 2)).then(lambda done: done.value() + 1)


@rpc.functions.async_execution
def answered_by_a_thread(error):
    future = torch.futures.Future()
    threading.Thread(target=future.set_exception if error else future.set_result, args=(error,)).start()
    return future


def test_async_execution():
    assert rpc.rpc_sync("w1", doubled_on, ("w2", torch.tensor(3))) == 7
    assert rpc.remote("w1", answered_by_a_thread, (None,)).to_here() is None
    with pytest.raises(ValueError, match="late"):
        rpc.rpc_sync("w1", answered_by_a_thread, (ValueError("late"),))


def test_the_callee_prints_an_error_that_nobody_waits_for(capsys):
    with pytest.raises(KeyError):
        rpc.remote("w0", fail).to_here()
    assert capsys.readouterr().err.count("KeyError: 'no such key'") == 1


def test_proxies():
    rref = rpc.remote("w1", torch.ones, (3,))
    assert isinstance(rref, rpc.RRef) and isinstance(echo(rpc.RRef(1)), rpc.RRef)
    assert torch.futures.wait_all([rref.rpc_async().sum(), rref.remote().neg().rpc_async().sum()]) == [3, -3]
    with pytest.raises(AttributeError, match="missing"):
        rref.remote().missing()


def test_remote_module():
    module = RemoteModule("rank:2/cpu", nn.BatchNorm1d, (2,), {"affine": True})
    x = torch.tensor([[1.0, 2.0], [3.0, 6.0]])
    assert_close(module(x), nn.BatchNorm1d(2)(x))
    assert nn.Sequential(module).eval()[0] is module
    local = module.get_module_rref().to_here()
    assert not local.training
    again = RemoteModule.init_from_module_rref("w2", module.get_module_rref())
    for output in (module.forward_async(input=x).wait(), again(x), rpc.rpc_sync("w1", module, (x,))):
        assert_close(output, local(x))
    assert [rref.owner_name() for rref in module.remote_parameters()] == ["w2", "w2"]
    assert module.train().get_module_rref().to_here().training
    assert repr(module) == "RemoteModule(w2/cpu)"
    with pytest.raises(ValueError, match="remote_parameters"):
        module.parameters()
    for save in (pickle.dumps, copy.deepcopy):
        with pytest.raises(RuntimeError, match="Cannot pickle RemoteModule"):
            save(module)
    with pytest.raises(ValueError, match=r"instance of <class nn\.Module>"):
        RemoteModule("w1", dict)(x)
    with pytest.raises(ValueError, match="Could not parse"):
        RemoteModule("w1/cpu/0", nn.ReLU)


def gather_ranks(names=None):
    return rpc.api._all_gather(torch.tensor(rpc.get_worker_info().id), names)


def test_the_private_gathers_and_barriers_that_libraries_use():
    for names in (None, ["w2", "w0"], None):
        others = [rpc.rpc_async(name, gather_ranks, (names,)) for name in names or NAMES if name != "w0"]
        expected = {name: int(name[1]) for name in names or NAMES}
        assert [gather_ranks(names), *torch.futures.wait_all(others)] == [expected] * len(expected)
    for barrier, args in ((rpc._barrier, (NAMES,)), (rpc.api._wait_all_workers, ())):
        others = [rpc.rpc_async(name, barrier, args) for name in NAMES[1:]]
        rpc.rpc_sync("w1", int)
        assert not any(future.done() for future in others)
        rpc.api._require_initialized(barrier)(*args)
        torch.futures.wait_all(others)
    with pytest.raises(RuntimeError, match="could not find destination 'w9'"):
        rpc._barrier(["w0", "w9"])
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.api._all_gather(None, ["w0", "w1"], timeout=0.01)
    rpc.rpc_sync("w1", rpc._barrier, (["w0", "w1"],))


def test_torchscript_is_refused():
    with warnings.catch_warnings(action="ignore"):
        function, module = torch.jit.trace(torch.neg, torch.ones(1)), torch.jit.script(nn.ReLU())
        with pytest.raises(RuntimeError, match="does not support TorchScript"):
            torch.jit.script(RemoteModule("w1", nn.ReLU))
    for func, args in [
        (function, (torch.ones(1),)),
        (identity, (module,)),
        (module.forward, (torch.ones(1),)),
    ]:
        with pytest.raises(RuntimeError, match="does not support TorchScript"):
            rpc.rpc_sync("w1", func, args)


@pytest.mark.filterwarnings("ignore")
def test_the_legacy_profiler_is_refused_and_the_current_one_is_not():
    with torch.autograd.profiler_legacy.profile(), pytest.raises(RuntimeError, match="legacy profiler"):
        echo(1)
    with torch.autograd.profiler.profile(use_kineto=True), autograd.context():
        assert echo(1) == 1
