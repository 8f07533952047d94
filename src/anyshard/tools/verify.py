"""Checks every byte of a checkpoint, and names all the files that are damaged."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import xxhash

from anyshard.engine.commit.folder import has_marker, list_files, read_markers, token_of
from anyshard.engine.read.blocks import BATCH_BYTES, Block, batches, data_blocks
from anyshard.engine.read.fetch import Fetcher
from anyshard.engine.read.native import NativeSource
from anyshard.engine.read.removal import (
    is_being_removed,
    manifest_is_gone,
    noticing_removal,
    raise_if_removed,
    removed,
    require_unchanged,
)
from anyshard.engine.read.scan import QUIET, Progress, Scanner
from anyshard.engine.read.source import ShardQuery, Source
from anyshard.errors import CheckpointError, CorruptCheckpointError, RemovedError, printable
from anyshard.format.dtypes import VALUE
from anyshard.format.header import decode_header, header_entry
from anyshard.format.manifest import MANIFEST, Blob, DataFile, Manifest, decode_manifest
from anyshard.format.schema import damaged, digest
from anyshard.format.sidecar import ShardRecord, decode_sidecar
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import worker_tasks
from anyshard.run.newest import try_newest
from anyshard.run.sources import Candidate
from anyshard.storage import Location, Store, locate, open_store, read_metadata, read_range

_FILES_AT_ONCE = 16
_MISSING = "it is missing"


@dataclass
class Verification:
    """What `verify` found. Files are named by their paths within the checkpoint."""

    path: str
    format: str
    checksums: bool = False  # without them, only that everything is there and readable is known
    files: int = 0
    nbytes: int = 0
    damaged: dict[str, str] = field(default_factory=dict)  # the reason, by file; "." if unknown
    # A save that was to replace this one wrote these, and then died. No load reads them.
    interrupted: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.damaged


def verify(location: Location, progress: Progress = QUIET) -> Verification:
    """A root stands for its newest checkpoint. Damage is reported; anything else is raised."""
    team = Team()

    def check(candidate: Candidate) -> Verification:
        folder = open_store(candidate.path)
        if candidate.token is not None or _is_ours(team, folder):
            return _Verifier(team, folder, progress).run()
        source = candidate.open()
        with noticing_removal(team, source.path, source.is_gone):
            result = _read_through(source, progress)
        require_unchanged(team, source)
        return result

    with team.together("verify"):
        try:
            return try_newest(team, location, check)
        except RemovedError:
            raise
        except CorruptCheckpointError as error:
            folder = open_store(location)
            if not _is_ours(team, folder):
                return Verification(folder.location, "unknown", damaged={".": str(error)})
        return _Verifier(team, folder, progress).run()


def _is_ours(team: Team, folder: Store) -> bool:
    try:
        files = team.call(lambda: list_files(folder), f"listing {printable(folder.location)}")
    except PermissionError:  # one object, in a bucket that may not be listed
        return False
    return MANIFEST in files or has_marker(files) or any(map(token_of, files))


def _read_through(source: Source, progress: Progress) -> Verification:
    """Read every tensor of another tool's checkpoint, which has no checksums that we can check."""
    scanner, folder = Scanner(source, progress), source.folder
    result = Verification(source.path, source.format)
    tensors = [copy for copy in scanner.stored() if copy.dtype != VALUE]
    result.nbytes = sum(copy.nbytes for copy in tensors)
    progress.expect(result.nbytes)
    seen: set[str] = set()
    for copy in tensors:
        paths: set[str] = set()
        try:
            (shards,) = source.locate(scanner.team, [ShardQuery(copy.name, rank=copy.rank)])
            paths = {shard.path for shard in shards if shard.data is None}
            for _ in scanner.windows(copy):
                pass
        except CorruptCheckpointError as error:
            named = (p for p in paths if folder and printable(locate(folder, p)) in str(error))
            result.damaged.setdefault(max(named, key=len, default="."), str(error))
        seen |= paths
    result.files = len(seen)
    return result


class _Verifier:
    """Checks one of our checkpoints against its manifest.

    Unlike a load, it goes on after the first damaged file, so that all of them are named.
    """

    def __init__(self, team: Team, folder: Store, progress: Progress) -> None:
        self.team, self.folder, self.progress = team, folder, progress
        self.result = Verification(folder.location, "anyshard", checksums=True)
        self.fetcher = Fetcher(folder)
        self.activity = f"reading {printable(folder.location)}"

    def run(self) -> Verification:
        result, folder = self.result, self.folder
        listing = self.team.call(lambda: list_files(folder), self.activity)
        manifest = self.team.call(self._read_manifest, self.activity)
        if manifest is None:
            if result.damaged[MANIFEST] == _MISSING:
                raise_if_removed(
                    self.team, folder.location, partial(is_being_removed, folder, listing)
                )
            if MANIFEST not in listing and has_marker(listing):
                result.damaged[MANIFEST] = "it is missing, because the save never finished"
            return result
        data = [(file.path, file) for file in manifest.files]
        data += [(path, manifest.files[number]) for path, number in manifest.copies.items()]
        result.files = 1 + len(data) + len(manifest.files) + len(manifest.extras)
        result.nbytes = sum(file.size for _, file in data)
        self.progress.expect(result.nbytes)
        result.nbytes += sum(file.sidecar.size for file in manifest.files)
        result.nbytes += sum(blob.size for blob in manifest.extras.values())
        for at in range(0, len(data), _FILES_AT_ONCE):
            self._check_data_files(data[at : at + _FILES_AT_ONCE])
        if not result.damaged.keys() & manifest.sizes().keys():
            self._check_shards(manifest)
        self._run_all([partial(self._check_extra, *item) for item in manifest.extras.items()])
        # A save that died while replacing this one has listed the files that it may have changed.
        markers = self.team.call(lambda: read_markers(folder, list_files(folder)), self.activity)
        markers.pop(manifest.token, None)
        for path in sorted({path for paths in markers.values() for path in paths}):
            if path in manifest.fixed_names and result.damaged.get(path, _MISSING) != _MISSING:
                del result.damaged[path]
                result.interrupted.append(path)
        if result.damaged or result.interrupted:
            is_gone = partial(manifest_is_gone, [folder], manifest)
            raise_if_removed(self.team, folder.location, is_gone)
        result.damaged = dict(sorted(result.damaged.items()))
        return result

    def _run_all(self, tasks: Sequence[Callable[[], None]]) -> None:
        def work(task: Callable[[], None]) -> None:
            task()
            self.team.watchdog.tick()

        self.team.run(worker_tasks(work, tasks, self.folder.readers), self.activity)

    def _blame(self, path: str, problem: object) -> None:
        if isinstance(problem, OSError):
            if problem.errno == errno.ESTALE:
                raise removed(self.folder.location) from problem
            # A file that cannot be read, or a store that cannot be reached, proves no damage.
            where = printable(locate(self.folder, path))
            raise CheckpointError(f"cannot read {where}: {printable(problem)}") from problem
        self.result.damaged.setdefault(path, printable(problem))

    @contextmanager
    def _blaming(self, path: str) -> Iterator[None]:
        """Record damage that shows in this block against `path`, and go on after it."""
        try:
            yield
        except FileNotFoundError:
            self._blame(path, _MISSING)
        except EOFError:
            self._blame(path, "it is cut short")
        except RemovedError:
            raise
        except CorruptCheckpointError as error:
            self._blame(path, str(error).removeprefix(f"{printable(path)} is damaged: "))
        except OSError as error:
            self._blame(path, error)

    def _read_manifest(self) -> Manifest | None:
        with self._blaming(MANIFEST):
            return decode_manifest(read_metadata(self.folder, MANIFEST), MANIFEST)
        return None

    def _check_data_files(self, files: Sequence[tuple[str, DataFile]]) -> None:
        blocks: list[Block] = []

        def details(path: str, file: DataFile) -> None:
            found = self._check_metadata(path, file)
            blocks.extend(found)
            self.progress.advance(file.size - sum(block.extent.size for block in found))

        def read(batch: list[Block]) -> None:
            path = batch[0].extent.path
            if path not in self.result.damaged:
                with self._blaming(path):
                    self.fetcher.reader.load(batch)
                if problem := next((block.problem for block in batch if block.problem), None):
                    self._blame(path, problem)
            self.progress.advance(sum(block.extent.size for block in batch))

        self._run_all([partial(details, *item) for item in files])
        try:
            self._run_all([partial(read, blocks[b]) for b in batches([b.extent for b in blocks])])
        finally:
            self.fetcher.reader.close()

    def _check_metadata(self, path: str, file: DataFile) -> list[Block]:
        """Check a file's size, header and sidecar. Yields the blocks that are left to check."""
        shards: dict[str, ShardRecord] | None = None
        with self._blaming(file.sidecar_path):
            data = read_metadata(self.folder, file.sidecar_path)
            _check_size(file.sidecar_path, len(data), file.sidecar.size)
            _check_checksum(file.sidecar_path, digest(data), file.sidecar.checksum)
            shards = decode_sidecar(data, file.size - file.header.size, file.sidecar_path)
        with self._blaming(path), closing(self.folder.open(path)) as reader:
            _check_size(path, reader.size, file.size)
            header = read_range(reader, 0, file.header.size)
            if digest(header) != file.header.checksum:
                raise damaged(path, "its header fails its checksum")
            if int.from_bytes(header[:8], "little") != len(header) - 8:
                raise damaged(path, "its header is not as long as it says")
            listed = decode_header(header, file.size, path)
            if shards is not None and listed != {k: header_entry(s) for k, s in shards.items()}:
                raise damaged(path, "its header and its sidecar disagree")
        return list(data_blocks(path, file.header.size, shards or {}))

    def _check_shards(self, manifest: Manifest) -> None:
        """Check that shards tile their tensors, and are in the files that the manifest names."""
        checkpoint = NativeSource(manifest, self.fetcher)
        with self._blaming(MANIFEST):
            checkpoint.read_details(self.team, range(len(manifest.files)))
            for name, entry in checkpoint.entries.items():
                if entry.alias is None:
                    for rank in [None] if entry.ranks is None else entry.ranks:
                        checkpoint.locate(self.team, [ShardQuery(name, rank=rank)])

    def _check_extra(self, path: str, blob: Blob) -> None:
        with self._blaming(path), closing(self.folder.open(path)) as reader:
            _check_size(path, reader.size, blob.size)
            hasher = xxhash.xxh3_64()
            for at in range(0, blob.size, BATCH_BYTES):
                hasher.update(read_range(reader, at, min(BATCH_BYTES, blob.size - at)))
                self.team.watchdog.tick()
            _check_checksum(path, hasher.hexdigest(), blob.checksum)


def _check_size(path: str, found: int, expected: int) -> None:
    if found != expected:
        raise damaged(path, f"it has {found} bytes instead of {expected}")


def _check_checksum(path: str, found: str, expected: str) -> None:
    if found != expected:
        raise damaged(path, "it fails its checksum")
