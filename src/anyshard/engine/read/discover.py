"""The steps of opening a checkpoint whose files may be spread over several ranks' disks."""

import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import msgpack

from anyshard.engine.commit.catalog import presence
from anyshard.engine.commit.folder import list_files
from anyshard.engine.read.fetch import Fetcher
from anyshard.errors import CorruptCheckpointError, printable
from anyshard.format.manifest import MANIFEST, Manifest, decode_manifest
from anyshard.format.schema import digest
from anyshard.ranks.team import Team
from anyshard.storage import Store, locate, read_metadata


class FolderScan(NamedTuple):
    """What one rank sees in its folders for a checkpoint."""

    listings: list[tuple[Store, dict[str, int]]]  # each folder, with the sizes of its files
    stamps: list[str]  # equal on ranks that see the very same files
    manifests: dict[str, tuple[bytes, Manifest]]  # by token
    problems: list[str]  # why other manifests could not be read


def scan_folders(folders: Sequence[Store], token: str | None) -> FolderScan:
    """With a token, the manifests of other saves are ignored."""
    scan = FolderScan(listings=[], stamps=[], manifests={}, problems=[])
    for folder in folders:
        try:
            with suppress(FileNotFoundError):
                data = read_metadata(folder, MANIFEST)
                manifest = decode_manifest(data, locate(folder, MANIFEST))
                if token in (None, manifest.token):
                    scan.manifests[manifest.token] = data, manifest
        except CorruptCheckpointError as error:
            scan.problems.append(str(error))
    for folder in folders:
        top = folder.list()
        scan.stamps.extend(item.stamp for _, item in sorted(top.items()))
        scan.listings.append((folder, list_files(folder, top)))
    return scan


def find_manifest(team: Team, scan: FolderScan, where: str) -> Manifest:
    """Collective: the newest manifest that any rank has. Ranks that lack it are sent it."""
    mine = [(manifest.sequence, token) for token, (_, manifest) in scan.manifests.items()]
    newest = team.all_reduce(
        mine, list[tuple[int, str]], lambda all_: max(chain(*all_), default=(0, ""))[1], str
    )
    if not newest:
        reasons = team.all_gather(scan.problems[0] if scan.problems else "", str)
        reason = next(filter(None, reasons), f"{printable(where)} is missing")
        raise CorruptCheckpointError(f"{reason}. Use another copy of it, or an older checkpoint")
    if team.any(newest not in scan.manifests):
        have = [newest] if newest in scan.manifests else []
        data = team.all_gather_unique(have, lambda token: scan.manifests[token][0], bytes)[newest]
        if not have:
            return decode_manifest(data, where)
    return scan.manifests[newest][1]


def find_files(team: Team, scan: FolderScan, manifest: Manifest) -> tuple[Fetcher, list[str]]:
    """Collective: a fetcher that knows which ranks have each file, and the files that none has."""
    sizes, first = manifest.sizes(), scan.listings[0][0]
    copies = {
        path: [folder for folder, files in scan.listings if files.get(path) == size]
        for path, size in sizes.items()
    }
    bitmap = presence(manifest, {path: sizes[path] for path, found in copies.items() if found})
    disk = digest(msgpack.encode((socket.gethostname(), first.location, scan.stamps, bitmap)))
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, theirs in enumerate(team.all_gather(disk, str)):
        ranks_of[theirs].append(rank)
    # Many hosts may see the same files, so each distinct bitmap travels once.
    speaks_for_disk = ranks_of[disk][0] == team.rank
    hashes = team.all_gather_dicts({disk: digest(bitmap)} if speaks_for_disk else {}, str)
    bitmaps = team.all_gather_unique([digest(bitmap)], lambda _: bitmap, bytes)
    bits = {key: np.unpackbits(np.frombuffer(data, np.uint8)) for key, data in bitmaps.items()}
    position = {path: i for i, path in enumerate(sizes)}

    @cache
    def peers(path: str) -> list[int]:
        others = [r for d, r in ranks_of.items() if d != disk and bits[hashes[d]][position[path]]]
        return [ranks[team.rank % len(ranks)] for ranks in others]

    anywhere = np.any(list(bits.values()), axis=0)
    absent = [path for path, i in position.items() if not anywhere[i]]
    shown = next((folder for folder, files in scan.listings if MANIFEST in files), first)
    return Fetcher(shown, copies, peers, manifest.nbytes), absent
