import os
import shutil

import pytest

from k3lab.agents.sandboxes import LocalSandboxes


@pytest.fixture(scope="session")
def local():
    if shutil.which("bwrap") is None and not os.environ.get("CI"):
        pytest.skip("needs bubblewrap")
    return LocalSandboxes()
