import gc
import os
import tempfile

import pytest

from tests.jobs import HALF_WRITTEN, QUICK_COMPILING


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compiling", action="store_true", help="XLA optimises nothing, which suits tiny programs."
    )


def pytest_configure(config):
    """Tests compile the same small programs in many processes, so each run shares one fresh cache."""
    ignored = f"ignore:{HALF_WRITTEN}"
    config.addinivalue_line("filterwarnings", ignored)
    if hasattr(config, "workerinput"):  # A worker of xdist inherits the environment.
        return
    if config.getoption("--quick-compiling"):
        os.environ.update(QUICK_COMPILING)
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder.name)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), ignored]))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares each garbage collection a walk through JAX, PyTorch and Ray, also while they are imported."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # Tracing makes many objects that last.
        gc.enable()


@pytest.fixture
def float64():
    import jax  # The tests of RPC do without it.

    with jax.enable_x64():
        yield
