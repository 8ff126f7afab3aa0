"""Where a layer above, such as the one for PyTorch, can change how an agent works."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from ._options import WorkerInfo
from ._serialization.pickling import Reducer

if TYPE_CHECKING:
    from ._rref import RRef
    from ._serialization.failure import RemoteFailure


class Hooks:
    """The methods that an agent calls around each request. The defaults change nothing.

    A request may carry a small picklable context. `sending` and `serving` are called only if it does.
    """

    rref_type: "type[RRef[Any]] | None" = None  # Of the RRefs that the agent makes, without calling __init__.
    # Each returns how to pickle an object, or NotImplemented. Builtin values, functions, classes and NumPy
    # arrays skip them. So may plain CPU tensors.
    reducers: Sequence[Reducer] = ()

    def context(self, to: WorkerInfo) -> Any:
        """Return the context of a request that this thread is making, or None."""
        return None

    def sending(self, to: WorkerInfo, context: Any, reply: bool) -> Reducer | None:
        """Return a reducer for the request or result that this thread is about to pickle, or None.

        It is asked before `reducers`, and sees every tensor.
        """
        return None

    def serving(self, caller: WorkerInfo, context: Any) -> AbstractContextManager[Any]:
        """Return a context manager that is active while a request is unpickled and its function runs."""
        return nullcontext()

    def run(self, context: Any, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Call the function of a request. `context` and `kwargs` may be None."""
        return function(*args, **kwargs) if kwargs else function(*args)

    def raised(self, failure: "RemoteFailure") -> None:
        """Take note that a request failed on this worker. The reply is sent afterwards."""

    def error(self, failure: "RemoteFailure") -> BaseException:
        """Return the exception to raise here for one that was raised on a worker."""
        return failure.rebuild()
