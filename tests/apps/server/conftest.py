import pytest
import torch

from tests.apps.server.helpers import serving, toy_engine


@pytest.fixture(scope="module")
def server():
    torch.manual_seed(0)
    with serving(toy_engine(prefix_cache=True, max_sequences=48)) as running:
        yield running
