"""How far to pad counts of rows, so that few shapes are ever compiled.

The answer depends on this round alone. Padding can change how a sum is rounded, and a job that resumes
from a checkpoint must end with the same bits as one that never stopped.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

_SMALL_SIZE = 1 << 14  # elements; padding this far costs less than telling sizes apart
_LEVELS = (0.125, 0.25, 0.5, 0.75, 1.0)


class Demand(NamedTuple):
    rows: int
    bound: int  # `rows` stays about or below this while batches keep their shape.
    row_size: int


def capacities(demands: Mapping[int, Demand]) -> dict[int, int]:
    """All large tables are padded to the same share of their bounds, or their buckets would multiply."""
    result, large = {}, {}
    for table, (count, bound, row_size) in demands.items():
        if max(count, bound) * row_size <= _SMALL_SIZE:
            result[table] = max(1, _SMALL_SIZE // row_size) if count > bound else _round_up(bound)
        else:
            large[table] = _round_up(bound)
    if large:
        share = max(demands[table].rows / bound for table, bound in large.items())
        level = next((level for level in _LEVELS if level >= share), None) or 2 ** math.ceil(math.log2(share))
        result.update({table: math.ceil(level * bound) for table, bound in large.items()})
    return result


def _round_up(count: int) -> int:
    """To three significant bits."""
    step = 1 << max(0, count.bit_length() - 3)
    return max(1, -(-count // step) * step)
