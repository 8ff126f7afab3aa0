"""Programs written against the public names keep working: `public.txt` may gain lines, and lose none.

`python -m tests.test_public` prints the present ones.
"""

import importlib
import inspect
import subprocess
import sys

import pytest
import typer

import splitstep as ss
from splitstep._cli import app
from tests.jobs import ROOT

MODULES = [
    "splitstep",
    "splitstep.rpc",
    "splitstep.rpc.backend_registry",
    "splitstep.rpc.functions",
    "splitstep.testing",
    "splitstep.torch",
    "splitstep.torch.autograd",
    "splitstep.torch.rpc",
]


def arguments(value):
    if not inspect.isfunction(value):
        return ""
    signature = inspect.signature(value)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def members(name, kind, constructed):
    found = {}
    for owner in reversed(kind.__mro__):
        found |= vars(owner) if owner.__module__.startswith("splitstep") else {}
    for member, value in found.items():
        if not member.startswith("_") or (member == "__init__" and constructed):
            yield f"{name}.{member}{arguments(value)}"


def surface():
    lines = [
        *members("splitstep.job()", type(ss.job()), False),
        *members("splitstep.pmap()", type(ss.pmap(abs)), False),
    ]
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            lines.append(name + arguments(value))
            # The members of the PyTorch layer's classes are PyTorch's, whose own suite checks them.
            if inspect.isclass(value) and not name.startswith("splitstep.torch"):
                lines += members(name, value, value not in (ss.Plan, ss.rpc.BackendType))
    for name, command in typer.main.get_command(app).commands.items():
        lines += [f"splitstep {name} {flag}" for parameter in command.params for flag in parameter.opts]
    return sorted(lines)


@pytest.mark.processes
def test_the_public_names_are_the_pinned_ones():
    command = [sys.executable, "-m", "tests.test_public"]  # Afresh, since other tests register backends.
    found = subprocess.run(
        command, cwd=ROOT, check=True, timeout=120, stdout=subprocess.PIPE, text=True
    ).stdout
    assert found.splitlines() == (ROOT / "tests/public.txt").read_text().splitlines()


@pytest.mark.processes
def test_importing_the_package_or_rpc_loads_no_framework():
    code = "import sys, splitstep.rpc; assert not {'jax', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


if __name__ == "__main__":
    print("\n".join(surface()))
