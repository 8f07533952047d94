"""Signals as launchers and schedulers send them. It imports no framework."""

import os
import subprocess
import time
from pathlib import Path


def signal_my_group(number):
    """Signal this process, which must lead its group, and all that it has started.

    The sender is another process, since a loader's workers treat their parent's signal specially.
    """
    assert os.getpgid(0) == os.getpid()
    command = f"kill -{int(number)} -{os.getpid()}"
    subprocess.run(["sh", "-c", command], start_new_session=True, check=True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition, deadline=120):
    end = time.monotonic() + deadline
    while not condition():
        assert time.monotonic() < end, f"still waiting after {deadline} s"
        time.sleep(0.01)


def wait_for_the_end_of(pids):
    wait_until(lambda: not any(map(is_running, pids)))
