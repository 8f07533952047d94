"""Our own format as a source."""

import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain

import numpy as np
from msgspec import msgpack

from anyshard.engine.commit.catalog import presence
from anyshard.engine.commit.folder import list_files
from anyshard.engine.read.blocks import Block, Extent
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.source import Entry, FileSource, ShardQuery, StoredShard, check_cover
from anyshard.errors import CorruptCheckpointError, printable, some
from anyshard.format import codecs
from anyshard.format.dtypes import DTYPES, VALUE, Array, convert
from anyshard.format.manifest import MANIFEST, Manifest, decode_manifest
from anyshard.format.names import shard_key
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import BLOCK_BYTES, ShardRecord, decode_sidecar
from anyshard.layout import Box, BoxIndex, Shape
from anyshard.ranks.team import Team
from anyshard.storage import Store, locate, read_metadata


class NativeSource(FileSource):
    """Reads the sidecars of only those files that are asked for."""

    manifest: Manifest

    def __init__(self, manifest: Manifest, fetcher: Fetcher, absent: Sequence[str] = ()) -> None:
        super().__init__(fetcher.folder.location, fetcher)
        self.manifest, self.absent = manifest, absent
        self.step, self.world_size = manifest.step, manifest.world_size
        self.weights, self.lossy, self.layout = manifest.weights, manifest.lossy, manifest.layout
        sets = manifest.rank_sets
        self.entries = {
            name: Entry(
                t.dtype,
                t.shape,
                t.role,
                t.origin,
                t.alias,
                None if t.ranks is None else sets[t.ranks],
            )
            for name, t in manifest.tensors.items()
        }
        self._chunks: dict[int, dict[str, ShardRecord]] = {}
        self._answers: dict[tuple[object, ...], list[int]] = {}
        self._indices: dict[tuple[int, Shape], BoxIndex] = {}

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
        return [
            [self._stored(query.name, *place) for place in found]
            for query, found in zip(queries, places, strict=True)
        ]

    def _places(self, query: ShardQuery) -> list[tuple[int, str, Box | None]]:
        """The file, key and box of each piece that the query needs."""
        name = self.manifest.tensors[query.name].rounded or query.name
        tensor = self.manifest.tensors[name]
        if tensor.ranks is not None:
            assert query.rank is not None
            return [(query.rank, name, None)]
        assert tensor.cut is not None
        cut, key = self.manifest.cuts[tensor.cut], (tensor.cut, tensor.shape)
        if key not in self._indices:
            boxes = [Box(piece.offset, piece.shape) for piece in cut]
            check_cover(boxes, tensor.shape, name, self.path)
            self._indices[key] = BoxIndex(boxes)
        index = self._indices[key]
        wanted = [Box.whole(tensor.shape)] if query.boxes is None else query.boxes
        question = (key, *wanted)  # tensors that are cut alike are mostly wanted alike
        if question not in self._answers:
            self._answers[question] = sorted({i for box in wanted for i, _ in index.meeting(box)})
        needed = self._answers[question]
        return [
            (cut[i].file, tensor.key or shard_key(name, cut[i].offset), index.boxes[i])
            for i in needed
        ]

    def read_details(self, team: Team, files: Iterable[int]) -> list[dict[str, ShardRecord]]:
        """Collective: check the files' headers, and read their sidecars."""
        files = list(files)
        blocks, sidecars = [], {}
        for number in set(files) - self._chunks.keys():
            file = self.manifest.files[number]
            sidecars[number] = np.empty(file.sidecar.size, np.uint8)
            header, sidecar = Extent(file.path, 0, file.header.size), file.sidecar_path
            blocks.append(Block(header, file.header.checksum, "its header"))
            extent = Extent(sidecar, 0, file.sidecar.size)
            blocks.append(Block(extent, file.sidecar.checksum, "the sidecar", sidecars[number]))
        self.fetch(team, blocks)
        for number, data in sidecars.items():
            file = self.manifest.files[number]
            where = locate(self.folder, file.sidecar_path)
            self._chunks[number] = decode_sidecar(
                data.tobytes(), file.size - file.header.size, where
            )
        return [self._chunks[number] for number in files]

    def _stored(self, name: str, number: int, key: str, box: Box | None) -> StoredShard:
        file, chunk = self.manifest.files[number], self._chunks[number].get(key)
        tensor = self.manifest.tensors[name]
        dtype, where = (
            self.entries[tensor.rounded or name].dtype,
            locate(self.folder, file.path),
        )
        if chunk is not None and (box is None or dtype == VALUE):
            box, dtype = Box.whole(chunk.shape), chunk.dtype
        if chunk is None or box is None or (chunk.dtype, chunk.shape) != (dtype, box.shape):
            raise damaged(where, f"it does not hold {name} as the manifest describes it")
        stored = StoredShard(box, dtype, file.path, file.header.size + chunk.start, chunk.checksums)
        if chunk.codec is not None or tensor.rounded is not None:
            stored.dtype = tensor.dtype if tensor.rounded else dtype
            stored.block_bytes = BLOCK_BYTES // DTYPES[dtype].size * DTYPES[stored.dtype].size
            stored.lengths = chunk.block_sizes()
            stored.decode = partial(_decode, chunk, stored.dtype, where)
        return stored


def _decode(chunk: ShardRecord, dtype: str, where: str, data: Array, number: int) -> Array:
    if chunk.codec is not None:
        size = min(BLOCK_BYTES, chunk.plain_bytes - number * BLOCK_BYTES)
        try:
            data = codecs.decode(chunk.codec, chunk.dtype, data, size)
        except ValueError as error:
            raise damaged(where, error) from error
    return convert(data.view(DTYPES[chunk.dtype].raw), chunk.dtype, dtype)


def open_checkpoint(team: Team, folders: Sequence[Store], token: str | None = None) -> NativeSource:
    """Collective: a checkpoint, put together from this rank's `folders` and the other ranks'.

    Without a token it is the newest save that any of them has a manifest for.
    """
    where = locate(folders[0], MANIFEST)
    problems: list[CorruptCheckpointError] = []
    manifests: dict[str, tuple[bytes, Manifest]] = {}
    stamps: list[str] = []

    def look() -> list[dict[str, int]]:
        for folder in folders:
            try:
                with suppress(FileNotFoundError):
                    data = read_metadata(folder, MANIFEST)
                    manifest = decode_manifest(data, locate(folder, MANIFEST))
                    if token in (None, manifest.token):
                        manifests[manifest.token] = data, manifest
            except CorruptCheckpointError as error:
                problems.append(error)
        tops = [folder.list() for folder in folders]
        stamps.extend(item.stamp for top in tops for _, item in sorted(top.items()))
        return [list_files(folder, top) for folder, top in zip(folders, tops, strict=True)]

    listings = team.call(look, f"reading {printable(where)}")
    mine = [(manifest.sequence, key) for key, (_, manifest) in manifests.items()]
    newest = team.all_reduce(
        mine, list[tuple[int, str]], lambda all_: max(chain(*all_), default=(0, ""))[1], str
    )
    if not newest:
        reasons = team.all_gather(str(problems[0]) if problems else "", str)
        reason = next(filter(None, reasons), f"{printable(where)} is missing")
        raise CorruptCheckpointError(f"{reason}. Use another copy of it, or an older checkpoint")
    if team.any(newest not in manifests):
        have = [newest] if newest in manifests else []
        data = team.all_gather_unique(have, lambda key: manifests[key][0], bytes)[newest]
        manifests.setdefault(newest, (data, decode_manifest(data, where)))
    manifest = manifests[newest][1]

    sizes = manifest.sizes()
    copies = {
        path: [f for f, listing in zip(folders, listings, strict=True) if listing.get(path) == size]
        for path, size in sizes.items()
    }
    seen = presence(manifest, {path: sizes[path] for path, found in copies.items() if found})
    disk = digest(msgpack.encode((socket.gethostname(), folders[0].location, stamps, seen)))
    disks = team.all_gather(disk, str)
    # Many hosts may see the same files, so each distinct bitmap travels once.
    kinds = team.all_gather_dicts(
        {disk: digest(seen)} if disks.index(disk) == team.rank else {}, str
    )
    bitmaps = team.all_gather_unique([digest(seen)], lambda _: seen, bytes)
    bits = {key: np.unpackbits(np.frombuffer(data, np.uint8)) for key, data in bitmaps.items()}
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, key in enumerate(disks):
        ranks_of[key].append(rank)
    position = {path: i for i, path in enumerate(sizes)}

    @cache
    def peers(path: str) -> list[int]:
        others = [r for d, r in ranks_of.items() if d != disk and bits[kinds[d]][position[path]]]
        return [ranks[team.rank % len(ranks)] for ranks in others]

    anywhere = np.any(list(bits.values()), axis=0)
    absent = [path for path, i in position.items() if not anywhere[i]]
    shown = next(
        (f for f, found in zip(folders, listings, strict=True) if MANIFEST in found), folders[0]
    )
    return NativeSource(manifest, Fetcher(team, shown, copies, peers, manifest.nbytes), absent)
