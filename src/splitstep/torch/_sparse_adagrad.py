"""Adagrad on the rows of a sparse gradient.

PyTorch's sparse operators walk a table three times, row by row. Gathering the rows, running PyTorch's dense
update on them and putting them back gives the same numbers, to rounding, in well under half the time.
"""

import ctypes
import mmap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.utils.weak import WeakIdKeyDictionary

_BATCH_BYTES = 1 << 18  # Of each array at a time, so that the rows are still in cache when they go back.
_LARGE_BYTES = 1 << 26
_MADV_COLLAPSE = 25  # Since Linux 6.1. Older kernels refuse it, and act on MADV_HUGEPAGE in their own time.

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_advised = WeakIdKeyDictionary()


def update_tables(optimizer: Any) -> None:
    """Apply and clear those of the optimizer's gradients that this way is faster for."""
    if type(optimizer) is not torch.optim.Adagrad:
        return
    for group in optimizer.param_groups:
        if group["weight_decay"] or group["differentiable"] or group["fused"]:
            continue
        settings = {name: group[name] for name in ("lr", "lr_decay", "weight_decay", "eps", "maximize")}
        for table in group["params"]:
            gradient, state = table.grad, optimizer.state.get(table)
            by_rows = gradient is not None and gradient.is_sparse and gradient.sparse_dim() == 1
            if by_rows and state and _is_plain(table) and _is_plain(state["sum"]):
                _prefer_huge_pages(table)
                _prefer_huge_pages(state["sum"])
                _update(table.detach(), gradient, state, settings)
                table.grad = None


def _is_plain(table: Tensor) -> bool:
    kind = table.is_cpu and table.layout is torch.strided and table.dtype in (torch.float32, torch.float64)
    return kind and table.dim() == 2 and table.numel() > 0 and table.is_contiguous()


def _prefer_huge_pages(table: Tensor) -> None:
    """In a large table each row is on another page, and finding the page costs more than reading the row."""
    if hasattr(mmap, "MADV_HUGEPAGE") and table.nbytes >= _LARGE_BYTES and table not in _advised:
        _advised[table] = True
        skipped = -table.data_ptr() % mmap.PAGESIZE
        for advice in (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE):
            _madvise(table.data_ptr() + skipped, table.nbytes - mmap.PAGESIZE - skipped, advice)


def _update(table: Tensor, gradient: Tensor, state: dict[str, Tensor], settings: dict[str, Any]) -> None:
    ids = gradient._indices()[0].numpy()
    if not (ids[1:] > ids[:-1]).all():
        gradient = gradient.coalesce()
        ids = gradient._indices()[0].numpy()
    values, row = gradient._values(), np.dtype((np.void, table.shape[1] * table.itemsize))
    arrays = table.numpy(), state["sum"].numpy()
    batch = max(1, _BATCH_BYTES // row.itemsize)
    for start in range(0, len(ids), batch):
        some = ids[start : start + batch]
        taken = [array.take(some, axis=0) for array in arrays]
        rows, sums = map(torch.from_numpy, taken)
        step = state["step"].clone()
        adagrad([rows], [values[start : start + batch]], [sums], [step], foreach=False, **settings)
        for array, changed in zip(arrays, taken, strict=True):
            array.view(row).put(some, changed.view(row))
    state["step"] += 1
    torch.autograd.graph.increment_version(table)
