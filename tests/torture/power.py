"""A power cut after every file operation of real ranks.

The model is POSIX at its least: a file's contents are safe once the file is synced, and a name,
or its removal, once its folder is. Of the rest, any part may have reached the disk.
"""

import fcntl
import itertools
import os
import pickle
import random
import re
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import xxhash

import anyshard
from support import faults, ranks
from torture import job

PROMISES = ("lost", "mixed", "stuck")

_BULK = 140_000  # elements: enough that a rank's file is written with direct I/O
_STEPS = [1, 1, 2, 3, 2, 4]  # first save, replace, add, prune, roll back, prune again


class _Recorder:
    """Lets one operation of any rank go at a time, and notes the whole tree around each."""

    def __init__(self, folder, syncs):
        self._folder, self._syncs, self._threads = folder, syncs, threading.Lock()

    @contextmanager
    def _journal(self):
        with self._threads, open(self._folder / "journal", "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield lambda *event: pickle.dump(event, file)

    def note(self, *event):
        with self._journal() as note:
            note(*event)

    def __call__(self, name, path, proceed):
        if name not in faults.CHANGES:
            return proceed()
        with self._journal() as note:
            note("tree", self._tree())
            result = proceed()
            note("tree", self._tree())
            if name == "fsync" and re.search(self._syncs, path):
                note("synced", os.stat(path).st_ino)
            note("cut", f"{name} {os.path.relpath(path, self._folder)}")
        return result

    def _tree(self):
        """By inode: a folder's names, or the hash of a file's contents. The top comes first."""
        tree, paths = {}, [self._folder / "disk"]
        for path in paths:
            if path.is_dir():  # listed once, since a rank's probe may appear at any moment
                entries = list(os.scandir(path))
                tree[path.stat().st_ino] = {entry.name: entry.inode() for entry in entries}
                paths += map(Path, entries)
                continue
            # Closing any descriptor of the lock file would release the lock.
            data = path.read_bytes() if path.stat().st_size else b""
            tree[path.stat().st_ino] = key = xxhash.xxh3_64_hexdigest(data)
            if not (blob := self._folder / "blobs" / key).exists():
                blob.write_bytes(data)
        return tree


def _work(folder, steps, keep, syncs):
    job.quiet()
    recorder, root = _Recorder(folder, syncs), folder / "disk" / "runs" / "root"
    checkpoints = anyshard.Checkpointer(root, keep=keep, assets=job.ASSETS)
    with faults.intercept(folder / "disk", recorder), checkpoints:
        for version, step in enumerate(steps, 1):
            recorder.note("begun", version)
            checkpoints.save(step, job.state_of(version, _BULK)).result()
            recorder.note("durable", version)
            recorder.note("cut", f"the save of version {version}")


class _Disk:
    """What is in memory and what is safe. Nodes have numbers of our own, as inodes are reused."""

    def __init__(self):
        self._nodes, self._numbers = {}, itertools.count()
        self._live, self._safe = {}, {}

    def see(self, tree):
        old = self._nodes
        self._nodes = {inode: old[inode] if inode in old else next(self._numbers) for inode in tree}
        for inode, content in tree.items():
            if isinstance(content, dict):
                content = {name: self._nodes[child] for name, child in content.items()}
            self._live[self._nodes[inode]] = content

    def sync(self, inode):
        self._safe[self._nodes[inode]] = self._live[self._nodes[inode]]

    def after_cut(self, name_survives, data_survives, node=0, path=""):
        """Each path with None for a folder, or a blob and the share of it that was written."""
        live, safe = self._live[node], self._safe.get(node)
        if not isinstance(live, dict):
            share = 1 if live == safe else data_survives()
            yield path, (live, share) if share or safe is None else (safe, 1)
            return
        yield path, None
        safe = safe or {}
        for name in sorted({*live, *safe}):
            child = (live if name_survives() else safe).get(name)
            if child is not None:
                yield from self.after_cut(name_survives, data_survives, child, f"{path}/{name}")


def _events(folder):
    with open(folder / "journal", "rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def _check(outcome, blobs, place, durable, begun):
    for path, content in outcome:
        if content is None:
            os.mkdir(f"{place}{path}")
        else:
            data = (blobs / content[0]).read_bytes()
            Path(f"{place}{path}").write_bytes(data[: int(len(data) * content[1])])
    root = place / "runs" / "root"
    broken = job.audit(root, durable, begun, _BULK)
    try:
        step = _STEPS[begun - 1]
        anyshard.save(root / f"checkpoint-{step}", job.state_of(0), assets=job.ASSETS)
    except anyshard.CheckpointError as error:
        broken.append(("stuck", f"the step cannot be saved again: {error}"))
    shutil.rmtree(place)
    return broken


def run(seed, saves=6, keep=2, shuffles=4, syncs=""):
    """At each cut: all that was not synced is lost; or only data is; or `shuffles` random parts.

    The disk honours only the syncs of paths that match `syncs`.
    """
    job.quiet()
    tally, rng, disk, tried = job.Tally(), random.Random(seed), _Disk(), set()
    fates = [(lambda: False, lambda: 0), (lambda: True, lambda: 0)]
    fates += [(lambda: rng.random() < 0.5, lambda: rng.choice([0, 0.5, 1]))] * shuffles
    reached = {"begun": 0, "durable": 0}
    with job.scratch() as name:
        folder = Path(name).resolve()
        (folder / "disk").mkdir()
        (folder / "blobs").mkdir()
        ranks.run(2, _work, folder, _STEPS[:saves], keep, syncs)
        for kind, detail in _events(folder):
            if kind == "tree":
                disk.see(detail)
            elif kind == "synced":
                disk.sync(detail)
            elif kind in reached:
                reached[kind] = max(reached[kind], detail)
            else:
                tally.counts["cuts"] += 1
                for outcome in (tuple(disk.after_cut(*fate)) for fate in fates):
                    if (outcome, reached["durable"]) not in tried:
                        tried.add((outcome, reached["durable"]))
                        found = _check(outcome, folder / "blobs", folder / "after", **reached)
                        tally.broken += [(k, f"after {detail}: {why}") for k, why in found]
    tally.counts["distinct disks loaded"] = len(tried)
    return tally
