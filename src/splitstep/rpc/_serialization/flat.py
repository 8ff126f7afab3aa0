"""A short cut for the commonest messages: a named function's call on scalars and arrays, and one array.

Plain CPU tensors count as arrays. These messages are sent as a pickle of builtin values and then `MARK`.
That spares the pickler's calls into Python and both sides' imports, which are much of a call's cost.
"""

import importlib
import operator
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from splitstep.rpc._transport.memory import Bytes

from . import tensors
from .pickling import BYTE, DTYPE_CODES, IN_BAND_BYTES, PLAIN, has_name

MARK = 0  # A pickle's last byte is never this.
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_SUFFIX = bytes([MARK])
_MOST_ARGUMENTS = 8

Dumped = tuple[bytes, Sequence[Bytes]]


def dump_call(call: tuple[str, Callable[..., Any], Sequence[Any], Any], with_tensors: bool) -> Dumped | None:
    """Serialize a function's name, itself, its args and its kwargs. Return None if they need the pickler."""
    name, function, args, kwargs = call
    if kwargs or type(function) is not types.FunctionType or len(args) > _MOST_ARGUMENTS:
        return None
    items, arrays = [], set()
    buffers: list[Bytes] = []
    for item in args:
        if type(item) not in PLAIN:
            if id(item) in arrays:  # It must arrive as one object.
                return None
            arrays.add(id(item))
            if (item := _describe(item, buffers, with_tensors)) is None:
                return None
        items.append(item)
    if not has_name(function):
        return None
    return pickle.dumps((name, function.__module__, function.__qualname__, items), 5) + _SUFFIX, buffers


def dump_result(value: Any, with_tensors: bool) -> Dumped | None:
    """Serialize a result that is one array. Return None if it needs the pickler."""
    buffers: list[Bytes] = []
    description = _describe(value, buffers, with_tensors)
    return description and (pickle.dumps(description, 5) + _SUFFIX, buffers)


def load_call(body: Any, buffers: Sequence[Bytes]) -> tuple[str, Callable[..., Any], list[Any], None]:
    """Return the name, function, args and kwargs that `dump_call` serialized."""
    name, module, path, items = pickle.loads(body)
    function = getattr(found := sys.modules.get(module), path, None)
    # An import waits while another thread is still running the module's code.
    if function is None or getattr(getattr(found, "__spec__", None), "_initializing", False):
        function = operator.attrgetter(path)(importlib.import_module(module))
    for index, item in enumerate(items):
        if type(item) is tuple:
            items[index] = _array(item, buffers)
    return name, function, items, None


def load_result(body: Any, buffers: Sequence[Bytes]) -> Any:
    """Return the array or tensor that `dump_result` serialized."""
    return _array(pickle.loads(body), buffers)


def _describe(array: Any, buffers: list[Bytes], with_tensors: bool) -> tuple[Any, ...] | None:
    """Return an array's shape, its dtype, and its bytes or their place in `buffers`."""
    if type(array) is np.ndarray:
        if (code := DTYPE_CODES.get(array.dtype)) is None or array.dtype.metadata:
            return None
        if array.nbytes < IN_BAND_BYTES:
            return array.shape, code, bytearray(array.tobytes())
        shape, data = array.shape, array.ravel().view(BYTE)
    elif with_tensors and type(array).__module__ == "torch" and tensors.is_flat(array):
        shape, code, data = tensors.to_bytes(array)
        if len(data) < IN_BAND_BYTES:
            return shape, code, bytearray(data.data)
    else:
        return None
    buffers.append(data)
    return shape, code, len(buffers) - 1


def _array(description: tuple[Any, ...], buffers: Sequence[Bytes]) -> Any:
    shape, code, data = description
    if type(data) is int:
        data = buffers[data]
    dtype = _DTYPES.get(code)
    return tensors.from_bytes(shape, code, data) if dtype is None else np.ndarray(shape, dtype, data)
