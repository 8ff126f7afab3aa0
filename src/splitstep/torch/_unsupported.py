"""The parts of PyTorch's RPC that are left out, and the errors that say so."""

import atexit
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

TORCHSCRIPT = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch.ScriptModule, torch.ScriptMethod)
# TorchScript's operators that go straight to PyTorch's C++ agent.
_AGENT_OPERATORS = (
    "prim::rpc_sync",
    "prim::rpc_async",
    "prim::rpc_remote",
    "aten::to_here",
    "aten::local_value",
)
F = TypeVar("F", bound=Callable[..., Any])


def no_torchscript() -> NotImplementedError:
    return NotImplementedError(
        "splitstep.torch does not support TorchScript. "
        "Use the plain Python function or module, or set PYTORCH_JIT=0."
    )


def unscriptable(function: F) -> F:
    """Mark a function, so that compiling TorchScript that calls it raises."""

    def refuse() -> NoReturn:
        raise no_torchscript()

    vars(function)["__prepare_scriptable__"] = refuse
    return function


def refuse_scripted_rpc() -> None:
    """From now on, compiling TorchScript that uses RPC raises. Once compiled, it is out of our reach."""

    def check(function: Any) -> None:
        graph = function.inlined_graph  # With the methods of scripted classes, which have no hook.
        if any(graph.findNode(operator) is not None for operator in _AGENT_OPERATORS):
            raise no_torchscript()

    def check_methods(module: Any) -> None:
        for name in module._method_names():
            check(module._get_method(name))

    torch._C._jit_set_emit_hooks(check_methods, check)
    # Left in place, the hooks would be freed after the interpreter, which crashes it.
    atexit.register(torch._C._jit_set_emit_hooks, None, None)


def no_profiler(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "splitstep.torch does not support the legacy profiler, nor RPC's other profiling. "
        "Run torch.profiler.profile on each worker instead."
    )


def refuse_legacy_profiler() -> None:
    """Raise if the profiler that is running is the legacy one."""
    if torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.LEGACY:
        no_profiler()
