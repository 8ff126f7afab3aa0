"""Finds the tables of a function, and splits it into an id program and a program on fetched rows.

A parameter is a table if every use reads single rows of axis 0, at ids that can be computed before
any row is fetched. Everything else is dense, with a reason.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from splitstep._jax.transpiler.jaxprs import SourceLine, evaluate, prune
from splitstep._jax.transpiler.leaves import struct_of
from splitstep._jax.transpiler.loss.dependencies import inputs_needed, inputs_returned, inputs_with_gradient
from splitstep._jax.transpiler.loss.missed import find_look_ups
from splitstep._jax.transpiler.loss.reads import InOrder, widen
from splitstep._jax.transpiler.loss.replay import CollectIds, OnRows
from splitstep._jax.transpiler.loss.routes import Route, RouteFinder
from splitstep._jax.transpiler.tracing import DebugInfo, has_closing_rule, trace
from splitstep._spec.arrays import Array, ArraySpec

Function = Callable[[list[Array], list[Array]], Sequence[Array]]


@dataclass(frozen=True)
class TableUse:
    """How one trace of a function looks up one table."""

    leaf: int
    count: int  # Of ids, over all its look-ups.
    sources: tuple[int, ...]  # The inputs that its ids are computed from.
    plain: bool  # Whether all its look-ups are, as in `LookupSite`.


@dataclass(frozen=True)
class _PrunedJaxpr:
    """A pruned jaxpr, and which of the arguments `[*params, *inputs]` it still takes."""

    jaxpr: ClosedJaxpr
    arguments: Sequence[int]

    def follow(self, leaves: Collection[int], finder: RouteFinder) -> Route:
        return finder.follow(self.jaxpr, [number if number in leaves else None for number in self.arguments])


@dataclass(frozen=True)
class Lookups:
    """A function, split at its look-ups. A leaf that is neither a table nor dense is unused."""

    tables: tuple[TableUse, ...]
    dense: Mapping[int, str]  # By param: why, in the user's words.
    lines: Mapping[int, SourceLine | None]  # By dense param: the line that makes it so.
    missed: frozenset[int]  # The dense params that are also looked up.
    differentiable: frozenset[int]  # The params that a gradient of the first output can reach.
    unchanged: frozenset[int]  # The outputs that `run` leaves out, since they are state returned as it was.
    id_leaves: tuple[int, ...]  # The `fixed` leaves that ids are computed from. They are dense.
    marked: bool  # Whether positions say which ids are out of range, so that a GPU need not be sent both.
    _params: Sequence[ArraySpec] = field(repr=False)
    _id_program: _PrunedJaxpr = field(repr=False)
    _program: _PrunedJaxpr = field(repr=False)
    _route: Route = field(repr=False)
    _original: Function | None = field(repr=False)  # Run in place of a trace that cannot be differentiated.

    @property
    def has_effects(self) -> bool:
        return bool(self._program.jaxpr.effects)

    def explain(self, param: int) -> str:
        """Return why a param is dense, with the user's line if it is known."""
        why, line = self.dense[param], self.lines.get(param)
        return why if line is None or why.endswith(str(line)) else f"{why}, at {line}"

    def ids(self, inputs: Sequence[Array], fixed: Mapping[int, Array] | None = None) -> list[Array]:
        """Return each table's ids, as a vector. Traceable, and runs no effects.

        An id is the row read, after wrapping and clipping, or -1 where none is read. It stays past the
        end only if the look-up did not say what that means, and below -1 only if JAX would truncate it.
        If ids are `marked`, one may also be `BEFORE_FIRST_ROW`.
        `fixed` holds the `id_leaves`, whole. For a keyed table, an id is a row as in `keyed_indices_p`.
        """
        known = dict(enumerate(inputs, len(self._params))) | dict(fixed or {})
        return evaluate(self._id_program.jaxpr, [known[number] for number in self._id_program.arguments])

    def run(
        self, params: Sequence[Array | None], positions: Sequence[Array | None], inputs: Sequence[Array]
    ) -> list[Array | None]:
        """Return the function's outputs, with `None` for the `unchanged`. Differentiable in `params`.

        A table comes as a buffer, in which row `ids[t][j]` lies at `positions[t][j]`, or at `j` if
        `positions[t]` is `None`. Rows that no position names are never read. A half-precision table's
        buffer may also come as float32. If positions are `marked`, a negative id's comes as `~position`.
        """
        if self._original is not None:
            outputs = self._original(list(params), list(inputs))
            return [None if number in self.unchanged else output for number, output in enumerate(outputs)]
        arguments: list[Array] = [*params, *inputs]
        shapes: dict[int, list[tuple[int, ...]]] = {table.leaf: [] for table in self.tables}
        for site in self._route.sites:
            shapes[site.leaf].append(site.shape)
        pieces = {}
        for table, places in zip(self.tables, positions, strict=True):
            leaf = self._params[table.leaf]
            # A gather is ill-formed on an empty operand, even with no indices.
            buffer = arguments[table.leaf] if table.count else jnp.zeros((1, *leaf.shape[1:]), leaf.dtype)
            arguments[table.leaf] = widen(jnp.asarray(buffer))
            pieces[table.leaf] = _by_site(places, shapes[table.leaf])
        slots = [next(pieces[site.leaf]) for site in self._route.sites]
        operands = [arguments[number] for number in self._program.arguments]
        computed, _ = OnRows(self.marked)(self._route, operands, slots)
        remaining = (value if isinstance(value, jax.Array) else jnp.asarray(value) for value in computed)
        count = len(computed) + len(self.unchanged)
        return [None if number in self.unchanged else next(remaining) for number in range(count)]


def _by_site(positions: Array | None, shapes: Sequence[tuple[int, ...]]) -> Iterator[Array | InOrder]:
    sizes = [math.prod(shape) for shape in shapes]
    if positions is None:
        return map(InOrder, itertools.accumulate(sizes, initial=0), shapes)
    return map(jnp.reshape, jax.lax.split(jnp.asarray(positions), sizes), shapes)


def trace_lookups(
    fn: Function,
    params: Sequence[ArraySpec],
    inputs: Sequence[jax.ShapeDtypeStruct],
    fixed: Collection[int] = (),
    debug_info: DebugInfo | None = None,
    differentiated: bool = True,
    states: int = 0,
    keyed: Collection[int] = (),
    marked: bool = False,
) -> Lookups:
    """Trace `fn(params, inputs)` once, abstractly, and split it at its look-ups.

    `fixed` are leaves that never change, and that the caller can give whole to `Lookups.ids`.
    The first `states` inputs are a loss's state, whose new values follow the first output.
    """
    # 1. Trace, and drop dead code: a use that reaches no output does not make a table dense.
    structs, count = [*(struct_of(leaf) for leaf in params), *inputs], len(params)
    traced = trace(lambda arrays: fn(arrays[:count], arrays[count:]), structs, debug_info)
    returned = inputs_returned(traced.jaxpr) if states else []
    unchanged = frozenset(number + 1 for number in range(states) if returned[number + 1] == count + number)
    program = _PrunedJaxpr(*prune(traced, {*range(len(traced.out_avals))} - unchanged))

    # 2. Follow each parameter to its uses.
    dense, lines = _used_whole(program, params)
    original = fn if differentiated and has_closing_rule(program.jaxpr.jaxpr) else None
    if original:
        dense = dict.fromkeys(range(count), "a custom derivative closes over a traced value") | dense
    candidates = [number for number in program.arguments if number < len(params) and number not in dense]

    # 3. Keep those whose ids can be computed first.
    all_ids = _trace_ids(program, candidates, keyed, marked)
    needs = {}
    for leaf, live in zip(candidates, inputs_needed(all_ids.jaxpr.jaxpr), strict=True):
        needs[leaf] = [all_ids.arguments[number] for number in live]
        if why := _unknown_ids(needs[leaf], params, fixed):
            dense[leaf] = why
    id_leaves = {n for leaf in candidates if leaf not in dense for n in needs[leaf] if n < len(params)}
    dense |= dict.fromkeys(id_leaves, "holds ids for other look-ups")

    # 4. Emit the two programs.
    outputs = {output: leaf for output, leaf in enumerate(candidates) if leaf not in dense}
    id_jaxpr, live = prune(all_ids.jaxpr, outputs)
    route = program.follow(set(outputs.values()), RouteFinder())
    others = {site.leaf for site in route.sites if not site.plain}
    tables = tuple(
        TableUse(
            leaf,
            ids.shape[0],
            tuple(n - len(params) for n in needs[leaf] if n >= len(params)),
            leaf not in others,
        )
        for leaf, ids in zip(outputs.values(), id_jaxpr.out_avals, strict=True)
    )
    looked_up = find_look_ups(program.jaxpr.jaxpr, program.arguments, dense)
    reached = (
        [program.arguments[n] for n in inputs_with_gradient(program.jaxpr.jaxpr)] if differentiated else []
    )
    return Lookups(
        tables,
        dict(sorted(dense.items())),
        looked_up | {leaf: line for leaf, line in lines.items() if line},
        frozenset(looked_up),
        frozenset(number for number in reached if number < count),
        unchanged,
        tuple(sorted(id_leaves)),
        marked,
        tuple(params),
        _PrunedJaxpr(id_jaxpr, [all_ids.arguments[number] for number in live]),
        program,
        route,
        original,
    )


def _used_whole(
    program: _PrunedJaxpr, params: Sequence[ArraySpec]
) -> tuple[dict[int, str], dict[int, SourceLine | None]]:
    """Return why, and where, the function needs params whole."""
    used = [number for number in program.arguments if number < len(params)]
    reasons = {
        number: "has no rows" for number in used if not params[number].shape or not params[number].size
    }
    finder = RouteFinder()
    finder.need_whole(program.follow(set(used) - set(reasons), finder).outputs, "returned whole")
    for leaf, (use, line) in finder.whole.items():
        if leaf in finder.looked_up:
            use = f"looked up, but also {use}" + (f" at {line}" if line else "")
        reasons[leaf] = use
    sliced = {leaf: "sliced, never looked up" for leaf in used if leaf not in finder.looked_up}
    return sliced | reasons, {leaf: line for leaf, (_, line) in finder.whole.items()}


# In `_PrunedJaxpr.arguments`: not an argument, but the results of effects.
_EFFECTS = -1


def _trace_ids(
    program: _PrunedJaxpr, candidates: Sequence[int], keyed: Collection[int], marked: bool
) -> _PrunedJaxpr:
    """Return the program that gives each candidate's ids, from whatever they depend on."""
    route = program.follow(set(candidates), RouteFinder(enter_effects=True))

    def ids(marker: Array, *arguments: Array) -> list[Array]:
        if not candidates:
            return []
        _, given = CollectIds(marker, keyed, marked)(route, arguments, [None] * len(route.sites))
        parts: dict[int, list[Array]] = {leaf: [] for leaf in candidates}
        for site, part in zip(route.sites, given, strict=True):
            assert part is not None
            parts[site.leaf].append(part.reshape(math.prod(site.shape), *part.shape[len(site.shape) :]))
        return [jnp.concatenate(part) for part in parts.values()]

    jaxpr, live = prune(jax.make_jaxpr(ids)(0, *program.jaxpr.in_avals))
    arguments = [_EFFECTS, *program.arguments]
    return _PrunedJaxpr(jaxpr, [arguments[number] for number in live])


def _unknown_ids(needs: Sequence[int], params: Sequence[ArraySpec], fixed: Collection[int]) -> str | None:
    for number in needs:
        if number == _EFFECTS:
            return "its ids come from an operation with side effects"
        if number < len(params) and number not in fixed:
            return f"its ids depend on the parameter {params[number].path}"
    return None
