"""A process exits cleanly although a failed call has left a worker inside gloo."""

import subprocess
import sys

import pytest

SCRIPT = """
import contextlib, sys, threading, time
from anyshard.frameworks.torch.transport import GlooTransport

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(2)  # the worker's second ends meanwhile, unless the exit has waited for it

def swap(mine):
    inside.set()
    time.sleep(1)
    raise ConnectionError("the peer is lost")

def work():
    with contextlib.suppress(Exception):
        GlooTransport(0, "127.0.0.1").connect(1, swap, 60)

inside, sys.modules["slow_exit"] = threading.Event(), SlowExit()
threading.Thread(target=work, daemon=True).start()
inside.wait()
"""


@pytest.mark.slow
def test_a_worker_that_leaves_gloo_late_does_not_abort_the_process():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr.decode()
