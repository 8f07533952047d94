"""What the lab asks of the ranks, and what they answer. Both are files that all hosts see."""

import fcntl
import json
import pickle
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

PATIENCE = 150  # seconds; as a timeout or a deadline, it passes only when something hangs


@contextmanager
def connection_lock(host_name, exclusive=False):
    """A host's ranks share it while gloo's clock runs for a connection. A freeze waits for it."""
    with open(Path.home() / f"{host_name}.connecting", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


@dataclass(frozen=True)
class Run:
    """A training run's checkpoints.

    `storage` is "local" for two replicas on the hosts' disks, "shared" for one folder that passes
    for NFS, and "tiers" for the first as a fast tier before the second.
    """

    name: str
    storage: str = "local"


@dataclass(frozen=True)
class Job:
    """A function of `jobs.py`, which each rank calls in a new process with a new process group.

    Attributes:
        backend: That of the training's group. "fake" needs no gloo, and so stands in for NCCL.
        own_store: Rank 0 hosts the key-value store, as under `srun`. Otherwise `torchrun` does.
        interfaces: `GLOO_SOCKET_IFNAME` by host name. On other hosts it is unset.
    """

    function: str
    arguments: dict
    backend: str = "gloo"
    own_store: bool = False
    interfaces: dict = field(default_factory=dict)


class Order:
    """Jobs that run side by side, and the journal that their ranks and the lab write."""

    def __init__(self, folder, number):
        self.number, self._folder = number, folder / f"order-{number}"

    def place(self, jobs):
        """With no jobs, the workers exit."""
        self._folder.mkdir()
        (self._folder / "journal").touch()
        (self._folder / "draft").write_bytes(pickle.dumps(jobs))
        (self._folder / "draft").rename(self._folder / "jobs")

    def wait_for_jobs(self):
        while not (self._folder / "jobs").exists():
            time.sleep(0.02)
        return pickle.loads((self._folder / "jobs").read_bytes())

    def note(self, event, **details):
        with open(self._folder / "journal", "a") as journal:
            journal.write(json.dumps({"event": event, "at": time.monotonic(), **details}) + "\n")

    def notes(self, event):
        *lines, _unfinished = (self._folder / "journal").read_text().split("\n")
        notes = [SimpleNamespace(**json.loads(line)) for line in lines]
        return [note for note in notes if note.event == event]

    def announce(self, event):
        (self._folder / event).touch()

    def wait_for(self, event):
        while not (self._folder / event).exists():
            time.sleep(0.005)

    def log(self, job, rank):
        return self._folder / f"job-{job}-rank-{rank}.log"

    def logs(self, job="*"):
        texts = {path.stem: path.read_text() for path in self._folder.glob(f"job-{job}-*.log")}
        return "".join(f"\n{name}:\n{text}" for name, text in sorted(texts.items()) if text)
