"""Connects the trainers' JAX runtimes when a script first imports JAX. A job that never does loads none.

Connecting takes every trainer. One that has not imported JAX is made to when it next waits for the others.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from splitstep._cluster.context import ProcessContext, thread_context
from splitstep._cluster.job import GATHER_SECONDS
from splitstep._spec.messages import CollectiveOp

_IMPORT = CollectiveOp("import jax", urgent=True, reduce=any)


@contextlib.contextmanager
def connecting_jax(context: ProcessContext) -> Iterator[None]:
    """Watch for `import jax` while the script runs. Other trainers may ask for it afterwards too."""
    if context.settings.trainers == 1 or context.settings.replaceable:  # JAX admits no new process.
        yield
        return
    hook = _ImportHook(context)
    context.handlers[_IMPORT] = hook.connect
    if "jax" in sys.modules:  # As after a `sitecustomize` that imports it.
        hook.on_import()
    else:
        sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        hook.remove()


class _ImportHook:
    """A finder on `sys.meta_path` that stands in for JAX's loader, once."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        self._pid = os.getpid()
        self._searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "jax" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            spec.loader = _Loader(self, spec.loader)  # type: ignore[assignment]
        return spec

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def on_import(self) -> None:
        # A fork is no trainer. With a Trainer open but no JAX, the model is PyTorch's and a library of the
        # script's wants JAX, while the others may be in a collective of PyTorch's and out of reach.
        if os.getpid() == self._pid and not self._context.participants:
            self._context.client.meet(_IMPORT, None, GATHER_SECONDS)
            self.connect()

    def connect(self) -> None:
        self.remove()
        token = thread_context.set(self._context)  # The import may stand in an `ss.local` block.
        try:
            from splitstep._jax.spmd import connect

            connect()
        except BaseException as error:
            self._context.abandon(error)  # A script may catch whatever an import raises.
            raise
        finally:
            thread_context.reset(token)


class _Loader:
    """Imports JAX as usual, and then tells the hook."""

    def __init__(self, hook: _ImportHook, real: Any) -> None:
        self._hook = hook
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._hook.remove()
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._real
        self._real.exec_module(module)
        # Connecting imports from JAX on another thread, which would otherwise wait for this call to end.
        spec._initializing = False
        self._hook.on_import()
