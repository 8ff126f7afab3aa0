"""Runs a route again: once to collect the ids of its look-ups, and once on fetched rows.

Each look-up has one slot in a flat list, in the order of `Route.sites`. Positions go in through the
slots and ids come out through them; a loop scans over its slots and stacks what they give.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive, primitives

from splitstep._jax.transpiler.jaxprs import bind, environment, in_place_of, read, scan_counts
from splitstep._jax.transpiler.loss.reads import (
    NO_ROW,
    InOrder,
    apply_to_rows,
    keyed_indices_p,
    read_rows,
    row_ids,
    signed,
    written_ids,
)
from splitstep._jax.transpiler.loss.routes import LookupSite, Nested, Read, Route, View
from splitstep._spec.arrays import Array

# A jaxpr's outputs, and what each of its look-ups gave.
_Result = tuple[list[Array], list[Array | None]]

_LAYOUTS = {primitives.broadcast_in_dim_p, primitives.concatenate_p, primitives.reshape_p}

# Stands for the results of an effect. It is only ever traced, and then pruned.
_skipped_p = Primitive("skipped_effect")
_skipped_p.multiple_results = True
_skipped_p.def_abstract_eval(lambda marker, *, avals: avals)


class _KeyedIndices(NamedTuple):
    """The operands of `keyed_indices_p`, on their way to its gather."""

    indices: Array
    keys: Array


class _Replay(ABC):
    """An interpreter of routes. Subclasses say what a look-up, a view and any other equation do."""

    @abstractmethod
    def look_up(self, eqn: JaxprEqn, args: list[Array], slot: Array | None) -> _Result: ...

    @abstractmethod
    def view(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]: ...

    @abstractmethod
    def other(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]: ...

    @abstractmethod
    def not_reached(self, site: LookupSite) -> Array | None:
        """Return what a look-up gives when its branch is not taken."""

    def __call__(self, route: Route, args: Sequence[Array], slots: Sequence[Array | None]) -> _Result:
        values = environment(route.program, args)
        remaining = iter(slots)
        given: list[Array | None] = []
        for eqn, step in zip(route.program.jaxpr.eqns, route.steps, strict=True):
            operands = read(values, eqn.invars)
            with in_place_of(eqn):
                match step:
                    case Read():
                        results, more = self.look_up(eqn, operands, next(remaining))
                    case Nested(bodies):
                        inner = [list(islice(remaining, len(body.sites))) for body in bodies]
                        results, more = self._call(eqn, bodies, operands, inner)
                    case View():
                        results, more = self.view(eqn, operands), []
                    case None:
                        results, more = self.other(eqn, operands), []
            values.update(zip(eqn.outvars, results, strict=True))
            given += more
        return read(values, route.program.jaxpr.outvars), given

    def _call(
        self, eqn: JaxprEqn, bodies: Sequence[Route], args: list[Array], slots: list[list[Array | None]]
    ) -> _Result:
        params = eqn.params
        result: _Result
        if eqn.primitive not in (primitives.jit_p, primitives.closed_call_p):
            slots = [[slot.array() if isinstance(slot, InOrder) else slot for slot in body] for body in slots]
        match eqn.primitive:
            case primitives.cond_p:
                branches = [partial(self._branch, bodies, taken) for taken in range(len(bodies))]
                result = lax.switch(args[0], branches, args[1:], slots)
            case primitives.scan_p:
                result = self._scan(params, bodies[0], args, slots[0])
            case primitives.remat_p:
                result = jax.checkpoint(
                    partial(self, bodies[0]), prevent_cse=bool(params["prevent_cse"]), policy=params["policy"]
                )(args, slots[0])
            case _:
                with source_info_util.extend_name_stack(f"jit({params.get('name', '')})"):
                    result = self(bodies[0], args, slots[0])
        return result

    def _branch(
        self, bodies: Sequence[Route], taken: int, args: list[Array], slots: list[list[Array | None]]
    ) -> _Result:
        results, own = self(bodies[taken], args, slots[taken])
        given: list[Array | None] = []
        for number, body in enumerate(bodies):
            given += own if number == taken else map(self.not_reached, body.sites)
        return results, given

    def _scan(self, params: Any, body: Route, args: list[Array], slots: list[Array | None]) -> _Result:
        fixed, carried = scan_counts(params)
        constants, changing = args[:fixed], args[fixed:]

        def turn(carry: list[Array], slices: _Result) -> tuple[list[Array], _Result]:
            results, given = self(body, [*constants, *carry, *slices[0]], slices[1])
            return results[:carried], (results[carried:], given)

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(turn, changing[:carried], (changing[carried:], slots), **options)
        return [*carry, *stacked[0]], stacked[1]


@final
class CollectIds(_Replay):
    """A replay that gives each look-up's ids. It leaves effects out; their results depend on `marker`."""

    def __init__(self, marker: Array, keyed: Collection[int], marked: bool) -> None:
        self._marker = marker
        self._marked = marked
        self._keyed = keyed
        # Even with 64-bit types on, indexing truncates ids to int32 as it lays them out for a gather.
        # By `id` of such a value: itself, to keep that `id` taken, and what it would be in 64 bits.
        self._truncated: dict[int, tuple[Array, Array]] = {}

    def look_up(self, eqn: JaxprEqn, args: list[Array], slot: None) -> _Result:
        if isinstance(args[-1], _KeyedIndices):
            return bind(eqn, [args[0], args[1].indices]), [args[1].keys]
        ids = row_ids(eqn, args[1:], self._marked)
        if any(id(arg) in self._truncated for arg in args):
            written = written_ids(eqn, self._in_full(args[1:]))
            ids = jnp.where(written != written.astype(jnp.int32).astype(written.dtype), written, ids)
        return bind(eqn, args), [ids]

    def view(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        return bind(eqn, args)

    def other(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        if eqn.primitive is keyed_indices_p:
            return [_KeyedIndices(*args)]
        if args and isinstance(args[-1], _KeyedIndices):  # Its table has turned out dense, and is refused.
            args = [args[0], args[1].indices]
        if eqn.effects:
            return list(_skipped_p.bind(self._marker, avals=tuple(var.aval for var in eqn.outvars)))
        results = bind(eqn, args)
        if eqn.primitive is primitives.convert_element_type_p:
            if jax.typeof(args[0]).dtype in (jnp.int64, jnp.uint64) and results[0].dtype == jnp.int32:
                self._truncated[id(results[0])] = (results[0], args[0])
        elif eqn.primitive is primitives.select_n_p and id(args[1]) in self._truncated:
            # A scalar id is truncated first, and then wrapped if it is negative.
            self._truncated[id(results[0])] = (results[0], self._truncated[id(args[1])][1])
        elif eqn.primitive in _LAYOUTS and any(id(arg) in self._truncated for arg in args):
            self._truncated[id(results[0])] = (results[0], bind(eqn, self._in_full(args))[0])
        return results

    def _in_full(self, values: Sequence[Array]) -> list[Array]:
        return [signed(self._truncated.get(id(value), (value, value))[1]) for value in values]

    def not_reached(self, site: LookupSite) -> Array:
        if site.leaf in self._keyed:
            return jnp.full((*site.shape, 3), NO_ROW, np.int32)
        return jnp.full(site.shape, NO_ROW, int)


@final
class OnRows(_Replay):
    """A replay that takes a buffer in place of each table, and each look-up's positions in it."""

    def __init__(self, marked: bool) -> None:
        self._marked = marked

    def look_up(self, eqn: JaxprEqn, args: list[Array], slot: Array | InOrder) -> _Result:
        return [read_rows(eqn, args[0], args[1:], slot, self._marked)], [None]

    def view(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        return [apply_to_rows(eqn, args[0])]

    def other(self, eqn: JaxprEqn, args: list[Array]) -> list[Array]:
        return args[:1] if eqn.primitive is keyed_indices_p else bind(eqn, args)

    def not_reached(self, site: LookupSite) -> None:
        return None
