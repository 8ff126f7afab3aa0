"""Splits the making of start values, so that a server computes only its own rows of them.

XLA makes all of `init(key)[rows]` before it picks the rows. Here the row numbers are pushed down the
jaxpr instead, as far as the counters of the random generator.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from splitstep._jax.transpiler.dataflow import Node, flatten, in_order
from splitstep._jax.transpiler.init.rules import ORDER_MATTERS, RowRecipe, RowSpan, recipe
from splitstep._spec.arrays import Array

_Want = tuple[int, RowSpan | None]

# Rows may be made from a whole array that is this small, or this small a share of the output.
_SMALL_SIZE = 4096
_SMALL_SHARE = 1 / 64


class Startup:
    """Programs that make chosen outputs of a start function, from the data of its key.

    Attributes:
        costly: The outputs of interest that have to be made whole, and why.
    """

    def __init__(self, closed: core.ClosedJaxpr, outputs_of_interest: Collection[int]) -> None:
        self._closed = closed
        self._graph = flatten(closed)
        self._recipes: dict[_Want, RowRecipe | None] = {}
        self._largest: list[int] = []  # For each value, the size of the largest that making it whole takes.
        for node in self._graph.nodes:
            self._largest.append(max([node.size, *(self._largest[operand] for operand in node.operands)]))
        others = [value for n, value in enumerate(self._graph.outputs) if n not in outputs_of_interest]
        made_whole = set(self._graph.reaching(others))
        self.costly: Mapping[int, str] = {
            output: reason
            for output in sorted(outputs_of_interest)
            if (reason := self._obstacle(output) or self._summarised(output, made_whole))
        }
        self._cheap = set(outputs_of_interest) - self.costly.keys()

    def whole(self, outputs: Sequence[int]) -> Callable[[Array], list[Array]]:
        """A traceable function from key data to these outputs, which computes nothing else."""

        def start_whole(key_data: Array) -> list[Array]:
            if self._graph.effects:
                results = core.jaxpr_as_fun(self._closed)(self._key(key_data))
                return [results[output] for output in outputs]
            return self._run([(self._graph.outputs[output], None) for output in outputs], key_data, None)

        return start_whole

    def rows(self, outputs: Sequence[int]) -> Callable[[Array, Array], list[Array]]:
        """A traceable function from key data and row numbers to those rows of these outputs.

        A number past an output's end gives its last row.
        """
        for output in set(outputs) - self._cheap:
            if reason := self._obstacle(output):
                raise ValueError(f"Output {output} cannot be made by rows: {reason}.")

        def start_rows(key_data: Array, row_numbers: Array) -> list[Array]:
            return self._run(list(map(self._by_rows, outputs)), key_data, jnp.asarray(row_numbers))

        return start_rows

    def _key(self, key_data: Array) -> Array:
        return jax.random.wrap_key_data(jnp.asarray(key_data), dtype=self._graph.nodes[0].dtype)

    def _by_rows(self, output: int) -> _Want:
        value = self._graph.outputs[output]
        return value, RowSpan(0, self._graph.nodes[value].shape[0])

    def _recipe(self, want: _Want) -> RowRecipe | None:
        if want not in self._recipes:
            value, span = want
            node = self._graph.nodes[value]
            operands = [self._graph.nodes[operand] for operand in node.operands]
            wholes = [None] * len(operands)
            if span is None:
                found: RowRecipe | None = RowRecipe(wholes, lambda _, *arrays: node.compute(*arrays))
            else:
                found = recipe(node, operands, span)
            self._recipes[want] = found
        return self._recipes[want]

    def _needs(self, want: _Want) -> list[_Want]:
        """What a want is made from. With no recipe for its rows, they are picked from the whole value."""
        value, _ = want
        if (found := self._recipe(want)) is None:
            return [(value, None)]
        return list(zip(self._graph.nodes[value].operands, found.spans, strict=True))

    def _obstacle(self, output: int) -> str | None:
        nodes = self._graph.nodes
        result = nodes[self._graph.outputs[output]]
        if self._graph.effects:
            return f"init has a side effect ({self._graph.effects[0]})"
        if not result.shape or not result.size:
            return "it has no rows"
        limit = min(max(_SMALL_SIZE, result.size * _SMALL_SHARE), result.size - 1)
        for want in in_order([self._by_rows(output)], lambda want: self._needs(want) if want[1] else ()):
            value, span = want
            if span and any(self._largest[v] > limit for v, needed in self._needs(want) if needed is None):
                return _reason(nodes[value]) if self._recipe(want) is None else _DEPENDS_ON_ALL
        return None

    def _summarised(self, output: int, made_whole: set[int]) -> str | None:
        """Why an output is costly if a small one takes all of it to make, as its norm does."""
        nodes, result = self._graph.nodes, self._graph.outputs[output]
        size = nodes[result].size
        behind = in_order(
            [result], lambda value: nodes[value].operands if self._largest[value] >= size else ()
        )
        if any(value in made_whole and nodes[value].size >= size for value in behind):
            return "another start value is computed from all of it"
        return None

    def _run(self, goals: Sequence[_Want], key_data: Array, row_numbers: Array) -> list[Array]:
        known: dict[_Want, Array] = {(0, None): self._key(key_data)}
        for want in in_order(goals, self._needs):
            if want in known:
                continue
            value, span = want
            operands = [known[need] for need in self._needs(want)]
            numbers = None if span is None else jnp.clip(row_numbers + span.offset, 0, span.rows - 1)
            if found := self._recipe(want):
                known[want] = found.make(numbers, *operands)
            else:
                assert span is not None
                known[want] = _pick(self._graph.nodes[value], operands[0], span, numbers)
        return [jnp.asarray(known[goal], self._graph.nodes[goal[0]].dtype) for goal in goals]


_DEPENDS_ON_ALL = "init computes each row from a whole large array"


def _reason(node: Node) -> str:
    if node.name == "constant":
        return "init copies it from an array that already exists"
    if node.name.startswith("random_"):
        return "init draws it with a generator other than JAX's default, partitionable threefry"
    if node.name in ORDER_MATTERS:
        return f"init takes sums or products whose rounding depends on the number of rows ({node.name})"
    return f"init computes all its rows at once ({node.params.get('of', node.name)})"


def _pick(node: Node, whole: Array, span: RowSpan, numbers: Array) -> Array:
    run = node.shape[span.axis] // span.rows
    positions = (numbers[:, None] * run + jnp.arange(run, dtype=numbers.dtype)[None, :]).ravel()
    return jnp.take(whole, positions, axis=span.axis, mode="clip")


def split_startup(start: Callable[[Array], Sequence[Array]], outputs_of_interest: Collection[int]) -> Startup:
    """Traces `start`, a function from a typed key to a flat list of arrays, once."""
    return Startup(jax.make_jaxpr(start)(jax.eval_shape(lambda: jax.random.key(0))), outputs_of_interest)
