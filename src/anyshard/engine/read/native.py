"""Our own format as a source, and how ranks find its manifest and files on their disks."""

import errno
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import msgpack

from anyshard.engine.commit.catalog import presence
from anyshard.engine.commit.folder import list_files
from anyshard.engine.read import mapped
from anyshard.engine.read.blocks import header_block, sidecar_block
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.removal import manifest_is_gone, raise_if_removed, removed
from anyshard.engine.read.shapes import check_shapes
from anyshard.engine.read.source import Entry, FileSource, ShardQuery, StoredShard, check_cover
from anyshard.errors import CorruptCheckpointError, printable, some
from anyshard.format import codecs
from anyshard.format.dtypes import DTYPES, VALUE, Array, convert
from anyshard.format.manifest import MANIFEST, CutShard, Manifest, MappedShard, decode_manifest
from anyshard.format.names import shard_key
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import BLOCK_BYTES, ShardRecord, decode_sidecar
from anyshard.layout import Box, BoxIndex, Shape
from anyshard.ranks.team import Team
from anyshard.storage import Store, locate, read_metadata

_Located = tuple[int, str, Box | MappedShard | None]  # a shard's file, its key, and its box


class NativeSource(FileSource):
    """A checkpoint in our own format. It reads the sidecars of only the files that are needed."""

    manifest: Manifest

    def __init__(
        self,
        manifest: Manifest,
        fetcher: Fetcher,
        absent: Sequence[str] = (),
        committed_in: Sequence[Store] = (),
    ) -> None:
        """`committed_in` are this rank's folders that had the manifest."""
        super().__init__(fetcher.folder.location, fetcher)
        self._committed_in = committed_in
        self.manifest, self.absent, self.metrics = manifest, absent, manifest.metrics
        self.step, self.world_size = manifest.step, manifest.world_size
        self.weights, self.lossy, self.layout = manifest.weights, manifest.lossy, manifest.layout
        self.modules, self.model_files = manifest.modules, manifest.model_files
        self.entries: dict[str, Entry] = {}
        for name, stored in manifest.tensors.items():
            ranks = None if stored.ranks is None else manifest.rank_sets[stored.ranks]
            self.entries[name] = Entry(
                stored.dtype, stored.shape, stored.role, stored.origin, stored.alias, ranks=ranks
            )
        self._sidecars: dict[int, dict[str, ShardRecord]] = {}  # by file
        self._answers: dict[tuple[object, ...], list[int]] = {}
        self._indices: dict[tuple[int, Shape] | str, BoxIndex] = {}  # by cut, or by mapped entry

    def is_gone(self) -> bool:
        return manifest_is_gone(self._committed_in, self.manifest.token)

    def require_stored(self, name: str) -> None:
        """`check_shapes` goes by the sizes in the manifest, which an absent file does not prove."""
        if self.absent and self.entries[name].is_large and self.entries[name].ranks is None:
            files = [self.manifest.files[file] for file, _, _ in self._places(ShardQuery(name))]
            if {p for file in files for p in (file.path, file.sidecar_path)} & {*self.absent}:
                self.require_all_files()

    def require_all_files(self) -> None:
        if self.absent:
            raise CorruptCheckpointError(
                f"{printable(self.path)} is damaged: {some(self.absent)} missing or of the wrong "
                "size. If ranks saved to different folders or disks, copy those together; else "
                "use an older checkpoint"
            )

    def locate(self, team: Team, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        places = [self._places(query) for query in queries]
        self.read_details(team, {file for found in places for file, _, _ in found})
        located: list[list[StoredShard]] = []
        for query, found in zip(queries, places, strict=True):
            located.append([])
            for file, key, held in found:
                if isinstance(held, MappedShard):
                    located[-1] += self._stored_mapped(query, held)
                else:
                    located[-1].append(self._stored(query.name, file, key, held))
        return located

    def _places(self, query: ShardQuery) -> list[_Located]:
        """Where the needed shards are. Only the sidecar has a per-rank copy's box."""
        name = self.manifest.tensors[query.name].rounded or query.name
        tensor = self.manifest.tensors[name]
        if tensor.ranks is not None:
            assert query.rank is not None
            return [(query.rank, name, None)]
        wanted = [Box.whole(tensor.shape)] if query.boxes is None else query.boxes
        if tensor.mapped:
            if name not in self._indices:
                self._indices[name] = self._index(name, tensor.mapped)
            met = sorted({i for box in wanted for i, _ in self._indices[name].meeting(box)})
            return [(shard.file, shard.key, shard) for shard in (tensor.mapped[i] for i in met)]
        assert tensor.cut is not None
        cut, key = self.manifest.cuts[tensor.cut], (tensor.cut, tensor.shape)
        if key not in self._indices:
            self._indices[key] = self._index(name, cut)
        index = self._indices[key]
        question = (key, *wanted)  # tensors that are cut alike are mostly wanted alike
        if question not in self._answers:
            self._answers[question] = sorted({i for box in wanted for i, _ in index.meeting(box)})
        return [
            (cut[i].file, tensor.key or shard_key(name, cut[i].offset), index.boxes[i])
            for i in self._answers[question]
        ]

    def _index(self, name: str, shards: Sequence[CutShard | MappedShard]) -> BoxIndex:
        boxes = [Box(shard.offset, shard.shape) for shard in shards]
        check_cover(boxes, self.entries[name].shape, name, self.path)
        return BoxIndex(boxes)

    def read_details(self, team: Team, files: Iterable[int]) -> None:
        """Collective: check the files' headers, and read their sidecars."""
        blocks, buffers = [], {}
        for number in set(files) - self._sidecars.keys():
            file = self.manifest.files[number]
            buffers[number] = np.empty(file.sidecar.size, np.uint8)
            blocks += [header_block(file), sidecar_block(file, buffers[number])]
        self.fetch(team, blocks)
        for number, data in buffers.items():
            file = self.manifest.files[number]
            where = locate(self.folder, file.sidecar_path)
            size = file.size - file.header.size
            self._sidecars[number] = decode_sidecar(data.tobytes(), size, where)

    def model_tensors(self, team: Team) -> dict[str, StoredShard]:
        """Collective: the tensors of the model files as they lie there, by key."""
        held: dict[str, tuple[str, int, Shape]] = {}
        for name, entry in self.manifest.tensors.items():
            for shard in entry.mapped or ():
                held[shard.key] = name, shard.file, shard.key_shape
            if entry.key is not None and entry.cut is not None:
                for whole in self.manifest.cuts[entry.cut]:
                    held[entry.key] = name, whole.file, entry.shape
        self.read_details(team, {file for _, file, _ in held.values()})
        return {
            key: self._stored_plain(name, file, key, shape)
            for key, (name, file, shape) in held.items()
        }

    def _stored(self, name: str, number: int, key: str, box: Box | None) -> StoredShard:
        file, record = self.manifest.files[number], self._sidecars[number].get(key)
        tensor = self.manifest.tensors[name]
        dtype, where = self.entries[tensor.rounded or name].dtype, locate(self.folder, file.path)
        if record is not None and (box is None or dtype == VALUE):
            box, dtype = Box.whole(record.shape), record.dtype
        if record is None or box is None or (record.dtype, record.shape) != (dtype, box.shape):
            raise damaged(where, f"it does not hold {name} as the manifest describes it")
        offset = file.header.size + record.start
        stored = StoredShard(box, dtype, file.path, offset, record.checksums)
        if record.codec is not None or tensor.rounded is not None:
            stored.dtype = tensor.dtype if tensor.rounded else dtype
            stored.block_bytes = BLOCK_BYTES // DTYPES[dtype].size * DTYPES[stored.dtype].size
            stored.lengths = record.block_sizes()
            stored.decode = partial(_decode, record, stored.dtype, where)
        return stored

    def _stored_plain(self, name: str, number: int, key: str, shape: Shape) -> StoredShard:
        tensor = self._stored(name, number, key, Box.whole(shape))
        if not tensor.is_plain:
            raise damaged(locate(self.folder, tensor.path), f"its {key} is compressed")
        return tensor

    def _stored_mapped(self, query: ShardQuery, shard: MappedShard) -> list[StoredShard]:
        tensor = self._stored_plain(query.name, shard.file, shard.key, shard.key_shape)
        place = shard.place
        return mapped.shards_of(tensor, place, [place.box] if query.boxes is None else query.boxes)


def _decode(record: ShardRecord, dtype: str, where: str, data: Array, number: int) -> Array:
    if record.codec is not None:
        size = min(BLOCK_BYTES, record.plain_bytes - number * BLOCK_BYTES)
        try:
            data = codecs.decode(record.codec, record.dtype, data, size)
        except ValueError as error:
            raise damaged(where, error) from error
    return convert(data.view(DTYPES[record.dtype].raw), record.dtype, dtype)


def open_checkpoint(team: Team, folders: Sequence[Store], token: str | None = None) -> NativeSource:
    """Collective: a checkpoint, put together from this rank's `folders` and the other ranks'.

    Without a token it is the newest save that any of them has a manifest for. The caller has seen
    a manifest there, so if there is none now, the checkpoint has been removed.
    """
    where = locate(folders[0], MANIFEST)
    scan = team.call(partial(scan_folders, folders, token), f"reading {printable(where)}")
    manifest = find_manifest(team, scan, folders[0])
    check_shapes(manifest, locate(folders[0], MANIFEST))
    committed_in = [folder for folder, found in scan.tokens if found == manifest.token]
    source = NativeSource(manifest, *find_files(team, scan, manifest), committed_in)
    if source.absent:
        raise_if_removed(team, source.path, source.is_gone)
    return source


class FolderScan(NamedTuple):
    """What one rank sees in its folders for a checkpoint."""

    listings: list[tuple[Store, dict[str, int]]]  # each folder, with the sizes of its files
    stamps: list[str]  # equal on ranks that see the very same files
    manifests: dict[str, tuple[bytes, Manifest]]  # by token
    tokens: list[tuple[Store, str]]  # each folder with a readable manifest, and whose that is
    problems: list[str]  # why other manifests could not be read


def scan_folders(folders: Sequence[Store], token: str | None) -> FolderScan:
    """With a token, the manifests of other saves are ignored."""
    scan = FolderScan(listings=[], stamps=[], manifests={}, tokens=[], problems=[])
    for folder in folders:
        try:
            with suppress(FileNotFoundError):
                data = read_metadata(folder, MANIFEST)
                manifest = decode_manifest(data, locate(folder, MANIFEST))
                scan.tokens.append((folder, manifest.token))
                if token in (None, manifest.token):
                    scan.manifests[manifest.token] = data, manifest
        except CorruptCheckpointError as error:
            scan.problems.append(str(error))
        except OSError as error:
            if error.errno == errno.ESTALE:  # the manifest was replaced between two requests
                raise removed(folder.location) from error
            raise
    for folder in folders:
        top = folder.list()
        scan.stamps.extend(item.stamp for _, item in sorted(top.items()))
        scan.listings.append((folder, list_files(folder, top)))
        if MANIFEST in top and not scan.tokens and not scan.problems:
            scan.problems.append(f"{printable(locate(folder, MANIFEST))} is missing, or no file")
    return scan


def find_manifest(team: Team, scan: FolderScan, folder: Store) -> Manifest:
    """Collective: the newest manifest that any rank has. Ranks that lack it are sent it."""
    mine = [(manifest.sequence, token) for token, (_, manifest) in scan.manifests.items()]
    newest = team.all_reduce(
        mine, list[tuple[int, str]], lambda all_: max(chain(*all_), default=(0, ""))[1], str
    )
    if not newest:
        reasons = team.all_gather(scan.problems[0] if scan.problems else "", str)
        if (reason := next(filter(None, reasons), None)) is None:
            raise removed(folder.location)
        raise CorruptCheckpointError(f"{reason}. Use another copy of it, or an older checkpoint")
    if team.any(newest not in scan.manifests):
        have = [newest] if newest in scan.manifests else []
        data = team.all_gather_unique(have, lambda token: scan.manifests[token][0], bytes)[newest]
        if not have:
            return decode_manifest(data, locate(folder, MANIFEST))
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
