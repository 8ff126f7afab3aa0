"""Which inputs each value of a jaxpr depends on, found in one forward pass.

Every value has *marks*: a set of small numbers, held as the bits of an int. The caller marks the inputs, and
a rule says how marks go through a primitive. Calls, conditionals and scans are followed operand by operand.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

from splitstep._jax.transpiler.jaxprs import CALLS, scan_counts

Marks = int
Rule = Callable[[JaxprEqn, Sequence[Marks]], Sequence[Marks]]  # From the operands' marks to the results'.

_IDENTITIES = {
    primitives.copy_p,
    primitives.device_put_p,
    primitives.name_p,
    primitives.sharding_constraint_p,
    primitives.stop_gradient_p,
}


def union(marks: Iterable[Marks]) -> Marks:
    return functools.reduce(operator.or_, marks, 0)


def members(marks: Marks) -> Iterator[int]:
    """Yield the numbers in a set of marks, in ascending order."""
    while marks:
        lowest = marks & -marks
        yield lowest.bit_length() - 1
        marks ^= lowest


def _all_to_all(eqn: JaxprEqn, operands: Sequence[Marks]) -> Sequence[Marks]:
    return [union(operands)] * len(eqn.outvars)


@dataclass(frozen=True)
class MarkFlow:
    """One way for marks to spread. By default, every result of a primitive has all its operands' marks."""

    rule: Rule = _all_to_all
    constant: Marks = 0  # The marks of literals and constants.

    def outputs(self, jaxpr: Jaxpr, inputs: Sequence[Marks]) -> list[Marks]:
        """Return the marks of a jaxpr's outputs."""
        return self._read(self._marks(jaxpr, inputs), jaxpr.outvars)

    def equations(self, jaxpr: Jaxpr, inputs: Sequence[Marks]) -> Iterator[tuple[JaxprEqn, list[Marks]]]:
        """Yield each top-level equation of a jaxpr, with its operands' marks."""
        marks = self._marks(jaxpr, inputs)
        return ((eqn, self._read(marks, eqn.invars)) for eqn in jaxpr.eqns)

    def body_inputs(self, eqn: JaxprEqn, body: Jaxpr, operands: Sequence[Marks]) -> list[Marks]:
        """Return the marks of the inputs of `body`, which is one of the jaxprs that `eqn` holds."""
        if eqn.primitive in CALLS:
            return list(operands)
        if eqn.primitive is primitives.cond_p:
            return list(operands[1:])
        if eqn.primitive is not primitives.scan_p:
            return [union(operands)] * len(body.invars)
        fixed, carried = scan_counts(eqn.params)
        inputs, carry = list(operands), slice(fixed, fixed + carried)
        while True:
            grown = list(map(operator.or_, inputs[carry], self.outputs(body, inputs)))
            if grown == inputs[carry]:
                return inputs
            inputs[carry] = grown

    def _marks(self, jaxpr: Jaxpr, inputs: Sequence[Marks]) -> dict[Var, Marks]:
        marks = dict(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            if any(operands := self._read(marks, eqn.invars)):
                marks.update(zip(eqn.outvars, self._results(eqn, operands), strict=True))
        return marks

    def _read(self, marks: Mapping[Var, Marks], atoms: Sequence[Var | Literal]) -> list[Marks]:
        return [marks.get(atom, self.constant) if isinstance(atom, Var) else self.constant for atom in atoms]

    def _results(self, eqn: JaxprEqn, operands: Sequence[Marks]) -> Sequence[Marks]:
        if eqn.primitive not in CALLS and eqn.primitive not in (primitives.cond_p, primitives.scan_p):
            return self.rule(eqn, operands)
        bodies = list(jaxprs_in_params(eqn.params))
        inputs = self.body_inputs(eqn, bodies[0], operands)
        outputs = [self.outputs(body, inputs) for body in bodies]
        if eqn.primitive is primitives.cond_p:
            return [operands[0] | union(branches) for branches in zip(*outputs, strict=True)]
        if eqn.primitive is primitives.scan_p:
            fixed, carried = scan_counts(eqn.params)
            return [*inputs[fixed : fixed + carried], *outputs[0][carried:]]
        return outputs[0]


def inputs_needed(jaxpr: Jaxpr) -> list[list[int]]:
    """Return, for each output of a jaxpr, the inputs that it is computed from."""
    return [list(members(marks)) for marks in MarkFlow().outputs(jaxpr, _one_each(jaxpr))]


def inputs_with_gradient(jaxpr: Jaxpr) -> list[int]:
    """Return the inputs for which the gradient of a jaxpr's first output may be other than zero."""

    stored: list[Marks] = []  # What is written to a `jax.Ref` may be read anywhere.

    def rule(eqn: JaxprEqn, operands: Sequence[Marks]) -> list[Marks]:
        marks = 0 if eqn.primitive is primitives.stop_gradient_p else union(operands)
        if any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars):
            stored.append(marks)
        return [marks if _has_tangent(var.aval) else 0 for var in eqn.outvars]

    outputs = MarkFlow(rule).outputs(jaxpr, _one_each(jaxpr))
    return list(members(union([*outputs[:1], *stored])))


def inputs_returned(jaxpr: Jaxpr) -> list[int | None]:
    """Return, for each output of a jaxpr, the input that it certainly equals, or `None`."""
    computed = 1 << len(jaxpr.invars)

    def rule(eqn: JaxprEqn, operands: Sequence[Marks]) -> Sequence[Marks]:
        return operands if _changes_nothing(eqn) else [computed] * len(eqn.outvars)

    outputs = MarkFlow(rule, constant=computed).outputs(jaxpr, _one_each(jaxpr))
    return [m.bit_length() - 1 if m.bit_count() == 1 and m != computed else None for m in outputs]


def _one_each(jaxpr: Jaxpr) -> list[Marks]:
    return [1 << number for number in range(len(jaxpr.invars))]


def _has_tangent(aval: Any) -> bool:
    return not hasattr(aval, "dtype") or bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def _changes_nothing(eqn: JaxprEqn) -> bool:
    if eqn.primitive is primitives.convert_element_type_p:
        operand: Any = eqn.invars[0].aval
        return bool(operand.dtype == eqn.params["new_dtype"])
    return eqn.primitive in _IDENTITIES or eqn.primitive.name in ("random_wrap", "random_unwrap")
