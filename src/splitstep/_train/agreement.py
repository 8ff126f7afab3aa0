"""Checks, as a Trainer is made, that every trainer makes the same one."""

from collections.abc import Sequence
from dataclasses import dataclass

from splitstep._cluster.settings import trainer_name
from splitstep._spec.arrays import NDArray
from splitstep._train.checkpoint import Checkpoint
from splitstep._train.engine import Setup
from splitstep._train.keeper import locate
from splitstep._train.seat import Seat


@dataclass(frozen=True)
class _Claim:
    facts: dict[str, str]
    state: Sequence[NDArray]


def agree(seat: Seat, setup: Setup, checkpoint: Checkpoint | None) -> None:
    """The carried state becomes trainer 0's, as the params will."""
    model = setup.model
    trees = {"params": model.params, "opt_state": model.split.state, "state": setup.carried.skeleton}
    facts = {f"{part}{leaf.path}": str(leaf) for part, tree in trees.items() if tree for leaf in tree.leaves}
    facts |= {
        "strategy": str(setup.strategy),
        "seed": str(setup.seed),
        "combine": "sum" if setup.sums else "mean",
        "lazy": str(
            model.lazy if isinstance(model.lazy, bool) else [model.leaves[p].path for p in sorted(model.lazy)]
        ),
        "checkpoint": f"{locate(checkpoint.path)}, every {checkpoint.every}" if checkpoint else "None",
    }
    claim = _Claim(facts, [] if seat.index else setup.carried.arrays)
    with seat.fatal():
        verdict = seat.meet(seat.act("Trainer()", tally=_compare), claim)
        if isinstance(verdict, str):
            raise ValueError(verdict)
    setup.carried.set(verdict)


def _compare(claims: list[_Claim | None]) -> Sequence[NDArray] | str:
    """Trainer 0's state, or the first difference."""
    present = [claim for claim in claims if claim is not None]
    if len(present) < len(claims):
        return (
            f"Every trainer must construct each Trainer, but {trainer_name(claims.index(None))} has joined, "
            "closed or left."
        )
    first = present[0].facts
    for trainer, claim in enumerate(present):
        for name in first | claim.facts:
            if first.get(name) != claim.facts.get(name):
                return (
                    f"The trainers were started with different models or settings: {name} is "
                    f"{first.get(name, 'absent')} on trainer-0 and {claim.facts.get(name, 'absent')} on "
                    f"{trainer_name(trainer)}."
                )
    return present[0].state
