import pytest

from tests.runs.helpers import write_recipe


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    """A plain recipe of six steps. Tests make a sweep of it on the command line."""
    return write_recipe(tmp_path_factory.mktemp("data"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "sweep"
