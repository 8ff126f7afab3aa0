"""What a user should hear about a loss that works, but perhaps not as it was meant to."""

from collections.abc import Iterator

from splitstep._jax.transpiler.leaves import TreeSpec
from splitstep._jax.transpiler.loss.programs import TrainerProgram
from splitstep._jax.transpiler.model import Model

LARGE_BYTES = 16 << 20  # Moving this much at every step is felt.


def advice(program: TrainerProgram, model: Model, state: TreeSpec | None) -> Iterator[tuple[str, str]]:
    """Yield each warning about one trace of a loss, after a subject that is the same in every trace."""
    lookups = program.lookups
    if not (lookups.differentiable or program.has_empty_input):
        yield (
            "no gradient",
            f"In {model.name} no gradient reaches any param, so it trains nothing. It must compute the loss "
            "from its first argument, and not from params that it closes over.",
        )
    for param in sorted(lookups.missed) if model.tables is None else ():
        if (leaf := model.params.leaves[param]).inexact and leaf.nbytes >= LARGE_BYTES:
            yield (
                f"params{leaf.path}",
                f"params{leaf.path} ({leaf.nbytes / 1e6:,.1f} MB) is no table, so every step costs all of "
                f"it: {lookups.explain(param)}. Use only the rows that are looked up. If it is meant to be "
                "dense, pass tables=[...] without it.",
            )
    for leaf in [state.leaves[number] for number in program.changed_state] if state else ():
        if leaf.nbytes >= LARGE_BYTES:
            yield (
                f"state{leaf.path}",
                f"{model.name} changes state{leaf.path} ({leaf.nbytes / 1e6:,.1f} MB), so every step costs "
                "all of it. Only params can be tables.",
            )
