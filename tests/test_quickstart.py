import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
def test_the_quick_start_names_icons_in_colours_it_never_saw_them_in(tmp_path):
    command = [sys.executable, "-m", "k3lab", "fit", f"run.dir={tmp_path}"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["val/caption_accuracy"] >= 0.8
    assert summary["val/caption_loss"] < summary["val/caption_loss_shuffled"]
    assert "(reference: a " in output
    assert "python -m k3lab generate" in output.splitlines()[-1]
