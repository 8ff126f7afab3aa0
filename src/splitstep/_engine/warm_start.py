"""Starts a model from another model's checkpoint. Each shard makes its start values, and reads over them."""

import os
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from splitstep._checkpoint import FILE_NAME, CheckpointReader, open_checkpoint
from splitstep._checkpoint.matching import Matches, Name, WarmStart, match
from splitstep._engine.saving import require_shared
from splitstep._engine.starting import start
from splitstep._shard import saving
from splitstep._spec.arrays import ArraySpec, NDArray, is_inexact

if TYPE_CHECKING:
    from splitstep._engine.engine import Engine


def warm_start(engine: "Engine", start_from: str | os.PathLike[str] | WarmStart) -> None:
    """Gives the model its first values. All trainers call it together."""
    client, model, frontend = engine.client, engine.model, engine.frontend
    source = start_from if isinstance(start_from, WarmStart) else WarmStart(start_from)
    saved = client.one("start-up", lambda: open_checkpoint(source.path))
    require_shared(engine, saved.path / FILE_NAME)
    start(engine)
    names = [(model.part(number), array.path) for number, array in enumerate(model.arrays)]
    state = {("state", path): array for path, array in zip(engine.state_paths, engine.state, strict=True)}
    own = dict(frontend.warm_arrays())
    arrays = dict(zip(names, model.arrays, strict=True))
    arrays |= {name: ArraySpec(name[1], array.shape, array.dtype) for name, array in (own | state).items()}
    keyed = {names[number] for number in model.keyed_by}
    matches = client.one("start-up", lambda: match(saved, arrays, source, keyed))
    sources = {number: matches.sources[name] for number, name in enumerate(names) if name in matches.sources}

    def read() -> None:
        for shards in engine.groups:
            held = {s: {n: sources[n] for n in shards.partitions(s) if n in sources} for s in shards.mine}
            shards.run({s: partial(saving.overlay, saved=saved, sources=some) for s, some in held.items()})
        for name in state.keys() & matches.sources.keys():
            # A step may have changed the dtype, as when it adds a float to a counter that began as an int.
            old, new = matches.sources[name].dtype, state[name].dtype
            state[name] = np.array(state[name], new if is_inexact(old) and is_inexact(new) else old)
        _overlay(saved, matches, own | state)
        frontend.warm_started(own)

    fresh = [n for n in range(len(model.params), len(names)) if n not in sources and n not in model.keyed_by]
    with engine.tracer.span("transfer", "warm start"):
        client.each("start-up", read)
        client.each("start-up", lambda: frontend.restart_optimizer(engine.shards, fresh))
        engine.begin(0, 0, list(state.values()), frozenset())
    if client.rank == 0:
        print(matches.report, flush=True)


def _overlay(saved: CheckpointReader, matches: Matches, arrays: dict[Name, NDArray]) -> None:
    pairs = ((matches.sources[name], array) for name, array in arrays.items() if name in matches.sources)
    saved.read_into((entry, range(entry.rows), np.atleast_1d(array)[: entry.rows]) for entry, array in pairs)
