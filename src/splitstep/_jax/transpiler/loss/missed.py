"""Finds the dense params that a function also looks rows up in, which the user may take for tables."""

from collections.abc import Collection, Iterator, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params, primitives

from splitstep._jax.transpiler.jaxprs import SourceLine, source_line
from splitstep._jax.transpiler.loss.dependencies import MarkFlow, Marks, members, union
from splitstep._jax.transpiler.loss.reads import rows_read

_MIXING = (primitives.dot_general_p, primitives.conv_general_dilated_p)


def find_look_ups(
    jaxpr: Jaxpr, arguments: Sequence[int], dense: Collection[int]
) -> dict[int, SourceLine | None]:
    """Return where each `dense` param is first looked up, as it is or after scaling or the like.

    `arguments` has the number of each of the jaxpr's inputs.
    """
    marks = [1 << number if number in dense else 0 for number in arguments]
    found: dict[int, SourceLine | None] = {}
    for looked_up, equations in _look_ups(jaxpr, marks, ()):
        found |= {param: source_line(equations) for param in members(looked_up) if param not in found}
    return found


def _look_ups(
    jaxpr: Jaxpr, inputs: Sequence[Marks], around: tuple[JaxprEqn, ...]
) -> Iterator[tuple[Marks, tuple[JaxprEqn, ...]]]:
    flow = MarkFlow(_same_rows)
    for eqn, operands in flow.equations(jaxpr, inputs):
        if not any(operands):
            continue
        if operands[0] and eqn.primitive is not primitives.slice_p and rows_read(eqn) is not None:
            yield operands[0], (*around, eqn)
        for body in jaxprs_in_params(eqn.params):
            # Where it is not known which input of a body an operand is, only its count of rows tells.
            marks = flow.body_inputs(eqn, body, operands)
            alike = _with_rows_of(eqn, operands, body.invars)
            yield from _look_ups(body, [a & b for a, b in zip(marks, alike, strict=True)], (*around, eqn))


def _same_rows(eqn: JaxprEqn, operands: Sequence[Marks]) -> list[Marks]:
    return [0] * len(eqn.outvars) if eqn.primitive in _MIXING else _with_rows_of(eqn, operands, eqn.outvars)


def _with_rows_of(eqn: JaxprEqn, operands: Sequence[Marks], variables: Sequence[object]) -> list[Marks]:
    """Give each variable the marks of the operands that have as many rows as it has."""
    by_rows: dict[tuple[int, ...], list[Marks]] = {}
    for atom, marks in zip(eqn.invars, operands, strict=True):
        by_rows.setdefault(_rows(atom), []).append(marks)
    joined = {rows: union(marks) for rows, marks in by_rows.items()}
    return [joined.get(_rows(variable), 0) for variable in variables]


def _rows(atom: object) -> tuple[int, ...]:
    return getattr(getattr(atom, "aval", None), "shape", ())[:1]
