"""Finds which values of an update follow a param's rows, and so which params can be cut.

Axes that an operation lines up are put in one class. A param can be cut if the class of its axis 0
holds no axis that something needs whole. An axis along which a value is uniform, such as that of a
broadcast scalar, joins no class: it takes whichever count of rows it meets.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitstep._jax.transpiler import row_axes
from splitstep._jax.transpiler.dataflow import Node
from splitstep._jax.transpiler.optimizer.trace import UpdateGraph
from splitstep._spec.model import Home

_Axis = tuple[int, int]  # A value, and one of its axes.
_TIED = "the optimizer ties its rows to another parameter"


class Cut(NamedTuple):
    """An axis that carries a param's rows."""

    axis: int
    param: int


@dataclass(frozen=True)
class RowFlow:
    """Where each param's rows go in an update, and which params cannot be cut by rows."""

    live: Sequence[int]  # The values that the step's results need, operands first.
    cuts: Mapping[int, Cut]
    reductions: Mapping[int, tuple[Cut, ...]]  # Value -> its operands' rows, which it reduces away.
    uniform: frozenset[int]  # Values that are uniform along some axis.
    whole: Mapping[int, str]
    homes: tuple[Home, ...]


def find_rows(update: UpdateGraph) -> RowFlow:
    nodes = update.graph.nodes
    live = update.graph.reaching([*update.graph.outputs, *update.grads.values(), *update.state])
    classes = _Classes(nodes)
    for value in live:
        if nodes[value].name != "input":
            classes.follow(value)
    results = [(update.params[p], new) for p, new in update.new_params.items()]
    results += zip(update.state, update.new_state, strict=True)
    for old, new in [*results, *((update.params[p], grad) for p, grad in update.grads.items())]:
        for axis in _long_axes(nodes[old]):
            classes.join((old, axis), (new, axis))

    whole, cuts, reductions = _cut(update, classes, live, results)
    return RowFlow(
        live,
        {value: cut for value, cut in cuts.items() if cut.param not in whole},
        {value: found for value, found in reductions.items() if found[0].param not in whole},
        frozenset(value for value, _ in classes.uniform),
        dict(sorted(whole.items())),
        _homes(update, classes, cuts, whole),
    )


def _long_axes(node: Node) -> Iterator[int]:
    return (axis for axis, size in enumerate(node.shape) if size > 1)


class _Classes:
    """A union-find over axes, with what stands against cutting each."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.parents: dict[_Axis, _Axis] = {}
        self.uniform: set[_Axis] = set()
        self.blocked: list[tuple[_Axis, str]] = []
        self.sizes: list[tuple[_Axis, int]] = []  # The class's count of rows must divide the size.

    def find(self, axis: _Axis) -> _Axis:
        root = axis
        while root in self.parents:
            root = self.parents[root]
        while axis != root:
            self.parents[axis], axis = root, self.parents[axis]
        return root

    def join(self, axis: _Axis, other: _Axis) -> None:
        if other not in self.uniform and (root := self.find(axis)) != (other_root := self.find(other)):
            self.parents[root] = other_root

    def follow(self, value: int) -> None:
        node = self.nodes[value]
        shapes = [self.nodes[operand].shape for operand in node.operands]
        unexplained = {(i, a) for i, o in enumerate(node.operands) for a in _long_axes(self.nodes[o])}
        for axis in _long_axes(node):
            if (axes := row_axes.operand_axes(node, shapes, axis)) is None:
                self.blocked.append(((value, axis), _reason(node)))
                continue
            unexplained.difference_update(enumerate(axes))
            sources = [(o, a) for o, a in zip(node.operands, axes, strict=True) if a is not None]
            size = node.shape[axis]
            sizes = [self.nodes[operand].shape[a] for operand, a in sources]
            if (
                node.name not in row_axes.COMBINERS
                and self.uniform.issuperset(sources)
                and not any(other % size for other in sizes)
            ):
                self.uniform.add((value, axis))
                continue
            if node.name == "reshape":
                self.sizes.append(((value, axis), math.gcd(size, *sizes)))
            for source in sources:
                self.join((value, axis), source)
        for reduced in row_axes.reduced_axes(node):
            unexplained.difference_update(enumerate(reduced))
            varied = [axis for axis in zip(node.operands, reduced, strict=True) if axis not in self.uniform]
            for source in varied[1:]:
                self.join(varied[0], source)
        self.blocked += [((node.operands[i], axis), _reason(node)) for i, axis in sorted(unexplained)]


def _reason(node: Node) -> str:
    if node.name.startswith("random_"):
        return "the optimizer draws random numbers for all its rows at once"
    if node.name == "constant":
        return "the optimizer holds a constant with an entry for each row"
    if node.name == "iota":
        return "the optimizer uses the rows' positions"
    return f"the optimizer needs all its rows at once ({node.params.get('of', node.name)})"


def _cut(
    update: UpdateGraph, classes: _Classes, live: Sequence[int], results: Sequence[tuple[int, int]]
) -> tuple[dict[int, str], dict[int, Cut], dict[int, tuple[Cut, ...]]]:
    """Supposes that every param is cut, and collects the reasons why some cannot be."""
    nodes = update.graph.nodes
    whole: dict[int, str] = {}
    owners: dict[_Axis, int] = {}
    for param, value in update.params.items():
        if update.leaves[param].rows < 2 or not update.leaves[param].size:
            whole[param] = "it has no more than one row"
        elif (first := owners.setdefault(classes.find((value, 0)), param)) != param:
            whole[first] = whole[param] = _TIED

    def refuse(axis: _Axis, reason: str) -> None:
        if (param := owners.get(classes.find(axis))) is not None:
            whole.setdefault(param, reason)

    for axis, reason in classes.blocked:
        refuse(axis, reason)
    for axis, size in classes.sizes:
        if (owner := owners.get(classes.find(axis))) is not None and size % update.leaves[owner].rows:
            refuse(axis, "the optimizer reshapes it across its rows")
    for value in update.args:
        for position in _long_axes(nodes[value]):
            refuse((value, position), "optimizer_args has an array with an entry for each row")

    cuts: dict[int, Cut] = {}
    reductions: dict[int, tuple[Cut, ...]] = {}
    for value in live:
        node = nodes[value]
        found = [
            Cut(a, owners[root]) for a in _long_axes(node) if (root := classes.find((value, a))) in owners
        ]
        if found:
            cuts[value] = found[0]
        for reduced in row_axes.reduced_axes(node):
            for operand, position in zip(node.operands, reduced, strict=True):
                if operand in cuts and cuts[operand].axis == position:
                    reductions[value] = tuple(Cut(a, cuts[operand].param) for a in reduced)
                    found.append(cuts[operand])
                    break
        if len(found) > 1:
            alone = len({cut.param for cut in found}) == 1
            for cut in found:
                whole.setdefault(cut.param, "the optimizer works on it as a whole matrix" if alone else _TIED)

    for param, value in update.params.items():
        if value in cuts and cuts[value] != (0, param):
            whole.setdefault(cuts[value].param, _TIED)
            whole.setdefault(param, _TIED)
    for value, leaf in zip(update.state, update.state_skeleton.leaves, strict=True):
        if (own := cuts.get(value)) and (own.axis or leaf.rows != update.leaves[own.param].rows):
            whole.setdefault(own.param, f"opt_state{leaf.path} is not laid out by its rows")
    for old, new in results:
        if new in cuts and cuts[new] != cuts.get(old):
            whole.setdefault(cuts[new].param, _TIED)
    return whole, cuts, reductions


def _homes(
    update: UpdateGraph, classes: _Classes, cuts: Mapping[int, Cut], whole: Mapping[int, str]
) -> tuple[Home, ...]:
    """Finds the param that each array of the optimizer's state lives beside.

    State that is not cut stays beside a whole param that alone uses it, or whose axis it shares.
    """
    nodes = update.graph.nodes
    beside = {
        classes.find((update.params[param], axis)): param
        for param in sorted(whole, reverse=True)
        for axis in _long_axes(nodes[update.params[param]])
    }
    users = _users(update) if whole else {}

    def home(value: int) -> Home:
        if value in cuts:
            return Home(cuts[value].param, cuts[value].param not in whole)
        if len(used_by := users.get(value, ())) == 1 and min(used_by) in whole:
            return Home(min(used_by), False)
        roots = [classes.find((value, axis)) for axis in _long_axes(nodes[value])]
        return Home(next((beside[root] for root in roots if root in beside), None), False)

    return tuple(map(home, update.state))


def _users(update: UpdateGraph) -> dict[int, set[int]]:
    """Per value, the params that it affects in this step or a later one: all, or at least two."""
    carried = dict(zip(update.state, update.new_state, strict=True))
    users: dict[int, set[int]] = defaultdict(set)
    stack = [(value, param) for param, value in update.new_params.items()]
    while stack:
        value, param = stack.pop()
        if len(users[value]) < 2 and param not in users[value]:
            users[value].add(param)
            sources = [carried[value]] if value in carried else update.graph.nodes[value].operands
            stack.extend((source, param) for source in sources)
    return users
