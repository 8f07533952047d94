"""What a root holds, as one rank sees it and as all ranks do together."""

import re
import socket
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import msgpack

from anyshard.engine.commit import folder as folders
from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.manifest import MANIFEST, Summary
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.storage import Store, locate

_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]{0,18})")


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def step_of(name: str) -> int | None:
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


class FolderInfo(NamedTuple):
    """What one folder on one disk holds.

    The status is "committed" with a readable manifest, "damaged" with an unreadable or lost one,
    "foreign" for another tool's checkpoint, and "uncommitted" for anything else.
    """

    name: str
    status: Literal["committed", "damaged", "uncommitted", "foreign"]
    summary: Summary | None = None
    problem: str = ""
    unfinished: bool = False  # a killed save or removal left something behind
    files: dict[str, int] = {}  # noqa: RUF012

    @property
    def is_leftover(self) -> bool:
        """Whether it is only what a killed save or removal left, and so may be deleted."""
        return self.status == "uncommitted" and self.unfinished


class CheckpointInfo(NamedTuple):
    """One committed checkpoint, as a rank reports it to the others. See `format.manifest`."""

    name: str
    token: str
    sequence: int
    step: int
    metrics: dict[str, float | None]
    damaged: list[str]
    frozen: str | None
    total: int  # the number of its files and sidecars
    present: bytes  # a bit for each of them: whether it is there, at the right size

    @property
    def whole(self) -> bool:
        return int(np.unpackbits(np.frombuffer(self.present, np.uint8)).sum()) == self.total


def presence(summary: Summary, files: dict[str, int]) -> bytes:
    return np.packbits([files.get(p) == size for p, size in summary.sizes().items()]).tobytes()


class Catalog:
    """Lists the checkpoints in a root. A manifest is read again only if its file has changed."""

    def __init__(self, root: Store, names: Sequence[str] | None = None) -> None:
        """`names` are the folders to look at; by default every `checkpoint-<step>`."""
        self.root = root
        self._names = names
        self._known: dict[str, tuple[str, Summary]] = {}

    def names(self) -> list[str]:
        if self._names is not None:
            return list(self._names)
        found = [n for n, item in self.root.list().items() if item.is_folder]
        return sorted((n for n in found if step_of(n) is not None), key=lambda n: step_of(n) or 0)

    def scan(self) -> list[FolderInfo]:
        found = [self.look(name) for name in self.names()]
        self._known = {f.name: self._known[f.name] for f in found if f.summary is not None}
        return found

    def look(self, name: str) -> FolderInfo:
        folder = self.root.child(name)
        top = folder.list()
        files = folders.list_files(folder, top)
        unfinished = folders.has_marker(files)
        if MANIFEST in files:
            try:
                stamp = top[MANIFEST].stamp
                if not stamp or self._known.get(name, ("",))[0] != stamp:
                    self._known[name] = stamp, folders.read_summary(folder)
                return FolderInfo(name, "committed", self._known[name][1], "", unfinished, files)
            except CorruptCheckpointError as error:
                return FolderInfo(name, "damaged", problem=str(error))
            except FileNotFoundError:  # pruned while we looked
                return FolderInfo(name, "uncommitted", unfinished=True)
        if not unfinished and any(map(folders.token_of, files)):
            if folder.list().keys() != top.keys():  # committed or pruned while we looked
                return self.look(name)
            problem = f"{printable(locate(folder, MANIFEST))} is missing"
            return FolderInfo(name, "damaged", problem=problem)
        others = [n for n in top if not n.startswith(folders.SCRATCH)]
        suspicious = (folder.list(n) or folders.looks_like_checkpoint(n) for n in others)
        if not unfinished and any(suspicious):
            return FolderInfo(name, "foreign")
        return FolderInfo(name, "uncommitted", unfinished=unfinished or not others)

    def fingerprint(self) -> str:
        """Equal on ranks that see the same folders, without reading any of them."""
        listing = sorted(self.root.list().items())
        return digest(msgpack.encode((socket.gethostname(), self.root.location, listing)))


def committed_in(found: Sequence[FolderInfo]) -> list[CheckpointInfo]:
    """The committed checkpoints among one disk's folders."""
    return [
        CheckpointInfo(
            name=info.name,
            token=summary.token,
            sequence=summary.sequence,
            step=summary.step,
            metrics=summary.metrics,
            damaged=summary.damaged,
            frozen=summary.frozen,
            total=2 * len(summary.files),
            present=presence(summary, info.files),
        )
        for info in found
        if (summary := info.summary) is not None
    ]


def merge_disks(reports: Sequence[Sequence[CheckpointInfo]]) -> list[CheckpointInfo]:
    """The checkpoints that the disks hold between them, newest first."""
    checkpoints: dict[tuple[str, str], CheckpointInfo] = {}
    for info in (info for of_disk in reports for info in of_disk):
        other = checkpoints.get((info.name, info.token), info)
        present = bytes(a | b for a, b in zip(info.present, other.present, strict=False))
        checkpoints[info.name, info.token] = info._replace(present=present)
    return sorted(checkpoints.values(), key=lambda s: (s.sequence, s.step, s.token), reverse=True)


class Survey(NamedTuple):
    """What all ranks together find in a run's roots."""

    checkpoints: list[CheckpointInfo]  # newest first
    unreadable: dict[str, str]  # folders whose manifest no rank can read, and why
    foreign: list[str]  # what other tools left in the root


def survey(team: Team, catalogs: Sequence[Catalog]) -> Survey:
    """Collective: what is in the roots. One rank looks for each distinct view of them."""

    def look() -> Survey:
        scans = [catalog.scan() for catalog in catalogs]
        damaged = {f.name: f.problem for scan in scans for f in scan if f.status == "damaged"}
        foreign = [f.name for scan in scans for f in scan if f.status == "foreign"]
        for catalog, scan in zip(catalogs, scans, strict=True):
            if not any(f.summary for f in scan):
                foreign += _foreign_checkpoints(catalog.root)
        return Survey(merge_disks([committed_in(scan) for scan in scans]), damaged, foreign)

    activity = f"listing {catalogs[0].root.location}"
    key = team.call(lambda: " ".join(catalog.fingerprint() for catalog in catalogs), activity)
    views = team.all_gather_unique([key], lambda _: team.call(look, activity), Survey).values()
    checkpoints = merge_disks([view.checkpoints for view in views])
    readable = {info.name for info in checkpoints}
    damaged = {n: why for view in views for n, why in view.unreadable.items() if n not in readable}
    return Survey(checkpoints, damaged, sorted({name for view in views for name in view.foreign}))


def _foreign_checkpoints(root: Store, depth: int = 2) -> list[str]:
    """Checkpoints under names other than ours."""
    found = []
    for name, item in root.list().items():
        if not item.is_folder:
            if name == MANIFEST or folders.looks_like_checkpoint(name):
                found.append(name)
        elif depth and step_of(name) is None and not name.startswith("."):
            inside = _foreign_checkpoints(root.child(name), depth - 1)
            found += [f"{name}/{first}" for first in inside[:1]]
    return found
