"""Find the tables of a function, and split it into an id program and a program on fetched rows.

A parameter is a table if every use reads single rows of axis 0, at ids that can be computed before
any row is fetched. Everything else is dense, with a reason.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from splitstep._jax.transpiler.jaxprs import evaluate, prune
from splitstep._jax.transpiler.leaves import struct_of
from splitstep._jax.transpiler.loss.reads import widen
from splitstep._jax.transpiler.loss.replay import CollectIds, OnRows
from splitstep._jax.transpiler.loss.routes import Route, Survey
from splitstep._jax.transpiler.tracing import Source, has_closing_rule, trace
from splitstep._spec.arrays import Array, ArraySpec

Function = Callable[[list[Array], list[Array]], Sequence[Array]]


@dataclass(frozen=True)
class Table:
    leaf: int
    count: int  # Of ids, over all its look-ups.
    sources: tuple[int, ...]  # The inputs that its ids are computed from.


@dataclass(frozen=True)
class _Program:
    """A pruned jaxpr, and which of the arguments `[*params, *inputs]` it still takes."""

    jaxpr: ClosedJaxpr
    arguments: Sequence[int]

    def follow(self, leaves: Collection[int], survey: Survey) -> Route:
        return survey.follow(self.jaxpr, [number if number in leaves else None for number in self.arguments])


@dataclass(frozen=True)
class Lookups:
    """A function, split at its look-ups. A leaf that is neither a table nor dense is unused."""

    tables: tuple[Table, ...]
    dense: Mapping[int, str]  # ArraySpec -> why, in the user's words.
    id_leaves: tuple[int, ...]  # The `fixed` leaves that ids are computed from. They are dense.
    _params: Sequence[ArraySpec] = field(repr=False)
    _id_program: _Program = field(repr=False)
    _program: _Program = field(repr=False)
    _route: Route = field(repr=False)
    _original: Function | None = field(repr=False)  # Run in place of a trace that cannot be differentiated.

    @property
    def has_effects(self) -> bool:
        return bool(self._program.jaxpr.effects)

    def ids(self, inputs: Sequence[Array], fixed: Mapping[int, Array] | None = None) -> list[Array]:
        """Each table's ids, as a vector. Traceable, and runs no effects.

        An id is the row read, after wrapping and clipping, or -1 where none is read. It stays past the
        end only if the look-up did not say what that means, and below -1 only if JAX would truncate it.
        `fixed` holds the `id_leaves`, whole.
        """
        known = dict(enumerate(inputs, len(self._params))) | dict(fixed or {})
        return evaluate(self._id_program.jaxpr, [known[number] for number in self._id_program.arguments])

    def run(
        self, params: Sequence[Array | None], positions: Sequence[Array], inputs: Sequence[Array]
    ) -> list[Array]:
        """The function's outputs. Traceable, and differentiable in `params`.

        A table comes as a buffer, in which row `ids[t][j]` lies at `positions[t][j]`. Rows that no
        position names are never read. A half-precision table's buffer may also come as float32.
        """
        if self._original is not None:
            return list(self._original(list(params), list(inputs)))
        arguments: list[Array] = [*params, *inputs]
        pieces = {}
        for table, places in zip(self.tables, positions, strict=True):
            leaf = self._params[table.leaf]
            # A gather is ill-formed on an empty operand, even with no indices.
            buffer = arguments[table.leaf] if table.count else jnp.zeros((1, *leaf.shape[1:]), leaf.dtype)
            arguments[table.leaf] = widen(jnp.asarray(buffer))
            sizes = [math.prod(site.shape) for site in self._route.sites if site.leaf == table.leaf]
            pieces[table.leaf] = iter(jax.lax.split(jnp.asarray(places), sizes))
        slots = [next(pieces[site.leaf]).reshape(site.shape) for site in self._route.sites]
        outputs, _ = OnRows()(self._route, [arguments[number] for number in self._program.arguments], slots)
        return [jnp.asarray(output) if not isinstance(output, jax.Array) else output for output in outputs]


def trace_lookups(
    fn: Function,
    params: Sequence[ArraySpec],
    inputs: Sequence[jax.ShapeDtypeStruct],
    fixed: Collection[int] = (),
    source: Source | None = None,
    differentiated: bool = True,
) -> Lookups:
    """Trace `fn(params, inputs)` once, abstractly, and split it at its look-ups.

    `fixed` are leaves that never change, and that the caller can give whole to `Lookups.ids`.
    """
    # 1. Trace, and drop dead code: a use that reaches no output does not make a table dense.
    structs, count = [*(struct_of(leaf) for leaf in params), *inputs], len(params)
    program = _Program(*prune(trace(lambda arrays: fn(arrays[:count], arrays[count:]), structs, source)))

    # 2. Follow each parameter to its uses.
    dense = _used_whole(program, params)
    original = fn if differentiated and has_closing_rule(program.jaxpr.jaxpr) else None
    if original:
        dense = dict.fromkeys(range(count), "a custom derivative closes over a traced value") | dense
    candidates = [number for number in program.arguments if number < len(params) and number not in dense]

    # 3. Keep those whose ids can be computed first.
    all_ids = _trace_ids(program, candidates)
    needs = {}
    for output, leaf in enumerate(candidates):
        live = prune(all_ids.jaxpr, [output])[1]
        needs[leaf] = [all_ids.arguments[number] for number in live]
        if why := _unknown_ids(needs[leaf], params, fixed):
            dense[leaf] = why
    id_leaves = {n for leaf in candidates if leaf not in dense for n in needs[leaf] if n < len(params)}
    dense |= dict.fromkeys(id_leaves, "holds ids for other look-ups")

    # 4. Emit the two programs.
    outputs = {output: leaf for output, leaf in enumerate(candidates) if leaf not in dense}
    id_jaxpr, live = prune(all_ids.jaxpr, outputs)
    tables = tuple(
        Table(leaf, ids.size, tuple(n - len(params) for n in needs[leaf] if n >= len(params)))
        for leaf, ids in zip(outputs.values(), id_jaxpr.out_avals, strict=True)
    )
    return Lookups(
        tables,
        dict(sorted(dense.items())),
        tuple(sorted(id_leaves)),
        tuple(params),
        _Program(id_jaxpr, [all_ids.arguments[number] for number in live]),
        program,
        program.follow(set(outputs.values()), Survey()),
        original,
    )


def _used_whole(program: _Program, params: Sequence[ArraySpec]) -> dict[int, str]:
    used = [number for number in program.arguments if number < len(params)]
    reasons = {
        number: "has no rows" for number in used if not params[number].shape or not params[number].size
    }
    survey = Survey()
    survey.need_whole(program.follow(set(used) - set(reasons), survey).outputs, "returned whole")
    for leaf, (use, line) in survey.whole.items():
        if leaf in survey.looked_up:
            use = f"looked up, but also {use}" + (f" at {line}" if line else "")
        reasons[leaf] = use
    return {leaf: "sliced, never looked up" for leaf in used if leaf not in survey.looked_up} | reasons


# In `_Program.arguments`: not an argument, but the results of effects.
_EFFECTS = -1


def _trace_ids(program: _Program, candidates: Sequence[int]) -> _Program:
    """The program that gives each candidate's ids, from whatever they depend on."""
    route = program.follow(set(candidates), Survey(enter_effects=True))

    def ids(marker: Array, *arguments: Array) -> list[Array]:
        if not candidates:
            return []
        _, given = CollectIds(marker)(route, arguments, [None] * len(route.sites))
        parts: dict[int, list[Array]] = {leaf: [] for leaf in candidates}
        for site, part in zip(route.sites, given, strict=True):
            parts[site.leaf].append(part)
        return [jnp.concatenate(part, axis=None) for part in parts.values()]

    jaxpr, live = prune(jax.make_jaxpr(ids)(0, *program.jaxpr.in_avals))
    arguments = [_EFFECTS, *program.arguments]
    return _Program(jaxpr, [arguments[number] for number in live])


def _unknown_ids(needs: Sequence[int], params: Sequence[ArraySpec], fixed: Collection[int]) -> str | None:
    for number in needs:
        if number == _EFFECTS:
            return "its ids come from an operation with side effects"
        if number < len(params) and number not in fixed:
            return f"its ids depend on the parameter {params[number].path}"
    return None
