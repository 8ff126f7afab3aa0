"""Pickles and unpickles any value.

Whatever can be found by name travels by name, also from `__main__`, and other functions and classes by value.
The data of large arrays stays out of the pickle, so that it is copied once.
"""

import importlib
import pickle
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from splitstep.rpc._transport.memory import Bytes

from . import tensors

IN_BAND_BYTES = 1 << 14  # A smaller array gets memory of its own, and so does not keep a whole block alive.
DTYPE_CODES = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIlLefdFD"}
BYTE = np.dtype(np.uint8)
PLAIN = frozenset({type(None), bool, int, float, str, bytes})
# Pickle would make the copy of a read-only array read-only, so it is shown this in place of the data.
_STAND_IN = pickle.PickleBuffer(bytearray())

Reducer = Callable[[Any], Any]


class _Arriving(threading.local):
    references: Sequence[Any] = ()


_arriving = _Arriving()


class Reference:
    """The base of `RRef`. It travels beside the pickle, so that it is counted even if unpickling fails."""

    __slots__ = ()


def has_name(obj: Any) -> bool:
    """Whether a function or class can be found by its module and name."""
    found = sys.modules.get(obj.__module__)
    if getattr(found, obj.__qualname__, None) is obj:
        return True
    for name in obj.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is obj


def _reference(index: int) -> Any:
    return _arriving.references[index]


def _to_jax(array: Any) -> Any:
    return importlib.import_module("jax").device_put(array)


def _reduce_foreign_array(obj: Any) -> Any:
    """Reduce a JAX array or a PyTorch tensor, whose own pickling copies the data several times."""
    if type(obj).__module__ == "torch" and tensors.is_dense(obj):
        packed = obj if tensors.is_packed(obj) else obj.detach().resolve_conj().resolve_neg().contiguous()
        return tensors.from_bytes, (*tensors.to_bytes(packed), obj.requires_grad)
    if isinstance(obj, getattr(sys.modules.get("jax"), "Array", ())):
        array: Any = obj
        if isinstance(array.dtype, np.dtype) and array.nbytes >= IN_BAND_BYTES and not array.weak_type:
            return _to_jax, (np.asarray(array),)
    return NotImplemented


class _Sink:
    """Collects a pickler's output. It is apart from the pickler so that the two form no cycle."""

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.write = self.chunks.append
        self.buffers: list[Bytes] = []
        self.staged: Bytes | None = None

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        data, self.staged = self.staged, None
        if data is None:
            data = np.frombuffer(buffer.raw(), np.uint8)
            if data.size < IN_BAND_BYTES:
                return True
        self.buffers.append(data)
        return False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that keeps large arrays and RRefs out of the pickle."""

    def __init__(self) -> None:
        self.sink = _Sink()
        super().__init__(self.sink, 5, self.sink.take_buffer)
        self.reducers: Sequence[Reducer] = ()
        self.references: list[Any] | None = None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray:
            return self._reduce_array(obj)
        if obj is np.ndarray:
            return NotImplemented
        if kind is types.FunctionType or isinstance(obj, type):
            return NotImplemented if has_name(obj) else super().reducer_override(obj)
        if self.references is not None and isinstance(obj, Reference):
            self.references.append(obj)
            return _reference, (len(self.references) - 1,)
        for reducer in self.reducers:
            if (reduced := reducer(obj)) is not NotImplemented:
                return reduced
        return _reduce_foreign_array(obj)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Any:
        dtype: Any = array.dtype
        code: Any = DTYPE_CODES.get(dtype, dtype) if dtype.metadata is None else dtype
        if code is dtype and (dtype.hasobject or not dtype.itemsize):
            return NotImplemented
        if array.nbytes < IN_BAND_BYTES:
            return np.ndarray, (array.shape, code, bytearray(array.tobytes()))
        self.sink.staged = array.ravel().view(BYTE)
        return np.ndarray, (array.shape, code, _STAND_IN)


_spare_picklers: list[_Pickler] = []


def dumps(
    value: Any, reducers: Sequence[Reducer] = (), references: list[Any] | None = None
) -> tuple[bytes, Sequence[Bytes]]:
    """Return a pickle and views of its large arrays. RRefs are appended to `references`, or refused."""
    if type(value) in PLAIN:
        return pickle.dumps(value, 5), ()
    try:
        pickler = _spare_picklers.pop()
    except IndexError:
        pickler = _Pickler()
    pickler.reducers, pickler.references = reducers, references
    _dump(pickler, value)
    sink = pickler.sink
    body, buffers = b"".join(sink.chunks), sink.buffers
    if len(body) < 1 << 16:  # After a large pickle the memo is large, and slow to clear for ever.
        sink.chunks.clear()
        sink.buffers = []
        pickler.reducers, pickler.references = (), None
        # clear_memo frees entries while its table still lists them. If that ran a finalizer or let go of the
        # GIL, the cycle collector could visit freed objects, so the entries must outlive it.
        entries = pickler.memo.copy()
        pickler.clear_memo()
        del entries
        pickler.globals_ref.clear()
        _spare_picklers.append(pickler)
    return body, buffers


_dump = pickle.Pickler.dump


def loads(body: Any, buffers: Sequence[Bytes], references: Sequence[Any]) -> Any:
    """Return the value that `dumps` pickled, with `references` in place of its RRefs."""
    if not references:
        return pickle.loads(body, buffers=buffers)
    outer, _arriving.references = _arriving.references, references
    try:
        return pickle.loads(body, buffers=buffers)
    finally:
        _arriving.references = outer
