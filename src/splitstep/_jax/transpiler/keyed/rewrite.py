"""Replays a jaxpr so that keys keep their 64 bits as far as the look-ups of keyed tables.

Whether a key overflows is known only when the program runs. So the replay also computes the number of the
first check that fails, and the host raises that check's error before the step counts.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, primitives

from splitstep._jax.transpiler.jaxprs import (
    CALLS,
    bind,
    closed,
    environment,
    in_place_of,
    is_part_of_indexing,
    read,
    scan_counts,
    source_line,
)
from splitstep._jax.transpiler.keyed import values
from splitstep._jax.transpiler.keyed.values import (
    CAPTURED,
    COMPARISONS,
    MOVES,
    OUTGROWN,
    PADDING,
    ROUNDED,
    Keys,
    as_keys,
)
from splitstep._jax.transpiler.loss.reads import NO_ROW, as_gather, keeps_rows, keyed_indices_p, rows_read
from splitstep._spec.arrays import Array

NO_FAILURE = np.int32(2**31 - 1)
_ELEMENTWISE = {
    *("abs", "add", "and", "clamp", "convert_element_type", "div", "max", "min", "mul", "neg", "not", "or"),
    *("rem", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sub", "xor"),
}
_TAKE_KEYS = {*MOVES, "convert_element_type", "eq", "ne"}
_PASS_KEYS = "Pass it in the batch, or as a further argument, in a NumPy array."
Value = Any  # An array, `Keys`, or one of the classes below.


@dataclass(frozen=True)
class KeyedParam:
    """A keyed table, or a view of it that keeps its rows."""

    array: Array
    path: str


# Indexing wraps negative ids, as `select(ids < 0, ids, ids + rows)`. A keyed look-up must undo that.
@dataclass(frozen=True)
class _IsNegative:
    array: Array
    ids: Value


@dataclass(frozen=True)
class _PlusRows:
    """`ids + rows`. It counts as arithmetic only if it is used for something other than wrapping."""

    eqn: JaxprEqn
    ids: Value
    rows: Array


@dataclass(frozen=True)
class _Saturated:
    """`min(ids, 2**31 - 1)`, with which JAX 0.12's indexing readies unsigned ids for a cast to int32."""

    eqn: JaxprEqn
    ids: Value
    limit: Array


_FOLLOWED = (Keys, KeyedParam, _IsNegative, _PlusRows, _Saturated)


class KeyRewriter:
    """An interpreter of jaxprs whose arguments may be `Keys` and `KeyedParam`s.

    Attributes:
        failure: The traced number of the first check that has failed, or `NO_FAILURE`.
        errors: The message of each check.
    """

    def __init__(self, declared_rows: Collection[int], has_bags: bool = False) -> None:
        self.failure: Array = NO_FAILURE
        self.errors: list[str] = []
        self._declared_rows = declared_rows
        self._has_bags = has_bags
        self._around: list[JaxprEqn] = []
        self._saturated: list[Keys] = []  # Each `_Saturated` that has been cast.

    def run(self, program: ClosedJaxpr, args: Sequence[Value]) -> list[Keys | Array]:
        return [self._resolve(result) for result in self._inline(program, args)]

    def plain(self, value: Value, use: str, where: Array = True) -> Array:
        """Return the array that JAX computes, with a check that no key in it has lost bits."""
        value = self._resolve(value)
        if not isinstance(value, Keys):
            return value
        if value.narrowed:
            self._check(
                value.overflows & where,
                f"An integer that does not fit in 32 bits {use}{self._place()}, and JAX would truncate it. "
                "A key can be moved, compared, and looked up in a keyed table. Do anything else to it in "
                "NumPy, before the step, or set jax_enable_x64.",
            )
        return value.array

    def _inline(self, program: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        known = environment(program, args)
        if self._declared_rows:
            known.update(zip(program.jaxpr.constvars, map(values.captured, program.consts), strict=True))
        for eqn in program.jaxpr.eqns:
            self._around.append(eqn)
            with in_place_of(eqn):
                results = self._equation(eqn, operands := self._operands(eqn, known))
                if self._has_bags and eqn.primitive in (primitives.gather_p, primitives.dynamic_slice_p):
                    results = [values.without_padding(eqn, results[0], operands[1:])]
                known.update(zip(eqn.outvars, results, strict=True))
            self._around.pop()
        return read(known, program.jaxpr.outvars)

    def _operands(self, eqn: JaxprEqn, known: Mapping[Any, Value]) -> list[Value]:
        if self._declared_rows and (eqn.primitive.name in _TAKE_KEYS or eqn.primitive in CALLS):
            return [values.literal(atom) if isinstance(atom, Literal) else known[atom] for atom in eqn.invars]
        return read(known, eqn.invars)

    def _equation(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        followed = any(isinstance(each, _FOLLOWED) for each in operands)
        may_give_keys = followed or any(map(_is_integer, eqn.outvars))
        if may_give_keys and (results := self._enter(eqn, operands)) is not None:
            return results
        if operands and isinstance(table := operands[0], KeyedParam):
            if keeps_rows(eqn):
                return [replace(table, array=bind(eqn, [table.array])[0])]
            if eqn.primitive is primitives.slice_p:  # JAX has already turned -1 into the last row.
                raise ValueError(
                    f"params{table.path} is keyed, so its rows have no order, but it is "
                    f"sliced{self._place()}. For a constant key, write table[jnp.array(key)]."
                )
            if rows_read(eqn) is not None:
                return [self._look_up(eqn, table, [self._resolve(each) for each in operands[1:]])]
        match name, operands:
            case "select_n", [_IsNegative() as test, ids, _PlusRows() as plus] if _same(
                test.ids, ids, plus.ids
            ):
                keys = as_keys(self._resolve(ids))
                wrapped = bind(eqn, [test.array, keys.array, *bind(plus.eqn, [keys.array, plus.rows])])
                return [replace(keys, array=wrapped[0], index=True)]
            case "add", [ids, rows] if _constant(rows) in self._declared_rows:
                return [_PlusRows(eqn, ids, rows)]
            case "min", [ids, limit] if _constant(limit) == 2**31 - 1 and is_part_of_indexing(eqn):
                return [_Saturated(eqn, ids, limit)]
            case "convert_element_type", [_Saturated() as low] if _dtype(eqn.outvars[0]) == np.int32:
                keys = as_keys(self._resolve(low.ids))
                (array,) = bind(eqn, bind(low.eqn, [keys.array, low.limit]))
                self._saturated.append(replace(keys, array=array, index=True))
                return self._saturated[-1:]
            case "lt", [ids, zero] if _constant(zero) == 0 and any(ids is each for each in self._saturated):
                return [_IsNegative(bind(eqn, [ids.array, zero])[0], ids)]  # False, whatever the top bits.
            case "lt", [ids, zero] if _constant(zero) == 0:
                return [_IsNegative(self._compute(eqn, operands)[0], ids)]
        return self._compute(eqn, operands)

    def _compute(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Keys | Array]:
        name, operands = eqn.primitive.name, [self._resolve(operand) for operand in operands]
        keys = [operand for operand in operands if isinstance(operand, Keys)]
        if name in MOVES and all(map(_is_integer, eqn.outvars)):
            moved = range(len(operands))[MOVES[name]]
            if any(isinstance(operands[number], Keys) for number in moved):
                args = [
                    o if n in moved else self.plain(o, "is used as an index") for n, o in enumerate(operands)
                ]
                return values.move(eqn, args)
        if name in COMPARISONS and any(k.narrowed for k in keys) and not any(k.index for k in keys):
            for flagged in (k for k in keys if k.flags is not None and name in ("eq", "ne")):
                self._check(
                    values.looks_truncated(flagged),
                    f"A key is compared{self._place()} with a large constant, of which JAX drops the top "
                    f"bits. {_PASS_KEYS}",
                )
            return [values.compare(name, *map(as_keys, operands))]
        if name == "convert_element_type" and (result := self._cast(eqn, operands[0])) is not None:
            return [result]
        use = "is used as an index" if name in MOVES else f"goes into `{name}`"
        results = bind(eqn, [self.plain(operand, use) for operand in operands])
        if name in _ELEMENTWISE and _is_integer(eqn.outvars[0]):
            return [values.with_flags_of(name, results[0], operands)]
        return results

    def _cast(self, eqn: JaxprEqn, value: Keys | Array) -> Keys | Array | None:
        """Return the result of a cast that keeps or makes keys, or `None` for any other."""
        old, new = _dtype(eqn.invars[0]), _dtype(eqn.outvars[0])
        narrowed = isinstance(value, Keys) and value.narrowed
        if new == np.bool_ and narrowed and not value.index:
            return (value.low | value.high) != 0
        if not _is_integer(eqn.outvars[0]):
            return None
        if jnp.issubdtype(old, jnp.floating):
            return values.from_float(bind(eqn, [value])[0], jnp.asarray(value))
        if not _is_integer(eqn.invars[0]):
            return None
        lossless = np.can_cast(old, new) or (narrowed and new.itemsize == 4)
        # Indexing casts to int32, whatever that does to the ids.
        if isinstance(value, Keys) if lossless else new == np.int32:
            keys = as_keys(value)
            return replace(keys, array=bind(eqn, [keys.array])[0], index=keys.index or not lossless)
        return None

    def _look_up(self, eqn: JaxprEqn, table: KeyedParam, operands: list[Keys | Array]) -> Array:
        gather, indices = as_gather(
            eqn, [each.array if isinstance(each, Keys) else each for each in operands]
        )
        is_row = np.arange(indices.shape[-1]) == gather.row_component
        is_row = is_row.reshape(*[1] * (indices.ndim - 1), -1)
        if eqn.primitive is primitives.dynamic_slice_p:
            keys = as_keys(operands[0])
            for column in operands[1:]:
                self.plain(column, "is used as an index")
        else:
            every_axis = as_keys(operands[0] if operands else indices)
            keys = jax.tree.map(lambda part: part[..., gather.row_component], every_axis)
            if is_row.size > 1:
                self.plain(every_axis, "is used as an index", ~is_row)
        if keys.flags is not None:
            self._check(
                keys.flags & ROUNDED != 0,
                f"A key for params{table.path}{self._place()} has been a float too large to hold it exactly. "
                "Keep keys in an integer array from the start, not in a column of floats.",
            )
            self._check(
                keys.flags & OUTGROWN != 0,
                f"A key for params{table.path}{self._place()} is the result of arithmetic that has outgrown "
                "the 32 bits which JAX computes in. Compute it in NumPy, or set jax_enable_x64.",
            )
            self._check(
                keys.flags & CAPTURED != 0,
                f"A key for params{table.path}{self._place()} is from a constant, of which JAX drops the "
                f"top bits. {_PASS_KEYS}",
            )
        read_or_not = jnp.where(keys.flags_or_zeros() & PADDING != 0, np.int32(NO_ROW), np.int32(0))
        marked = jnp.stack([part.ravel() for part in (keys.low, keys.high, read_or_not)], axis=1)
        # The gather stays, for its columns. Every key is in range, as row 0 is.
        return gather(table.array, keyed_indices_p.bind(jnp.where(is_row, 0, indices), marked))

    def _enter(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value] | None:
        """Return the results of a call, a conditional or a scan, or `None` for anything else."""
        params = eqn.params
        if eqn.primitive in CALLS:
            body = closed(params.get("jaxpr") or params["call_jaxpr"])
            if eqn.primitive is not primitives.remat_p:
                with source_info_util.extend_name_stack(f"jit({params.get('name', '')})"):
                    return self._inline(body, operands)
            options = {"prevent_cse": bool(params["prevent_cse"]), "policy": params["policy"]}
            return self._leave(*jax.checkpoint(partial(self._apart, body, operands), **options)())
        if eqn.primitive is primitives.cond_p and params.get("branches_platforms") is None:
            branches = [partial(self._apart, branch, operands[1:]) for branch in params["branches"]]
            forms = list(zip(*(jax.eval_shape(branch)[0] for branch in branches), strict=True))
            index = self.plain(operands[0], "chooses a branch")
            return self._leave(*lax.switch(index, [partial(_in_forms, branch, forms) for branch in branches]))
        if eqn.primitive is primitives.scan_p:
            return self._scan(params, operands)
        return None

    def _scan(self, params: Any, operands: list[Value]) -> Sequence[Value]:
        fixed, carried = scan_counts(params)
        changing = [self._resolve(operand) for operand in operands[fixed:]]
        start, sliced = changing[:carried], changing[carried:]

        def turn(carry: list[Value], slices: list[Value]) -> tuple[Any, Any]:
            results, failure = self._apart(params["jaxpr"], [*operands[:fixed], *carry, *slices])
            return list(map(values.of_kinds, results, zip(carry))), (results[carried:], failure)

        slices = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), sliced)
        while True:  # A key may reach one more of the carried values in each turn.
            grown = list(map(values.of_kinds, start, zip(jax.eval_shape(turn, start, slices)[0])))
            forms: Any = jax.tree.structure(grown)
            if forms == jax.tree.structure(start):
                break
            start = grown
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, (stacked, failures) = lax.scan(turn, start, sliced, **options)
        return self._leave([*carry, *stacked], failures.min(initial=NO_FAILURE))

    def _apart(self, program: ClosedJaxpr, args: Sequence[Value]) -> tuple[list[Keys | Array], Array]:
        """Run a body that JAX traces apart from the present one. Return its results and its `failure`."""
        outer, self.failure = self.failure, NO_FAILURE
        results = self.run(program, args)
        inner, self.failure = self.failure, outer
        return results, inner

    def _leave(self, results: Sequence[Value], failure: Array) -> Sequence[Value]:
        self.failure = jnp.minimum(self.failure, failure)
        return results

    def _resolve(self, value: Value) -> Keys | Array:
        if isinstance(value, _PlusRows | _Saturated):
            self._around.append(value.eqn)
            operand = value.rows if isinstance(value, _PlusRows) else value.limit
            value = self._compute(value.eqn, [value.ids, operand])[0]
            self._around.pop()
        return value.array if isinstance(value, KeyedParam | _IsNegative) else value

    def _check(self, failed: Array, error: str) -> None:
        number = np.int32(len(self.errors))
        self.errors.append(error)
        self.failure = jnp.minimum(self.failure, jnp.where(jnp.any(failed), number, NO_FAILURE))

    def _place(self) -> str:
        line = source_line(self._around)
        return f" at {line}" if line else ""


def _in_forms(branch: Callable[[], tuple[list[Value], Array]], forms: Sequence[Sequence[Value]]) -> Any:
    results, failure = branch()
    return list(map(values.of_kinds, results, forms)), failure


def _dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", np.dtype(bool))  # A token has none.


def _is_integer(atom: Any) -> bool:
    return bool(jnp.issubdtype(_dtype(atom), jnp.integer))


def _same(first: Value, *others: Value) -> bool:
    return all(other is first or _constant(other) == _constant(first) is not None for other in others)


def _constant(value: Value) -> int | None:
    """Return the value of an integer literal."""
    if isinstance(value, (*_FOLLOWED, jax.Array)) or np.ndim(value):
        return None
    return int(value) if np.asarray(value).dtype.kind in "iu" else None
