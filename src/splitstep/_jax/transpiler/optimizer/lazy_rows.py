"""Gives statistics over rows their meaning when a lazy param comes with only its touched rows.

A param whose untouched rows move comes either with all its rows, and then nothing here changes a
result, or lazily. Any other param's missing rows are zeros, which a mean must still count.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from splitstep._jax.transpiler.dataflow import Node
from splitstep._jax.transpiler.optimizer import partials
from splitstep._jax.transpiler.optimizer.evaluation import UpdateEvaluator
from splitstep._jax.transpiler.optimizer.rows import RowFlow
from splitstep._jax.transpiler.optimizer.trace import UpdateGraph
from splitstep._spec.arrays import Array


def over_rows_present(update: UpdateGraph, rows: RowFlow, moving: Collection[int]) -> UpdateEvaluator:
    """For `moving` params, a mean is over the rows handed in, and the maximum or minimum of none is 0."""
    nodes = list(update.graph.nodes)
    counts: dict[int, int] = {}
    guarded: dict[int, int] = {}

    def add(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    def count_of(param: int) -> int:
        if param not in counts:
            counts[param] = add(Node("input", (), np.dtype(np.int32)))
        return counts[param]

    for value in rows.live:
        node = nodes[value]
        if not guarded.keys().isdisjoint(node.operands):
            operands = tuple(guarded.get(operand, operand) for operand in node.operands)
            node = nodes[value] = dataclasses.replace(node, operands=operands)
        if (param := _mean_over(nodes, rows, value)) is not None and param in moving:
            mean = functools.partial(_mean, update.leaves[param].rows)
            nodes[value] = Node("mean", node.shape, node.dtype, (*node.operands, count_of(param)), {}, mean)
        elif (
            node.name in ("reduce_max", "reduce_min")
            and value in rows.reductions
            and (owner := rows.reductions[value][0].param) in moving
        ):
            operands = (value, count_of(owner))
            guarded[value] = add(Node("extreme", node.shape, node.dtype, operands, {}, _zero_if_none))
    update = dataclasses.replace(
        update,
        new_params={param: guarded.get(value, value) for param, value in update.new_params.items()},
        new_state=tuple(guarded.get(value, value) for value in update.new_state),
    )
    return UpdateEvaluator(update, rows, nodes, counts)


def averaged(evaluator: UpdateEvaluator) -> frozenset[int]:
    """The params over whose rows the update takes a mean."""
    nodes, rows = evaluator.update.graph.nodes, evaluator.rows
    return frozenset(param for value in rows.live if (param := _mean_over(nodes, rows, value)) is not None)


def _mean(all_rows: int, total: Array, terms: Array, count: Array) -> Array:
    share = jnp.maximum(count, 1).astype(partials.wide(total.dtype)) / float(all_rows)
    return jnp.where(count == all_rows, total / terms, total / (terms * share)).astype(total.dtype)


def _zero_if_none(extreme: Array, count: Array) -> Array:
    return jnp.where(count > 0, extreme, jnp.zeros_like(extreme))


def _mean_over(nodes: Sequence[Node], rows: RowFlow, value: int) -> int | None:
    """The param whose rows `value` averages: it divides their sum by the number of terms."""
    node = nodes[value]
    if node.name != "div" or value in rows.uniform or not jnp.issubdtype(node.dtype, jnp.floating):
        return None
    total, size = (_before_casts(nodes, operand) for operand in node.operands)
    if total not in rows.reductions or nodes[total].name != "reduce_sum" or value in rows.cuts:
        return None
    if nodes[size].name != "constant" or nodes[size].size != 1:
        return None
    terms = nodes[nodes[total].operands[0]].size // nodes[total].size
    is_mean = np.asarray(nodes[size].compute(), node.dtype) == node.dtype.type(terms)
    return rows.reductions[total][0].param if is_mean else None


def _before_casts(nodes: Sequence[Node], value: int) -> int:
    while nodes[value].name in ("broadcast_in_dim", "convert_element_type"):
        value = nodes[value].operands[0]
    return value
