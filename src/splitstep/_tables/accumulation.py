"""Gradients that last from PyTorch's `backward` to its `step`, and the edits that a script makes between."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from splitstep._spec.arrays import Gradient, Gradients, NDArray, Rows, Scratch, widened
from splitstep._spec.layout import Partition
from splitstep._tables.gradients import weighted_sum


class Scale(NamedTuple):
    """Multiplies a gradient by a number."""

    factor: float


class Clamp(NamedTuple):
    """Limits a gradient to a range that holds 0, so that rows which it lacks stay zero."""

    low: float
    high: float


CLEAR = "clear"
Edit = Scale | Clamp | str
Edits = Mapping[int, Sequence[Edit]]  # By param, in order.


def accumulated(held: Gradients, more: Gradients, partitions: Mapping[int, Partition]) -> dict[int, Gradient]:
    """`held + more`. A gradient that only one of them has is not copied."""
    if both := held.keys() & more.keys():
        terms = [(1.0, {param: gradients[param] for param in both}) for gradients in (held, more)]
        return {**held, **more, **weighted_sum(terms, partitions, Scratch())}
    return {**held, **more}


def edited(gradients: Gradients, edits: Edits) -> Gradients:
    """`gradients` after the edits. Their arrays are left as they are."""
    if not edits:
        return gradients
    result = dict(gradients)
    for param in edits.keys() & gradients.keys():
        if CLEAR in edits[param]:
            del result[param]
            continue
        gradient = gradients[param]
        values = _values(gradient)
        for edit in edits[param]:
            wide = widened(values)
            if isinstance(edit, Scale):
                values = np.asarray(wide * edit.factor, values.dtype)
            elif isinstance(edit, Clamp):
                values = np.asarray(wide.clip(edit.low, edit.high), values.dtype)
        result[param] = replace(gradient, values=values) if isinstance(gradient, Rows) else values
    return result


def copied(gradients: Gradients) -> Gradients:
    return {
        param: replace(g, ids=g.ids.copy(), values=g.values.copy()) if isinstance(g, Rows) else np.array(g)
        for param, g in gradients.items()
    }


def partial_norms(gradients: Gradients, order: float) -> dict[int, float]:
    """For each param, the sum of |g| to the power `order`, or the largest |g| if that is infinite."""
    norms = {}
    for param, gradient in gradients.items():
        values = widened(_values(gradient)).reshape(-1)
        if order == math.inf:
            norms[param] = float(np.abs(values).max(initial=0))
        elif order == 2 and values.dtype.kind == "f":
            norms[param] = float(np.einsum("i,i", values, values, dtype=np.float64))
        else:
            norms[param] = float((np.abs(values).astype(np.float64) ** order).sum())
    return norms


def total_norm(partials: Sequence[float], order: float) -> float:
    """The norm of a gradient whose partitions have these `partial_norms`."""
    return float(np.max(partials, initial=0) if order == math.inf else np.sum(partials) ** (1 / order))


def _values(gradient: Gradient) -> NDArray:
    return gradient.values if isinstance(gradient, Rows) else np.asarray(gradient)
