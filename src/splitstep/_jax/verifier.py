"""`splitstep run --verify N`: trainer 0 runs the plain JAX + optax loop beside the first N steps.

Apart from each trainer's random draws, it shares nothing with the split programs: it
differentiates the user's loss on whole params.
"""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from splitstep._engine.engine import Engine
from splitstep._jax.inputs import StepInput
from splitstep._jax.transpiler.calls import CallSignature, flatten_call
from splitstep._jax.transpiler.leaves import PyTree, TreeSpec, take_apart
from splitstep._jax.transpiler.transpile import Transpiler
from splitstep._spec.arrays import Array, NDArray, widened
from splitstep._spec.messages import Committed
from splitstep._spec.state import combined
from splitstep._spec.strategies import is_synchronous


class _Witness(NamedTuple):
    """What one trainer gave to a step."""

    weight: float
    batch: PyTree
    args: tuple[PyTree, ...]
    optimizer_args: Mapping[str, PyTree]


class Verifier:
    """Follows a job's first steps with the plain loop, and fails the job if their params differ."""

    def __init__(self, transpiler: Transpiler, sums: bool, steps: int) -> None:
        model, strategy = transpiler.model, transpiler.strategy
        if not is_synchronous(strategy):
            raise ValueError(f"--verify compares with the plain loop, which {strategy} does not follow.")
        if model.keyed:
            raise ValueError("--verify compares with the plain loop, which has no keyed tables.")
        if any(map(model.is_lazy, model.trained)):
            raise ValueError(
                "--verify compares with the plain loop, from which `lazy` departs with this optimizer."
            )
        self._transpiler = transpiler
        self._sums = sums
        self._steps_left = steps
        self._witness: bytes | None = None
        self._plain: _PlainLoop | None = None

    def witness(self, step: StepInput) -> None:
        """Keeps the input of the step that is about to be committed."""
        if self._steps_left and step.weight:
            batch, args = step.call.signature.fill(jax.device_get(step.call.arrays))
            self._witness = pickle.dumps(_Witness(step.weight, batch, args, step.keywords.tree))

    def follow(self, engine: Engine, committed: Committed | None) -> None:
        """Makes the step that the job has just committed, or with `None` starts from the job's values."""
        if committed is None:
            self._start(engine)
        elif self._steps_left:
            witness, self._witness = self._witness, None
            witnesses = engine.client.stage("verify", witness, list, root=0)
            self._steps_left -= 1
            if self._plain is not None:
                self._plain.step({rank: pickle.loads(data) for rank, data in enumerate(witnesses) if data})
                if not self._steps_left:
                    self.compare(engine)

    def compare(self, engine: Engine) -> None:
        """Prints the differences so far. A later step starts from the job's values again."""
        if (plain := self._plain) is None or not plain.steps:
            return
        model, faults = self._transpiler.model, []
        print(f"verify: largest differences from the plain loop after {plain.steps} steps")
        width = max(len(leaf.path) for leaf in model.params.leaves)
        for param, ours in zip(model.trained, engine.shards.read(model.trained), strict=True):
            path, expected = model.leaves[param].path, np.asarray(plain.params[param])
            difference, allowed = _worst(ours, expected, plain.largest_moves[param], plain.steps)
            print(f"  params{path:{width}}  {difference:.2e}  (tolerance {allowed:.2e})")
            if not difference <= allowed:
                faults.append(f"params{path} by {difference:.2e}")
        self._start(engine)
        if faults:
            raise RuntimeError(f"--verify: the job differs from the plain loop in {', '.join(faults)}.")

    def _start(self, engine: Engine) -> None:
        """On trainer 0, starts the plain loop from the job's present values.

        No step can be committed meanwhile, since each waits for trainer 0.
        """
        wanted = self._steps_left and engine.client.rank == 0
        self._plain = _PlainLoop(self._transpiler, self._sums, engine) if wanted else None


def _worst(ours: NDArray, expected: NDArray, largest_move: float, steps: int) -> tuple[float, float]:
    """The difference and the tolerance of the element whose ratio of the two is largest.

    The tolerance is half of the digits of the param's largest update, since a sum in another order rounds
    otherwise, plus one rounding of the element itself for each step.
    """
    epsilon = float(ml_dtypes.finfo(expected.dtype).eps)  # type: ignore[no-untyped-call]
    ours, expected = widened(ours).ravel(), widened(expected).ravel()
    with np.errstate(invalid="ignore"):
        same = (ours == expected) | (np.isnan(ours) & np.isnan(expected))
        differences = np.where(same, 0, np.abs(ours - expected))
    allowed = math.sqrt(epsilon) * largest_move * steps + steps * epsilon * np.nan_to_num(
        np.abs(expected), posinf=0
    )
    if same.all():
        return 0.0, float(allowed.max(initial=0))
    with np.errstate(divide="ignore", invalid="ignore"):
        worst = np.where(same, 0, differences / allowed).argmax()
    return float(differences[worst]), float(allowed[worst])


class _PlainLoop:
    def __init__(self, transpiler: Transpiler, sums: bool, engine: Engine) -> None:
        model = transpiler.model
        arrays = engine.shards.read(range(len(model.leaves)))
        self.steps = 0
        self.params: list[Array] = list(arrays[: len(model.params.leaves)])
        self.largest_moves = dict.fromkeys(model.trained, 0.0)  # Of any element of each param, in one step.
        self._transpiler = transpiler
        self._sums = sums
        self._opt_state = model.split.state.fill(arrays[len(self.params) :])
        self._state, self._state_rules = list(engine.state), engine.state_rules
        self._gradients: dict[tuple[CallSignature, int], Callable[..., Any]] = {}

    def step(self, witnesses: Mapping[int, _Witness]) -> None:
        import optax

        model, total = self._transpiler.model, sum(witness.weight for witness in witnesses.values())
        trained = {param: jnp.asarray(self.params[param]) for param in model.trained}
        sums: dict[int, Array] = dict.fromkeys(trained, 0.0)
        states = []
        for rank, witness in witnesses.items():
            call = flatten_call(witness.batch, witness.args, pad=False)
            if (call.signature, rank) not in self._gradients:
                self._gradients[call.signature, rank] = self._gradient(call.signature, rank)
            gradients, state = self._gradients[call.signature, rank](
                trained, self.params, self._state, call.arrays
            )
            scale = 1.0 if self._sums else witness.weight / total
            sums = {param: sums[param] + scale * widened(gradients[param]) for param in trained}
            states.append(jax.device_get(state))

        def tree(arrays: dict[int, Array]) -> PyTree:
            return model.params.fill_arrays_only([arrays.get(param) for param in range(len(self.params))])

        gradients = tree({param: jnp.asarray(sums[param], trained[param].dtype) for param in trained})
        keywords = witnesses[min(witnesses)].optimizer_args
        updates, self._opt_state = model.optimizer.update(
            gradients, self._opt_state, tree(trained), **keywords
        )
        news = jax.tree.leaves(optax.apply_updates(tree(trained), updates))
        for param, new in zip(trained, news, strict=True):
            moves = np.abs(widened(np.asarray(new)) - widened(np.asarray(trained[param])))
            largest = float(moves.max(initial=0, where=np.isfinite(moves)))
            self.params[param], self.largest_moves[param] = new, max(self.largest_moves[param], largest)
        shares = [witness.weight / total for witness in witnesses.values()]
        self._state = [
            combined(news, shares, self._state_rules.get(number), old)
            for number, (old, *news) in enumerate(zip(self._state, *states, strict=True))
        ]
        self.steps += 1

    def _gradient(self, signature: CallSignature, rank: int) -> Callable[..., Any]:
        transpiler = self._transpiler
        state_tree: TreeSpec | None = transpiler.state_tree(self._state)

        def loss(
            trained: dict[int, Array], params: list[Array], state: Sequence[Array], arrays: list[Array]
        ) -> Any:
            tree = transpiler.model.params.fill(
                [trained.get(param, array) for param, array in enumerate(params)]
            )
            batch, args = signature.fill(arrays)
            if state_tree is None:
                result = transpiler.loss_fn(tree, batch, *args)
                return result[0] if transpiler.has_aux else result, []
            value, rest = transpiler.loss_fn(tree, state_tree.fill(state), batch, *args)
            return value, take_apart(jax.tree.map(jnp.asarray, rest[0] if transpiler.has_aux else rest))[0]

        def gradient(
            trained: dict[int, Array], params: list[Array], state: list[Array], arrays: list[Array]
        ) -> Any:
            def of(inputs: list[Array]) -> Any:
                return jax.grad(loss, has_aux=True)(
                    trained, params, inputs[: len(state)], inputs[len(state) :]
                )

            if not (rank and state):
                return of([*state, *arrays])
            return transpiler.trace_loss(self._state, signature, rank).with_own_draws(of, [*state, *arrays])

        return jax.jit(gradient)
