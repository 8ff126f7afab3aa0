"""Checks that all trainers make the same model, and gives them the same start values: trainer 0's."""

import zlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from splitstep._cluster.agreement import differing
from splitstep._cluster.client import CoordinatorClient, first_given
from splitstep._engine.shards import PIECE_BYTES
from splitstep._spec.arrays import ArraySpec, NDArray
from splitstep._spec.model import ModelSpec
from splitstep._tables.keyed import access
from splitstep._tables.store import Store

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine
    from splitstep._engine.frontend import Options


def facts_of(
    model: ModelSpec, state: Mapping[str, NDArray], options: "Options", own_facts: Mapping[str, str]
) -> dict[str, str]:
    """Returns the model's and the Trainer's settings, on which all the trainers must agree."""
    facts = {f"{model.part(number)}{array.path}": str(array) for number, array in enumerate(model.arrays)}
    facts |= {f"state{path}": str(ArraySpec(path, array.shape, array.dtype)) for path, array in state.items()}
    facts |= {
        "keyed": str({model.params[param].path: settings for param, settings in sorted(model.keyed.items())}),
        "strategy": str(options.strategy),
        "seed": str(options.seed),
        "combine": "sum" if options.sums else "mean",
        "checkpoint": options.checkpoint._describe() if options.checkpoint else "None",
        "start_from": "None" if options.start_from is None else "given",
        **own_facts,
    }
    return facts


def agree(client: CoordinatorClient, difference: str | None, state: list[NDArray]) -> list[NDArray]:
    """Raises on all trainers if their facts differ. Returns trainer 0's state."""
    if client.trainers == 1:
        return state
    with client.fatal():
        if difference:
            raise ValueError(difference)
        arrays = [np.array(array, order="C") for array in state]
        take_first_trainers(client, dict(enumerate(arrays)))
    return arrays


def start(engine: "Engine") -> None:
    """Gives the shards their start values. All trainers call it together."""

    def on_keyed_tables(task: Callable[[Store], None]) -> None:
        if engine.model.keyed:
            engine.client.each("start-up", lambda: engine.shards.run(dict.fromkeys(engine.shards.mine, task)))

    def fill() -> None:
        for shards in engine.groups:
            if shards.mine:
                engine.frontend.start(shards)

    with engine.tracer.span("compute", "start-up"):
        on_keyed_tables(access.reset)
        engine.client.each("start-up", fill)
        if engine.client.trainers > 1 and engine.shards.local is not None:
            store = engine.shards.local.store
            take_first_trainers(
                engine.client, {number: store.writable(number) for number in store.partitions}
            )
        on_keyed_tables(partial(access.begin, seed=int(engine.options.seed)))
        engine.begin(0, 0, engine.state, frozenset())


def take_first_trainers(client: CoordinatorClient, arrays: Mapping[int, NDArray]) -> None:
    """Overwrites contiguous arrays with trainer 0's. Only those whose checksums differ travel."""
    bytes_of = {number: array.reshape(-1).view(np.uint8) for number, array in arrays.items()}
    checksums = {number: zlib.crc32(data.data) for number, data in bytes_of.items()}
    for number in client.stage("start-up", checksums, differing):
        for start in range(0, len(bytes_of[number]), PIECE_BYTES):
            piece = bytes_of[number][start : start + PIECE_BYTES]
            piece[...] = client.stage("start-up", None if client.rank else piece, first_given)
