"""PyTorch's thread-local modes, which a call takes along to the thread that runs it.

A function that is called remotely sees the caller's grad mode, inference mode, autocast and default device.
Whatever it does to these, or to the stacks of function and dispatch modes, ends with it: the thread goes on
to serve other calls.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._C import (
    _is_any_autocast_enabled,
    _is_multithreading_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_grad_enabled,
    is_inference_mode_enabled,
)
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

Autocast = tuple[tuple[str, torch.dtype], ...]  # The types of device that it is on for, and their dtypes.
# Grad mode, inference mode, multithreaded backward, autocast and the default device. It is read and pickled
# for each call, so it is a plain tuple.
Modes = tuple[bool, bool, bool, Autocast, str | None]

DEFAULT: Modes = (True, False, True, (), None)
_AUTOCAST_DTYPES = {"cpu": torch.bfloat16, "cuda": torch.float16, "xpu": torch.float16}  # A new thread's.


def current() -> Modes:
    """Return this thread's modes."""
    return (
        is_grad_enabled(),
        is_inference_mode_enabled(),
        _is_multithreading_enabled(),
        _autocast() if _is_any_autocast_enabled() else (),
        _default_device() if _len_torch_function_stack() else None,
    )


def for_callee(modes: Modes, device_map: Mapping[str, str] | None) -> Modes:
    """Return `modes` with the default device as a callee names it. An unmapped accelerator stays behind."""
    device = modes[4]
    if device is None or device == "meta":
        return modes
    return (*modes[:4], (device_map or {}).get(device if ":" in device or device == "cpu" else f"{device}:0"))


def call_in(modes: Modes, function: Callable[..., Any], args: Sequence[Any], kwargs: Any = None) -> Any:
    """Call a function in `modes`, and leave this thread's as they were."""
    before = current()
    if modes[1] != before[1]:
        with torch.inference_mode(modes[1]):
            return call_in(modes, function, args, kwargs)
    depths = _len_torch_function_stack(), _len_torch_dispatch_stack()
    try:
        if modes != before:
            _switch(before, modes)
        return function(*args, **kwargs) if kwargs else function(*args)
    finally:
        if (after := current()) != before:
            _switch(after, before)
        if (_len_torch_function_stack(), _len_torch_dispatch_stack()) != depths:
            for mode in _get_current_function_mode_stack()[depths[0] :][::-1]:
                mode.__exit__(None, None, None)
            for mode in _get_current_dispatch_mode_stack()[depths[1] :][::-1]:
                mode.__exit__(None, None, None)


def _switch(old: Modes, new: Modes) -> None:
    grad, _, multithreading, autocast, device = new
    torch.set_grad_enabled(grad)
    torch.autograd.set_multithreading_enabled(multithreading)
    if autocast != old[3]:
        dtypes = dict(autocast)
        for kind, default in _AUTOCAST_DTYPES.items():
            torch.set_autocast_enabled(kind, kind in dtypes)
            torch.set_autocast_dtype(kind, dtypes.get(kind, default))
        torch.clear_autocast_cache()  # It holds casts of weights, which a later step will change.
    if device != old[4]:
        torch.set_default_device(device)


def _autocast() -> Autocast:
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DTYPES)
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)


def _default_device() -> str | None:
    devices = [mode.device for mode in _get_current_function_mode_stack() if isinstance(mode, DeviceContext)]
    return str(devices[-1]) if devices else None
