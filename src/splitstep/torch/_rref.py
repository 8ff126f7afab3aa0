"""References to values on other workers, with PyTorch's futures and backward passes."""

from typing import Any, TypeVar

from torch import Tensor

from splitstep import rpc
from splitstep.rpc._options import UNSET_TIMEOUT
from splitstep.rpc._rref import DefaultAgent, _Proxy, to_here

from . import autograd
from ._contexts import contexts, inside
from ._futures import future_of

T = TypeVar("T")


class RRef(rpc.RRef[T]):
    """A reference to a value that stays on its owner, and is freed when the last reference to it goes.

    `RRef(value)` makes one that this worker owns, and `remote` one that another does.
    """

    _methods: frozenset[str] = frozenset()  # Those that the value is known to have.

    def __init__(self, value: T, type_hint: Any = None) -> None:
        if DefaultAgent.agent is None:
            raise RuntimeError(
                "Current RPC agent is not set! Did you initialize the RPC framework? Call init_rpc() first."
            )
        super().__init__(value)

    def rpc_async(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Return a proxy whose methods start the value's on the owner, and return futures."""
        return _Proxy(self, lambda *call: future_of(self._agent.rpc_async(*call)), timeout)

    def remote(self, timeout: float = UNSET_TIMEOUT) -> Any:
        """Return a proxy whose methods start the value's and return RRefs. A missing one raises at once."""
        return _Proxy(self, self._checked_remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Run a backward pass from the value, a scalar tensor: in a context, or else locally on its owner."""
        if self.is_owner():
            _backward(self, dist_autograd_ctx_id, retain_graph)
        elif dist_autograd_ctx_id == -1:
            raise RuntimeError("User RRefs require 'dist_autograd_ctx_id' to be specified.")
        else:
            owner = self._find_owner("call backward() on it")
            with inside(contexts().live.get(dist_autograd_ctx_id)):
                self._agent.rpc_sync(owner, _backward, (self, dist_autograd_ctx_id, retain_graph))

    def _checked_remote(self, owner: Any, method: Any, args: Any, kwargs: Any, timeout: float) -> Any:
        if (name := method.__qualname__) not in self._methods:
            self._agent.rpc_sync(owner, _require_method, (self, name), None, timeout)
            self._methods |= {name}
        return self._agent.remote(owner, method, args, kwargs, timeout)


def _require_method(rref: RRef[Any], name: str) -> None:
    getattr(to_here(rref), name)


def _backward(rref: RRef[Any], context_id: int, retain_graph: bool) -> None:
    root = rref.local_value()
    if not isinstance(root, Tensor):
        raise RuntimeError(f"RRef should contain a tensor for .backward(), but has a {type(root).__name__}.")
    if context_id == -1:
        root.backward(retain_graph=retain_graph)
    else:
        autograd.backward(context_id, [root], retain_graph)
