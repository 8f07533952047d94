"""Random histories of a run, each restore and save checked against a model of the rules.

Jobs roll back, change hosts, and meet stale or full fast tiers, a missing mount, and files that
come out short with no error. Between jobs, folders are moved in or damaged, and disks are wiped.
Ranks are threads, and a host is a folder.
"""

import errno
import os
import random
import shutil
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import anyshard
from anyshard.state import registry
from anyshard.storage.local import LocalStore
from support.inprocess import Hub, InProcessCommunicator
from torture import job
from torture.history_model import Model, Save, on_disks

PROMISES = ("lost", "abandoned", "hoarded", "failed")

_EVENTS = 10
_TIMEOUT = 120
_REFUSED = "refused"


class Broken(Exception):
    """A promise, and how it broke."""


class Ranks:
    """A job's Checkpointers, one for each rank, and a way to call them all at once."""

    def __init__(self, roots, tiers, **options):
        self.roots, self.tiers = roots, [tier.root for tier in tiers if tier]
        self.hubs, self.teams = defaultdict(Hub), [0] * len(roots)
        self.thread = threading.local()
        self.checkpointers = [
            anyshard.Checkpointer(root, fast=tier, timeout=_TIMEOUT, **options)
            for root, tier in zip(roots, tiers, strict=True)
        ]

    def _communicator(self, group):
        rank = self.thread.rank
        self.teams[rank] += 1
        return InProcessCommunicator(self.hubs[self.teams[rank]], rank, len(self.roots))

    def call(self, function):
        """What `function(checkpointer, rank)` gives on rank 0, or _REFUSED if all ranks raise."""

        def main(rank):
            self.thread.rank = rank
            try:
                return function(self.checkpointers[rank], rank)
            except anyshard.CheckpointError as error:
                self.error = error
                return _REFUSED

        ranks = range(len(self.roots))
        with (
            mock.patch.object(registry, "communicator", self._communicator),
            ThreadPoolExecutor(len(ranks)) as pool,
        ):
            first, *others = pool.map(main, ranks)
        assert all(other == first for other in others)
        return first

    def state(self, version, rank):
        size = len(self.roots)
        part = np.array_split(np.arange(1200.0) + version, size)[rank]
        piece = anyshard.Piece(part, shape=(1200,), offset=(1200 // size * rank,))
        return {"version": version, "x": piece}

    def restore(self, step=None):
        """The version that is loaded: None on a fresh run, or _REFUSED."""

        def restore(checkpointer, rank):
            state = self.state(0, rank)
            if checkpointer.restore(state, step=step).path is None:
                return None
            expected = self.state(state["version"], rank)
            assert np.array_equal(state["x"].tensor, expected["x"].tensor)
            return state["version"]

        return self.call(restore)

    def save(self, version, save):
        def call(checkpointer, rank):
            metrics = {"loss": save.loss, "version": version}
            checkpointer.save(save.step, self.state(version, rank), metrics=metrics)
            checkpointer.wait()

        return self.call(call) != _REFUSED


@contextmanager
def failing_writes(places, short):
    """Data files in these folders come out short, or else find the disk full."""
    create = LocalStore.create

    def faulty(store, path, size):
        full = os.path.join(store.location, path)
        if not any(full.startswith(f"{place}/") for place in places):
            return create(store, path, size)
        if not short:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), full)
        writer = create(store, path, size)
        finish = writer.finish
        writer.finish = lambda: (finish(), os.truncate(full, size - 1))
        return writer

    with mock.patch.object(LocalStore, "create", faulty):
        yield


class History:
    def __init__(self, folder, seed, counts):
        self.folder, self.root, self.counts = folder, folder / "root", counts
        self.random = rng = random.Random(seed)
        self.model, self.log, self.waiting = Model(), [], []
        self.keep = anyshard.Keep(
            last=rng.randint(1, 3), every=rng.choice([None, 5]), best=rng.choice([None, "loss"])
        )
        self.tier = rng.choice(
            [None, {"durable_every": rng.randint(1, 4), "keep": anyshard.Keep(last=2)}]
        )
        self.most_ranks, self.hosts = rng.choice([1, 1, 2]), [0]

    def note(self, event, *details):
        self.counts[event] += 1
        self.log.append(" ".join(map(str, (event, *details))))

    def play(self):
        events = {self.run_job: 8, self.run_elsewhere: 1.5, self.move_in: 2, self.damage: 1}
        events |= {self.wipe_host: 0.5, self.empty_root: 0.5}
        for event in self.random.choices(list(events), list(events.values()), k=_EVENTS):
            event()
        self.run_job()

    def start(self):
        rng = self.random
        if rng.random() < 0.4:
            self.hosts = rng.sample(range(3), rng.randint(1, self.most_ranks))
            self.note("changes of hosts", self.hosts)
        hosts = [self.folder / f"host-{host}" for host in self.hosts]
        roots = [self.root] * len(hosts)
        if len(hosts) == 2 and rng.random() < 0.25:
            roots[1] = hosts[1] / "unmounted"
            self.note("missing mounts")
        for host, root in zip(hosts, roots, strict=True):  # a real host has the same path
            if self.tier and (owner := host / "tier/.anyshard-tier").exists():
                owner.write_bytes(os.fsencode(root))
        tiers = [self.tier and anyshard.FastTier(host / "tier", **self.tier) for host in hosts]
        options = rng.choice([{}, {}, {"memory": 0}, {"compress": "lossless"}])
        return Ranks(roots, tiers, keep=self.keep, **options)

    def run_job(self):
        ranks, model, rng = self.start(), self.model, self.random
        visible = on_disks(*ranks.roots, *ranks.tiers)
        in_tier_only = visible.keys() - on_disks(*ranks.roots).keys()
        parent = self.check_restore(ranks, visible)
        steps = [model.saves[v].step for v in visible]
        choices = [v for v in visible if visible[v] and steps.count(model.saves[v].step) == 1]
        if choices and (parent == _REFUSED or rng.random() < 0.3):
            parent = rng.choice(choices)
            self.note("roll-backs", parent)
            if ranks.restore(model.saves[parent].step) != parent:
                raise Broken("lost", f"version {parent} was asked for, and is whole")
        if parent != _REFUSED:
            ancestors, supersedes = model.continuing(parent, visible, in_tier_only)
            first, seen = len(model.saves) + 1, model.seen(parent, visible)
            step = model.saves[parent].step if parent else 0
            for _ in range(rng.randint(1, 4)):
                step += rng.randint(1, 3)
                version = len(model.saves) + 1
                model.saves[version] = Save(step, rng.random(), ancestors, supersedes, first, seen)
                if self.tier and version == first:  # the root hears of the job even if that fails
                    model.run.add(version)
                if self.check_save(ranks, version):
                    model.run.add(version)
                    ancestors, supersedes = ancestors | {version}, supersedes | {version}
        ranks.call(lambda checkpointer, _: checkpointer.close())

    def check_restore(self, ranks, visible):
        model, got = self.model, ranks.restore()
        line = model.line()
        expected = max((v for v in line if visible.get(v)), default=None)
        self.note("restores", got, "of", visible)
        self.counts["stale tiers"] += bool(on_disks(*ranks.tiers).keys() - line)
        if got not in (None, _REFUSED) and got not in line:
            is_free = expected is None or model.may_take(got, expected, visible)
            if not (model.is_unrelated(got) and is_free):
                raise Broken("abandoned", f"version {got} was resumed, and not {expected}")
        elif expected is not None and got != expected:
            raise Broken("lost", f"version {expected} is whole, but the restore gave {got}")
        elif got is None and on_disks(*ranks.roots):
            raise Broken("lost", "a root with checkpoints was taken for a fresh run")
        if got in line:
            model.passed_over |= {v for v in line & visible.keys() if v > got}
        return got

    def check_save(self, ranks, version):
        """Whether it was committed."""
        model, rng = self.model, self.random
        places = [(self.keep, ranks.roots)]
        if self.tier:
            places.append((self.tier["keep"], ranks.tiers))
        before = [on_disks(*disks) for _, disks in places]
        split = len(set(ranks.roots)) > 1
        alone = {v for root in ranks.roots for v, whole in on_disks(root).items() if whole}
        faults = {
            "saves": [],
            "short files": [*ranks.roots, *ranks.tiers],
            "bad tiers": ranks.tiers,
        }
        (fault,) = rng.choices(list(faults), [10, 1, bool(self.tier)])
        self.note(fault, version, "step", model.saves[version].step)
        with failing_writes(faults[fault], short=fault == "short files" or rng.random() < 0.5):
            succeeded = ranks.save(version, model.saves[version])
        after = [on_disks(*disks) for _, disks in places]
        same_step = {v for v in model.saves if model.saves[v].step == model.saves[version].step}
        if succeeded == (fault == "short files") and not (split and alone & same_step):
            raise Broken("failed", "a short file passed" if succeeded else str(ranks.error))
        if succeeded and not any(found.get(version) for found in after):
            raise Broken("lost", f"the save of version {version} succeeded, and it is not whole")
        for (keep, disks), was, now in zip(places, before, after, strict=True):
            kept = set(was)
            if version in now:
                was = {v: whole for v, whole in was.items() if v not in same_step}
                kept = model.kept(keep, version, was | {version: True})
                kept |= alone & was.keys() if split and disks is ranks.roots else set()
            if lost := [v for v in kept if was.get(v) and not now.get(v)]:
                raise Broken("lost", f"versions {lost} were pruned from {disks[0].name}: {keep}")
            # A folder stays on all disks or on none, and one that is not whole may stay a while.
            steps = {model.saves[v].step for v in now if v in kept or not now[v]}
            extra = [v for v in now.keys() - model.passed_over if model.saves[v].step not in steps]
            if extra := [v for v in extra if now[v]]:
                raise Broken("hoarded", f"versions {extra} are still in {disks[0].name}: {keep}")
        return any(version in found for found in after)

    def run_elsewhere(self):
        """A job in another root, afresh or from a copy of one of ours."""
        model, rng = self.model, self.random
        away = self.folder / f"away-{len(self.log)}"
        whole = [v for v, is_whole in on_disks(self.root).items() if is_whole]
        parent = rng.choice([None, *whole])
        step = model.saves[parent].step if parent else rng.randint(0, 30)
        if parent:
            shutil.copytree(self.root / f"checkpoint-{step}", away / f"checkpoint-{step}")
        ranks = Ranks([away], [None])
        assert ranks.restore() == parent
        ancestors, supersedes = model.continuing(parent, on_disks(away))
        version, step = len(model.saves) + 1, step + rng.randint(1, 20)
        seen = model.seen(parent, ())
        model.saves[version] = Save(step, rng.random(), ancestors, supersedes, version, seen)
        assert ranks.save(version, model.saves[version])
        self.waiting.append((version, away / f"checkpoint-{step}"))
        self.note("runs elsewhere", version, "step", step, "from", parent)
        if rng.random() < 0.6:
            self.move_in()

    def move_in(self):
        if self.waiting and not (self.root / self.waiting[-1][1].name).exists():
            version, path = self.waiting.pop()
            self.root.mkdir(exist_ok=True)
            shutil.move(path, self.root)
            self.model.run.add(version)
            self.note("folders moved in", version)

    def damage(self):
        files = sorted(self.folder.glob("[rh]*/**/*.safetensors"))
        if files:
            os.truncate(path := self.random.choice(files), 100)
            self.note("files damaged", path.relative_to(self.folder))

    def wipe_host(self):
        host = self.random.randrange(3)
        shutil.rmtree(self.folder / f"host-{host}", ignore_errors=True)
        self.note("hosts wiped", host)

    def empty_root(self):
        """As `rm -rf root`, or as `rm -rf root/*`, which spares the hidden files."""
        spare_hidden = self.random.random() < 0.5
        for path in list(self.root.glob("[!.]*")) if spare_hidden else [self.root]:
            if path.is_file():
                path.unlink()
            shutil.rmtree(path, ignore_errors=True)
        for path in self.folder.glob("host-*/unmounted"):
            shutil.rmtree(path)
        self.model.run.clear()
        self.waiting.clear()
        self.note("roots emptied", spare_hidden)


def run(count, seed=0):
    tally = job.Tally()
    job.quiet()
    for number in range(count):
        with job.scratch() as name:
            history = History(Path(os.path.realpath(name)), f"{seed} {number}", tally.counts)
            try:
                history.play()
            except Broken as broken:
                kind, why = broken.args
                story = "\n    ".join(history.log)
                tally.broken.append((kind, f"in history {number}, {why}, after\n    {story}"))
        tally.counts["histories"] += 1
    return tally
