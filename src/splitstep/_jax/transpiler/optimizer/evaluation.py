"""Evaluates values of an update on the rows that one shard was handed."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from splitstep._jax.transpiler import row_axes
from splitstep._jax.transpiler.dataflow import Node, in_order
from splitstep._jax.transpiler.optimizer import partials
from splitstep._jax.transpiler.optimizer.rows import Cut, RowFlow
from splitstep._jax.transpiler.optimizer.trace import UpdateGraph
from splitstep._spec.arrays import Array

# A value, whole or cut. Only a uniform value is ever asked for in more than one way.
Want = tuple[int, Cut | None]


@dataclasses.dataclass(frozen=True)
class UpdateEvaluator:
    """Evaluates an update's nodes on a shard. `counts` holds the added inputs: per param, its real rows."""

    update: UpdateGraph
    rows: RowFlow
    nodes: Sequence[Node]
    counts: Mapping[int, int]

    def needs(self, want: Want) -> list[Want]:
        value, cut = want
        node = self.nodes[value]
        if value in self.rows.reductions:
            return list(zip(node.operands, self.rows.reductions[value], strict=True))
        if cut is None or not node.operands:
            return [(operand, None) for operand in node.operands]
        axes = row_axes.operand_axes(node, [self.nodes[o].shape for o in node.operands], cut.axis)
        assert axes is not None
        return [
            (operand, None if axis is None else Cut(axis, cut.param))
            for operand, axis in zip(node.operands, axes, strict=True)
        ]

    def results(self, params: Iterable[int], state: Iterable[int]) -> list[Want]:
        """The new values of these params and state leaves."""
        update = self.update
        pairs = [(update.params[p], update.new_params[p]) for p in params]
        pairs += [(update.state[s], update.new_state[s]) for s in state]
        return [(new, self.rows.cuts.get(old)) for old, new in pairs]

    def run(
        self,
        wants: Sequence[Want],
        given: Mapping[int, Array],
        counts: Mapping[int, Array],
        reduced: Mapping[int, Array],
    ) -> list[Array]:
        """The values wanted, from the inputs and totals `given`. A reduction keeps its wide dtype.

        `counts` has the number of real rows of each param that may come with padding. `reduced` has
        this shard's part of each reduction that its store has computed.
        """
        known = {(value, self.rows.cuts.get(value)): array for value, array in given.items()}
        parts: dict[Want, Array] = {(v, None): part for v, part in reduced.items() if v not in given}
        known |= {want: part.astype(self.nodes[want[0]].dtype) for want, part in parts.items()}

        def handed(cut: Cut) -> Any:
            return given[self.update.grads[cut.param]].shape[0]

        for want in in_order(wants, lambda want: () if want in known else self.needs(want)):
            if want in known:
                continue
            value, cut = want
            node = self.nodes[value]
            operands = [known[need] for need in self.needs(want)]
            if cuts := self.rows.reductions.get(value):
                real = None
                if cuts[0].param in counts:
                    real = jnp.arange(handed(cuts[0])) < counts[cuts[0].param]
                    real = jnp.repeat(real, self._run_length(node.operands[0], cuts[0]))
                parts[want] = partials.reduce_rows(self.nodes, value, operands, [c.axis for c in cuts], real)
                known[want] = parts[want].astype(node.dtype)
            elif cut is None:
                known[want] = node.compute(*operands)
            else:
                size = handed(cut) * self._run_length(value, cut)
                known[want] = row_axes.on_rows(node, operands, cut.axis, size)
        return [parts.get(want, known[want]) for want in wants]

    def _run_length(self, value: int, cut: Cut) -> int:
        """How many entries along the cut axis make one row."""
        return self.nodes[value].shape[cut.axis] // self.update.leaves[cut.param].rows
