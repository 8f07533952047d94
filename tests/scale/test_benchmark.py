"""benchmarks/scale.py still runs, and its stand-ins still predict real ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "scale.py"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_stand_ins_predict_real_ranks_and_their_counts_meet_the_targets(tmp_path):
    command = [sys.executable, SCRIPT, "--ranks", "16", "--real", "16", "--folder", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=850)
    assert "\nCensus: " in done.stdout, done.stdout + done.stderr  # its last line
    targets, _, rest = done.stdout.partition("All ranks' counts")
    rows = [line for line in targets.splitlines() if line.endswith("| stand-ins |")]
    rows += [line for line in rest.partition("The real planners")[0].splitlines() if "%" in line]
    assert len(rows) > 20
    # A time depends on the load, and so does how often real ranks' threads open a file again.
    steady = [row for row in rows if ", ms |" not in row and not row.startswith("| File calls |")]
    assert [row for row in steady if "MISSED" in row] == []
