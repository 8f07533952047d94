"""Writes this rank's data files from its snapshot, with their checksums in a sidecar for each."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import accumulate

import numpy as np
import xxhash

from anyshard.engine.commit.transaction import Transaction
from anyshard.engine.save.compress import compressed
from anyshard.engine.save.gather import FileData, GatherPlan, gather_weights, nothing_to_release
from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.snapshot import Snapshot, StagedShard
from anyshard.engine.save.stage import Staged
from anyshard.format.codecs import Compress, choose
from anyshard.format.dtypes import VALUE, Array
from anyshard.format.header import encode_header
from anyshard.format.manifest import Blob, DataFile, sidecar_path
from anyshard.format.sidecar import ShardRecord, encode_sidecar
from anyshard.ranks.watchdog import worker_tasks
from anyshard.storage import TRIES, TransientError, locate

_UNLOCKED_BYTES = 64 << 10  # hashing less is not worth giving up the interpreter lock


def write_files(
    transaction: Transaction,
    staged: Staged,
    compress: Compress | None,
    format_tag: str,
    skip_frozen: bool,
) -> list[DataFile]:
    """Collective: write this rank's files, and send other ranks what their model files need.

    A file whose upload a passing fault has ended is written again from the snapshot.
    """
    team = transaction.root.team
    files, gather = staged.files(skip_frozen), staged.gather_plan(team, skip_frozen)
    any_rank_sends = gather.any_rank_sends
    if any_rank_sends:
        team.connect()  # connecting is collective, so it cannot be left to a worker thread
    written: list[DataFile] = []
    for tries in range(1, TRIES + 1):
        done, interrupted = _write_once(
            transaction, staged.snapshot, files, gather, compress, format_tag
        )
        written += done
        if interrupted and tries == TRIES:
            raise next(iter(interrupted.values()))
        stems = set(interrupted)
        if any_rank_sends:
            stems = team.all_reduce(stems, set[str], lambda all_: set().union(*all_), set[str])
        if not stems:
            break
        files = [file for file in files if file.stem in stems]
        gather = GatherPlan(files, team.rank, team.size)
    return written


def _write_once(
    transaction: Transaction,
    snapshot: Snapshot,
    files: list[PlannedFile],
    gather: GatherPlan,
    compress: Compress | None,
    format_tag: str,
) -> tuple[list[DataFile], dict[str, TransientError]]:
    """Collective: the files that this rank has written, and by stem those to try again."""
    team = transaction.root.team
    state_files = [file for file in files if file.writer == team.rank and not file.weights]
    model_files = [file for file in files if file.writer == team.rank and file.weights]
    written: list[DataFile] = []
    interrupted: dict[str, TransientError] = {}

    def store(
        file: PlannedFile, records: Mapping[str, ShardRecord], data: Iterable[FileData]
    ) -> None:
        try:
            written.append(_write_file(transaction, file, records, data, format_tag))
        except TransientError as error:  # keep a copy: its traceback holds the writer's buffers
            interrupted[file.stem] = TransientError(error.errno, error.strerror, error.filename)

    def store_state(file: PlannedFile) -> None:
        shards = snapshot.by_file.get(file.stem, [])
        records = {shard.planned.key: _record(shard, compress) for shard in shards}
        data = snapshot.stream(shards)
        if compress:
            data = compressed(snapshot, shards, records, team.watchdog)
        store(file, records, (_lent_if_staged(array, snapshot) for array in data))

    def store_weights() -> None:
        windows = gather_weights(gather, snapshot, team)
        try:
            for file in model_files:
                records = {w.key: ShardRecord(w.dtype, w.shape, 0) for w in file.weights}
                data = _first_bytes(windows, sum(weight.nbytes for weight in file.weights))
                store(file, records, data)
                for _ in data:  # the rest of an interrupted file
                    team.watchdog.tick()
        finally:
            for _ in windows:  # even if our disk has failed, the other writers need our shards
                pass

    team.run([store_weights, *worker_tasks(store_state, state_files, 2)], "writing")
    return written, interrupted


def _record(shard: StagedShard, compress: Compress | None) -> ShardRecord:
    shape = (shard.nbytes,) if shard.dtype == VALUE else shard.box.shape
    moment = shard.planned.moment
    codec = choose(compress, moment, shard.dtype, shard.box.size) if compress else None
    return ShardRecord(shard.dtype, shape, 0, codec=codec)


def _lent_if_staged(array: Array, snapshot: Snapshot) -> FileData:
    is_staged = np.may_share_memory(array, snapshot.memory)
    return FileData(array, nothing_to_release if is_staged else None)


def _portions(data: Iterable[FileData], size: int) -> Iterator[FileData]:
    """The same bytes in portions of at most `size`. A window's buffer is lent only as a whole."""
    for array, release in data:
        if release in (None, nothing_to_release):
            yield from (
                FileData(array[at : at + size], release) for at in range(0, len(array), size)
            )
        else:
            yield FileData(array, release)


def _first_bytes(windows: Iterator[FileData], size: int) -> Iterator[FileData]:
    while size:
        window = next(windows)
        size -= len(window.data)
        yield window


def _write_file(
    transaction: Transaction,
    file: PlannedFile,
    records: Mapping[str, ShardRecord],
    data: Iterable[FileData],
    format_tag: str,
) -> DataFile:
    """Write a data file and its sidecar. `data` is the bytes of the `records`, in order.

    The records' positions and checksums are filled in.
    """
    store, path, size = transaction.folder, file.path(transaction.token), 0
    for record in records.values():
        record.start = size
        size += record.nbytes
    header = encode_header(records, format_tag)
    blocks = [record.block_sizes() for record in records.values()]
    hasher = BlockHasher(size for sizes in blocks for size in sizes)
    watchdog, activity = transaction.root.team.watchdog, f"writing {locate(store, path)}"
    watchdog.tick(activity)
    with closing(store.create(path, len(header) + size)) as writer:
        writer.write(np.frombuffer(header, np.uint8))
        for portion, release in _portions(data, writer.portion_bytes):
            hasher.update(portion)
            writer.write(portion, release)
            watchdog.tick(activity)
        assert hasher.complete, f"{path} got fewer bytes than planned"
        writer.finish()
    at = 0
    for record, sizes in zip(records.values(), blocks, strict=True):
        record.checksums = "".join(hasher.digests[at : at + len(sizes)])
        at += len(sizes)
    sidecar = encode_sidecar(records)
    watchdog.tick(activity)
    with closing(store.create(sidecar_path(path), len(sidecar))) as writer:  # `put` syncs twice
        writer.write(np.frombuffer(sidecar, np.uint8))
        writer.finish()
    return DataFile(path, len(header) + size, Blob.of(header), Blob.of(sidecar))


class BlockHasher:
    """Hashes a stream that arrives in any portions, as blocks of the given sizes."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.digests: list[str] = []
        self._ends = list(accumulate(sizes))
        self._at = 0
        self._partial: xxhash.xxh3_64 | None = None

    @property
    def complete(self) -> bool:
        return len(self.digests) == len(self._ends)

    def update(self, data: Array) -> None:
        view, base, stop = data.data, self._at, self._at + len(data)
        while self._at < stop:
            end = self._ends[len(self.digests)]
            portion = view[self._at - base : end - base]
            # Before xxhash 4, only `update` gives up the interpreter lock.
            if self._partial is None and end <= stop and len(portion) <= _UNLOCKED_BYTES:
                self.digests.append(xxhash.xxh3_64_hexdigest(portion))
            else:
                self._partial = self._partial or xxhash.xxh3_64()
                self._partial.update(portion)
                if end <= stop:
                    self.digests.append(self._partial.hexdigest())
                    self._partial = None
            self._at = min(end, stop)
