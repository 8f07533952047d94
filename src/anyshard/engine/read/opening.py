"""How ranks find a checkpoint's manifest and files. One rank looks on each disk."""

import errno
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from anyshard.engine.commit.catalog import presence
from anyshard.engine.commit.disks import MOST_SPLITS, Disks, find_disks, split_disks
from anyshard.engine.commit.folder import list_files
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.messages import tree_broadcast
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.removal import is_same, raise_if_removed, removed
from anyshard.engine.read.shapes import check_shapes
from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.manifest import MANIFEST, Manifest, decode_manifest
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.storage import Store, locate, read_metadata

_ROUND_BYTES = 32 << 20  # a manifest goes over the transport if its copies for all ranks are more

_Disk = tuple[int, int]  # a folder's position among the caller's, and the rank that looks into it


def open_checkpoint(
    team: Team, folders: Sequence[Store], token: str | None = None, disks: Disks | None = None
) -> NativeSource:
    """Collective: a checkpoint, put together from this rank's `folders` and the other ranks'.

    Without a token it is the newest save that any of them has a manifest for. The caller has seen
    a manifest there, so if there is none now, the checkpoint has been removed. Given the `disks`
    of the folders, or of their roots, it takes one round as a rule.
    """
    disks = disks or find_disks(team, folders)
    source = _open(team, folders, token, disks)
    for _ in range(MOST_SPLITS):
        if not source.absent:
            break
        sizes = source.manifest.sizes()
        finer = split_disks(team, folders, disks, {path: sizes[path] for path in source.absent})
        if finer == disks:
            break
        disks, source = finer, _open(team, folders, token, finer)
    if source.absent:
        raise_if_removed(team, source.path, source.is_gone)
    return source


def _open(team: Team, folders: Sequence[Store], token: str | None, disks: Disks) -> NativeSource:
    where = locate(folders[0], MANIFEST)
    mine = disks.led_by(team.rank)
    scans = team.call(
        lambda: [_scan(folders[number], (number, team.rank), token) for number in mine],
        f"reading {printable(where)}",
    )
    reports = [scan.report(team.size) for scan in scans]
    found = team.all_reduce(reports, list[_Report], partial(_choose, folders[0]), _Choice)
    manifest = _get_manifest(team, found, scans, where)
    check_shapes(manifest, where)
    places = found.places
    if places is None:  # some disk has files, and only now the manifest that names them
        bitmaps = [(scan.disk, presence(manifest, scan.files)) for scan in scans]
        places = team.all_reduce(bitmaps, list[tuple[_Disk, bytes]], _merge_bitmaps, _Places)
    fetcher, absent = _make_fetcher(team.rank, folders, disks, manifest, found, places)
    committed_in = [s.folder for s in scans if s.manifest and is_same(s.manifest, manifest)]
    return NativeSource(manifest, fetcher, absent, committed_in)


class _Report(NamedTuple):
    """What a leader tells rank 0 of one folder."""

    disk: _Disk
    save: tuple[int, str, bool, str] | None  # see `_FolderScan.save`
    data: bytes | None  # the manifest, unless it is large
    present: bytes  # as `CheckpointInfo.present`
    has_files: bool
    has_manifest: bool  # readable or not, and of any save
    remote: bool
    problem: str  # why the manifest could not be read


class _Places(NamedTuple):
    """Which disks have which files. Its size does not grow with disks times files."""

    groups: list[list[_Disk]]
    of_file: list[int]  # the group of each path of `Manifest.sizes`, and padding


class _Choice(NamedTuple):
    """What rank 0 tells all ranks."""

    digest: str  # of the manifest
    data: bytes | None  # if None, `sender` is about to send it
    sender: int
    places: _Places | None
    with_manifest: set[_Disk]
    remote: set[_Disk]


@dataclass
class _FolderScan:
    """What a leader sees in one folder."""

    folder: Store
    disk: _Disk
    remote: bool
    files: dict[str, int] = field(default_factory=dict)
    manifest: Manifest | None = None  # unless it is another save's than the one that is wanted
    data: bytes = b""
    problem: str = ""

    def report(self, ranks: int) -> _Report:
        manifest = self.manifest
        return _Report(
            disk=self.disk,
            save=self.save,
            data=self.data if manifest and len(self.data) * ranks <= _ROUND_BYTES else None,
            present=b"" if manifest is None else presence(manifest, self.files),
            has_files=bool(self.files),
            has_manifest=MANIFEST in self.files,
            remote=self.remote,
            problem=self.problem,
        )

    @property
    def save(self) -> tuple[int, str, bool, str] | None:
        """Highest for the manifest to go by. Of one save, the whole one is above the shrunk one."""
        if (manifest := self.manifest) is None:
            return None
        return manifest.sequence, manifest.token, not manifest.weights_only, self.digest

    @property
    def digest(self) -> str:
        return digest(self.data)


def _scan(folder: Store, disk: _Disk, token: str | None) -> _FolderScan:
    scan, where = _FolderScan(folder, disk, folder.remote), locate(folder, MANIFEST)
    try:
        with suppress(FileNotFoundError):
            scan.data = read_metadata(folder, MANIFEST)
            manifest = decode_manifest(scan.data, where)
            if token in (None, manifest.token):
                scan.manifest = manifest
    except CorruptCheckpointError as error:
        scan.problem = str(error)
    except OSError as error:
        if error.errno == errno.ESTALE:  # the manifest was replaced between two requests
            raise removed(folder.location) from error
        raise
    top = folder.list()
    scan.files = list_files(folder, top)
    if MANIFEST in top and not scan.data and not scan.problem:
        scan.problem = f"{printable(where)} is missing, or no file"
    return scan


def _choose(folder: Store, by_rank: list[list[_Report]]) -> _Choice:
    """On rank 0: the newest manifest that any disk has, and where its files are."""
    reports = [report for of_rank in by_rank for report in of_rank]
    saves = [report.save for report in reports if report.save is not None]
    if not saves:
        if reason := next((report.problem for report in reports if report.problem), None):
            raise CorruptCheckpointError(
                f"{reason}. Use another copy of it, or an older checkpoint"
            )
        raise removed(folder.location)
    newest = max(saves)
    informed = [report for report in reports if report.save == newest]
    places = None
    if not any(report.has_files and report.save != newest for report in reports):
        places = _merge_bitmaps([[(report.disk, report.present) for report in informed]])
    return _Choice(
        digest=newest[-1],
        data=informed[0].data,
        sender=informed[0].disk[1],
        places=places,
        with_manifest={report.disk for report in reports if report.has_manifest},
        remote={report.disk for report in reports if report.remote},
    )


def _merge_bitmaps(by_rank: list[list[tuple[_Disk, bytes]]]) -> _Places:
    alike: dict[bytes, list[_Disk]] = defaultdict(list)  # many mounts may show the same files
    for disk, bitmap in (pair for of_rank in by_rank for pair in of_rank):
        alike[bitmap].append(disk)
    kinds = list(alike)
    found_in: list[list[int]] = [[] for _ in range(8 * len(kinds[0]))]
    for kind, bitmap in enumerate(kinds):
        for file in np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8))).tolist():
            found_in[file].append(kind)
    numbers: dict[tuple[int, ...], int] = {}
    of_file = [numbers.setdefault(tuple(found), len(numbers)) for found in found_in]
    groups = [sorted(disk for kind in found for disk in alike[kinds[kind]]) for found in numbers]
    return _Places(groups, of_file)


def _get_manifest(team: Team, found: _Choice, scans: Sequence[_FolderScan], where: str) -> Manifest:
    """Collective."""
    own = next((scan for scan in scans if scan.digest == found.digest), None)
    if (data := found.data) is None:
        team.connect()
        send = partial(tree_broadcast, team, own.data if own else b"", bytes, found.sender)
        with team.abort_on_error():
            data = team.call(send, "passing on the manifest")
    return own.manifest if own and own.manifest else decode_manifest(data, where)


def _make_fetcher(
    rank: int,
    folders: Sequence[Store],
    disks: Disks,
    manifest: Manifest,
    found: _Choice,
    places: _Places,
) -> tuple[Fetcher, list[str]]:
    """A fetcher that knows which ranks have each file, and the files that none has."""
    ranks_on: dict[_Disk, list[int]] = defaultdict(list)
    for number, leaders in enumerate(disks.leaders):
        for other, leader in enumerate(leaders):
            ranks_on[number, leader].append(other)
    mine = {(n, leaders[rank]): folders[n] for n, leaders in enumerate(disks.leaders)}
    holders = [[ranks_on[disk] for disk in group] for group in places.groups]
    copies = [[mine[disk] for disk in group if disk in mine] for group in places.groups]
    group_of = dict(zip(manifest.sizes(), places.of_file, strict=False))
    shown = next((disk for disk in mine if disk in found.with_manifest), next(iter(mine)))
    fetcher = Fetcher(
        mine[shown],
        {path: copies[group] for path, group in group_of.items()},
        lambda path: holders[group_of[path]],
        has_spares=any(ranks != group[0] for group in holders for ranks in group[1:]),
        size=manifest.nbytes,
        remote=shown in found.remote,
    )
    return fetcher, [path for path, group in group_of.items() if not holders[group]]
