import pytest
import torch


@pytest.fixture(autouse=True, scope="package")
def one_thread():
    """The tensors are tiny, and OpenMP's idle threads would spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
