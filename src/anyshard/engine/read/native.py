"""Our own format as a source."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod

import numpy as np

from anyshard.engine.read import mapped, read_ahead
from anyshard.engine.read.blocks import Block, header_block, sidecar_block
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.plan import LoadPlan, ReadTarget
from anyshard.engine.read.removal import manifest_is_gone
from anyshard.engine.read.source import (
    Entry,
    Expect,
    FileSource,
    ShardQuery,
    StoredShard,
    check_cover,
)
from anyshard.errors import CorruptCheckpointError, printable, some
from anyshard.format import codecs
from anyshard.format.dtypes import DTYPES, VALUE, Array, convert
from anyshard.format.manifest import CutShard, Manifest, MappedShard
from anyshard.format.names import shard_key
from anyshard.format.schema import damaged
from anyshard.format.sidecar import BLOCK_BYTES, ShardRecord, decode_sidecar
from anyshard.format.weights_only import STATE_IS_GONE, lacks_state
from anyshard.layout import Box, BoxIndex, Shape
from anyshard.ranks.team import Team
from anyshard.storage import Store, locate

_Located = tuple[int, str, Box | MappedShard | None]  # a shard's file, its key, and its box
_LEAST_AHEAD_BYTES = 64 << 10  # planning to read less than this ahead costs more than it gains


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
        """`committed_in` are the folders in which this rank has found the manifest."""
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
        self._answers: dict[tuple[object, ...], list[tuple[int, str, Box]]] = {}
        self._indices: dict[tuple[int, Shape] | str, BoxIndex] = {}  # by cut, or by mapped entry

    def is_gone(self) -> bool:
        return manifest_is_gone(self._committed_in, self.manifest)

    def require_stored(self, name: str) -> None:
        """`check_shapes` goes by the sizes in the manifest, which an absent file does not prove."""
        if self.absent and self.entries[name].is_large and self.entries[name].ranks is None:
            files = [self.manifest.files[file] for file, _, _ in self._places(ShardQuery(name))]
            if {p for file in files for p in (file.path, file.sidecar_path)} & {*self.absent}:
                self.require_all_files()

    def require_all_files(self) -> None:
        if lacks_state(self.manifest, self.absent):
            raise CorruptCheckpointError(f"{printable(self.path)} is damaged: {STATE_IS_GONE}")
        if self.absent:
            raise CorruptCheckpointError(
                f"{printable(self.path)} is damaged: {some(self.absent)} missing or of the wrong "
                "size. If ranks saved to different folders or disks, copy those together; else "
                "use an older checkpoint"
            )

    def locate(self, team: Team, queries: Sequence[ShardQuery]) -> list[list[StoredShard]]:
        places = [self._places(query) for query in queries]
        self.read_details(team, {file for found in places for file, _, _ in found})
        return [self._shards(query, found) for query, found in zip(queries, places, strict=True)]

    def _shards(self, query: ShardQuery, places: Sequence[_Located]) -> list[StoredShard]:
        """This needs the sidecars of the places' files."""
        shards = []
        for file, key, held in places:
            if isinstance(held, MappedShard):
                shards += self._stored_mapped(query, held)
            else:
                shards.append(self._stored(query.name, file, key, held))
        return shards

    @contextmanager
    def reading_ahead(self, team: Team) -> Iterator[Expect]:
        """The reads start as soon as enough is expected to fill the buffer."""
        chosen: list[tuple[ShardQuery, list[_Located]]] = []
        room = read_ahead.AHEAD_BYTES

        def expect(query: ShardQuery) -> None:
            nonlocal room
            if room <= 0:
                return
            width = DTYPES[self.entries[query.name].dtype].size
            size = sum(box.size for box in query.boxes or ()) * width
            if size >= _LEAST_AHEAD_BYTES and (places := self._read_here(team, query)):
                chosen.append((query, places))
                room -= size
                if room <= 0:
                    self._start_reading(team, chosen)

        try:
            yield expect
        except BaseException as error:
            self.fetcher.stop_reading_ahead(wait=isinstance(error, Exception))
            raise
        self.fetcher.stop_reading_ahead(wait=True)

    def _read_here(self, team: Team, query: ShardQuery) -> list[_Located]:
        """The query's places, if this rank is going to read them itself. Otherwise none."""
        if self.fetcher.shares_with(team):
            # No rank knows yet what others want. But if each saved one shard, and this one wants
            # just its own back, then the layout is the same and nobody else does.
            cut = self.manifest.tensors[query.name].cut
            if cut is None or not len(self.manifest.cuts[cut]) == self.world_size == team.size:
                return []
            places = self._places(query)
            own = [(team.rank, box) for box in query.boxes or ()]
            if [(file, box) for file, _, box in places] != own:
                return []
        else:
            places = self._places(query)
        files = (self.manifest.files[file] for file, _, _ in places)
        has_all = all(self.fetcher.has(p) for file in files for p in (file.path, file.sidecar_path))
        return places if has_all else []

    def _start_reading(
        self, team: Team, chosen: Sequence[tuple[ShardQuery, list[_Located]]]
    ) -> None:
        details, buffers = self._detail_blocks(f for _, places in chosen for f, _, _ in places)

        def find_data() -> list[Block]:
            self._decode_sidecars(buffers)
            plan = LoadPlan(self)  # which is never run
            for query, places in chosen:
                dtype = self.entries[query.name].dtype
                targets = [ReadTarget(box, dtype, lambda *_: None) for box in query.boxes or ()]
                plan.add(query.name, self._shards(query, places), targets)
            return plan.blocks

        entries = (self.entries[query.name] for query, _ in chosen)
        entry_bytes = sum(prod(entry.shape) * DTYPES[entry.dtype].size for entry in entries)
        self.fetcher.start_reading_ahead(team, details, find_data, entry_bytes)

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
        question = (tensor.cut, tensor.shape, *wanted)  # what is cut alike is mostly wanted alike
        if (answer := self._answers.get(question)) is None:
            answer = self._answers[question] = self._meeting(name, tensor.cut, tensor.shape, wanted)
        return [(file, tensor.key or name + suffix, box) for file, suffix, box in answer]

    def _meeting(
        self, name: str, number: int, shape: Shape, wanted: Sequence[Box]
    ) -> list[tuple[int, str, Box]]:
        """The shards of a cut that the boxes meet: the file, the key's end and the box of each."""
        cut, key = self.manifest.cuts[number], (number, shape)
        if key not in self._indices:
            self._indices[key] = self._index(name, cut)
        index = self._indices[key]
        met = sorted({i for box in wanted for i, _ in index.meeting(box)})
        return [(cut[i].file, shard_key("", cut[i].offset), index.boxes[i]) for i in met]

    def _index(self, name: str, shards: Sequence[CutShard | MappedShard]) -> BoxIndex:
        boxes = [Box(shard.offset, shard.shape) for shard in shards]
        check_cover(boxes, self.entries[name].shape, name, self.path)
        return BoxIndex(boxes)

    def read_details(self, team: Team, files: Iterable[int]) -> None:
        """Collective: check the files' headers, and read their sidecars."""
        if lacks_state(self.manifest, self.absent):
            self.require_all_files()
        blocks, buffers = self._detail_blocks(files)
        self.fetcher.try_here(team, blocks)
        self.fetch(team, [block for block in blocks if block.problem is not None])
        self._decode_sidecars(buffers)

    def _detail_blocks(self, files: Iterable[int]) -> tuple[list[Block], dict[int, Array]]:
        """The headers and sidecars that are not known yet, and by file the sidecar's buffer."""
        blocks, buffers = [], {}
        for number in set(files) - self._sidecars.keys():
            file = self.manifest.files[number]
            buffers[number] = np.empty(file.sidecar.size, np.uint8)
            blocks += [header_block(file), sidecar_block(file, buffers[number])]
        return blocks, buffers

    def _decode_sidecars(self, buffers: dict[int, Array]) -> None:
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
        dtype = self.entries[tensor.rounded or name].dtype
        if record is not None and (box is None or dtype == VALUE):
            box, dtype = Box.whole(record.shape), record.dtype
        if record is None or box is None or (record.dtype, record.shape) != (dtype, box.shape):
            where = locate(self.folder, file.path)
            raise damaged(where, f"it does not hold {name} as the manifest describes it")
        offset = file.header.size + record.start
        stored = StoredShard(box, dtype, file.path, offset, record.checksums)
        if record.codec is not None or tensor.rounded is not None:
            stored.dtype = tensor.dtype if tensor.rounded else dtype
            stored.block_bytes = BLOCK_BYTES // DTYPES[dtype].size * DTYPES[stored.dtype].size
            stored.lengths = record.block_sizes()
            stored.decode = partial(_decode, record, stored.dtype, locate(self.folder, file.path))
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
