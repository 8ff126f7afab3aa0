"""Backward passes that follow remote calls, as in `torch.distributed.autograd`."""

import numbers
from collections.abc import Sequence

from torch import Tensor

from ._backward import run_backward
from ._contexts import contexts, this_thread
from ._unsupported import unscriptable

__all__ = ["backward", "context", "get_gradients", "is_available"]


def is_available() -> bool:
    """Return True, also on a build of PyTorch that has no RPC."""
    return True


class context:
    """`with context() as context_id:` records the calls that this thread makes, and those that they make.

    Gradients are kept in the context and not in `.grad`. Leaving it frees them on every worker.
    """

    def __enter__(self) -> int:
        outer = this_thread.context
        if outer is not None and not outer.released and not this_thread.borrowed:
            raise RuntimeError("Already have an autograd context id for this thread. Contexts do not nest.")
        self._contexts = contexts()
        self._context = self._contexts.create()
        self._outer = outer, this_thread.borrowed
        this_thread.context, this_thread.borrowed = self._context, False
        return self._context.id

    def __exit__(self, *exception: object) -> None:
        this_thread.context, this_thread.borrowed = self._outer
        self._contexts.release(self._context.id)


@unscriptable
def backward(context_id: int, roots: Sequence[Tensor], retain_graph: bool = False) -> None:
    """Add the gradients of the sum of `roots` to the context, on every worker that has a leaf of theirs."""
    if not isinstance(context_id, numbers.Integral):
        raise TypeError(f"context_id must be what autograd.context() gave, but got {context_id!r}.")
    if not isinstance(roots, Sequence) or not all(isinstance(root, Tensor) for root in roots):
        raise TypeError(f"roots must be a list of tensors, but got {type(roots).__name__}. Write [loss].")
    found = contexts().find(context_id)
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation.")
    for index, root in enumerate(roots):
        if not root.requires_grad:
            raise RuntimeError(f"requires_grad not set on root {index}.")
        if root.numel() != 1:
            raise RuntimeError(
                f"Root {index} of shape {list(root.shape)} is not a scalar, all roots need to be scalar."
            )
        if root.grad_fn is None:
            raise RuntimeError(f"Root {index} is a leaf: it does not have a valid gradient function.")
    run_backward(found, roots, retain_graph)


@unscriptable
def get_gradients(context_id: int) -> dict[Tensor, Tensor]:
    """Return a context's gradients so far for the leaves on this worker."""
    found = contexts().find(context_id)
    with found.lock:
        return dict(found.gradients)
