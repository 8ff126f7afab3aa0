"""What the engine asks of JAX: start values, update rules and all-reduces."""

import pickle
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._engine.engine import Engine
from splitstep._engine.frontend import CheckpointHooks
from splitstep._engine.replicas import MOST_TRAINERS_BY_RPC
from splitstep._engine.shards import ShardGroup
from splitstep._jax.initializer import JaxInitializer
from splitstep._jax.rule import make_rule
from splitstep._jax.spmd.collectives import all_reduce
from splitstep._jax.spmd.devices import host_device
from splitstep._jax.transpiler.calls import CallSignature, OptimizerArgs, flatten_optimizer_args
from splitstep._jax.transpiler.init.programs import emit_startup, trace_startup
from splitstep._jax.transpiler.jaxprs import evaluate, prune
from splitstep._jax.transpiler.leaves import struct_of, take_apart
from splitstep._jax.transpiler.naming import named
from splitstep._jax.transpiler.optimizer.programs import MaskedGradient
from splitstep._jax.transpiler.transpile import Transpiler
from splitstep._jax.verifier import Verifier
from splitstep._spec.arrays import Array, NDArray
from splitstep._spec.layout import Layout
from splitstep._spec.messages import CollectiveOp, Committed, Update
from splitstep._tables.rule import UpdateRule


class JaxFrontend(CheckpointHooks):
    """The `Frontend` of one JAX model. Its methods run under the precision that it was made with.

    Attributes:
        fixed: Copies of the integer params that functions use whole. No update changes them.
        on_gpus: Copies there of the frozen params that the loss is handed whole.
    """

    between_steps = True

    def __init__(self, transpiler: Transpiler, seed: int, verifier: Verifier | None) -> None:
        self.x64 = jax.enable_x64.value
        self.fixed: dict[int, NDArray] = {}
        self.on_gpus: dict[int, Array] = {}
        self.verifier = verifier
        self._transpiler = transpiler
        self._seed = seed
        self._generator = jax.default_prng_impl.value
        self._keys: dict[tuple[CallSignature, frozenset[int]], tuple[str, bytes]] = {}
        self._sources: dict[str, tuple[OptimizerArgs, frozenset[int]]] = {}

    @property
    def can_start_again(self) -> bool:
        return not self._transpiler.model.given

    def update(self, keywords: OptimizerArgs, dense: frozenset[int]) -> Update:
        """The update for a step with these `optimizer_args`, whose loss uses the `dense` params whole."""
        if (found := self._keys.get((keywords.signature, dense))) is None:
            self._transpiler.trace_optimizer(keywords)
            key = f"{keywords.signature!r} {hash(dense):x}"
            self._sources[key] = keywords, dense
            source = pickle.dumps((keywords.tree, dense)) if self._transpiler.trainers > 1 else b""
            found = self._keys[keywords.signature, dense] = key, source
        return Update(found[0], keywords.arrays, found[1])

    def make_rule(self, update: Update, layout: Layout, shard: int) -> UpdateRule:
        with jax.enable_x64(self.x64):
            keywords, dense = self._source(update)
            return make_rule(
                self._transpiler.trace_optimizer(keywords), layout, shard, dense, keywords.arrays
            )

    def start(self, shards: ShardGroup) -> None:
        model = self._transpiler.model
        # Tables stay in host memory.
        with (
            jax.enable_x64(self.x64),
            jax.default_prng_impl(self._generator),
            jax.default_device(host_device()),
        ):
            if model.given:
                pairs = zip(take_apart(model.init)[0], model.params.leaves, strict=True)
                params = [np.asarray(array).astype(leaf.dtype, copy=False) for array, leaf in pairs]
                split = model.split  # JAX may keep this function, which must not keep the params.
                init = named(lambda params: split.init(list(map(jnp.asarray, params))), f"{model.name}_start")
                shards.write(dict(enumerate([*params, *map(np.asarray, jax.jit(init)(params))])), shards.mine)
                return
            startup, key_data = (
                trace_startup(model),
                np.asarray(jax.random.key_data(jax.random.key(self._seed))),
            )
            tasks = {}
            for shard in shards.mine:
                programs = emit_startup(model, startup, shards.partitions(shard))
                if shard != shards.layout.local:
                    programs = [program.exported() for program in programs]
                tasks[shard] = JaxInitializer(programs, key_data, self.x64).fill
            shards.run(tasks)

    def restart_optimizer(self, shards: ShardGroup, numbers: Sequence[int]) -> None:
        model = self._transpiler.model
        leaves = model.params.leaves
        with jax.enable_x64(self.x64), jax.default_device(host_device()):
            init = jax.make_jaxpr(model.split.init)(list(map(struct_of, leaves)))
            for number in numbers if shards.mine and prune(init)[1] else ():
                program, params = prune(init, [number - len(leaves)])
                if params and not model.keyed.keys() & params:
                    (array,) = evaluate(program, list(map(jnp.asarray, shards.read(params))))
                    shards.write({number: np.asarray(array)}, shards.mine)

    def all_reduce(
        self, engine: Engine, arrays: Sequence[Array | None], like: Sequence[int], scale: float
    ) -> Sequence[Array] | None:
        if jax.default_backend() == "cpu" and engine.client.trainers <= MOST_TRAINERS_BY_RPC:
            return None
        model, filled = self._transpiler.model, []
        for param, array in zip(like, arrays, strict=True):
            spec = engine.model.params[param]
            gradient: Array = np.zeros(spec.shape, spec.dtype) if array is None else array
            # All trainers must sum the same arrays, also one that has no batch or uses the table whole.
            masked = param in engine.tables and model.stays_on_gpu(param) and model.is_lazy(param)
            if masked and not isinstance(gradient, MaskedGradient):
                gradient = MaskedGradient(gradient, np.full(spec.rows, array is not None, np.int32))
            filled.append(gradient)
        flat, tree = jax.tree.flatten(filled)
        sums: list[Array] = jax.tree.unflatten(
            tree, all_reduce(engine.context, engine.model.name, flat, engine.client.timeout, scale=scale)
        )
        return sums

    def follow(self, engine: Engine, committed: Committed | None) -> None:
        if committed is None:
            self.fixed.clear()
            self.on_gpus.clear()
        if self.verifier is not None:
            with jax.enable_x64(self.x64):
                self.verifier.follow(engine, committed)

    def flush(self, engine: Engine) -> None:
        if self.verifier is not None:
            with jax.enable_x64(self.x64), engine.client.fatal():
                self.verifier.compare(
                    engine
                )  # A job shorter than `--verify` asked for is checked as far as it went.

    def rejoin(self, engine: Engine) -> None:
        pass

    def attend(self, engine: Engine, op: CollectiveOp) -> bool:
        return False

    def _source(self, update: Update) -> tuple[OptimizerArgs, frozenset[int]]:
        if update.key not in self._sources:
            tree, dense = pickle.loads(update.source)
            self._sources[update.key] = flatten_optimizer_args(tree), dense
        return self._sources[update.key]
