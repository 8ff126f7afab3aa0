"""Runs the user's file or module as ``python`` would. Unlike under ``runpy``, it stays ``__main__``."""

import builtins
import importlib.util
import os
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader

from splitstep._launch.options import Script


def run_script(script: Script) -> None:
    """Run `script` to its end. A `sys.exit` that means success returns, and any other is raised."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __cached__=None)
    try:
        code = _load_module(script, main) if script.module else _load_file(script, main)
        exec(code, vars(main))
    except SystemExit as leaving:
        # Unlike Python, it takes any zero for success, as in `sys.exit(loss > limit)` with a NumPy loss.
        if getattr(leaving.code, "ndim", 0) or leaving.code not in (0, None):
            raise


def _load_file(script: Script, main: types.ModuleType) -> types.CodeType:
    path = os.path.abspath(script.path)
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader)
    sys.argv = [script.path, *script.args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    return compile(loader.get_data(path), path, "exec")


def _load_module(script: Script, main: types.ModuleType) -> types.CodeType:
    sys.argv = ["-m", *script.args]  # What the module's packages see while they are imported.
    sys.path.insert(0, os.path.abspath(script.path))
    spec = _find(script.module)
    if spec.submodule_search_locations is not None:
        spec = _find(f"{script.module}.__main__")
    code: types.CodeType | None = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    if code is None:
        sys.exit(f"The module {spec.name!r} has no Python code to run")
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    sys.argv[0] = str(spec.origin)
    return code


def _find(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec is None:
        sys.exit(f"No module named {name!r}")
    return spec
