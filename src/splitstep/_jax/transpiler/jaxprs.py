"""Small tools for reading, pruning and replaying jaxprs, shared by the passes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from splitstep._spec.arrays import Array


def prune(program: ClosedJaxpr, outputs: Collection[int] | None = None) -> tuple[ClosedJaxpr, list[int]]:
    """`program` without dead code, and the numbers of the inputs that it still takes.

    It returns only `outputs` (all by default), in ascending order. Effects are never dead.
    """
    wanted = [outputs is None or number in outputs for number in range(len(program.jaxpr.outvars))]
    jaxpr, live_consts, live_inputs = partial_eval.dce_jaxpr_consts(program.jaxpr, wanted)
    consts = [const for const, live in zip(program.consts, live_consts, strict=True) if live]
    return ClosedJaxpr(jaxpr, consts), [number for number, live in enumerate(live_inputs) if live]


def closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """Primitives hold their bodies in either form."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    if "num_carry" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def environment(program: ClosedJaxpr, args: Sequence[Any]) -> dict[Var, Any]:
    """The values that an interpreter of `program` starts with."""
    variables = [*program.jaxpr.constvars, *program.jaxpr.invars]
    return dict(zip(variables, [*program.consts, *args], strict=True))


def read(values: Mapping[Var, Any], atoms: Sequence[Var | Literal]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


@contextmanager
def in_place_of(eqn: JaxprEqn) -> Iterator[None]:
    """What is traced here gets the source line, the name stack and the settings of `eqn`."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def bind(eqn: JaxprEqn, args: Sequence[Array], **changed: Any) -> list[Array]:
    """The results of `eqn`'s primitive on `args`, with the `changed` parameters in place of its own."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params({**eqn.params, **changed}))
    return list(result) if eqn.primitive.multiple_results else [result]


def evaluate(program: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    return list(jax.core.eval_jaxpr(program.jaxpr, program.consts, *args))


def source_line(eqn: JaxprEqn) -> str:
    """Where the user wrote `eqn`, as `train.py:12`; empty if JAX did not record it."""
    place = source_info_util.summarize(eqn.source_info).rpartition(" (")[0]
    return ":".join(place.rpartition("/")[2].split(":")[:2])
