"""The model's sizes and its data, which every contestant shares. It needs only NumPy.

The looked-up rows and the dense features go into an MLP with ReLUs; the loss is the mean logistic loss,
and the optimizer Adagrad.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

ROWS = 4_000_000
WIDTH = 32
EXAMPLES = 1024  # For each trainer and step.
IDS = 26
FEATURES = 13
LAYERS = ((IDS * WIDTH + FEATURES, 128), (128, 64), (64, 1))
TABLE_SCALE = 0.01
LEARNING_RATE = 0.05
FIRST_ACCUMULATOR = 0.1
BATCHES = 128  # Made beforehand and repeated. Their rows are far too many for a CPU's caches.

_SCRAMBLE = 2_654_435_761

Batch = dict[str, np.ndarray]


def batches(trainer: int = 0, rows: int = ROWS, keyed: bool = False) -> Iterator[Batch]:
    """Endless batches. Clicks depend on the features and on the ids, so there is something to learn."""
    rng = np.random.default_rng(trainer)
    made = [_batch(rng, rows) for _ in range(BATCHES)]
    if keyed:
        keys = np.random.default_rng(0).integers(-(2**63), 2**63, rows)
        made = [batch | {"ids": keys[batch["ids"]]} for batch in made]
    return itertools.cycle(made)


def first_layers() -> list[tuple[np.ndarray, np.ndarray]]:
    """The MLP's weights, as (inputs, outputs), and biases."""
    rng = np.random.default_rng(0)
    return [
        (rng.standard_normal(shape, np.float32) * math.sqrt(2 / shape[0]), np.zeros(shape[1], np.float32))
        for shape in LAYERS
    ]


def _batch(rng: np.random.Generator, rows: int) -> Batch:
    ranks = rng.zipf(1.1, (EXAMPLES, IDS)) % rows
    features = rng.standard_normal((EXAMPLES, FEATURES), np.float32)
    logits = features.sum(axis=1) + 0.5 * (ranks % 3 - 1).sum(axis=1)
    return {
        "ids": (ranks * _SCRAMBLE % rows).astype(np.int32),
        "features": features,
        "clicks": (logits + rng.logistic(size=EXAMPLES) > 0).astype(np.float32),
    }
