"""The update programs for each kind of `optimizer_args`, and which of them a shard has been sent."""

from collections.abc import Sequence

from splitstep._jax.rule import make_rule
from splitstep._jax.transpiler.calls import OptimizerArgs, Signature
from splitstep._jax.transpiler.model import Model
from splitstep._jax.transpiler.optimizer.programs import with_optimizer_args
from splitstep._server.meter import Meter
from splitstep._server.shard import Recipe
from splitstep._spec.arrays import NDArray
from splitstep._spec.layout import Layout


class Recipes:
    def __init__(self, model: Model, meter: Meter) -> None:
        self.latest: tuple[Model, Sequence[NDArray]] = model, ()  # With its arguments, for the plan.
        self.dense: frozenset[int] = frozenset()  # The params that the latest loss used whole.
        self._model = model
        self._meter = meter
        self._traced: dict[Signature, tuple[Model, str]] = {}
        self._sent: set[tuple[str, int]] = set()

    def model(self, keywords: OptimizerArgs) -> Model:
        """The model with its optimizer traced for `keywords`. Raises if the optimizer refuses them."""
        return self._trace(keywords)[0]

    def recipe(self, keywords: OptimizerArgs, layout: Layout, shard: int) -> Recipe:
        """The caller must hand it to the shard."""
        (model, key), update = self._trace(keywords), None
        # Replicas must all run the same program, also one that has never traced the loss.
        dense = frozenset() if shard == layout.local else self.dense
        key += f" {hash(dense):x}"
        if (key, shard) not in self._sent:
            with self._meter.timing("compiling", "trace the update"):
                update = make_rule(model, layout, shard, dense, keywords.arrays)
            self._sent.add((key, shard))
        return Recipe(key, update, keywords.arrays, len(layout.shards))

    def _trace(self, keywords: OptimizerArgs) -> tuple[Model, str]:
        if (found := self._traced.get(keywords.signature)) is None:
            with self._meter.timing("compiling", "trace the optimizer"):
                # The key is the same on every trainer, so a server compiles once for all of them.
                found = with_optimizer_args(self._model, keywords.tree), repr(keywords.signature)
            self._traced[keywords.signature] = found
            self.latest = found[0], keywords.arrays
        return found
