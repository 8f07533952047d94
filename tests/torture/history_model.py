"""The rules of restoring and pruning, on plain sets, and an independent view of the disks.

A save is known by its version, which counts the saves in the order in which they were made.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Save:
    step: int
    loss: float
    ancestors: set
    supersedes: set  # its ancestors, and what they or it rolled back
    job: int  # the version of its job's first save
    seen: set  # what its job, or an ancestor's, could see at its start


@dataclass
class Model:
    saves: dict = field(default_factory=dict)
    run: set = field(default_factory=set)  # of the root's jobs or moved in, since it was emptied
    passed_over: set = field(default_factory=set)

    def line(self):
        """The run's last save and its ancestors. The rest is abandoned, or is another run's."""
        return {max(self.run), *self.saves[max(self.run)].ancestors} if self.run else set()

    def jobs(self, version):
        return {self.saves[v].job for v in (version, *self.saves[version].ancestors)}

    def is_unrelated(self, version):
        """Whether it belongs to the root, and has nothing in common with the run's last save."""
        return version in self.run and not self.jobs(version) & self.jobs(max(self.run))

    def may_take(self, version, instead_of, visible):
        """Whether its run is further on than `instead_of`, whose job has never seen it."""
        ends = [v for v in visible if version in {v, *self.saves[v].ancestors}]
        ends = [v for v in ends if v not in self.saves[instead_of].seen]
        return any(self.saves[v].step > self.saves[instead_of].step for v in ends)

    def seen(self, parent, visible):
        return {*visible, *(self.saves[parent].seen if parent else ())}

    def continuing(self, parent, visible, in_tier_only=()):
        """The ancestors and the superseded of the first save after a restore of `parent`."""
        if parent is None:
            return set(), set()
        heads = set(visible) - {old for v in visible for old in self.saves[v].supersedes}
        above = [head for head in heads if parent in {head, *self.saves[head].supersedes}]
        last = above[0] if len(above) == 1 else parent
        supersedes = {last, *self.saves[last].supersedes}
        stale = [
            h for h in heads & {*in_tier_only} if h < parent and self.jobs(h) & self.jobs(parent)
        ]
        for head in sorted(stale)[:-1]:  # a fast tier keeps one abandoned branch
            supersedes |= {head, *self.saves[head].ancestors}
        return {parent, *self.saves[parent].ancestors}, supersedes

    def kept(self, keep, version, found):
        """Which of those `found` in a root must stay when `version` is committed there."""
        own = sorted({version, *self.saves[version].supersedes} & found.keys(), reverse=True)
        good = [v for v in own if found[v] and v not in self.passed_over]
        kept = (found.keys() - set(own)) | set(good[: keep.last])
        kept.update(
            [v for v in good if v in {version, *self.saves[version].ancestors}][: keep.last]
        )
        if keep.every:
            kept |= {v for v in own if self.saves[v].step % keep.every == 0}
        if keep.best:
            kept |= set(sorted(good, key=lambda v: self.saves[v].loss)[: keep.top])
        return kept


def on_disks(*roots):
    """For each version whose manifest one of these folders has, whether they hold it whole."""
    found = {}
    for path in (path for root in roots for path in Path(root).glob("*/anyshard.json")):
        manifest, sizes = json.loads(path.read_bytes()), {}
        for file in manifest["files"]:
            sizes[file["path"]] = file["size"]
            sizes[f"state/{Path(file['path']).stem}.sums.json"] = file["sidecar"]["size"]
        found[int(manifest["metrics"]["version"])] = all(
            any(_size(Path(root, path.parent.name, name)) == size for root in roots)
            for name, size in sizes.items()
        )
    return dict(sorted(found.items()))  # so that a history does not depend on a listing's order


def _size(path):
    return path.stat().st_size if path.exists() else None
