"""Each node's disk wiped in turn, with `replicas=2`, and a resume under another layout."""

import shutil
from pathlib import Path

import anyshard
from support import ranks
from torture import job

PROMISES = ("lost", "mixed")

_BULK = 600_000
# The node of each rank, before and after. A new node's disk is empty, like the wiped one's.
_CLUSTERS = [([0, 1, 2], [0, 1, 2, 3]), ([0, 0, 1, 1], [1, 0, 1]), ([0, 1, 1, 2, 3], [3, 2, 1, 0])]


def _checkpointer(folder, nodes):
    job.quiet()
    root = folder / f"node-{nodes[job.place()[0]]}"
    return anyshard.Checkpointer(root, replicas=2, keep=1, assets=job.ASSETS)


def _save(folder, nodes):
    with _checkpointer(folder, nodes) as checkpoints:
        for version in (1, 2):
            checkpoints.save(version, job.state_of(version, _BULK))


def _resume(folders, nodes):
    broken, state = [], job.state_of(0, _BULK)
    for folder in folders:
        try:
            report = _checkpointer(folder, nodes).restore(job.become(state, 0))
        except anyshard.CheckpointError as error:
            broken.append(("lost", f"{folder.name}: {error}"))
            continue
        if (report.step, state["version"]) != (2, 2) or not job.is_exact(state):
            broken.append(("mixed" if report.step == 2 else "lost", f"{folder.name}: {report}"))
    return broken


def run(clusters=3):
    tally = job.Tally()
    for before, after in _CLUSTERS[:clusters]:
        with job.scratch() as name:
            saved = Path(name) / "saved"
            ranks.run(len(before), _save, saved, before)
            folders = {node: Path(name) / f"without-node-{node}" for node in before}
            for node, folder in folders.items():
                shutil.copytree(saved, folder)
                shutil.rmtree(folder / f"node-{node}")
            for broken in ranks.run(len(after), _resume, list(folders.values()), after):
                tally.broken += broken
            tally.counts["disks wiped"] += len(folders)
    return tally
