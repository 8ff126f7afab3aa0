"""PyTorch's thread-local modes act on a call as on a local one, and never outlive it."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from splitstep.torch import RemoteModule, autograd, rpc
from tests.torch.workers import identity

pytestmark = [pytest.mark.processes, pytest.mark.usefixtures("group")]


@rpc.functions.async_execution
def in_a_callback(function, args):
    return rpc.rpc_async("w2", time_passes).then(lambda _: function(*args))


def time_passes():
    sum(range(10_000))


STYLES = {
    "sync": lambda *call: rpc.rpc_sync("w1", *call),
    "async": lambda *call: rpc.rpc_async("w1", *call).wait(),
    "remote": lambda *call: rpc.remote("w1", *call).to_here(),
    "nested": lambda *call: rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", *call)),
    "callback": lambda *call: rpc.rpc_sync("w1", in_a_callback, call),
}


@contextlib.contextmanager
def both(outer, inner):
    with outer(), inner():
        yield


MODES = {
    "none": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "grad within inference": functools.partial(both, torch.inference_mode, torch.enable_grad),
    "autocast": functools.partial(torch.autocast, "cpu"),
    "float16": functools.partial(both, torch.no_grad, lambda: torch.autocast("cpu", torch.float16)),
    "meta": functools.partial(torch.device, "meta"),
    "one thread": functools.partial(torch.autograd.set_multithreading_enabled, False),
}


def observe(weight):
    product = weight @ weight
    return {
        "product": (product.dtype, product.requires_grad, product.is_inference()),
        "argument": (weight.device, weight.requires_grad, weight.is_inference()),
        "default device": torch.ones(1).device,
        "switches": (torch.is_grad_enabled(), torch._C._is_multithreading_enabled()),
        "stacks": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
    }


@pytest.mark.parametrize("mode", MODES)
def test_a_call_sees_what_a_local_one_does(mode):
    weight = torch.eye(2, requires_grad=True)
    for style, call in STYLES.items():
        with MODES[mode]():
            assert call(observe, (weight,)) == observe(weight), style
        assert call(observe, (weight,)) == observe(weight), style


def change_every_mode(then_raise):
    torch.set_grad_enabled(False)
    torch.autograd.set_multithreading_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    torch.set_default_device("meta")
    BaseTorchFunctionMode().__enter__()
    FlopCounterMode(display=False).__enter__()
    if then_raise:
        raise KeyError


@pytest.mark.parametrize("style", STYLES)
def test_what_a_function_changes_ends_with_it(style):
    weight = torch.eye(2, requires_grad=True)
    for then_raise in (False, True):
        with pytest.raises((KeyError, RuntimeError)) if then_raise else contextlib.nullcontext():
            STYLES[style](change_every_mode, (then_raise,))
        for call in STYLES.values():
            assert call(observe, (weight,)) == observe(weight)


def double_with_grad(x):
    with torch.enable_grad():
        return 2 * x


@pytest.mark.parametrize("function", [functools.partial(torch.mul, 2), double_with_grad, identity])
def test_gradients_pass_a_call_under_no_grad_only_as_they_would_locally(function):
    def loss(call):
        with torch.no_grad():
            target = call(function, (x,))
        return 3 * x * target

    x = torch.ones((), requires_grad=True)
    expected = torch.autograd.grad(loss(lambda f, args: f(*args)), x)
    for call in STYLES.values():
        with autograd.context() as context_id:
            autograd.backward(context_id, [loss(call)])
            assert_close(autograd.get_gradients(context_id)[x], expected[0])


def test_autocast_keeps_no_cast_of_a_weight_from_one_call_to_the_next():
    layer = RemoteModule("w1", nn.Linear, (1, 1, False))
    for value in (2.0, 3.0):
        rpc.rpc_sync("w1", lambda w, v: w.local_value().data.fill_(v), (*layer.remote_parameters(), value))
        with torch.autocast("cpu"):
            assert_close(layer(torch.ones(1)), torch.tensor([value], dtype=torch.bfloat16))


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="Forward-mode AD does not follow"):
        rpc.rpc_sync("w1", identity, (forward_ad.make_dual(torch.ones(1), torch.ones(1)),))
