"""Writes this rank's data files from its snapshot."""

from collections.abc import Iterable, Iterator

from anyshard.engine.commit.transaction import Transaction
from anyshard.engine.save.compress import compressed
from anyshard.engine.save.datafile import stream_to_file
from anyshard.engine.save.gather import Schedule, gather_weights, needs_transport, plan_rounds
from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.snapshot import StagedShard
from anyshard.engine.save.stage import Staged
from anyshard.format.codecs import Compress, choose
from anyshard.format.dtypes import VALUE, Array
from anyshard.format.manifest import DataFile
from anyshard.format.sidecar import ShardRecord
from anyshard.ranks.watchdog import worker_tasks


def write_files(
    transaction: Transaction,
    staged: Staged,
    compress: Compress | None,
    format_tag: str,
    skip_frozen: bool,
) -> list[DataFile]:
    """Collective: write this rank's files, and send other ranks what their model files need."""
    team, snapshot = transaction.root.team, staged.snapshot
    files = [file for file in staged.plan.files if not (skip_frozen and file.frozen)]
    if skip_frozen not in staged.schedules:
        staged.schedules[skip_frozen] = Schedule(
            plan_rounds(files, team.rank), needs_transport(files)
        )
    rounds, any_rank_sends = staged.schedules[skip_frozen]
    if any_rank_sends:
        team.transport()  # connecting is collective, so it cannot be left to a worker thread
    state_files = [file for file in files if file.writer == team.rank and not file.weights]
    model_files = [file for file in files if file.writer == team.rank and file.weights]
    written: list[DataFile] = []

    def store(file: PlannedFile, records: dict[str, ShardRecord], data: Iterable[Array]) -> None:
        folder, path = transaction.folder, file.path(transaction.token)
        written.append(stream_to_file(folder, path, records, data, team.watchdog, format_tag))

    def store_state(file: PlannedFile) -> None:
        shards = snapshot.by_file.get(file.stem, [])
        records = {shard.planned.key: _record(shard, compress) for shard in shards}
        if compress:
            store(file, records, compressed(snapshot, shards, records, team.watchdog))
        else:
            store(file, records, snapshot.stream(shards))

    def store_weights() -> None:
        windows = gather_weights(rounds, snapshot, team)
        try:
            for file in model_files:
                records = {
                    weight.spec.key or "": ShardRecord(weight.spec.dtype, weight.group.shape, 0)
                    for weight in file.weights
                }
                store(file, records, _first_bytes(windows, sum(w.nbytes for w in file.weights)))
        finally:
            for _ in windows:  # even if our disk has failed, the other writers need our shards
                pass

    team.run([store_weights, *worker_tasks(store_state, state_files, 2)], "writing")
    return written


def _record(shard: StagedShard, compress: Compress | None) -> ShardRecord:
    shape = (shard.nbytes,) if shard.dtype == VALUE else shard.box.shape
    codec = compress and choose(compress, shard.planned.moment, shard.dtype, shard.box.size)
    return ShardRecord(shard.dtype, shape, 0, codec=codec)


def _first_bytes(windows: Iterator[Array], size: int) -> Iterable[Array]:
    while size:
        window = next(windows)
        size -= len(window)
        yield window
