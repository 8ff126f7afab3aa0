import pytest

from tests.rpc.cluster import stop_fork_server


@pytest.fixture(scope="package", autouse=True)
def fork_server():
    yield
    stop_fork_server()
