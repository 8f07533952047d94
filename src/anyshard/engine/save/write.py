"""Writes this rank's files from its snapshot."""

from collections.abc import Iterable, Iterator, Sequence

from anyshard.engine.commit.transaction import Begun
from anyshard.engine.save.compress import compressed
from anyshard.engine.save.datafile import write_file
from anyshard.engine.save.gather import Round, assemble
from anyshard.engine.save.plan import PlannedFile
from anyshard.engine.save.snapshot import Snapshot, StagedShard
from anyshard.format.codecs import Compress, choose
from anyshard.format.dtypes import VALUE, Array
from anyshard.format.manifest import DataFile
from anyshard.format.sidecar import ShardRecord
from anyshard.ranks.team import Team
from anyshard.ranks.watchdog import share_out


def write_files(
    team: Team,
    begun: Begun,
    files: Sequence[PlannedFile],
    rounds: Sequence[Round],
    snapshot: Snapshot,
    compress: Compress | None,
    format_tag: str,
) -> list[DataFile]:
    """Write those of `files` that are this rank's, and serve the other ranks' model files."""
    mine = [file for file in files if file.writer == team.rank]
    written: list[DataFile] = []

    def write(file: PlannedFile, chunks: dict[str, ShardRecord], data: Iterable[Array]) -> None:
        written.append(
            write_file(
                begun.folder, file.path(begun.token), chunks, data, team.watchdog, format_tag
            )
        )

    def state_file(file: PlannedFile) -> None:
        slots = snapshot.by_file.get(file.stem, [])
        chunks = {slot.piece.key: _chunk(slot, compress) for slot in slots}
        data = (
            compressed(snapshot, slots, chunks, team.watchdog)
            if compress
            else snapshot.stream(slots)
        )
        write(file, chunks, data)

    def model_files() -> None:
        windows = assemble(rounds, snapshot, team)
        try:
            for file in (file for file in mine if file.weights):
                chunks = {
                    w.spec.key or "": ShardRecord(w.spec.dtype, w.family.shape, 0)
                    for w in file.weights
                }
                write(file, chunks, _first_bytes(windows, sum(w.nbytes for w in file.weights)))
        finally:
            for _ in windows:  # even if our disk has failed, the other writers need our pieces
                pass

    state_files = [file for file in mine if not file.weights]
    team.run([model_files, *share_out(state_file, state_files, 2)], "writing")
    return written


def _chunk(slot: StagedShard, compress: Compress | None) -> ShardRecord:
    shape = (slot.nbytes,) if slot.dtype == VALUE else slot.box.shape
    codec = compress and choose(compress, slot.piece.moment, slot.dtype, slot.box.size)
    return ShardRecord(slot.dtype, shape, 0, codec=codec)


def _first_bytes(windows: Iterator[Array], size: int) -> Iterable[Array]:
    while size:
        window = next(windows)
        size -= len(window)
        yield window
