"""Small tools for reading, pruning and replaying jaxprs, shared by the passes."""

import itertools
import os
import site
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives
from jax.interpreters import partial_eval

from splitstep._spec.arrays import Array

CALLS = (primitives.jit_p, primitives.remat_p, primitives.closed_call_p)  # Each runs one jaxpr, once.

_TRANSPILER, _SPLITSTEP = (f"{Path(__file__).parents[up]}{os.sep}" for up in (0, 2))
_JAX = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)


def prune(program: ClosedJaxpr, outputs: Collection[int] | None = None) -> tuple[ClosedJaxpr, list[int]]:
    """Return `program` without dead code, and the numbers of the inputs that it still takes.

    It returns only `outputs` (all by default), in ascending order. Effects are never dead.
    """
    wanted = [outputs is None or number in outputs for number in range(len(program.jaxpr.outvars))]
    jaxpr, live_consts, live_inputs = partial_eval.dce_jaxpr_consts(program.jaxpr, wanted)
    consts = [const for const, live in zip(program.consts, live_consts, strict=True) if live]
    return ClosedJaxpr(jaxpr, consts), [number for number, live in enumerate(live_inputs) if live]


def closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """Return a primitive's body as a `ClosedJaxpr`, whichever form the primitive holds it in."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many after those are carried."""
    if "num_carry" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def environment(program: ClosedJaxpr, args: Sequence[Any]) -> dict[Var, Any]:
    """Return the values that an interpreter of `program` starts with."""
    variables = [*program.jaxpr.constvars, *program.jaxpr.invars]
    return dict(zip(variables, [*program.consts, *args], strict=True))


def read(values: Mapping[Var, Any], atoms: Sequence[Var | Literal]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


@contextmanager
def in_place_of(eqn: JaxprEqn) -> Iterator[None]:
    """Give whatever is traced in this context the source line, the name stack and the settings of `eqn`."""
    name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack), eqn.ctx.manager:
        yield


def bind(eqn: JaxprEqn, args: Sequence[Array], **changed: Any) -> list[Array]:
    """Return the results of `eqn`'s primitive on `args`, with `changed` parameters in place of its own."""
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params({**eqn.params, **changed}))
    return list(result) if eqn.primitive.multiple_results else [result]


def evaluate(program: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    return list(jax.core.eval_jaxpr(program.jaxpr, program.consts, *args))


class SourceLine(NamedTuple):
    """A line of the user's code. It prints as `train.py:12`."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def source_line(equations: Sequence[JaxprEqn]) -> SourceLine | None:
    """Return the user's line that made the last of `equations`, each of which holds the next.

    It is the innermost line outside the installed libraries. If the traced function is itself installed,
    it is that function's line. JAX does not always record one.
    """
    lines = [line for eqn in reversed(equations) for line in _traced_lines(eqn)]
    own = (line for line in lines if not line.file.startswith(_LIBRARIES))
    return next(own, lines[-1] if lines else None)


def is_part_of_indexing(eqn: JaxprEqn) -> bool:
    """Whether JAX's indexing made the equation, and not the user. With no record of that, it may have."""
    traceback: Any = eqn.source_info.traceback
    files = [frame.file_name for frame in traceback.frames] if traceback else []
    inside_jax = itertools.takewhile(lambda file: file.startswith(_JAX), files)
    return not files or any(os.path.basename(file) == "indexing.py" for file in inside_jax)


def _traced_lines(eqn: JaxprEqn) -> Iterator[SourceLine]:
    """Yield the frames between an equation and the start of its trace, innermost first, without JAX's."""
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.file_name.startswith(_TRANSPILER):
            return
        if not frame.file_name.startswith((_JAX, _SPLITSTEP)):
            yield SourceLine(frame.file_name, frame.line_num)
