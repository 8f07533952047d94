"""A real `torchrun` job with loader workers, stopped as Kubernetes and as SLURM would stop it."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

import anyshard
from support.ports import reserved
from support.signalling import wait_for_the_end_of, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

JOB = Path(__file__).with_name("signalled_job.py")


@contextmanager
def torchrun(folder, method):
    """Yields the launcher's process, and a list for those that the test finds below it."""
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options += ["--shutdown-timeout=500", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
    with reserved(1) as [port], (folder / "log").open("w") as log:
        command = ["-m", "torch.distributed.run", *options, f"--master-port={port}"]
        launcher = psutil.Popen(
            [sys.executable, *command, JOB, folder, method], stdout=log, stderr=subprocess.STDOUT
        )
        below = []
        try:
            yield launcher, below
        finally:
            with suppress(psutil.NoSuchProcess):
                below += launcher.children(recursive=True)
            send([*below, launcher], signal.SIGKILL)
            launcher.wait()
            print((folder / "log").read_text())


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def times_passed_on(folder):
    """`torchrun` says so before it signals a rank's group, and goes from rank to rank."""
    return (folder / "log").read_text().count("closing signal") // 2


@pytest.mark.parametrize(
    ("method", "number", "to_all"),
    [
        ("fork", signal.SIGTERM, False),
        ("spawn", signal.SIGTERM, True),
        ("forkserver", signal.SIGUSR1, True),
    ],
)
def test_a_signal_in_a_step_and_another_in_its_save(method, number, to_all, tmp_path):
    with torchrun(tmp_path, method) as (launcher, below):
        for times, place in enumerate(("step", "save"), 1):
            wait_until(lambda place=place: len(list(tmp_path.glob(f"{place}-?"))) == 2, 300)
            below += launcher.children(recursive=True)
            send([launcher, *set(below)] if to_all else [launcher], number)
            wait_until(lambda times=times: times_passed_on(tmp_path) >= times)
            (tmp_path / f"{place}-over").touch()
        launcher.wait(200)
        wait_for_the_end_of([process.pid for process in below])
    log = (tmp_path / "log").read_text()
    assert "a signal asked the job to stop" in log
    assert "DataLoader worker" not in log and "forcefully" not in log

    sampler = anyshard.Sampler(24, batch_size=1)
    state = {"data": sampler, "counts": torch.zeros(24), "steps": torch.zeros(1)}
    with anyshard.Checkpointer(tmp_path / "run") as checkpoints:
        assert checkpoints.restore(state).step == state["steps"].item() == 8
    assert sampler.epoch == 1
    rest = [index for (index,) in sampler.batches()]
    assert len(rest) == 2 * 24 - 8 * 4
    assert state["counts"].tolist() == [1 if index in rest else 2 for index in range(24)]
