"""Where a layer above, such as the one for PyTorch, can change how an agent works."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from ._options import WorkerInfo
from ._serialization.pickling import Reducer

if TYPE_CHECKING:
    from ._rref import RRef
    from ._serialization.failure import RemoteFailure


class Hooks:
    """A request may carry a small picklable context. The methods that take one are called only then."""

    rref_type: "type[RRef[Any]] | None" = None  # Of the RRefs that the agent makes, without calling __init__.

    def reduce(self, obj: Any) -> Any:
        """A reduce tuple or NotImplemented. Builtin values, functions, classes and NumPy arrays skip this."""
        return NotImplemented

    def context(self, to: WorkerInfo) -> Any:
        """The context of a request that this thread is making, or None."""
        return None

    def sending(self, to: WorkerInfo, context: Any, reply: bool) -> Reducer | None:
        """Like `reduce` and asked before it, for the request or result that this thread is to pickle."""
        return None

    def serving(self, caller: WorkerInfo, context: Any) -> AbstractContextManager[Any]:
        """Active while a request is unpickled and its function runs."""
        return nullcontext()

    def raised(self, failure: "RemoteFailure") -> None:
        """Called on the worker where a request failed, before the reply."""

    def error(self, failure: "RemoteFailure") -> BaseException:
        """The exception to raise here for one that was raised on a worker."""
        return failure.rebuild()
