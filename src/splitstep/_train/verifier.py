"""`splitstep run --verify N`: trainer 0 runs the plain JAX + optax loop beside the first N rounds.

It shares nothing with the split programs: it differentiates the user's loss on whole params.
"""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler.calls import Signature, flatten_call
from splitstep._jax.transpiler.leaves import PyTree, take_apart
from splitstep._spec.arrays import Array, widened
from splitstep._spec.strategies import is_synchronous
from splitstep._train.ballots import Tally
from splitstep._train.carried import averaged

if TYPE_CHECKING:
    from splitstep._train.engine import Engine, Setup


def require_verifiable(setup: "Setup") -> None:
    model = setup.model
    if not is_synchronous(setup.strategy):
        raise ValueError(f"--verify compares with the plain loop, which {setup.strategy} does not follow.")
    if any(model.updated_by_rows(param) and not model.stays_put(param) for param in model.trained):
        raise ValueError(
            "--verify compares with the plain loop, from which `lazy` departs with this optimizer."
        )


class Verifier:
    def __init__(self, engine: "Engine") -> None:
        self._engine: Engine = weakref.proxy(engine)
        self._steps = engine.seat.session.settings.verify
        self._rounds = 0
        self._plain: _PlainLoop | None = None

    @property
    def wanted(self) -> bool:
        return self._rounds < self._steps

    @property
    def due(self) -> bool:
        return self._plain is not None and not self.wanted

    def follow(self, tally: Tally) -> None:
        """Before the job applies this round."""
        if self.wanted and self._engine.seat.index == 0:
            self._plain = self._plain or _PlainLoop(self._engine)
            self._plain.step(tally)
        if self.wanted and 0 not in tally.scales:
            self._engine.seat.follow_up("verify")  # Else the servers would update while trainer 0 reads them.
        self._rounds += 1

    def forget(self) -> None:
        self._plain = None

    def compare(self) -> None:
        """Prints the differences so far. A later round starts from the job's values again."""
        if (plain := self._plain) is None:
            return
        self._plain, model, faults = None, self._engine.setup.model, []
        print(f"verify: largest differences from the plain loop after {plain.steps} steps")
        width = max(len(leaf.path) for leaf in model.params.leaves)
        for param, ours in zip(model.trained, self._engine.shards.read(model.trained), strict=True):
            leaf, expected = model.leaves[param], widened(np.asarray(plain.params[param]))
            same = (ours == expected) | (np.isnan(ours) & np.isnan(expected))
            difference = float(np.abs(np.where(same, 0, widened(ours) - expected)).max(initial=0))
            # Half of the digits: rounding grows over the steps, and a wrong update is far larger.
            scale = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
            allowed = math.sqrt(float(jnp.spacing(jnp.ones((), leaf.dtype).real))) * scale
            print(f"  params{leaf.path:{width}}  {difference:.2e}  (tolerance {allowed:.2e})")
            if not difference <= allowed:
                faults.append(f"params{leaf.path} by {difference:.2e}")
        if faults:
            raise RuntimeError(f"--verify: the job differs from the plain loop in {', '.join(faults)}.")


class _PlainLoop:
    def __init__(self, engine: "Engine") -> None:
        self.steps = 0
        self._setup = engine.setup
        model = engine.setup.model
        arrays = engine.shards.read(range(len(model.leaves)))
        self.params: list[Array] = list(arrays[: len(model.params.leaves)])
        self._opt_state = model.split.state.fill(arrays[len(self.params) :])
        self._carried = list(engine.carried.arrays)
        self._gradients: dict[Signature, Callable[..., Any]] = {}

    def step(self, tally: Tally) -> None:
        import optax

        model, total = self._setup.model, sum(weight for weight, _ in tally.witnesses)
        trained = {param: jnp.asarray(self.params[param]) for param in model.trained}
        sums: dict[int, Array] = dict.fromkeys(trained, 0.0)
        states = []
        for weight, (batch, args) in tally.witnesses:
            call = flatten_call(batch, args)
            if call.signature not in self._gradients:
                self._gradients[call.signature] = _gradient(self._setup, call.signature)
            gradients, state = self._gradients[call.signature](
                trained, self.params, self._carried, call.arrays
            )
            scale = 1.0 if self._setup.sums else weight / total
            sums = {param: sums[param] + scale * widened(gradients[param]) for param in trained}
            states.append(jax.device_get(state))

        def tree(arrays: dict[int, Array]) -> PyTree:
            return model.params.fill_arrays_only([arrays.get(param) for param in range(len(self.params))])

        gradients = tree({param: jnp.asarray(sums[param], trained[param].dtype) for param in trained})
        updates, self._opt_state = model.optimizer.update(
            gradients, self._opt_state, tree(trained), **tally.optimizer_args
        )
        for param, new in zip(
            trained, jax.tree.leaves(optax.apply_updates(tree(trained), updates)), strict=True
        ):
            self.params[param] = new
        self._carried = averaged(states, [weight / total for weight, _ in tally.witnesses])
        self.steps += 1


def _gradient(setup: "Setup", signature: Signature) -> Callable[..., Any]:
    def loss(
        trained: dict[int, Array], params: list[Array], carried: list[Array], arrays: list[Array]
    ) -> Any:
        tree = setup.model.params.fill([trained.get(param, array) for param, array in enumerate(params)])
        batch, args = signature.fill(arrays)
        if setup.carried.skeleton is None:
            result = setup.loss_fn(tree, batch, *args)
            return result[0] if setup.has_aux else result, []
        value, rest = setup.loss_fn(tree, setup.carried.skeleton.fill(carried), batch, *args)
        return value, take_apart(jax.tree.map(jnp.asarray, rest[0] if setup.has_aux else rest))[0]

    return jax.jit(jax.grad(loss, has_aux=True))
