"""A test that uses the `four_devices` fixture runs in one shared process that has four CPU devices."""

import importlib
import inspect
import os
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe

import pytest

from tests.jobs import QUICK_COMPILING, ROOT


class Child:
    """It starts anew after a test that crashed it or was cut short, so that no other test fails too."""

    process = None

    def run(self, *request):
        if self.process is None:
            self.connection, theirs = Pipe()
            with theirs:
                self.process = subprocess.Popen(
                    [sys.executable, "-m", "tests.spmd.conftest", str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    cwd=ROOT,
                    env={**os.environ, **QUICK_COMPILING, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"},
                )
        try:
            self.connection.send(request)
            return self.connection.recv()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.connection.close()
            self.process = None


@pytest.fixture(scope="package")
def four_devices():
    child = Child()
    yield child
    child.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    child = pyfuncitem.funcargs.get("four_devices")
    if child is None:
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    if failure := child.run(test.__module__, test.__name__, arguments):
        pytest.fail(failure, pytrace=False)
    return True


def serve(parent):
    while True:
        module, name, arguments = parent.recv()
        try:
            getattr(importlib.import_module(module), name)(**arguments)
        except (Exception, pytest.fail.Exception):
            parent.send(traceback.format_exc())
        else:
            parent.send(None)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
