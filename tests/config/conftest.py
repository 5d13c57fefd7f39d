import pytest

from k3lab.config.recipe import load_recipe


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into an empty working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write


@pytest.fixture
def quickstart():
    return lambda *overrides: load_recipe("pretrain/quickstart", overrides)
