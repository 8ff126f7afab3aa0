"""Scenarios: functions that every trainer calls with the job, and that assert as a test does.

Most run on a cluster in memory. Those on real processes share one job, since starting it is what takes time.
"""

import functools
import importlib
import sys
import warnings

import pytest

import splitstep as ss
from splitstep.testing import default_dtype
from tests.cluster.memory import run_cluster
from tests.jobs import OWN_COMPILING, QUICK_COMPILING, run_job


class Scenarios:
    """A decorator that says on which (trainers, servers) a function runs, in memory and for `real`."""

    def __init__(self, module):
        self._module = module
        self._in_memory, self._real = [], []

    def __call__(self, *layouts, real=()):
        def register(function):
            self._in_memory += [(*layout, function.__name__) for layout in layouts]
            self._real += [(*layout, function.__name__) for layout in real]
            return function

        return register

    def as_test(self):
        cases = [pytest.param(*case, "memory") for case in self._in_memory]
        cases += [pytest.param(*case, "real", marks=pytest.mark.processes) for case in self._real]

        @pytest.mark.filterwarnings("ignore:Every step updates all the rows")
        @pytest.mark.parametrize(("trainers", "servers", "name", "where"), cases)
        def test(trainers, servers, name, where):
            if where == "memory":
                with default_dtype("float64"):
                    run_cluster(getattr(sys.modules[self._module], name), trainers, servers)
                return
            result = self._run(trainers, servers)
            for trainer in range(trainers):
                assert f"passed {name}" in result.lines(f"trainer-{trainer}"), result.output
            if name == self._names(trainers, servers)[-1]:
                assert result.code == 0, result.output

        return test

    def _names(self, *layout):
        return [name for *found, name in self._real if tuple(found) == layout]

    @functools.cache  # noqa: B019
    def _run(self, trainers, servers):
        flags = ("--trainers", trainers, "--servers", servers)
        script = "from tests.train.scenarios import main; main()"
        return run_job(
            script,
            *flags,
            args=[self._module, *self._names(trainers, servers)],
            check=False,
            timeout=280,
            env=QUICK_COMPILING | OWN_COMPILING,
        )


def main():
    warnings.filterwarnings("ignore", "Every step updates all the rows")
    for name in sys.argv[2:]:
        with default_dtype("float64"):
            getattr(importlib.import_module(sys.argv[1]), name)(ss.job())
        print("passed", name)
