"""What a root holds, as one rank sees it on its disk."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from anyshard.engine.commit import folder as folders
from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.lineage import Lineage
from anyshard.format.manifest import MANIFEST, Best, Summary
from anyshard.ranks.watchdog import for_each
from anyshard.storage import FileInfo, Store, locate
from anyshard.storage.base import TEMPORARY, UNKNOWN_SIZE

_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]{0,18})")
_MOST_PASSES = 10


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def step_of(name: str) -> int | None:
    found = _NAME.fullmatch(name)
    return int(found[1]) if found else None


class CheckpointInfo(NamedTuple):
    """One committed checkpoint, as a rank reports it to the others. See `format.manifest`."""

    name: str
    token: str
    sequence: int
    lineage: Lineage
    step: int
    metrics: dict[str, float | None]
    damaged: list[str]
    frozen: str | None
    total: int  # the number of its files and sidecars
    present: bytes  # a bit for each of them: whether it is there, at the right size
    disks: int = 1  # how many have its manifest
    best: Best | None = None
    weights_only: bool = False

    @property
    def key(self) -> tuple[str, str, bool]:
        """Equal for the disks that have the same manifest. Shrinking keeps the token."""
        return self.name, self.token, self.weights_only

    @property
    def whole(self) -> bool:
        """False also if it comes from a `brief` catalog, which does not know."""
        return int.from_bytes(self.present).bit_count() == self.total

    @property
    def can_resume(self) -> bool:
        return self.whole and not self.weights_only

    @property
    def records_lineage(self) -> bool:
        """If not, it counts as a job of its own, which is named by its token."""
        return self.lineage.job != self.token


class FolderInfo(NamedTuple):
    """What one folder on one disk holds.

    The status is "committed" with a readable manifest, "damaged" with an unreadable or lost one,
    "denied" if this user may not look, "foreign" for another tool's checkpoint, and "uncommitted"
    for anything else.
    """

    name: str
    status: Literal["committed", "damaged", "denied", "uncommitted", "foreign"]
    summary: Summary | None = None
    problem: str = ""
    unfinished: bool = False  # a killed save or removal left something behind
    files: dict[str, int] = {}  # noqa: RUF012
    checkpoint: CheckpointInfo | None = None
    stamp: str = ""  # of its manifest
    is_vacant: bool = False  # it has only files that are no checkpoint's, such as an evaluator's

    @property
    def is_leftover(self) -> bool:
        """Whether it is only what a killed save or removal left, and so may be deleted."""
        return self.status == "uncommitted" and self.unfinished


@dataclass
class CatalogCache:
    """What a catalog has seen of a root."""

    folders: dict[str, FolderInfo] = field(default_factory=dict)
    last_save: CheckpointInfo | None = None  # the last that was committed with this cache
    counted: Collection[str] = ()  # the folders that retention then counted among the kept
    unshrinkable: set[str] = field(default_factory=set)  # tokens; one failure is enough


class Catalog:
    """Lists the checkpoints in a root.

    It remembers each folder, so that a save need not look into all that are kept. What it
    remembers may be out of date, so look again at a folder before deleting it or relying on it.
    """

    def __init__(
        self,
        root: Store,
        names: Sequence[str] | None = None,
        cache: CatalogCache | None = None,
        *,
        brief: bool = False,
    ) -> None:
        """`names` are the folders to look at; by default every `checkpoint-<step>`.

        A `brief` one reads manifests, but makes no call for each data file.
        """
        self.root, self.cache = root, cache or CatalogCache()
        self.listing: dict[str, FileInfo] = {}  # the root's, as of the last `names`
        self._names, self._brief = names, brief

    def names(self) -> list[str]:
        self.listing = self.root.list(brief=True)
        if self._names is not None:
            return list(self._names)
        steps = (step_of(name) for name, item in self.listing.items() if item.is_folder)
        return [folder_name(step) for step in sorted(s for s in steps if s is not None)]

    @property
    def found(self) -> list[FolderInfo]:
        """The folders as they were last seen."""
        return sorted(self.cache.folders.values(), key=lambda info: step_of(info.name) or 0)

    @property
    def links(self) -> set[str]:
        """Folders that lead elsewhere, perhaps into another run, and are not ours to delete."""
        return {name for name, item in self.listing.items() if item.is_link and item.is_folder}

    def scan(self) -> list[FolderInfo]:
        """Look at every folder.

        A writer may commit one and prune another between the listing and the looks. A folder is
        then found uncommitted, so the root is listed again for as long as such folders change.
        """
        self.update(list(self.cache.folders))
        before = None
        for _ in range(_MOST_PASSES):
            uncommitted = [info.name for info in self.found if info.status == "uncommitted"]
            if not uncommitted or uncommitted == before:
                break
            before = uncommitted
            self.update(uncommitted)
        return self.found

    def update(self, again: Collection[str] = ()) -> None:
        """List the root. Look at the folders that are new, and `again` at these."""
        names, known, again = self.names(), self.cache.folders, set(again)
        for name in known.keys() - set(names):
            del known[name]
        self._look_at(name for name in names if name in again or name not in known)

    def recheck(self, names: Iterable[str]) -> None:
        """Look again at these folders. If one has changed behind our back, look at all."""
        before = {name: self.cache.folders[name] for name in names if name in self.cache.folders}
        self._look_at(before)
        if any(self.cache.folders[n].checkpoint != info.checkpoint for n, info in before.items()):
            self.scan()

    def forget(self, name: str) -> None:
        """Have the next `update` look at a folder that is about to change."""
        self.cache.folders.pop(name, None)

    def changing(self, name: str, timeout: float) -> AbstractContextManager[None]:
        """Keep saves out of a folder. The root's lock, which the caller holds, already does."""
        return nullcontext()

    def look(self, name: str) -> FolderInfo:
        try:
            info = self._look(name)
        except PermissionError as error:
            problem = f"{printable(locate(self.root, name))} cannot be read: {error.strerror}"
            info = FolderInfo(name, "denied", problem=printable(problem))
        self.cache.folders[name] = info
        return info

    def _look_at(self, names: Iterable[str]) -> None:
        for_each(self.look, names, self.root.readers if self.root.remote else 1)

    def _look(self, name: str) -> FolderInfo:
        folder = self.root.child(name)
        top = folder.list(brief=self._brief)
        files = file_names(folder, top) if self._brief else folders.list_files(folder, top)
        unfinished = folders.has_marker(files)
        if MANIFEST in files:
            known, stamp = self.cache.folders.get(name), top[MANIFEST].stamp
            summary = known.summary if known and stamp and known.stamp == stamp else None
            try:
                summary = summary or folders.read_summary(folder)
            except CorruptCheckpointError as error:
                return FolderInfo(name, "damaged", problem=str(error))
            except FileNotFoundError:  # pruned while we looked
                return FolderInfo(name, "uncommitted", unfinished=True)
            return FolderInfo(
                name,
                "committed",
                summary,
                # A kill may also come while the marker itself is being written.
                unfinished=unfinished or any(path.startswith(TEMPORARY) for path in top),
                files=files,
                checkpoint=_describe(name, summary, {} if self._brief else files),
                stamp=stamp,
            )
        if not unfinished and any(map(folders.token_of, files)):
            if folder.list(brief=True).keys() != top.keys():  # committed or pruned meanwhile
                return self._look(name)
            problem = f"{printable(locate(folder, MANIFEST))} is missing"
            return FolderInfo(name, "damaged", problem=problem)
        others = [n for n in top if not n.startswith(folders.SCRATCH) and not folders.is_litter(n)]
        if not unfinished and folders.is_foreign(folder, top):
            return FolderInfo(name, "foreign")
        is_vacant = bool(others) and not unfinished
        return FolderInfo(name, "uncommitted", unfinished=not is_vacant, is_vacant=is_vacant)


def file_names(folder: Store, top: dict[str, FileInfo]) -> dict[str, int]:
    """`list_files` without the sizes. Beside a manifest, it has only the files in `top`."""
    names = [name for name, item in top.items() if not item.is_folder]
    if MANIFEST not in names and "state" in top:
        below = folder.list("state", brief=True)
        names += [f"state/{name}" for name, item in below.items() if not item.is_folder]
    return dict.fromkeys(names, UNKNOWN_SIZE)


def presence(summary: Summary, files: dict[str, int]) -> bytes:
    return np.packbits([files.get(p) == size for p, size in summary.sizes().items()]).tobytes()


def _describe(name: str, summary: Summary, files: dict[str, int]) -> CheckpointInfo:
    return CheckpointInfo(
        name=name,
        token=summary.token,
        sequence=summary.sequence,
        lineage=summary.lineage or Lineage(summary.token, _clock_of(summary)),
        step=summary.step,
        metrics=summary.metrics,
        damaged=summary.damaged,
        frozen=summary.frozen,
        total=2 * len(summary.files),
        present=presence(summary, files),
        best=summary.best,
        weights_only=summary.weights_only,
    )


def _clock_of(summary: Summary) -> int:
    """For a checkpoint without a lineage. Its time is in whole seconds."""
    seconds = 0
    with suppress(ValueError):
        seconds = max(0, int(datetime.fromisoformat(summary.created).timestamp()))
    return seconds * 10**6 + min(summary.sequence, 10**6 - 1)


def committed_in(found: Iterable[FolderInfo]) -> list[CheckpointInfo]:
    """The committed checkpoints among one disk's folders."""
    return [info.checkpoint for info in found if info.checkpoint is not None]


def merge_disks(reports: Iterable[Sequence[CheckpointInfo]]) -> list[CheckpointInfo]:
    """The checkpoints that the disks hold between them, newest first.

    One is weights only if no disk and no tier still has its whole manifest.
    """
    checkpoints: dict[tuple[str, str, bool], CheckpointInfo] = {}
    for of_disk in reports:
        for info in of_disk:
            if (other := checkpoints.get(info.key)) is not None:
                present = bytes(a | b for a, b in zip(info.present, other.present, strict=False))
                info = info._replace(present=present, disks=other.disks + 1)
            checkpoints[info.key] = info
    for name, token, weights_only in list(checkpoints):
        if not weights_only:
            checkpoints.pop((name, token, True), None)
    known = [info for info in checkpoints.values() if info.records_lineage]
    unknown = [info for info in checkpoints.values() if not info.records_lineage]
    return sorted(
        [*known, *_by_sequence(unknown)],
        key=lambda info: (info.lineage.clock, info.step, info.token),
        reverse=True,
    )


def _by_sequence(checkpoints: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """Link the checkpoints that record no lineage, each to the one before it by sequence.

    Those with a higher step than the last were rolled back or moved in. Nothing tells which, so
    they make a lineage of their own.
    """
    left = sorted(checkpoints, key=lambda info: (info.sequence, info.step, info.token))
    linked = []
    while left:
        last, before = left[-1], dict[str, int]()
        for info in (info for info in left if info.step <= last.step):
            clock = max([info.lineage.clock, *(clock + 1 for clock in before.values())])
            lineage = replace(info.lineage, clock=clock, ancestors=before)
            linked.append(info._replace(lineage=lineage))
            before = {info.token: clock}
        left = [info for info in left if info.step > last.step]
    return linked
