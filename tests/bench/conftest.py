import pytest
import torch


@pytest.fixture
def one_thread():
    """Threads that wait for a busy core make small calls a hundred times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
