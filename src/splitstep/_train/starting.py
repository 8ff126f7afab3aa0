"""Giving the shards their start values."""

import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.initializer import JaxInitializer
from splitstep._jax.spmd.devices import host_device
from splitstep._jax.transpiler.init.programs import emit_startup, trace_startup
from splitstep._jax.transpiler.leaves import take_apart
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.naming import named
from splitstep._train.engine import Engine
from splitstep._train.seat import Seat
from splitstep._train.shards import PIECE_BYTES, Shards


def start(engine: Engine) -> None:
    """Every trainer calls this. All end with trainer 0's values, even if `init` gave them others."""
    seat, model, groups = engine.seat, engine.setup.model, engine.groups

    def fill() -> None:
        if any(shards.mine for shards in groups):
            with jax.default_device(host_device()):  # Tables stay in host memory.
                _copy(model, groups) if model.given else _compute(model, groups, engine.setup.seed)

    with seat.meter.timing("compute", "start-up"):
        seat.each("start-up", fill)
        for shards in groups:
            if seat.trainers > 1 and shards.local is not None:
                _take_first_trainers(seat, shards)
        engine.begin(0, 0)


def _copy(model: Model, groups: Sequence[Shards]) -> None:
    params = [np.asarray(array) for array in take_apart(model.init)[0]]
    params = [p.astype(leaf.dtype, copy=False) for p, leaf in zip(params, model.params.leaves, strict=True)]
    init = named(lambda params: model.split.init(list(map(jnp.asarray, params))), f"{model.name}_start")
    state = jax.jit(init)(params)
    for shards in groups:
        shards.write(dict(enumerate([*params, *map(np.asarray, state)])), shards.mine)


def _compute(model: Model, groups: Sequence[Shards], seed: int) -> None:
    startup, key_data = trace_startup(model), np.asarray(jax.random.key_data(jax.random.key(seed)))
    for shards in groups:
        requests = {}
        for shard in shards.mine:
            programs = emit_startup(model, startup, shards.blocks(shard))
            if shard != shards.layout.local:
                programs = [program.portable() for program in programs]
            requests[shard] = (JaxInitializer(programs, key_data, jax.enable_x64.value),)
        shards.ask("start", requests)


def _take_first_trainers(seat: Seat, shards: Shards) -> None:
    assert shards.local is not None
    store = shards.local.store
    bytes_of = {number: store.writable(number).reshape(-1).view(np.uint8) for number in store.partitions}
    digests = seat.follow_up("start-up", {number: zlib.crc32(data.data) for number, data in bytes_of.items()})
    for number, data in bytes_of.items():
        if any(theirs[number] != digests[0][number] for theirs in digests):
            for start in range(0, len(data), PIECE_BYTES):
                piece = data[start : start + PIECE_BYTES]
                piece[...] = seat.follow_up("start-up", None if seat.index else piece)[0]
