import os
import signal
from pathlib import Path

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any test module imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A script's background job starts with Ctrl-C ignored, and so would its children. Tests of stopping send it to both.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def golden():
    """A tiny checkpoint in the official layout, with the official code's outputs in cases.safetensors."""
    return ROOT / "tests" / "fixtures" / "golden"


@pytest.fixture(scope="session")
def real_data():
    """Third-party data that cannot be redistributed; tests that use it are skipped without it."""
    folder = Path(os.environ.get("K3LAB_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set K3LAB_TEST_DATA to a folder of real test data")
    return folder
