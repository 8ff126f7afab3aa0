"""Follows params through a jaxpr, to their look-ups or to the first use that needs them whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, primitives

from splitstep._jax.transpiler.jaxprs import SourceLine, closed, scan_counts, source_line
from splitstep._jax.transpiler.loss.reads import gathers_whole_rows, keeps_rows, rows_read

# What a value is: the number of the parameter whose rows it holds, or None.
Origin = int | None

_USES = {
    "conv_general_dilated": "used whole by a convolution",
    "custom_jvp_call": "passed whole to a function with a custom derivative",
    "custom_vjp_call": "passed whole to a function with a custom derivative",
    "dot_general": "used whole by a matrix product",
    "dynamic_slice": "sliced by a range of rows",
    "gather": "indexed other than by single rows of axis 0",
    "integer_pow": "used whole by a power",
    "scan": "carried or scanned over by a loop",
    "slice": "sliced with a stride",
    "while": "used in a loop whose length is not fixed",
}


@dataclass(frozen=True)
class LookupSite:
    """One place in a jaxpr where rows of a param are looked up."""

    leaf: int
    shape: tuple[int, ...]  # The lengths of the loops around it, then the ids that it reads at a time.
    plain: bool = False  # Whether it gathers whole rows, and outside any loop, conditional or `checkpoint`.


@dataclass(frozen=True)
class View:
    """An operation whose result is still the table."""


@dataclass(frozen=True)
class Read:
    """An operation that looks up rows of a table."""


@dataclass(frozen=True)
class Nested:
    """A call, a loop or a conditional that a table goes into."""

    bodies: tuple["Route", ...]


@dataclass(frozen=True)
class Route:
    """A jaxpr, and what each of its equations does to the tables."""

    program: ClosedJaxpr
    steps: tuple[View | Read | Nested | None, ...]
    sites: tuple[LookupSite, ...]  # Depth first.
    outputs: tuple[Origin, ...]


@dataclass
class RouteFinder:
    """Finds routes, and notes on the way which parameters cannot be tables."""

    enter_effects: bool = False  # Also enter the calls that hold effects and no table.
    # By param: its first use that is no look-up, and where that is.
    whole: dict[int, tuple[str, SourceLine | None]] = field(default_factory=dict)
    looked_up: set[int] = field(default_factory=set)
    _around: list[JaxprEqn] = field(default_factory=list)  # The equations that hold the present one.

    def follow(self, program: ClosedJaxpr, inputs: Sequence[Origin]) -> Route:
        """Return the route through `program` of the params that `inputs` name."""
        origins = dict(zip(program.jaxpr.invars, inputs, strict=True))
        steps: list[View | Read | Nested | None] = []
        sites: list[LookupSite] = []
        for eqn in program.jaxpr.eqns:
            operands = [origins.get(atom) if isinstance(atom, Var) else None for atom in eqn.invars]
            step, results = self._step(eqn, operands, sites)
            steps.append(step)
            origins.update(zip(eqn.outvars, results, strict=False))
        outputs = [origins.get(atom) if isinstance(atom, Var) else None for atom in program.jaxpr.outvars]
        return Route(program, tuple(steps), tuple(sites), tuple(outputs))

    def need_whole(self, origins: Sequence[Origin], use: str, eqn: JaxprEqn | None = None) -> None:
        """Note that these params cannot be tables, because of `use` at `eqn`."""
        for leaf in origins:
            if leaf is not None and leaf not in self.whole:
                self.whole[leaf] = (use, source_line([*self._around, eqn]) if eqn else None)

    def _step(
        self, eqn: JaxprEqn, operands: list[Origin], sites: list[LookupSite]
    ) -> tuple[View | Read | Nested | None, Sequence[Origin]]:
        if all(leaf is None for leaf in operands) and not (self.enter_effects and eqn.effects):
            return None, ()
        self._around.append(eqn)
        entered = self._enter(eqn, operands, sites)
        self._around.pop()
        if entered is not None:
            return entered
        if eqn.primitive in (primitives.gather_p, primitives.dynamic_slice_p):
            self.need_whole(operands[1:], "used whole as indices", eqn)
        if operands and (leaf := operands[0]) is not None:
            if keeps_rows(eqn):
                return View(), [leaf]
            if (count := rows_read(eqn)) is not None:
                calls = all(e.primitive in (primitives.jit_p, primitives.closed_call_p) for e in self._around)
                sites.append(LookupSite(leaf, (count,), calls and gathers_whole_rows(eqn)))
                if eqn.primitive is not primitives.slice_p:
                    self.looked_up.add(leaf)
                return Read(), ()
        name = eqn.primitive.name
        self.need_whole(operands, _USES.get(name, f"used whole by {name}"), eqn)
        return None, ()

    def _enter(
        self, eqn: JaxprEqn, operands: list[Origin], sites: list[LookupSite]
    ) -> tuple[Nested, Sequence[Origin]] | None:
        params = eqn.params
        match eqn.primitive:
            case primitives.jit_p | primitives.remat_p | primitives.closed_call_p:
                body = self.follow(closed(params.get("jaxpr") or params["call_jaxpr"]), operands)
                sites += body.sites
                return Nested((body,)), body.outputs
            case primitives.scan_p:
                fixed, _ = scan_counts(params)
                constants, changing = operands[:fixed], operands[fixed:]
                body = self.follow(params["jaxpr"], constants + [None] * len(changing))
                self.need_whole([*changing, *body.outputs], _USES["scan"], eqn)
                sites += [LookupSite(site.leaf, (params["length"], *site.shape)) for site in body.sites]
                return Nested((body,)), ()
            case primitives.cond_p if params.get("branches_platforms") is None:
                bodies = tuple(self.follow(branch, operands[1:]) for branch in params["branches"])
                for body in bodies:
                    self.need_whole(body.outputs, "returned whole by a conditional", eqn)
                    sites += body.sites
                return Nested(bodies), ()
        return None
