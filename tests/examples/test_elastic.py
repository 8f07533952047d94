"""The elastic example under a real torchrun."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import anyshard
from support.oracle import assert_same
from support.ports import reserved
from support.scripts import run_example

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic.py"


@contextmanager
def torchrun(root, steps):
    options = ["--nproc-per-node=2", "--max-restarts=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options]
    script = [EXAMPLE, root, f"--steps={steps}"]
    with (
        reserved(1) as [port],
        subprocess.Popen(
            [*command, f"--master-port={port}", *script], stdout=subprocess.PIPE, text=True
        ) as agent,
    ):
        try:
            yield agent
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(agent.pid).children(recursive=True):
                    process.kill()
            agent.kill()


def started(agent):
    """A worker's process id, and the step that both resumed from."""
    found = [re.search(r"process (\d+).* step (\d+)", agent.stdout.readline()) for _ in range(2)]
    assert found[0][2] == found[1][2]
    return int(found[1][1]), int(found[1][2])


def saved_beyond(root, step):
    while max(anyshard.Checkpointer(root).steps(), default=0) <= step:
        time.sleep(0.02)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_kill_and_two_signals_change_nothing(tmp_path):
    root = tmp_path / "broken"
    with torchrun(root, 100_000) as agent:
        worker, _ = started(agent)
        saved_beyond(root, 0)
        os.kill(worker, signal.SIGKILL)
        worker, step = started(agent)
        assert step >= 50
        saved_beyond(root, step)
        os.kill(worker, signal.SIGUSR1)
        assert agent.wait(120) == 0
    with torchrun(root, 100_000) as agent:
        saved_beyond(root, started(agent)[1])
        before = anyshard.Checkpointer(root).steps()[-1]
        agent.terminate()
        agent.wait(120)
    last = anyshard.Checkpointer(root).steps()[-1]
    assert last > before
    for place in (root, tmp_path / "unbroken"):
        run_example(2, "elastic", place, f"--steps={last // 50 * 50 + 50}")
    assert_same(dict(anyshard.open(root)), dict(anyshard.open(tmp_path / "unbroken")))
