"""What a user gets from a wheel, far from the repository."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
def test_the_wheel_trains_in_a_folder_with_its_own_datamodules(tmp_path):
    # By default the wheel is built from the source distribution, so both are checked.
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"] == ["k3lab"]

    project = tmp_path / "project"
    (project / "datamodules").mkdir(parents=True)
    for own in ("datamodules/__init__.py", "vision.py"):
        (project / own).write_text("raise RuntimeError('this belongs to the user')")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=project, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    assert python("-c", "import k3lab; print(k3lab.datamodules.__file__)").startswith(str(tmp_path / "site"))
    python("-m", "k3lab", "fit", "trainer.max_steps=2", "callbacks.sample_captions=null", "run.dir=run")
    assert json.loads((project / "run" / "summary.json").read_text())["step"] == 2
