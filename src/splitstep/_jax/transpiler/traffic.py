"""What one step of one trainer sends and receives, as a layout predicts it. Only arrays' bytes count."""

from collections.abc import Mapping
from dataclasses import dataclass

from splitstep._jax.transpiler.loss.programs import TrainerProgram
from splitstep._spec.layout import Layout

ROW_NUMBER_BYTES = 4
KEY_BYTES, COUNT_BYTES = 8, 4


@dataclass(frozen=True)
class PredictedTraffic:
    """The bytes and calls of one trainer's step."""

    sent: tuple[float, ...]  # To each server.
    received: tuple[float, ...]
    messages: int  # Calls to servers, each with its reply.
    all_reduced: int
    all_gathered: int  # This trainer's part; it receives every other trainer's.


def predict_traffic(layout: Layout, program: TrainerProgram, touched: Mapping[int, int]) -> PredictedTraffic:
    """The traffic of a step that touches this many rows of each table, or else one for every id."""
    leaves, lookups = layout.model.arrays, program.lookups
    keyed = layout.model.keyed
    most = {t.leaf: t.count if t.leaf in keyed else min(t.count, leaves[t.leaf].rows) for t in lookups.tables}
    rows = {
        param: touched.get(param, count) for param, count in most.items() if param not in program.resident
    }
    sent, received = [0.0] * layout.servers, [0.0] * layout.servers
    all_reduced = all_gathered = 0
    differentiated = set(program.differentiated)
    # A trainer keeps integer leaves that it uses whole, since they never change.
    for param in [*most, *(param for param in lookups.dense if leaves[param].inexact)]:
        leaf, shards = leaves[param], layout.places[param]
        values = rows[param] * leaf.row_size * leaf.dtype.itemsize if param in rows else leaf.nbytes
        numbers = rows.get(param, 0) * (KEY_BYTES if param in keyed else ROW_NUMBER_BYTES)
        gradient = values + numbers if param in differentiated else 0
        gradient += rows[param] * COUNT_BYTES if param in keyed else 0
        if param not in layout.local_params:
            for server in shards:
                sent[server] += (numbers + gradient) / len(shards)
                received[server] += values / len(shards)
        elif param in rows:
            all_gathered += gradient
        else:
            all_reduced += gradient + (leaf.rows * COUNT_BYTES if param in program.lazy else 0)
    messages = layout.servers + sum(map(bool, received))
    return PredictedTraffic(tuple(sent), tuple(received), messages, all_reduced, all_gathered)
