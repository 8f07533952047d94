"""Checks every byte of a checkpoint, and names all the files that are damaged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import xxhash

from anyshard.engine.commit.folder import has_marker, list_files, read_markers, token_of
from anyshard.engine.read.blocks import BATCH_BYTES, Block, Extent, batches
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.scan import QUIET, Progress, Scanner
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, printable
from anyshard.format.dtypes import VALUE
from anyshard.format.header import decode_header, slot_of
from anyshard.format.manifest import MANIFEST, Blob, DataFile, Manifest, decode_manifest
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import ShardRecord, decode_sidecar
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import share_out
from anyshard.run.sources import newest, resolve
from anyshard.storage import Location, Store, locate, open_store, read_metadata, read_range

_FILES_AT_ONCE = 16
_MISSING = "it is missing"


@dataclass
class Verdict:
    """Files are named as the checkpoint names them."""

    path: str
    format: str = "anyshard"
    checksums: bool = True  # without them, only that everything is there and readable is known
    files: int = 0
    nbytes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)  # and why
    # A save that was to replace this one wrote these, and then died. No load reads them.
    interrupted: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.damaged


def verify(location: Location, progress: Progress = QUIET) -> Verdict:
    """A root stands for its newest checkpoint. Damage is reported; anything else is raised."""
    team, folder = Team(), open_store(location)
    with team.together("verify"):
        try:
            candidate = newest(resolve(team, location))
            folder = open_store(candidate.path)
            if not _is_ours(team, folder):
                return _read_through(candidate.open(), progress)
        except CorruptCheckpointError as error:
            if not _is_ours(team, folder):
                return Verdict(folder.location, "unknown", False, damaged={".": str(error)})
        return _Check(team, folder, progress).run()


def _is_ours(team: Team, folder: Store) -> bool:
    files = team.call(lambda: list_files(folder), f"listing {printable(folder.location)}")
    return MANIFEST in files or has_marker(files) or any(map(token_of, files))


def _read_through(source: Source, progress: Progress) -> Verdict:
    """All that can be done for another tool's checkpoint."""
    scanner = Scanner(source, progress)
    verdict = Verdict(source.path, source.format, checksums=False)
    tensors = [copy for copy in scanner.stored() if copy.dtype != VALUE]
    verdict.nbytes = sum(copy.nbytes for copy in tensors)
    progress.expect(verdict.nbytes)
    seen: set[str] = set()
    for copy in tensors:
        paths: set[str] = set()
        try:
            (pieces,) = source.locate([ShardQuery(copy.name, None, copy.rank)])
            paths = {piece.path for piece in pieces if piece.data is None}
            for _ in scanner.windows(copy):
                pass
        except CorruptCheckpointError as error:
            named = (p for p in paths if printable(locate(source.files.folder, p)) in str(error))
            verdict.damaged.setdefault(max(named, key=len, default="."), str(error))
        seen |= paths
    verdict.files = len(seen)
    return verdict


class _Check:
    def __init__(self, team: Team, folder: Store, progress: Progress) -> None:
        self.team, self.folder, self.progress = team, folder, progress
        self.verdict = Verdict(folder.location)
        self.files = Fetcher(team, folder)

    def run(self) -> Verdict:
        verdict, folder = self.verdict, self.folder
        activity = f"reading {printable(folder.location)}"
        listing = self.team.call(lambda: list_files(folder), activity)
        manifest = self.team.call(self._manifest, activity)
        if manifest is None:
            if MANIFEST not in listing and has_marker(listing):
                verdict.damaged[MANIFEST] = "it is missing, because the save never finished"
            return verdict
        data = [(file.path, file) for file in manifest.files]
        data += [(path, manifest.files[number]) for path, number in manifest.copies.items()]
        verdict.files = 1 + len(data) + len(manifest.files) + len(manifest.extras)
        verdict.nbytes = sum(file.size for _, file in data)
        self.progress.expect(verdict.nbytes)
        verdict.nbytes += sum(file.sidecar.size for file in manifest.files)
        verdict.nbytes += sum(blob.size for blob in manifest.extras.values())
        for at in range(0, len(data), _FILES_AT_ONCE):
            self._data_files(data[at : at + _FILES_AT_ONCE])
        if not verdict.damaged.keys() & manifest.sizes().keys():
            self._pieces(manifest)
        self._each([partial(self._extra, *item) for item in manifest.extras.items()])
        markers = self.team.call(lambda: read_markers(folder, listing), activity)
        markers.pop(manifest.token, None)
        for path in {path for paths in markers.values() for path in paths}:
            if path in manifest.untokened and verdict.damaged.get(path, _MISSING) != _MISSING:
                del verdict.damaged[path]
                verdict.interrupted.append(path)
        verdict.damaged = dict(sorted(verdict.damaged.items()))
        verdict.interrupted.sort()
        return verdict

    def _each(self, tasks: Sequence[Callable[[], None]]) -> None:
        def work(task: Callable[[], None]) -> None:
            task()
            self.team.watchdog.tick()

        activity = f"reading {printable(self.folder.location)}"
        self.team.run(share_out(work, tasks, self.folder.readers), activity)

    def _blame(self, path: str, problem: object) -> None:
        if isinstance(problem, OSError):
            # A file that cannot be read, or a store that cannot be reached, proves no damage.
            where = printable(locate(self.folder, path))
            raise CheckpointError(f"cannot read {where}: {printable(problem)}") from problem
        self.verdict.damaged.setdefault(path, printable(problem))

    @contextmanager
    def _blaming(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self._blame(path, _MISSING)
        except EOFError:
            self._blame(path, "it is cut short")
        except CorruptCheckpointError as error:
            self._blame(path, str(error).removeprefix(f"{printable(path)} is damaged: "))
        except OSError as error:
            self._blame(path, error)

    def _manifest(self) -> Manifest | None:
        with self._blaming(MANIFEST):
            return decode_manifest(read_metadata(self.folder, MANIFEST), MANIFEST)
        return None

    def _data_files(self, files: Sequence[tuple[str, DataFile]]) -> None:
        blocks: list[Block] = []

        def details(path: str, file: DataFile) -> None:
            found = list(self._blocks(path, file))
            blocks.extend(found)
            self.progress.advance(file.size - sum(block.extent.size for block in found))

        def read(batch: list[Block]) -> None:
            path = batch[0].extent.path
            if path not in self.verdict.damaged:
                with self._blaming(path):
                    self.files.copies.load(batch)
                if problem := next((block.problem for block in batch if block.problem), None):
                    self._blame(path, problem)
            self.progress.advance(sum(block.extent.size for block in batch))

        self._each([partial(details, *item) for item in files])
        try:
            self._each([partial(read, blocks[b]) for b in batches([b.extent for b in blocks])])
        finally:
            self.files.copies.close()

    def _blocks(self, path: str, file: DataFile) -> Iterator[Block]:
        """Check a file's size, header and sidecar. What is left to check are these blocks."""
        chunks: dict[str, ShardRecord] | None = None
        with self._blaming(file.sidecar_path):
            data = read_metadata(self.folder, file.sidecar_path)
            _compare(file.sidecar_path, Blob.of(data), file.sidecar)
            chunks = decode_sidecar(data, file.size - file.header.size, file.sidecar_path)
        with self._blaming(path), closing(self.folder.open(path)) as reader:
            if reader.size != file.size:
                raise damaged(path, f"it has {reader.size} bytes instead of {file.size}")
            header = read_range(reader, 0, file.header.size)
            if digest(header) != file.header.checksum:
                raise damaged(path, "its header fails its checksum")
            if int.from_bytes(header[:8], "little") != len(header) - 8:
                raise damaged(path, "its header is not as long as it says")
            slots = decode_header(header, file.size, path)
            if chunks is not None and slots != {k: slot_of(c) for k, c in chunks.items()}:
                raise damaged(path, "its header and its sidecar disagree")
        for key, chunk in (chunks or {}).items():
            at = file.header.size + chunk.start
            for i, size in enumerate(chunk.block_sizes()):
                yield Block(Extent(path, at, size), chunk.checksums[16 * i : 16 * i + 16], key)
                at += size

    def _pieces(self, manifest: Manifest) -> None:
        """That pieces tile their tensors, and lie in the files where the manifest puts them."""
        queries = [
            ShardQuery(name, None, rank)
            for name, tensor in manifest.tensors.items()
            if tensor.alias is None
            for rank in ([None] if tensor.ranks is None else manifest.rank_sets[tensor.ranks])
        ]
        checkpoint = NativeSource(manifest, self.files)
        with self._blaming(MANIFEST):
            checkpoint.read_details(range(len(manifest.files)))
            for query in queries:
                checkpoint.locate([query])

    def _extra(self, path: str, blob: Blob) -> None:
        with self._blaming(path), closing(self.folder.open(path)) as reader:
            hasher, size = xxhash.xxh3_64(), reader.size
            for at in range(0, size if size == blob.size else 0, BATCH_BYTES):
                hasher.update(read_range(reader, at, min(BATCH_BYTES, size - at)))
            _compare(path, Blob(size, hasher.hexdigest()), blob)


def _compare(path: str, found: Blob, expected: Blob) -> None:
    if found.size != expected.size:
        raise damaged(path, f"it has {found.size} bytes instead of {expected.size}")
    if found.checksum != expected.checksum:
        raise damaged(path, "it fails its checksum")
