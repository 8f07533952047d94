"""The demo, shortened."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "examples/demo.py"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_demo_survives_a_kill_during_a_save(tmp_path):
    command = [sys.executable, DEMO, "--steps=18", f"--out={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ".anyshard-unfinished-" in done.stdout
    assert "'The value of the" in done.stdout

    (folder,) = tmp_path.iterdir()
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    unbroken, killed, resumed = json.loads((folder / "losses.json").read_text()).values()
    assert killed.items() <= unbroken.items()
    assert killed.keys() & resumed.keys(), "the steps since the last whole save are trained again"
    assert "1" not in resumed
    assert resumed["18"] == pytest.approx(unbroken["18"], abs=1e-4)
    assert unbroken["18"] < unbroken["1"] - 0.5
