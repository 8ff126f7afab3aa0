import pytest
import torch

from splitstep.torch import rpc
from tests.rpc.cluster import stop_fork_server
from tests.torch import workers


@pytest.fixture(scope="package", autouse=True)
def fork_server():
    workers.processes.set_forkserver_preload(workers.PRELOADED)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    stop_fork_server()


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    """This process is "w0", beside "w1" and "w2". No context may outlive the tests."""
    init_method = f"file://{tmp_path_factory.mktemp('group')}/meet"
    with workers.started(workers.serve, [1, 2], 3, init_method):
        workers.join(0, 3, init_method)
        try:
            yield
            workers.wait_for_no_contexts()
        finally:
            rpc.shutdown(timeout=30)


@pytest.fixture
def meet(tmp_path):
    return f"file://{tmp_path}/meet"
