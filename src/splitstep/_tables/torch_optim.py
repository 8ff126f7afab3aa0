"""`torch.optim`'s SGD, Adagrad, Adam, AdamW and SparseAdam as row programs, which need no PyTorch to run.

Each is a function from a param group's settings and the number of the step, counted from 1, to a program
and its scalars. A setting that is zero leaves its term out of the program, because what the program does to
a row with no gradient decides whether a step must visit all rows.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from splitstep._spec.programs import GRADIENT, Expr, RowProgram, column, maximum, scalar, sqrt

Settings = Mapping[str, Any]  # A param group, less its params, in Python's own numbers.


class Lowered(NamedTuple):
    """One step of an optimizer. Column 0 of the program is the param, and the others are `slots`."""

    program: RowProgram
    slots: tuple[str, ...]  # Keys of `optimizer.state[param]`.
    scalars: tuple[float, ...]


def _gradient(maximize: bool, l2: Expr | None) -> Expr:
    gradient = -GRADIENT if maximize else GRADIENT
    return gradient if l2 is None else gradient + l2 * column(0)


def sgd(settings: Settings, step: int) -> Lowered:
    momentum, decay = settings["momentum"], settings["weight_decay"]
    program = _sgd(settings["maximize"], bool(decay), bool(momentum), settings["nesterov"])
    kept = 1 - settings["dampening"] if step > 1 else 1.0  # The buffer begins as the first gradient.
    scalars = (settings["lr"], decay, momentum, kept)
    return Lowered(program, ("momentum_buffer",) if momentum else (), scalars[: program.scalars])


@functools.cache
def _sgd(maximize: bool, decays: bool, has_momentum: bool, nesterov: bool) -> RowProgram:
    rate, decay, momentum, kept = map(scalar, range(4))
    gradient = _gradient(maximize, decay if decays else None)
    if not has_momentum:
        return RowProgram.of(column(0) - rate * gradient)
    buffer = momentum * column(1) + kept * gradient
    return RowProgram.of(column(0) - rate * (gradient + momentum * buffer if nesterov else buffer), buffer)


def adagrad(settings: Settings, step: int) -> Lowered:
    program = _adagrad(settings["maximize"], bool(settings["weight_decay"]))
    rate = settings["lr"] / (1 + (step - 1) * settings["lr_decay"])
    return Lowered(program, ("sum",), (rate, settings["eps"], settings["weight_decay"])[: program.scalars])


@functools.cache
def _adagrad(maximize: bool, decays: bool) -> RowProgram:
    rate, eps, decay = map(scalar, range(3))
    gradient = _gradient(maximize, decay if decays else None)
    total = column(1) + gradient * gradient
    return RowProgram.of(column(0) - rate * gradient / (sqrt(total) + eps), total)


def adam(settings: Settings, step: int) -> Lowered:
    """Lowers a step of Adam, or of AdamW, whose groups have `decoupled_weight_decay`."""
    (beta1, beta2), rate, decay = settings["betas"], settings["lr"], settings["weight_decay"]
    decoupled, amsgrad = settings["decoupled_weight_decay"], settings["amsgrad"]
    program = _adam(settings["maximize"], bool(decay) and not decoupled, bool(decay) and decoupled, amsgrad)
    scalars = (
        *(beta1, 1 - beta1, beta2, 1 - beta2),
        *(rate / (1 - beta1**step), math.sqrt(1 - beta2**step), settings["eps"]),
        1 - rate * decay if decoupled else decay,
    )
    slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad]
    return Lowered(program, slots, scalars[: program.scalars])


@functools.cache
def _adam(maximize: bool, adds_l2: bool, shrinks: bool, amsgrad: bool) -> RowProgram:
    beta1, rest1, beta2, rest2, rate, correction, eps, decay = map(scalar, range(8))
    gradient = _gradient(maximize, decay if adds_l2 else None)
    moments = [beta1 * column(1) + rest1 * gradient, beta2 * column(2) + rest2 * gradient * gradient]
    if amsgrad:
        moments.append(maximum(column(3), moments[1]))
    param = column(0) * decay if shrinks else column(0)
    return RowProgram.of(param - rate * moments[0] / (sqrt(moments[-1]) / correction + eps), *moments)


def sparse_adam(settings: Settings, step: int) -> Lowered:
    """Lowers a step of SparseAdam, which is defined only on the rows that have a gradient."""
    beta1, beta2 = settings["betas"]
    rate = settings["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    scalars = (1 - beta1, 1 - beta2, rate, settings["eps"])
    return Lowered(_sparse_adam(settings["maximize"]), ("exp_avg", "exp_avg_sq"), scalars)


@functools.cache
def _sparse_adam(maximize: bool) -> RowProgram:
    rest1, rest2, rate, eps = map(scalar, range(4))
    gradient = _gradient(maximize, None)
    mean = column(1) + (gradient - column(1)) * rest1
    square = column(2) + (gradient * gradient - column(2)) * rest2
    return RowProgram.of(column(0) - rate * (mean / (sqrt(square) + eps)), mean, square)


LOWERINGS: Mapping[str, Callable[[Settings, int], Lowered]] = {
    "SGD": sgd,
    "Adagrad": adagrad,
    "Adam": adam,
    "AdamW": adam,
    "SparseAdam": sparse_adam,
}
